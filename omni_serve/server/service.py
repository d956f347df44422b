"""What the routes share."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from cachetools import TTLCache

from omni_serve.errors import InvalidRequest
from omni_serve.server import request_log
from omni_serve.server.schemas import Id
from omni_serve.server.turn_model import TurnModel
from omni_serve.voices.registry import spelt_as
from omni_serve.voices.store import folded

if TYPE_CHECKING:
    from omni_serve.client.api import AsyncOmni


@dataclass(frozen=True)
class Options:
    """The operator's choices: the flags of `omni-serve serve`."""

    model_name: str | None = None
    api_key: str | None = None
    cors_origins: tuple[str, ...] = ()
    media_hosts: tuple[str, ...] = ()
    media_folder: Path | None = None
    head_start: bool = True


def _turns(most: int = 10_000, chars: int = 16_000_000) -> TTLCache[str, str]:
    """For an hour. Each takes at least its share of the room, which bounds their number too."""
    return TTLCache(chars, 3600, getsizeof=lambda text: min(max(len(text), chars // most), chars))


@dataclass(frozen=True)
class Service:
    omni: "AsyncOmni"
    options: Options
    turns: TTLCache[str, str] = field(default_factory=_turns)
    """The transcripts of audio replies, so that a later turn can refer to one by its id."""
    sessions: set[str] = field(default_factory=set)
    """The ids of the open Realtime sessions."""
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    turn_model: TurnModel = field(default_factory=TurnModel)

    @property
    def model_name(self) -> str:
        stages = self.omni.pipeline.stages.values()
        model = next((stage.model for stage in stages if stage.output == "text"), None)
        if model and Path(model).is_absolute():
            model = Path(model).name
        return self.options.model_name or model or "omni-serve"

    def modalities(self, speaks: bool) -> tuple[str, ...]:
        """What a reply is made of. A spoken one lacks text only if the thinker keeps it back."""
        if not speaks:
            return ("text",)
        hidden = self.omni.pipeline.tasks.chat and "text" not in self.omni.outputs
        return ("audio",) if hidden else ("text", "audio")

    def voice(self, voice: str | Id | None, param: str) -> str | None:
        """Engines can load a voice from any path. Clients name or blend only those on offer."""
        name = voice.id if isinstance(voice, Id) else voice
        if name is not None and (name := spelt_as(name, self.omni.voices)) not in self.omni.voices:
            library = self.omni.library
            try:
                if blend := library.blend(name):
                    request_log.current().voice = "a blend"
                    return blend
            except InvalidRequest as error:
                raise InvalidRequest(str(error), param) from None
            stored = any(folded(one.facts.name) == folded(name) for one in library.stored)
            cause = "this pipeline's model cannot use the stored" if stored else "unknown"
            raise InvalidRequest(f"{cause} voice {name[:100]!r}; {library.advice}", param)
        request_log.current().voice = name or "default"
        return name
