"""Where `say` and `transcribe` write their result: standard output, or the file that -o names."""

import os
import signal
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import BinaryIO

from omni_serve.errors import ConfigError
from omni_serve.files import atomic_write, explain_write_errors

STANDARD_STREAM = "-"


def check_output(name: str) -> None:
    """Refuse, before a model loads, a name under which no file can be written."""
    if name == STANDARD_STREAM:
        return
    if not name or name.endswith(os.sep) or os.path.isdir(name):
        raise ConfigError(f"-o {name}: name a file, and not a folder")
    if os.path.exists(name):
        if not os.access(name, os.W_OK):
            raise ConfigError(f"-o {name}: the file is read-only")
    elif not os.path.isdir(os.path.dirname(os.path.realpath(name))):
        raise ConfigError(f"-o {name}: there is no folder {os.path.dirname(name)}")


def is_file(name: str) -> bool:
    """Whether the output is a plain file, as against a pipe or a device such as /dev/null."""
    if name == STANDARD_STREAM or os.path.dirname(name) in ("/dev", "/dev/fd"):
        return False
    return os.path.isfile(name) or not os.path.exists(name)


@contextmanager
def open_output(name: str) -> Iterator[BinaryIO]:
    """A file appears only once it is whole. Until then, any file of that name stays as it is."""
    path = Path("standard output" if name == STANDARD_STREAM else name)
    try:
        if name == STANDARD_STREAM:
            yield sys.stdout.buffer
        elif not is_file(name):
            with path.open("ab") as device:
                yield device
        else:
            target = Path(os.path.realpath(path))  # A link stays a link.
            mode = 0o666
            if target.exists():
                mode = stat.S_IMODE(target.stat().st_mode)
            with atomic_write(target, mode=mode) as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError:
        with explain_write_errors(path):
            raise


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Let SIGTERM and a closed terminal end the command as Ctrl-C does, leaving no part file."""

    def stop(number: int, frame: FrameType | None) -> None:
        raise SystemExit(128 + number)

    # A signal that is ignored, as under nohup, stays so.
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
