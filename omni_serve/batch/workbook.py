"""The cells of an .xlsx file's table of prompts, as text."""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from omni_serve.batch.documents.archive import check_archive
from omni_serve.batch.table import NO_HEADER, Formatted, Row, header_at
from omni_serve.errors import ConfigError

MAX_CELLS = 2_000_000
_UNSAVED = Formatted("=")
"""Stands for a formula whose value is not in the file."""


def read_workbook(path: Path) -> tuple[list[Row], int]:
    """The rows of its one visible sheet of prompts, and which of them is the header."""
    check_archive(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and the like that it drops
            sheets = _sheets(path)
    except ConfigError:
        raise
    except ImportError as error:
        raise ConfigError(f"{path} needs `pip install 'omni-serve[documents]'`") from error
    except Exception as error:  # openpyxl has no type of its own for a damaged file
        raise ConfigError(f"{path} cannot be read as a workbook: {error!r:.200}") from error
    found = {name: at for name, rows in sheets.items() if (at := header_at(rows)) is not None}
    if not found:
        raise ConfigError(f"{path}: {NO_HEADER} in any visible sheet. Add a header that has one")
    if len(found) > 1:
        names = ", ".join(map(repr, found))
        raise ConfigError(f"{path}: the sheets {names} all hold prompts. Hide all but one of them")
    ((name, at),) = found.items()
    rows = sheets[name]
    for line, cells in rows[at:]:
        if any(cell is _UNSAVED for cell in cells):
            cure = "Open the file in a spreadsheet program and save it again"
            raise ConfigError(f"{path}:{line}: a formula was saved without its value. {cure}")
    # A sheet leaves out the empty cells at a row's end, the header's too.
    rows[at][1].extend([""] * (max(len(cells) for _, cells in rows) - len(rows[at][1])))
    return rows, at


def _sheets(path: Path) -> dict[str, list[Row]]:
    from openpyxl import load_workbook

    sheets: dict[str, list[Row]] = {}
    left = MAX_CELLS
    with (
        closing(load_workbook(path, read_only=True, data_only=True)) as values,
        closing(load_workbook(path, read_only=True)) as formulas,
    ):
        for sheet in (s for s in values.worksheets if s.sheet_state == "visible"):
            rows = sheets[sheet.title] = []
            both = zip(_cells(sheet), _cells(formulas[sheet.title]), strict=True)
            for line, (shown, typed) in enumerate(both, 1):
                if (left := left - 1 - len(shown)) < 0:
                    raise ConfigError(f"{path} has more than the limit of {MAX_CELLS:,} cells")
                if any(cells := [*map(_text, shown, typed)]):
                    rows.append((line, cells))
    return sheets


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state a wrong size
    return sheet.iter_rows()


def _text(cell: Any, typed: Any) -> str:
    value = cell.value
    if value is None:
        return _UNSAVED if typed.data_type == "f" and cell.data_type != "str" else ""
    if isinstance(value, str):
        return re.sub(r"(_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return Formatted(str(value).removesuffix(" 00:00:00"))
    if isinstance(value, int) and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    text = str(value) if isinstance(value, int) else f"{value:.15g}"
    return text if cell.number_format in ("General", "@") else Formatted(text)
