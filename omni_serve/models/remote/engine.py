"""The engine: requests run on a background thread, and a step collects what has arrived."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ClassVar

from omni_serve.engines.base import Abilities, Engine, Job, Output, Setup
from omni_serve.errors import InvalidRequest
from omni_serve.generation.streams import Put, Streams
from omni_serve.models.remote.args import RemoteArgs
from omni_serve.models.remote.body import request_body
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.prompt import OPTIONS
from omni_serve.types.query import Query
from omni_serve.types.request import Request


class Remote(Engine):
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
    abilities = Abilities(prompts=frozenset({"messages", *OPTIONS, "image", "audio", "video"}))

    def __init__(self, setup: Setup) -> None:
        from omni_serve.models.remote.client import Client

        super().__init__(setup)
        self._args = RemoteArgs.model_validate(setup.stage.engine_args)
        self._client = Client(self._args)
        self._requests: dict[str, Request] = {}
        self._streams = Streams(setup.wake)
        self._media_threads = ThreadPoolExecutor(2, "media")
        """Converting a long recording takes seconds, for which no text should wait."""

    def open(self, job: Job) -> None:
        self._requests[job.request.id] = job.request

    def add(self, id: str, payload: Payload) -> None:
        if id in self._streams or "messages" not in payload:
            raise InvalidRequest("the openai engine takes one prompt, with messages")
        request, query = self._requests[id], Query.of(payload)
        write = partial(request_body, self.setup, self._args, request, query)
        left_out = [name for name in request.sampling if not self._args.rename.get(name, name)]

        async def run(put: Put) -> None:
            threads = self._media_threads if query.media else None
            body = await asyncio.get_running_loop().run_in_executor(threads, write)
            if left_out:
                warning = f"the thinker's server does not take {', '.join(left_out)}"
                await put({"text": "", "warnings": [warning]})
            chunk, reason = await self._client.complete(body, query, request.spoken, put)
            await put({**chunk, "finish_reason": reason})

        self._streams.open(id, run)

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
            if reason := chunk.pop("finish_reason", None):
                output.finished[id] = reason
            output.emit(id, **chunk)
        return output

    def drop(self, id: str) -> None:
        self._requests.pop(id, None)
        self._streams.drop(id)
