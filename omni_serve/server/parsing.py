"""Parses a client's JSON and base64 without stalling the event loop, which all streams share.

msgspec cannot be interrupted and holds the GIL, and a body within `limits.max_body_bytes` can keep
it busy for seconds. So large JSON is first scanned in slices, and refused if it would be slow to
parse. What passes `check_json` is small except for its media, so later steps need no such care.
"""

import binascii
import re
from typing import TypeAlias

import msgspec
from pydantic import JsonValue

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.server.throttle import LoopThrottle

_JSON_SLICE_BYTES = 1 << 14
_BASE64_SLICE_CHARS = 1 << 18
_WIDE_ESCAPE = re.compile(rb"\\u(?!00)")

_MediaPaths: TypeAlias = "bool | dict[str, _MediaPaths]"
"""True for a value that is media, False for one that holds none, or else the paths by key."""

_CHAT_PART_MEDIA: _MediaPaths = {
    "input_audio": {"data": True},
    "image_url": {"url": True},
    "audio_url": {"url": True},
    "video_url": {"url": True},
}
_REALTIME_ITEM_MEDIA: _MediaPaths = {"content": {"audio": True, "image_url": True}}
_MEDIA_PATHS: _MediaPaths = {
    "ref_audio": True,
    "items": {"ref_audio": True},
    "messages": {"content": _CHAT_PART_MEDIA},
    "audio": True,
    "item": _REALTIME_ITEM_MEDIA,
    "response": {"input": _REALTIME_ITEM_MEDIA},
}
"""Where base64 may stand in a body or an event. A list's items have the paths of the list."""


def max_json_values(limits: Limits) -> int:
    return max(50_000, 25 * limits.max_messages)


def max_json_objects(limits: Limits) -> int:
    return max_json_values(limits) // 5


def max_json_chars(limits: Limits) -> int:
    """Return the limit on all keys and strings but media.

    It is above what the model may read, since hints and the fields that SDKs echo count too.
    """
    return max(1_000_000, 5 * limits.max_text_chars)


async def read_json(data: bytes | bytearray, limits: Limits) -> JsonValue:
    """Parse strict JSON, with valid Unicode and finite numbers. Give the result to `check_json`."""
    if len(data) <= _JSON_SLICE_BYTES:
        return _decode(data, limits)
    scanner = _JsonScanner(limits)
    pace = LoopThrottle()
    for start in range(0, len(data), _JSON_SLICE_BYTES):
        scanner.feed(bytes(data[start : start + _JSON_SLICE_BYTES]))
        await pace.rest()
    value = _decode(data, limits)
    await pace.rest()
    return value


def check_json(value: JsonValue, limits: Limits) -> None:
    """Refuse JSON that is too deep, or has too much text or an integer too large for a stage."""
    chars_left = max_json_chars(limits)

    def visit(value: JsonValue, media_paths: _MediaPaths, depth: int) -> None:
        nonlocal chars_left
        if isinstance(value, str):
            if media_paths is not True:
                chars_left -= len(value)
            if chars_left < 0:
                raise _too_much_text(limits)
        elif isinstance(value, int):
            if not -(2**63) <= value < 2**64:
                raise InvalidRequest("JSON has an integer of more than 64 bits")
        elif isinstance(value, list):
            if depth > limits.max_json_depth:
                raise _too_deep(limits)
            for item in value:
                visit(item, media_paths, depth + 1)
        elif isinstance(value, dict):
            if depth > limits.max_json_depth:
                raise _too_deep(limits)
            all_keys = "".join(value)
            visit(all_keys, False, depth)
            paths_by_key = media_paths if isinstance(media_paths, dict) else {}
            for key, item in value.items():
                try:
                    visit(item, paths_by_key.get(key, False), depth + 1)
                except InvalidRequest as error:
                    # Each level overwrites this, so the error names the outermost key.
                    error.param = key[:200]
                    raise

    try:
        visit(value, _MEDIA_PATHS, 1)
    except RecursionError:
        raise _too_deep(limits) from None


def parse_arguments(text: str, limits: Limits) -> JsonValue:
    """Parse a tool call's arguments, or return them as written if they are not JSON within limits.

    Clients also send back calls that the token limit cut short, and the model is to see those too.
    """
    if len(text) > limits.max_text_chars:
        return text
    if text.count(",") + text.count("[") + text.count("{") > max_json_values(limits):
        return text
    try:
        value = _decode(text.encode(), limits)
        check_json(value, limits)
    except InvalidRequest:
        return text
    return value


