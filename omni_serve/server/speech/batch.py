"""POST /v1/audio/speech/batch: several texts, and their audio in one JSON reply."""

import asyncio
from base64 import b64encode
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, closing
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import msgspec
from fastapi import Request

from omni_serve.audio.encode import FORMATS
from omni_serve.errors import InvalidRequest
from omni_serve.server.errors import explain
from omni_serve.server.openai.speech import Speech
from omni_serve.server.openai.voice_fields import voice_of
from omni_serve.server.respond import Reply
from omni_serve.server.schemas import VoiceFields
from omni_serve.server.service import Service
from omni_serve.server.speech.bodies import BatchRequest, Item
from omni_serve.voices.request import VoiceRequest

AT_ONCE = 8
_MEMORY_BYTES = 1 << 20
"""More of an item's audio goes to disk."""
_PIECE_BYTES = 3 << 14
"""In threes, so that the pieces of base64 join."""


async def create_batch(body: BatchRequest, request: Request) -> Reply:
    """Read each item's `input` aloud, in the time that live listeners leave."""
    service: Service = request.app.state.service
    size, limit = sum(len(i.input) for i in body.items), service.omni.pipeline.limits.max_text_chars
    if size > limit:
        found = f"the items have {size} characters together"
        raise InvalidRequest(f"{found}; the limit is {limit} (limits.max_text_chars)", "items")
    batch = _Batch(body, await voice_of(body, service), service, request.scope["request_id"])
    return Reply(batch.json(), "application/json", {})


class _Batch:
    def __init__(self, body: BatchRequest, voice: VoiceRequest, service: Service, id: str) -> None:
        self._body, self._voice, self._service, self._id = body, voice, service, id

    async def json(self) -> AsyncGenerator[bytes, None]:
        """Each result leaves when it is ready, so the reply is never whole in memory."""
        total, succeeded = len(self._body.items), 0
        async with aclosing(self._results()) as results:
            async for result, file in results:
                before = b"," if result["index"] else b'{"results":['
                if result["status"] != "success":
                    yield before + msgspec.json.encode(result)
                    continue
                succeeded += 1
                yield before + msgspec.json.encode(result)[:-1] + b',"audio_data":"'
                file.seek(0)
                while data := await asyncio.to_thread(file.read, _PIECE_BYTES):
                    yield b64encode(data)
                yield b'"}'
        counts = {"total": total, "succeeded": succeeded, "failed": total - succeeded}
        yield b"]," + msgspec.json.encode({"id": self._id, **counts})[1:]

    async def _results(self) -> AsyncGenerator[tuple[dict[str, Any], IO[bytes]], None]:
        items, room = self._body.items, self._service.omni.pipeline.limits.max_requests
        window = max(1, min(AT_ONCE, room // 2))
        running: deque[tuple[asyncio.Task[dict[str, Any]], IO[bytes]]] = deque()
        with ExitStack() as files:
            try:
                for index, item in enumerate(items):
                    file: IO[bytes] = files.enter_context(SpooledTemporaryFile(_MEMORY_BYTES))
                    running.append((asyncio.create_task(self._make(index, item, file)), file))
                    while len(running) >= (1 if item is items[-1] else window):
                        task, file = running[0]
                        result = await task
                        with closing(running.popleft()[1]):
                            yield result, file
            finally:
                for task, _ in running:
                    task.cancel()
                await asyncio.gather(*(task for task, _ in running), return_exceptions=True)

    async def _make(self, index: int, given: Item, file: IO[bytes]) -> dict[str, Any]:
        id, item = f"{self._id}-{index}", self._body.completed(given)
        try:
            own = given.model_fields_set & VoiceFields.model_fields.keys()
            voice = await voice_of(item, self._service) if own else self._voice
            speech = Speech(item, voice, self._service, id)
            async for _ in speech.encoded(file):
                pass
        except Exception as error:
            message = explain(error, id).body()["error"]["message"]
            return {"index": index, "status": "error", "error": message}
        media_type = FORMATS[item.response_format].media_type
        facts = {"media_type": media_type, "seed": speech.seed, **speech.summary()}
        return {"index": index, "status": "success", **facts}
