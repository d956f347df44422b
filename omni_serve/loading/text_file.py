"""Reads a text file as people's editors save it."""

import codecs
import logging
from pathlib import Path

from omni_serve.errors import ConfigError

log = logging.getLogger("omni_serve")

SAVE_AS_UTF8 = "Save it as UTF-8"
NAME_ENCODING = f"{SAVE_AS_UTF8}, or name its encoding, as in --encoding cp1251"
_UNMARKED = ["utf-8", "windows-1252"]
_EMPTY = (codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)


def read_text(
    path: Path, encoding: str | None = None, advice: str = SAVE_AS_UTF8, html: bool = False
) -> str:
    """The file's text, with "\\n" for every line end. `advice` is for one that is not Unicode."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    return decode(data, path, encoding, advice, html)


def decode(
    data: bytes,
    path: Path,
    encoding: str | None = None,
    advice: str = SAVE_AS_UTF8,
    html: bool = False,
) -> str:
    """The same for bytes that are at hand. With `html`, those that are not Unicode may say what."""
    text, found = _decoded(data)
    if html and encoding is None and found in (None, "windows-1252"):
        encoding = _declared(data)
    if encoding is not None:
        told = _decoded_as(data, encoding, path)
        if found and found.startswith("utf") and told != text:
            raise ConfigError(f"{path} is {found.upper()}, not {encoding}. Leave --encoding out")
        text = told
    elif found is None:
        known = "UTF-8, Windows-1252 or UTF-16 with a byte-order mark"
        raise ConfigError(f"{path} is not text in {known}. {advice}")
    elif found == "windows-1252":
        log.warning("%s is not Unicode, and was read as Windows-1252. Garbled? %s", path, advice)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decoded(data: bytes) -> tuple[str, str | None]:
    """By its mark, or else as UTF-8 or Windows-1252. The encoding is None if it is none of them."""
    if data.isascii() or data in _EMPTY:  # Most are, and the import would slow every command.
        text = "" if data in _EMPTY else data.decode()
        return text, None if "\0" in text else "ascii"
    from bs4.dammit import UnicodeDammit

    # Latin-1 fits any bytes, so it never comes to guessing, which misreads short files.
    read = UnicodeDammit(data, user_encodings=[*_UNMARKED, "latin-1"])
    text, found = read.unicode_markup or "", read.original_encoding
    sure = [mark] if (mark := read.detector.sniffed_encoding) else _UNMARKED
    return text, found if found in sure and "\0" not in text else None


def _declared(data: bytes) -> str | None:
    from bs4.dammit import EncodingDetector

    name = EncodingDetector.find_declared_encoding(data, is_html=True)
    if name == "utf-8":  # the bytes have shown that it is not
        return None
    # Browsers read these as Windows-1252, and pages rely on it.
    return "cp1252" if name in ("iso-8859-1", "latin1", "us-ascii") else name


def _decoded_as(data: bytes, encoding: str, path: Path) -> str:
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise ConfigError(f"--encoding {encoding!r} is unknown. Try one like cp1251") from None
    except UnicodeError as error:
        raise ConfigError(f"{path} is not text in {encoding} (--encoding): {error}") from error
    if "\0" in text:
        raise ConfigError(f"{path} is not text in {encoding} (--encoding): it has zero bytes")
    return text
