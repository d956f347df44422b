"""The voices on offer, and the branch that each belongs to."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from omni_serve.config.schema import Pipeline
from omni_serve.engines import Abilities
from omni_serve.errors import InvalidRequest
from omni_serve.pipeline.plugins import load_engine
from omni_serve.pipeline.routes import Branch
from omni_serve.types.cast import BLENDED, MOST_BLENDED
from omni_serve.types.voice import Voice
from omni_serve.voices.request import File, Inline, Source, VoiceRequest, kind_of
from omni_serve.voices.store import StoredVoice, store_at

_CANNOT = {
    "recording": "cannot clone a voice from a recording; Qwen3-TTS's Base models can",
    "description": "takes no description of a voice; Qwen3-TTS's VoiceDesign model does",
    "embedding": "takes no .bin file as a voice; Kokoro does",
}
_WAYS = {
    "recording": "a recording, as ref_audio or with run --voice ./me.wav",
    "description": "a description, as instructions or with run --instructions",
}


def spelt_as(voice: str, names: Sequence[str]) -> str:
    """The one of `names` that differs from `voice` at most in case, or else `voice` itself."""
    alike = [name for name in names if name.lower() == voice.lower()]
    return alike[0] if alike and voice not in alike else voice


@dataclass(frozen=True)
class ResolvedVoice:
    """What a caller's voice stands for."""

    branch: Branch | None = None
    name: str | None = None
    """The engine's own."""
    label: str | None = None
    """The stored voice or the file, if it is one."""
    kind: str | None = None
    """What the branch must take of `Abilities.voice_kinds`."""
    source: Source | None = None
    """The recording or the embedding, which `value` still lacks."""
    value: Voice = Voice()  # noqa: RUF009 (it is frozen)

    @property
    def untranscribed(self) -> bool:
        return self.kind == "recording" and not (self.value.transcript or self.value.x_vector_only)


