"""Tells whether a result in a folder is still the one that a prompt would give."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import cache, cached_property
from typing import Any

import msgspec

from omni_serve.batch import own_code
from omni_serve.batch.settings import Settings, stages_for
from omni_serve.batch.spoken import Pronunciations, held_by, pronunciations_of
from omni_serve.config.schema import Pipeline, Stage
from omni_serve.engines import BUILT_IN
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.pipeline.routes import Routes
from omni_serve.types.voice import Voice
from omni_serve.voices.registry import VoiceRegistry
from omni_serve.voices.request import Source, VoiceRequest

# Changing these after a crash, say to fit in memory, must not throw finished work away.
_SPEED_ONLY = {"replicas", "max_batch_size", "max_batch_tokens", "devices", "threads", "resources"}
_SPEED_ONLY |= {"replica_devices"}
_SPEED_ONLY_ARGS = {"graphs", "cache_share"}
_LATER_FLAGS = ("format", "sample_rate")
Earlier = Callable[[], Pipeline | None]
"""Loads the pipeline as the release that wrote fingerprints of format 1 read it."""


class Recipe:
    """All that shapes the results of some stages. Another branch may come or change.

    Pronunciations are not in the fingerprint, since which of them apply to a reply is known only
    afterwards. A result lists those that did.
    """

    def __init__(
        self, settings: Settings, pipeline: Pipeline, stages: frozenset[str], earlier: Earlier
    ) -> None:
        self._pipeline, self._stages, self._earlier = pipeline, stages, earlier
        self._flags, self._rewrites = _flags(settings), settings.spoken_form
        self._pronunciations = pronunciations_of(pipeline, stages, settings.verbatim)
        code = own_code.digests(pipeline.stages[name] for name in stages)
        *_, bare = self._digests(pipeline, stages)
        self._shared = digest([bare, code]) if code else bare
        self.is_finer = bool(code) or any(self._pronunciations.values())
        """Whether it tells apart more than the earlier releases' fingerprints can."""

    def fingerprint(self, body: dict[str, Any], speaker: Any, seed: int | None) -> str:
        return f"2-{digest([self._shared, body, speaker, seed])}"

    def pronunciations(self, text: str) -> Pronunciations:
        return held_by(text, self._pronunciations) if self._rewrites else {}

    def earlier_of_format_2(
        self, body: dict[str, Any], speaker: Any, seed: int | None
    ) -> list[str]:
        """What was written for the same result: with today's pronunciations, then with none."""
        return [f"2-{digest([shared, body, speaker, seed])}" for shared in self._format_2]

    def earlier_of_format_1(
        self, body: dict[str, Any], voice: VoiceRequest, seed: int | None
    ) -> list[str]:
        if (pipeline := self._earlier()) is None:
            return []
        speaker = pipeline.voices.get(voice.name or "", voice.name) or pipeline.voice
        more = voice.model_dump(exclude={"name"}, exclude_defaults=True)
        given = [speaker, more] if more else speaker
        return [digest([shared, body, given, seed]) for shared in self._format_1]

    @cached_property
    def _format_2(self) -> list[str]:
        return list(self._digests(self._pipeline, self._stages))

    @cached_property
    def _format_1(self) -> list[str]:
        pipeline = self._earlier()
        return list(self._digests(pipeline, pipeline.stages)) if pipeline else []

    def _digests(self, pipeline: Pipeline, names: Iterable[str]) -> Iterator[str]:
        """Of the stages as they are, with `pronunciations: {}`, and without that key."""
        stages = {name: pipeline.stages[name] for name in names}
        yield digest([{name: _stage(stage) for name, stage in stages.items()}, self._flags])
        empty: dict[str, Any]
        for empty in ({"pronunciations": {}}, {}):
            for name in stages.keys() & self._pronunciations:
                given = stages[name].input
                args = {k: v for k, v in given.processor_args.items() if k != "pronunciations"}
                given = given.model_copy(update={"processor_args": args | empty})
                stages[name] = stages[name].model_copy(update={"input": given})
            yield digest([{name: _stage(stage) for name, stage in stages.items()}, self._flags])


def recipes(
    settings: Settings, pipeline: Pipeline, earlier: Earlier
) -> Callable[[VoiceRequest], tuple[Recipe, Any]]:
    """For each voice, its recipe, and what stands for the voice in a fingerprint."""
    routes, earlier = Routes(pipeline), cache(earlier)
    voices = VoiceRegistry(pipeline, routes.branches)
    of_stages = cache(lambda stages: Recipe(settings, pipeline, stages, earlier))

    @cache
    def content(source: Source, flagged: bool) -> str | None:
        try:
            return _stand_in(source.read(pipeline.limits.max_voice_bytes + 1))
        except InvalidRequest as error:
            if flagged:
                raise ConfigError(f"--voice: {error}") from None
            return None  # that prompt will fail, and say why

    @cache
    def of_voice(voice: VoiceRequest) -> tuple[Recipe, Any]:
        choice, speaker = voices.resolve(voice), voices.locate(voice.name)[1]
        recipe = of_stages(frozenset(stages_for(choice, settings, routes)))
        if choice.source is None and choice.value == Voice():
            return recipe, speaker
        flagged = voice.name is not None and voice.name == settings.voice
        file = choice.source and content(choice.source, flagged)
        given = msgspec.structs.asdict(choice.value).items()
        return recipe, [speaker, file, {k: v for k, v in given if v != getattr(Voice(), k)}]

    return of_voice


def _stage(stage: Stage) -> dict[str, Any]:
    if stage.engine in BUILT_IN:
        args = {key: v for key, v in stage.engine_args.items() if key not in _SPEED_ONLY_ARGS}
        stage = stage.model_copy(update={"engine_args": args})
    return stage.model_dump(exclude=_SPEED_ONLY, exclude_defaults=True)


def _flags(settings: Settings) -> dict[str, Any]:
    """A later flag must be left out while it has its default, or every fingerprint changes."""
    flags = asdict(settings) | {"voice": None, "seed": None}
    del flags["manner"], flags["speed"]  # they count with each prompt
    return {k: v for k, v in flags.items() if k not in _LATER_FLAGS or v != getattr(Settings, k)}


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=_stand_in)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _stand_in(value: Any) -> str:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else repr(value)
