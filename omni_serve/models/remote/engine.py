"""The `openai` engine. Requests run on a background thread, and a step collects their chunks."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ClassVar

from omni_serve.engines.base import Abilities, Engine, Job, Output, Setup
from omni_serve.errors import InvalidRequest
from omni_serve.generation.streams import Put, Streams
from omni_serve.models.remote.args import RemoteArgs
from omni_serve.models.remote.body import request_body, sets_max_tokens
from omni_serve.models.remote.events import CompletionReader
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.prompt import CHAT_OPTIONS
from omni_serve.types.query import Query
from omni_serve.types.request import Request


class Remote(Engine):
    """A thinker whose replies come from another server's `/chat/completions`."""

    outputs: ClassVar[Mapping[str, Field]] = {
        "text": per_request(),
        "reasoning": per_request("sometimes"),
        "tool_calls": per_request("sometimes"),
        "prompt_tokens": per_request("sometimes"),
        "completion_tokens": per_request("sometimes"),
        "warnings": per_request("sometimes"),
    }
    Args = RemoteArgs
    settings = frozenset({"model", "sampling", "system_prompt", "chat_template_kwargs"})
    resume = "never"
    abilities = Abilities(
        prompts=frozenset({"messages", *CHAT_OPTIONS, "image", "audio", "video"}), remote=True
    )

    def __init__(self, setup: Setup) -> None:
        # The front process imports this class for its declarations, and needs no httpx for those.
        from omni_serve.models.remote.client import RemoteClient

        super().__init__(setup)
        self._args = RemoteArgs.model_validate(setup.stage.engine_args)
        self._client = RemoteClient(self._args)
        self._requests: dict[str, Request] = {}
        self._streams = Streams(setup.wake)
        # Converting a long recording takes seconds, for which no text prompt should wait.
        self._media_pool = ThreadPoolExecutor(2, "media")

    def open(self, job: Job) -> None:
        self._requests[job.request.id] = job.request

    def add(self, id: str, payload: Payload) -> None:
        if id in self._streams or "messages" not in payload:
            raise InvalidRequest("the openai engine takes one prompt, with messages")
        self._streams.open(id, partial(self._generate, self._requests[id], Query.of(payload)))

    async def _generate(self, request: Request, query: Query, put: Put) -> None:
        """Put each chunk of one reply. The last has the extra key `finish_reason`."""
        pool = None
        if query.media:
            pool = self._media_pool
        loop = asyncio.get_running_loop()
        body = await loop.run_in_executor(
            pool, request_body, self.setup, self._args, request, query
        )

        left_out = [name for name in request.sampling if self._args.rename.get(name, name) is None]
        if left_out:
            warning = f"the thinker's server does not take {', '.join(left_out)}"
            await put({"text": "", "warnings": [warning]})

        max_deltas = None
        if not sets_max_tokens(self.setup.stage.sampling, request):
            max_deltas = self.setup.stage.sampling.max_tokens
        new_reader = partial(CompletionReader, query, request.spoken, max_deltas)
        chunk, finish_reason = await self._client.complete(body, request.spoken, new_reader, put)
        await put({**chunk, "finish_reason": finish_reason})

    def end(self, id: str) -> None:
        if id not in self._streams:
            raise InvalidRequest("the request has no prompt")

    def ready(self, id: str) -> bool:
        return self._streams.ready(id)

    def step(self, ids: list[str]) -> Output:
        output = Output()
        for id, chunk in self._streams.step(ids).items():
            if isinstance(chunk, Exception):
                output.failed[id] = chunk
                continue
            if "finish_reason" in chunk:
                output.finished[id] = chunk.pop("finish_reason")
            output.emit(id, **chunk)
        return output

    def drop(self, id: str) -> None:
        self._requests.pop(id, None)
        self._streams.drop(id)
