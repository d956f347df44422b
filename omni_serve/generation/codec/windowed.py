"""The base of the vocoders for codecs that are not causal, and so cannot be streamed exactly."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from omni_serve.engines.base import Job, Output, Setup
from omni_serve.generation.codec.vocoder import TorchVocoder
from omni_serve.payload import Payload
from omni_serve.types.request import Request

CROSSFADE_SAMPLES = 240
"""Over so many samples, one window gives way to the next."""


@dataclass(frozen=True)
class FrameWindow:
    """The frames of one chunk, with their context on either side."""

    request: Request
    frames: np.ndarray
    start: int
    """The index of its first frame in the utterance."""


@dataclass
class _WindowedUtterance:
    """A run of frames that the codec would decode as one."""

    frames: list[np.ndarray] = field(default_factory=list)
    num_decoded: int = 0
    closed: bool = False
    overlap: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    """The samples that the last window made beyond its chunk, which fade into the next chunk."""


@dataclass
class _WindowedRequest:
    request: Request
    chunks_to_skip: int
    """How many chunks of audio an earlier attempt sent before it crashed."""
    utterance: _WindowedUtterance = field(default_factory=_WindowedUtterance)
    input_ended: bool = False


class WindowedVocoder(TorchVocoder):
    """Decodes each chunk in a window with some frames on either side, and cross-fades the chunks.

    A pause, or a payload with `ends`, ends the utterance: no window reaches across that point.
    A subclass sets the sizes below, and writes `chunk_frames` and `decode`.
    """

    samples_per_frame: int
    left_context: int
    right_context: int
    block_frames = 1
    """A window starts at a multiple of this."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._requests: dict[str, _WindowedRequest] = {}

    @abstractmethod
    def chunk_frames(self, request: Request, num_decoded: int) -> int:
        """How many frames make the chunk that follows an utterance's first `num_decoded`."""

    @abstractmethod
    def decode(self, windows: Sequence[FrameWindow]) -> Sequence[np.ndarray] | np.ndarray:
        """Return the samples of each window. All have one shape and one `batch_key`."""

    def batch_key(self, request: Request) -> Hashable:
        """Only requests with equal keys share a batch."""
        return None

    def open(self, job: Job) -> None:
        self._requests[job.request.id] = _WindowedRequest(job.request, len(job.sent))

    def add(self, id: str, payload: Payload) -> None:
        state = self._requests[id]
        # A closed utterance has been decoded by now, since only a hungry request gets input.
        if state.utterance.closed:
            state.utterance = _WindowedUtterance()
        state.utterance.frames.extend(payload["codes"])
        state.utterance.closed = bool(payload.get("ends"))

    def before_pause(self, id: str) -> None:
        self._requests[id].utterance.closed = True

    def end(self, id: str) -> None:
        state = self._requests[id]
        state.utterance.closed = True
        state.input_ended = True

    def ready(self, id: str) -> bool:
        state = self._requests[id]
        return state.input_ended or bool(self._next_window(state))

    def next_chunk_frames(self, ids: list[str]) -> dict[str, int]:
        # Padding would be heard, so only windows of one shape share a batch.
        kinds = {}
        for id in ids:
            state = self._requests[id]
            span = self._next_window(state)
            frame_shape = state.utterance.frames[0].shape if span else None
            kinds[id] = (len(span), frame_shape, self.batch_key(state.request))
        return {id: kind[0] for id, kind in kinds.items() if kind == kinds[ids[0]]}

    def step(self, ids: list[str]) -> Output:
        windows = {}
        for id in ids:
            state = self._requests[id]
            span = self._next_window(state)
            # Of the chunks that were sent before a crash, the last is needed for its overlap.
            if span and state.chunks_to_skip > 1:
                state.chunks_to_skip -= 1
                state.utterance.num_decoded = self._chunk_end(state)
            elif span:
                frames = np.stack(state.utterance.frames[span.start : span.stop])
                windows[id] = FrameWindow(state.request, frames, span.start)

        output = Output()
        if windows:
            decoded = self.decode(list(windows.values()))
            for (id, window), samples in zip(windows.items(), decoded, strict=True):
                state = self._requests[id]
                chunk = self._take_chunk(state, samples, window.start)
                if state.chunks_to_skip:
                    state.chunks_to_skip -= 1
                else:
                    self.emit_audio(output, id, chunk)

        for id in ids:
            state = self._requests[id]
            if state.input_ended and not self._next_window(state):
                output.finished[id] = "stop"
        return output

    def drop(self, id: str) -> None:
        self._requests.pop(id, None)

    def _chunk_end(self, state: _WindowedRequest) -> int:
        num_decoded = state.utterance.num_decoded
        return num_decoded + self.chunk_frames(state.request, num_decoded)

    def _next_window(self, state: _WindowedRequest) -> range:
        """The indices of the next chunk's frames and their context. Empty until all have come."""
        utterance = state.utterance
        end = self._chunk_end(state) + self.right_context
        if utterance.closed:
            end = min(end, len(utterance.frames))
        if not utterance.num_decoded < end <= len(utterance.frames):
            return range(0)
        start = max(0, utterance.num_decoded - self.left_context)
        return range(start - start % self.block_frames, end)

    def _take_chunk(
        self, state: _WindowedRequest, samples: np.ndarray, window_start: int
    ) -> np.ndarray:
        """Cut the next chunk out of a window's samples, and cross-fade it with the one before."""
        utterance = state.utterance
        samples = samples[(utterance.num_decoded - window_start) * self.samples_per_frame :]
        faded = samples[: len(utterance.overlap)]
        faded += np.linspace(1, 0, len(faded), dtype=np.float32) * (utterance.overlap - faded)

        chunk_end = self._chunk_end(state)
        num_samples = (chunk_end - utterance.num_decoded) * self.samples_per_frame
        utterance.overlap = samples[num_samples : num_samples + CROSSFADE_SAMPLES].copy()
        utterance.num_decoded = chunk_end
        return samples[:num_samples]
