"""Tells a table in a text file from a file of one prompt a line, and cuts it into cells."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from omni_serve.batch.table import HEADER_ROWS, NO_HEADER, Row, header_at
from omni_serve.errors import ConfigError

log = logging.getLogger("omni_serve")

_NONE = "\0"
"""As a separator, for a single column: no text that is read has it."""
_AS_LINES = "If it has one prompt a line, name it .txt"


def read_table(text: str, path: Path) -> tuple[list[Row], int] | None:
    """Its rows and which of them is the header, or None if it has one prompt a line."""
    named = path.suffix.lower() in (".csv", ".tsv", ".tab")
    separators = "\t;,|" if named else "\t"  # Excel saves "Unicode text" as .txt
    if told := re.match(r'"?sep=(.)"?[,;\t]*\n', text, re.IGNORECASE):
        named, separators, text = True, told[1], text[told.end() - 1 :]
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    tops = {s: list(islice(_rows(text, s), HEADER_ROWS)) for s in [*separators, _NONE]}
    found = {s: at for s, top in tops.items() if (at := header_at(top)) is not None}
    wide = {s: at for s, at in found.items() if len(tops[s][at][1]) > 1}
    if wide:
        separator = max(wide, key=lambda s: sum(map(bool, tops[s][wide[s]][1])))
        return _whole(text, separator, wide[separator], path)
    if not named:
        return None
    if (at := found.get(_NONE)) is not None:
        if at == 0 or not "".join(tops[_NONE][at - 1][1]).strip():
            return _whole(text, _NONE, at, path)
        cure = "If it is a header, delete the lines above it"
        log.warning("%s:%d: this line is read as a prompt. %s", path, tops[_NONE][at][0], cure)
    for separator in separators:
        if line := _columns_from(tops[separator], separator):
            cure = f"Give it a header that has one. {_AS_LINES}"
            raise ConfigError(f"{path}:{line}: looks like a table, but {NO_HEADER}. {cure}")
    return None


def _rows(text: str, separator: str, **dialect: Any) -> Iterator[Row]:
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, **dialect), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line) from error


def _whole(text: str, separator: str, at: int, path: Path) -> tuple[list[Row], int]:
    line, header = next(islice(_rows(text, separator), at, None))
    spaced = any(cell.startswith(" ") for cell in header)
    try:
        return list(_rows(text, separator, strict=True, skipinitialspace=spaced)), at
    except csv.Error as error:
        if separator in ("\t", _NONE):  # Google Sheets quotes nothing, nor does a hand-typed list
            rows = list(_rows(text, separator, quoting=csv.QUOTE_NONE))
            if (line, header) in rows[at : at + 1] and all(
                len(cells) in (0, len(header)) for _, cells in rows[at:]
            ):
                return rows, at
        cure = 'Put the whole cell in double quotes, and write "" for each one inside it'
        raise ConfigError(f"{path}:{error}: a quote does not end with its cell. {cure}") from error


def _columns_from(rows: list[Row], separator: str) -> int | None:
    """Where they begin, if the rows are cut as no sentences are: "1,Hi", but not "Oh, 1,000"."""
    filled = [(line, cells) for line, cells in rows if any(map(str.strip, cells))]
    while filled and len(filled[0][1]) == 1 and filled[0][0] <= 3:
        del filled[0]  # a title
    top = [cell.strip().lower() for cell in filled[0][1]] if filled else []
    if len(top) > 1 and "id" in top and all(re.fullmatch(r"[\w-]*", cell) for cell in top):
        return filled[0][0]
    mark = re.escape(separator)
    tight = re.compile(mark if separator == "\t" else rf"{mark}(?![ \"'”’]|$)(?!(?<=\d.)\d)")
    alike = len({len(cells) for _, cells in filled}) == 1 and len(filled) > 1
    cut = all(len(cells) > 1 and tight.search(separator.join(cells)) for _, cells in filled)
    return filled[0][0] if alike and cut else None
