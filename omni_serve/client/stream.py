"""The caller's end of one running request."""

import asyncio
import dataclasses
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Self

import numpy as np
from msgspec.structs import replace

from omni_serve.audio.resample import Resampler
from omni_serve.audio.stretch import Stretcher
from omni_serve.client.writing import Writing
from omni_serve.errors import OmniError, Overloaded
from omni_serve.payload import Payload, codec
from omni_serve.pipeline.routes import Hop
from omni_serve.runtime.front.router import Router
from omni_serve.types.request import SAMPLE_RATE, Request
from omni_serve.types.results import Delta, Result, Segment, Transcript, Word
from omni_serve.types.voice import Voice


class Stream:
    """Iterate over it for deltas, or await `result()`. Leaving `async with` cancels what is left.

    Reading is what lets the stages go on, so a stream that is not read holds bounded memory.
    """

    def __init__(
        self,
        router: Router,
        request: Request,
        route: Sequence[Hop],
        prompt: Sequence[dict[str, bytes]] | Writing,
        echo: str = "",
        voice: Callable[[], Awaitable[Voice]] | None = None,
    ) -> None:
        """`echo` is verbatim text that no stage will return. The stages wait for any `voice`."""
        self.id, self.seed, self.voice = request.id, request.seed, request.voice
        self.finish_reason: str | None = None
        self.prompt_tokens = self.completion_tokens = 0
        self._router, self._echo = router, echo
        self._chunks: deque[tuple[str, dict[str, bytes]]] = deque()
        self._changed = asyncio.Event()
        self._over = False
        self._error: OmniError | None = None
        self._resampler: Resampler | None = None
        self._speed = request.speed
        self._stretcher = None if request.speed == 1 else Stretcher(request.speed, SAMPLE_RATE)
        self._stretching: asyncio.Future[Delta] | None = None
        """Kept here, so that a read which times out loses no audio."""
        self._seconds = 0.0
        self._warnings: list[str] = []
        self._warned = 0
        self._writer: asyncio.Task[None] | None = None
        self._preparing: asyncio.Task[None] | None = None
        if isinstance(prompt, Writing):
            self._flight = router.submit(request, route, [], self, prompt.taken, bool(voice))
            self._writer = asyncio.create_task(prompt.run(router, self._flight, self._wrote))
        else:
            self._flight = router.submit(request, route, prompt, self, preparing=bool(voice))
        if voice and not self._over:
            self._preparing = asyncio.create_task(self._prepare(voice))

    def deliver(self, output: str, payload: dict[str, bytes]) -> None:
        self._chunks.append((output, payload))
        self._changed.set()

    def warn(self, warnings: list[str]) -> None:
        self._warnings += [warning for warning in warnings if warning not in self._warnings]

    def end(self, finish_reason: str | None, error: OmniError | None) -> None:
        self._over, self.finish_reason, self._error = True, finish_reason, error
        self._changed.set()
        if self._writer and self._writer is not asyncio.current_task():
            self._writer.cancel()
        if self._preparing:
            self._preparing.cancel()

    def cancel(self) -> None:
        """Stop the request in every stage. Iteration ends, and `finish_reason` is "cancelled"."""
        self._router.end(self._flight)
        if self._chunks or self._stretching or not (self.finish_reason or self._error):
            self.finish_reason = "cancelled"
        self._chunks.clear()
        self._resampler = self._stretching = None

    async def result(self) -> Result:
        """Wait for all that has not been read yet, and return it as one."""
        async with self:
            deltas = [delta async for delta in self]
        return Result.join(
            deltas,
            self._flight.heard,
            finish_reason=self.finish_reason,
            seed=self.seed,
            voice=self.voice,
            prompt_tokens=self.prompt_tokens,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()
        if self._writer:
            await asyncio.wait([self._writer])

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self._stretching is None:
            delta = await self._next()
            if self._stretcher is None or delta.audio is None:
                return delta
            last = self._resampler is None
            in_thread = asyncio.get_running_loop().run_in_executor
            self._stretching = in_thread(None, _stretched, self._stretcher, delta, last)
        delta = await asyncio.shield(self._stretching)
        if self._stretching is None:  # cancelled meanwhile
            raise StopAsyncIteration
        self._stretching = None
        return delta

    async def _next(self) -> Delta:
        while self._echo or self._chunks or not self._over:
            if self._echo:
                text, self._echo = self._echo, ""
                return Delta(text=text)
            if not self._chunks:
                self._changed.clear()
                await self._changed.wait()
                continue
            output, encoded = self._chunks.popleft()
            self._router.read(self._flight, output)
            payload = codec.decode(encoded)
            if payload:
                read = {"text": self._text, "audio": self._audio, "transcript": _transcript}
                delta = read[output](payload)
                return dataclasses.replace(delta, warnings=self._news() + delta.warnings)
        if self._error:
            raise self._error
        if self._resampler:
            tail, self._resampler = self._resampler.flush(), None
            if len(tail) or self._stretcher:
                return Delta(audio=tail)
        if self.finish_reason != "cancelled" and (warnings := self._news()):
            return Delta(warnings=warnings)
        raise StopAsyncIteration

    def _news(self) -> list[str]:
        """The processors' warnings that no delta has carried yet."""
        news, self._warned = self._warnings[self._warned :], len(self._warnings)
        return news

    def _wrote(self, piece: str) -> None:
        self._echo += piece
        self._changed.set()

    async def _prepare(self, voice: Callable[[], Awaitable[Voice]]) -> None:
        try:
            request = replace(self._flight.request, voice_value=await voice())
        except Exception as error:
            failure = OmniError(f"the voice could not be prepared: {error!r}")
            self._router.end(self._flight, error=error if isinstance(error, OmniError) else failure)
        else:
            self._router.release(self._flight, request)

    def _text(self, payload: Payload) -> Delta:
        self.prompt_tokens = payload.pop("prompt_tokens", self.prompt_tokens)
        payload["token_ids"] = [int(token) for token in payload.get("token_ids", ())]
        # An engine that does not know its tokens may still report how many there were.
        counted = self.completion_tokens + len(payload["token_ids"])
        self.completion_tokens = payload.pop("completion_tokens", counted)
        return Delta(**payload)

    def _audio(self, payload: Payload) -> Delta:
        start, speed, audio = self._seconds, self._speed, payload.get("audio")
        timed = payload.get("words", ())
        words = [Word(text, (start + a) / speed, (start + b) / speed) for text, a, b in timed]
        if audio is not None:
            rate = payload["sample_rate"]
            self._seconds += len(audio) / rate
            earlier = self._resampler = self._resampler or Resampler(rate, SAMPLE_RATE)
            if rate == earlier.source:
                audio = earlier.feed(audio)
            else:  # the voice has changed
                self._resampler = Resampler(rate, SAMPLE_RATE)
                audio = np.concatenate([earlier.flush(), self._resampler.feed(audio)])
        return Delta(audio=audio, words=words, warnings=payload.get("warnings", []))


async def admitted(start: Callable[[], Stream]) -> Stream:
    """Waits for room in a pipeline that is full."""
    while True:
        try:
            return start()
        except Overloaded:
            await asyncio.sleep(0.05)


def _stretched(stretcher: Stretcher, delta: Delta, last: bool) -> Delta:
    return dataclasses.replace(delta, audio=stretcher.feed(np.asarray(delta.audio), last))


def _transcript(payload: Payload) -> Delta:
    segments = [
        Segment(**{**segment, "words": [Word(**word) for word in segment.get("words", ())]})
        for segment in payload.get("segments", ())
    ]
    language, name = payload.get("language"), payload.get("language_name")
    warnings = payload.get("warnings", [])
    heard = Transcript(segments, language, payload.get("seconds", 0.0), name, warnings)
    return Delta(transcript=heard, warnings=warnings)
