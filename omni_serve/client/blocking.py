"""The Python API for programs without an event loop."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from omni_serve.client.api import AsyncOmni
from omni_serve.client.stream import Stream, admitted
from omni_serve.errors import Unavailable
from omni_serve.types.prompt import Prompt
from omni_serve.types.results import Result, Transcript
from omni_serve.types.schema import Pipeline

T = TypeVar("T")


class Omni:
    """The blocking twin of AsyncOmni. Its event loop runs in a thread of its own."""

    def __init__(
        self,
        config: str | Path | Pipeline = "default",
        model: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        *,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        self._omni = AsyncOmni(config, model, overrides, trace=trace)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            # Its requests are batch work, which admission does not count: it needs no warming up.
            self._submit(self._omni._start(self._omni.pipeline.stages)).result()
        except BaseException:
            self.close()
            raise

    def generate(self, prompts: Iterable[Prompt] | Prompt, **options: Any) -> Iterator[Result]:
        """Run the prompts together, and give their results in order. Options: `AsyncOmni.stream`.

        A prompt that failed raises in its place, and the iterator can be read on past it.
        """
        many = [prompts] if isinstance(prompts, str | Mapping) else prompts
        return map(Future.result, self._futures(many, {"priority": "batch", **options}))

    def transcribe(self, data: bytes, **options: Any) -> Transcript:
        """What the listener hears in an audio file's bytes. Options: `AsyncOmni.transcription`."""
        start = partial(self._omni.transcription, data, **{"priority": "batch", **options})
        future = self._submit(_result(start))
        try:
            return future.result().transcript or Transcript.join([])
        finally:
            future.cancel()  # after Ctrl-C, half an hour of audio would go on being heard

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self._submit(self._wind_down()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _futures(
        self, prompts: Iterable[Prompt], options: dict[str, Any]
    ) -> Iterator[Future[Result]]:
        stages = self._omni.pipeline.stages.values()
        window = 2 * max(stage.max_batch_size * stage.replicas for stage in stages)
        running: deque[Future[Result]] = deque()
        try:
            for prompt in prompts:
                running.append(self._submit(_result(partial(self._omni.stream, prompt, **options))))
                if len(running) > window:
                    yield running.popleft()
            while running:
                yield running.popleft()
        finally:
            for future in running:
                future.cancel()

    async def _wind_down(self) -> None:
        await self._omni.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop.is_closed():
            coroutine.close()
            raise Unavailable("the pipeline is closed: read the results inside the `with` block")
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)


async def _result(start: Callable[[], Stream]) -> Result:
    return await (await admitted(start)).result()
