"""Collects the warnings that a request's client is to see."""

import json
from collections.abc import Iterable

_MAX_WARNINGS = 100
_MAX_CHARS = 2_000
_MAX_CHARS_IN_HEADER = 200
_MAX_HEADER_BYTES = 3_000
"""Proxies cap all of a response's headers at 4 KB."""


class Warnings:
    """One request's distinct warnings, in order, and bounded in number and in length.

    If `headers` is given, its X-Omni-Warnings is kept up to date with as many of them as fit.
    """

    def __init__(self, headers: dict[str, str] | None = None) -> None:
        self.all: list[str] = []
        self._headers = headers
        self._in_header: list[str] = []

    def add(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if len(self.all) == _MAX_WARNINGS:
                return
            shortened = warning[:_MAX_CHARS]
            if shortened not in self.all:
                self.all.append(shortened)
                self._add_to_header(shortened[:_MAX_CHARS_IN_HEADER])

    def _add_to_header(self, warning: str) -> None:
        if self._headers is None:
            return
        # JSON escapes the line breaks and the non-ASCII text that a warning may quote.
        header = json.dumps([*self._in_header, warning])
        if len(header) <= _MAX_HEADER_BYTES:
            self._in_header.append(warning)
            self._headers["x-omni-warnings"] = header