class VoiceRegistry:
    """Where there are several branches, `STAGE:VOICE` names one outright, by any of its stages."""

    def __init__(self, pipeline: Pipeline, branches: Sequence[Branch]) -> None:
        self._pipeline, self._branches = pipeline, branches
        self.store = store_at(pipeline.voices_dir) if pipeline.voices_dir else None
        self.loaded: Mapping[str, Abilities] = {}
        """By stage, once the engines have said what they offer."""
        self.left_out: set[str] = set()
        """The YAML's names that cannot exist, and what they stand for."""
        self._claims = lru_cache(4096)(self._engine_claims)

    @property
    def names(self) -> list[str]:
        """The pipeline's own, and the stored ones that it can speak with."""
        stored = self.store.voices.values() if self.store else ()
        kinds = self.kinds
        usable = (s.facts.name for s in stored if s.facts.kind in kinds or self._is_own(s))
        return list(dict.fromkeys([*self.presets, *usable]))

    @property
    def presets(self) -> list[str]:
        """The YAML's names, what they stand for, and the engines' own."""
        mapped = self._pipeline.voices
        named = [voice for voice in (self._pipeline.default_voice, *mapped.values()) if voice]
        own = self._own()
        listed = (v for v in named if "/" not in v and not (v not in own and self._stored(v)))
        names = dict.fromkeys([*mapped, *listed, *(v for v in own if "/" not in v)])
        return [name for name in names if name not in self.left_out]

    @property
    def kinds(self) -> frozenset[str]:
        """All that some branch takes of `Abilities.voice_kinds`."""
        return frozenset().union(*(self.abilities(b).voice_kinds for b in self._branches))

    def abilities(self, branch: Branch | None) -> Abilities:
        """Those of all its stages together."""
        stages = [self.loaded[s] for s in (branch.stages if branch else ()) if s in self.loaded]
        return Abilities(
            voices=tuple(dict.fromkeys(voice for stage in stages for voice in stage.voices)),
            open_voices=any(stage.open_voices for stage in stages),
            voice_kinds=frozenset().union(*(stage.voice_kinds for stage in stages)),
            languages=tuple(language for stage in stages for language in stage.languages),
            pronounces=tuple(language for stage in stages for language in stage.pronounces),
            blends=any(stage.blends for stage in stages),
            needs_voice=any(stage.needs_voice for stage in stages),
            changes_voice=any(stage.changes_voice for stage in stages),
        )

    def talker_samples(self, branch: Branch | None) -> bool:
        stages = (self._pipeline.stages[name] for name in (branch.stages if branch else ()))
        return any(
            s.output != "text" and load_engine(s.engine).takes_talker_sampling for s in stages
        )

    def blend(self, name: str) -> str | None:
        """`one(2)+other` in the engine's own names, if all are on offer and it can blend them."""
        if name.count("+") >= MOST_BLENDED:
            raise InvalidRequest(f"a blend has at most {MOST_BLENDED} voices", "voice")
        names, parts, branches = self.names, [], set()
        for written in name.split("+"):
            match = BLENDED.fullmatch(written)
            if not match or (part := spelt_as(match[1], names)) not in names:
                return None
            choice = self._named(part)
            able = self.abilities(choice.branch)
            own = choice.name or next(iter(able.voices), "")
            if choice.kind or not able.blends or own not in able.voices or "+" in own:
                raise InvalidRequest(f"the voice {part!r} cannot be part of a blend", "voice")
            parts.append(own + (match[2] or ""))
            branches.add(choice.branch)
        if len(branches) > 1:
            raise InvalidRequest("a blend's voices must be those of one model", "voice")
        return "+".join(parts)

    def locate(self, voice: str | None) -> tuple[Branch | None, str | None]:
        """The branch, if that can be told yet, and the engine's name for the voice."""
        choice = self.resolve(VoiceRequest(name=voice))
        return choice.branch, choice.name

    def resolve(self, spec: VoiceRequest) -> ResolvedVoice:
        """Refuses nothing, and needs no engine loaded."""
        choice = self._named(spec.name)
        designed = spec.task_type == "VoiceDesign"
        if spec.ref_audio is not None or designed:
            # A name beside them says only which branch is preferred.
            source = None if spec.ref_audio is None else Inline(spec.ref_audio)
            if source or choice.kind != "description":
                choice = ResolvedVoice(choice.branch, kind="recording" if source else "description")
            choice = replace(choice, source=source)
        elif spec.instructions and not (spec.name or choice.kind):
            takes = "description" in self.abilities(choice.branch).voice_kinds
            choice = choice if takes else ResolvedVoice(choice.branch, kind="description")
        choice = self._moved(choice, designed)
        value = Voice(
            transcript=spec.ref_text or choice.value.transcript,
            x_vector_only=spec.x_vector_only_mode,
            description=" ".join(filter(None, [choice.value.description, spec.instructions]))
            or None,
            language=spec.language if spec.language and spec.language.lower() != "auto" else None,
            whole_text=spec.non_streaming_mode,
            max_frames=spec.max_new_tokens,
        )
        return replace(choice, value=value)

    def choose(self, spec: VoiceRequest, speaks: bool = True) -> ResolvedVoice:
        """As `resolve`, for a request to a running pipeline. It refuses what cannot be honoured."""
        if spec.name:
            spec = spec.model_copy(update={"name": spelt_as(spec.name, self.presets)})
        choice = self.resolve(spec)
        if not self._branches:
            return ResolvedVoice(name=choice.name)
        able = self.abilities(choice.branch)
        if choice.kind and choice.kind not in able.voice_kinds and speaks:
            given = "ref_audio" if choice.source else "instructions"
            param = "voice" if choice.label else "task_type" if spec.task_type else given
            raise InvalidRequest(f"this pipeline's model {_CANNOT[choice.kind]}", param)
        if choice.kind is None or (choice.branch and not able.needs_voice):
            offered = able.voices
            name = spelt_as(choice.name, offered) if choice.name else next(iter(offered), None)
            closed = (offered or able.needs_voice) and not able.open_voices
            if choice.branch is None or (name and closed and name not in offered):
                raise InvalidRequest(f"unknown voice {name!r}; {self.advice}", "voice")
            choice = replace(choice, name=name)
        if not speaks:
            return ResolvedVoice(choice.branch, choice.name, choice.label)
        _check_options(spec, choice, able)
        if able.needs_voice and not (choice.source or choice.value.description):
            raise InvalidRequest(f"the model has no voice of its own; {self.advice}", "voice")
        return choice

    @property
    def advice(self) -> str:
        """How to give a voice."""
        lacking = [a for a in map(self.abilities, self._branches) if a.needs_voice]
        ways = [way for kind, way in _WAYS.items() if any(kind in a.voice_kinds for a in lacking)]
        listed = [f"the voices are {', '.join(names)}"] if (names := self.names) else []
        if ways:
            stored = "store one in --voices-dir, by the playground or POST /v1/audio/voices"
            listed += [*(f"give {way}" for way in ways), stored]
        return "; or ".join(listed) or "the model has one voice, so name none"

    def default_for(self, stage: str) -> str | None:
        """The pipeline's default voice, if it is this stage's to load."""
        choice = self.resolve(VoiceRequest())
        branch, name = choice.branch, choice.name
        if branch and self.is_outside(branch) and choice.label and kind_of(choice.label):
            name = choice.label  # see `_opens_files`
        return name if len(self._branches) < 2 or (branch and stage in branch.stages) else None

    def with_file(self, choice: ResolvedVoice, kind: str, source: Source) -> ResolvedVoice:
        if kind not in self.kinds:
            raise InvalidRequest(f"this pipeline's model {_CANNOT[kind]}", "voice")
        return self._moved(replace(choice, kind=kind, source=source))

    def _moved(self, choice: ResolvedVoice, designed: bool = False) -> ResolvedVoice:
        """To the first branch that takes its kind, unless its own does."""
        if not choice.kind or len(self._branches) < 2:
            return choice
        able = [b for b in self._branches if choice.kind in self.abilities(b).voice_kinds]
        able = [b for b in able if not designed or self.abilities(b).needs_voice]
        if choice.branch in able:
            return choice
        return replace(choice, branch=next(iter(able), None), name=None)

    def _named(self, voice: str | None) -> ResolvedVoice:
        name = (voice and self._pipeline.voices.get(voice, voice)) or self._pipeline.default_voice
        if not (name and name not in self._own() and (stored := self._stored(name))):
            return self._placed(name)
        facts = stored.facts
        choice = replace(self._placed(facts.voice), label=facts.name)
        if facts.kind == "alias":
            return choice
        source = None if facts.kind == "description" else stored.source
        value = Voice(transcript=facts.ref_text, description=facts.prompt)
        return replace(choice, kind=facts.kind, source=source, value=value)

    def _placed(self, name: str | None) -> ResolvedVoice:
        """An engine's voice or a file, perhaps after `STAGE:`."""
        branch, several = next(iter(self._branches), None), len(self._branches) > 1
        stage, colon, rest = (name or "").partition(":")
        outright = [b for b in self._branches if colon and (stage in b.own or stage == b.name)]
        if several and outright:
            branch, name = outright[0], rest or None
        elif several and name:
            listing = (b for b in self._branches if name in self.abilities(b).voices)
            claiming = (b for b in self._branches if self._claims(b, name))
            branch = next(listing, None) or next(claiming, None)
        kind = kind_of(name) if name else None
        if name and kind and not self._opens_files(branch, name, kind):
            return ResolvedVoice(branch, None, name, kind, File(Path(name).expanduser()))
        return ResolvedVoice(branch, name)

    def _opens_files(self, branch: Branch | None, name: str, kind: str) -> bool:
        """An engine of the user's that takes no voice as a value may read such a path itself."""
        able = self.abilities(branch)
        if branch is None or kind in able.voice_kinds or not self.is_outside(branch):
            return False
        if self.loaded:
            return able.open_voices or name in able.voices
        return self._claims(branch, name) or not os.path.isfile(name)

    def is_outside(self, branch: Branch) -> bool:
        stages = (self._pipeline.stages[name] for name in branch.stages)
        return any(":" in stage.engine for stage in stages if stage.output != "text")

    def _own(self) -> dict[str, None]:
        own: dict[str, None] = {}
        for branch in self._branches:
            able = self.abilities(branch)
            offered = able.voices or [""] * (len(self._branches) > 1 and not able.needs_voice)
            own |= {f"{branch.name}:{v}" if v in own or not v else v: None for v in offered}
        return own

    def _stored(self, name: str) -> StoredVoice | None:
        return self.store.get(name) if self.store else None

    def _is_own(self, stored: StoredVoice) -> bool:
        """Whether it is another name for a voice that one of these engines can load."""
        voice = stored.facts.voice if stored.facts.kind == "alias" else None
        return bool(voice) and any(
            self._claims(branch, voice) or voice in self.abilities(branch).voices
            for branch in self._branches
        )

    def _engine_claims(self, branch: Branch, voice: str) -> bool:
        stages = (self._pipeline.stages[name] for name in branch.stages)
        return any(load_engine(stage.engine).has_voice(stage, voice) for stage in stages)


