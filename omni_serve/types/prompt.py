"""Checks a caller's prompt, and puts it in the form that a first stage receives."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from omni_serve.errors import InvalidRequest
from omni_serve.payload import Payload
from omni_serve.types.schema import Limits

Prompt = str | Mapping[str, Any]

CONTENT = ("prompt", "messages", "prompt_token_ids")
OPTIONS = ("tools", "tool_choice", "json_schema", "chat_template_kwargs", "skip_special_tokens")


def as_fields(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        raise InvalidRequest(f"a prompt is a str or a dict, not {type(prompt).__name__}", "prompt")
    known = (*CONTENT, *OPTIONS, "voice", "seed")
    fields = {key: value for key, value in prompt.items() if value is not None}
    for key in fields:
        if key not in known:
            raise InvalidRequest(f"unknown key {key!r} in a prompt; known: {known}", str(key))
    if sum(key in fields for key in CONTENT) != 1:
        raise InvalidRequest(f"a prompt needs exactly one of {', '.join(CONTENT)}", "prompt")
    return fields


def verbatim_text(fields: Mapping[str, Any], limits: Limits) -> str:
    for key in fields:
        if key != "prompt":
            raise InvalidRequest(f"verbatim reading takes plain text, not {key}", key)
    return _checked_text(fields["prompt"], limits, "input")


def first_payload(
    fields: Mapping[str, Any], takes: Collection[str], limits: Limits, listener: bool = False
) -> Payload:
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
    if "messages" in payload:
        _check_messages(payload["messages"], {*takes, "audio"} if listener else takes, limits)
    else:
        ids = payload["prompt_token_ids"]
        ids = payload["prompt_token_ids"] = ids.tolist() if hasattr(ids, "tolist") else ids
        if not (isinstance(ids, list | tuple) and ids and all(type(id) is int for id in ids)):
            message = "prompt_token_ids must be a list of one or more integers"
            raise InvalidRequest(message, "prompt_token_ids")
    return payload


def not_taken(kind: str) -> str:
    advice = "; --config voice has a listener for it" if kind == "audio" else ""
    return f"this pipeline's model does not take {kind} input{advice}"


def media_parts(payload: Mapping[str, Any]) -> list[Any]:
    parts = (part for message in payload.get("messages", ()) for part in _parts(message))
    return [part for part in parts if part["type"] != "text"]


def has_audio(payload: Payload) -> bool:
    return any(part["type"] == "audio" for part in media_parts(payload))


def recording(data: Any, language: Any, prompt: Any, temperature: Any, limits: Limits) -> Payload:
    """What a listener receives for a transcription."""
    if not isinstance(data, bytes | bytearray | memoryview):
        message = f"the audio must be the bytes of a file, not {type(data).__name__}"
        raise InvalidRequest(message, "file")
    if not (data := bytes(data)):
        raise InvalidRequest("the file is empty", "file")
    if len(data) > limits.max_media_bytes:
        limit = f"the limit is {limits.max_media_bytes} (limits.max_media_bytes)"
        raise InvalidRequest(f"the file has {len(data)} bytes; {limit}", "file")
    if not (isinstance(temperature, int | float) and 0 <= temperature <= 1):
        raise InvalidRequest(f"temperature must be from 0 to 1, not {temperature!r}", "temperature")
    payload = {"file": data, "temperature": float(temperature)}
    for name, hint in {"language": language, "prompt": prompt}.items():
        # Forms send their empty fields.
        if hint is not None and (not isinstance(hint, str) or hint.strip()):
            payload[name] = _checked_text(hint, limits, name).strip()
    return payload


def _checked_text(text: Any, limits: Limits, param: str) -> str:
    if not isinstance(text, str):
        raise InvalidRequest(f"{param} must be text, not {type(text).__name__}", param)
    if not text.strip():
        raise InvalidRequest(f"{param} is blank", param)
    if len(text) > limits.max_text_chars:
        limit = f"the limit is {limits.max_text_chars} (limits.max_text_chars)"
        raise InvalidRequest(f"{param} has {len(text)} characters; {limit}", param)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        where = f"half of a surrogate pair at character {error.start}"
        raise InvalidRequest(f"{param} is not valid Unicode: {where}", param) from None
    return text


def _check_messages(messages: Any, takes: Collection[str], limits: Limits) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequest("messages must be a list of one or more messages", "messages")
    if len(messages) > limits.max_messages:
        limit = f"the limit is {limits.max_messages} (limits.max_messages)"
        raise InvalidRequest(f"there are {len(messages)} messages; {limit}", "messages")
    texts, has_media = [], False
    for part in (part for message in messages for part in _parts(message)):
        kind, data = part.get("type"), part.get("data")
        if kind == "text" and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif kind not in ("image", "audio", "video") or not isinstance(data, bytes):
            raise InvalidRequest(
                "a part is {'type': 'text', 'text': str} or "
                "{'type': 'image' | 'audio' | 'video', 'data': bytes}",
                "messages",
            )
        elif kind not in takes:
            raise InvalidRequest(not_taken(kind), "messages")
        elif len(data) > limits.max_media_bytes:
            limit = f"the limit is {limits.max_media_bytes} (limits.max_media_bytes)"
            raise InvalidRequest(f"the {kind} has {len(data)} bytes; {limit}", "messages")
        else:
            has_media = True
    if not has_media or "".join(texts).strip():
        _checked_text("".join(texts), limits, "messages")


def _parts(message: Any) -> Iterator[Mapping[str, Any]]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequest("each message is a dict with a role", "messages")
    content = message.get("content") or []
    if isinstance(content, str):
        yield {"type": "text", "text": content}
    elif isinstance(content, list | tuple) and all(isinstance(p, Mapping) for p in content):
        yield from content
    else:
        raise InvalidRequest("a message's content is text or a list of parts", "messages")
