"""Wyoming's text to speech, for a whole text or for one that arrives in chunks."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import aclosing
from typing import Literal

import msgspec
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.event import Event
from wyoming.tts import SynthesizeStopped

from omni_serve.errors import InvalidRequest
from omni_serve.server.encoding import AsyncEncoder, encode_stream
from omni_serve.server.openai.speech import log_warning_count
from omni_serve.server.service import Service
from omni_serve.server.warnings import Warnings
from omni_serve.server.wyoming.connection import WyomingConnection, validate
from omni_serve.server.wyoming.info import UNNAMED_VOICE, offered_voices
from omni_serve.types.catalog import CatalogVoice, best_for_language
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.voices.request import VoiceRequest

_AUDIO_START = AudioStart(rate=SAMPLE_RATE, width=2, channels=1)


class _SynthesizeVoice(msgspec.Struct):
    name: str | None = None
    language: str | None = None
    speaker: str | None = None


class _SynthesizeOptions(msgspec.Struct):
    voice: _SynthesizeVoice | None = None
    text_format: Literal["text", "ssml"] | None = None


class _SynthesizeText(msgspec.Struct):
    text: str


class Synthesis:
    """One request, which begins with a `synthesize` or a `synthesize-start` event."""

    def __init__(
        self, first_event: Event, connection: WyomingConnection, service: Service, request_id: str
    ) -> None:
        self._first_event = first_event
        self._connection = connection
        self._omni = service.omni
        self._request_id = request_id
        options = validate(first_event.data, _SynthesizeOptions, first_event.type)
        self._voice = _choose_voice(options.voice or _SynthesizeVoice(), service)
        self._is_ssml = options.text_format == "ssml"

    async def run(self) -> None:
        """Speak the text. An assistant may have nothing to say, so an empty text is no error."""
        if self._first_event.type == "synthesize":
            self._connection.answer_pings_meanwhile()
            text = _text_of(self._first_event)
            if text.strip():
                await self._speak(text)
            else:
                await self._say_nothing()
            return

        async for chunk in self._read_chunks(with_timeout=True):
            if chunk.strip():
                await self._speak(self._text_from(chunk))
                break
        else:
            await self._say_nothing()
        await self._connection.write(SynthesizeStopped())

    async def _text_from(self, first_chunk: str) -> AsyncIterator[str]:
        yield first_chunk
        # The running request bounds the client's pauses, and allows for audio yet to be played.
        async for chunk in self._read_chunks(with_timeout=False):
            yield chunk

    async def _read_chunks(self, with_timeout: bool) -> AsyncIterator[str]:
        while True:
            event = await self._connection.read(with_timeout)
            if event.type == "synthesize-stop":
                self._connection.answer_pings_meanwhile()
                return
            # Home Assistant also repeats the whole text as `synthesize`, for older servers.
            if event.type == "synthesize-chunk":
                yield _text_of(event)

    async def _speak(self, text: str | AsyncIterable[str]) -> None:
        stream = self._omni.stream(
            text,
            verbatim=True,
            modalities=["audio"],
            voice=self._voice,
            # Declaring SSML is the protocol's only way to allow a change of voice.
            allow_voice_tags="listed" if self._is_ssml else False,
            request_id=self._request_id,
        )
        warnings = Warnings()
        started = False
        async with aclosing(encode_stream(stream, AsyncEncoder("pcm"), warnings)) as encoded_deltas:
            async for encoded in encoded_deltas:
                # `audio-start` waits for audio, so that an early error comes in its place.
                if not started and (encoded.audio or encoded.last):
                    await self._connection.write(_AUDIO_START)
                    started = True
                if encoded.audio:
                    chunk = AudioChunk(rate=SAMPLE_RATE, width=2, channels=1, audio=encoded.audio)
                    await self._connection.write(chunk)
        log_warning_count(self._request_id, warnings, stream.finish_reason)
        await self._connection.write(AudioStop())

    async def _say_nothing(self) -> None:
        await self._connection.write(_AUDIO_START)
        await self._connection.write(AudioStop())


def _text_of(event: Event) -> str:
    return validate(event.data, _SynthesizeText, event.type).text


def _choose_voice(requested: _SynthesizeVoice, service: Service) -> str | None:
    """Return the voice of the requested name, or else one in the requested language."""
    name = requested.name or None
    if name is None and requested.language:
        name = _voice_for_language(requested.language, service)
    if name == UNNAMED_VOICE and name not in service.omni.voices:
        name = None

    voice = service.voice(name, "voice")
    if requested.speaker:
        return service.omni.voice_registry.with_speaker(voice, requested.speaker, "voice")
    return voice


def _voice_for_language(tag: str, service: Service) -> str:
    """Prefer a voice from the tag's region, and then the pipeline's default voice."""
    registry = service.omni.voice_registry
    default = registry.resolve(VoiceRequest())

    def is_other_than_default(voice: CatalogVoice) -> bool:
        return registry.resolve(VoiceRequest(name=voice.id)) != default

    default_first = sorted(offered_voices(service), key=is_other_than_default)
    name = best_for_language(default_first, tag)
    if name is None:
        raise InvalidRequest(f"no voice speaks {tag[:40]!r}", "voice")
    return name
