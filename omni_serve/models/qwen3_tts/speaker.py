"""From a request's voice to what the talker's prompts say of it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from omni_serve.engines.base import Abilities
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.torch.frames.utterance import Utterance
from omni_serve.types.request import Request
from omni_serve.types.voice import Voice


@dataclass
class Part:
    utterance: Utterance
    text: list[int] = field(default_factory=list)


@dataclass
class Speaker:
    """One request's voice. Every part of its text gets a prompt from this."""

    language: int | None
    preset: int | None = None
    instruction: Sequence[int] = ()
    whole_text: bool = False
    transcript: Sequence[int] = ()
    """With one, the recording's codes are an example that the talker continues."""
    derived: list[Future[np.ndarray]] = field(default_factory=list)
    """The recording's x-vector, and with a transcript its codes."""
    parts: list[Part] = field(default_factory=list)
    _frames: dict[int, list[list[int]]] = field(default_factory=dict)
    """What a designed voice has said, by the number of the part."""

    @property
    def designed(self) -> bool:
        return self.preset is None and not self.derived

    def note(self, mark: Sequence[Any]) -> None:
        """Take note of a frame that has been sent."""
        number, _, codes = mark
        if self.designed:
            self._frames.setdefault(number, []).append(codes)

    def example(self, number: int) -> tuple[Sequence[int], Any]:
        """Text and its frames, which come before a part's as if the talker had just said them.

        A description gives another voice each time, so later parts go on from the first one that
        came to its own end.
        """
        if self.transcript:
            return self.transcript, self.derived[1].result()
        for part in self.parts[: number - 1]:
            frames = self._frames.get(part.utterance.number, ())
            if 0 < len(frames) < (part.utterance.max_frames or 0) - 1:
                self._frames = {part.utterance.number: self._frames[part.utterance.number]}
                return part.text, frames
        return (), ()


class Speakers:
    """What one checkpoint can do with a voice."""

    def __init__(
        self, config: dict[str, Any], default: str | None, encode: Callable[[str], list[int]]
    ) -> None:
        talker, self._kind = config["talker_config"], config["tts_model_type"]
        self._config, self._encode = config, encode
        self._languages, presets, self._dialects = (
            {name.lower(): value for name, value in (talker.get(key) or {}).items()}
            for key in ("codec_language_id", "spk_id", "spk_is_dialect")
        )
        self._presets, kinds = {}, {"recording" if self._kind == "base" else "description"}
        if self._kind == "custom_voice":
            first = (default or next(iter(presets), "")).lower()
            if first not in presets:
                raise ConfigError(f"voice: the model's speakers are {', '.join(presets) or 'none'}")
            self._presets = {first: presets[first], **presets}
            if config.get("tts_model_size") == "0b6":  # It was not trained on instructions.
                kinds = set()
        self.abilities = Abilities(
            voices=tuple(self._presets),
            voice_kinds=frozenset(kinds),
            languages=tuple(self._languages),
            needs_voice=not self._presets,
        )

    def of(self, request: Request) -> Speaker:
        voice = request.voice_value or Voice()
        description = (voice.description or "").strip()
        transcript = (voice.transcript or "").strip()
        self._check(voice, description)
        language, preset = (voice.language or "auto").lower(), None
        if language != "auto" and language not in self._languages:
            known = ", ".join(["auto", *self._languages])
            raise InvalidRequest(f"no language {voice.language!r}: there are {known}", "language")
        if self._presets:
            name = (request.voice or next(iter(self._presets))).lower()
            if (preset := self._presets.get(name)) is None:
                known = ", ".join(self._presets)
                raise InvalidRequest(f"no voice {request.voice!r}: the model has {known}", "voice")
            if language in ("auto", "chinese"):
                language = self._dialects.get(name) or language
        speaker = Speaker(self._languages.get(language), preset)
        if description:
            start, end = self._config["im_start_token_id"], self._config["im_end_token_id"]
            turn = self._encode(f"user\n{description}")
            speaker.instruction = [start, *turn, end, *self._encode("\n")]
        if voice.recording and not voice.x_vector_only:
            speaker.transcript = self._encode(transcript)
        return speaker

    def _check(self, voice: Voice, description: str) -> None:
        kinds = self.abilities.voice_kinds
        if voice.recording and "recording" not in kinds:
            raise InvalidRequest("this model cannot clone a voice; a Base model can", "ref_audio")
        if description and "description" not in kinds:
            message = "this model takes no instructions; VoiceDesign and the 1.7B CustomVoice do"
            raise InvalidRequest(message, "instructions")
        if self._kind == "base" and not voice.recording:
            message = "a Base model has no voice of its own: give a recording, or a stored voice"
            raise InvalidRequest(message, "voice")
        if self._kind == "voice_design" and not description:
            message = "a VoiceDesign model has no voice of its own: describe one in instructions"
            raise InvalidRequest(message, "instructions")
