"""POST /v1/chat/completions: a reply in text and speech, whole or streamed."""

import os
import secrets
import time
from base64 import b64encode
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import IO, Any

import msgspec
from fastapi import Request

from omni_serve.client.stream import Stream
from omni_serve.errors import InvalidRequest
from omni_serve.server.encoding import AsyncEncoder, encode_stream, read_pieces, spooled_file
from omni_serve.server.openai.chat_body import AudioOptions, ChatRequest
from omni_serve.server.openai.chat_request import build_prompt, sampling_arguments
from omni_serve.server.respond import EVENT_STREAM, PipelineResponse, sse_event
from omni_serve.server.service import Service
from omni_serve.server.warnings import Warnings
from omni_serve.types.results import Delta

_API_PARAMS = {
    "prompt": "messages",
    "json_schema": "response_format",
    "voice": "audio.voice",
    "talker_sampling": "sampling_params_list[1]",
}
"""The request's field for each parameter that the pipeline's errors know by another name."""


async def create_chat_completion(body: ChatRequest, request: Request) -> PipelineResponse:
    """Answer a conversation."""
    completion = _ChatCompletion(body, request.app.state.service, request.scope["request_id"])
    if body.stream:
        return PipelineResponse(completion.events(), EVENT_STREAM, completion.headers)
    return PipelineResponse(completion.whole(), "application/json", completion.headers)


