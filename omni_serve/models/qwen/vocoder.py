"""The Qwen-Omni vocoders: codes in, samples out."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from omni_serve.engines.base import Engine, Job, Output, Setup
from omni_serve.errors import ConfigError
from omni_serve.payload import Field, Payload, per_request, shared
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.types.schema import Count, Section

if TYPE_CHECKING:
    from omni_serve.models.qwen.code2wav import Stream
    from omni_serve.models.qwen.parts import Checkpoint

_FADE = 240
"""Samples over which one window of Qwen2.5-Omni's vocoder gives way to the next."""


class Vocoder(Engine):
    inputs = ("codes",)
    outputs: ClassVar[Mapping[str, Field]] = {"audio": per_request(), "sample_rate": shared()}
    settings = frozenset({"model", "devices", "dtype", "max_batch_tokens"})
    model_from_source = True
    # A replay in another batch rounds differently, so chunks are counted and not compared.
    resume = "marks"
    default_budget: ClassVar[int]

    def checkpoint(self, model_type: str) -> "Checkpoint":
        from omni_serve.models.qwen.parts import Checkpoint

        checkpoint = Checkpoint(self.setup, model_type)
        if len(checkpoint.placement.devices) > 1:
            raise ConfigError(f"{self.setup.name}.devices: the vocoder runs on one device")
        return checkpoint

    def within_budget(self, frames: Mapping[str, int], threads: int) -> list[str]:
        from omni_serve.backends.torch.placement import use_threads

        use_threads(threads)
        chosen: list[str] = []
        left = self.setup.stage.max_batch_tokens or self.default_budget
        for id, count in frames.items():
            if count <= left or not chosen:
                chosen.append(id)
                left -= count
        return chosen


def _output(audio: Mapping[str, np.ndarray], finished: list[str]) -> Output:
    return Output(
        ids=list(audio),
        fields={"audio": list(audio.values()), "sample_rate": SAMPLE_RATE},
        seconds={id: len(samples) / SAMPLE_RATE for id, samples in audio.items()},
        marks=dict.fromkeys(audio, 1),
        finished=dict.fromkeys(finished, "stop"),
    )


@dataclass
class _Chunks:
    stream: "Stream"
    skip: int
    """Chunks that an earlier attempt has sent."""
    waiting: deque[np.ndarray] = field(default_factory=deque)
    ended: bool = False


class Qwen3Vocoder(Vocoder):
    """Each payload of `[frames, 16]` codes becomes one chunk of audio."""

    default_budget = 64

    def __init__(self, setup: Setup) -> None:
        from omni_serve.models.qwen.code2wav import Code2Wav, Stream

        super().__init__(setup)
        model = self.checkpoint("qwen3_omni_moe").load("code2wav")
        self._model = Code2Wav(model)
        # The first pass reads the weights from disk, which no listener should wait for.
        self._model.decode([Stream()], [np.zeros((1, model.config.num_quantizers), np.int64)])
        self._requests: dict[str, _Chunks] = {}

    def open(self, job: Job) -> None:
        from omni_serve.models.qwen.code2wav import Stream

        self._requests[job.request.id] = _Chunks(Stream(), len(job.sent))

    def add(self, id: str, payload: Payload) -> None:
        if len(payload["codes"]):
            self._requests[id].waiting.append(payload["codes"])

    def end(self, id: str) -> None:
        self._requests[id].ended = True

    def ready(self, id: str) -> bool:
        return self._requests[id].ended or bool(self._requests[id].waiting)

    def select(self, ids: list[str], threads: int) -> list[str]:
        waiting = {id: self._requests[id].waiting for id in ids}
        return self.within_budget({id: len(w[0]) if w else 0 for id, w in waiting.items()}, threads)

    def step(self, ids: list[str]) -> Output:
        requests = {id: self._requests[id] for id in ids}
        busy = {id: request for id, request in requests.items() if request.waiting}
        audio = {}
        if busy:
            streams = [request.stream for request in busy.values()]
            chunks = [request.waiting.popleft() for request in busy.values()]
            for id, samples in zip(busy, self._model.decode(streams, chunks), strict=True):
                if busy[id].skip:
                    busy[id].skip -= 1
                else:
                    audio[id] = samples
        return _output(audio, [id for id, r in requests.items() if r.ended and not r.waiting])

    def drop(self, id: str) -> None:
        self._requests.pop(id, None)


