"""Knows the voices that a pipeline offers, and resolves a request's voice to a branch and a name.

A branch is one chain of stages that ends in audio. A name is looked up in this order: the YAML's
`voices` map, the engines' own voices, the stored voices, and last as a path or as a name that an
engine may be able to load. Among several branches, `STAGE:VOICE` names the branch outright.
Only where the map has one of OpenAI's names does a stored voice of that name come first.
"""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeGuard

from cachetools import LRUCache, cachedmethod
from msgspec import structs

from omni_serve.config.schema import Pipeline, Stage
from omni_serve.engines import Abilities
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.pipeline.plugins import load_engine
from omni_serve.pipeline.routes import Branch
from omni_serve.types.voice import (
    MAX_BLENDED_VOICES,
    OPENAI_VOICES,
    AllowedVoices,
    Voice,
    find_language,
    parse_blend,
)
from omni_serve.voices.request import InlineFile, LocalFile, VoiceFile, VoiceRequest, kind_of_file
from omni_serve.voices.store import StoredVoice, VoiceStore, describe_clash, store_at

log = logging.getLogger("omni_serve")

_SPEAKER_NAME = re.compile(r"[\w '-]{1,64}")
"""It has none of the characters that would make a path or a blend of the voice's name."""
_UNSUPPORTED_KIND = {
    "recording": "cannot clone a voice from a recording; Pocket TTS can (--config pocket-tts), "
    "and Qwen3-TTS's Base models (--config qwen3-tts)",
    "description": "takes no description of a voice; Qwen3-TTS's VoiceDesign model does",
    "embedding": "takes no .bin file as a voice; Kokoro does (--config kokoro)",
}
_HOW_TO_GIVE_KIND = {
    "recording": "give a recording, as ref_audio or with run --voice ./me.wav",
    "description": "give a description, as instructions or with run --instructions",
}
_HOW_TO_STORE = "store one in --voices-dir, by the playground or POST /v1/audio/voices"


@dataclass(frozen=True)
class ResolvedVoice:
    """What a caller's voice stands for in one pipeline."""

    branch: Branch | None = None
    """The branch that speaks it. None if no branch does, or only a loaded engine could tell."""
    name: str | None = None
    """The engine's own name for the voice."""
    label: str | None = None
    """The name of the stored voice, or the path of the file, if the voice is one of those."""
    kind: str | None = None
    """The one of `Abilities.voice_kinds` that the branch must take. A preset voice has none."""
    source: VoiceFile | None = None
    """The recording or the embedding, which the `VoiceLoader` has yet to put into `value`."""
    value: Voice = field(default_factory=Voice)
    """What the engine receives as `Request.voice_value`."""

    @property
    def display_name(self) -> str | None:
        """The name by which results and errors call this voice."""
        return self.label or self.name

    @property
    def untranscribed(self) -> bool:
        """Whether this is a recording that ASR should transcribe, if the pipeline has ASR."""
        if self.kind != "recording":
            return False
        return not self.value.transcript and not self.value.x_vector_only


@dataclass(frozen=True)
class _AmbiguousFile:
    """Stands for the file of a stored voice whose name several files claim. None is chosen."""

    namesakes: tuple[StoredVoice, ...]

    def refusal(self) -> InvalidRequest:
        return InvalidRequest(describe_clash(self.namesakes), "voice")

    def read(self, max_bytes: int) -> bytes:
        raise self.refusal()


