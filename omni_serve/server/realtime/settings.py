"""A session's settings: their schema, their defaults, and how `session.update` changes them."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from omni_serve.errors import InvalidRequest
from omni_serve.server.realtime.events import (
    AudioFormat,
    Name,
    ResponseCreateParams,
    ResponseSettings,
)
from omni_serve.server.realtime.turn_detection import SILENCES_BY_EAGERNESS
from omni_serve.server.schemas import Body, Id, IgnoredField, Language, Languages, ReadingFields
from omni_serve.server.service import Service
from omni_serve.types.catalog import split_language_tag
from omni_serve.types.query import check_choice

_TTS_MODEL_NAME = re.compile(r"(?<![a-z])tts(?![a-z])", re.IGNORECASE)
_READ_ALOUD_INSTRUCTIONS = re.compile(
    r"\s*(read the user text aloud verbatim|you are a text-to-speech engine\. read)\b",
    re.IGNORECASE,
)
"""OpenAI's Agents SDK and Pipecat begin their instructions like this when they want text read
aloud. The model's name does not show that, because they use the same name for an answer."""
_CLEARED_BY_NULL = ("turn_detection", "transcription", "language", "languages", "prompt")
"""For any other field, null is just how a client writes a field that it did not set."""
_RESPONSE_FLAGS = {"create_response", "interrupt_response"}
"""The fields of turn detection that are about responses."""
_FALLBACK_SILENCE_MS = {"high": 300, "medium": 500, "low": 1000}
"""By eagerness, the silence of the `server_vad` that stands in for `semantic_vad`."""
_DEFAULT_RETENTION_RATIO = 0.5


class ServerVad(Body):
    """Turn detection in which a fixed length of silence ends a turn."""

    type: Literal["server_vad"]
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=5_000)
    silence_duration_ms: int = Field(default=500, ge=0, le=60_000)
    create_response: bool = True
    interrupt_response: bool = True


class SemanticVad(Body):
    """Turn detection that waits longer when the speaker seems not to have finished."""

    type: Literal["semantic_vad"]
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True
    threshold: ClassVar[float] = 0.5
    prefix_padding_ms: ClassVar[int] = 300

    @property
    def effective_eagerness(self) -> str:
        if self.eagerness == "auto":
            return "medium"
        return self.eagerness

    @property
    def silence_duration_ms(self) -> int:
        """The silence that ends a turn however unfinished it seems."""
        return SILENCES_BY_EAGERNESS[self.effective_eagerness].unfinished_ms

    def as_server_vad(self) -> ServerVad:
        """Return the nearest settings for a server whose turn model is not loaded."""
        return ServerVad(
            type="server_vad",
            silence_duration_ms=_FALLBACK_SILENCE_MS[self.effective_eagerness],
            create_response=self.create_response,
            interrupt_response=self.interrupt_response,
        )


TurnDetection = ServerVad | SemanticVad


class TranscriptionSettings(Body):
    model: Name | None = None
    """Any name means the pipeline's ASR stage."""
    language: Language | None = None
    languages: Languages | None = None
    prompt: str | None = None
    keywords: IgnoredField = None
    delay: IgnoredField = None

    @model_validator(mode="after")
    def _check_languages(self) -> Self:
        if self.language and self.languages:
            raise ValueError("give language or languages, not both; null clears one")
        return self

    def allows_detected(self, code: str) -> bool:
        """Whether the language is left to detection, and this one is among the candidates."""
        if self.language:
            return False
        candidates = [split_language_tag(tag)[0] for tag in self.languages or ()]
        return not candidates or code in candidates


class InputAudioSettings(Body):
    format: AudioFormat = AudioFormat()
    transcription: TranscriptionSettings | None = None
    """None stops the transcription events. Turns are still transcribed, for the thinker."""
    turn_detection: Annotated[TurnDetection, Field(discriminator="type")] | None = None
    """With None, the client ends each turn itself by committing the input audio buffer."""
    noise_reduction: IgnoredField = None


class OutputAudioSettings(Body):
    format: AudioFormat = AudioFormat()
    voice: str | Id | None = None
    speed: float = Field(default=1.0, ge=0.25, le=4)


class AudioSettings(Body):
    input: InputAudioSettings = InputAudioSettings()
    output: OutputAudioSettings = OutputAudioSettings()


class RetentionRatio(Body):
    type: Literal["retention_ratio"]
    retention_ratio: float = Field(ge=0, le=1)


