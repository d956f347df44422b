"""Lists a folder's audio the way that Hugging Face's `audiofolder` loader reads it."""

import hashlib
import json
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from pydantic import JsonValue

from omni_serve.batch.manifest import RETIRED_FOLDER, Record, file_digest, json_line
from omni_serve.files import atomic_write, explain_write_errors

log = logging.getLogger("omni_serve")

METADATA = "metadata.jsonl"
LINKS = "audiofolder-train"
"""A word like "test" in one file's name makes `datasets` load that file alone, as a split. It looks
at the names of folders first, so in that case this folder gets a link to every file."""

_SPLITS = "train|training|validation|valid|dev|val|test|testing|eval|evaluation"
_MISLEADING_NAME = re.compile(
    rf"(^|[-._ 0-9])({_SPLITS})[-._ 0-9]|^metadata\.(csv|parquet)$|\.zip$"
)
_OUR_COLUMNS = ("id", "text", "spoken_text", "voice", "seed", "speed", "seconds")
_RESERVED_COLUMN = re.compile(
    rf"audio|prompt|{'|'.join(_OUR_COLUMNS)}|(.*_)?file_names?", re.DOTALL
)

Records = Callable[[], Iterator[Record]]
"""Gives the records anew at each call, so that nobody holds them all parsed."""


class DatasetMetadata:
    """A folder's `metadata.jsonl`, with its folder of links.

    The file is ours only while it is exactly what the manifest gives. To keep that true through a
    kill, it is removed before the manifest changes and written afterwards. Any other is the user's.
    """

    def __init__(self, folder: Path, records: Records) -> None:
        """`records` are those of the manifest as it is on disk now, and must not change."""
        self._folder = folder
        self._path = folder / METADATA
        self._records_at_start = records

    def exists(self) -> bool:
        return os.path.lexists(self._path)

    @cached_property
    def _our_digest(self) -> str | None:
        """The file's hash, if it is ours. That takes long to tell, and an idle run never asks."""
        if not self._path.is_file() or self._path.is_symlink():
            return None
        digest = file_digest(self._path)
        ours = (_digest(self._records_at_start, with_prompts) for with_prompts in (False, True))
        if digest in ours:
            return digest
        return None

    def remove(self) -> None:
        """Removes the file and its links, unless someone else wrote or has edited it."""
        with explain_write_errors(self._path):
            if self._is_ours() or not os.path.lexists(self._path):
                self._remove_links()
                self._path.unlink(missing_ok=True)
        self._our_digest = None

    @contextmanager
    def replacing(self, records: Records, with_prompts: bool) -> Iterator[None]:
        """Lists these records once the block has put them in the manifest."""
        if self._our_digest and self._our_digest == _digest(records, with_prompts):
            yield
            return
        self.remove()
        yield
        # Results of format 1 have no `spoken_text`, and alone they would make a poor data set.
        if any(
            record["wav"] and record.keys() & {"spoken_text", "columns"} for record in records()
        ):
            self._write(records, with_prompts)

    def _is_ours(self) -> bool:
        return self._path.is_file() and file_digest(self._path) == self._our_digest

    def _write(self, records: Records, with_prompts: bool) -> None:
        if os.path.lexists(self._path):
            log.warning(
                "%s was written or edited by someone else, so it was left as it is. Move it away "
                "and resume, to get a list of the present results",
                self._path,
            )
            return
        with explain_write_errors(self._path), atomic_write(self._path) as file:
            file.writelines(_lines(records, with_prompts))
        if any(map(_MISLEADING_NAME.search, os.listdir(self._folder))):
            self._write_links(records)

    def _write_links(self, records: Records) -> None:
        links = self._folder / LINKS
        audio_names = (record["wav"] for record in records() if record["wav"])
        try:
            links.mkdir()
            for name in (METADATA, *audio_names):
                link = links / name
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(self._link_target(link))
        except OSError as error:
            cure = 'Give load_dataset data_files="*" too, or it takes some names for splits'
            log.warning("cannot make links in %s: %s. %s", links, error.strerror, cure)

    def _remove_links(self) -> None:
        """Removes the links that `_write_links` made, and each folder that this leaves empty."""
        links = self._folder / LINKS
        if links.is_symlink() or not self._is_our_link(links / METADATA):
            return
        paths = [*links.glob(f"{RETIRED_FOLDER}/*"), *links.iterdir()]
        for link in filter(self._is_our_link, paths):
            link.unlink()
            if not os.listdir(link.parent):
                link.parent.rmdir()

    def _is_our_link(self, link: Path) -> bool:
        return link.is_symlink() and os.readlink(link) == self._link_target(link)

    def _link_target(self, link: Path) -> str:
        name = link.relative_to(self._folder / LINKS)
        return os.path.relpath(self._folder / name, link.parent)


def _digest(records: Records, with_prompts: bool) -> str:
    digest = hashlib.sha256()
    for line in _lines(records, with_prompts):
        digest.update(line)
    return digest.hexdigest()


def _lines(records: Records, with_prompts: bool) -> Iterator[bytes]:
    """One line for each audio file. Every line has every column, in one type, as Arrow needs."""
    column_types: dict[str, set[type]] = defaultdict(set)
    for row in _rows(records, with_prompts):
        for column, value in row.items():
            column_types[column] |= {_arrow_type(value)} - {type(None)}
    for row in _rows(records, with_prompts):
        cells = {column: _cell(row.get(column), types) for column, types in column_types.items()}
        yield json_line(cells)


def _rows(records: Records, with_prompts: bool) -> Iterator[dict[str, JsonValue]]:
    for record in records():
        if not record["wav"]:
            continue
        row: dict[str, JsonValue] = {
            "file_name": record["wav"],
            "id": record["id"],
            "text": record["text"],
            "spoken_text": record.get("spoken_text"),
            "voice": record["voice"],
            "seed": record["seed"],
            "speed": record.get("speed", 1.0),
            "seconds": record["seconds"],
        }
        if with_prompts:
            row["prompt"] = record["prompt"]
        for column, value in record.get("columns", {}).items():
            # `audio` becomes `audio_`, and `audio_` becomes `audio__`, so no two names become one.
            if _RESERVED_COLUMN.fullmatch(column.rstrip("_")):
                column += "_"
            row[column] = value
        yield row


def _arrow_type(value: JsonValue) -> type:
    """The type that Arrow would give the value, or `object` if Arrow would refuse or change it."""
    if isinstance(value, float) and not math.isfinite(value):
        return type(None)
    if isinstance(value, int) and abs(value) >= 2**63:
        return object
    if value == []:
        return type(None)
    if isinstance(value, list) and not all(isinstance(item, str) for item in value):
        return object
    return type(value)


def _cell(value: JsonValue, column_types: set[type]) -> JsonValue:
    """The value in its column's type. A column that mixes types becomes text."""
    if value == [] and column_types == {list}:
        return value
    if _arrow_type(value) is type(None):
        return None
    if isinstance(value, str) or column_types in ({bool}, {int}, {list}):
        return value
    if isinstance(value, int | float) and column_types <= {int, float}:
        return float(value)
    return json.dumps(value, ensure_ascii=False)