def _check_options(spec: VoiceRequest, choice: ResolvedVoice, able: Abilities) -> None:
    def refuse(param: str, cause: str) -> InvalidRequest:
        return InvalidRequest(f"{param}: {cause}", param)

    cloned, value = choice.kind == "recording", choice.value
    for param in ("ref_text", "x_vector_only_mode"):
        if getattr(spec, param) and not cloned:
            raise refuse(param, "it goes with a recording, and this voice is none")
    if spec.instructions and "description" not in able.voice_kinds:
        raise refuse("instructions", f"this voice's model {_CANNOT['description']}")
    languages = (*able.languages, *able.pronounces)
    if value.language and value.language.lower() not in languages:
        known = ", ".join(["auto", *languages])
        cause = f"this model takes {known}" if languages else "here the voice sets it"
        raise refuse("language", f"{cause}, so it cannot be {value.language!r}")
    for param in ("non_streaming_mode", "max_new_tokens"):
        if getattr(spec, param) is not None and not (able.languages or able.needs_voice):
            raise refuse(param, "this voice's model has no such setting")
    if spec.task_type == "Base" and not cloned:
        raise refuse("task_type", "Base needs ref_audio, or a stored recording as the voice")
    if spec.task_type == "VoiceDesign" and not (able.needs_voice and value.description):
        raise refuse("task_type", "VoiceDesign needs instructions, and a VoiceDesign model")
    if spec.task_type == "VoiceDesign" and cloned:
        raise refuse("task_type", "VoiceDesign takes no ref_audio")
    if spec.task_type == "CustomVoice" and able.needs_voice and not choice.label:
        raise refuse("task_type", "CustomVoice needs a model with preset voices")
