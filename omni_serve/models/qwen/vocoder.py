"""The vocoders of Qwen3-Omni and Qwen2.5-Omni, which turn the talker's codes into samples."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field, field_validator

from omni_serve.config.schema import Count
from omni_serve.engines.base import Job, Setup
from omni_serve.generation.codec.vocoder import CodecVocoder
from omni_serve.generation.codec.windowed import FrameWindow, WindowedVocoder
from omni_serve.generation.torch.args import GraphArgs, GraphsSetting
from omni_serve.types.request import Request

if TYPE_CHECKING:
    import torch

    from omni_serve.generation.codec.decoder import StreamingDecoder

SAMPLE_RATE = 24_000
"""The rate of both models, which their configurations do not state."""


class Qwen3Vocoder(CodecVocoder):
    def load_decoder(self) -> "StreamingDecoder":
        from omni_serve.models.qwen.checkpoint import OmniCheckpoint

        return build_decoder(OmniCheckpoint(self.setup, "qwen3_omni_moe").load("code2wav"))


def build_decoder(model: "torch.nn.Module") -> "StreamingDecoder":
    """Build the streaming form of transformers' `Qwen3OmniMoeCode2Wav`."""
    from omni_serve.generation.codec import code2wav
    from omni_serve.generation.codec.layers import CodebookEmbedding, StreamingSequential

    tables = model.code_embedding.weight.unflatten(0, (model.config.num_quantizers, -1))
    to_latents = StreamingSequential(
        CodebookEmbedding(tables, average=True),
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


class Qwen25Vocoder(WindowedVocoder):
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
        self.samples_per_frame = self.model.samples_per_code
        self.left_context = self.model.left_context
        self.right_context = self.model.right_context
        self.block_frames = self.model.block_codes

    def open(self, job: Job) -> None:
        self._speaker(job.request)  # An unknown voice is refused before any codes.
        super().open(job)

    def chunk_frames(self, request: Request, num_decoded: int) -> int:
        return self._chunk_codes

    def batch_key(self, request: Request) -> Hashable:
        return self._speaker(request)["ref_mel"].shape

    def decode(self, windows: Sequence[FrameWindow]) -> np.ndarray:
        from omni_serve.models.qwen.token2wav import CodeWindow

        code_windows = []
        for window in windows:
            request = window.request
            codes = window.frames.tolist()
            code_windows.append(
                CodeWindow(codes, window.start, request.seed, self._speaker(request))
            )
        return self.model.decode(code_windows)

    def _speaker(self, request: Request) -> "dict[str, torch.Tensor]":
        from omni_serve.models.qwen.checkpoint import find_speaker

        return find_speaker(self._speakers, request.voice)
