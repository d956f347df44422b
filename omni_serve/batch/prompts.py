"""Reads prompt files: a prompt a line, JSON Lines, or a table."""

import hashlib
import json
import logging
import re
import sys
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from omni_serve.batch import keys
from omni_serve.batch.delimited import begins_with_a_header, read_delimited
from omni_serve.batch.documents.book import KINDS, Book
from omni_serve.batch.documents.plain import looks_like_document
from omni_serve.batch.manifest import short_digest
from omni_serve.batch.table import table_records
from omni_serve.batch.workbook import read_workbook
from omni_serve.errors import ConfigError
from omni_serve.loading.text_file import SAVE_AS_UTF8, decode, read_text
from omni_serve.text.parser import voices_outside_blocks
from omni_serve.text.spans import ParsedText
from omni_serve.types.prompt import CHAT_OPTIONS, checked_pronunciations, checked_speed
from omni_serve.voices.request import VoiceRequest, parse_voice

log = logging.getLogger("omni_serve")

STANDARD_INPUT = Path("-")
_MAX_PIPED_BYTES = 1 << 30
_TYPE_NAMES = {str: "text", int: "a whole number", list: "a list"}
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Files joined with `cat` have byte-order marks inside.
_JSON_PROMPT = re.compile(rf'\s*\{{(?:[^\n]*,)?\s*"(?:{"|".join(keys.FORMS)})"\s*:')
_JSON_OBJECTS = re.compile(r'\s*(?:\[\s*)?\{\s*"')


@dataclass(frozen=True, slots=True)
class BatchPrompt:
    """One prompt of a file, with the options that it sets for itself."""

    index: int
    body: dict[str, Any]
    """What `AsyncOmni.stream` takes as its prompt, without the voice, the seed and the speed."""
    id: str | None = None
    voice: VoiceRequest | None = None
    seed: int | None = None
    speed: float | None = None
    columns: dict[str, JsonValue] = field(default_factory=dict)
    """The user's own keys, which only go to the results."""
    parsed: ParsedText | None = None
    """The spans of a document's paragraph, which is not parsed again as Markdown."""

    @property
    def content(self) -> Any:
        """The text, the messages or the token ids."""
        return next(self.body[form] for form in keys.FORMS if form in self.body)

    @property
    def options(self) -> dict[str, JsonValue]:
        """What else shapes the result, such as tools, or the voice that a paragraph inherits."""
        options = {key: value for key, value in self.body.items() if key not in keys.FORMS}
        if self.parsed is not None:
            options["document"] = dict(self.parsed.context)
        return options

    @property
    def variant(self) -> str | None:
        """A hash of what a line without an id sets for itself, or None if it sets nothing."""
        own = [self.voice and self.voice.model_dump(exclude_unset=True), self.seed, self.speed]
        if self.id is not None or (own == [None, None, None] and not self.options):
            return None
        return short_digest([*own, self.options])

    @property
    def tagged_voices(self) -> list[str]:
        """The voices that tags in the text change to."""
        if self.parsed is not None:
            return self.parsed.voices
        return voices_outside_blocks(self.body.get("prompt", ""))


def read_prompts(
    path: Path, encoding: str | None = None, advice: str = SAVE_AS_UTF8
) -> list[BatchPrompt]:
    """`advice` ends the error for a file that is not Unicode."""
    suffix = path.suffix.lower()
    if KINDS.get(suffix) in ("EPUB", "docx") and zipfile.is_zipfile(path):
        raise ConfigError(f"{path} is no file of prompts. To read it aloud, use run --document")
    if path == STANDARD_INPUT:
        path = Path("standard input")
        prompts = _from_standard_input(path, encoding, advice)
    elif suffix in (".xlsx", ".xlsm") and zipfile.is_zipfile(path):
        if encoding is not None:
            raise ConfigError(f"{path} is a workbook, which has no encoding. Leave --encoding out")
        prompts = _from_records(table_records(read_workbook(path), path), path)
    else:
        if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
            advice = "Save it as .xlsx or .csv, without a password"
        prompts = _from_text(read_text(path, encoding, advice), path)
    if not prompts:
        raise ConfigError(f"{path} holds no prompts")
    return prompts


def book_prompts(book: Book) -> list[BatchPrompt]:
    ids = paragraph_ids(paragraph.text for paragraph in book.paragraphs)
    return [
        BatchPrompt(index, {"prompt": paragraph.text}, ids[index], parsed=paragraph.parsed)
        for index, paragraph in enumerate(book.paragraphs)
    ]


def paragraph_ids(texts: Iterable[str]) -> list[str]:
    """A paragraph's id comes from its text, so it keeps its result wherever it moves."""
    ids = []
    seen: Counter[str] = Counter()
    for text in texts:
        id = f"p-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        seen[id] += 1
        if seen[id] > 1:
            id += f"-{seen[id]}"
        ids.append(id)
    return ids


def _from_standard_input(name: Path, encoding: str | None, advice: str) -> list[BatchPrompt]:
    """No suffix tells the format here, so it is JSON or a table if it begins like one."""
    if sys.stdin is None:
        raise ConfigError(f"{name} is closed")
    data = sys.stdin.buffer.read(_MAX_PIPED_BYTES + 1)
    if len(data) > _MAX_PIPED_BYTES:
        raise ConfigError(f"{name} has more than {_MAX_PIPED_BYTES >> 30} GiB of prompts")
    text = decode(data, name, encoding, advice)
    if _JSON_OBJECTS.match(text):
        return _from_records(_json_records(text, name), name)
    return _from_text(text, name, is_named_table=begins_with_a_header(text))


