"""The vocoders of Qwen3-Omni and Qwen2.5-Omni, which turn the talker's codes into samples."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field, field_validator

from omni_serve.config.schema import Count
from omni_serve.engines.base import Job, Output, Setup
from omni_serve.generation.codec.vocoder import CodecVocoder, TorchVocoder
from omni_serve.generation.torch.args import GraphArgs, GraphsSetting
from omni_serve.payload import Payload

if TYPE_CHECKING:
    import torch

    from omni_serve.generation.codec.decoder import StreamingDecoder

SAMPLE_RATE = 24_000
"""The rate of both models, which their configurations do not state."""
_CROSSFADE_SAMPLES = 240
"""Over so many samples, one window of Qwen2.5-Omni's vocoder gives way to the next."""


class Qwen3Vocoder(CodecVocoder):
    def load_decoder(self) -> "StreamingDecoder":
        from omni_serve.models.qwen.checkpoint import OmniCheckpoint

        return build_decoder(OmniCheckpoint(self.setup, "qwen3_omni_moe").load("code2wav"))


def build_decoder(model: "torch.nn.Module") -> "StreamingDecoder":
    """Build the streaming form of transformers' `Qwen3OmniMoeCode2Wav`."""
    from omni_serve.generation.codec import code2wav
    from omni_serve.generation.codec.layers import StreamingSequential

    tables = model.code_embedding.weight.unflatten(0, (model.config.num_quantizers, -1))
    to_latents = StreamingSequential(
        code2wav.CodebookEmbedding(tables, average=True),
        code2wav.streaming_transformer(model.pre_transformer),
    )
    return code2wav.streaming_code2wav(model, to_latents, SAMPLE_RATE)


class Qwen25VocoderArgs(GraphArgs):
    chunk_codes: Count = Field(
        default=48,
        description="The codes in one chunk, at 50 a second. A reply that fits in one chunk is "
        "decoded exactly.",
    )

    @field_validator("graphs")
    @classmethod
    def _has_no_graphs(cls, graphs: GraphsSetting) -> GraphsSetting:
        if graphs is True:
            raise ValueError(
                "Qwen2.5-Omni's vocoder cannot run as a graph: it is not causal, so padding a "
                "window to a fixed shape would be heard. Use auto or false, which run it eagerly"
            )
        return graphs


@dataclass
class _Token2WavRequest:
    seed: int
    speaker: "dict[str, torch.Tensor]"
    num_decoded: int
    """How many codes have been decoded."""
    skip_next_chunk: bool
    """After a crash, the last chunk that was sent is decoded again, only for its overlap."""
    codes: list[int] = field(default_factory=list)
    overlap: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    """The samples that the last window made beyond its chunk, which fade into the next chunk."""
    input_ended: bool = False


class Qwen25Vocoder(TorchVocoder):
    """The model is not causal, so each chunk is decoded in a window with some codes either side."""

    Args = Qwen25VocoderArgs
    dtypes = ("auto", "float32")
    default_max_batch_frames = 1024
    sample_rate = SAMPLE_RATE

    def __init__(self, setup: Setup) -> None:
        from omni_serve.models.qwen.checkpoint import OmniCheckpoint
        from omni_serve.models.qwen.token2wav import Token2Wav

        stage = setup.stage.model_copy(update={"dtype": "float32"})
        super().__init__(replace(setup, stage=stage))
        self._chunk_codes = Qwen25VocoderArgs.model_validate(stage.engine_args).chunk_codes
        checkpoint = OmniCheckpoint(self.setup, "qwen2_5_omni")
        self._speakers = checkpoint.speakers()
        self.model = Token2Wav(checkpoint.load("token2wav"))
        self._requests: dict[str, _Token2WavRequest] = {}

    def open(self, job: Job) -> None:
        from omni_serve.models.qwen.checkpoint import find_speaker

        self._requests[job.request.id] = _Token2WavRequest(
            seed=job.request.seed,
            speaker=find_speaker(self._speakers, job.request.voice),
            num_decoded=max(0, len(job.sent) - 1) * self._chunk_codes,
            skip_next_chunk=bool(job.sent),
        )

    def add(self, id: str, payload: Payload) -> None:
        self._requests[id].codes += payload["codes"].tolist()

    def end(self, id: str) -> None:
        self._requests[id].input_ended = True

    def ready(self, id: str) -> bool:
        request = self._requests[id]
        return request.input_ended or len(request.codes) >= self._full_window_end(request)

    def next_chunk_frames(self, ids: list[str]) -> dict[str, int]:
        # Padding would be heard, so only windows of one shape share a batch.
        shapes = {}
        for id in ids:
            request = self._requests[id]
            shapes[id] = (len(self._next_window(request)), request.speaker["ref_mel"].shape)
        return {id: shape[0] for id, shape in shapes.items() if shape == shapes[ids[0]]}

    def step(self, ids: list[str]) -> Output:
        from omni_serve.models.qwen.token2wav import CodeWindow

        windows = {}
        for id in ids:
            request = self._requests[id]
            span = self._next_window(request)
            if span:
                codes = request.codes[span.start : span.stop]
                windows[id] = CodeWindow(codes, span.start, request.seed, request.speaker)

        output = Output()
        if windows:
            decoded = self.model.decode(list(windows.values()))
            for (id, window), samples in zip(windows.items(), decoded, strict=True):
                request = self._requests[id]
                chunk = self._take_chunk(request, samples, window.start)
                if not request.skip_next_chunk:
                    self.emit_audio(output, id, chunk)
                request.skip_next_chunk = False

        for id in ids:
            request = self._requests[id]
            if request.input_ended and not self._next_window(request):
                output.finished[id] = "stop"
        return output

    def drop(self, id: str) -> None:
        self._requests.pop(id, None)

    def _full_window_end(self, request: _Token2WavRequest) -> int:
        return request.num_decoded + self._chunk_codes + self.model.right_context

    def _next_window(self, request: _Token2WavRequest) -> range:
        """The indices of the next chunk's codes and their context. Empty if no codes are left."""
        end = min(len(request.codes), self._full_window_end(request))
        if end <= request.num_decoded:
            return range(0)
        start = max(0, request.num_decoded - self.model.left_context)
        return range(start - start % self.model.block_codes, end)

    def _take_chunk(
        self, request: _Token2WavRequest, samples: np.ndarray, window_start: int
    ) -> np.ndarray:
        """Cut the next chunk out of a window's samples, and cross-fade it with the one before."""
        samples_per_code = self.model.samples_per_code
        samples = samples[(request.num_decoded - window_start) * samples_per_code :]
        faded = samples[: len(request.overlap)]
        faded += np.linspace(1, 0, len(faded), dtype=np.float32) * (request.overlap - faded)

        chunk_end = self._chunk_codes * samples_per_code
        request.overlap = samples[chunk_end : chunk_end + _CROSSFADE_SAMPLES].copy()
        request.num_decoded += self._chunk_codes
        return samples[:chunk_end]
