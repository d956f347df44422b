"""The Qwen-Omni talkers: one frame of codes a step, each from one more vector of the reply."""

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from omni_serve.engines.base import Abilities, Job
from omni_serve.generation.torch.frames.talker import FrameTalker
from omni_serve.generation.torch.frames.utterance import Utterance
from omni_serve.payload import Payload

if TYPE_CHECKING:
    from omni_serve.generation.torch.frames.model import FrameModel
    from omni_serve.models.qwen.parts import Checkpoint


class Talker(FrameTalker):
    """A payload with a `prompt` begins an utterance, and every payload's `reply` continues it."""

    inputs: ClassVar[tuple[str, ...]] = (
        *("prompt", "positions", "tts_bos_embed", "tts_eos_embed", "tts_pad_embed", "reply"),
    )
    model_from_source = True
    model_type: ClassVar[str]

    def load(self) -> "FrameModel":
        from omni_serve.models.qwen.parts import Checkpoint

        checkpoint = Checkpoint(self.setup, self.model_type)
        self._speakers = checkpoint.speakers()
        self.abilities = Abilities(voices=tuple(self._speakers))
        return self.model_of(checkpoint)

    @abstractmethod
    def model_of(self, checkpoint: "Checkpoint") -> "FrameModel": ...

    def open(self, job: Job) -> None:
        from omni_serve.models.qwen.parts import speaker

        speaker(self._speakers, job.request.voice)  # An unknown voice is refused before any text.
        super().open(job)

    def add(self, id: str, payload: Payload) -> None:
        from omni_serve.models.qwen.parts import speaker

        if "prompt" in payload:
            prompt = {**payload, "speaker": speaker(self._speakers, self.request(id).voice)}
            self.begin(id, Utterance(prompt, payload["tts_eos_embed"], payload["tts_pad_embed"]))
        self.extend(id, payload["reply"])


class Qwen3Talker(Talker):
    """`codes` is `[frames, 16]`, 12.5 frames a second."""

    inputs = (*Talker.inputs, "media_mask", "header")
    model_type = "qwen3_omni_moe"

    def model_of(self, checkpoint: "Checkpoint") -> "FrameModel":
        from omni_serve.models.qwen.talker_model import Qwen3Model

        return Qwen3Model(checkpoint.load("talker"), checkpoint.config)


class Qwen25Talker(Talker):
    """`codes` is `[frames]`, 50 frames a second."""

    model_type = "qwen2_5_omni"

    def model_of(self, checkpoint: "Checkpoint") -> "FrameModel":
        from omni_serve.models.qwen.talker_model import Qwen25Model

        return Qwen25Model(checkpoint.load("talker"), checkpoint.config)
