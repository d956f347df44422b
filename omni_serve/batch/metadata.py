"""Lists a folder's audio the way that Hugging Face's `audiofolder` reads it."""

import json
import logging
import math
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from omni_serve.batch.atomic import json_line, write_file, writing

log = logging.getLogger("omni_serve")

METADATA = "metadata.jsonl"
LINKS = "audiofolder-train"
"""A word like "test" in one file's name makes `datasets` load that file alone, as a split. It looks
at folders' names first, so then this one has links to everything."""
_SPLITS = "train|training|validation|valid|dev|val|test|testing|eval|evaluation"
_MISLEADING = re.compile(rf"(^|[-._ 0-9])({_SPLITS})[-._ 0-9]|^metadata\.(csv|parquet)$|\.zip$")
_OURS = ("id", "text", "spoken_text", "voice", "seed", "speed", "seconds")
_TAKEN = re.compile(rf"audio|prompt|{'|'.join(_OURS)}|(.*_)?file_names?", re.DOTALL)
Records = Callable[[], Iterator[dict[str, Any]]]


def remove(folder: Path) -> None:
    with writing(folder):
        if _is_ours(folder / METADATA):
            (folder / METADATA).unlink()
        if (folder / LINKS).is_dir():
            shutil.rmtree(folder / LINKS)


def write(folder: Path, records: Records, with_prompts: bool) -> None:
    """After `remove`. It reads the manifest's records twice, rather than hold them."""
    if (folder / METADATA).exists():
        log.warning("%s is not one that a run wrote, so it was left as it is", folder / METADATA)
        return
    kinds: dict[str, set[type]] = defaultdict(set)
    for record in records():
        for key, value in _row(record, with_prompts).items():
            kinds[key] |= {_kind(value)} - {type(None)}
    rows = (_row(record, with_prompts) for record in records())
    cells = ({key: _cell(row.get(key), kinds[key]) for key in kinds} for row in rows)
    write_file(folder / METADATA, map(json_line, cells))
    if any(map(_MISLEADING.search, os.listdir(folder))):
        try:
            (folder / LINKS).mkdir()
            for name in (*(record["wav"] for record in records()), METADATA):
                (folder / LINKS / name).symlink_to(f"../{name}")
        except OSError as error:
            cure = 'Give load_dataset data_files="*" too, or it takes some names for splits'
            log.warning("cannot make links in %s: %s. %s", folder / LINKS, error.strerror, cure)


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        line = file.readline()
    return line.startswith(b'{"file_name": ') and b', "spoken_text": ' in line


def _row(record: dict[str, Any], with_prompts: bool) -> dict[str, Any]:
    row = {"file_name": record["wav"], **{key: record.get(key) for key in _OURS}}
    row |= {"speed": row["speed"] or 1.0} | ({"prompt": record["prompt"]} if with_prompts else {})
    for key, value in record.get("columns", {}).items():
        # With a "_" for each that it ends in, and one more, no two names become one.
        row[f"{key}_" if _TAKEN.fullmatch(key.rstrip("_")) else key] = value
    return row


def _kind(value: Any) -> type:
    """`object`, for what Arrow would refuse or change."""
    if isinstance(value, float) and not math.isfinite(value):
        return type(None)
    if isinstance(value, int) and abs(value) >= 2**63:
        return object
    if isinstance(value, list) and not (value and all(isinstance(item, str) for item in value)):
        return object if value else type(None)
    return type(value)


def _cell(value: Any, kinds: set[type]) -> Any:
    """Arrow wants one type in a column. Where there are several, all of it becomes text."""
    if _kind(value) is type(None):
        return value if value == [] and kinds == {list} else None
    if isinstance(value, str) or kinds in ({bool}, {int}, {list}):
        return value
    return float(value) if kinds <= {int, float} else json.dumps(value, ensure_ascii=False)
