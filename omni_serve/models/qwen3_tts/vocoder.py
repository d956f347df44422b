"""The Qwen3-TTS vocoder: its codec's decoder, as a stream."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from omni_serve.engines.base import Output
from omni_serve.generation.codec.vocoder import CodecVocoder
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.request import SAMPLE_RATE


class Vocoder(CodecVocoder):
    """A payload's `warnings` go to the caller after the audio."""

    outputs: ClassVar[Mapping[str, Field]] = {
        **CodecVocoder.outputs,
        "warnings": per_request("sometimes"),
    }

    def load(self) -> Any:
        import torch

        from omni_serve.models.qwen3_tts.checkpoint import Checkpoint
        from omni_serve.models.qwen3_tts.networks import CodecDecoder

        self._warnings: dict[str, list[str]] = {}
        checkpoint = Checkpoint(self.setup)
        model = checkpoint.load(
            lambda: CodecDecoder(checkpoint.codec_config["decoder_config"]),
            *(checkpoint.codec_files(), "decoder.", torch.float32),
        )
        model.prepare(checkpoint.placement.dtype)
        return model

    def latents(self, codes: Any, positions: Any) -> Any:
        return self.model.latents(codes, positions)

    def add(self, id: str, payload: Payload) -> None:
        super().add(id, payload)
        if "warnings" in payload:
            self._warnings[id] = payload["warnings"]

    def step(self, ids: list[str]) -> Output:
        output = super().step(ids)
        for id in output.finished.keys() & self._warnings.keys():
            if id in output.ids:  # A step gives a request one chunk.
                del output.finished[id]
            else:
                silence = np.zeros(0, np.float32)
                output.emit(id, audio=silence, sample_rate=SAMPLE_RATE, warnings=self._warnings[id])
        return output

    def drop(self, id: str) -> None:
        self._warnings.pop(id, None)
        super().drop(id)
