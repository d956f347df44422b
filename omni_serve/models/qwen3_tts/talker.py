"""The Qwen3-TTS talker: text in, as it is written, and one frame of codes a step out."""

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from omni_serve.engines.base import Job, Output, Setup
from omni_serve.generation.torch.args import TalkerArgs
from omni_serve.generation.torch.frames.talker import FrameTalker
from omni_serve.generation.torch.frames.utterance import Utterance
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import checkpoint_folder
from omni_serve.models.qwen3_tts.speaker import Part, Speaker, Speakers
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.request import Request
from omni_serve.types.voice import LANGUAGE_CODES, Voice

if TYPE_CHECKING:
    from omni_serve.generation.torch.frames.model import FrameModel

_SECONDS, _SECONDS_A_TOKEN = 3.0, 0.8
"""The most that a part may last, which is over twice what slow speech takes."""
_CPU_BUDGET = 96
"""Positions a step. With more, a long recording's prompt would hold up the speech under way."""


class Args(TalkerArgs):
    whole_text: bool = False
    """Whether each part of the text is read whole before it is spoken, unless a request says."""


class Talker(FrameTalker):
    """A payload's `text` goes on from the one before it, unless it `begins` a new part."""

    inputs = ("text",)
    outputs: ClassVar[Mapping[str, Field]] = {
        **FrameTalker.outputs,
        "reference": per_request("sometimes"),
    }
    Args = Args
    args: Any
    model: Any
    dtypes = (*FrameTalker.dtypes, "int8")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self.device == "cpu":
            self.loop.budget = setup.stage.max_batch_tokens or _CPU_BUDGET

    def load(self) -> "FrameModel":
        from transformers import Qwen2Tokenizer

        from omni_serve.models.qwen3_tts.checkpoint import Checkpoint
        from omni_serve.models.qwen3_tts.model import Model
        from omni_serve.models.qwen3_tts.recordings import Encoders, Recordings

        checkpoint = Checkpoint(self.setup)
        folder, config = checkpoint_folder(checkpoint.model), checkpoint.config
        self.device, self._speaking = str(checkpoint.placement.devices[0]), dict[str, Speaker]()
        with hub.reading(folder):
            encode = Qwen2Tokenizer.from_pretrained(folder).encode
            self._encode = partial(encode, split_special_tokens=True, verbose=False)
            self._speakers = Speakers(config, self.setup.voice, self._encode)
            self._ends = config["tts_eos_token_id"], config["tts_pad_token_id"]
            self._frame = checkpoint.codec_config["decode_upsample_rate"]
            role = [config["im_start_token_id"], *self._encode("assistant\n")]
            self.abilities, self.recordings = self._speakers.abilities, None
            if "recording" in self.abilities.voice_kinds:
                self.recordings = Recordings(Encoders(checkpoint), self.setup.wake)
            return Model(checkpoint, self.setup, role)

    def language(self, request: Request) -> str:
        """Undetermined, where the model tells: it then reads numbers in its own way."""
        return LANGUAGE_CODES.get((_voice(request).language or "").lower(), "und")

    def open(self, job: Job) -> None:
        request, voice = job.request, _voice(job.request)
        speaker = self._speaking[request.id] = self._speakers.of(request)
        speaker.whole_text = self.args.whole_text if voice.whole_text is None else voice.whole_text
        if self.recordings:
            speaker.derived = self.recordings.derive(voice, bool(speaker.transcript))
        for mark in job.sent:
            speaker.note(mark)
        super().open(job)

    def add(self, id: str, payload: Payload) -> None:
        speaker, voice = self._speaking[id], _voice(self.request(id))
        # In context, the prompt has a place for text beside each of the recording's frames.
        places = 1 + bool(speaker.transcript) * math.ceil(len(voice.samples) / self._frame)
        places -= len(speaker.transcript)
        if payload.get("begins") or not speaker.parts:
            # The frames that a designed voice goes on from cover most of a part's text.
            whole = speaker.whole_text or (speaker.designed and speaker.parts)
            utterance = Utterance(speaker, *self._ends, math.inf if whole else max(1, places))
            speaker.parts.append(Part(utterance))
            self.begin(id, utterance)
        part, tokens = speaker.parts[-1], self._encode(payload["text"])
        part.text += tokens
        self.extend(id, tokens)
        seconds = _SECONDS + _SECONDS_A_TOKEN * len(part.text)
        bound = math.ceil(seconds / self.model.frame_seconds) + max(0, -places)
        limits = bound, voice.max_frames or bound, self.setup.stage.sampling.max_tokens
        part.utterance.max_frames = min(limits)

    def waits_for_room(self, id: str) -> bool:
        derived = self._speaking[id].derived
        return not all(future.done() for future in derived) or super().waits_for_room(id)

    def more_fields(self, id: str, utterance: Utterance) -> Payload:
        """The vocoder, too, goes on from the recording."""
        speaker = self._speaking[id]
        if speaker.transcript and utterance.number == utterance.frames == 1:
            return {"reference": speaker.derived[1].result()}
        return {}

    def select(self, ids: list[str], threads: int) -> list[str]:
        return super().select(ids, self.model.share(threads))

    def step(self, ids: list[str]) -> Output:
        output = super().step(ids)
        for id, mark in output.marks.items():
            self._speaking[id].note(mark)
        return output

    def drop(self, id: str) -> None:
        if (speaker := self._speaking.pop(id, None)) and self.recordings:
            self.recordings.release(speaker.derived)
        super().drop(id)


def _voice(request: Request) -> Voice:
    return request.voice_value or Voice()
