"""Reads a text file whose encoding is known for certain, and refuses any other."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from omni_serve.errors import ConfigError

SAVE_AS_UTF8 = "Save it as UTF-8"
NAME_ENCODING = (
    f"{SAVE_AS_UTF8}, or name its encoding: --encoding cp1252 for Western European text from "
    "Windows, cp1250 for Central European, cp1251 for Cyrillic, shift_jis for Japanese, and so on"
)
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(
    path: Path, encoding: str | None = None, advice: str = SAVE_AS_UTF8, html: bool = False
) -> str:
    """Return the file's text, with "\\n" for every line end. The arguments are `decode`'s."""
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
    """Decode the bytes of the file `path`: UTF-8, or UTF-16 or UTF-32 with a byte-order mark.

    Other bytes need an `encoding`, which with `html` the page itself may declare. Without one they
    are refused, and the error ends with `advice`.
    """
    own_encoding = _encoding_by_mark(data)
    text = _decode_or_none(data, own_encoding)
    # Stateful encodings such as ISO-2022-JP use only ASCII's bytes, so those prove nothing.
    is_unicode = text is not None and not data.isascii()

    if encoding is not None:
        named_text = _decode_as(data, encoding, path, "--encoding")
        if is_unicode and named_text != text:
            raise ConfigError(
                f"{path} is {own_encoding.upper()}, not {encoding}. Leave --encoding out"
            )
        text = named_text
    elif html and not is_unicode:
        declared = _declared_encoding(data)
        if declared is not None:
            text = _decode_as(data, declared, path, "its declared encoding")

    if text is None:
        known = "UTF-8, or in UTF-16 or UTF-32 with a byte-order mark"
        raise ConfigError(f"{path} is not text in {known}. {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_stream(pieces: Iterator[bytes], name: str) -> Iterator[str]:
    """Decode text while it arrives, as `decode` would with no `encoding`. Errors say `name`."""
    start = b""
    for piece in pieces:
        start += piece
        if not any(mark.startswith(start) for mark in _BYTE_ORDER_MARKS):
            break
    encoding = _encoding_by_mark(start).replace("utf-8", "utf-8-sig")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    refusal = ConfigError(f"{name} is not text in UTF-8. `iconv -f cp1252` converts from Windows")
    for piece in chain(filter(None, [start]), pieces, [b""]):
        try:
            text = decoder.decode(piece, final=not piece)
        except UnicodeError:
            raise refusal from None
        if "\0" in text:
            raise refusal
        yield text


def _encoding_by_mark(data: bytes) -> str:
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark))
    return next(marked, "utf-8")


def _decode_or_none(data: bytes, encoding: str) -> str | None:
    try:
        text = data.decode(encoding)
    except UnicodeError:
        return None
    if "\0" in text:  # UTF-16 without a mark, or no text at all
        return None
    return text.removeprefix("\ufeff")


def _decode_as(data: bytes, encoding: str, path: Path, named_by: str) -> str:
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ConfigError(
            f"{path}: {named_by} {encoding!r} is unknown. Try one like --encoding cp1252"
        ) from None
    except UnicodeError as error:
        raise ConfigError(f"{path} is not text in {encoding} ({named_by}): {error}") from error
    if "\0" in text:
        raise ConfigError(f"{path} is not text in {encoding} ({named_by}): it has zero bytes")
    return text.removeprefix("\ufeff")


def _declared_encoding(page: bytes) -> str | None:
    """Return the encoding that an HTML page declares, unless that is one of Unicode's."""
    from bs4.dammit import EncodingDetector  # slow to import, and only HTML needs it

    name = EncodingDetector.find_declared_encoding(page, is_html=True)
    if name is None or name.startswith("utf"):
        return None
    if name in ("iso-8859-1", "latin1", "us-ascii"):
        return "cp1252"  # Browsers read these names so, and pages rely on it.
    return name
