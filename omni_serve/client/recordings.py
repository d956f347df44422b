"""Reads, decodes and transcribes a voice's file: off the event loop, and once for its content."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

from cachetools import LRUCache
from msgspec.structs import replace

from omni_serve.audio.reference import decode_reference
from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.types.results import Transcript
from omni_serve.types.voice import Voice
from omni_serve.voices.registry import ResolvedVoice
from omni_serve.voices.request import MAX_CHARS, Source

Listener = Callable[[bytes], Awaitable[Transcript]]


class Recordings:
    def __init__(self, limits: Limits) -> None:
        self._most = limits.max_voice_bytes
        self._samples: LRUCache[bytes, bytes] = LRUCache(128 << 20, getsizeof=len)
        self._transcripts: LRUCache[bytes, str] = LRUCache(1024)
        self._locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        # Not the loop's own threads, which listeners' encoders wait for.
        self._decoder = ThreadPoolExecutor(1, "recording")

    async def value(
        self, choice: ResolvedVoice, listener: Listener | None, param: str = ""
    ) -> Voice:
        """The choice's value, complete."""
        if choice.source is None:
            return choice.value
        param = param or ("voice" if choice.label else "ref_audio")
        data, digest = await asyncio.to_thread(self._read, choice.source, param)
        if choice.kind == "embedding":
            return replace(choice.value, embedding=data)

        async def decode() -> bytes:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._decoder, decode_reference, data, param)

        value = replace(choice.value, recording=await self._once(self._samples, digest, decode))
        if not (listener and choice.untranscribed):
            return value

        async def hear() -> str:
            return (await listener(data)).text.strip()[:MAX_CHARS]

        return replace(value, transcript=await self._once(self._transcripts, digest, hear) or None)

    def _read(self, source: Source, param: str) -> tuple[bytes, bytes]:
        data = source.read(self._most + 1)
        if not 0 < len(data) <= self._most:
            cause = f"over {self._most} bytes (limits.max_voice_bytes)" if data else "empty"
            raise InvalidRequest(f"{param}: the file is {cause}", param)
        return data, hashlib.sha256(data).digest()

    async def _once(
        self, cache: LRUCache[bytes, Any], digest: bytes, make: Callable[[], Awaitable[Any]]
    ) -> Any:
        """If the request that is making it ends, the next one that waits for it takes over."""
        if digest not in cache:
            async with self._locks.setdefault(digest, asyncio.Lock()):
                if digest not in cache:
                    cache[digest] = await make()
        return cache[digest]