class _ChatCompletion:
    """One chat request. Either `whole` or `events` runs it and yields the response's body."""

    def __init__(self, body: ChatRequest, service: Service, request_id: str) -> None:
        self.headers: dict[str, str] = {}
        self._body = body
        self._service = service
        self._request_id = request_id
        self._audio_id = f"audio_{secrets.token_hex(16)}"
        self._common_fields = {
            "id": f"chatcmpl-{request_id.removeprefix('req_')}",
            "created": int(time.time()),
            "model": service.model_name,
        }

        self._speaks = "audio" in body.modalities
        self._modalities = service.modalities(self._speaks)
        for modality in self._modalities:
            if modality not in service.omni.outputs:
                raise InvalidRequest(f"this server's pipeline makes no {modality}", "modalities")
        if body.audio and not self._speaks:
            raise InvalidRequest('audio needs modalities ["text", "audio"]', "modalities")
        self._audio_options = body.audio or AudioOptions()
        self._voice = service.voice(self._audio_options.voice, "audio.voice")

        self._warnings = Warnings()
        for tool in body.tools:
            self._warnings.add(tool.ignored_field_warnings("tools[]."))
        talker_samples = self._speaks and service.omni.voice_registry.talker_samples(self._voice)
        self._sampling = sampling_arguments(body, talker_samples, self._warnings)

        # `_deltas` fills these in as the reply arrives.
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._tool_calls: list[dict[str, Any]] = []
        self._usage: dict[str, int] = {}
        self._finish_reason = "stop"

    async def whole(self) -> AsyncGenerator[bytes, None]:
        """Yield one `chat.completion`. Its audio may be too long to hold in memory."""
        with spooled_file() as file:
            async for _ in self._deltas(file):
                pass
            placeholder = secrets.token_hex(16)
            completion = msgspec.json.encode(self._completion(audio_data=placeholder))
            before_audio, has_audio, after_audio = completion.partition(placeholder.encode())
            if not has_audio:
                self.headers["content-length"] = str(len(completion))
                yield completion
                return

            base64_length = (file.seek(0, os.SEEK_END) + 2) // 3 * 4
            length = len(before_audio) + base64_length + len(after_audio)
            self.headers["content-length"] = str(length)
            yield before_audio
            async for piece in read_pieces(file):
                yield b64encode(piece)
            yield after_audio

    async def events(self) -> AsyncGenerator[bytes, None]:
        """Yield `chat.completion.chunk` events."""
        # SDKs join the strings of all deltas, so the role and the audio's id are sent only once.
        sent_role = False
        sent_audio_id = False
        async with aclosing(self._deltas()) as deltas:
            async for delta in deltas:
                if "audio" in delta and not sent_audio_id:
                    delta["audio"] = {"id": self._audio_id, **delta["audio"]}
                    sent_audio_id = True
                if not sent_role:
                    delta = {"role": "assistant", **delta}
                    sent_role = True
                yield self._chunk_event(_choices(delta=delta))

        if not sent_role:
            yield self._chunk_event(_choices(delta={"role": "assistant", "content": ""}))
        if sent_audio_id:
            expires_at = self._store_transcript()
            yield self._chunk_event(_choices(delta={"audio": {"expires_at": expires_at}}))
        yield self._chunk_event(_choices(self._finish_reason, delta={}) | self._warnings_field())
        if self._body.stream_options.include_usage:
            yield self._chunk_event({"choices": [], "usage": self._usage})
        yield b"data: [DONE]\n\n"

    async def _deltas(self, file: IO[bytes] | None = None) -> AsyncGenerator[dict[str, Any], None]:
        """Run the request and yield OpenAI's deltas. With a `file`, the audio goes there."""
        encoder = AsyncEncoder(self._audio_format(), file=file)
        try:
            stream = await self._start()
            self.headers["x-omni-seed"] = str(stream.seed)
            async with aclosing(encode_stream(stream, encoder, self._warnings)) as encoded_deltas:
                async for encoded in encoded_deltas:
                    text_delta = self._record_text(encoded.delta)
                    if text_delta:
                        yield text_delta
                    if encoded.audio:
                        yield {"audio": {"data": b64encode(encoded.audio).decode()}}
        except InvalidRequest as error:
            error.param = _API_PARAMS.get(error.param or "prompt", error.param)
            raise

        if stream.finish_reason == "length":
            self._finish_reason = "length"
        elif self._tool_calls:
            self._finish_reason = "tool_calls"
        self._usage = {
            "prompt_tokens": stream.prompt_tokens,
            "completion_tokens": stream.completion_tokens,
            "total_tokens": stream.prompt_tokens + stream.completion_tokens,
        }

    async def _start(self) -> Stream:
        body = self._body
        return self._service.omni.stream(
            await build_prompt(body, self._service),
            modalities=self._modalities,
            voice=self._voice,
            priority=body.priority,
            spoken_form=body.spoken_form,
            request_id=self._request_id,
            **self._sampling,
            **body.reading_arguments(),
        )

    def _audio_format(self) -> str:
        requested = self._audio_options.format
        if requested:
            return requested.removesuffix("16")  # OpenAI's pcm16 is our pcm.
        if self._speaks and not self._body.stream:
            return "wav"
        return "pcm"  # It has no header, so a reply in text alone gives no bytes.

    def _record_text(self, delta: Delta) -> dict[str, Any]:
        """Record a delta's text, reasoning and tool calls, and return them in OpenAI's form."""
        fields: dict[str, Any] = {}
        if delta.reasoning:
            self._reasoning.append(delta.reasoning)
            fields["reasoning_content"] = delta.reasoning
        if delta.text:
            self._text.append(delta.text)
            if self._speaks:
                fields["audio"] = {"transcript": delta.text}
            else:
                fields["content"] = delta.text
        for function in delta.tool_calls:
            if self._tool_calls and not self._body.parallel_tool_calls:
                break
            call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            fields.setdefault("tool_calls", []).append({"index": len(self._tool_calls), **call})
            self._tool_calls.append(call)
        return fields

    def _completion(self, audio_data: str) -> dict[str, Any]:
        text = "".join(self._text)
        message: dict[str, Any] = {"role": "assistant", "content": None, "refusal": None}
        only_calls = self._tool_calls and not text.strip()
        if not only_calls:
            if self._speaks:
                message["audio"] = {
                    "id": self._audio_id,
                    "data": audio_data,
                    "transcript": text,
                    "expires_at": self._store_transcript(),
                }
            else:
                message["content"] = text
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._tool_calls:
            message["tool_calls"] = self._tool_calls
        return {
            **self._common_fields,
            "object": "chat.completion",
            **_choices(self._finish_reason, message=message),
            "usage": self._usage,
            **self._warnings_field(),
        }

    def _store_transcript(self) -> int:
        """Keep the reply's text for turns that name its audio id, and return when that expires."""
        transcripts = self._service.transcripts
        transcripts[self._audio_id] = "".join(self._text)
        return int(time.time() + transcripts.ttl)

    def _warnings_field(self) -> dict[str, Any]:
        if not self._warnings.all:
            return {}
        return {"warnings": self._warnings.all}

    def _chunk_event(self, fields: dict[str, Any]) -> bytes:
        return sse_event({**self._common_fields, "object": "chat.completion.chunk", **fields})


def _choices(finish_reason: str | None = None, **content: dict[str, Any]) -> dict[str, Any]:
    """Return the field `choices` with its one choice, whose content is a `delta` or a `message`."""
    return {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]}
