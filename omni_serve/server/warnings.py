"""A request's warnings, for its client: each once, and no more than its reply can carry."""

import json
from collections.abc import Iterable

_MOST = 100
_CHARS = 2_000
_HEADER_BYTES = 3000
"""Proxies cap a reply's headers at 4 KB."""


class Warnings:
    def __init__(self, headers: dict[str, str] | None = None) -> None:
        """Any `headers` are kept up to date with as many as fit in X-Omni-Warnings."""
        self.all: list[str] = []
        self._headers = headers
        self._shown: list[str] = []

    def add(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if len(self.all) == _MOST:
                return
            if (warning := warning[:_CHARS]) not in self.all:
                self.all.append(warning)
                self._show(warning[:200])

    def _show(self, warning: str) -> None:
        # Escaped, since they quote the input.
        header = json.dumps([*self._shown, warning])
        if self._headers is not None and len(header) <= _HEADER_BYTES:
            self._shown.append(warning)
            self._headers["x-omni-warnings"] = header
