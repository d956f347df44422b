"""The caller's end of one running request."""

import asyncio
import dataclasses
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Self

import msgspec
import numpy as np

from omni_serve.audio.resample import Resampler
from omni_serve.client.streaming_input import StreamingInput
from omni_serve.errors import OmniError, Overloaded
from omni_serve.payload import Payload, codec
from omni_serve.pipeline.routes import Hop
from omni_serve.runtime.front.router import Router
from omni_serve.types.media import Damage
from omni_serve.types.request import SAMPLE_RATE, Request
from omni_serve.types.results import Delta, Result, Segment, Transcript, Word
from omni_serve.types.voice import Voice

if TYPE_CHECKING:
    from omni_serve.audio.stretch import Stretcher

_ADMISSION_RETRY_SECONDS = 0.05


class Stream:
    """Iterate over it for deltas, or await `result()`. Leaving `async with` cancels what is left.

    Reading is what lets the stages go on, so a stream that is not read holds bounded memory.
    The router calls `deliver`, `warn` and `end`.
    """

    def __init__(
        self,
        router: Router,
        request: Request,
        route: Sequence[Hop],
        prompt: Sequence[dict[str, bytes]] | StreamingInput,
        echo: str = "",
        load_voice: Callable[[], Awaitable[Voice]] | None = None,
    ) -> None:
        """Submit the request to the router.

        `echo` is verbatim text that the caller gets back, though no stage returns it. With
        `load_voice`, no stage opens the request until that function has returned the voice.
        """
        self.id = request.id
        self.seed = request.seed
        self.voice = request.voice
        self.finish_reason: str | None = None
        self.prompt_tokens = 0
        self.completion_tokens = 0

        self._router = router
        self._echo = echo
        self._chunks: deque[tuple[str, dict[str, bytes]]] = deque()
        self._changed = asyncio.Event()
        self._has_ended = False
        self._error: OmniError | None = None
        self._warnings: list[str] = []
        self._num_warnings_sent = 0

        self._speed = request.speed
        self._audio_seconds = 0.0
        self._resampler: Resampler | None = None
        self._stretcher: Stretcher | None = None
        if request.speed != 1:
            from omni_serve.audio import stretch  # It imports PyAV, which is slow.

            self._stretcher = stretch.Stretcher(request.speed, SAMPLE_RATE)
        self._stretching: asyncio.Future[Delta] | None = None
        """The delta that a thread is stretching. It is kept so that a timeout loses no audio."""

        self._input_task: asyncio.Task[None] | None = None
        self._voice_task: asyncio.Task[None] | None = None
        waits_for_voice = load_voice is not None
        if isinstance(prompt, StreamingInput):
            self._state = router.submit(request, route, [], self, prompt.on_taken, waits_for_voice)
            self._input_task = asyncio.create_task(prompt.run(router, self._state, self._add_echo))
        else:
            self._state = router.submit(request, route, prompt, self, None, waits_for_voice)
        if load_voice is not None and not self._has_ended:
            self._voice_task = asyncio.create_task(self._prepare_voice(load_voice))

    def deliver(self, output: str, payload: dict[str, bytes]) -> None:
        self._chunks.append((output, payload))
        self._changed.set()

    def warn(self, warnings: list[str]) -> None:
        self._warnings += [warning for warning in warnings if warning not in self._warnings]

    def end(self, finish_reason: str | None, error: OmniError | None) -> None:
        self._has_ended = True
        self.finish_reason = finish_reason
        self._error = error
        self._changed.set()
        if self._input_task and self._input_task is not asyncio.current_task():
            self._input_task.cancel()
        if self._voice_task:
            self._voice_task.cancel()

    def cancel(self) -> None:
        """Stop the request in every stage. Iteration ends, and `finish_reason` is "cancelled"."""
        self._router.end(self._state)
        has_unread_output = self._chunks or self._stretching
        if has_unread_output or not (self.finish_reason or self._error):
            self.finish_reason = "cancelled"
        self._chunks.clear()
        self._resampler = None
        self._stretching = None

    async def result(self) -> Result:
        """Wait for all that has not been read yet, and return it as one."""
        async with self:
            deltas = [delta async for delta in self]
        assert self.finish_reason is not None  # or the iteration would have raised

        audio = None
        if self._state.has_audio:
            chunks = [delta.audio for delta in deltas if delta.audio is not None]
            audio = np.concatenate([np.zeros(0, np.float32), *chunks])
        transcript = None
        transcript_pieces = [delta.transcript for delta in deltas if delta.transcript]
        if transcript_pieces:
            transcript = Transcript.join(transcript_pieces)
        spoken_text = None
        pronunciations: dict[str, str] = {}
        for pieces in self._state.spoken.values():  # The last of these stages is the talker.
            spoken_text = " ".join(piece.text for piece in pieces if piece.text)
            for piece in pieces:
                pronunciations |= piece.pronunciations

        return Result(
            text="".join(delta.text for delta in deltas),
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=[call for delta in deltas for call in delta.tool_calls],
            token_ids=[token for delta in deltas for token in delta.token_ids],
            audio=audio,
            words=[word for delta in deltas for word in delta.words],
            warnings=[warning for delta in deltas for warning in delta.warnings],
            finish_reason=self.finish_reason,
            seed=self.seed,
            voice=self.voice,
            prompt_tokens=self.prompt_tokens,
            transcript=transcript,
            spoken_text=spoken_text,
            pronunciations=pronunciations,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()
        if self._input_task:
            await asyncio.wait([self._input_task])

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self._stretching is None:
            delta = await self._next_delta()
            if self._stretcher is None or delta.audio is None:
                return delta
            is_last = self._resampler is None  # `_next_delta` drops it with the last audio.
            loop = asyncio.get_running_loop()
            self._stretching = loop.run_in_executor(None, _stretch, self._stretcher, delta, is_last)
        delta = await asyncio.shield(self._stretching)
        if self._stretching is None:  # The stream was cancelled meanwhile.
            raise StopAsyncIteration
        self._stretching = None
        return delta

    async def _next_delta(self) -> Delta:
        """Return the next delta, with its audio still at the normal speed."""
        while self._echo or self._chunks or not self._has_ended:
            if self._echo:
                delta = Delta(text=self._echo)
                self._echo = ""
                return delta
            if not self._chunks:
                self._changed.clear()
                await self._changed.wait()
                continue
            output, encoded = self._chunks.popleft()
            self._router.ack_output(self._state, output)
            payload = codec.decode(encoded)
            if payload:
                delta = self._to_delta(output, payload)
                return dataclasses.replace(delta, warnings=self._new_warnings() + delta.warnings)

        if self._error:
            raise self._error
        if self._resampler:
            tail = self._resampler.flush()
            self._resampler = None
            if len(tail) or self._stretcher:
                return Delta(audio=tail)
        if self.finish_reason != "cancelled":
            warnings = self._new_warnings()
            if warnings:
                return Delta(warnings=warnings)
        raise StopAsyncIteration

    def _new_warnings(self) -> list[str]:
        """Take the processors' warnings that no delta has carried yet."""
        warnings = self._warnings[self._num_warnings_sent :]
        self._num_warnings_sent = len(self._warnings)
        return warnings

    def _add_echo(self, piece: str) -> None:
        self._echo += piece
        self._changed.set()

    async def _prepare_voice(self, load_voice: Callable[[], Awaitable[Voice]]) -> None:
        try:
            voice = await load_voice()
        except OmniError as error:
            self._router.end(self._state, error=error)
        except Exception as error:
            failure = OmniError(f"the voice could not be prepared: {error!r}")
            self._router.end(self._state, error=failure)
        else:
            request = msgspec.structs.replace(self._state.request, voice_value=voice)
            self._router.on_voice_loaded(self._state, request)

    def _to_delta(self, output: str, payload: Payload) -> Delta:
        if output == "text":
            return self._text_delta(payload)
        if output == "audio":
            return self._audio_delta(payload)
        return _transcript_delta(payload)

    def _text_delta(self, payload: Payload) -> Delta:
        self.prompt_tokens = payload.pop("prompt_tokens", self.prompt_tokens)
        payload["token_ids"] = [int(token) for token in payload.get("token_ids", ())]
        # An engine that does not know its tokens may still report how many there were.
        counted = self.completion_tokens + len(payload["token_ids"])
        self.completion_tokens = payload.pop("completion_tokens", counted)
        return Delta(**payload)

    def _audio_delta(self, payload: Payload) -> Delta:
        offset = self._audio_seconds
        words = [
            Word(text, (offset + start) / self._speed, (offset + end) / self._speed)
            for text, start, end in payload.get("words", ())
        ]
        audio = payload.get("audio")
        if audio is not None:
            self._audio_seconds += len(audio) / payload["sample_rate"]
            audio = self._resample(audio, payload["sample_rate"])
        return Delta(audio=audio, words=words, warnings=payload.get("warnings", []))

    def _resample(self, audio: np.ndarray, sample_rate: int) -> np.ndarray:
        if self._resampler is None:
            self._resampler = Resampler(sample_rate, SAMPLE_RATE)
        if sample_rate == self._resampler.source:
            return self._resampler.feed(audio)
        # The text has changed to a voice with another sample rate.
        tail = self._resampler.flush()
        self._resampler = Resampler(sample_rate, SAMPLE_RATE)
        return np.concatenate([tail, self._resampler.feed(audio)])


async def start_when_admitted(start: Callable[[], Stream]) -> Stream:
    """Call `start` until the pipeline has room for its request, and return the stream."""
    while True:
        try:
            return start()
        except Overloaded:
            await asyncio.sleep(_ADMISSION_RETRY_SECONDS)


def _stretch(stretcher: "Stretcher", delta: Delta, is_last: bool) -> Delta:
    return dataclasses.replace(delta, audio=stretcher.feed(np.asarray(delta.audio), is_last))


def _transcript_delta(payload: Payload) -> Delta:
    segments = []
    for fields in payload.get("segments", ()):
        words = [Word(**word) for word in fields.get("words", ())]
        segments.append(Segment(**(fields | {"words": words})))
    transcript = Transcript(
        segments=segments,
        language=payload.get("language"),
        seconds=payload.get("seconds", 0.0),
        language_name=payload.get("language_name"),
        warnings=payload.get("warnings", []),
        damage=[Damage(**place) for place in payload.get("damage", ())],
        transcribed_seconds=payload.get("transcribed_seconds", 0.0),
    )
    return Delta(transcript=transcript, warnings=transcript.warnings)
