"""Bounds what a zip file may unpack to, before a library opens it. EPUB, docx and xlsx are zips."""

import zipfile
import zlib
from pathlib import Path

from omni_serve.errors import ConfigError

MAX_UNPACKED_BYTES = 256 << 20
MAX_ENTRIES = 10_000


def check_archive(path: Path) -> None:
    """Raise `ConfigError` unless `path` is a whole zip file within the limits."""
    try:
        if path.stat().st_size > MAX_UNPACKED_BYTES:
            raise ConfigError(f"{path} is larger than the limit of {MAX_UNPACKED_BYTES >> 20} MiB")
        with zipfile.ZipFile(path) as archive:
            _unpack(archive, path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"{path} is damaged, has a password, or is not what its name says: {error}"
        ) from error


def _unpack(archive: zipfile.ZipFile, path: Path) -> None:
    """Unpack every entry and discard it, since the sizes that a zip file states may be false."""
    entries = archive.infolist()
    if len(entries) > MAX_ENTRIES:
        raise ConfigError(f"{path} holds {len(entries)} files, and the limit is {MAX_ENTRIES}")
    num_bytes = 0
    for entry in entries:
        # The formats allow no others, and zipfile cannot unpack those a piece at a time.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile("it is not compressed with Deflate")
        entry.file_size = 2 * MAX_UNPACKED_BYTES  # or reading stops at the size that it claims
        with archive.open(entry) as file:
            while piece := file.read(1 << 20):
                num_bytes += len(piece)
                if num_bytes > MAX_UNPACKED_BYTES:
                    limit = MAX_UNPACKED_BYTES >> 20
                    raise ConfigError(f"{path} unpacks to more than the limit of {limit} MiB")
