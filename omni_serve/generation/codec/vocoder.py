"""The base classes of the engines that turn a codec's frames into samples with torch.

The front process imports engines for their declarations, so torch is imported only in methods.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from cachetools import LRUCache

from omni_serve.engines.base import Engine, Job, Output, Setup
from omni_serve.errors import ConfigError
from omni_serve.generation.sampling import not_finite
from omni_serve.generation.torch.args import GraphArgs
from omni_serve.payload import Field, Payload, per_request, shared

if TYPE_CHECKING:
    from omni_serve.generation.codec.decoder import CodecStream, StreamingDecoder

MAX_CACHED_REFERENCES = 32
"""For how many reference recordings the decoder's state is kept."""


class TorchVocoder(Engine):
    """A vocoder on one torch device, whose batches are limited by a number of frames."""

    inputs = ("codes",)
    outputs: ClassVar[Mapping[str, Field]] = {"audio": per_request(), "sample_rate": shared()}
    settings = frozenset({"model", "devices", "dtype", "max_batch_tokens"})
    model_from_source = True
    # A replay in another batch rounds differently, so chunks are counted and not compared.
    resume = "marks"
    default_max_batch_frames: ClassVar[int]
    sample_rate: int
    """The rate of the model's samples, which a subclass must set."""

    def __init__(self, setup: Setup) -> None:
        from omni_serve.generation.torch.placement import Placement, use_threads

        super().__init__(setup)
        placement = Placement.of(setup.stage)
        self.device = str(placement.devices[0])
        self.dtype = placement.dtype_name
        if len(placement.devices) > 1:
            raise ConfigError(f"{setup.name}.devices: the vocoder runs on one device")
        use_threads(setup.threads)
        self.max_batch_frames = setup.stage.max_batch_tokens or self.default_max_batch_frames

    @abstractmethod
    def next_chunk_frames(self, ids: list[str]) -> dict[str, int]:
        """Return those of `ids` that may share a batch with the first, with their frame counts."""

    def use_threads(self, threads: int) -> None:
        """Set how many cores the next step may use."""
        from omni_serve.generation.torch.placement import use_threads

        use_threads(threads)

    def select(self, ids: list[str], threads: int) -> list[str]:
        self.use_threads(threads)
        chosen: list[str] = []
        frames_left = self.max_batch_frames
        for id, num_frames in self.next_chunk_frames(ids).items():
            if num_frames <= frames_left or not chosen:
                chosen.append(id)
                frames_left -= num_frames
        return chosen

    def emit_audio(self, output: Output, id: str, samples: np.ndarray) -> None:
        """Send a chunk of a request's audio, or fail the request if a sample is not finite."""
        if not np.isfinite(samples).all():
            output.failed[id] = not_finite()
            return
        output.emit(id, audio=samples, sample_rate=self.sample_rate)
        output.seconds[id] = len(samples) / self.sample_rate
        output.marks[id] = 1  # Any value would do: a new attempt only counts the marks.


@dataclass
class _CodecRequest:
    stream: "CodecStream"
    chunks_to_skip: int
    """How many chunks of audio an earlier attempt sent before it crashed."""
    pending: deque[np.ndarray] = field(default_factory=deque)
    """The chunks of frames that are still to be decoded."""
    reference_chunks: int = 0
    """How many of the pending chunks are pieces of the reference, whose audio is not sent."""
    reference_key: bytes = b""
    input_ended: bool = False


