"""The engine: requests run on a background thread, and a step collects what has arrived."""

import asyncio
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import ClassVar

from omni_serve.engines.base import Abilities, Engine, Job, Output, Setup
from omni_serve.errors import InvalidRequest
from omni_serve.models.remote.args import RemoteArgs
from omni_serve.models.remote.body import request_body
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.request import Request

BUFFERED_CHUNKS = 1024
"""With this many waiting for a step, a reply's socket is left unread."""


@dataclass
class _Reply:
    request: Request
    chunks: deque[Payload] = field(default_factory=deque)
    room: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(BUFFERED_CHUNKS))
    outcome: Future[tuple[Payload, str]] | None = None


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
    settings = frozenset({"model", "sampling", "system_prompt"})
    resume = "never"
    abilities = Abilities(
        prompts=frozenset(
            {
                *("messages", "tools", "tool_choice", "json_schema", "chat_template_kwargs"),
                *("skip_special_tokens", "image", "audio", "video"),
            }
        )
    )

    def __init__(self, setup: Setup) -> None:
        from omni_serve.models.remote.client import Client

        super().__init__(setup)
        self._args = RemoteArgs.model_validate(setup.stage.engine_args)
        self._client = Client(self._args)
        self._replies: dict[str, _Reply] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="openai", daemon=True).start()

    def open(self, job: Job) -> None:
        self._replies[job.request.id] = _Reply(job.request)

    def add(self, id: str, payload: Payload) -> None:
        reply = self._replies[id]
        if reply.outcome is not None or "messages" not in payload:
            raise InvalidRequest("the openai engine takes one prompt, with messages")
        body = request_body(self.setup, self._args, reply.request, payload)
        left_out = [
            name for name in reply.request.sampling if not self._args.rename.get(name, name)
        ]

        async def deliver(chunk: Payload) -> None:
            await reply.room.acquire()
            reply.chunks.append(chunk)
            self.setup.wake()

        async def run() -> tuple[Payload, str]:
            if left_out:
                warning = f"the thinker's server does not take {', '.join(left_out)}"
                await deliver({"text": "", "warnings": [warning]})
            return await self._client.complete(body, payload, deliver)

        reply.outcome = asyncio.run_coroutine_threadsafe(run(), self._loop)
        reply.outcome.add_done_callback(lambda _: self.setup.wake())

    def end(self, id: str) -> None:
        if self._replies[id].outcome is None:
            raise InvalidRequest("the request has no prompt")

    def ready(self, id: str) -> bool:
        reply = self._replies[id]
        return bool(reply.chunks) or (reply.outcome is not None and reply.outcome.done())

    def step(self, ids: list[str]) -> Output:
        output = Output(fields={name: [] for name in self.outputs})
        for id in ids:
            reply = self._replies[id]
            assert reply.outcome is not None
            if reply.chunks:
                chunk = reply.chunks.popleft()
                self._loop.call_soon_threadsafe(reply.room.release)
            else:
                try:
                    chunk, output.finished[id] = reply.outcome.result()
                except Exception as error:
                    output.failed[id] = error
                    continue
            output.ids.append(id)
            for name, column in output.fields.items():
                column.append(chunk.get(name))
        return output

    def drop(self, id: str) -> None:
        reply = self._replies.pop(id, None)
        if reply is not None and reply.outcome is not None:
            reply.outcome.cancel()
