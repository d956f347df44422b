"""The lines of `manifest.jsonl`, in format 3: what each one holds, and how it is read back."""

import hashlib
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import msgspec
from pydantic import JsonValue

from omni_serve.errors import ConfigError

FORMAT = 3
MANIFEST = "manifest.jsonl"
RETIRED_MANIFEST = "manifest.retired.jsonl"
"""Lists the results whose prompts have left the prompt file. Their files stay until a prune."""
RETIRED_FOLDER = "retired"
"""A result moves to this subfolder when another prompt needs its files' names."""
HEAD_BYTES = 256

_LINE_START = b'{"index": '
_WHOSE_LINE = re.compile(rb'\{"index": (\d+), "id": (null|"(?:[^"\\]|\\.)*")')
_IN_EVERY_FORMAT = {"index", "id", "prompt", "fingerprint", "files"}
_LINE_BREAKING = re.compile("[\x85\u2028\u2029\ud800-\udfff]")
"""JSON allows these characters unescaped, but many readers split lines at them."""


class Checksum(TypedDict):
    """Tells a file as it was written from a copy that was cut short, and from a user's edit."""

    bytes: int
    sha256: str
    head_crc32: int


class Verification(TypedDict):
    """What `--verify` found in the take that was kept."""

    takes: int
    faults: list[dict[str, Any]]
    """The fields of each `Fault`."""


class Record(TypedDict):
    """One prompt's line. docs/batch.md explains the keys."""

    index: int
    id: str | None
    prompt: JsonValue
    text: str | None
    spoken_text: NotRequired[str | None]
    wav: str | None
    seconds: float | None
    bytes: NotRequired[int | None]
    voice: str | None
    seed: int | None
    asked_seed: NotRequired[int]
    speed: NotRequired[float]
    finish_reason: str | None
    error: str | None
    fingerprint: str
    warnings: list[str]
    files: list[str]
    transcript: NotRequired[str]
    pronunciations: NotRequired[dict[str, dict[str, str]]]
    columns: NotRequired[dict[str, JsonValue]]
    verification: NotRequired[Verification]
    remake_error: NotRequired[str]
    format: int
    migrated_from: NotRequired[int]
    key: str
    variant: NotRequired[str]
    source: NotRequired[str]
    checksums: dict[str, Checksum]
    recipe: dict[str, Any] | None
    words: NotRequired[list[tuple[str, float, float]]]


def checksum(data: bytes) -> Checksum:
    return {
        "bytes": len(data),
        "sha256": hashlib.sha256(data).hexdigest(),
        "head_crc32": zlib.crc32(data[:HEAD_BYTES]),
    }


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_digest(value: object) -> str:
    """A short hash of JSON data. Ids and file names are made with it, so it must never change."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class ResultKeys:
    """Gives each prompt, in order, the key by which later runs find its result.

    A prompt with an id is known by that. Any other is known by its content, and by how often the
    same content came before, so that its result follows it when lines are added or removed.
    """

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def next(self, id: str | None, content: JsonValue) -> str:
        if id is not None:
            return f"id:{id}"
        digest = short_digest(content)
        self._seen[digest] += 1
        return f"prompt:{digest}:{self._seen[digest]}"


def json_line(record: Mapping[str, object]) -> bytes:
    text = json.dumps(record, ensure_ascii=False)
    if not text.isascii():
        text = _LINE_BREAKING.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return f"{text}\n".encode()


def encode_json(value: object) -> bytes:
    """Compact JSON, quickly. Half a surrogate pair, from an odd file name, needs the slow way."""
    try:
        return msgspec.json.encode(value, enc_hook=float)
    except UnicodeEncodeError:
        return json.dumps(value).encode()


def decode_json(data: bytes) -> Any:
    """Like `json.loads`, which is several times slower, but alone takes all that it writes."""
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(data)


class ManifestReader:
    """Yields a manifest's records, of any format. A manifest that no run wrote is refused."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.torn: tuple[int, str | None] | None = None
        """The index and the id on a last line that a kill or a power cut left unfinished."""
        self.is_ragged = False
        """Whether the last line lacks its end, be it torn or whole."""

    def __iter__(self) -> Iterator[Record]:
        if not os.path.lexists(self._path):
            return
        try:
            with self._path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    self.is_ragged = not line.endswith(b"\n")
                    record = self._parse(line, number)
                    if record is not None:
                        yield record
        except OSError as error:
            raise ConfigError(f"cannot read {self._path}: {error.strerror}") from error

    def _parse(self, line: bytes, number: int) -> Record | None:
        line = line.rstrip(b"\0")  # A power cut can leave zeros where the last write was due.
        if not line.strip():
            return None
        try:
            record = decode_json(line)
        except ValueError:
            if line.endswith(b"\n") or not _LINE_START.startswith(line[: len(_LINE_START)]):
                raise self._not_ours(number) from None
            whose = _WHOSE_LINE.match(line)
            if whose:
                self.torn = (int(whose[1]), json.loads(whose[2]))
            return None
        if not isinstance(record, dict) or not record.keys() >= _IN_EVERY_FORMAT:
            raise self._not_ours(number)
        if not isinstance(record["files"], list) or not all(map(_is_inside, record["files"])):
            raise self._not_ours(number)
        if record.get("format", FORMAT) != FORMAT:
            raise ConfigError(
                f"{self._path}:{number}: this result is of format {record['format']!r}, which "
                "only a newer omni-serve can read"
            )
        return cast(Record, record)

    def _not_ours(self, number: int) -> ConfigError:
        return ConfigError(
            f"{self._path}:{number}: omni-serve did not write this line, and a run would replace "
            "the file. Move the file away, or choose another folder with --output-wav"
        )


def _is_inside(name: object) -> bool:
    """Whether a manifest names a file where a run puts results, and so nothing outside."""
    if not isinstance(name, str):
        return False
    name = name.removeprefix(f"{RETIRED_FOLDER}/")
    return "/" not in name and name not in ("", ".", "..")
