"""Tells a CSV or TSV table from a file of one prompt a line, and cuts it into cells."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from omni_serve.batch.table import HEADER_ROWS, NO_HEADER, Table, TableRow, find_header
from omni_serve.errors import ConfigError

log = logging.getLogger("omni_serve")

_SINGLE_COLUMN = "\0"
"""A separator that no text has, with which `csv` reads each row as one cell."""
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_MAX_TITLE_LINES = 3
_SEPARATORS = "\t;,|"
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")


def begins_with_a_header(text: str) -> bool:
    """Whether the first line is a table's header, and no sentence with "text" between commas."""
    first_line = text.lstrip().partition("\n")[0].rstrip()
    if first_line.endswith((".", "!", "?")):
        return False
    rows = (_first_rows(first_line, separator) for separator in _SEPARATORS)
    return any(find_header(top) == 0 and len(top[0].cells) > 1 for top in rows)


def read_delimited(text: str, path: Path, is_named_table: bool = False) -> Table | None:
    """The table, with the separator that its header has. None if the file has a prompt a line.

    With `is_named_table`, the text is read as if its file's name ended in .csv.
    """
    is_named_table |= path.suffix.lower() in _TABLE_SUFFIXES
    separators = "\t"  # Excel saves tab-separated "Unicode text" as .txt.
    if is_named_table:
        separators = _SEPARATORS
    declared = _DECLARED_SEPARATOR.match(text)
    if declared:
        is_named_table = True
        separators = declared[1]
        text = text[
            declared.end() - 1 :
        ]  # The line end stays, so that the lines keep their numbers.
    csv.field_size_limit(max(len(text), csv.field_size_limit()))

    headers = {}
    for separator in separators:
        top = _first_rows(text, separator)
        index = find_header(top)
        if index is not None and len(top[index].cells) > 1:
            headers[separator] = (index, top[index])
    if headers:
        separator = max(headers, key=lambda one: sum(map(bool, headers[one][1].cells)))
        return _read_table(text, separator, *headers[separator], path)
    if not is_named_table:
        return None

    top = _first_rows(text, _SINGLE_COLUMN)
    index = find_header(top)
    if index is not None:
        if index == 0 or top[index - 1].is_blank:
            return _read_table(text, _SINGLE_COLUMN, index, top[index], path)
        cure = "If it is a header, delete the lines above it"
        log.warning("%s:%d: this line is read as a prompt. %s", path, top[index].line, cure)
    for separator in separators:
        line = _line_where_columns_begin(_first_rows(text, separator), separator)
        if line:
            cure = "Give it a header that has one. If it has one prompt a line, name it .txt"
            raise ConfigError(f"{path}:{line}: looks like a table, but {NO_HEADER}. {cure}")
    return None


def _first_rows(text: str, separator: str) -> list[TableRow]:
    return list(islice(_rows(text, separator), HEADER_ROWS))


def _rows(
    text: str, separator: str, *, strict: bool = False, spaced: bool = False, quoted: bool = True
) -> Iterator[TableRow]:
    """Raises csv.Error with the number of the line where the bad row begins as its message."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        strict=strict,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for cells in reader:
            yield TableRow(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line) from error


def _read_table(text: str, separator: str, index: int, header: TableRow, path: Path) -> Table:
    spaced = any(cell.startswith(" ") for cell in header.cells)
    try:
        return Table(list(_rows(text, separator, strict=True, spaced=spaced)), index)
    except csv.Error as error:
        # Google Sheets quotes nothing in a TSV file, and nor does someone who types a list.
        if separator in ("\t", _SINGLE_COLUMN):
            rows = list(_rows(text, separator, quoted=False))
            is_regular = all(len(row.cells) in (0, len(header.cells)) for row in rows[index:])
            if rows[index : index + 1] == [header] and is_regular:
                return Table(rows, index)
        cure = 'Put the whole cell in double quotes, and write "" for each one inside it'
        raise ConfigError(f"{path}:{error}: a quote does not end with its cell. {cure}") from error


def _line_where_columns_begin(rows: list[TableRow], separator: str) -> int | None:
    """A line's number, if the rows are cut as no sentences are: "1,Hi", but not "Oh, 1,000"."""
    rows = [row for row in rows if not row.is_blank]
    while rows and len(rows[0].cells) == 1 and rows[0].line <= _MAX_TITLE_LINES:
        del rows[0]
    if not rows:
        return None

    names = [cell.strip().lower() for cell in rows[0].cells]
    if len(names) > 1 and "id" in names and all(re.fullmatch(r"[\w-]*", name) for name in names):
        return rows[0].line

    cut = re.escape(separator)
    if separator != "\t":
        # In prose the mark is followed by a space or a quote, or stands between digits.
        cut += r"(?![ \"'”’]|$)(?!(?<=\d.)\d)"
    same_width = len(rows) > 1 and len({len(row.cells) for row in rows}) == 1
    all_cut = all(len(row.cells) > 1 and re.search(cut, separator.join(row.cells)) for row in rows)
    if same_width and all_cut:
        return rows[0].line
    return None
