"""POST /v1/audio/speech/batch: several texts, and their audio in one JSON reply."""

import asyncio
from base64 import b64encode
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import IO, Annotated, Any, Literal

import msgspec
from fastapi import Request
from pydantic import Field

from omni_serve.audio.encode import FORMATS
from omni_serve.errors import InvalidRequest
from omni_serve.server.encoding import read_pieces, spooled_file
from omni_serve.server.errors import to_api_error
from omni_serve.server.openai.speech import SpeechJob
from omni_serve.server.openai.voice_fields import voice_request_of
from omni_serve.server.respond import PipelineResponse
from omni_serve.server.schemas import EmbeddedSpeechRequest, List, VoiceFields, only
from omni_serve.server.service import Service
from omni_serve.voices.request import VoiceRequest

MAX_ITEMS = 32
MAX_RUNNING_ITEMS = 8
_MEMORY_BYTES_PER_ITEM = 1 << 20


class SpeechBatchItem(EmbeddedSpeechRequest):
    priority: Literal["batch"] = "batch"


class SpeechBatchRequest(SpeechBatchItem):
    """The items to read aloud. All other fields are the defaults for those items."""

    input: Annotated[str, only("")] = ""
    items: List[SpeechBatchItem] = Field(min_length=1, max_length=MAX_ITEMS)

    def with_defaults(self, item: SpeechBatchItem) -> SpeechBatchItem:
        inherited = self.model_fields_set - item.model_fields_set - {"items"}
        return item.model_copy(update={name: getattr(self, name) for name in inherited})


async def create_batch(body: SpeechBatchRequest, request: Request) -> PipelineResponse:
    """Read each item's `input` aloud, in the time that live requests leave."""
    service: Service = request.app.state.service
    num_chars = sum(len(item.input) for item in body.items)
    limit = service.omni.pipeline.limits.max_text_chars
    if num_chars > limit:
        raise InvalidRequest(
            f"the items have {num_chars} characters together; the limit is {limit} "
            "(limits.max_text_chars)",
            "items",
        )
    default_voice = await voice_request_of(body, service)
    batch = _SpeechBatch(body, default_voice, service, request.scope["request_id"])
    return PipelineResponse(batch.json(), "application/json", {})


@dataclass(frozen=True)
class _RunningItem:
    result: asyncio.Task[dict[str, Any]]
    audio_file: IO[bytes]


class _SpeechBatch:
    """Runs a few of a batch's items at a time, and sends their results in order."""

    def __init__(
        self,
        body: SpeechBatchRequest,
        default_voice: VoiceRequest,
        service: Service,
        request_id: str,
    ) -> None:
        self._body = body
        self._default_voice = default_voice
        self._service = service
        self._request_id = request_id

    async def json(self) -> AsyncGenerator[bytes, None]:
        """Yield the reply's JSON piece by piece, so that it is never whole in memory."""
        num_succeeded = 0
        separator = b'{"results":['
        async with aclosing(self._results()) as results:
            async for result, audio_file in results:
                encoded = separator + msgspec.json.encode(result)
                separator = b","
                if result["status"] != "success":
                    yield encoded
                    continue
                num_succeeded += 1
                yield encoded.removesuffix(b"}") + b',"audio_data":"'
                async for piece in read_pieces(audio_file):
                    yield b64encode(piece)
                yield b'"}'

        total = len(self._body.items)
        totals = {
            "id": self._request_id,
            "total": total,
            "succeeded": num_succeeded,
            "failed": total - num_succeeded,
        }
        yield b"]," + msgspec.json.encode(totals).removeprefix(b"{")

    async def _results(self) -> AsyncGenerator[tuple[dict[str, Any], IO[bytes]], None]:
        """Yield each item's result and audio. The file is closed when the next is asked for."""
        max_requests = self._service.omni.pipeline.limits.max_requests
        max_running = max(1, min(MAX_RUNNING_ITEMS, max_requests // 2))
        waiting = deque(enumerate(self._body.items))
        running: deque[_RunningItem] = deque()
        try:
            while waiting or running:
                while waiting and len(running) < max_running:
                    index, item = waiting.popleft()
                    audio_file = spooled_file(_MEMORY_BYTES_PER_ITEM)
                    task = asyncio.create_task(self._run_item(index, item, audio_file))
                    running.append(_RunningItem(task, audio_file))
                oldest = running[0]
                yield await oldest.result, oldest.audio_file
                running.popleft().audio_file.close()
        finally:
            for unfinished in running:
                unfinished.result.cancel()
            await asyncio.gather(*(each.result for each in running), return_exceptions=True)
            for unfinished in running:
                unfinished.audio_file.close()

    async def _run_item(
        self, index: int, item: SpeechBatchItem, audio_file: IO[bytes]
    ) -> dict[str, Any]:
        item_id = f"{self._request_id}-{index}"
        has_own_voice = bool(item.model_fields_set & VoiceFields.model_fields.keys())
        item = self._body.with_defaults(item)
        try:
            voice = self._default_voice
            if has_own_voice:
                voice = await voice_request_of(item, self._service)
            speech = SpeechJob(item, voice, self._service, item_id)
            await speech.write_to(audio_file)
        except Exception as error:
            message = to_api_error(error, item_id).detail().message
            return {"index": index, "status": "error", "error": message}
        return {
            "index": index,
            "status": "success",
            "media_type": FORMATS[item.response_format].media_type,
            "seed": speech.seed,
            **speech.summary(),
        }
