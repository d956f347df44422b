"""Adds clients' voices to the store, once they have proved usable, and deletes them."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from cachetools import FIFOCache
from msgspec.structs import replace

from omni_serve.errors import InvalidRequest
from omni_serve.types.voice import Voice
from omni_serve.voices.registry import ResolvedVoice, VoiceRegistry, spelt_as
from omni_serve.voices.request import VoiceRequest
from omni_serve.voices.store import StoredVoice, VoiceMetadata, VoiceStore, normalize_name

_MAX_DRAFTS = 16
_DRAFT_SECONDS = 60


@dataclass(frozen=True)
class CheckedVoice:
    """An upload that the pipeline can speak with, and that is not stored yet."""

    metadata: VoiceMetadata
    data: bytes | None
    overwrite: bool


class VoiceUploads:
    """The rules for changing the store of a running pipeline."""

    def __init__(
        self,
        registry: VoiceRegistry,
        load_voice: Callable[[ResolvedVoice, str], Awaitable[Voice]],
        try_voice: Callable[[ResolvedVoice], Awaitable[None]],
    ) -> None:
        """`load_voice` decodes and transcribes a recording. `try_voice` speaks a short text."""
        self._registry = registry
        self._load_voice = load_voice
        self._try_voice = try_voice
        self._drafts: FIFOCache[str, CheckedVoice] = FIFOCache(_MAX_DRAFTS)

    def require_store(self) -> VoiceStore:
        """Return the store, or raise InvalidRequest if the pipeline has none."""
        if self._registry.store is None:
            raise InvalidRequest("this server stores no voices; start it with --voices-dir DIR")
        return self._registry.store

    async def check(
        self, metadata: VoiceMetadata, data: bytes | None, *, overwrite: bool = False
    ) -> CheckedVoice:
        """Check an upload. Raises VoiceExists for a taken name, unless `overwrite`."""
        store = self.require_store()
        max_voices = self._registry.pipeline.limits.max_voices
        name = metadata.name
        is_free = self._registry.lacks_preset_for(name.lower()) or not self._is_preset(name)
        if not is_free and not self._is_awaited_by_yaml(name):
            message = f"{name!r} is one of the pipeline's own voices; choose another name"
            raise InvalidRequest(message, "name")
        store.check_put(name, max_voices=max_voices, overwrite=overwrite)
        metadata = await self._verify(metadata, data)
        return CheckedVoice(metadata, data, overwrite)

    async def put(self, voice: CheckedVoice) -> StoredVoice:
        """Store a voice. Raises VoiceExists if its name has been taken since it was checked."""
        return await asyncio.to_thread(
            self.require_store().put,
            voice.metadata,
            voice.data,
            max_voices=self._registry.pipeline.limits.max_voices,
            overwrite=voice.overwrite,
        )

    def hold_draft(self, voice: CheckedVoice) -> str:
        """Keep a voice in memory for a minute, and return the id by which `take_draft` finds it.

        A client that breaks off an upload cannot know whether all of it had arrived. If the upload
        is a draft, that does not matter: the store changes only when the client confirms it.
        """
        draft_id = secrets.token_hex(16)
        self._drafts[draft_id] = voice
        asyncio.get_running_loop().call_later(_DRAFT_SECONDS, self.take_draft, draft_id)
        return draft_id

    def take_draft(self, draft_id: str) -> CheckedVoice | None:
        """Return a draft and forget it. None if it is not held, or no longer."""
        return self._drafts.pop(draft_id, None)

    async def delete(self, name: str) -> StoredVoice | None:
        """Delete a stored voice, and return it if there was one."""
        store = self.require_store()
        if not store.find(name) and self._is_preset(name):
            raise InvalidRequest(f"{name!r} is one of the pipeline's own voices", "name")
        return await asyncio.to_thread(store.delete, name)

    def _is_preset(self, name: str) -> bool:
        return normalize_name(name) in map(normalize_name, self._registry.presets)

    def _is_awaited_by_yaml(self, name: str) -> bool:
        """Whether a preset is only the YAML's reference to a voice that is yet to be stored."""
        if normalize_name(name) in map(normalize_name, self._registry.pipeline.voices):
            return False
        try:
            self._registry.validate(VoiceRequest(name=name), speaks=False)
        except InvalidRequest:
            return True
        return False

    async def _verify(self, metadata: VoiceMetadata, data: bytes | None) -> VoiceMetadata:
        """Refuse a voice that the pipeline cannot speak with. Returns the metadata to store."""
        registry = self._registry
        if metadata.kind == "description":
            registry.validate(VoiceRequest(instructions=metadata.prompt))
            return metadata
        if metadata.kind == "recording":
            voice = registry.validate(VoiceRequest(ref_audio=data, ref_text=metadata.ref_text))
            value = await self._load_voice(voice, "audio_sample")
            return replace(metadata, ref_text=value.transcript)

        # Only the engine can tell whether an embedding or a blend is usable.
        if metadata.voice:
            metadata = replace(metadata, voice=self._engine_name_of_preset(metadata.voice))
        voice = registry.validate(VoiceRequest(name=metadata.voice), speaks=data is None)
        if data is not None:
            voice = registry.with_embedding(voice, data)
        await self._try_voice(voice)
        return metadata

    def _engine_name_of_preset(self, name: str) -> str:
        """Engines load a voice from any path, so an upload may refer only to voices on offer."""
        registry = self._registry
        presets = registry.presets
        preset = spelt_as(name.strip(), presets)
        if preset not in presets:
            blend = registry.blend(name)
            if blend is None:
                raise InvalidRequest(f"unknown voice {preset[:100]!r}; {registry.advice}", "voice")
            return blend
        engine_name = registry.pipeline.voices.get(preset, preset)
        if not engine_name:  # The YAML maps this name to the default voice.
            engine_name = registry.validate(VoiceRequest()).name
        if engine_name is None or "/" in engine_name:
            raise InvalidRequest(f"the voice {preset!r} cannot be given another name", "voice")
        return engine_name