class VoiceRegistry:
    """The voices of one pipeline. It works before the engines load, and knows more afterwards."""

    def __init__(self, pipeline: Pipeline, branches: Sequence[Branch]) -> None:
        self.pipeline = pipeline
        self.store: VoiceStore | None = None
        if pipeline.voices_dir:
            self.store = store_at(pipeline.voices_dir)
        self.loaded: Mapping[str, Abilities] = {}
        """The abilities of each running stage. The client sets it once the engines have loaded."""
        self.dropped: set[str] = set()
        """The YAML's names that `drop_unusable_voices` took off offer, and what they stand for."""
        self._branches = branches
        self._claims: LRUCache[object, bool] = LRUCache(4096)
        self._tag_voices: LRUCache[object, dict[str, str | None]] = LRUCache(16)

    # What is on offer

    @property
    def names(self) -> list[str]:
        """Every name on offer: the presets, then the stored voices that this pipeline can use."""
        names = self.presets
        if self.store:
            kinds = self.kinds
            for namesakes in self.store.voices.values():
                usable = [voice for voice in namesakes if self._can_use(voice, kinds)]
                if len(usable) == 1:
                    names.append(usable[0].metadata.name)
        return list(dict.fromkeys(names))

    @property
    def presets(self) -> list[str]:
        """The names on offer that are not stored: the YAML's, their targets, and the engines'."""
        aliases = self._aliases_on_offer()
        engine_voices = self._engine_voices()
        names = list(aliases)
        for name in (self.pipeline.default_voice, *aliases.values(), *engine_voices):
            if not name or "/" in name:
                continue
            if name in engine_voices or not self._find_stored(name):
                names.append(name)
        return [name for name in dict.fromkeys(names) if name not in self.dropped]

    def _aliases_on_offer(self) -> dict[str, str | None]:
        aliases = {}
        for name, target in self.pipeline.voices.items():
            if self._yields_to_stored(name):
                continue
            if not self.lacks_preset_for(name):
                aliases[name] = target
            elif self.can_speak(None):
                aliases[name] = None
        return aliases

    def can_speak(self, name: str | None) -> bool:
        """Whether a request that gives only this name, or none, has a voice."""
        voice = self.resolve(VoiceRequest(name=name))
        return bool(voice.kind) or not self.abilities(voice.branch).needs_voice

    @property
    def stored(self) -> list[StoredVoice]:
        """All stored voices, including those that only another pipeline can speak with."""
        if self.store is None:
            return []
        return [voice for namesakes in self.store.voices.values() for voice in namesakes]

    @property
    def kinds(self) -> frozenset[str]:
        """The `Abilities.voice_kinds` that at least one branch takes."""
        branches = [self.abilities(branch) for branch in self._branches]
        return frozenset(kind for abilities in branches for kind in abilities.voice_kinds)

    @property
    def advice(self) -> str:
        """How to give this pipeline a voice, as the end of an error message."""
        ways = []
        names = self.names
        if names:
            ways.append(f"the voices are {', '.join(names)}")
        branches = [self.abilities(branch) for branch in self._branches]
        voiceless = [abilities for abilities in branches if abilities.needs_voice]
        kinds = {kind for abilities in voiceless for kind in abilities.voice_kinds}
        ways_to_give = [way for kind, way in _HOW_TO_GIVE_KIND.items() if kind in kinds]
        if ways_to_give:
            ways += [*ways_to_give, _HOW_TO_STORE]
        return "; or ".join(ways) or "the model has one voice, so name none"

    def find_offered(self, name: str, param: str) -> str:
        """Accept only a name on offer, in any letter case, or a blend of such names.

        Engines can load a voice from any path, so names from the network must pass through here.
        """
        names = self.names
        name = spelt_as(name, names)
        if name in names:
            return name
        blend = self.blend(name, param)
        if blend is not None:
            return blend
        stored = self._find_stored(name)
        if len(stored) > 1:
            raise InvalidRequest(describe_clash(stored), param)
        cause = "unknown voice"
        if stored:
            cause = "this pipeline's model cannot use the stored voice"
        elif self.lacks_preset_for(name):
            cause = "the model has no voice of its own, and no default `voice` is set to speak as"
        raise InvalidRequest(f"{cause} {name[:100]!r}; {self.advice}", param)

    def with_speaker(self, name: str | None, speaker: str, param: str) -> str:
        """The engine's name for one speaker of a voice on offer, or of the default voice.

        Only the engine knows the voice's speakers, so it is the one to refuse an unknown one.
        """
        if not _SPEAKER_NAME.fullmatch(speaker):
            raise InvalidRequest(f"{speaker[:100]!r} is no speaker's name or number", param)
        voice = self._resolve_name(name)
        engine_name = voice.name or _first_voice(self.abilities(voice.branch)) or ""
        chosen = f"{engine_name.partition('#')[0]}#{speaker}"
        if voice.kind or voice.branch is None or not self._engine_claims(voice.branch, chosen):
            raise InvalidRequest("this voice has no speakers to choose from", param)
        if len(self._branches) > 1:
            return f"{voice.branch.name}:{chosen}"
        return chosen

    def blend(self, name: str, param: str = "voice") -> str | None:
        """Rewrite `one(2)+other` in the engine's own names. None if a part is not on offer."""
        if name.count("+") >= MAX_BLENDED_VOICES:
            raise InvalidRequest(f"a blend has at most {MAX_BLENDED_VOICES} voices", param)
        parts = parse_blend(name)
        if parts is None:
            return None
        names = self.names
        terms = []
        branches = set()
        for part in parts:
            offered = spelt_as(part.name, names)
            if offered not in names:
                return None
            voice = self._resolve_name(offered)
            abilities = self.abilities(voice.branch)
            engine_name = voice.name or _first_voice(abilities) or ""
            is_preset = not voice.kind and engine_name in abilities.voices
            if not abilities.blends or not is_preset or "+" in engine_name:
                raise InvalidRequest(f"the voice {offered!r} cannot be part of a blend", param)
            terms.append(engine_name + part.weight)
            branches.add(voice.branch)
        if len(branches) > 1:
            raise InvalidRequest("a blend's voices must be those of one model", param)
        return "+".join(terms)

    def allowed_voices(
        self, voice: ResolvedVoice, *, open: bool, with_stored: bool = True
    ) -> AllowedVoices:
        """The voices that tags may change to, in a request that begins in `voice`."""
        visible = {*self.presets, voice.label}
        names = tuple(name for name in self.names if with_stored or name in visible)
        # The stored voices are in the key because a stored name can come to mean another voice.
        stored = tuple((one.metadata.kind, one.metadata.voice) for one in self.stored)
        key = (voice.branch, names, stored)
        if key not in self._tag_voices:
            self._tag_voices[key] = self._engine_names_in(voice.branch, names)
        voices = self._tag_voices[key]
        if voice.kind and voice.label:
            voices = voices | {voice.label.lower(): ""}
        return AllowedVoices(voices=voices, blends=self.abilities(voice.branch).blends, open=open)

    def _engine_names_in(
        self, branch: Branch | None, names: Sequence[str]
    ) -> dict[str, str | None]:
        default = _first_voice(self.abilities(branch))
        engine_names: dict[str, str | None] = {}
        for name in names:
            voice = self.resolve(VoiceRequest(name=name))
            if voice.branch == branch and not voice.kind:
                engine_names[name.lower()] = voice.name or default
            else:
                engine_names[name.lower()] = None
        return engine_names

    # What the engines can do

    def stage_abilities(self, stage: str | None) -> Abilities:
        """The abilities of one stage. A stage that is absent or not running has none."""
        if stage is None or stage not in self.loaded:
            return Abilities()
        return self.loaded[stage]

    def abilities(self, branch: Branch | None) -> Abilities:
        """What the running stages of a branch can do with voices, taken together."""
        if branch is None:
            return Abilities()
        stages = [self.loaded[name] for name in branch.stages if name in self.loaded]
        return Abilities(
            voices=tuple(dict.fromkeys(voice for stage in stages for voice in stage.voices)),
            open_voices=any(stage.open_voices for stage in stages),
            voice_kinds=frozenset(kind for stage in stages for kind in stage.voice_kinds),
            languages=tuple(language for stage in stages for language in stage.languages),
            pronounces=tuple(language for stage in stages for language in stage.pronounces),
            blends=any(stage.blends for stage in stages),
            needs_voice=any(stage.needs_voice for stage in stages),
            changes_voice=any(stage.changes_voice for stage in stages),
        )

    def language_of(self, name: str | None) -> str | None:
        """The code of a voice's language, such as "de", if an engine of its branch can tell."""
        branch, engine_name = self.locate(name)
        engine_name = engine_name or _first_voice(self.abilities(branch)) or ""
        for stage in self._stages_of(branch):
            try:
                language = load_engine(stage.engine).language_of_voice(stage, engine_name)
            except ConfigError:
                continue  # A list must still come. A request for this voice will get the cause.
            if language:
                return language
        return None

    def languages(self, request: VoiceRequest) -> tuple[str, ...]:
        """The values of `language` that the branch of this voice takes."""
        abilities = self.abilities(self.resolve(request).branch)
        return (*abilities.languages, *abilities.pronounces)

    def takes_instructions(self, request: VoiceRequest) -> bool:
        """Whether `instructions`, if added to this request, would reach a model that takes them."""
        voice = self.resolve(request.model_copy(update={"instructions": "any"}))
        return "description" in self.abilities(voice.branch).voice_kinds

    def talker_samples(self, name: str | None) -> bool:
        """Whether the talker of this voice honours `talker_sampling`."""
        branch, _ = self.locate(name)
        return self.branch_samples(branch)

    def branch_samples(self, branch: Branch | None) -> bool:
        """Whether the talker of this branch honours `talker_sampling`."""
        stages = [stage for stage in self._stages_of(branch) if stage.output != "text"]
        return any(load_engine(stage.engine).takes_talker_sampling for stage in stages)

    # Resolving

    def locate(self, name: str | None) -> tuple[Branch | None, str | None]:
        """The branch of a voice, if that can be told yet, and the engine's name for the voice."""
        voice = self.resolve(VoiceRequest(name=name))
        return voice.branch, voice.name

    @property
    def default_branch(self) -> Branch | None:
        """The branch of the pipeline's default voice, if that can be told yet."""
        return self.resolve(VoiceRequest()).branch

    def default_for(self, stage: str) -> str | None:
        """The engine's name for the pipeline's default voice, if this stage is to load it."""
        branch, name = self.locate(None)
        if len(self._branches) < 2 or (branch and stage in branch.stages):
            return name
        return None

    def resolve(self, request: VoiceRequest) -> ResolvedVoice:
        """Find what a request's voice stands for. This refuses nothing, and needs no engine."""
        voice = self._resolve_name(request.name)
        # Beside a recording or a design, a name says only which branch is preferred.
        if request.ref_audio is not None:
            recording = InlineFile(request.ref_audio)
            voice = ResolvedVoice(voice.branch, kind="recording", source=recording)
        elif request.designs_voice:
            if voice.kind != "description":
                voice = ResolvedVoice(voice.branch, kind="description")
        elif request.instructions and not request.name and not voice.kind:
            styles_default = "description" in self.abilities(voice.branch).voice_kinds
            if not styles_default:
                voice = ResolvedVoice(voice.branch, kind="description")
        voice = self._move_to_able_branch(voice, request.designs_voice)

        descriptions = [text for text in (voice.value.description, request.instructions) if text]
        value = Voice(
            transcript=request.ref_text or voice.value.transcript,
            x_vector_only=request.x_vector_only_mode,
            description=" ".join(descriptions) or None,
            language=request.explicit_language,
            whole_text=request.non_streaming_mode,
            max_frames=request.max_new_tokens,
        )
        return replace(voice, value=value)

    def stand_ins(self, request: VoiceRequest) -> list[ResolvedVoice]:
        """The other voices that one of OpenAI's names may turn out to mean once the engines load.

        Only they know whether they can speak a stored voice of that name, and have any presets.
        """
        name = request.name or self.pipeline.voice or ""
        name = spelt_as(name, list(self.pipeline.voices))
        if request.ref_audio is not None or not self._maps_openai_name(name):
            return []
        voices = []
        for mapped in filter(self._maps_openai_name, dict.fromkeys([name, self.pipeline.voice])):
            namesakes = self._find_stored(mapped)
            if namesakes:
                voices.append(self._resolve_stored(namesakes))
        default = self._resolve_name(None)
        if default.kind in _HOW_TO_GIVE_KIND:  # A model without presets has no other default.
            voices.append(default)
        resolved = self._resolve_name(name)
        return [voice for voice in voices if voice != resolved]

    def validate(self, request: VoiceRequest, *, speaks: bool = True) -> ResolvedVoice:
        """Resolve a request's voice for a running pipeline, and refuse what it cannot honour.

        A request that asks for no audio passes `speaks=False`, and only its name is checked.
        """
        if request.name:
            request = request.model_copy(update={"name": spelt_as(request.name, self.presets)})
        voice = self.resolve(request)
        if not self._branches:
            return ResolvedVoice(name=voice.name)
        abilities = self.abilities(voice.branch)

        if speaks and isinstance(voice.source, _AmbiguousFile):
            raise voice.source.refusal()
        if speaks and voice.kind and voice.kind not in abilities.voice_kinds:
            message = f"this pipeline's model {self._why_unsupported(voice.kind)}"
            raise InvalidRequest(message, _field_that_gave(voice, request))
        if voice.kind is None or (voice.branch and not abilities.needs_voice):
            voice = replace(voice, name=self._checked_engine_name(voice, abilities))
        if not speaks:
            return ResolvedVoice(voice.branch, voice.name, voice.label)

        _check_options(request, voice, abilities)
        if abilities.needs_voice and not voice.source and not voice.value.description:
            param = "task_type" if request.task_type else "voice"
            raise InvalidRequest(f"the model has no voice of its own; {self.advice}", param)
        language = _checked_language(request, abilities)
        return replace(voice, value=structs.replace(voice.value, language=language))

    def with_embedding(self, voice: ResolvedVoice, data: bytes) -> ResolvedVoice:
        """A voice that has this embedding, and speaks the language of `voice`."""
        if "embedding" not in self.kinds:
            message = f"this pipeline's model {_UNSUPPORTED_KIND['embedding']}"
            raise InvalidRequest(message, "voice")
        return self._move_to_able_branch(replace(voice, kind="embedding", source=InlineFile(data)))

    def _why_unsupported(self, kind: str) -> str:
        if kind == "recording":
            for abilities in self.loaded.values():
                if abilities.why_no_cloning:
                    return abilities.why_no_cloning
        return _UNSUPPORTED_KIND[kind]

    def _checked_engine_name(self, voice: ResolvedVoice, abilities: Abilities) -> str | None:
        """The voice's name as its engine spells it, or else the engine's first voice."""
        name = _first_voice(abilities)
        if voice.name:
            name = spelt_as(voice.name, abilities.voices)
        has_list = bool(abilities.voices) or abilities.needs_voice
        is_unlisted = has_list and name is not None and name not in abilities.voices
        if voice.branch is None or (is_unlisted and not abilities.open_voices):
            raise InvalidRequest(f"unknown voice {name!r}; {self.advice}", "voice")
        return name

    def _move_to_able_branch(self, voice: ResolvedVoice, designed: bool = False) -> ResolvedVoice:
        """Give a voice to the first branch that takes its kind, unless its own branch does."""
        if not voice.kind or len(self._branches) < 2:
            return voice
        able = []
        for branch in self._branches:
            abilities = self.abilities(branch)
            if voice.kind in abilities.voice_kinds and (abilities.needs_voice or not designed):
                able.append(branch)
        if voice.branch in able:
            return voice
        return replace(voice, branch=next(iter(able), None), name=None)

    def _resolve_name(self, name: str | None) -> ResolvedVoice:
        if name and not self._yields_to_stored(name):
            name = None if self.lacks_preset_for(name) else self.pipeline.voices.get(name, name)
        if not name:
            name = self.pipeline.default_voice
            if self._yields_to_stored(self.pipeline.voice):
                name = self.pipeline.voice
        if name:
            stored = self._find_stored(name)
            if stored and name not in self._engine_voices():
                return self._resolve_stored(stored)
        return self._resolve_engine_voice(name)

    def _maps_openai_name(self, name: str | None) -> TypeGuard[str]:
        return name in OPENAI_VOICES and name in self.pipeline.voices

    def _yields_to_stored(self, name: str | None) -> bool:
        """Whether this is one of OpenAI's names, and a stored voice that can be spoken has it."""
        if not self._maps_openai_name(name):
            return False
        return any(self._can_use(stored, self.kinds) for stored in self._find_stored(name))

    def lacks_preset_for(self, name: str) -> bool:
        """Whether one of OpenAI's names leads to a model that has no presets at all.

        One pipeline may serve checkpoints with presets and without. With the latter, the name
        stands for the default voice.
        """
        if not self._maps_openai_name(name):
            return False
        branch = self.default_branch
        if not self.abilities(branch).needs_voice:
            return False
        target = self.pipeline.voices[name]
        if target is None:
            return True
        voice = self._resolve_engine_voice(target)
        return voice.branch in (None, branch) and not voice.kind and not self._find_stored(target)

    def _resolve_stored(self, namesakes: Sequence[StoredVoice]) -> ResolvedVoice:
        metadata = namesakes[0].metadata
        voice = replace(self._resolve_engine_voice(metadata.voice), label=metadata.name)
        if len(namesakes) > 1:
            return replace(voice, source=_AmbiguousFile(tuple(namesakes)))
        if metadata.kind == "alias":
            return voice
        source = None if metadata.kind == "description" else namesakes[0].source
        value = Voice(transcript=metadata.ref_text, description=metadata.prompt)
        return replace(voice, kind=metadata.kind, source=source, value=value)

    def _resolve_engine_voice(self, name: str | None) -> ResolvedVoice:
        """Resolve an engine's name for a voice, or a file's path. Either may follow `STAGE:`."""
        branch = next(iter(self._branches), None)
        if name and len(self._branches) > 1:
            branch, name = self._find_branch(name)
        if name is None:
            return ResolvedVoice(branch)
        kind = kind_of_file(name)
        if kind is None or name in self.abilities(branch).voices:
            return ResolvedVoice(branch, name)
        file = LocalFile(Path(os.path.expanduser(name)))
        return ResolvedVoice(branch, label=name, kind=kind, source=file)

    def _find_branch(self, name: str) -> tuple[Branch | None, str | None]:
        """The branch that a name belongs to, and the name without any `STAGE:`."""
        stage, colon, rest = name.partition(":")
        for branch in self._branches:
            if colon and (stage in branch.exclusive_stages or stage == branch.name):
                return branch, rest or None
        for branch in self._branches:
            if name in self.abilities(branch).voices:
                return branch, name
        for branch in self._branches:
            if self._engine_claims(branch, name):
                return branch, name
        return None, name

    def _engine_voices(self) -> list[str]:
        """The voices that the engines list, each under a name that no other branch has."""
        names: dict[str, None] = {}
        for branch in self._branches:
            abilities = self.abilities(branch)
            if len(self._branches) > 1 and not abilities.voices and not abilities.needs_voice:
                names[f"{branch.name}:"] = None  # The branch's one voice has no name.
            for name in abilities.voices:
                if name in names:
                    name = f"{branch.name}:{name}"
                names[name] = None
        return list(names)

    def _find_stored(self, name: str) -> Sequence[StoredVoice]:
        """The stored voices of this name. Of several, those that this pipeline can use win."""
        if self.store is None:
            return ()
        namesakes = self.store.find(name)
        if len(namesakes) < 2 or not self.loaded:
            return namesakes
        kinds = self.kinds
        return [voice for voice in namesakes if self._can_use(voice, kinds)] or namesakes

    def _can_use(self, stored: StoredVoice, kinds: frozenset[str]) -> bool:
        if stored.metadata.kind != "alias":
            return stored.metadata.kind in kinds
        target = stored.metadata.voice
        if not target:
            return False
        return any(
            self._engine_claims(branch, target) or target in self.abilities(branch).voices
            for branch in self._branches
        )

    @cachedmethod(lambda self: self._claims)
    def _engine_claims(self, branch: Branch, name: str) -> bool:
        stages = self._stages_of(branch)
        return any(load_engine(stage.engine).has_voice(stage, name) for stage in stages)

    def _stages_of(self, branch: Branch | None) -> list[Stage]:
        if branch is None:
            return []
        return [self.pipeline.stages[name] for name in branch.stages]

    # Checking the YAML

    def drop_unusable_voices(self, running: Sequence[Branch]) -> None:
        """Take the YAML's voices that cannot exist off offer, and refuse such a default voice.

        This downloads nothing. A second call, once the engines have loaded, can tell more.
        """
        cause = self._why_impossible(None, running)
        if cause:
            raise ConfigError(f"voice: {cause}")
        names_by_cause: dict[str, list[str]] = {}
        for name, target in self.pipeline.voices.items():
            if name in self.dropped:
                continue
            cause = self._why_impossible(name, running)
            if cause:
                names_by_cause.setdefault(cause, []).append(name)
                self.dropped.add(name)
                if target and target not in self.pipeline.voices:
                    self.dropped.add(target)
        for cause, names in names_by_cause.items():
            log.warning("voices: %s left out: %s", ", ".join(names), cause)

    def warn_if_voiceless(self) -> None:
        """Say so if the running model has no voice for a request that brings none."""
        if not self.can_speak(None):
            log.warning(
                "the model has no voice of its own and no default voice yet, so requests that name "
                "none, or one of OpenAI's, are refused. Set the pipeline's `voice`; or %s",
                self.advice,
            )

    def _why_impossible(self, name: str | None, running: Sequence[Branch]) -> str | None:
        voice = self.resolve(VoiceRequest(name=name))
        branches = [branch for branch in running if voice.branch in (None, branch)]
        file = voice.source
        if branches and isinstance(file, LocalFile) and not os.path.isfile(file.path):
            return f"the voice's file {file.path} does not exist"
        if file or voice.kind or not voice.name:
            return None
        causes = []
        for branch in branches:
            cause = self._why_branch_lacks(branch, voice.name)
            if cause is None:
                return None
            causes.append(cause)
        return "; ".join(causes) or None

    def _why_branch_lacks(self, branch: Branch, name: str) -> str | None:
        stages = self._stages_of(branch)
        if any(":" in stage.engine and stage.output != "text" for stage in stages):
            return None  # A user's own engine may know voices that it never declared.
        abilities = self.abilities(branch)
        listed = abilities.voices
        if listed and not abilities.open_voices and spelt_as(name, listed) not in listed:
            return f"unknown voice {name!r}; the model has {', '.join(listed)}"
        if self.pipeline.launcher == "ray":
            return None  # The voice's files may be on other machines.
        try:
            for stage in stages:
                load_engine(stage.engine).check_voice(stage, name)
        except ConfigError as error:
            return str(error)
        return None


