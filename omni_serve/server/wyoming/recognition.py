"""`transcribe`: a recording in chunks, and then its text."""

import io
import wave
from typing import Annotated, Literal

import msgspec
from wyoming.asr import Transcript
from wyoming.event import Event

from omni_serve.errors import InvalidRequest, Overloaded
from omni_serve.server.service import Service
from omni_serve.server.wyoming.wire import Wire, checked

LONGEST_RECORDINGS = 8
"""All connections together hold no more audio than so many times `limits.max_media_bytes`."""
_HEADER_BYTES = 44


class _Hints(msgspec.Struct):
    language: str | None = None
    transcript_names: list[str] | None = None
    transcript_terms: list[str] | None = None


class _Form(msgspec.Struct):
    channels: Annotated[int, msgspec.Meta(ge=1, le=8)]
    width: Literal[1, 2, 3, 4]
    rate: Annotated[int, msgspec.Meta(ge=1_000, le=384_000)]


class Recognition:
    def __init__(self, service: Service) -> None:
        self._omni, self._limits = service.omni, service.omni.pipeline.limits
        self._held: dict[str, int] = {}

    async def transcribe(self, first: Event, wire: Wire, id: str) -> None:
        """`transcribe` is optional, so a request may begin with its audio."""
        if not self._omni.pipeline.tasks.transcribe:
            raise InvalidRequest("this pipeline has no listener; --config voice has one")
        hints = checked(first.data if first.type == "transcribe" else {}, _Hints, first.type)
        # Whisper keeps the end of a prompt, and names come before terms.
        prompt = ", ".join([*(hints.transcript_terms or ()), *(hints.transcript_names or ())])
        try:
            if (file := await self._record(first, wire, id)) is None:
                return await wire.write(Transcript(""))
            heard = await self._omni.transcribe(
                file, language=hints.language, prompt=prompt, request_id=id
            )
        finally:
            self._held.pop(id, None)
        await wire.write(Transcript(heard.text, language=heard.language))

    async def _record(self, event: Event, wire: Wire, id: str) -> bytes | None:
        samples, form = bytearray(), None
        while event.type != "audio-stop":
            if event.type == "audio-chunk":
                own = checked(event.data, _Form, event.type)
                if own != (form := form or own):
                    raise InvalidRequest("the audio's rate, width or channels changed")
                samples += event.payload or b""
                self._held[id] = len(samples)
                self._check(len(samples), form)
            event = await wire.read()
        if not (form and samples):
            return None
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setparams((form.channels, form.width, form.rate, 0, "NONE", ""))
            writer.writeframes(samples)
        return file.getvalue()

    def _check(self, size: int, form: _Form) -> None:
        most, longest = self._limits.max_media_bytes, self._limits.max_media_seconds
        if size + _HEADER_BYTES > most:
            raise InvalidRequest(f"the audio passes {most} bytes (limits.max_media_bytes)")
        if size > longest * form.rate * form.width * form.channels:
            raise InvalidRequest(f"the audio passes {longest:g} s (limits.max_media_seconds)")
        if sum(self._held.values()) > LONGEST_RECORDINGS * most:
            raise Overloaded("the server holds as much audio as it may (limits.max_media_bytes)")
