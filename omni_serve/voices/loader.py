"""Reads, decodes and transcribes a voice's file, off the event loop and once for its content."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache
from msgspec.structs import replace

from omni_serve.audio.reference import decode_reference
from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.types.results import Transcript
from omni_serve.types.voice import Voice
from omni_serve.voices.registry import ResolvedVoice
from omni_serve.voices.request import MAX_VOICE_TEXT_CHARS, VoiceFile

Transcriber = Callable[[bytes], Awaitable[Transcript]]
T = TypeVar("T")

_CACHED_SAMPLE_BYTES = 128 << 20
_CACHED_TRANSCRIPTS = 1024


class VoiceLoader:
    """Turns a resolved voice into the `Voice` that an engine receives."""

    def __init__(self, limits: Limits) -> None:
        self._max_bytes = limits.max_voice_bytes
        self._samples: LRUCache[bytes, bytes] = LRUCache(_CACHED_SAMPLE_BYTES, getsizeof=len)
        self._transcripts: LRUCache[bytes, str] = LRUCache(_CACHED_TRANSCRIPTS)
        self._locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        # On the event loop's own threads, decoding would hold up the encoders of live streams.
        self._decoder = ThreadPoolExecutor(1, "recording")

    async def load(self, voice: ResolvedVoice, transcribe: Transcriber | None, param: str) -> Voice:
        """Return the voice's value with its file in it. An unusable file is blamed on `param`."""
        if voice.source is None:
            return voice.value
        data, digest = await asyncio.to_thread(self._read, voice.source, param)
        if voice.kind == "embedding":
            return replace(voice.value, embedding=data)

        async def decode() -> bytes:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._decoder, decode_reference, data, param)

        samples = await self._cached(self._samples, digest, decode)
        value = replace(voice.value, recording=samples)
        if transcribe is None or not voice.untranscribed:
            return value

        async def recognize() -> str:
            transcript = await transcribe(data)
            return transcript.text.strip()[:MAX_VOICE_TEXT_CHARS]

        text = await self._cached(self._transcripts, digest, recognize)
        return replace(value, transcript=text or None)

    def _read(self, source: VoiceFile, param: str) -> tuple[bytes, bytes]:
        """Return the file's content and the hash of that content."""
        data = source.read(self._max_bytes + 1)
        if not data:
            raise InvalidRequest(f"{param}: the file is empty", param)
        if len(data) > self._max_bytes:
            limit = f"{self._max_bytes} bytes (limits.max_voice_bytes)"
            raise InvalidRequest(f"{param}: the file is over {limit}", param)
        return data, hashlib.sha256(data).digest()

    async def _cached(
        self, cache: LRUCache[bytes, T], digest: bytes, compute: Callable[[], Awaitable[T]]
    ) -> T:
        """One request computes a missing value while others wait. If it fails, the next tries."""
        if digest not in cache:
            async with self._locks.setdefault(digest, asyncio.Lock()):
                if digest not in cache:
                    cache[digest] = await compute()
        return cache[digest]
