"""Turns a request's voice into what the talker's prompts need to know of it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from omni_serve.engines.base import Abilities
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.frames.engine import FrameMark
from omni_serve.generation.frames.utterance import Utterance
from omni_serve.types.request import Request
from omni_serve.types.voice import Voice


@dataclass
class TextPart:
    """A stretch of a request's text that is spoken from one prompt."""

    utterance: "Utterance[SpeakerPrompt]"
    text: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class RecordingFeatures:
    """What is being computed from a recording to clone, on another thread."""

    x_vector: Future[np.ndarray]
    codes: Future[np.ndarray] | None = None
    """The recording's frames. They are needed only with a transcript."""

    @property
    def futures(self) -> list[Future[np.ndarray]]:
        if self.codes is None:
            return [self.x_vector]
        return [self.x_vector, self.codes]


@dataclass
class SpeakerPrompt:
    """One request's voice, and the parts of its text so far. Each part's prompt is made of it."""

    language: int | None
    """The id of the language's control token. With None, the model tells it from the text."""
    preset: int | None = None
    """The id of a CustomVoice model's own speaker."""
    instruction: Sequence[int] = ()
    """The tokens of the user's turn that describes the voice."""
    whole_text: bool = False
    transcript: Sequence[int] = ()
    """With a transcript, the recording's codes are an example that the talker continues."""
    recording: RecordingFeatures | None = None
    parts: list[TextPart] = field(default_factory=list)
    _frames_by_part: dict[int, list[list[int]]] = field(default_factory=dict)
    """The frames that a designed voice has said, by the number of the part."""

    @property
    def designed(self) -> bool:
        """Whether the voice comes from a description alone."""
        return self.preset is None and self.recording is None

    def recording_codes(self) -> np.ndarray:
        """The frames of a recording that has a transcript."""
        assert self.recording is not None and self.recording.codes is not None
        return self.recording.codes.result()

    def record_frame(self, mark: FrameMark) -> None:
        """Record a frame that has been sent, given the mark of its chunk."""
        if self.designed:
            self._frames_by_part.setdefault(mark.utterance, []).append(mark.frame)

    def example(self, number: int) -> tuple[Sequence[int], np.ndarray | Sequence[list[int]]]:
        """The text and frames that precede part `number`, as if the talker had just said them.

        A description gives another voice each time. So the later parts of a designed voice all go
        on from the first part that ended by itself, and was not cut off at its limit.
        """
        if self.transcript:
            return self.transcript, self.recording_codes()
        for part in self.parts[: number - 1]:
            frames = self._frames_by_part.get(part.utterance.number, [])
            limit = part.utterance.max_frames or 0
            if 0 < len(frames) < limit - 1:
                self._frames_by_part = {part.utterance.number: frames}
                return part.text, frames
        return (), ()


class SpeakerResolver:
    """Knows what one checkpoint can do with a voice, and makes each request's `SpeakerPrompt`."""

    def __init__(
        self, config: dict[str, Any], default: str | None, encode: Callable[[str], list[int]]
    ) -> None:
        """`default` names the default preset, and `encode` turns text into tokens."""
        self._config = config
        self._encode = encode
        self._model_type = config["tts_model_type"]
        talker_config = config["talker_config"]
        self._language_ids = _with_lower_case_keys(talker_config.get("codec_language_id"))
        self._preset_dialects = _with_lower_case_keys(talker_config.get("spk_is_dialect"))
        self._preset_ids: dict[str, int] = {}
        if self._model_type == "custom_voice":
            presets = _with_lower_case_keys(talker_config.get("spk_id"))
            default = (default or next(iter(presets), "")).lower()
            if default not in presets:
                raise ConfigError(f"voice: the model's speakers are {', '.join(presets) or 'none'}")
            self._preset_ids = {default: presets[default], **presets}
        self.abilities = Abilities(
            voices=tuple(self._preset_ids),
            voice_kinds=self._voice_kinds(),
            languages=tuple(self._language_ids),
            needs_voice=not self._preset_ids,
        )

    def resolve(self, request: Request) -> SpeakerPrompt:
        """Return the request's speaker, or raise InvalidRequest if the model cannot be that."""
        voice = request.voice_value or Voice()
        description = (voice.description or "").strip()
        self._check_kind(voice, description)

        language = (voice.language or "auto").lower()
        if language != "auto" and language not in self._language_ids:
            known = ", ".join(["auto", *self._language_ids])
            raise InvalidRequest(f"no language {voice.language!r}: there are {known}", "language")

        preset_id = None
        if self._preset_ids:
            name = (request.voice or next(iter(self._preset_ids))).lower()
            if name not in self._preset_ids:
                known = ", ".join(self._preset_ids)
                raise InvalidRequest(f"no voice {request.voice!r}: the model has {known}", "voice")
            preset_id = self._preset_ids[name]
            if language in ("auto", "chinese"):
                language = self._preset_dialects.get(name) or language

        speaker = SpeakerPrompt(self._language_ids.get(language), preset_id)
        if description:
            speaker.instruction = self._user_turn(description)
        if voice.recording and not voice.x_vector_only:
            speaker.transcript = self._encode((voice.transcript or "").strip())
        return speaker

    def _voice_kinds(self) -> frozenset[str]:
        if self._model_type == "base":
            return frozenset({"recording"})
        if self._model_type == "custom_voice" and self._config.get("tts_model_size") == "0b6":
            # The 0.6B CustomVoice model was not trained on instructions.
            return frozenset()
        return frozenset({"description"})

    def _user_turn(self, text: str) -> list[int]:
        start = self._config["im_start_token_id"]
        end = self._config["im_end_token_id"]
        return [start, *self._encode(f"user\n{text}"), end, *self._encode("\n")]

    def _check_kind(self, voice: Voice, description: str) -> None:
        kinds = self.abilities.voice_kinds
        if voice.recording and "recording" not in kinds:
            raise InvalidRequest("this model cannot clone a voice; a Base model can", "ref_audio")
        if description and "description" not in kinds:
            message = "this model takes no instructions; VoiceDesign and the 1.7B CustomVoice do"
            raise InvalidRequest(message, "instructions")
        if self._model_type == "base" and not voice.recording:
            message = "a Base model has no voice of its own: give a recording, or a stored voice"
            raise InvalidRequest(message, "voice")
        if self._model_type == "voice_design" and not description:
            message = "a VoiceDesign model has no voice of its own: describe one in instructions"
            raise InvalidRequest(message, "instructions")


def _with_lower_case_keys(table: dict[str, Any] | None) -> dict[str, Any]:
    return {name.lower(): value for name, value in (table or {}).items()}
