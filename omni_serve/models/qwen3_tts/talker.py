"""The Qwen3-TTS talker: it takes text as it is written, and gives one frame of codes a step."""

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pydantic

from omni_serve.engines.base import Job, Output, Setup
from omni_serve.generation.frames.engine import FrameEngine, FrameMark
from omni_serve.generation.frames.utterance import Utterance
from omni_serve.generation.torch.args import TalkerArgs
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import checkpoint_folder
from omni_serve.models.qwen3_tts.speaker import SpeakerPrompt, SpeakerResolver, TextPart
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.request import Request
from omni_serve.types.voice import LANGUAGE_CODES, Voice

if TYPE_CHECKING:
    from omni_serve.generation.frames.model import FrameModel

_BASE_SECONDS = 3.0
_SECONDS_PER_TOKEN = 0.8
"""Together, the longest that a part may last. That is over twice what slow speech takes."""


class TTSTalkerArgs(TalkerArgs):
    whole_text: bool = pydantic.Field(
        default=False,
        description="Whether each part of the text is read whole before it is spoken. A request "
        "may choose otherwise.",
    )


class Qwen3TTSTalker(FrameEngine[SpeakerPrompt]):
    """A payload's `text` goes on from the one before it, unless it `begins` a new part."""

    inputs = ("text",)
    outputs: ClassVar[Mapping[str, Field]] = {
        **FrameEngine.outputs,
        "reference": per_request("sometimes"),
    }
    Args = TTSTalkerArgs
    args: TTSTalkerArgs
    dtypes = (*FrameEngine.dtypes, "int8")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._speakers: dict[str, SpeakerPrompt] = {}

    def load(self) -> "FrameModel[SpeakerPrompt]":
        from transformers import Qwen2Tokenizer

        from omni_serve.models.qwen3_tts.checkpoint import TTSCheckpoint
        from omni_serve.models.qwen3_tts.model import TTSTalkerModel
        from omni_serve.models.qwen3_tts.recordings import RecordingCache, RecordingEncoders

        checkpoint = TTSCheckpoint(self.setup)
        config = checkpoint.config
        folder = checkpoint_folder(checkpoint.model)
        with hub.reading(folder):
            tokenizer = Qwen2Tokenizer.from_pretrained(folder)
            self._encode = partial(tokenizer.encode, split_special_tokens=True, verbose=False)
            self._resolver = SpeakerResolver(config, self.setup.voice, self._encode)
            self.abilities = self._resolver.abilities
            self._text_eos = config["tts_eos_token_id"]
            self._text_pad = config["tts_pad_token_id"]
            self._frame_samples = checkpoint.codec_config["decode_upsample_rate"]
            self.recordings = None
            if "recording" in self.abilities.voice_kinds:
                self.recordings = RecordingCache(RecordingEncoders(checkpoint), self.setup.wake)
            role = [config["im_start_token_id"], *self._encode("assistant\n")]
            return TTSTalkerModel(checkpoint, self.setup, role)

    def language(self, request: Request) -> str:
        """Without a language it is `und`, so that the model reads numbers in its own way."""
        return LANGUAGE_CODES.get((_voice(request).language or "").lower(), "und")

    def open(self, job: Job) -> None:
        voice = _voice(job.request)
        speaker = self._resolver.resolve(job.request)
        self._speakers[job.request.id] = speaker
        speaker.whole_text = self.args.whole_text if voice.whole_text is None else voice.whole_text
        if self.recordings:
            speaker.recording = self.recordings.acquire(voice, bool(speaker.transcript))
        for mark in job.sent:
            speaker.record_frame(FrameMark(*mark))
        super().open(job)

    def add(self, id: str, payload: Payload) -> None:
        speaker = self._speakers[id]
        voice = _voice(self.jobs[id].request)
        text_positions = self._text_positions(speaker, voice)
        if payload.get("begins") or not speaker.parts:
            utterance = Utterance(speaker, self._text_eos, self._text_pad, max(1, text_positions))
            # A designed voice's later prompts hold an earlier part's frames, each beside a token
            # of text. That takes up most of this part's text, so the prompt waits for all of it.
            if speaker.whole_text or (speaker.designed and speaker.parts):
                utterance.prompt_items = math.inf
            speaker.parts.append(TextPart(utterance))
            self.begin(id, utterance)

        part = speaker.parts[-1]
        tokens = self._encode(payload["text"])
        part.text += tokens
        self.extend(id, tokens)
        seconds = _BASE_SECONDS + _SECONDS_PER_TOKEN * len(part.text)
        transcript_left = max(0, -text_positions)
        max_frames = math.ceil(seconds / self.model.frame_seconds) + transcript_left
        if voice.max_frames:
            max_frames = min(max_frames, voice.max_frames)
        part.utterance.max_frames = min(max_frames, self.setup.stage.sampling.max_tokens)

    def waits_for_room(self, id: str) -> bool:
        """A request also waits, without being stuck, while its recording is encoded."""
        recording = self._speakers[id].recording
        if recording and not all(future.done() for future in recording.futures):
            return True
        return super().waits_for_room(id)

    def frame_fields(
        self, id: str, utterance: Utterance[SpeakerPrompt], frames: list[np.ndarray]
    ) -> Payload:
        """The first chunk of a clone has the recording's codes, for the vocoder to go on from."""
        fields = super().frame_fields(id, utterance, frames)
        speaker = utterance.prompt
        if speaker.transcript and utterance.number == 1 and len(frames) == 1:
            fields["reference"] = speaker.recording_codes()
        return fields

    def step(self, ids: list[str]) -> Output:
        output = super().step(ids)
        for id, mark in output.marks.items():
            self._speakers[id].record_frame(FrameMark(*mark))
        return output

    def drop(self, id: str) -> None:
        speaker = self._speakers.pop(id, None)
        if speaker and speaker.recording and self.recordings:
            self.recordings.release(speaker.recording)
        super().drop(id)

    def _text_positions(self, speaker: SpeakerPrompt, voice: Voice) -> int:
        """How many tokens of a part's text its prompt holds.

        A clone's prompt has a position for text beside each of the recording's frames, and the
        transcript fills the first of them. The count is negative if the transcript overflows them.
        """
        if not speaker.transcript:
            return 1
        recording_frames = math.ceil(len(voice.samples) / self._frame_samples)
        return 1 + recording_frames - len(speaker.transcript)


def _voice(request: Request) -> Voice:
    return request.voice_value or Voice()
