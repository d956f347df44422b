"""`synthesize`, and its streamed form."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import closing
from typing import Any, Literal

import msgspec
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.event import Event
from wyoming.tts import SynthesizeStopped

from omni_serve.errors import InvalidRequest
from omni_serve.server.errors import log
from omni_serve.server.service import Service
from omni_serve.server.sound import Sound
from omni_serve.server.wyoming.info import languages_of
from omni_serve.server.wyoming.wire import Wire, checked
from omni_serve.types.request import SAMPLE_RATE

_FORM = (SAMPLE_RATE, 2, 1)


class _Voice(msgspec.Struct):
    name: str | None = None
    language: str | None = None
    speaker: str | None = None


class _Start(msgspec.Struct):
    voice: _Voice | None = None
    text_format: Literal["text", "ssml"] | None = None


class _Text(msgspec.Struct):
    text: str


async def synthesize(event: Event, wire: Wire, service: Service, id: str) -> None:
    options = _options(event, service)
    text = checked(event.data, _Text, event.type).text
    await _speak(text if text.strip() else None, options, wire, service, id)


async def synthesize_stream(start: Event, wire: Wire, service: Service, id: str) -> None:
    options = _options(start, service)

    async def pieces(first: str | None) -> AsyncIterator[str]:
        """Once the request runs, it bounds the writer's pauses."""
        if first:
            yield first
        while (event := await wire.read(timed=first is None)).type != "synthesize-stop":
            # Home Assistant also repeats the whole text, as `synthesize`, for older servers.
            if event.type == "synthesize-chunk":
                yield checked(event.data, _Text, event.type).text

    # An assistant may have nothing to say, which is no error here.
    async for first in pieces(None):
        if first.strip():
            await _speak(pieces(first), options, wire, service, id)
            break
    else:
        await _speak(None, options, wire, service, id)
    await wire.write(SynthesizeStopped())


async def _speak(
    text: str | AsyncIterable[str] | None,
    options: dict[str, Any],
    wire: Wire,
    service: Service,
    id: str,
) -> None:
    started, warnings = False, 0
    if text is not None:
        stream = service.omni.stream(
            text, verbatim=True, modalities=["audio"], request_id=id, **options
        )
        with closing(Sound("pcm")) as sound:
            async with stream:
                async for delta in stream:
                    warnings += len(delta.warnings)
                    if delta.audio is None or not len(delta.audio):
                        continue
                    if not started:
                        started = True
                        await wire.write(AudioStart(*_FORM))
                    await wire.write(AudioChunk(*_FORM, await sound.feed(delta.audio)))
        if warnings or stream.finish_reason != "stop":
            log.warning("%s had %d warnings, finish_reason %s", id, warnings, stream.finish_reason)
    if not started:
        await wire.write(AudioStart(*_FORM))
    await wire.write(AudioStop())


def _options(event: Event, service: Service) -> dict[str, Any]:
    """To declare SSML is the protocol's only way to allow a change of voice."""
    start = checked(event.data, _Start, event.type)
    allowance = "listed" if start.text_format == "ssml" else False
    return {"voice": _voice(start.voice or _Voice(), service), "allow_voice_tags": allowance}


def _voice(given: _Voice, service: Service) -> str | None:
    listed = service.omni.voices
    if given.name and (listed or given.name != "default"):
        return service.voice("#".join(filter(None, [given.name, given.speaker])), "voice")
    if given.speaker:
        raise InvalidRequest("a speaker needs the name of its voice", "voice")
    if not given.language:
        return service.voice(None, "voice")
    code = given.language.lower().replace("_", "-").partition("-")[0]
    for name in [None, *listed]:
        if code in languages_of(name, service):
            return service.voice(name, "voice")
    raise InvalidRequest(f"no voice speaks {given.language[:40]!r}", "voice")
