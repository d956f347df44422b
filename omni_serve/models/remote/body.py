"""Writes a first stage's prompt as the body of a chat completion request."""

import io
import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any

from omni_serve.config.schema import Sampling
from omni_serve.engines.base import Setup
from omni_serve.errors import InvalidRequest
from omni_serve.generation.sampling import override
from omni_serve.generation.text.special_tokens import SpecialTokenEscaper
from omni_serve.models.remote.args import PENALTIES, RemoteArgs
from omni_serve.types.query import Function, Message, Query
from omni_serve.types.request import Request

JsonObject = dict[str, Any]

_FILE_SIGNATURES = {
    "image": (
        (0, b"\x89PNG", "png"),
        (0, b"\xff\xd8\xff", "jpeg"),
        (8, b"WEBP", "webp"),
        (0, b"GIF8", "gif"),
        (0, b"BM", "bmp"),
    ),
    "video": ((4, b"ftyp", "mp4"), (0, b"\x1a\x45\xdf\xa3", "webm"), (8, b"AVI ", "x-msvideo")),
}
"""For each kind of media: the offset of a format's signature, the signature, and its subtype."""

_KNOWN_FORMATS = {"image": "png, jpeg, webp, gif or bmp", "video": "mp4, mov, webm, mkv or avi"}

_AUDIO_RATE = 16_000
"""The sample rate of speech encoders."""

# The server's tokenizer is unknown, so this escapes the special tokens of the common families.
_ESCAPER = SpecialTokenEscaper(
    r"<[|｜][^\s<>]{1,40}>|<(?:start|end)_of_\w{1,20}>|<(?:bos|eos)>|</?(?:s|think|tool_call|"
    r"tool_response)>|\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\]",
    "\N{ZERO WIDTH SPACE}",
)


def request_body(setup: Setup, args: RemoteArgs, request: Request, query: Query) -> JsonObject:
    """Return the body for one request. This decodes any audio, which can take seconds."""
    stage = setup.stage
    query = _ESCAPER.escape_query(query)
    messages = _messages(query.messages, setup.limits.max_media_seconds)
    if stage.system_prompt and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": stage.system_prompt})

    body: JsonObject = {}
    if stage.model:
        body["model"] = stage.model
    body |= args.extra_body
    body["messages"] = messages
    body["stream"] = True
    body |= _tool_fields(query)
    body |= _option_fields(query)
    variables = (stage.chat_template_kwargs or {}) | query.chat_template_kwargs
    if variables:
        body["chat_template_kwargs"] = {**body.get("chat_template_kwargs", {}), **variables}

    for name, value in _sampling_fields(stage.sampling, request).items():
        for server_name in _server_names(name, args.rename):
            body[server_name] = value
    return body


def sets_max_tokens(stage_sampling: Sampling, request: Request) -> bool:
    """Return whether the request or the YAML sets `max_tokens`, as opposed to its default."""
    return "max_tokens" in request.sampling or "max_tokens" in stage_sampling.model_fields_set


def _sampling_fields(stage_sampling: Sampling, request: Request) -> JsonObject:
    sampling = override(stage_sampling, request.sampling)
    fields = sampling.model_dump(include={"temperature", "top_p"})
    # Servers refuse a limit that does not fit in the context beside the prompt, so the default
    # limit is not sent. The engine applies it while it reads the reply.
    if sets_max_tokens(stage_sampling, request):
        fields["max_tokens"] = sampling.max_tokens
    # OpenAI refuses some of these, so they are sent only when they are in use.
    fields |= sampling.model_dump(include={"top_k", "stop", *PENALTIES}, exclude_defaults=True)
    fields["seed"] = request.seed % 2**31  # Some servers keep it in 32 bits.
    fields["stream_options"] = {"include_usage": True}
    return fields