class Qwen25VocoderArgs(Section):
    chunk_codes: Count = 48
    """Codes in one chunk, 50 a second. A reply that fits in one is decoded exactly."""


@dataclass
class _Codes:
    seed: int
    speaker: dict[str, Any]
    done: int
    skip: bool
    """Whether the next chunk is decoded only for the sake of its overlap."""
    codes: list[int] = field(default_factory=list)
    overlap: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    ended: bool = False


class Qwen25Vocoder(Vocoder):
    """The model is not causal, so each chunk is decoded in a window with some codes either side."""

    Args = Qwen25VocoderArgs
    dtypes = ("auto", "float32")
    default_budget = 1024

    def __init__(self, setup: Setup) -> None:
        from omni_serve.models.qwen.token2wav import Token2Wav

        super().__init__(replace(setup, stage=setup.stage.model_copy(update={"dtype": "float32"})))
        self._chunk = Qwen25VocoderArgs.model_validate(setup.stage.engine_args).chunk_codes
        checkpoint = self.checkpoint("qwen2_5_omni")
        self._speakers = checkpoint.speakers()
        self.model = Token2Wav(checkpoint.load("token2wav"))
        self._requests: dict[str, _Codes] = {}

    def open(self, job: Job) -> None:
        from omni_serve.models.qwen.parts import speaker

        request, done = job.request, max(0, len(job.sent) - 1) * self._chunk
        voice = speaker(self._speakers, request.voice)
        self._requests[request.id] = _Codes(request.seed, voice, done, skip=bool(job.sent))

    def add(self, id: str, payload: Payload) -> None:
        self._requests[id].codes += payload["codes"].tolist()

    def end(self, id: str) -> None:
        self._requests[id].ended = True

    def ready(self, id: str) -> bool:
        request = self._requests[id]
        return request.ended or len(request.codes) >= request.done + self._chunk + self.model.ahead

    def _window(self, id: str) -> range:
        request, model = self._requests[id], self.model
        start = max(0, request.done - model.behind) // model.block * model.block
        end = min(len(request.codes), request.done + self._chunk + model.ahead)
        return range(start, end) if end > request.done else range(0)

    def select(self, ids: list[str], threads: int) -> list[str]:
        # Padding would be heard, so only windows of one shape share a batch.
        shapes = {
            id: (len(self._window(id)), self._requests[id].speaker["ref_mel"].shape) for id in ids
        }
        alike = {id: shape[0] for id, shape in shapes.items() if shape == shapes[ids[0]]}
        return self.within_budget(alike, threads)

    def step(self, ids: list[str]) -> Output:
        from omni_serve.models.qwen.token2wav import Window

        requests = {id: self._requests[id] for id in ids}
        windows = {
            id: Window(
                request.codes[span.start : span.stop], span.start, request.seed, request.speaker
            )
            for id, request in requests.items()
            if (span := self._window(id))
        }
        audio = {}
        decoded = self.model.decode(list(windows.values())) if windows else ()
        for (id, window), samples in zip(windows.items(), decoded, strict=True):
            request, rate = requests[id], self.model.samples_per_code
            samples = samples[(request.done - window.start) * rate :]
            fade = np.linspace(1, 0, len(request.overlap), dtype=np.float32)
            samples[: len(fade)] += fade * (request.overlap - samples[: len(fade)])
            request.overlap = samples[self._chunk * rate :][:_FADE].copy()
            request.done += self._chunk
            if not request.skip:
                audio[id] = samples[: self._chunk * rate]
            request.skip = False
        return _output(
            audio, [id for id, r in requests.items() if r.ended and not self._window(id)]
        )

    def drop(self, id: str) -> None:
        self._requests.pop(id, None)
