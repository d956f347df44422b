"""A session's settings: their defaults, their changes, and the request that they amount to."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from omni_serve.errors import InvalidRequest
from omni_serve.server.realtime import conversation
from omni_serve.server.realtime.conversation import Item
from omni_serve.server.realtime.events import Answering, Format, Name, ResponseOptions
from omni_serve.server.realtime.turns import SILENCES_MS
from omni_serve.server.schemas import Body, Id, IgnoredField, Language, Languages, ReadingFields
from omni_serve.server.service import Service
from omni_serve.server.tools import tool_prompt_fields
from omni_serve.types.query import check_choice

_SPEECH_ONLY = re.compile(r"(?<![a-z])tts(?![a-z])", re.IGNORECASE)
_READ_ALOUD = re.compile(r"\s*read the user text aloud verbatim\b", re.IGNORECASE)
"""How the instructions of the Agents SDK's speech begin. Its model's name cannot tell: agents that
want an answer use it too."""
_NULL_CLEARS = ("turn_detection", "transcription", "language", "languages", "prompt")
"""Elsewhere, null is how a client writes a field that it did not set."""
_OF_RESPONSES = {"create_response", "interrupt_response"}
_SILENCE_BY_EAGERNESS = {"high": 300, "medium": 500, "low": 1000}
"""Of the `server_vad` that stands in for `semantic_vad` where its model is missing."""


class ServerVad(Body):
    type: Literal["server_vad"]
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=5_000)
    silence_duration_ms: int = Field(default=500, ge=0, le=60_000)
    create_response: bool = True
    interrupt_response: bool = True


class SemanticVad(Body):
    type: Literal["semantic_vad"]
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True
    threshold: ClassVar[float] = 0.5
    prefix_padding_ms: ClassVar[int] = 300

    @property
    def level(self) -> str:
        return "medium" if self.eagerness == "auto" else self.eagerness

    @property
    def silence_duration_ms(self) -> int:
        """What ends a turn however unfinished it seems."""
        return SILENCES_MS[self.level][-1]

    def by_silence(self) -> ServerVad:
        return ServerVad(
            type="server_vad",
            silence_duration_ms=_SILENCE_BY_EAGERNESS[self.level],
            **self.model_dump(include=_OF_RESPONSES),
        )


class Transcription(Body):
    model: Name | None = None
    language: Language | None = None
    languages: Languages | None = None
    prompt: str | None = None
    keywords: IgnoredField = None
    delay: IgnoredField = None

    @model_validator(mode="after")
    def _has_one_kind_of_language(self) -> Self:
        if self.language and self.languages:
            raise ValueError("give language or languages, not both; null clears one")
        return self


class Input(Body):
    format: Format = Format()
    transcription: Transcription | None = None
    turn_detection: Annotated[ServerVad | SemanticVad, Field(discriminator="type")] | None = None
    noise_reduction: IgnoredField = None


class Output(Body):
    format: Format = Format()
    voice: str | Id | None = None
    speed: float = Field(default=1.0, ge=0.25, le=4)


class Audio(Body):
    input: Input = Input()
    output: Output = Output()


class Retention(Body):
    type: Literal["retention_ratio"]
    retention_ratio: float = Field(ge=0, le=1)


class Settings(Answering, ReadingFields):
    type: Literal["realtime", "transcription"] = "realtime"
    model: Name
    audio: Audio = Audio()
    truncation: Literal["auto", "disabled"] | Retention = "auto"
    include: IgnoredField = None
    tracing: IgnoredField = None

    @property
    def vad(self) -> ServerVad | SemanticVad | None:
        detection = self.audio.input.turn_detection
        if detection and self.type == "transcription":
            return detection.model_copy(update={"create_response": False})
        return detection

    @property
    def wants_partials(self) -> bool:
        """They cost several times a transcript, so the default transcription has none."""
        asked = self.audio.input.transcription
        return asked is not None and (asked != Transcription() or self.type == "transcription")

    @property
    def speaks(self) -> bool:
        return "audio" in self.output_modalities

    @property
    def retention(self) -> float | None:
        """The share of a conversation that stays when it has outgrown the model."""
        if isinstance(self.truncation, Retention):
            return self.truncation.retention_ratio
        return 0.5 if self.truncation == "auto" else None

    def wire(self) -> dict[str, Any]:
        shown = self.model_dump(exclude_none=True)
        hearing = {"transcription": None, "turn_detection": None, **shown["audio"]["input"]}
        if self.type == "realtime":
            shown["audio"]["input"] = hearing
            return {"object": "realtime.session", **shown}
        if vad := self.vad:
            hearing["turn_detection"] = vad.model_dump(exclude=_OF_RESPONSES)
        audio = {"input": hearing}
        return {"object": "realtime.transcription_session", "type": self.type, "audio": audio}


class _Update(Body):
    """Only so that an error's `param` starts at the event."""

    session: Settings


