"""How every benchmark reports: the machine, Markdown tables as their rows come, and JSON."""

import json
import os
import platform
import re
from pathlib import Path
from typing import Any

_INSTRUCTIONS = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_tile", "asimd")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def machine() -> dict[str, Any]:
    described = Path("/proc/cpuinfo").read_text()
    named = re.search(r"model name\s*: (.*)", described)
    return {
        "processor": named[1] if named else platform.machine(),
        "cores": cores(),
        "instructions": [name for name in _INSTRUCTIONS if name in described.split()],
        "platform": platform.platform(),
        "python": platform.python_version(),
    }


class Report:
    """Saves after every line, so a run that is cut short keeps what it has measured."""

    def __init__(self, command: list[str], path: Path | None) -> None:
        self.path = path
        self.tables: list[dict[str, Any]] = []
        self.figures: dict[str, Any] = {}
        self._about: dict[str, Any] = {"command": command, "machine": machine()}
        line = "{processor}, {cores} cores ({0}), {platform}, Python {python}"
        found = self._about["machine"]
        print(line.format(" ".join(found["instructions"]), **found), flush=True)

    def table(self, *columns: str) -> None:
        self.tables.append({"columns": columns, "rows": []})
        print(f"\n{_line(columns)}\n{'|---' * len(columns)}|", flush=True)

    def row(self, *cells: object, **figures: Any) -> None:
        """`cells` are shown. `figures` are the numbers behind them, which are only saved."""
        self.tables[-1]["rows"].append({"cells": cells, **figures})
        print(_line(cells), flush=True)
        self._save()

    def note(self, text: str, **figures: Any) -> None:
        self.figures |= figures
        print(f"\n{text}", flush=True)
        self._save()

    def _save(self) -> None:
        if self.path:
            saved = {**self._about, "tables": self.tables, **self.figures}
            self.path.write_text(json.dumps(saved, indent=1) + "\n")


def _line(cells: tuple[object, ...]) -> str:
    return f"| {' | '.join(map(str, cells))} |"
