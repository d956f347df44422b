"""Prompt files: a prompt a line, JSON Lines, or a table."""

import hashlib
import json
import logging
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omni_serve.batch import keys, table
from omni_serve.batch.delimited import read_table
from omni_serve.batch.documents.book import KINDS, Book
from omni_serve.batch.documents.plain import looks_like_document
from omni_serve.batch.keys import FORMS, TYPES
from omni_serve.batch.workbook import read_workbook
from omni_serve.errors import ConfigError
from omni_serve.loading.text_file import SAVE_AS_UTF8, read_text
from omni_serve.types.prompt import OPTIONS, checked_pronunciations, checked_speed
from omni_serve.voices.request import VoiceRequest, parse

log = logging.getLogger("omni_serve")

_TYPE_NAMES = {str: "text", int: "a whole number", list: "a list"}
# Files joined with `cat` have byte-order marks inside.
_SPACE = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True, slots=True)
class Prompt:
    index: int
    body: dict[str, Any]
    """What `AsyncOmni.stream` takes, without voice and seed."""
    id: str | None = None
    voice: str | None = None
    seed: int | None = None
    manner: VoiceRequest | None = None
    """All of `voice`, if that was an object."""
    speed: float | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    """The user's own keys, which only go to the results."""

    @property
    def content(self) -> Any:
        """The text, the messages or the token ids."""
        return next(self.body[form] for form in FORMS if form in self.body)


def read_prompts(
    path: Path, encoding: str | None = None, advice: str = SAVE_AS_UTF8
) -> list[Prompt]:
    if KINDS.get(path.suffix.lower()) in ("EPUB", "docx") and zipfile.is_zipfile(path):
        raise ConfigError(f"{path} is no file of prompts. To read it aloud, use run --document")
    if path.suffix.lower() in (".xlsx", ".xlsm") and zipfile.is_zipfile(path):
        if encoding is not None:
            raise ConfigError(f"{path} is a workbook, which has no encoding. Leave --encoding out")
        prompts = _from_records(table.records(*read_workbook(path), path), path)
    else:
        if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
            advice = "Save it as .xlsx or .csv, without a password"
        prompts = _from_text(read_text(path, encoding, advice), path)
    if not prompts:
        raise ConfigError(f"{path} holds no prompts")
    return prompts


def book_prompts(book: Book) -> list[Prompt]:
    """A paragraph's id comes from its text, so it keeps its result wherever it moves."""
    prompts: list[Prompt] = []
    seen: Counter[str] = Counter()
    for index, paragraph in enumerate(book.paragraphs):
        id = f"p-{hashlib.sha256(paragraph.text.encode()).hexdigest()[:12]}"
        seen[id] += 1
        id += f"-{seen[id]}" if seen[id] > 1 else ""
        prompts.append(Prompt(index, {"prompt": paragraph.text}, id))
    return prompts


def _from_text(text: str, path: Path) -> list[Prompt]:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _looks_like_json_lines(text):
        return _from_records(_records(text, path), path)
    if found := read_table(text, path):
        return _from_records(table.records(*found, path), path)
    if KINDS.get(path.suffix.lower()) in ("Markdown", "HTML") or looks_like_document(text):
        cure = "To read it aloud by paragraphs and chapters, use run --document"
        log.warning("%s looks like a document, but each line is taken as a prompt. %s", path, cure)
    lines = filter(None, (line.lstrip("\ufeff").strip() for line in text.split("\n")))
    return [Prompt(index, {"prompt": line}) for index, line in enumerate(lines)]


def _looks_like_json_lines(text: str) -> bool:
    return re.match(rf'\s*\{{(?:[^\n]*,)?\s*"(?:{"|".join(FORMS)})"\s*:', text) is not None


def _from_records(records: Iterable[tuple[int, Any]], path: Path) -> list[Prompt]:
    prompts: list[Prompt] = []
    lines: dict[str, int] = {}
    for line, record in records:
        try:
            prompt = _prompt(len(prompts), record)
            if prompt.id in lines:
                raise ValueError(f"the id {prompt.id!r} is already on line {lines[prompt.id]}")
        except ValueError as error:
            raise ConfigError(f"{path}:{line}: {error}") from error
        if prompt.id is not None:
            lines[prompt.id] = line
        prompts.append(prompt)
    if own := ", ".join(map(repr, sorted({key for p in prompts for key in p.columns}))):
        log.warning("%s: these keys go to the results, and are otherwise not used: %s", path, own)
    return prompts


def _records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its line. One may span lines, and a list stands for its items."""
    # Python writes NaN for a table's empty cell, and the results must stay JSON.
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates, parse_constant=lambda _: None)
    line, start, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise ConfigError(f"{path}:{line}: not valid JSON: {error.msg} ({where})") from error
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}:{line}: not valid JSON: {error}") from error
        for record in value if isinstance(value, list) else [value]:
            yield line, record


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"duplicate key {key!r}")
        record[key] = value
    return record


def _prompt(index: int, record: Any) -> Prompt:
    if isinstance(record, str):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise ValueError('expected an object such as {"prompt": "Hello."}')
    named = frozenset(record)
    # Tables exported to JSON write null or "" in their empty cells.
    record = {k: v for k, v in record.items() if v is not None and (v != "" or k == "prompt")}
    if "text" in record and not record.keys() & FORMS:
        record["prompt"] = record.pop("text")
    columns = {key: value for key, value in record.items() if key not in keys.KNOWN}
    for key in columns:
        keys.check_own(key, named)
    forms = [form for form in FORMS if form in record]
    if len(forms) != 1:
        raise ValueError(f"needs exactly one of the keys {', '.join(FORMS)}")
    for key in ("id", "seed"):
        if isinstance(record.get(key), float) and record[key].is_integer():
            record[key] = int(record[key])  # pandas writes 7.0 in a column that has gaps
    if type(record.get("id")) is int:
        record["id"] = str(record["id"])
    for key, kind in TYPES.items():
        if key in record and type(record[key]) is not kind:
            raise ValueError(f"{key} must be {_TYPE_NAMES[kind]}, not {record[key]!r:.60}")
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError("holds half of a \\u surrogate pair") from error
    body = {key: record[key] for key in (*forms, *OPTIONS) if key in record}
    if "pronunciations" in record:
        body["pronunciations"] = checked_pronunciations(record["pronunciations"])
    voice, manner = record.get("voice"), None
    if isinstance(voice, dict):
        manner = parse({key: value for key, value in voice.items() if value != ""})
        voice = manner.name
    elif not isinstance(voice, str | None):
        raise ValueError(f"voice must be text or an object, not {voice!r:.60}")
    speed = checked_speed(record["speed"]) if "speed" in record else None
    return Prompt(index, body, record.get("id"), voice, record.get("seed"), manner, speed, columns)
