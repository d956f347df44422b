"""A table's rows as the records of JSON Lines, whether they came as text or from a workbook."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from omni_serve.batch import keys
from omni_serve.errors import ConfigError

log = logging.getLogger("omni_serve")

Row = tuple[int, list[str]]
"""Its line, and its cells."""
HEADER_ROWS = 30
"""The header is among a table's first so many rows."""
NO_HEADER = "no column is headed prompt or text"
_CONTENT = {*keys.FORMS, "text"}
_FAILED = re.compile(r"#(N/A|REF!|NAME\?|VALUE!|DIV/0!|NUM!|NULL!|ERROR!|SPILL!|CALC!)|Err:5\d\d")
_WHOLE = re.compile(r"([-+]?\d+)(?:[.,]0{1,2})?")
_JSON = {
    "pronunciations",
    "messages",
    "prompt_token_ids",
    "tools",
    "json_schema",
    "chat_template_kwargs",
}


class Formatted(str):
    """The value of a cell that a spreadsheet shows in some other way: a date, a price."""


def header_at(rows: Sequence[Row]) -> int | None:
    """A title above the header may be "Text" too, so a row that has other names wins."""
    found = [at for at, (_, cells) in enumerate(rows[:HEADER_ROWS]) if _is_header(cells)]
    wide = (at for at in found if sum(map(bool, map(_name, rows[at][1]))) > 1)
    return next(wide, found[0] if found else None)


def records(rows: Sequence[Row], at: int, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Those below the header, which is `rows[at]`."""
    line, header = rows[at]
    if any(cell.strip() for _, cells in rows[:at] for cell in cells):
        log.warning("%s: what stands above the header on line %d is skipped", path, line)
    body = [(n, cells) for n, cells in rows[at + 1 :] if any(map(str.strip, cells))]
    try:
        names = _names(header)
        ids = [
            cell for _, cells in body for k, cell in zip(names, cells, strict=False) if k == "id"
        ]
        # Beside 1.1, the id 1.0 is meant as it is.
        whole_ids = not any(re.fullmatch(r"\s*\d+[.,]\d*[1-9]\s*", id) for id in ids)
        for line, cells in body:
            if [*map(_name, cells)] == [*map(_name, header)]:
                continue  # files that were joined
            record = _record(names, cells, whole_ids)
            if not any(record.get(form) for form in keys.FORMS):
                log.warning("%s:%d: this row has no prompt, and is skipped", path, line)
                continue
            if isinstance(text := record.get("prompt"), Formatted):
                cure = "To have it read as it is shown, format the cell as text and type it again"
                log.warning("%s:%d: a date or a number is read as %r. %s", path, line, text, cure)
                record["prompt"] = str(text)
            yield line, record
    except ValueError as error:
        raise ConfigError(f"{path}:{line}: {error}") from error


def _name(cell: str) -> str:
    """A known key in any letter case, and any other as it is."""
    name = " ".join(cell.replace("\ufeff", "").split())
    key = re.sub("[ -]", "_", name.lower())
    return key if key in keys.KNOWN or key == "text" else name


def _is_header(cells: list[str]) -> bool:
    names = {_name(cell) for cell in cells}
    if not names & _CONTENT:
        return False
    # "Call, text, or write." is a prompt.
    prose = any(re.search(r"^ +\S+ +\S|^ .*[.!?]$", cell) for cell in cells)
    return not prose or len(names.intersection(["text", *keys.KNOWN])) > 1


def _names(header: list[str]) -> list[str]:
    given = [*map(_name, header)]
    if "text" in given and not keys.FORMS.keys() & given:
        given = ["prompt" if name == "text" else name for name in given]
    names: dict[str, None] = {}
    beside = frozenset(given)
    for number, name in enumerate(given, 1):
        if name not in keys.KNOWN:
            keys.check_own(name, beside)
            while not name or name in names:
                name = f"{name or 'column'}_{number}"
        elif name in names:
            raise ValueError(f"two columns are headed {header[number - 1]!r}. Rename one of them")
        names[name] = None
    return list(names)


def _record(names: list[str], cells: list[str], whole_ids: bool) -> dict[str, Any]:
    beyond = cells[len(names) :]
    if any(map(str.strip, beyond)) or (beyond and any(c[:1] == " " and c.strip() for c in cells)):
        cure = "Put a text that holds the separator in double quotes"
        raise ValueError(f"has {len(cells)} cells, and the header has {len(names)}. {cure}")
    record = dict.fromkeys(names)
    for name, cell in zip(names, cells, strict=False):
        if text := cell.strip():
            value = _value(name, text, whole_ids) if name in keys.KNOWN else text
            record[name] = cell if name == "prompt" and isinstance(cell, Formatted) else value
    return record


def _value(key: str, text: str, whole_ids: bool) -> Any:
    """What does not fit stays text, and is refused like the same mistake in JSON."""
    if _FAILED.fullmatch(text):
        raise ValueError(f"{key} is {text}, a formula's error. Mend that cell")
    if (whole := _WHOLE.fullmatch(text)) and (key == "seed" or (key == "id" and whole_ids)):
        return int(whole[1]) if key == "seed" else whole[1]
    if key == "speed" and re.fullmatch(r"\d*[.,]?\d+([eE][-+]?\d+)?", text):
        return float(text.replace(",", "."))  # no speed has thousands
    if key in ("strict_schema", "skip_special_tokens"):
        if text.lower() not in ("true", "false"):
            raise ValueError(f"{key} must be TRUE or FALSE, not {text!r:.60}")
        return text.lower() == "true"
    if key in _JSON or (key in ("voice", "tool_choice") and text.startswith("{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{key} is not valid JSON: {error}") from error
    return text
