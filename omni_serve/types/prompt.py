"""Checks a caller's input against the limits, and puts it in the form that a first stage receives.

Every function here raises InvalidRequest, naming the key that is to blame.
"""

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
"""The keys that can hold a prompt's content. A prompt has exactly one of them."""

CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "json_schema",
    "strict_schema",
    "chat_template_kwargs",
    "skip_special_tokens",
)
"""The keys of a prompt that shape the thinker's reply."""

MOST_LANGUAGES = 100
MOST_PRONUNCIATIONS = 1_000
PRONUNCIATION_CHARS = 100
SLOWEST = 0.25
FASTEST = 4

_PROMPT_KEYS = (*CONTENT, *CHAT_OPTIONS, "voice", "seed", "speed", "pronunciations")
_STANDARD_ROLES = ("system", "user", "assistant", "tool")

_ASR_OPTIONS = {
    "likely_language": "take a likely language",
    "words": "give the times of words",
    "translate": "translate: that needs a multilingual model, not an English-only one",
}
"""The options that not every speech recogniser has, each with what one without it cannot do."""


# Prompts for a thinker


def as_fields(prompt: Prompt) -> dict[str, Any]:
    """Return a prompt as a dict that has only known keys, and none that is None."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        raise InvalidRequest(f"a prompt is a str or a dict, not {type(prompt).__name__}", "prompt")
    fields = {key: value for key, value in prompt.items() if value is not None}
    for key in fields:
        if key not in _PROMPT_KEYS:
            message = f"unknown key {key!r} in a prompt; known: {_PROMPT_KEYS}"
            raise InvalidRequest(message, str(key))
    if len(fields.keys() & set(CONTENT)) != 1:
        raise InvalidRequest(f"a prompt needs exactly one of {', '.join(CONTENT)}", "prompt")
    return fields


def first_payload(
    fields: Mapping[str, Any], takes: Collection[str], limits: Limits, has_asr: bool = False
) -> tuple[Payload, Query]:
    """Return the payload that the first stage receives for a prompt, and its typed view.

    `takes` is that stage's `Abilities.prompts`. If it is empty, only media are refused. With
    `has_asr`, a speech recogniser stands before the stage, so the prompt may also have audio.
    """
    payload = dict(fields)
    if "prompt" in payload:
        text = _checked_text(payload.pop("prompt"), limits, "prompt")
        payload["messages"] = [{"role": "user", "content": text}]
    for key in payload:
        if takes and key not in takes:
            raise InvalidRequest(f"this pipeline's model does not take {key}", key)

    content_key = _check_content_list(payload, limits)
    # The options are measured before anything reads them, since they may be huge.
    sizes = {key: _json_chars(payload[key], key) for key in CHAT_OPTIONS if key in payload}
    _check_total_size(sizes, limits)
    if takes:
        query = Query.of(payload)
    else:
        # A stage that declares nothing may give the options any shape.
        query = Query.of({content_key: payload[content_key]})
    sizes[content_key] = len(query.prompt_token_ids) + sum(map(message_chars, query.messages))
    _check_total_size(sizes, limits)
    expanded_size(query)  # This refuses schemas that are too large or too deep.

    media_kinds = set(takes)
    if has_asr:
        media_kinds.add("audio")
    _check_media(query, media_kinds, limits)
    if query.messages and not query.media:
        texts = [part.text or "" for message in query.messages for part in message.content]
        _checked_text("".join(texts), limits, "messages")
    return payload, query


def not_taken(kind: str) -> str:
    """Return the message that refuses a kind of media."""
    message = f"this pipeline's model does not take {kind} input"
    if kind == "audio":
        message += "; --config voice has a listener for it"
    return message


def message_chars(message: Message) -> int:
    """Count the characters that a chat template may write for a message.

    That is its text, and also its tool calls, reasoning, name and any further keys.
    """
    chars = 0
    for part in message.content:
        if part.text is not None:
            chars += max(len(part.text), 1)  # An empty text still becomes a line.
    if message.role not in _STANDARD_ROLES:
        chars += len(message.role)

    extras = _items_except(message.written, ("role", "content"))
    written_content = message.written.get("content")
    if isinstance(written_content, list | tuple):
        for written_part in written_content:
            extras += _items_except(written_part, ("type", "text", "data"))
    if extras:
        chars += _json_chars(extras, "messages")
    return chars


def _items_except(mapping: Mapping[str, object], keys: Collection[str]) -> list[tuple[str, object]]:
    return [(key, value) for key, value in mapping.items() if key not in keys]


def _check_content_list(payload: Payload, limits: Limits) -> str:
    """Check the list of messages or token ids, and return its key. An array becomes a list."""
    if "messages" in payload:
        key = "messages"
        limit_name = "max_messages"
    else:
        key = "prompt_token_ids"
        limit_name = "max_text_chars"
    if hasattr(payload[key], "tolist"):
        payload[key] = payload[key].tolist()
    items = payload[key]
    if not isinstance(items, list | tuple) or not items:
        raise InvalidRequest(f"{key} must be a list of one or more", key)
    _check_limit(f"{key} has {len(items)} items", len(items), limits, limit_name, key)
    return key


def _check_media(query: Query, kinds: Collection[str], limits: Limits) -> None:
    media = query.media
    _check_limit(f"messages has {len(media)} files", len(media), limits, "max_messages", "messages")
    for part in media:
        if part.type not in kinds:
            raise InvalidRequest(not_taken(part.type), "messages")
        if not part.data:
            raise InvalidRequest(f"the {part.type} has no data: give a file's bytes", "messages")
        size = len(part.data)
        found = f"the {part.type} has {size} bytes"
        _check_limit(found, size, limits, "max_media_bytes", "messages")


def _check_total_size(sizes: Mapping[str, int], limits: Limits) -> None:
    """Hold all of a prompt's text to one limit, and blame the key at which the sum passes it."""
    total = 0
    for key, size in sizes.items():
        total += size
        found = f"with {key} the prompt has {total} characters"
        _check_limit(found, total, limits, "max_text_chars", key)


