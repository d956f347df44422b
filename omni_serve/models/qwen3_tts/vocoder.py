"""The Qwen3-TTS vocoder, which streams the decoder of the model's codec."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from omni_serve.engines.base import Output, Setup
from omni_serve.generation.codec.vocoder import CodecVocoder
from omni_serve.payload import Field, Payload, per_request

if TYPE_CHECKING:
    from omni_serve.generation.codec.decoder import StreamingDecoder

_ENCODER_ONLY_WEIGHTS = (
    "quantizer.rvq_first.input_proj.weight",
    "quantizer.rvq_rest.input_proj.weight",
)
"""These are stored with the decoder's weights, but only serve to encode."""


class Qwen3TTSVocoder(CodecVocoder):
    """It also passes a payload's `warnings` on to the caller, after the request's audio."""

    outputs: ClassVar[Mapping[str, Field]] = {
        **CodecVocoder.outputs,
        "warnings": per_request("sometimes"),
    }

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._warnings: dict[str, list[str]] = {}

    def load_decoder(self) -> "StreamingDecoder":
        import torch

        from omni_serve.models.qwen3_tts.checkpoint import TTSCheckpoint
        from omni_serve.models.qwen3_tts.networks import CodecDecoder

        checkpoint = TTSCheckpoint(self.setup)
        config = checkpoint.codec_config
        build = partial(CodecDecoder, config["decoder_config"])
        files = checkpoint.codec_files()
        model = checkpoint.load(
            build, files, "decoder.", torch.float32, unused_weights=_ENCODER_ONLY_WEIGHTS
        )
        return model.to_streaming(checkpoint.placement.dtype, config["output_sample_rate"])

    def add(self, id: str, payload: Payload) -> None:
        super().add(id, payload)
        if "warnings" in payload:
            self._warnings[id] = payload["warnings"]

    def step(self, ids: list[str]) -> Output:
        output = super().step(ids)
        for id in output.finished.keys() & self._warnings.keys():
            if id in output.ids:
                # A step gives a request only one chunk, so the warnings wait for the next step.
                del output.finished[id]
            else:
                empty = np.zeros(0, np.float32)
                warnings = self._warnings[id]
                output.emit(id, audio=empty, sample_rate=self.sample_rate, warnings=warnings)
        return output

    def drop(self, id: str) -> None:
        self._warnings.pop(id, None)
        super().drop(id)