def initial(service: Service, model: str | None, intent: str | None = None) -> Settings:
    omni = service.omni
    if transcribes := intent == "transcription":
        _check_listener(service, "intent")
    detection = {"type": "server_vad", "create_response": _answers(service)}
    voice = omni.pipeline.voice if omni.pipeline.voice in omni.voices else None
    hearing = {
        "transcription": {} if "transcript" in omni.outputs else None,
        "turn_detection": detection if service.takes_audio else None,
    }
    fields = {
        "type": "transcription" if transcribes else "realtime",
        "model": model or service.model_name,
        "output_modalities": ["audio" if "audio" in omni.outputs else "text"],
        "audio": {"input": hearing, "output": {"voice": voice}},
    }
    return _Update.checked({"session": fields}).session


def _check_listener(service: Service, param: str) -> None:
    if "transcript" not in service.omni.outputs:
        message = "a transcription session needs a pipeline with a listener, as --config voice"
        raise InvalidRequest(message, param)


def _check_transcription(changes: dict[str, Any], service: Service) -> None:
    _check_listener(service, "session.type")
    given = {name: changes.get(name) for name in (*Answering.model_fields, "truncation")}
    given["audio.output"] = (changes.get("audio") or {}).get("output")
    for name, value in given.items():
        if value is not None:
            message = f"a transcription session makes no responses, so it takes no {name}"
            raise InvalidRequest(message, f"session.{name}")


def _answers(service: Service) -> bool:
    return service.omni.outputs != {"transcript"}


def updated(settings: Settings, changes: dict[str, Any], service: Service) -> Settings:
    """All of the changes, or an error and none."""
    # Clients send back the session that they were given, with these in it.
    changes = {key: value for key, value in changes.items() if key not in ("id", "object")}
    new = _Update.checked({"session": _merged(settings.model_dump(), changes)}).session
    if new.type == "transcription":
        _check_transcription(changes, service)
    return _settled(new, service, "session")


def for_response(settings: Settings, options: ResponseOptions, service: Service) -> Settings:
    if settings.type == "transcription":
        raise InvalidRequest("a transcription session makes no responses", "type")
    own = options.model_fields_set & Answering.model_fields.keys()
    output = settings.audio.output.model_copy(
        update={key: value for key, value in options.audio.output if value is not None}
    )
    audio = settings.audio.model_copy(update={"output": output})
    new = settings.model_copy(update={"audio": audio, **{k: getattr(options, k) for k in own}})
    _settled(new, service, "response")
    # Not asked of a session, whose tools and choice may come in two updates.
    check_choice(new.tool_choice, [tool.name for tool in new.tools])
    return new


def _merged(old: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(old)
    for key, value in changes.items():
        if value is None and key not in _NULL_CLEARS:
            continue
        before = old.get(key)
        alike = isinstance(before, dict) and isinstance(value, dict)
        if alike and key != "pronunciations" and value.get("type") in (None, old[key].get("type")):
            value = _merged(old[key], value)
        merged[key] = value
    return merged


def _settled(settings: Settings, service: Service, where: str) -> Settings:
    """Checks what depends on the pipeline, and leaves one spelling of each setting."""
    omni = service.omni
    modality: Literal["text", "audio"] = "audio" if settings.speaks else "text"
    if modality not in omni.outputs and _answers(service):
        message = f"this server's pipeline makes no {modality}"
        raise InvalidRequest(message, f"{where}.output_modalities")
    settings.output_modalities = [modality]
    output = settings.audio.output
    # Clients name a voice even when they ask for text alone.
    speaking = "audio" in omni.outputs
    output.voice = service.voice(output.voice, f"{where}.audio.output.voice") if speaking else None
    if len({tool.name for tool in settings.tools}) < len(settings.tools):
        raise InvalidRequest("two tools have the same name", f"{where}.tools")
    if len(settings.instructions) > (limit := omni.pipeline.limits.max_text_chars):
        message = f"instructions has more than {limit} characters (limits.max_text_chars)"
        raise InvalidRequest(message, f"{where}.instructions")
    return settings


def reads_verbatim(settings: Settings, service: Service) -> bool:
    asked = _SPEECH_ONLY.search(settings.model) or _READ_ALOUD.match(settings.instructions)
    return bool(asked) or not service.omni.pipeline.tasks.chat


def to_answer(settings: Settings, items: Sequence[Item], service: Service) -> list[Item]:
    """The part of the conversation that a response without `input` is given."""
    verbatim = reads_verbatim(settings, service)
    return conversation.since_last_spoken(items) if verbatim else list(items)


def request(settings: Settings, items: Sequence[Item], service: Service) -> dict[str, Any]:
    """The arguments of `AsyncOmni.stream` for a response to `items`."""
    arguments: dict[str, Any] = {
        "modalities": service.modalities(settings.speaks),
        # Again, since a stored voice may have been deleted.
        "voice": service.voice(settings.audio.output.voice, "session.audio.output.voice"),
        "speed": settings.audio.output.speed,
        **settings.reading_arguments(),
    }
    if reads_verbatim(settings, service):
        return {**arguments, "prompt": conversation.to_read(items), "verbatim": True}
    limits = service.omni.pipeline.limits
    messages = conversation.messages(settings.instructions, items, limits)
    prompt = {"messages": messages, **tool_prompt_fields(settings.tools, settings.tool_choice)}
    if settings.max_output_tokens != "inf":
        arguments["sampling"] = {"max_tokens": settings.max_output_tokens}
    return {**arguments, "prompt": prompt}
