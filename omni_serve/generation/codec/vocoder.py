"""Engines that turn codes into samples. The front process imports them, so torch comes late."""

from abc import abstractmethod
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from omni_serve.engines.base import Engine, Job, Output, Setup
from omni_serve.errors import ConfigError, PayloadError
from omni_serve.generation.torch.args import GraphArgs
from omni_serve.payload import Field, Payload, per_request, shared
from omni_serve.types.request import SAMPLE_RATE

if TYPE_CHECKING:
    from omni_serve.generation.codec.decoder import Stream

MAX_REFERENCES = 32
"""For how many references the decoder's state is kept. The least recently used goes first."""


class Vocoder(Engine):
    inputs = ("codes",)
    outputs: ClassVar[Mapping[str, Field]] = {"audio": per_request(), "sample_rate": shared()}
    settings = frozenset({"model", "devices", "dtype", "max_batch_tokens"})
    model_from_source = True
    # A replay in another batch rounds differently, so chunks are counted and not compared.
    resume = "marks"
    default_budget: ClassVar[int]

    def __init__(self, setup: Setup) -> None:
        from omni_serve.generation.torch.placement import Placement, use_threads

        super().__init__(setup)
        if len(Placement.of(setup.stage).devices) > 1:
            raise ConfigError(f"{setup.name}.devices: the vocoder runs on one device")
        use_threads(setup.threads)
        self.budget = setup.stage.max_batch_tokens or self.default_budget

    def within_budget(self, frames: Mapping[str, int], threads: int) -> list[str]:
        from omni_serve.generation.torch.placement import use_threads

        use_threads(threads)
        chosen: list[str] = []
        left = self.budget
        for id, count in frames.items():
            if count <= left or not chosen:
                chosen.append(id)
                left -= count
        return chosen

    def send(self, output: Output, id: str, samples: np.ndarray) -> None:
        output.emit(id, audio=samples, sample_rate=SAMPLE_RATE)
        output.seconds[id], output.marks[id] = len(samples) / SAMPLE_RATE, 1


@dataclass
class _Chunks:
    stream: "Stream"
    skip: int
    """Chunks that an earlier attempt has sent."""
    waiting: deque[np.ndarray] = field(default_factory=deque)
    unheard: int = 0
    """How many of the waiting chunks are pieces of the reference."""
    reference: bytes = b""
    ended: bool = False


class CodecVocoder(Vocoder):
    """Each payload's `codes`, `[frames, quantizers]`, become one chunk of audio.

    A payload may also bring a `reference`: codes from which the stream begins anew, and whose own
    audio is left out. A family supplies `load` and `latents`, as `CodecDecoder` describes them.
    """

    Args = GraphArgs
    default_budget = 64

    def __init__(self, setup: Setup) -> None:
        from omni_serve.generation.codec.decoder import CodecDecoder

        super().__init__(setup)
        self.model = self.load()
        graphs = GraphArgs.model_validate(setup.stage.engine_args).graphs
        slots = 2 * setup.stage.max_batch_size
        self.decoder = CodecDecoder(self.model, self.latents, slots, self.budget, graphs)
        self.decoder.warm_up()
        self._requests: dict[str, _Chunks] = {}
        self._references: dict[bytes, Stream] = {}

    @abstractmethod
    def load(self) -> Any: ...

    @abstractmethod
    def latents(self, codes: Any, positions: Any) -> Any: ...

    def open(self, job: Job) -> None:
        from omni_serve.generation.codec.decoder import Stream

        self._requests[job.request.id] = _Chunks(Stream(), len(job.sent))

    def add(self, id: str, payload: Payload) -> None:
        if "reference" in payload:
            self._begin(self._requests[id], self._checked(payload["reference"]))
        if len(payload["codes"]):
            self._requests[id].waiting.append(self._checked(payload["codes"]))

    def end(self, id: str) -> None:
        self._requests[id].ended = True

    def ready(self, id: str) -> bool:
        return self._requests[id].ended or bool(self._requests[id].waiting)

    def select(self, ids: list[str], threads: int) -> list[str]:
        waiting = {id: self._requests[id].waiting for id in ids}
        return self.within_budget({id: len(w[0]) if w else 0 for id, w in waiting.items()}, threads)

    def step(self, ids: list[str]) -> Output:
        output, requests = Output(), {id: self._requests[id] for id in ids}
        busy = {id: request for id, request in requests.items() if request.waiting}
        for id in [id for id, request in busy.items() if request.unheard > 1]:
            request = busy.pop(id)
            self.decoder.skim(request.stream, request.waiting.popleft())
            request.unheard -= 1
        streams = [request.stream for request in busy.values()]
        chunks = [request.waiting.popleft() for request in busy.values()]
        decoded = self.decoder.decode(streams, chunks) if busy else []
        for (id, request), samples in zip(busy.items(), decoded, strict=True):
            if request.unheard:
                request.unheard = 0
                self._remember(request.reference, self.decoder.copy(request.stream))
            elif request.skip:
                request.skip -= 1
            else:
                self.send(output, id, samples)
        output.finished = {id: "stop" for id, r in requests.items() if r.ended and not r.waiting}
        return output

    def drop(self, id: str) -> None:
        if request := self._requests.pop(id, None):
            self.decoder.release(request.stream)

    def _checked(self, codes: np.ndarray) -> np.ndarray:
        """On a GPU, a code outside its table would end the process and not just the request."""
        width, size = self.model.config.num_quantizers, self.model.config.codebook_size
        if codes.shape[1:] != (width,) or not ((codes >= 0) & (codes < size)).all():
            raise PayloadError(f"a frame must be {width} codes, each from 0 to {size - 1}")
        return codes.astype(np.int64, casting="same_kind")

    def _begin(self, request: _Chunks, reference: np.ndarray) -> None:
        """Nothing waits, since input comes only to a hungry request."""
        from omni_serve.generation.codec.decoder import Stream

        self.decoder.release(request.stream)
        request.reference = reference.tobytes()
        if known := self._references.get(request.reference):
            self._remember(request.reference, known)
            request.stream = self.decoder.copy(known)
            return
        # In pieces, so that a long reference holds up no listener. All but the last are skimmed.
        early, last = np.split(reference, [max(0, len(reference) - self.decoder.reach)])
        pieces = [*np.split(early, range(self.budget, len(early), self.budget)), last]
        request.waiting.extend(piece for piece in pieces if len(piece))
        request.stream, request.unheard = Stream(), len(request.waiting)

    def _remember(self, reference: bytes, stream: "Stream") -> None:
        self._references.pop(reference, None)
        self._references[reference] = stream
        if len(self._references) > MAX_REFERENCES:
            del self._references[next(iter(self._references))]
