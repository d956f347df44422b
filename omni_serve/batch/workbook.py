"""Reads the cells of an .xlsx file's table of prompts, as text."""

import datetime
import re
import warnings
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from omni_serve.batch.documents.archive import check_archive
from omni_serve.batch.table import NO_HEADER, FormattedCell, Table, TableRow, find_header
from omni_serve.errors import ConfigError

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell

MAX_CELLS = 2_000_000
_UNSAVED_FORMULA = FormattedCell("=")
"""Stands for a formula whose value is not in the file."""


def read_workbook(path: Path) -> Table:
    """The workbook's one visible sheet that has a header with a prompt."""
    check_archive(path)
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # openpyxl warns of the styles that it drops.
            sheets = _visible_sheets(path)
    except ConfigError:
        raise
    except ImportError as error:
        raise ConfigError(f"{path} needs `pip install 'omni-serve[documents]'`") from error
    except Exception as error:  # openpyxl has no exception of its own for a damaged file.
        raise ConfigError(f"{path} cannot be read as a workbook: {error!r:.200}") from error

    tables = {}
    for name, rows in sheets.items():
        header_index = find_header(rows)
        if header_index is not None:
            tables[name] = Table(rows, header_index)
    if not tables:
        raise ConfigError(f"{path}: {NO_HEADER} in any visible sheet. Add a header that has one")
    if len(tables) > 1:
        names = ", ".join(map(repr, tables))
        raise ConfigError(f"{path}: the sheets {names} all hold prompts. Hide all but one of them")

    (table,) = tables.values()
    for line, cells in table.rows[table.header_index :]:
        if any(cell is _UNSAVED_FORMULA for cell in cells):
            cure = "Open the file in a spreadsheet program and save it again"
            raise ConfigError(f"{path}:{line}: a formula was saved without its value. {cure}")
    # A sheet leaves out the empty cells at the end of a row, and so of the header too.
    header = table.rows[table.header_index].cells
    width = max(len(row.cells) for row in table.rows)
    header.extend([""] * (width - len(header)))
    return table


def _visible_sheets(path: Path) -> dict[str, list[TableRow]]:
    """openpyxl gives either the saved values or the formulas, so the file is read both ways."""
    from openpyxl import load_workbook

    sheets: dict[str, list[TableRow]] = {}
    num_cells = 0
    with (
        closing(load_workbook(path, read_only=True, data_only=True)) as values,
        closing(load_workbook(path, read_only=True)) as formulas,
    ):
        for sheet in values.worksheets:
            if sheet.sheet_state != "visible":
                continue
            formula_sheet = formulas[sheet.title]
            # Some programs state a wrong size, which would cut the rows off.
            sheet.reset_dimensions()
            formula_sheet.reset_dimensions()
            sheets[sheet.title] = []
            row_pairs = zip(sheet.iter_rows(), formula_sheet.iter_rows(), strict=True)
            for line, (value_row, formula_row) in enumerate(row_pairs, 1):
                num_cells += 1 + len(value_row)
                if num_cells > MAX_CELLS:
                    raise ConfigError(f"{path} has more than the limit of {MAX_CELLS:,} cells")
                cells = list(map(_cell_text, value_row, formula_row))
                if any(cells):
                    sheets[sheet.title].append(TableRow(line, cells))
    return sheets


def _cell_text(cell: "ReadOnlyCell", formula_cell: "ReadOnlyCell") -> str:
    value = cell.value
    if value is None:
        if formula_cell.data_type == "f" and cell.data_type != "str":
            return _UNSAVED_FORMULA
        return ""
    if isinstance(value, str):
        return re.sub(r"(_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return FormattedCell(str(value).removesuffix(" 00:00:00"))
    if isinstance(value, int):
        if re.fullmatch("0+", cell.number_format):  # An id that is shown with leading zeros.
            return str(value).zfill(len(cell.number_format))
        text = str(value)
    else:
        text = f"{value:.15g}"
    if cell.number_format in ("General", "@"):
        return text
    return FormattedCell(text)
