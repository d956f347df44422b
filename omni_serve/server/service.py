"""The operator's options, and the state that all routes share."""

import asyncio
from dataclasses import dataclass, field, replace
from pathlib import Path

from cachetools import TTLCache

from omni_serve.client.api import AsyncOmni
from omni_serve.errors import InvalidRequest, Unavailable
from omni_serve.server import request_log
from omni_serve.server.metrics import ServerMetrics
from omni_serve.server.schemas import Id
from omni_serve.server.turn_model import TurnModel
from omni_serve.server.uploads import UploadSpace
from omni_serve.types.voice import parse_blend
from omni_serve.voices.registry import spelt_as

_TRANSCRIPT_SECONDS = 3600


@dataclass(frozen=True)
class ServerOptions:
    """The flags of `omni-serve serve`, whose --help describes them."""

    host: str = "127.0.0.1"
    port: int = 8000
    model_name: str | None = None
    head_start: bool | None = None
    """Whether Realtime works on unfinished turns. With None it does, except on remote stages."""
    api_key: str | None = None
    cors_origins: tuple[str, ...] = ()
    media_hosts: tuple[str, ...] = ()
    media_folder: Path | None = None
    wyoming_host: str | None = None
    wyoming_port: int | None = None
    wyoming_discovery: bool = False


def transcript_cache(max_entries: int = 10_000, max_chars: int = 16_000_000) -> TTLCache[str, str]:
    """Make a cache of texts that is bounded both by their number and by their total length."""
    min_size = max_chars // max_entries

    def size_of(text: str) -> int:
        return min(max(len(text), min_size), max_chars)

    return TTLCache(max_chars, _TRANSCRIPT_SECONDS, getsizeof=size_of)


@dataclass(frozen=True)
class Service:
    """The running pipeline, with what the server keeps between requests."""

    omni: AsyncOmni
    options: ServerOptions
    transcripts: TTLCache[str, str] = field(default_factory=transcript_cache)
    """The text of recent spoken chat replies by their audio id, for later turns to refer to."""
    sessions: set[str] = field(default_factory=set)
    """The ids of the open WebSocket sessions."""
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the server begins to stop. Open sessions go on, and new clients are refused."""
    drain_expired: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when `supervision.drain_seconds` have passed. The remaining sessions are then closed."""
    metrics: ServerMetrics = field(default_factory=ServerMetrics)
    turn_model: TurnModel = field(default_factory=TurnModel)
    upload_space: UploadSpace = field(default_factory=UploadSpace)
    granted_voices: frozenset[str] | None = None
    """The only stored voices that the client may use or learn of. With None, it may use all."""

    def for_client_secret(self, voice: str | None) -> "Service":
        """Return the same service as the holder of a client secret gets it, who may be anyone.

        It has no stored voice but the secret's own, and loads media from no host or folder.
        """
        options = replace(self.options, media_hosts=(), media_folder=None)
        granted_voices = frozenset([voice] if voice else [])
        return replace(self, options=options, granted_voices=granted_voices)

    @property
    def model_name(self) -> str:
        """The name under which clients see the pipeline."""
        if self.options.model_name:
            return self.options.model_name
        stages = self.omni.pipeline.stages.values()
        model = next((stage.model for stage in stages if stage.output == "text"), None)
        if not model:
            return "omni-serve"
        if Path(model).is_absolute():
            return Path(model).name  # Clients have no business with the server's folders.
        return model

    @property
    def takes_audio(self) -> bool:
        return "audio" in self.omni.prompts or "transcript" in self.omni.outputs

    @property
    def speculates_transcripts(self) -> bool:
        """Whether Realtime may transcribe a turn before it is sure that the turn is over."""
        if self.options.head_start is not None:
            return self.options.head_start
        return self.omni.pipeline.tasks.transcribe not in self._remote_stages()

    @property
    def speculates_replies(self) -> bool:
        """Whether Realtime may begin its reply before it is sure that the turn is over.

        A remote stage may be someone else's and paid by the token, so by default it is sent only
        finished turns.
        """
        if self.options.head_start is not None:
            return self.options.head_start
        return not self._remote_stages()

    def _remote_stages(self) -> set[str]:
        loaded = self.omni.voice_registry.loaded
        return {stage for stage, abilities in loaded.items() if abilities.remote}

    def refuse_if_draining(self) -> None:
        if self.draining.is_set():
            raise Unavailable("the server is stopping, and takes no new work")

    def modalities(self, speaks: bool) -> tuple[str, ...]:
        """Return the outputs to ask of the pipeline for a reply in speech, or in text alone."""
        if not speaks:
            return ("text",)
        thinker_hides_text = self.omni.pipeline.tasks.chat and "text" not in self.omni.outputs
        if thinker_hides_text:
            return ("audio",)
        return ("text", "audio")

    def voice(self, voice: str | Id | None, param: str) -> str | None:
        """Return the offered voice, or the blend of such voices, that a client's field names.

        Engines can load a voice from any path, so a client's name never reaches them unchecked.
        """
        if voice is None:
            request_log.current().voice = "default"
            return None
        name = voice.id if isinstance(voice, Id) else voice
        self._check_granted(name, param)
        offered = self.omni.voice_registry.find_offered(name, param)
        request_log.current().voice = offered if offered in self.omni.voices else "a blend"
        return offered

    def check_default_voice(self, param: str) -> None:
        """Refuse to speak with no voice, before the pipeline does so and lists the stored ones."""
        if self.granted_voices is not None and not self.omni.voice_registry.can_speak(None):
            message = "the model has no voice of its own, and the client secret names none"
            raise InvalidRequest(message, param)

    def _check_granted(self, name: str, param: str) -> None:
        if self.granted_voices is None:
            return
        visible = {*self.omni.voice_registry.presets, *self.granted_voices}
        names = [offered for offered in self.omni.voices if offered in visible]
        if spelt_as(name, names) in names:
            return
        parts = parse_blend(name)
        if parts and all(spelt_as(part.name, names) in names for part in parts):
            return
        known = ", ".join(names) or "none"
        raise InvalidRequest(f"unknown voice {name[:100]!r}; the secret allows {known}", param)
