"""Adds voices to the pipeline's folder, once they have proved usable, and removes them."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from omni_serve.client.recordings import Listener, Recordings
from omni_serve.client.stream import Stream
from omni_serve.config.schema import Pipeline
from omni_serve.engines import Abilities
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.pipeline.plugins import load_engine
from omni_serve.types.voice import Voice
from omni_serve.voices.entry import VoiceMetadata
from omni_serve.voices.registry import ResolvedVoice, VoiceRegistry, spelt_as
from omni_serve.voices.request import Inline, VoiceRequest
from omni_serve.voices.store import StoredVoice, VoiceStore, folded


class Library:
    def __init__(
        self,
        pipeline: Pipeline,
        voices: VoiceRegistry,
        speak: Callable[[ResolvedVoice], Stream],
        listener: Callable[[bool], Listener | None],
    ) -> None:
        """`speak` starts a short text. `listener` is given whether someone waits for it."""
        self._pipeline, self._voices = pipeline, voices
        self._speak, self._listener = speak, listener
        self._recordings = Recordings(pipeline.limits)

    @property
    def kinds(self) -> frozenset[str]:
        """What the pipeline takes of `Abilities.voice_kinds`."""
        return self._voices.kinds

    @property
    def advice(self) -> str:
        return self._voices.advice

    @property
    def stored(self) -> list[StoredVoice]:
        """Also those that only another pipeline can speak with."""
        return list(self._voices.store.voices.values()) if self._voices.store else []

    @property
    def abilities(self) -> Mapping[str, Abilities]:
        """By stage."""
        return self._voices.loaded

    @property
    def hearing_options(self) -> frozenset[str]:
        """The listener's."""
        listener = self._pipeline.tasks.transcribe or ""
        return self._voices.loaded.get(listener, Abilities()).hearing_options

    def language_of(self, voice: str | None) -> str | None:
        """Such as "de", if an engine of the voice's branch can tell."""
        branch, name = self._voices.locate(voice)
        name = name or next(iter(self._voices.abilities(branch).voices), "")
        for stage in (self._pipeline.stages[n] for n in (branch.stages if branch else ())):
            with contextlib.suppress(ConfigError):  # A request for that voice gets the cause.
                if language := load_engine(stage.engine).language_of_voice(stage, name):
                    return language
        return None

    def takes_instructions(self, spec: VoiceRequest) -> bool:
        """Whether the branch that would speak, were they added, takes a description."""
        choice = self._voices.resolve(spec.model_copy(update={"instructions": "any"}))
        return "description" in self._voices.abilities(choice.branch).voice_kinds

    def languages(self, spec: VoiceRequest) -> tuple[str, ...]:
        """Those that the branch of this voice takes."""
        able = self._voices.abilities(self._voices.resolve(spec).branch)
        return (*able.languages, *able.pronounces)

    def talker_samples(self, voice: str | None) -> bool:
        return self._voices.talker_samples(self._voices.locate(voice)[0])

    def blend(self, name: str) -> str | None:
        return self._voices.blend(name)

    async def value(self, choice: ResolvedVoice, live: bool) -> Voice:
        return await self._recordings.value(choice, self._listener(live))

    async def check_configured(self) -> None:
        """The files that the YAML names must be usable, for the stages that run."""
        pipeline, voices = self._pipeline, self._voices
        for name in (None, *(name for name in pipeline.voices if name not in voices.left_out)):
            choice = voices.resolve(VoiceRequest(name=name))
            speakers = [choice.branch.name] if choice.branch else pipeline.giving("audio")
            if choice.source and all(stage in voices.loaded for stage in speakers):
                try:
                    await self._recordings.value(
                        voices.choose(VoiceRequest(name=name)), None, "voice"
                    )
                except InvalidRequest as error:
                    key = f"voices.{name}" if name else "voice"
                    cause = str(error).removeprefix("voice: ")
                    raise ConfigError(f"{key}: {choice.label}: {cause}") from None

    def store(self) -> VoiceStore:
        if self._voices.store is None:
            raise InvalidRequest("this server stores no voices; start it with --voices-dir DIR")
        return self._voices.store

    async def add(self, facts: VoiceMetadata, data: bytes | None) -> StoredVoice:
        store, most = self.store(), self._pipeline.limits.max_voices
        if folded(facts.name) in map(folded, self._voices.presets) and not self._awaited(facts):
            message = f"{facts.name!r} is one of the pipeline's own voices; choose another name"
            raise InvalidRequest(message, "name")
        store.place(facts.name, most)
        facts = await self._proved(facts, data)
        return await asyncio.to_thread(store.put, facts, data, most)

    async def delete(self, name: str) -> StoredVoice | None:
        store = self.store()
        if not store.get(name) and folded(name) in map(folded, self._voices.presets):
            raise InvalidRequest(f"{name!r} is one of the pipeline's own voices", "name")
        return await asyncio.to_thread(store.delete, name)

    def _awaited(self, facts: VoiceMetadata) -> bool:
        """Whether the YAML refers to a stored voice of this name, which is yet to come."""
        try:
            self._voices.choose(VoiceRequest(name=facts.name), speaks=False)
        except InvalidRequest:
            return folded(facts.name) not in map(folded, self._pipeline.voices)
        return False

    async def _proved(self, facts: VoiceMetadata, data: bytes | None) -> VoiceMetadata:
        """With any transcript that the listener made."""
        voices = self._voices
        if facts.kind == "description":
            voices.choose(VoiceRequest(instructions=facts.prompt))
        elif facts.kind == "recording":
            choice = voices.choose(VoiceRequest(ref_audio=data, ref_text=facts.ref_text))
            value = await self._recordings.value(choice, self._listener(True), "audio_sample")
            return replace(facts, ref_text=value.transcript)
        else:
            facts = replace(facts, voice=facts.voice and self._of_presets(facts.voice))
            choice = voices.choose(VoiceRequest(name=facts.voice), speaks=data is None)
            if data is not None:
                choice = voices.with_file(choice, "embedding", Inline(data))
            # Only the engine can tell.
            async with self._speak(choice) as stream:
                await anext(stream, None)
        return facts

    def _of_presets(self, voice: str) -> str:
        """Engines load a voice from any path, so a client may combine only those on offer."""
        presets = self._voices.presets
        if (known := spelt_as(voice.strip(), presets)) not in presets:
            if blend := self.blend(voice):
                return blend
            raise InvalidRequest(f"unknown voice {known[:100]!r}; {self.advice}", "voice")
        own = self._pipeline.voices.get(known, known) or self._voices.choose(VoiceRequest()).name
        if own is None or "/" in own:
            raise InvalidRequest(f"the voice {known!r} cannot be given another name", "voice")
        return own