def _json_chars(value: object, param: str) -> int:
    """Return a value's length as JSON, which is how a model reads it.

    Values that JSON lacks, such as arrays and bytes, are not text and count as one character.
    """
    try:
        return len(json.dumps(value, ensure_ascii=False, skipkeys=True, default=lambda _: 0))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{param} cannot be written as JSON: {error}", param) from None


# Text to read aloud, and how to speak


def verbatim_text(fields: Mapping[str, Any], limits: Limits) -> str:
    """Return the text of a prompt that is to be read aloud word for word."""
    for key in fields:
        if key != "prompt":
            raise InvalidRequest(f"verbatim reading takes plain text, not {key}", key)
    return _checked_text(fields["prompt"], limits, "input")


def check_piece(piece: object, before: int, limits: Limits) -> None:
    """Check one piece of a text that is being streamed in, after `before` characters of it."""
    if not isinstance(piece, str):
        raise InvalidRequest(f"a piece of input must be text, not {type(piece).__name__}", "input")
    size = before + len(piece)
    _check_limit(f"input has reached {size} characters", size, limits, "max_text_chars", "input")
    if piece.strip():
        _checked_text(piece, limits, "input")


def checked_speed(speed: object) -> float:
    """Return a speed of speech as a float, if it is a number within the range."""
    if isinstance(speed, numbers.Real) and not isinstance(speed, bool):
        within_range = speed <= FASTEST and not speed < SLOWEST  # NaN fails the first test.
        if within_range:
            return float(speed)
    raise InvalidRequest(
        f"speed must be a number from {SLOWEST} to {FASTEST}, not {speed!r:.60}", "speed"
    )


def checked_pronunciations(given: object) -> dict[str, str]:
    """Return a request's pronunciations, with the white space in each key normalised."""

    def refusal(cause: str) -> InvalidRequest:
        return InvalidRequest(f"pronunciations {cause}", "pronunciations")

    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise refusal(f"must map words to what is said for them, not be {type(given).__name__}")
    if len(given) > MOST_PRONUNCIATIONS:
        raise refusal(f"has {len(given)} entries; the limit is {MOST_PRONUNCIATIONS}")
    for key, said in given.items():
        if not (isinstance(key, str) and isinstance(said, str) and key.strip()):
            raise refusal(f"needs a word and text to say for it, not {key!r:.60}: {said!r:.60}")
        if max(len(key), len(said)) > PRONUNCIATION_CHARS:
            raise refusal(f"of {key!r:.60}: each side has at most {PRONUNCIATION_CHARS} characters")
    return {" ".join(key.split()): said for key, said in given.items()}


# Audio to transcribe


def transcription_payload(
    language: object, prompt: object, temperature: object, limits: Limits
) -> Payload:
    """Return the fields that a speech recogniser receives beside the recording."""
    if not (isinstance(temperature, int | float) and 0 <= temperature <= 1):
        raise InvalidRequest(f"temperature must be from 0 to 1, not {temperature!r}", "temperature")

    payload: Payload = {"temperature": float(temperature)}
    for name, hint in {"language": language, "prompt": prompt}.items():
        # HTML forms also send their empty fields.
        is_blank = isinstance(hint, str) and not hint.strip()
        if hint is not None and not is_blank:
            payload[name] = _checked_text(hint, limits, name).strip()
    return payload


def possible_languages(languages: object, payload: Payload, limits: Limits) -> Payload:
    """Return the fields that restrict language detection. A list of one sets `language`."""
    if not isinstance(languages, list | tuple | set) or len(languages) > MOST_LANGUAGES:
        raise InvalidRequest(f"languages must be a list of at most {MOST_LANGUAGES}", "languages")
    names = [_checked_text(name, limits, "languages").strip() for name in languages if name != ""]
    if not names:
        return {}
    if "language" in payload:
        raise InvalidRequest("give language or languages, not both", "languages")
    if len(names) == 1:
        return {"language": names[0]}
    return {"languages": names}


def asr_option_fields(
    given: Mapping[str, Any], honoured: Collection[str], limits: Limits
) -> Payload:
    """Return the fields for optional features of speech recognition, if this model has them."""
    payload = {name: value for name, value in given.items() if value not in (None, False, "")}
    for name, value in payload.items():
        if name == "likely_language":
            payload[name] = _checked_text(value, limits, name).strip()
        elif value is not True:
            raise InvalidRequest(f"{name} must be True or False, not {value!r}", name)
        if name not in honoured:
            raise InvalidRequest(f"this pipeline's listener cannot {_ASR_OPTIONS[name]}", name)
    if "words" in payload and "translate" in payload:
        raise InvalidRequest("the words of a translation were not said, so have no times", "words")
    return payload


# Checks for every kind of input


def _checked_text(text: object, limits: Limits, param: str) -> str:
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


def _check_limit(found: str, size: int, limits: Limits, limit_name: str, param: str) -> None:
    """Refuse a size beyond the named limit. The error starts with `found`."""
    limit = getattr(limits, limit_name)
    if size > limit:
        raise InvalidRequest(f"{found}; the limit is {limit} (limits.{limit_name})", param)