async def from_base64(text: str, param: str, start: int = 0) -> bytes:
    """Decode `text[start:]`, which may be broken into lines. An error names the field `param`."""
    decoded = []
    pending = ""
    pace = LoopThrottle()
    try:
        for offset in range(start, len(text), _BASE64_SLICE_CHARS):
            piece = text[offset : offset + _BASE64_SLICE_CHARS]
            pending += piece.replace("\n", "").replace("\r", "")
            # The last group of four stays pending, because only there may padding stand.
            num_ready = max(0, len(pending) - 1) // 4 * 4
            ready = pending[:num_ready]
            pending = pending[num_ready:]
            if "=" in ready:
                raise ValueError("it goes on after its padding")
            decoded.append(binascii.a2b_base64(ready, strict_mode=True))
            await pace.rest()
        if len(pending) % 4:
            raise ValueError("its length is no multiple of four")
        decoded.append(binascii.a2b_base64(pending, strict_mode=True))
    except ValueError as error:
        raise InvalidRequest(f"{param} is not valid base64: {error}", param) from None
    return b"".join(decoded)


class _JsonScanner:
    """Counts what makes JSON slow to parse, and raises as soon as a count passes its limit.

    It takes slices that are cut anywhere. In the bystander benchmark, the requests that it refuses
    would otherwise hold the event loop for 100 to 350 ms each. With it they take 30 ms at most.
    """

    def __init__(self, limits: Limits) -> None:
        self.num_values = 0
        self.num_objects = 0
        self._limits = limits
        self._num_quotes = 0
        self._slow_bytes = 0
        """Escapes, and the whole of each non-ASCII string: one emoji quadruples a string's size."""
        self._cut_escape = b""
        self._string_is_ascii = True
        self._uncounted_string_bytes = 0

    def feed(self, piece: bytes) -> None:
        self._slow_bytes += piece.count(b"\\")
        # With escaped backslashes and quotes blanked out, every quote begins or ends a string.
        piece = (self._cut_escape + piece).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        # An escape at the very end can be recognised only together with the next slice.
        escape_start = piece.find(b"\\", -3)
        if escape_start < 0:
            escape_start = len(piece)
        self._cut_escape = piece[escape_start:]

        first_run, *later_runs = piece[:escape_start].split(b'"')
        self._count(first_run)
        for run in later_runs:
            self._num_quotes += 1
            self._string_is_ascii = True
            self._uncounted_string_bytes = 0
            self._count(run)
        self._check_limits()

    def _count(self, run: bytes) -> None:
        """Count bytes that lie wholly inside one string, or wholly between two."""
        in_string = self._num_quotes % 2 == 1
        if not in_string:
            num_objects = run.count(b"{")
            self.num_objects += num_objects
            self.num_values += num_objects + run.count(b"[") + run.count(b",")
            return
        self._uncounted_string_bytes += len(run)
        if not run.isascii() or _WIDE_ESCAPE.search(run):
            self._string_is_ascii = False
        if not self._string_is_ascii:
            self._slow_bytes += self._uncounted_string_bytes
            self._uncounted_string_bytes = 0

    def _check_limits(self) -> None:
        max_values = max_json_values(self._limits)
        # A value has at most two strings, which are its key and itself.
        if self.num_values > max_values or self._num_quotes // 4 > max_values:
            raise InvalidRequest(f"the JSON has more than {max_values} values")
        max_objects = max_json_objects(self._limits)
        if self.num_objects > max_objects:
            raise InvalidRequest(f"the JSON has more than {max_objects} objects")
        max_slow_bytes = 8 * max_json_chars(self._limits)
        if self._slow_bytes > max_slow_bytes:
            raise InvalidRequest(
                f"the JSON has more than {max_slow_bytes} bytes of escapes and of text beyond "
                "ASCII; see limits.max_text_chars"
            )


def _decode(data: bytes | bytearray, limits: Limits) -> JsonValue:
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
        f"the JSON has more than {max_json_chars(limits)} characters besides its media; the limit "
        f"for text is {limits.max_text_chars} (limits.max_text_chars)"
    )