def _from_text(text: str, path: Path, is_named_table: bool = False) -> list[BatchPrompt]:
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json") or _JSON_PROMPT.match(text):
        return _from_records(_json_records(text, path), path)
    table = read_delimited(text, path, is_named_table)
    if table:
        return _from_records(table_records(table, path), path)
    if KINDS.get(suffix) in ("Markdown", "HTML") or looks_like_document(text):
        cure = "To read it aloud by paragraphs and chapters, use run --document"
        log.warning("%s looks like a document, but each line is taken as a prompt. %s", path, cure)
    lines = [line.lstrip("\ufeff").strip() for line in text.split("\n")]
    return [BatchPrompt(index, {"prompt": line}) for index, line in enumerate(filter(None, lines))]


def _from_records(records: Iterable[tuple[int, object]], path: Path) -> list[BatchPrompt]:
    """`records` are the file's JSON values or rows, each with the number of its line."""
    prompts: list[BatchPrompt] = []
    line_of_id: dict[str, int] = {}
    for line, record in records:
        try:
            prompt = _parse_prompt(len(prompts), record)
            if prompt.id in line_of_id:
                raise ValueError(f"the id {prompt.id!r} is already on line {line_of_id[prompt.id]}")
        except ValueError as error:
            raise ConfigError(f"{path}:{line}: {error}") from error
        if prompt.id is not None:
            line_of_id[prompt.id] = line
        prompts.append(prompt)
    own_keys = sorted({key for prompt in prompts for key in prompt.columns})
    if own_keys:
        names = ", ".join(map(repr, own_keys))
        log.warning("%s: these keys go to the results, and are otherwise not used: %s", path, names)
    return prompts


def _json_records(text: str, path: Path) -> Iterator[tuple[int, object]]:
    """Each JSON value with its line. One may span lines, and a list stands for its items."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates, parse_constant=_constant)
    line = 1
    start = 0
    found = _NOT_SPACE.search(text)
    while found:
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise ConfigError(f"{path}:{line}: not valid JSON: {error.msg} ({where})") from error
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}:{line}: not valid JSON: {error}") from error
        if not isinstance(value, list):
            value = [value]
        for record in value:
            yield line, record
        found = _NOT_SPACE.search(text, end)


def _constant(name: str) -> float | None:
    """Python writes NaN for a table's empty cell. Infinity is a value, and is checked as one."""
    if name == "NaN":
        return None
    return float(name)


def _without_duplicates(pairs: list[tuple[str, JsonValue]]) -> dict[str, JsonValue]:
    record: dict[str, JsonValue] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"duplicate key {key!r}")
        record[key] = value
    return record


def _parse_prompt(index: int, record: object) -> BatchPrompt:
    """Raises ValueError, to which the caller adds the file and the line."""
    if isinstance(record, str):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise ValueError('expected an object such as {"prompt": "Hello."}')
    fields = _filled_fields(record)
    columns = {key: value for key, value in fields.items() if key not in keys.KNOWN}
    for key in columns:
        keys.check_own_key(key, frozenset(record))
    forms = [form for form in keys.FORMS if form in fields]
    if len(forms) != 1:
        raise ValueError(f"needs exactly one of the keys {', '.join(keys.FORMS)}")
    _check_types(fields)

    body = {key: fields[key] for key in (*forms, *CHAT_OPTIONS) if key in fields}
    if "pronunciations" in fields:
        body["pronunciations"] = checked_pronunciations(fields["pronunciations"])
    speed = None
    if "speed" in fields:
        speed = checked_speed(fields["speed"])
    for key, value in body.items():
        if _with_finite_numbers(value) != value:
            raise ValueError(f"{key} holds a number that is not finite")
    return BatchPrompt(
        index,
        body,
        id=fields.get("id"),
        voice=_parse_voice(fields.get("voice")),
        seed=fields.get("seed"),
        speed=speed,
        columns={key: _with_finite_numbers(value) for key, value in columns.items()},
    )


def _filled_fields(record: dict[str, Any]) -> dict[str, Any]:
    """The record without the marks that a table leaves when it is exported to JSON."""
    fields = {}
    for key, value in record.items():
        is_empty_cell = value is None or (value == "" and key != "prompt")
        if not is_empty_cell:
            fields[key] = value
    if "text" in fields and not fields.keys() & keys.FORMS:
        fields["prompt"] = fields.pop("text")
    for key in ("id", "seed"):
        if isinstance(fields.get(key), float) and fields[key].is_integer():
            fields[key] = int(fields[key])  # pandas writes 7.0 in a column that has gaps.
    if type(fields.get("id")) is int:
        fields["id"] = str(fields["id"])
    return fields


def _check_types(fields: dict[str, Any]) -> None:
    for key, expected in keys.TYPES.items():
        if key in fields and type(fields[key]) is not expected:
            raise ValueError(f"{key} must be {_TYPE_NAMES[expected]}, not {fields[key]!r:.60}")
    try:
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError("holds half of a \\u surrogate pair") from error


def _with_finite_numbers(value: JsonValue) -> JsonValue:
    """The value with each infinity as text, since a manifest must stay valid JSON."""
    if isinstance(value, str):
        return value
    return json.loads(json.dumps(value), parse_constant=str)


def _parse_voice(voice: JsonValue) -> VoiceRequest | None:
    if voice is None:
        return None
    if isinstance(voice, str):
        return VoiceRequest(name=voice)
    if isinstance(voice, dict):
        return parse_voice({key: value for key, value in voice.items() if value != ""})
    raise ValueError(f"voice must be text or an object, not {voice!r:.60}")
