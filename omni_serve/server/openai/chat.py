"""POST /v1/chat/completions: text and speech, whole or streamed."""

import asyncio
import os
import secrets
import time
from base64 import b64encode
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import msgspec
from fastapi import Request

from omni_serve.errors import InvalidRequest
from omni_serve.server.openai.chat_body import AudioOptions, ChatRequest
from omni_serve.server.openai.prompt import prompt_of
from omni_serve.server.openai.sampling import sampling_of
from omni_serve.server.respond import EVENT_STREAM, Reply, event
from omni_serve.server.service import Service
from omni_serve.server.sound import Sound
from omni_serve.server.warnings import Warnings
from omni_serve.types.results import Delta

# The pipeline's names for what OpenAI calls otherwise.
_PARAMS = {
    "prompt": "messages",
    "json_schema": "response_format",
    "voice": "audio.voice",
    "talker_sampling": "sampling_params_list[1]",
}
_PIECE_BYTES = 3 << 14
"""A multiple of three, so that the pieces' base64 joins up."""


async def create_chat_completion(body: ChatRequest, request: Request) -> Reply:
    """Answer a conversation."""
    chat = _Chat(body, request.app.state.service, request.scope["request_id"])
    if body.stream:
        return Reply(chat.events(), EVENT_STREAM, chat.headers)
    return Reply(chat.whole(), "application/json", chat.headers)


class _Chat:
    def __init__(self, body: ChatRequest, service: Service, id: str) -> None:
        self._speaks = "audio" in body.modalities
        self._modalities = service.modalities(self._speaks)
        for modality in self._modalities:
            if modality not in service.omni.outputs:
                raise InvalidRequest(f"this server's pipeline makes no {modality}", "modalities")
        if body.audio and not self._speaks:
            raise InvalidRequest('audio needs modalities ["text", "audio"]', "modalities")
        audio = body.audio or AudioOptions()
        self._voice = service.voice(audio.voice, "audio.voice")
        self._format = (audio.format or ("pcm16" if body.stream else "wav")).removesuffix("16")
        self._body = body
        self._service = service
        self._id = id
        self._audio_id = f"audio_{secrets.token_hex(16)}"
        self._head = {
            "id": f"chatcmpl-{id.removeprefix('req_')}",
            "created": int(time.time()),
            "model": service.model_name,
        }
        self.headers: dict[str, str] = {}

        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[dict[str, Any]] = []
        self._warnings = Warnings()
        for tool in body.tools:
            self._warnings.add(tool.unheeded("tools[]."))
        talker_samples = self._speaks and service.omni.library.talker_samples(self._voice)
        self._sampling = sampling_of(body, talker_samples, self._warnings)
        self._usage: dict[str, int] = {}
        self._finish_reason = "stop"

    async def whole(self) -> AsyncGenerator[bytes, None]:
        # An hour of audio goes to disk, and into its place in the JSON piece by piece.
        with SpooledTemporaryFile(max_size=4 << 20) as file:
            async for _ in self._deltas(file):
                pass
            place = secrets.token_hex(16)
            before, spoken, after = self._completion(place).partition(place.encode())
            size = file.seek(0, os.SEEK_END) if spoken else 0
            self.headers["content-length"] = str(len(before) + (size + 2) // 3 * 4 + len(after))
            file.seek(0)
            yield before
            while size and (data := await asyncio.to_thread(file.read, _PIECE_BYTES)):
                yield b64encode(data)
            yield after

    def _completion(self, audio: str) -> bytes:
        text = "".join(self._text)
        message: dict[str, Any] = {"role": "assistant", "content": None, "refusal": None}
        if text.strip() or not self._calls:
            if self._speaks:
                message["audio"] = {
                    "id": self._audio_id,
                    "data": audio,
                    "transcript": text,
                    "expires_at": self._remember(),
                }
            else:
                message["content"] = text
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._calls:
            message["tool_calls"] = self._calls
        return msgspec.json.encode(
            {
                **self._head,
                "object": "chat.completion",
                "choices": [_choice(self._finish_reason, message=message)],
                "usage": self._usage,
                **self._noted(),
            }
        )

    async def events(self) -> AsyncGenerator[bytes, None]:
        # SDKs join the strings of all deltas, so the role and the audio's id are sent once.
        role, audio_id = {"role": "assistant"}, {"id": self._audio_id}
        async with aclosing(self._deltas()) as deltas:
            async for delta in deltas:
                if "audio" in delta:
                    delta["audio"], audio_id = {**audio_id, **delta["audio"]}, {}
                yield self._chunk([_choice(None, delta={**role, **delta})])
                role = {}
        if role:
            yield self._chunk([_choice(None, delta={**role, "content": ""})])
        if not audio_id:
            yield self._chunk([_choice(None, delta={"audio": {"expires_at": self._remember()}})])
        yield self._chunk([_choice(self._finish_reason, delta={})], **self._noted())
        if self._body.stream_options.include_usage:
            yield self._chunk([], usage=self._usage)
        yield b"data: [DONE]\n\n"

    async def _deltas(self, file: IO[bytes] | None = None) -> AsyncGenerator[dict[str, Any], None]:
        """Runs the request: yields its deltas and keeps their sum. Audio goes to any `file`."""
        body = self._body
        with closing(Sound(self._format, file=file)) as sound:
            try:
                stream = self._service.omni.stream(
                    await prompt_of(body, self._service),
                    modalities=self._modalities,
                    **self._sampling,
                    voice=self._voice,
                    priority=body.priority,
                    spoken_form=body.spoken_form,
                    **body.direction(),
                    request_id=self._id,
                )
                async with stream:
                    self.headers["x-omni-seed"] = str(stream.seed)
                    async for delta in stream:
                        if written := self._written(delta):
                            yield written
                        if delta.audio is not None and (data := await sound.feed(delta.audio)):
                            yield {"audio": {"data": b64encode(data).decode()}}
            except InvalidRequest as error:
                error.param = _PARAMS.get(error.param or "prompt", error.param)
                raise
            if self._speaks and (data := await sound.finish()):
                yield {"audio": {"data": b64encode(data).decode()}}
        if stream.finish_reason == "length":
            self._finish_reason = "length"
        elif self._calls:
            self._finish_reason = "tool_calls"
        self._usage = {
            "prompt_tokens": stream.prompt_tokens,
            "completion_tokens": stream.completion_tokens,
            "total_tokens": stream.prompt_tokens + stream.completion_tokens,
        }

    def _written(self, delta: Delta) -> dict[str, Any]:
        written: dict[str, Any] = {}
        self._warnings.add(delta.warnings)
        if delta.reasoning:
            self._reasoning.append(delta.reasoning)
            written["reasoning_content"] = delta.reasoning
        if delta.text:
            self._text.append(delta.text)
            if self._speaks:
                written["audio"] = {"transcript": delta.text}
            else:
                written["content"] = delta.text
        for function in delta.tool_calls:
            if self._calls and not self._body.parallel_tool_calls:
                break
            call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            written.setdefault("tool_calls", []).append({"index": len(self._calls), **call})
            self._calls.append(call)
        return written

    def _remember(self) -> int:
        self._service.turns[self._audio_id] = "".join(self._text)
        return int(time.time() + self._service.turns.ttl)

    def _noted(self) -> dict[str, Any]:
        return {"warnings": self._warnings.all} if self._warnings.all else {}

    def _chunk(self, choices: list[dict[str, Any]], **rest: Any) -> bytes:
        return event({**self._head, "object": "chat.completion.chunk", "choices": choices, **rest})


def _choice(finish_reason: str | None, **content: Any) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
