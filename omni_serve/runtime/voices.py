"""The voices on offer, and the branch that each belongs to."""

from collections.abc import Mapping, Sequence
from typing import Any

from omni_serve.config.plugins import load_engine
from omni_serve.engines import Abilities
from omni_serve.errors import InvalidRequest
from omni_serve.runtime.routes import Branch
from omni_serve.types.schema import Pipeline


def spelt_as(voice: str, names: Sequence[str]) -> str:
    """The one of `names` that differs from `voice` at most in case, or else `voice` itself."""
    alike = [name for name in names if name.lower() == voice.lower()]
    return alike[0] if alike and voice not in alike else voice


class Voices:
    """Where there are several branches, `STAGE:VOICE` names one outright, by any of its stages."""

    def __init__(self, pipeline: Pipeline, branches: Sequence[Branch]) -> None:
        self._pipeline, self._branches = pipeline, branches
        self.loaded: Mapping[str, Abilities] = {}
        """By stage, once the engines have said what they offer."""

    @property
    def names(self) -> list[str]:
        """The YAML's names, what they stand for, and the engines' own."""
        mapped = self._pipeline.voices
        named = [voice for voice in (self._pipeline.default_voice, *mapped.values()) if voice]
        own: dict[str, None] = {}
        for branch in self._branches:
            offered = self._offered(branch) or [""] * (len(self._branches) > 1)
            own |= {f"{branch.name}:{v}" if v in own or not v else v: None for v in offered}
        return list(dict.fromkeys([*mapped, *(v for v in [*named, *own] if "/" not in v)]))

    def locate(self, voice: str | None) -> tuple[Branch | None, str | None]:
        """The branch, if that can be told yet, and the engine's name for the voice."""
        name = (voice and self._pipeline.voices.get(voice, voice)) or self._pipeline.default_voice
        if not name or len(self._branches) < 2:
            return next(iter(self._branches), None), name
        stage, colon, rest = name.partition(":")
        for branch in self._branches if colon else ():
            if stage in branch.own or stage == branch.name:
                return branch, rest or None
        listing = (branch for branch in self._branches if name in self._offered(branch))
        claiming = (branch for branch in self._branches if self._claims(branch, name))
        return next(listing, None) or next(claiming, None), name

    def choose(self, voice: Any) -> tuple[Branch | None, str | None]:
        """As `locate`, for a request to a running pipeline."""
        if voice is not None and not (isinstance(voice, str) and voice.isprintable() and voice):
            raise InvalidRequest(f"voice must be a name, not {voice!r}", "voice")
        branch, name = self.locate(voice and spelt_as(voice, self.names))
        if not self._branches:
            return None, name
        offered = self._offered(branch) if branch else []
        stages = branch.stages if branch else ()
        name = spelt_as(name, offered) if name else next(iter(offered), None)
        closed = offered and not any(self.loaded[s].open_voices for s in stages if s in self.loaded)
        if branch is None or (closed and name not in offered):
            known = ", ".join(self.names)
            raise InvalidRequest(f"unknown voice {name!r}; the voices are {known}", "voice")
        return branch, name

    def default_for(self, stage: str) -> str | None:
        """The pipeline's default voice, if it is this stage's to load."""
        branch, name = self.locate(None)
        return name if len(self._branches) < 2 or (branch and stage in branch.stages) else None

    def _offered(self, branch: Branch) -> list[str]:
        loaded = (self.loaded[stage] for stage in branch.stages if stage in self.loaded)
        return list(dict.fromkeys(voice for abilities in loaded for voice in abilities.voices))

    def _claims(self, branch: Branch, voice: str) -> bool:
        stages = (self._pipeline.stages[name] for name in branch.stages)
        return any(load_engine(stage.engine).has_voice(stage, voice) for stage in stages)
