"""A client's JSON and base64, at a bounded cost to everyone else.

The parser cannot be interrupted, so what would make it slow is counted first, in slices. What it
returns is then small but for its media, so that no later step needs limits of its own.
"""

import binascii
import re
from typing import Any

import msgspec

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.server.pace import Pace

_SLICE = 1 << 14
_WIDE_ESCAPE = re.compile(rb"\\u(?!00)")

_URL = {"url": True}
_PART = {"input_audio": {"data": True}, "image_url": _URL, "audio_url": _URL, "video_url": _URL}
_ITEM = {"content": {"audio": True, "image_url": True}}
_MEDIA = {
    "ref_audio": True,
    "items": {"ref_audio": True},
    "messages": {"content": _PART},
    "audio": True,
    "item": _ITEM,
    "response": {"input": _ITEM},
}
"""The keys that lead to base64, in a chat and in Realtime's events. Lists are passed through."""


def most_values(limits: Limits) -> int:
    return max(50_000, 25 * limits.max_messages)


def most_objects(limits: Limits) -> int:
    return most_values(limits) // 5


def most_chars(limits: Limits) -> int:
    """Above the model's share, since keys, hints and what SDKs echo count too."""
    return max(1_000_000, 5 * limits.max_text_chars)


async def read_json(data: bytes | bytearray, limits: Limits) -> Any:
    """Strict JSON: valid Unicode and finite numbers. Give the result to `check_json`."""
    if len(data) <= _SLICE:
        return _decoded(data, limits)
    census, pace = _Census(limits), Pace()
    for start in range(0, len(data), _SLICE):
        census.feed(bytes(data[start : start + _SLICE]))
        await pace.rest()
    value = _decoded(data, limits)
    await pace.rest()
    return value


def check_json(value: Any, limits: Limits) -> None:
    """Refuses what a stage cannot be sent, and more text than any request has a use for."""
    room = most_chars(limits)

    def visit(value: Any, media: Any, depth: int) -> None:
        nonlocal room
        kind = type(value)
        if kind is str:
            room -= 0 if media is True else len(value)
            if room < 0:
                raise _too_much_text(limits)
        elif kind is int and not -(2**63) <= value < 2**64:
            raise InvalidRequest("JSON has an integer of more than 64 bits")
        elif kind is list or kind is dict:
            if depth > limits.max_json_depth:
                raise _too_deep(limits)
            if kind is list:
                for item in value:
                    visit(item, media, depth + 1)
                return
            visit("".join(value), None, depth)
            for key, item in value.items():
                try:
                    visit(item, media.get(key) if type(media) is dict else None, depth + 1)
                except InvalidRequest as error:
                    error.param = key[:200]  # The outermost is the last to say.
                    raise

    try:
        visit(value, _MEDIA, 1)
    except RecursionError:
        raise _too_deep(limits) from None


def parse_arguments(text: str, limits: Limits) -> Any:
    """A call's arguments as a value or, if they are not JSON that a prompt can hold, as written."""
    if len(text) > limits.max_text_chars or sum(map(text.count, ",[{")) > most_values(limits):
        return text
    try:
        value = _decoded(text.encode(), limits)
        check_json(value, limits)
    except InvalidRequest:
        return text
    return value


async def from_base64(text: str, param: str, start: int = 0) -> bytes:
    """Of `text[start:]`, which may be broken into lines."""
    pieces, held, pace = [], "", Pace()
    try:
        for at in range(start, len(text), 16 * _SLICE):
            held += text[at : at + 16 * _SLICE].replace("\n", "").replace("\r", "")
            # The last group stays behind: only there may padding stand.
            whole = max(0, len(held) - 1) // 4 * 4
            if "=" in held[:whole]:
                raise ValueError("it goes on after its padding")
            pieces.append(binascii.a2b_base64(held[:whole], strict_mode=True))
            held = held[whole:]
            await pace.rest()
        if len(held) % 4:
            raise ValueError("its length is no multiple of four")
        pieces.append(binascii.a2b_base64(held, strict_mode=True))
    except ValueError as error:
        raise InvalidRequest(f"{param} is not valid base64: {error}", param) from None
    return b"".join(pieces)


class _Census:
    """Counts what JSON will cost to parse, from pieces that are cut anywhere."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.values = self.objects = self._quotes = 0
        self._slow_bytes = 0
        """Escapes, and all of each string that is not ASCII: one emoji makes it four times as
        large in memory."""
        self._held = b""
        self._length, self._wide = 0, False

    def feed(self, piece: bytes) -> None:
        self._slow_bytes += piece.count(b"\\")
        piece = (self._held + piece).replace(b"\\\\", b"__")
        piece = piece.replace(b'\\"', b"__")
        cut = at if (at := piece.find(b"\\", -3)) >= 0 else len(piece)
        piece, self._held = piece[:cut], piece[cut:]
        for index, run in enumerate(piece.split(b'"')):
            if index:
                self._quotes += 1
                self._length, self._wide = 0, False
            if self._quotes % 2:
                self._length += len(run)
                self._wide = self._wide or not run.isascii() or bool(_WIDE_ESCAPE.search(run))
                if self._wide:
                    self._slow_bytes += self._length
                    self._length = 0
            else:
                self.objects += (objects := run.count(b"{"))
                self.values += objects + run.count(b"[") + run.count(b",")
        self._check()

    def _check(self) -> None:
        limits = self._limits
        # A value has at most two strings, its key and itself.
        if max(self.values, self._quotes // 4) > most_values(limits):
            raise InvalidRequest(f"the JSON has more than {most_values(limits)} values")
        if self.objects > most_objects(limits):
            raise InvalidRequest(f"the JSON has more than {most_objects(limits)} objects")
        if self._slow_bytes > (most := 8 * most_chars(limits)):
            message = f"the JSON has more than {most} bytes of escapes and of text beyond ASCII"
            raise InvalidRequest(f"{message}; see limits.max_text_chars")


def _decoded(data: bytes | bytearray, limits: Limits) -> Any:
    try:
        return msgspec.json.decode(data)
    except RecursionError:
        raise _too_deep(limits) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def _too_deep(limits: Limits) -> InvalidRequest:
    depth = limits.max_json_depth
    return InvalidRequest(f"JSON is nested deeper than {depth} levels (limits.max_json_depth)")


def _too_much_text(limits: Limits) -> InvalidRequest:
    return InvalidRequest(
        f"the JSON has more than {most_chars(limits)} characters besides its media; the limit "
        f"for text is {limits.max_text_chars} (limits.max_text_chars)"
    )