class SessionSettings(ResponseSettings, ReadingFields):
    """The `session` object. An update makes a new one, so running work keeps what it began with."""

    type: Literal["realtime", "transcription"] = "realtime"
    model: Name
    audio: AudioSettings = AudioSettings()
    truncation: Literal["auto", "disabled"] | RetentionRatio = "auto"
    include: IgnoredField = None
    tracing: IgnoredField = None

    @property
    def turn_detection(self) -> TurnDetection | None:
        """The turn detection in effect. In a transcription session it creates no responses."""
        configured = self.audio.input.turn_detection
        if configured and self.type == "transcription":
            return configured.model_copy(update={"create_response": False})
        return configured

    @property
    def wants_partial_transcripts(self) -> bool:
        """Whether to transcribe turns while they are spoken.

        That is several times the work of one transcript, so a client has to show an interest: it
        opens a transcription session, or sets some field of `transcription`.
        """
        transcription = self.audio.input.transcription
        if transcription is None:
            return False
        return self.type == "transcription" or transcription != TranscriptionSettings()

    @property
    def outputs_audio(self) -> bool:
        return "audio" in self.output_modalities

    @property
    def may_drop_items(self) -> bool:
        """Whether a conversation that is too long loses its oldest items, or gets an error."""
        return self.truncation != "disabled"

    @property
    def retention_ratio(self) -> float:
        """The share of a conversation that is kept when it has outgrown the thinker's context."""
        if isinstance(self.truncation, RetentionRatio):
            return self.truncation.retention_ratio
        return _DEFAULT_RETENTION_RATIO

    def to_json(self) -> dict[str, Any]:
        """Return the session as `session.created` and `session.updated` show it."""
        session = self.model_dump(exclude_none=True)
        audio_input = session["audio"]["input"]
        # For these two, null means that the feature is off, so it is shown.
        audio_input.setdefault("transcription", None)
        audio_input.setdefault("turn_detection", None)
        if self.type == "realtime":
            return {"object": "realtime.session", **session}

        if self.turn_detection:
            audio_input["turn_detection"] = self.turn_detection.model_dump(exclude=_RESPONSE_FLAGS)
        return {
            "object": "realtime.transcription_session",
            "type": self.type,
            "audio": {"input": audio_input},
        }


class _SessionEnvelope(Body):
    """Nests the settings as an event does, so that an error's `param` begins with "session"."""

    session: SessionSettings


def initial_settings(
    service: Service, model: str | None = None, intent: str | None = None
) -> SessionSettings:
    """Return a new session's settings. `model` and `intent` come from the URL's query."""
    omni = service.omni
    session_type = "realtime"
    if intent == "transcription":
        _require_asr_stage(service, "intent")
        session_type = "transcription"

    audio_input: dict[str, Any] = {}
    if "transcript" in omni.outputs:
        audio_input["transcription"] = {}
    if service.takes_audio:
        audio_input["turn_detection"] = {
            "type": "server_vad",
            "create_response": _can_respond(service),
        }
    audio_output = {}
    # The pipeline's default voice may be a path on the server, which clients are not shown.
    if omni.pipeline.voice in omni.voices:
        audio_output["voice"] = omni.pipeline.voice

    fields = {
        "type": session_type,
        "model": model or service.model_name,
        "output_modalities": ["audio" if "audio" in omni.outputs else "text"],
        "audio": {"input": audio_input, "output": audio_output},
    }
    return _SessionEnvelope.checked({"session": fields}).session


async def apply_update(
    settings: SessionSettings, changes: dict[str, Any], service: Service
) -> tuple[SessionSettings, list[str]]:
    """Return the updated settings, and a warning for each change that does not take effect."""
    updated = updated_settings(settings, changes, service)
    # An ignored field does not survive the next update, so it is warned of only once.
    warnings = updated.ignored_field_warnings("session.")
    detection = updated.audio.input.turn_detection
    if isinstance(detection, SemanticVad) and not await service.turn_model.ready():
        updated.audio.input.turn_detection = detection.as_server_vad()
        warnings.append(
            "semantic_vad has become server_vad, because the server's turn_model is not loaded"
        )
    return updated, warnings


