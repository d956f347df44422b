"""The Pocket TTS talker: it speaks a piece of text at a time, and gives one latent a step."""

import logging
import math
import os
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pydantic

from omni_serve.config.schema import Stage
from omni_serve.engines.base import Abilities, Job, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.frames.engine import FrameEngine
from omni_serve.generation.frames.utterance import Utterance
from omni_serve.generation.torch.args import TalkerArgs
from omni_serve.loading import hub
from omni_serve.models.pocket_tts.checkpoint import HOW_TO_GET_ACCESS, HubFile, PocketCheckpoint
from omni_serve.models.pocket_tts.pieces import PiecePacker, TextPiece, load_tokenizer
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.catalog import CatalogVoice
from omni_serve.types.request import SAMPLE_RATE, Request
from omni_serve.types.voice import LANGUAGE_CODES, Voice

if TYPE_CHECKING:
    from omni_serve.generation.frames.backbone import KVPrefix
    from omni_serve.models.pocket_tts.model import PiecePrompt, PocketModel

log = logging.getLogger("omni_serve")

DEFAULT_MODEL = "english"

_BASE_SECONDS = 2
_TOKENS_PER_SECOND = 3
"""Together, the longest that a piece may last."""
_CANNOT_CLONE = (
    "cannot clone a voice, because it has only Pocket TTS's open weights, and cloning needs the "
    f"gated ones. {HOW_TO_GET_ACCESS}"
)


class PocketTalkerArgs(TalkerArgs):
    voices: str | None = pydantic.Field(
        default=None,
        description="A folder of further preset voices: `.safetensors` files that "
        "`pocket-tts export-voice` has made with the same model. Each is offered by its name.",
    )
    language: str | None = pydantic.Field(
        default=None,
        pattern=r"^[a-z]{2,3}$",
        description="The code of the model's language, such as `en`, which decides how numbers "
        "and abbreviations are spelt out. If it is unset, it is told from the name of the model "
        "or of its weights.",
    )


@dataclass
class _PocketRequest:
    packer: PiecePacker
    prefixes: "dict[str | None, Future[KVPrefix]]" = field(default_factory=dict)
    """The request's own voice under None, and each preset that a tag has changed to."""
    tagged_voice: str | None = None
    """The voice of the text that waits in `packer`, unless that is the request's own."""


