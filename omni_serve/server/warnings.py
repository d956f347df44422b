"""A request's warnings, for its client: each once, and no more than its reply can carry."""

import json
from collections.abc import Iterable

_MOST = 100
_HEADER_BYTES = 3000
"""Proxies cap a reply's headers at 4 KB."""


class Warnings:
    def __init__(self, headers: dict[str, str] | None = None) -> None:
        """Any `headers` are kept up to date with as many as fit in X-Omni-Warnings."""
        self.all: list[str] = []
        self._headers = headers

    def add(self, warnings: Iterable[str]) -> None:
        known = len(self.all)
        self.all = list(dict.fromkeys([*self.all, *warnings]))[:_MOST]
        if self._headers is not None and len(self.all) > known:
            # Escaped, since they quote the input.
            shown = [warning[:200] for warning in self.all]
            while len(json.dumps(shown)) > _HEADER_BYTES:
                shown.pop()
            self._headers["x-omni-warnings"] = json.dumps(shown)