def spelt_as(name: str, known: Sequence[str]) -> str:
    """The one of `known` that differs from `name` at most in letter case, or else `name` itself."""
    if name in known:
        return name
    lowered = name.lower()
    return next((other for other in known if other.lower() == lowered), name)


def _first_voice(abilities: Abilities) -> str | None:
    """The voice in which an engine speaks a request that names none."""
    return next(iter(abilities.voices), None)


def _field_that_gave(voice: ResolvedVoice, request: VoiceRequest) -> str:
    """The request field to blame for a kind of voice that the model does not take."""
    if voice.label:
        return "voice"
    if request.task_type:
        return "task_type"
    if voice.source:
        return "ref_audio"
    return "instructions"


def _check_options(request: VoiceRequest, voice: ResolvedVoice, abilities: Abilities) -> None:
    """Refuse, by its name, any option that would have no effect on this voice."""
    if voice.kind != "recording":
        cause = "it goes with a recording, and this voice is none"
        if request.ref_text:
            raise _bad_option("ref_text", cause)
        if request.x_vector_only_mode:
            raise _bad_option("x_vector_only_mode", cause)

    if request.instructions and "description" not in abilities.voice_kinds:
        raise _bad_option("instructions", f"this voice's model {_UNSUPPORTED_KIND['description']}")

    # No ability names these two. The models that take a language or a whole voice have them.
    if not abilities.languages and not abilities.needs_voice:
        cause = "this voice's model has no such setting"
        if request.non_streaming_mode is not None:
            raise _bad_option("non_streaming_mode", cause)
        if request.max_new_tokens is not None:
            raise _bad_option("max_new_tokens", cause)


def _checked_language(request: VoiceRequest, abilities: Abilities) -> str | None:
    """The engine's name for the language that was asked for, by its name or by its code."""
    asked = request.explicit_language
    if asked is None:
        return None
    languages = (*abilities.languages, *abilities.pronounces)
    language = find_language(asked, languages)
    if language is None:
        cause = "here the voice sets it"
        if languages:
            cause = f"this model takes auto, {', '.join(languages)}, or their codes"
        raise _bad_option("language", f"{cause}, so it cannot be {asked!r}")
    return language


def _bad_option(param: str, cause: str) -> InvalidRequest:
    return InvalidRequest(f"{param}: {cause}", param)
