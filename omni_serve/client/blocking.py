"""The Python API for programs without an event loop."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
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
from omni_serve.client.recordings import Recording
from omni_serve.client.stream import Stream, start_when_admitted
from omni_serve.config.schema import Pipeline
from omni_serve.errors import Unavailable
from omni_serve.types.prompt import Prompt
from omni_serve.types.results import Delta, Result, Transcript
from omni_serve.types.verdict import Verdict

T = TypeVar("T")


class Omni:
    """A blocking `AsyncOmni`. It starts the pipeline at once, on a thread of its own.

    With `stages`, it starts only those.
    """

    def __init__(
        self,
        config: str | Path | Pipeline = "default",
        model: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        *,
        trace: str | os.PathLike[str] | None = None,
        voices_dir: str | os.PathLike[str] | None = None,
        verify: bool = False,
        stages: Collection[str] | None = None,
    ) -> None:
        self._omni = AsyncOmni(
            config, model, overrides, trace=trace, voices_dir=voices_dir, verify=verify
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            # Most requests here are batch work, whose cost admission need not know.
            self._submit(self._omni.start(stages, warm_up=False)).result()
        except BaseException:
            self.close()
            raise

    def generate(self, prompts: Iterable[Prompt] | Prompt, **options: Any) -> Iterator[Result]:
        """Run the prompts together, and give their results in order.

        The options are those of `AsyncOmni.stream`. A prompt that failed raises in its place, and
        the iterator can be read on past it.
        """
        if isinstance(prompts, str | Mapping):
            prompts = [prompts]
        options.setdefault("priority", "batch")
        # A generator would end at the first error, where `map` goes on.
        return map(Future.result, self._submit_ahead(prompts, options))

    def stream(self, prompt: Prompt | Iterable[str], **options: Any) -> "BlockingStream":
        """Start a request, with the options of `AsyncOmni.stream`.

        If the prompt is an iterable of pieces of text, it is read on another thread.
        """
        if isinstance(prompt, str | bytes | Mapping) or not isinstance(prompt, Iterable):
            start = partial(self._omni.stream, prompt, **options)
        else:
            start = partial(self._omni.stream, _iterate_in_thread(prompt), **options)
        return BlockingStream(self, self._wait(_call(start)))

    @property
    def times_words(self) -> bool:
        """Whether the ASR model can time each word that it transcribes."""
        return self._omni.times_words

    def transcription(self, data: Recording, **options: Any) -> "BlockingStream":
        """Start to transcribe a file. Each delta's `transcript` is the next part."""
        options.setdefault("priority", "batch")
        start = partial(self._omni.transcription, data, **options)
        return BlockingStream(self, self._wait(start_when_admitted(start)))

    def transcribe(self, data: Recording, **options: Any) -> Transcript:
        """Transcribe an audio or video file, with the options of `AsyncOmni.transcription`."""
        options.setdefault("priority", "batch")
        start = partial(self._omni.transcription, data, **options)
        result = self._wait(_run_to_result(start))
        return result.transcript or Transcript.join([])

    def verify(self, speech: Result | bytes, text: str | None = None, **options: Any) -> Verdict:
        """Check speech against what it should say, with the options of `AsyncOmni.verify`."""
        return self._wait(self._omni.verify(speech, text, **options))

    def close(self) -> None:
        """Stop the pipeline and the event loop. A second call does nothing."""
        if self._loop.is_closed():
            return
        self._submit(self._shut_down()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit_ahead(
        self, prompts: Iterable[Prompt], options: dict[str, Any]
    ) -> Iterator[Future[Result]]:
        """Keep enough prompts running ahead of the reader to fill every batch, and no more."""
        stages = self._omni.pipeline.stages.values()
        window = 2 * max(stage.max_batch_size * stage.replicas for stage in stages)
        running: deque[Future[Result]] = deque()
        try:
            for prompt in prompts:
                start = partial(self._omni.stream, prompt, **options)
                running.append(self._submit(_run_to_result(start)))
                if len(running) > window:
                    yield running.popleft()
            while running:
                yield running.popleft()
        finally:
            for future in running:
                future.cancel()

    async def _shut_down(self) -> None:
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
            future.cancel()  # Otherwise the request would run on after Ctrl-C.

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop.is_closed():
            coroutine.close()
            raise Unavailable("the pipeline is closed: read the results inside the `with` block")
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)


class BlockingStream:
    """A blocking `Stream`, with the same attributes. Leaving `with` cancels what is left."""

    def __init__(self, omni: Omni, stream: Stream) -> None:
        self._omni = omni
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def cancel(self) -> None:
        """Stop the request in every stage."""
        if not self._omni._loop.is_closed():
            self._omni._wait(_call(self._stream.cancel))

    def result(self) -> Result:
        """Wait for all that has not been read yet, and return it as one."""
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


async def _iterate_in_thread(pieces: Iterable[str]) -> AsyncIterator[str]:
    """The thread is a daemon, since a pool's would keep the program alive while `next` blocks."""
    # Each future gets a list of the next piece, which is empty at the end. None stops the thread.
    requests: SimpleQueue[Future[list[str]] | None] = SimpleQueue()
    iterator = iter(pieces)

    def pull() -> None:
        while True:
            future = requests.get()
            if future is None or not future.set_running_or_notify_cancel():
                break
            try:
                future.set_result(list(islice(iterator, 1)))
            except Exception as error:
                future.set_exception(error)
        if isinstance(iterator, Generator):
            iterator.close()

    threading.Thread(target=pull, daemon=True).start()
    try:
        while True:
            future: Future[list[str]] = Future()
            requests.put(future)
            found = await asyncio.wrap_future(future)
            if not found:
                return
            yield found[0]
    finally:
        requests.put(None)


async def _call(function: Callable[[], T]) -> T:
    """Wrap a plain call as a coroutine, so that it runs on the event loop's thread."""
    return function()


async def _run_to_result(start: Callable[[], Stream]) -> Result:
    stream = await start_when_admitted(start)
    return await stream.result()
