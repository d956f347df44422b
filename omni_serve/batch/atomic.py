"""Writes files whole or not at all."""

import errno
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omni_serve.errors import OmniError

PARTIAL = ".omni-serve-partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into advice."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = "Free some space" if full else "Choose a place that you can write to"
        raise OmniError(f"cannot write {path}: {error.strerror}. {advice}") from error


def write_file(path: Path, parts: Iterable[bytes]) -> None:
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def json_line(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False)
    # JSON allows these raw, but many readers split lines at them.
    text = re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda m: f"\\u{ord(m[0]):04x}", text)
    return f"{text}\n".encode()