def updated_settings(
    settings: SessionSettings, changes: dict[str, Any], service: Service
) -> SessionSettings:
    """Return a copy of `settings` with all of a `session.update`'s changes, or raise."""
    # Clients send back the session that they were given, with these two keys in it.
    changes = {key: value for key, value in changes.items() if key not in ("id", "object")}
    fields = _merge(settings.model_dump(), changes)
    updated = _SessionEnvelope.checked({"session": fields}).session
    if updated.type == "transcription":
        _require_asr_stage(service, "session.type")
        _refuse_response_settings(changes)
    detection = updated.audio.input.turn_detection
    if detection and not _can_respond(service):
        detection.create_response = False  # A change of its type would bring the default back.
    _check_and_normalise(updated, service, "session")
    return updated


def settings_for_response(
    settings: SessionSettings, params: ResponseCreateParams, service: Service
) -> SessionSettings:
    """Return a copy of the session's settings with those that one response sets for itself."""
    if settings.type == "transcription":
        raise InvalidRequest("a transcription session makes no responses", "type")

    output_overrides = {name: value for name, value in params.audio.output if value is not None}
    audio_output = settings.audio.output.model_copy(update=output_overrides)
    overrides = {"audio": settings.audio.model_copy(update={"output": audio_output})}
    for name in params.model_fields_set & ResponseSettings.model_fields.keys():
        overrides[name] = getattr(params, name)

    combined = settings.model_copy(update=overrides)
    _check_and_normalise(combined, service, "response")
    if combined.outputs_audio and combined.audio.output.voice is None:
        service.check_default_voice("session.audio.output.voice")
    # A session is spared this check, because its tools and its choice may come in two updates.
    check_choice(combined.tool_choice, [tool.name for tool in combined.tools])
    return combined


def is_speech_only(settings: SessionSettings, service: Service) -> bool:
    """Return whether a response skips the thinker, and reads its input aloud word for word."""
    if _TTS_MODEL_NAME.search(settings.model):
        return True
    if _READ_ALOUD_INSTRUCTIONS.match(settings.instructions):
        return True
    return not service.omni.pipeline.tasks.chat


def _can_respond(service: Service) -> bool:
    """Return False for a pipeline that has nothing but an ASR stage."""
    return service.omni.outputs != {"transcript"}


def _require_asr_stage(service: Service, param: str) -> None:
    if "transcript" not in service.omni.outputs:
        message = "a transcription session needs a pipeline with a listener, as --config voice"
        raise InvalidRequest(message, param)


def _refuse_response_settings(changes: dict[str, Any]) -> None:
    """Raise if an update of a transcription session sets something that only responses use."""
    values = {name: changes.get(name) for name in (*ResponseSettings.model_fields, "truncation")}
    audio = changes.get("audio") or {}
    values["audio.output"] = audio.get("output")
    for name, value in values.items():
        if value is not None:
            message = f"a transcription session makes no responses, so it takes no {name}"
            raise InvalidRequest(message, f"session.{name}")


def _merge(current: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `current` with the changes. A nested object keeps the fields that are not named."""
    merged = dict(current)
    for key, new in changes.items():
        if new is None and key not in _CLEARED_BY_NULL:
            continue
        merged[key] = new
        old = current.get(key)
        # Pronunciations are one value, or a client could never remove an entry.
        if isinstance(old, dict) and isinstance(new, dict) and key != "pronunciations":
            # An object of another `type` has other fields, so it starts afresh.
            keeps_its_type = new.get("type") in (None, old.get("type"))
            if keeps_its_type:
                merged[key] = _merge(old, new)
    return merged


def _check_and_normalise(settings: SessionSettings, service: Service, param_prefix: str) -> None:
    """Check the settings against the pipeline, and respell the modalities and voice in place."""
    omni = service.omni
    # Audio always comes with its transcript, so ["text", "audio"] means ["audio"].
    modality: Literal["text", "audio"] = "audio" if settings.outputs_audio else "text"
    if modality not in omni.outputs and _can_respond(service):
        message = f"this server's pipeline makes no {modality}"
        raise InvalidRequest(message, f"{param_prefix}.output_modalities")
    settings.output_modalities = [modality]

    output = settings.audio.output
    if "audio" in omni.outputs:
        output.voice = service.voice(output.voice, f"{param_prefix}.audio.output.voice")
    else:
        output.voice = None  # Clients name a voice even when they ask for text alone.

    tool_names = {tool.name for tool in settings.tools}
    if len(tool_names) < len(settings.tools):
        raise InvalidRequest("two tools have the same name", f"{param_prefix}.tools")

    max_chars = omni.pipeline.limits.max_text_chars
    if len(settings.instructions) > max_chars:
        message = f"instructions has more than {max_chars} characters (limits.max_text_chars)"
        raise InvalidRequest(message, f"{param_prefix}.instructions")