class CodecVocoder(TorchVocoder):
    """A vocoder for a causal codec. A family supplies only `load_decoder`.

    Each payload's `codes`, `[frames, frame_size]`, become one chunk of audio. A payload may also
    bring a `reference`: frames from which the stream begins anew, and whose own audio is left out.

    On a CPU, `dtype: auto` loads the decoder in float32 and runs it on the compiled kernel.
    """

    Args = GraphArgs
    default_max_batch_frames = 64
    exact: ClassVar[bool] = False
    """Whether the compiled kernel keeps to float32, even where int16 would be faster."""

    def __init__(self, setup: Setup) -> None:
        from omni_serve.generation.codec.compiled import compile_layers
        from omni_serve.generation.codec.decoder import CodecRunner
        from omni_serve.generation.torch.placement import Placement
        from omni_serve.kernels import int16
        from omni_serve.kernels.convolution_kernel import PROCESSOR

        stage = setup.stage
        is_compiled = stage.dtype == "auto" and Placement.of(stage).devices[0].type == "cpu"
        if is_compiled:
            setup = replace(setup, stage=stage.model_copy(update={"dtype": "float32"}))
        super().__init__(setup)
        self.decoder = self.load_decoder()
        self._is_compiled = is_compiled
        if is_compiled:
            self.use_threads(setup.threads)
            compile_layers(self.decoder.to_latents, self.exact)
            compile_layers(self.decoder.to_samples, self.exact)
            if int16.instruction(PROCESSOR) and not self.exact:
                self.dtype = "int16"
        self.sample_rate = self.decoder.sample_rate
        self.runner = CodecRunner(
            self.decoder,
            num_slots=2 * setup.stage.max_batch_size,
            max_frames=self.max_batch_frames,
            graphs=GraphArgs.model_validate(setup.stage.engine_args).graphs,
        )
        self.runner.warm_up()
        self._requests: dict[str, _CodecRequest] = {}
        self._reference_cache: LRUCache[bytes, CodecStream] = LRUCache(MAX_CACHED_REFERENCES)

    @abstractmethod
    def load_decoder(self) -> "StreamingDecoder":
        """Load the weights onto their device, and build the decoder from streaming layers."""

    def use_threads(self, threads: int) -> None:
        from omni_serve.generation.codec.compiled import use_kernel_threads

        if self._is_compiled:
            use_kernel_threads(threads)
        else:
            super().use_threads(threads)

    def open(self, job: Job) -> None:
        from omni_serve.generation.codec.decoder import CodecStream

        self._requests[job.request.id] = _CodecRequest(CodecStream(), chunks_to_skip=len(job.sent))

    def add(self, id: str, payload: Payload) -> None:
        request = self._requests[id]
        if "reference" in payload:
            self._start_from_reference(request, self.decoder.validate(payload["reference"]))
        if len(payload["codes"]):
            request.pending.append(self.decoder.validate(payload["codes"]))

    def end(self, id: str) -> None:
        self._requests[id].input_ended = True

    def ready(self, id: str) -> bool:
        request = self._requests[id]
        return request.input_ended or bool(request.pending)

    def next_chunk_frames(self, ids: list[str]) -> dict[str, int]:
        counts = {}
        for id in ids:
            pending = self._requests[id].pending
            counts[id] = len(pending[0]) if pending else 0
        return counts

    def step(self, ids: list[str]) -> Output:
        output = Output()
        to_decode = []
        for id in ids:
            request = self._requests[id]
            # Of a reference's pieces, only the last has to go through the whole decoder.
            if request.reference_chunks > 1:
                self.runner.prefill(request.stream, request.pending.popleft())
                request.reference_chunks -= 1
            elif request.pending:
                to_decode.append(id)
        if to_decode:
            self._decode(to_decode, output)

        for id in ids:
            request = self._requests[id]
            if request.input_ended and not request.pending:
                output.finished[id] = "stop"
        return output

    def drop(self, id: str) -> None:
        request = self._requests.pop(id, None)
        if request:
            self.runner.release(request.stream)

    def _decode(self, ids: list[str], output: Output) -> None:
        requests = [self._requests[id] for id in ids]
        streams = [request.stream for request in requests]
        chunks = [request.pending.popleft() for request in requests]
        decoded = self.runner.decode(streams, chunks)
        for id, request, samples in zip(ids, requests, decoded, strict=True):
            if request.reference_chunks:
                request.reference_chunks = 0
                self._reference_cache[request.reference_key] = self.runner.fork(request.stream)
            elif request.chunks_to_skip:
                request.chunks_to_skip -= 1
            else:
                self.emit_audio(output, id, samples)

    def _start_from_reference(self, request: _CodecRequest, reference: np.ndarray) -> None:
        """Replace the request's stream. Nothing is pending, since only a hungry one gets input."""
        from omni_serve.generation.codec.decoder import CodecStream

        self.runner.release(request.stream)
        request.reference_key = reference.tobytes()
        cached = self._reference_cache.get(request.reference_key)
        if cached:
            request.stream = self.runner.fork(cached)
            return

        # Only the end of the reference reaches the state of the costly layers, so only that is
        # decoded. The rest is prefilled in pieces, so that it holds up no other stream.
        num_prefilled = max(0, len(reference) - self.decoder.context_frames)
        cuts = [*range(self.max_batch_frames, num_prefilled, self.max_batch_frames), num_prefilled]
        request.pending.extend(piece for piece in np.split(reference, cuts) if len(piece))
        request.reference_chunks = len(request.pending)
        request.stream = CodecStream()
