"""The Python API for programs without an event loop."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from concurrent.futures import Future
from functools import partial
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from omni_serve.client.api import AsyncOmni
from omni_serve.client.stream import Stream, admitted
from omni_serve.config.schema import Pipeline
from omni_serve.errors import Unavailable
from omni_serve.types.prompt import Prompt
from omni_serve.types.results import Delta, Result, Transcript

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
        voices_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._omni = AsyncOmni(config, model, overrides, trace=trace, voices_dir=voices_dir)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            # No warming up: most of its requests are batch work, which admission does not count.
            self._submit(self._omni.start(warm_up=False)).result()
        except BaseException:
            self.close()
            raise

    def generate(self, prompts: Iterable[Prompt] | Prompt, **options: Any) -> Iterator[Result]:
        """Run the prompts together, and give their results in order. Options: `AsyncOmni.stream`.

        A prompt that failed raises in its place, and the iterator can be read on past it.
        """
        many = [prompts] if isinstance(prompts, str | Mapping) else prompts
        return map(Future.result, self._futures(many, {"priority": "batch", **options}))

    def stream(self, prompt: Prompt | Iterable[str], **options: Any) -> "BlockingStream":
        """Start a request. Options: `AsyncOmni.stream`. Pieces are pulled on another thread."""
        pieces = isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes | Mapping)
        given: Any = _pulled(prompt) if pieces else prompt
        start = partial(self._omni.stream, given, **options)
        return BlockingStream(self, self._wait(_called(start)))

    def transcribe(self, data: bytes, **options: Any) -> Transcript:
        """What the listener hears in an audio file's bytes. Options: `AsyncOmni.transcription`."""
        start = partial(self._omni.transcription, data, **{"priority": "batch", **options})
        return self._wait(_result(start)).transcript or Transcript.join([])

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

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self._submit(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, half an hour of audio would go on being heard

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop.is_closed():
            coroutine.close()
            raise Unavailable("the pipeline is closed: read the results inside the `with` block")
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)


class BlockingStream:
    """The blocking twin of Stream, with its attributes. Leaving `with` cancels what is left."""

    def __init__(self, omni: Omni, stream: Stream) -> None:
        self._omni, self._stream = omni, stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def cancel(self) -> None:
        if not self._omni._loop.is_closed():
            self._omni._wait(_called(self._stream.cancel))

    def result(self) -> Result:
        return self._omni._wait(self._stream.result())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        try:
            return self._omni._wait(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None


async def _pulled(pieces: Iterable[str]) -> AsyncIterator[str]:
    """On a daemon thread, since a pool's would keep the program alive while `next` blocks."""
    asked: SimpleQueue[Future[list[str]] | None] = SimpleQueue()
    iterator = iter(pieces)

    def pull() -> None:
        while (future := asked.get()) and future.set_running_or_notify_cancel():
            try:
                future.set_result(list(islice(iterator, 1)))
            except Exception as error:
                future.set_exception(error)
        if isinstance(iterator, Generator):
            iterator.close()

    threading.Thread(target=pull, daemon=True).start()
    try:
        while True:
            asked.put(future := Future[list[str]]())
            if not (found := await asyncio.wrap_future(future)):
                return
            yield found[0]
    finally:
        asked.put(None)


async def _called(function: Callable[[], T]) -> T:
    return function()


async def _result(start: Callable[[], Stream]) -> Result:
    return await (await admitted(start)).result()