def _server_names(name: str, rename: Mapping[str, str | None]) -> list[str]:
    """Return the names under which one of our parameters is sent."""
    if name in rename:
        new_name = rename[name]
        if new_name is None:
            return []
        return [new_name]
    if name == "repetition_penalty":
        # llama.cpp has a name of its own for this, and ignores the usual one.
        return [name, "repeat_penalty"]
    return [name]


def _tool_fields(query: Query) -> JsonObject:
    if not query.tools:
        return {}
    fields: JsonObject = {"tools": [tool.written for tool in query.allowed_tools]}
    if isinstance(query.tool_choice, Function):
        # llama.cpp ignores a named choice. One required tool means the same on every server.
        fields["tool_choice"] = "required"
    elif query.tool_choice != "auto":
        fields["tool_choice"] = query.tool_choice
    return fields


def _option_fields(query: Query) -> JsonObject:
    fields: JsonObject = {}
    if query.json_schema in ({}, {"type": "object"}):
        fields["response_format"] = {"type": "json_object"}
    elif query.json_schema is not None:
        json_schema: JsonObject = {"name": "reply", "schema": query.json_schema}
        if query.strict_schema:
            json_schema["strict"] = True
        fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}

    # vLLM takes one setting for all of a prompt's media.
    processor_kwargs: JsonObject = {}
    for part in query.media:
        if part.fps:
            processor_kwargs["fps"] = part.fps
        if part.max_pixels:
            processor_kwargs["max_pixels"] = part.max_pixels
    if processor_kwargs:
        fields["mm_processor_kwargs"] = processor_kwargs

    if not query.skip_special_tokens:
        fields["skip_special_tokens"] = False
    return fields


def _messages(messages: Sequence[Message], max_seconds: float) -> list[JsonObject]:
    """Return the messages in OpenAI's form.

    Servers pair tool calls with their results by id. The calls in a `Result` have no ids, so calls
    and results that lack one get one here, in order.
    """
    converted = []
    unanswered_ids: list[str] = []
    for turn, original in enumerate(messages):
        message = dict(original.written)
        if isinstance(message.get("content"), list | tuple):
            message["content"] = [_content_part(part, max_seconds) for part in message["content"]]
        if original.tool_calls:
            message["tool_calls"] = [
                _tool_call(call, default_id=f"call_{turn}_{index}")
                for index, call in enumerate(original.tool_calls)
            ]
            unanswered_ids = [call["id"] for call in message["tool_calls"]]
        elif original.role == "tool" and unanswered_ids:
            answered_id = message.setdefault("tool_call_id", unanswered_ids[0])
            unanswered_ids = [id for id in unanswered_ids if id != answered_id]
        converted.append(message)
    return converted


def _tool_call(call: Function, default_id: str) -> JsonObject:
    arguments = call.arguments
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {
        "id": call.written.get("id") or default_id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


def _content_part(part: Mapping[str, Any], max_seconds: float) -> JsonObject:
    kind = part["type"]
    if kind == "text":
        return dict(part)
    data = part["data"]
    if kind == "audio":
        wav = b64encode(_as_wav(data, max_seconds)).decode()
        return {"type": "input_audio", "input_audio": {"data": wav, "format": "wav"}}
    for offset, signature, subtype in _FILE_SIGNATURES[kind]:
        if data.startswith(signature, offset):
            url = f"data:{kind}/{subtype};base64,{b64encode(data).decode()}"
            return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
    message = f"the {kind} is of an unknown format; send {_KNOWN_FORMATS[kind]}"
    raise InvalidRequest(message, "messages")


def _as_wav(data: bytes, max_seconds: float) -> bytes:
    """Convert audio to 16-bit mono wav, the one format that every server takes."""
    import soundfile

    from omni_serve.audio.decode import decode_audio

    samples = decode_audio(data, _AUDIO_RATE, max_seconds).clip(-1, 1)
    file = io.BytesIO()
    soundfile.write(file, samples, _AUDIO_RATE, "PCM_16", format="WAV")
    return file.getvalue()