class PocketTalker(FrameEngine["PiecePrompt"]):
    """A payload's `text` is a sentence. If it `waits`, the next may join it in one piece."""

    inputs = ("text",)
    outputs: ClassVar[Mapping[str, Field]] = {
        **FrameEngine.outputs,
        "begins": per_request("sometimes"),
    }
    Args = PocketTalkerArgs
    args: PocketTalkerArgs
    dtypes = (*FrameEngine.dtypes, "int8")
    default_model = DEFAULT_MODEL
    sampling_keys = ("temperature", "max_tokens", "seed")
    sampling_from_model = frozenset({"temperature"})

    def __init__(self, setup: Setup) -> None:
        self._checkpoint = PocketCheckpoint.read(setup.stage.model or DEFAULT_MODEL)
        sampling = setup.stage.sampling
        if "temperature" not in sampling.model_fields_set:
            temperature = self._checkpoint.config.default_temperature
            sampling = sampling.model_copy(update={"temperature": temperature})
            setup = replace(setup, stage=setup.stage.model_copy(update={"sampling": sampling}))
        super().__init__(setup)
        self._states: dict[str, _PocketRequest] = {}

    def load(self) -> "PocketModel":
        from omni_serve.models.pocket_tts.codec import has_blank_encoder
        from omni_serve.models.pocket_tts.model import PocketModel
        from omni_serve.models.pocket_tts.voices import VoicePrefixes
        from omni_serve.models.pocket_tts.weights import LayerReader

        checkpoint = self._checkpoint
        weights = checkpoint.fetch_weights()
        reader = LayerReader(weights.path)
        presets = checkpoint.presets(self.args.voices)
        clones = not weights.is_open and not has_blank_encoder(reader)
        if not clones and not presets:
            raise ConfigError(f"{checkpoint.model} has no preset voices, and it {_CANNOT_CLONE}")
        self._language = self.args.language or checkpoint.language
        if self._language is None:
            log.warning(
                "%s does not name its language, so numbers will not be spelt out. Set "
                "%s.engine_args.language",
                checkpoint.model,
                self.setup.name,
            )
        self.abilities = Abilities(
            voices=tuple(presets),
            voice_kinds=frozenset({"recording"} if clones else ()),
            why_no_cloning=None if clones else _CANNOT_CLONE,
            languages=_names_of(self._language),
            needs_voice=not presets,
            changes_voice=bool(presets),
        )

        self._tokenize = load_tokenizer(checkpoint)
        model = PocketModel(self.setup, checkpoint.config, reader)
        self.voices = VoicePrefixes(checkpoint, presets, model, reader, self.setup.wake)
        default_voice = self.setup.voice or next(iter(presets), None)
        if default_voice in presets:
            try:
                self.voices.preset(default_voice).result()
            except InvalidRequest as error:
                raise ConfigError(str(error)) from error
        return model

    @classmethod
    def declare(cls, stage: Stage) -> Mapping[str, Field]:
        """This also refuses a wrong name or YAML before anything is downloaded."""
        _checkpoint_known_offline(stage)
        return cls.outputs

    @classmethod
    def check_voice(cls, stage: Stage, voice: str) -> None:
        presets = _presets_known_offline(stage)
        if presets and voice.lower() not in map(str.lower, presets):
            raise ConfigError(f"unknown voice {voice!r}; the model has {', '.join(presets)}")

    @classmethod
    def has_voice(cls, stage: Stage, voice: str) -> bool:
        return voice in _presets_known_offline(stage)

    @classmethod
    def language_of_voice(cls, stage: Stage, voice: str) -> str | None:
        checkpoint = _checkpoint_known_offline(stage)
        language: str | None = stage.engine_args.get("language")
        if language is None and checkpoint is not None:
            return checkpoint.language
        return language

    @classmethod
    def catalog(cls, stage: Stage, download: bool = False) -> list[CatalogVoice] | None:
        presets = _presets_known_offline(stage)
        if not presets:
            return None
        language = cls.language_of_voice(stage, "")
        languages = (language,) if language else ()
        return [CatalogVoice(name, languages) for name in presets]

    @classmethod
    def voice_files(cls, stage: Stage, voice: str | None) -> list[Path]:
        checkpoint = _checkpoint_known_offline(stage)
        if checkpoint is None:
            return []
        presets = _presets_known_offline(stage)
        preset = presets.get(voice or next(iter(presets), ""), "")
        return checkpoint.local_files(preset)

    def language(self, request: Request) -> str:
        return self._language or "und"

    def open(self, job: Job) -> None:
        from omni_serve.models.pocket_tts.voices import MAX_RECORDING_SECONDS

        request = job.request
        voice = request.voice_value or Voice()
        state = _PocketRequest(PiecePacker(self._checkpoint.config, self._tokenize))
        self._states[request.id] = state
        if not voice.recording:
            name = request.voice or next(iter(self.abilities.voices), "")
            state.prefixes[None] = self.voices.preset(name)
        elif self.abilities.why_no_cloning:
            raise InvalidRequest(f"this model {self.abilities.why_no_cloning}", "voice")
        else:
            state.prefixes[None] = self.voices.clone(voice)
        if len(voice.samples) > MAX_RECORDING_SECONDS * SAMPLE_RATE:
            job.warn(f"only the first {MAX_RECORDING_SECONDS} seconds of the recording are cloned")
        if voice.whole_text is False:
            job.warn("non_streaming_mode has no effect: this model reads each piece whole")
        super().open(job)

    def add(self, id: str, payload: Payload) -> None:
        state = self._states[id]
        voice = payload.get("voice")
        if voice != state.tagged_voice:
            self._speak(id, state.packer.flush())
            state.tagged_voice = voice
        if voice not in state.prefixes:
            state.prefixes[voice] = self.voices.preset(payload["voice"])
        self._speak(id, state.packer.add(payload["text"]))
        if not payload.get("waits"):
            self._speak(id, state.packer.flush())

    def before_pause(self, id: str) -> None:
        self._speak(id, self._states[id].packer.flush())

    def end(self, id: str) -> None:
        self._speak(id, self._states[id].packer.flush())
        super().end(id)

    def waits_for_room(self, id: str) -> bool:
        """A request also waits, without being stuck, while its voice is prepared."""
        if not all(prefix.done() for prefix in self._states[id].prefixes.values()):
            return True
        return super().waits_for_room(id)

    def frame_fields(
        self, id: str, utterance: "Utterance[PiecePrompt]", frames: list[np.ndarray]
    ) -> Payload:
        """A piece's first chunk says that it `begins`, since the codec starts afresh for it."""
        fields: Payload = {"codes": frames[-1][None, :-1]}
        if len(frames) == 1:
            fields["begins"] = True
        return fields

    def drop(self, id: str) -> None:
        state = self._states.pop(id, None)
        if state:
            for prefix in state.prefixes.values():
                self.voices.release(prefix)
        super().drop(id)

    def _speak(self, id: str, pieces: list[TextPiece]) -> None:
        from omni_serve.models.pocket_tts.model import PiecePrompt

        state = self._states[id]
        voice = self.jobs[id].request.voice_value or Voice()
        for piece in pieces:
            seconds = len(piece.tokens) / _TOKENS_PER_SECOND + _BASE_SECONDS
            max_frames = math.ceil(seconds * self._checkpoint.config.mimi.frame_rate)
            prompt = PiecePrompt(state.prefixes[state.tagged_voice], piece.frames_after_end)
            utterance = Utterance(prompt, eos=0, pad=0, prompt_items=math.inf)
            utterance.max_frames = min(max_frames, voice.max_frames or max_frames)
            utterance.text.extend(piece.tokens)
            utterance.close()
            self.begin(id, utterance)


def _checkpoint_known_offline(stage: Stage) -> PocketCheckpoint | None:
    """None if the model's YAML is yet to be downloaded, or may be on another machine."""
    model = stage.model or DEFAULT_MODEL
    hub_file = HubFile.parse(model)
    if hub_file and not hub.is_cached(*hub_file):
        return None
    if os.path.isabs(model) and not os.path.exists(model):
        return None
    return PocketCheckpoint.read(model)


def _presets_known_offline(stage: Stage) -> dict[str, str]:
    checkpoint = _checkpoint_known_offline(stage)
    if checkpoint is None:
        return {}
    return checkpoint.presets(stage.engine_args.get("voices"))


def _names_of(language: str | None) -> tuple[str, ...]:
    """The values of a request's `language` that mean the language with this code."""
    if language is None:
        return ()
    names = tuple(name for name, code in LANGUAGE_CODES.items() if code == language)
    return names or (language,)
