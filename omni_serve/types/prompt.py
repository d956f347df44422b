"""Checks a caller's prompt, and puts it in the form that a first stage receives."""

import json
import numbers
from collections.abc import Collection, Mapping
from typing import Any

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.payload import Payload
from omni_serve.types.json_schema import expanded_size
from omni_serve.types.query import Message, Query

Prompt = str | Mapping[str, Any]

CONTENT = ("prompt", "messages", "prompt_token_ids")
OPTIONS = (
    *("tools", "tool_choice", "json_schema", "strict_schema"),
    *("chat_template_kwargs", "skip_special_tokens"),
)
_HEARING = {
    "likely_language": "take a likely language",
    "words": "give the times of words",
    "translate": "translate: that needs a multilingual model, not an English-only one",
}
MOST_LANGUAGES = 100
MOST_PRONUNCIATIONS, PRONUNCIATION_CHARS = 1_000, 100
SLOWEST, FASTEST = 0.25, 4
_ROLES = ("system", "user", "assistant", "tool")


def as_fields(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        raise InvalidRequest(f"a prompt is a str or a dict, not {type(prompt).__name__}", "prompt")
    known = (*CONTENT, *OPTIONS, "voice", "seed", "speed", "pronunciations")
    fields = {key: value for key, value in prompt.items() if value is not None}
    for key in fields:
        if key not in known:
            raise InvalidRequest(f"unknown key {key!r} in a prompt; known: {known}", str(key))
    if sum(key in fields for key in CONTENT) != 1:
        raise InvalidRequest(f"a prompt needs exactly one of {', '.join(CONTENT)}", "prompt")
    return fields


def checked_speed(speed: Any) -> float:
    number = isinstance(speed, numbers.Real) and not isinstance(speed, bool)
    if not (number and SLOWEST <= speed <= FASTEST):
        wanted = f"a number from {SLOWEST} to {FASTEST}"
        raise InvalidRequest(f"speed must be {wanted}, not {speed!r:.60}", "speed")
    return float(speed)


def checked_pronunciations(given: Any) -> dict[str, str]:
    def refuse(cause: str) -> InvalidRequest:
        return InvalidRequest(f"pronunciations {cause}", "pronunciations")

    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise refuse(f"must map words to what is said for them, not be {type(given).__name__}")
    if len(given) > MOST_PRONUNCIATIONS:
        raise refuse(f"has {len(given)} entries; the limit is {MOST_PRONUNCIATIONS}")
    for key, said in given.items():
        if not (isinstance(key, str) and isinstance(said, str) and key.strip()):
            raise refuse(f"needs a word and text to say for it, not {key!r:.60}: {said!r:.60}")
        if max(len(key), len(said)) > PRONUNCIATION_CHARS:
            raise refuse(f"of {key!r:.60}: each side has at most {PRONUNCIATION_CHARS} characters")
    return {" ".join(key.split()): said for key, said in given.items()}


def verbatim_text(fields: Mapping[str, Any], limits: Limits) -> str:
    for key in fields:
        if key != "prompt":
            raise InvalidRequest(f"verbatim reading takes plain text, not {key}", key)
    return _checked_text(fields["prompt"], limits, "input")


def check_piece(piece: Any, before: int, limits: Limits) -> None:
    """Of a text that comes in pieces, after `before` characters."""
    if not isinstance(piece, str):
        raise InvalidRequest(f"a piece of input must be text, not {type(piece).__name__}", "input")
    size = before + len(piece)
    _check_limit(f"input has reached {size} characters", size, limits, "max_text_chars", "input")
    if piece.strip():
        _checked_text(piece, limits, "input")


def first_payload(
    fields: Mapping[str, Any], takes: Collection[str], limits: Limits, listener: bool = False
) -> tuple[Payload, Query]:
    """`takes` is the first stage's `Abilities.prompts`. If it is empty, only media is refused.

    With a `listener` before that stage, it takes audio too.
    """
    payload = dict(fields)
    if "prompt" in payload:
        text = _checked_text(payload.pop("prompt"), limits, "prompt")
        payload["messages"] = [{"role": "user", "content": text}]
    for key in payload:
        if takes and key not in takes:
            raise InvalidRequest(f"this pipeline's model does not take {key}", key)
    form = "messages" if "messages" in payload else "prompt_token_ids"
    items = payload[form]
    items = payload[form] = items.tolist() if hasattr(items, "tolist") else items
    if not (isinstance(items, list | tuple) and items):
        raise InvalidRequest(f"{form} must be a list of one or more", form)
    most = "max_messages" if form == "messages" else "max_text_chars"
    _check_limit(f"{form} has {len(items)} items", len(items), limits, most, form)
    sizes = {key: _json_chars(payload[key], key) for key in OPTIONS if key in payload}
    _check_sizes(sizes, limits)
    # A stage that declares nothing may give the options any shape.
    query = Query.of(payload if takes else {form: items})
    size = len(query.prompt_token_ids) + sum(map(message_chars, query.messages))
    _check_sizes(sizes | {form: size}, limits)
    expanded_size(query)
    files = len(query.media)
    _check_limit(f"messages has {files} files", files, limits, "max_messages", form)
    for part in query.media:
        if part.type not in takes and not (listener and part.type == "audio"):
            raise InvalidRequest(not_taken(part.type), "messages")
        if not (size := len(part.data)):
            raise InvalidRequest(f"the {part.type} has no data: give a file's bytes", "messages")
        _check_limit(f"the {part.type} has {size} bytes", size, limits, "max_media_bytes", form)
    if query.messages and not query.media:
        texts = (part.text or "" for message in query.messages for part in message.content)
        _checked_text("".join(texts), limits, form)
    return payload, query


def not_taken(kind: str) -> str:
    advice = "; --config voice has a listener for it" if kind == "audio" else ""
    return f"this pipeline's model does not take {kind} input{advice}"


def recording(data: Any, language: Any, prompt: Any, temperature: Any, limits: Limits) -> Payload:
    """What a listener receives for a transcription."""
    if not isinstance(data, bytes | bytearray | memoryview):
        message = f"the audio must be the bytes of a file, not {type(data).__name__}"
        raise InvalidRequest(message, "file")
    if not (data := bytes(data)):
        raise InvalidRequest("the file is empty", "file")
    _check_limit(f"the file has {len(data)} bytes", len(data), limits, "max_media_bytes", "file")
    if not (isinstance(temperature, int | float) and 0 <= temperature <= 1):
        raise InvalidRequest(f"temperature must be from 0 to 1, not {temperature!r}", "temperature")
    payload = {"file": data, "temperature": float(temperature)}
    for name, hint in {"language": language, "prompt": prompt}.items():
        # Forms send their empty fields.
        if hint is not None and (not isinstance(hint, str) or hint.strip()):
            payload[name] = _checked_text(hint, limits, name).strip()
    return payload


def possible_languages(languages: Any, recording: Payload, limits: Limits) -> Payload:
    """What a listener receives of them. A list of one is the `language`."""
    if not isinstance(languages, list | tuple | set) or len(languages) > MOST_LANGUAGES:
        raise InvalidRequest(f"languages must be a list of at most {MOST_LANGUAGES}", "languages")
    names = [_checked_text(name, limits, "languages").strip() for name in languages if name != ""]
    if names and "language" in recording:
        raise InvalidRequest("give language or languages, not both", "languages")
    if len(names) == 1:
        return {"language": names[0]}
    return {"languages": names} if names else {}


def hearing_options(given: Mapping[str, Any], honoured: Collection[str], limits: Limits) -> Payload:
    """What a listener receives of the options that not every listener has."""
    payload = {name: value for name, value in given.items() if value not in (None, False, "")}
    for name, value in payload.items():
        if name == "likely_language":
            payload[name] = _checked_text(value, limits, name).strip()
        elif value is not True:
            raise InvalidRequest(f"{name} must be True or False, not {value!r}", name)
        if name not in honoured:
            raise InvalidRequest(f"this pipeline's listener cannot {_HEARING[name]}", name)
    if {"words", "translate"} <= payload.keys():
        raise InvalidRequest("the words of a translation were not said, so have no times", "words")
    return payload


def _checked_text(text: Any, limits: Limits, param: str) -> str:
    if not isinstance(text, str):
        raise InvalidRequest(f"{param} must be text, not {type(text).__name__}", param)
    if not text.strip():
        raise InvalidRequest(f"{param} is blank", param)
    _check_limit(f"{param} has {len(text)} characters", len(text), limits, "max_text_chars", param)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        where = f"half of a surrogate pair at character {error.start}"
        raise InvalidRequest(f"{param} is not valid Unicode: {where}", param) from None
    return text


def _check_limit(found: str, size: int, limits: Limits, name: str, param: str) -> None:
    if size > (limit := getattr(limits, name)):
        raise InvalidRequest(f"{found}; the limit is {limit} (limits.{name})", param)


def _check_sizes(sizes: Mapping[str, int], limits: Limits) -> None:
    """All of a prompt's text shares one limit. The key that passes it is the one to blame."""
    total = 0
    for key, size in sizes.items():
        total += size
        found = f"with {key} the prompt has {total} characters"
        _check_limit(found, total, limits, "max_text_chars", key)


def message_chars(message: Message) -> int:
    """Its text, and whatever else a template may write: calls, reasoning, names, further keys."""
    content = message.written.get("content")
    rest = [item for item in message.written.items() if item[0] not in ("role", "content")]
    for part in content if isinstance(content, list | tuple) else ():
        rest += [item for item in part.items() if item[0] not in ("type", "text", "data")]
    # An empty text still becomes a line.
    chars = sum(len(part.text) or 1 for part in message.content if part.text is not None)
    chars += 0 if message.role in _ROLES else len(message.role)
    return chars + (_json_chars(rest, "messages") if rest else 0)


def _json_chars(value: Any, param: str) -> int:
    """Its length as JSON, which is how a model reads it. Arrays and bytes are no text."""
    try:
        return len(json.dumps(value, ensure_ascii=False, skipkeys=True, default=lambda _: 0))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{param} cannot be written as JSON: {error}", param) from None
