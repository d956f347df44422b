"""Turns a table's rows into the records of JSON Lines, whether it was text or a workbook."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import JsonValue

from omni_serve.batch import keys
from omni_serve.errors import ConfigError

log = logging.getLogger("omni_serve")

HEADER_ROWS = 30
"""The header is among a table's first so many rows."""
NO_HEADER = "no column is headed prompt or text"

_CONTENT_COLUMNS = {*keys.FORMS, "text"}
_JSON_COLUMNS = {
    "pronunciations",
    "messages",
    "prompt_token_ids",
    "tools",
    "json_schema",
    "chat_template_kwargs",
}
_FORMULA_ERROR = re.compile(
    r"#(N/A|REF!|NAME\?|VALUE!|DIV/0!|NUM!|NULL!|ERROR!|SPILL!|CALC!)|Err:5\d\d"
)
_WHOLE_NUMBER = re.compile(r"([-+]?\d+)(?:[.,]0{1,2})?")
_FRACTION = re.compile(r"\s*\d+[.,]\d*[1-9]\s*")
_DECIMAL = re.compile(r"\d*[.,]?\d+([eE][-+]?\d+)?")
_PROSE = re.compile(r"^ +\S+ +\S|^ .*[.!?]$")
"""What follows a comma in a sentence: a space, and then several words or a full stop."""


class TableRow(NamedTuple):
    line: int
    cells: list[str]

    @property
    def is_blank(self) -> bool:
        return not any(cell.strip() for cell in self.cells)


class Table(NamedTuple):
    rows: list[TableRow]
    header_index: int


class FormattedCell(str):
    """The value of a cell that a spreadsheet shows in some other way, such as a date or a price."""


def find_header(rows: Sequence[TableRow]) -> int | None:
    """The index of the header. A title may be "Text" too, so a row with several names wins."""
    found = [index for index, row in enumerate(rows[:HEADER_ROWS]) if _is_header(row.cells)]
    for index in found:
        names = [name for name in map(_column_name, rows[index].cells) if name]
        if len(names) > 1:
            return index
    return next(iter(found), None)


def table_records(table: Table, path: Path) -> Iterator[tuple[int, dict[str, JsonValue]]]:
    """Each row below the header, with the number of its line."""
    header = table.rows[table.header_index]
    if not all(row.is_blank for row in table.rows[: table.header_index]):
        log.warning("%s: what stands above the header on line %d is skipped", path, header.line)
    body = [row for row in table.rows[table.header_index + 1 :] if not row.is_blank]
    header_names = list(map(_column_name, header.cells))
    line = header.line
    try:
        names = _unique_names(header.cells)
        whole_ids = not _has_fractional_ids(names, body)
        for line, cells in body:
            if list(map(_column_name, cells)) == header_names:
                continue  # Files that were joined repeat their header.
            record = _record(names, cells, whole_ids)
            if not any(record.get(form) for form in keys.FORMS):
                log.warning("%s:%d: this row has no prompt, and is skipped", path, line)
                continue
            text = record.get("prompt")
            if isinstance(text, FormattedCell):
                cure = "To have it read as it is shown, format the cell as text and type it again"
                log.warning("%s:%d: a date or a number is read as %r. %s", path, line, text, cure)
                record["prompt"] = str(text)
            yield line, record
    except ValueError as error:
        raise ConfigError(f"{path}:{line}: {error}") from error


def _column_name(cell: str) -> str:
    """A known key in any letter case becomes that key. Any other name stays as it is."""
    name = " ".join(cell.replace("\ufeff", "").split())
    key = re.sub("[ -]", "_", name.lower())
    if key in keys.KNOWN or key == "text":
        return key
    return name


def _is_header(cells: list[str]) -> bool:
    names = set(map(_column_name, cells))
    if not names & _CONTENT_COLUMNS:
        return False
    is_prose = any(map(_PROSE.search, cells))  # "Call, text, or write." is a prompt.
    return not is_prose or len(names.intersection(["text", *keys.KNOWN])) > 1


def _unique_names(header: list[str]) -> list[str]:
    """The columns' keys. A user's column with no name, or a repeated one, gets its number."""
    given = list(map(_column_name, header))
    text_is_prompt = not keys.FORMS.keys() & given
    all_given = frozenset(given)
    if text_is_prompt:
        all_given = all_given - {"text"} | {"prompt"}
    names: dict[str, None] = {}
    for number, name in enumerate(given, 1):
        if name == "text" and text_is_prompt:
            name = "prompt"
        if name not in keys.KNOWN:
            keys.check_own_key(name, all_given)
            while not name or name in names:
                name = f"{name or 'column'}_{number}"
        elif name in names:
            raise ValueError(f"two columns are headed {header[number - 1]!r}. Rename one of them")
        names[name] = None
    return list(names)


def _has_fractional_ids(names: list[str], rows: list[TableRow]) -> bool:
    """Beside an id such as 1.1, the id 1.0 is meant as it is written, and not as 1."""
    if "id" not in names:
        return False
    column = names.index("id")
    return any(_FRACTION.fullmatch(row.cells[column]) for row in rows if column < len(row.cells))


def _record(names: list[str], cells: list[str], whole_ids: bool) -> dict[str, JsonValue]:
    extra_cells = cells[len(names) :]
    # Empty extra cells are harmless, unless a space after a separator shows that a text was cut.
    looks_cut = any(cell.startswith(" ") and cell.strip() for cell in cells)
    if any(cell.strip() for cell in extra_cells) or (extra_cells and looks_cut):
        cure = "Put a text that holds the separator in double quotes"
        raise ValueError(f"has {len(cells)} cells, and the header has {len(names)}. {cure}")
    record: dict[str, JsonValue] = dict.fromkeys(names)
    for name, cell in zip(names, cells, strict=False):
        text = cell.strip()
        if not text:
            continue
        if name == "prompt" and isinstance(cell, FormattedCell):
            record[name] = cell
        elif name in keys.KNOWN:
            record[name] = _typed_value(name, text, whole_ids)
        else:
            record[name] = text
    return record


def _typed_value(key: str, text: str, whole_ids: bool) -> JsonValue:
    """A cell that does not fit its key stays text, and is refused like the same mistake in JSON."""
    if _FORMULA_ERROR.fullmatch(text):
        raise ValueError(f"{key} is {text}, a formula's error. Mend that cell")
    whole_number = _WHOLE_NUMBER.fullmatch(text)
    if whole_number and key == "seed":
        return int(whole_number[1])
    if whole_number and key == "id" and whole_ids:
        return whole_number[1]
    if key == "speed" and _DECIMAL.fullmatch(text):
        return float(text.replace(",", "."))  # No speed has thousands, so a comma is a point.
    if key in ("strict_schema", "skip_special_tokens"):
        if text.lower() not in ("true", "false"):
            raise ValueError(f"{key} must be TRUE or FALSE, not {text!r:.60}")
        return text.lower() == "true"
    if key in _JSON_COLUMNS or (key in ("voice", "tool_choice") and text.startswith("{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{key} is not valid JSON: {error}") from error
    return text
