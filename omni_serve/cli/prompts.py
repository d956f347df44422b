"""Prompt files: a prompt a line, or JSON Lines."""

import difflib
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_serve.config.text_file import SAVE_AS_UTF8, read_text
from omni_serve.errors import ConfigError
from omni_serve.types.prompt import OPTIONS
from omni_serve.voices.spec import Spec, parse

log = logging.getLogger("omni_serve")

_FORMS: dict[str, type] = {"prompt": str, "messages": list, "prompt_token_ids": list}
_TYPES = _FORMS | {"id": str, "seed": int}
_TYPE_NAMES = {str: "text", int: "a whole number", list: "a list"}
_KEYS = (*_TYPES, "voice", *OPTIONS)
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
    manner: Spec | None = None
    """All of `voice`, if that was an object."""

    @property
    def content(self) -> Any:
        """The text, the messages or the token ids."""
        return next(self.body[form] for form in _FORMS if form in self.body)


def read_prompts(
    path: Path, encoding: str | None = None, advice: str = SAVE_AS_UTF8
) -> list[Prompt]:
    text = read_text(path, encoding, advice)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _looks_like_json_lines(text):
        prompts = _from_json(text, path)
    else:
        lines = filter(None, (line.lstrip("\ufeff").strip() for line in text.split("\n")))
        prompts = [Prompt(index, {"prompt": line}) for index, line in enumerate(lines)]
    if not prompts:
        raise ConfigError(f"{path} holds no prompts")
    return prompts


def _looks_like_json_lines(text: str) -> bool:
    return re.match(rf'\s*\{{(?:[^\n]*,)?\s*"(?:{"|".join(_FORMS)})"\s*:', text) is not None


def _from_json(text: str, path: Path) -> list[Prompt]:
    prompts: list[Prompt] = []
    lines: dict[str, int] = {}
    unused: set[str] = set()
    for line, record in _records(text, path):
        try:
            prompt = _prompt(len(prompts), record, unused)
            if prompt.id in lines:
                raise ValueError(f"the id {prompt.id!r} is already on line {lines[prompt.id]}")
        except ValueError as error:
            raise ConfigError(f"{path}:{line}: {error}") from error
        if prompt.id is not None:
            lines[prompt.id] = line
        prompts.append(prompt)
    if unused:
        log.warning("%s: these keys are not used: %s", path, ", ".join(map(repr, sorted(unused))))
    return prompts


def _records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its line. One may span lines, and a list stands for its items."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates)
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


def _prompt(index: int, record: Any, unused: set[str]) -> Prompt:
    if isinstance(record, str):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise ValueError('expected an object such as {"prompt": "Hello."}')
    # Tables exported to JSON write null or "" in their empty cells.
    record = {k: v for k, v in record.items() if v is not None and (v != "" or k == "prompt")}
    if "text" in record and not record.keys() & _FORMS:
        record["prompt"] = record.pop("text")
    for key in record.keys() - _KEYS - unused:
        if close := difflib.get_close_matches(key.lower(), _KEYS, n=1, cutoff=0.75):
            raise ValueError(f"unknown key {key!r}. Did you mean {close[0]!r}?")
        unused.add(key)
    forms = [form for form in _FORMS if form in record]
    if len(forms) != 1:
        raise ValueError(f"needs exactly one of the keys {', '.join(_FORMS)}")
    for key in ("id", "seed"):
        if isinstance(record.get(key), float) and record[key].is_integer():
            record[key] = int(record[key])  # pandas writes 7.0 in a column that has gaps
    if type(record.get("id")) is int:
        record["id"] = str(record["id"])
    for key, kind in _TYPES.items():
        if key in record and type(record[key]) is not kind:
            raise ValueError(f"{key} must be {_TYPE_NAMES[kind]}, not {record[key]!r:.60}")
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError("holds half of a \\u surrogate pair") from error
    body = {key: record[key] for key in (*forms, *OPTIONS) if key in record}
    voice, manner = record.get("voice"), None
    if isinstance(voice, dict):
        manner = parse({key: value for key, value in voice.items() if value != ""})
        voice = manner.name
    elif not isinstance(voice, str | None):
        raise ValueError(f"voice must be text or an object, not {voice!r:.60}")
    return Prompt(index, body, record.get("id"), voice, record.get("seed"), manner)
