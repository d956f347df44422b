"""The Qwen-Omni talkers: one frame of codes a step, each from one more vector of the reply."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from omni_serve.engines.base import Abilities, Job
from omni_serve.generation.frames.engine import FrameEngine
from omni_serve.generation.frames.utterance import Utterance
from omni_serve.payload import Payload

if TYPE_CHECKING:
    from omni_serve.generation.frames.model import FrameModel


class OmniTalker(FrameEngine[Payload]):
    """A payload with a `prompt` begins an utterance, and every payload's `reply` continues it."""

    inputs: ClassVar[tuple[str, ...]] = (
        "prompt",
        "positions",
        "tts_bos_embed",
        "tts_eos_embed",
        "tts_pad_embed",
        "reply",
    )
    model_from_source = True
    model_type: ClassVar[str]

    def load(self) -> "FrameModel[Payload]":
        from omni_serve.models.qwen.checkpoint import OmniCheckpoint
        from omni_serve.models.qwen.talker_model import TALKER_MODELS

        checkpoint = OmniCheckpoint(self.setup, self.model_type)
        self._speakers = checkpoint.speakers()
        self.abilities = Abilities(voices=tuple(self._speakers))
        return TALKER_MODELS[self.model_type](checkpoint.load("talker"), checkpoint.config)

    def open(self, job: Job) -> None:
        from omni_serve.models.qwen.checkpoint import find_speaker

        find_speaker(
            self._speakers, job.request.voice
        )  # An unknown voice is refused before any text.
        super().open(job)

    def add(self, id: str, payload: Payload) -> None:
        from omni_serve.models.qwen.checkpoint import find_speaker

        if "prompt" in payload:
            prompt = {
                **payload,
                "speaker": find_speaker(self._speakers, self.jobs[id].request.voice),
            }
            self.begin(id, Utterance(prompt, payload["tts_eos_embed"], payload["tts_pad_embed"]))
        self.extend(id, payload["reply"])


class Qwen3Talker(OmniTalker):
    """Qwen3-Omni's talker. Its `codes` are `[frames, 16]`, at 12.5 frames a second."""

    inputs = (*OmniTalker.inputs, "media_mask", "header")
    model_type = "qwen3_omni_moe"


class Qwen25Talker(OmniTalker):
    """Qwen2.5-Omni's talker. Its `codes` are `[frames]`, at 50 frames a second."""

    model_type = "qwen2_5_omni"

    def frame_fields(
        self, id: str, utterance: Utterance[Payload], frames: list[np.ndarray]
    ) -> Payload:
        return {"codes": frames[-1]}
