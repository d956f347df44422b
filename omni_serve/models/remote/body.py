"""From a first stage's prompt to the body of a chat completion request."""

import io
import json
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from omni_serve.engines.base import Setup
from omni_serve.errors import InvalidRequest
from omni_serve.generation.sampling import override
from omni_serve.generation.text.special_tokens import SpecialTokenEscaper
from omni_serve.models.remote.args import PENALTIES, RemoteArgs
from omni_serve.payload import Payload
from omni_serve.types.query import Function, Message, Query
from omni_serve.types.request import Request

_SIGNATURES = {
    "image": (
        (0, b"\x89PNG", "png"),
        (0, b"\xff\xd8\xff", "jpeg"),
        (8, b"WEBP", "webp"),
        (0, b"GIF8", "gif"),
        (0, b"BM", "bmp"),
    ),
    "video": ((4, b"ftyp", "mp4"), (0, b"\x1a\x45\xdf\xa3", "webm"), (8, b"AVI ", "x-msvideo")),
}
_AUDIO_RATE = 16_000
"""What speech encoders listen at."""
_literal = SpecialTokenEscaper(
    r"<[|｜][^\s<>]{1,40}>|<(?:start|end)_of_\w{1,20}>|<(?:bos|eos)>|</?(?:s|think|tool_call|"
    r"tool_response)>|\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\]",
    "\N{ZERO WIDTH SPACE}",
)
"""The server's tokenizer is unknown, so these are the control tokens of the common families."""


def request_body(setup: Setup, args: RemoteArgs, request: Request, query: Query) -> bytes:
    stage, query = setup.stage, _literal.query(query)
    messages = list(_messages(query.messages, setup.limits.max_media_seconds))
    if stage.system_prompt and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": stage.system_prompt})
    body: dict[str, Any] = {"model": stage.model} if stage.model else {}
    body |= args.extra_body
    body |= {"messages": messages, "stream": True, **_options(query)}
    if variables := (stage.chat_template_kwargs or {}) | query.chat_template_kwargs:
        body["chat_template_kwargs"] = {**body.get("chat_template_kwargs", {}), **variables}
    for name, value in _parameters(setup, request).items():
        # llama.cpp has a name of its own for the penalty, and ignores the usual one.
        usual = (name, "repeat_penalty") if name == "repetition_penalty" else (name,)
        for theirs in [args.rename[name]] if name in args.rename else usual:
            if theirs is not None:
                body[theirs] = value
    try:
        return json.dumps(body, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"the prompt cannot be sent as JSON: {error}") from error


def _parameters(setup: Setup, request: Request) -> dict[str, Any]:
    sampling = override(setup.stage.sampling, request.sampling)
    return {
        **sampling.model_dump(include={"temperature", "top_p", "max_tokens"}),
        # OpenAI refuses some of these, so they go only where they are used.
        **sampling.model_dump(include={"top_k", "stop", *PENALTIES}, exclude_defaults=True),
        "seed": request.seed % 2**31,  # some servers keep it in 32 bits
        "stream_options": {"include_usage": True},
    }


def _options(query: Query) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if query.tools:
        options["tools"] = [tool.written for tool in query.callable]
        if (choice := query.tool_choice) != "auto":
            # llama.cpp ignores a named choice. One required tool means the same on every server.
            options["tool_choice"] = choice if isinstance(choice, str) else "required"
    schema = query.json_schema
    if schema in ({}, {"type": "object"}):
        options["response_format"] = {"type": "json_object"}
    elif schema is not None:
        named = {"name": "reply", "schema": schema} | (
            {"strict": True} if query.strict_schema else {}
        )
        options["response_format"] = {"type": "json_schema", "json_schema": named}
    # vLLM takes one setting for all of a prompt's media.
    looks = ((key, getattr(part, key)) for part in query.media for key in ("fps", "max_pixels"))
    if processing := {key: value for key, value in looks if value}:
        options["mm_processor_kwargs"] = processing
    if not query.skip_special_tokens:
        options["skip_special_tokens"] = False
    return options


def _messages(messages: Sequence[Message], max_seconds: float) -> Iterator[Payload]:
    """Servers pair calls and answers by id, which the calls that a Result holds do not have."""
    unanswered: list[str] = []
    for turn, original in enumerate(messages):
        message = dict(original.written)
        if isinstance(message.get("content"), list | tuple):
            message["content"] = [_part(part, max_seconds) for part in message["content"]]
        if calls := original.tool_calls:
            message["tool_calls"] = [
                _call(call, f"call_{turn}_{index}") for index, call in enumerate(calls)
            ]
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif original.role == "tool" and unanswered:
            answered = message.setdefault("tool_call_id", unanswered[0])
            unanswered = [id for id in unanswered if id != answered]
        yield message


def _call(call: Function, id: str) -> Payload:
    arguments = call.arguments
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.written.get("id") or id, "type": "function", "function": function}


def _part(part: Mapping[str, Any], max_seconds: float) -> Payload:
    kind = part["type"]
    if kind == "text":
        return dict(part)
    data = part["data"]
    if kind == "audio":
        wav = b64encode(_as_wav(data, max_seconds)).decode()
        return {"type": "input_audio", "input_audio": {"data": wav, "format": "wav"}}
    for offset, signature, subtype in _SIGNATURES[kind]:
        if data.startswith(signature, offset):
            url = f"data:{kind}/{subtype};base64,{b64encode(data).decode()}"
            return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
    known = "png, jpeg, webp, gif or bmp" if kind == "image" else "mp4, mov, webm, mkv or avi"
    raise InvalidRequest(f"the {kind} is of an unknown format; send {known}", "messages")


def _as_wav(data: bytes, max_seconds: float) -> bytes:
    """The one format that every server takes."""
    import soundfile

    from omni_serve.audio.decode import decode_audio

    file = io.BytesIO()
    samples = decode_audio(data, _AUDIO_RATE, max_seconds).clip(-1, 1)
    soundfile.write(file, samples, _AUDIO_RATE, "PCM_16", format="WAV")
    return file.getvalue()
