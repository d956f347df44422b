"""Checks the items that a client sends, and decodes their media."""

import asyncio
from collections.abc import Sequence

from omni_serve.audio.encode import wav
from omni_serve.errors import InvalidRequest
from omni_serve.server.media import Media
from omni_serve.server.parsing import from_base64
from omni_serve.server.realtime import events, microphone
from omni_serve.server.realtime.conversation import Item, Part
from omni_serve.server.realtime.events import Refused, new_id
from omni_serve.server.service import Service
from omni_serve.vad.silero import RATE

_DECODED_SECONDS = 10
_CONTENT = {
    "system": ("input_text",),
    "user": ("input_text", "input_audio", "input_image"),
    "assistant": ("output_text", "output_audio"),
}


async def audio_bytes(text: str, param: str, service: Service) -> bytes:
    if not service.takes_audio:
        raise InvalidRequest(
            "this pipeline does not take audio input: serve one that listens, as --config voice",
            param,
        )
    return await from_base64(text, param)


def too_long(service: Service, param: str) -> Refused:
    seconds = microphone.longest_ms(service.omni.pipeline.limits) / 1000
    limits = "limits.max_media_seconds, limits.max_media_bytes"
    return Refused("audio_too_long", f"the audio would pass {seconds:g} seconds ({limits})", param)


class Reader:
    """For the items of one event."""

    def __init__(self, service: Service, format: events.Format) -> None:
        self._service, self._format = service, format
        self._media = Media(service.options, service.omni.pipeline.limits)
        self._room = service.omni.pipeline.limits.max_media_bytes

    async def item(self, given: events.NewItem, param: str, earlier: Sequence[Item]) -> Item:
        item = Item(given.id or new_id("item"), given.type)
        if item.id == "root":
            raise InvalidRequest('"root" stands for the start of the conversation', f"{param}.id")
        if isinstance(given, events.Message):
            item.role = given.role
            for index, content in enumerate(given.content):
                item.parts.append(
                    await self._part(content, given.role, f"{param}.content[{index}]")
                )
            return item
        item.call = given.model_dump(exclude={"id", "type"})
        item.call["call_id"] = id = given.call_id or new_id("call")
        calls = (other.call["call_id"] for other in earlier if other.type == "function_call")
        if isinstance(given, events.CallOutput) and id not in calls:
            message = f"no function call has the call_id {id!r}"
            raise Refused("invalid_tool_call_id", message, f"{param}.call_id")
        return item

    async def _part(self, content: events.Content, role: str, param: str) -> Part:
        if content.type not in _CONTENT[role]:
            message = f"a message of the {role} takes {' or '.join(_CONTENT[role])}"
            raise InvalidRequest(message, f"{param}.type")
        if content.type == "input_audio" and content.audio:
            data = await audio_bytes(content.audio, f"{param}.audio", self._service)
            decoder = microphone.Decoder(self._format)
            longest = microphone.longest_ms(self._service.omni.pipeline.limits)
            if 1000 * len(data) > longest * decoder.bytes_per_second:
                raise too_long(self._service, f"{param}.audio")
            self._room -= len(data) * 2 * RATE // decoder.bytes_per_second
            if self._room < 0:
                message = "the audio of these items adds up to more than limits.max_media_bytes"
                raise InvalidRequest(message, f"{param}.audio")
            pcm, size = bytearray(), _DECODED_SECONDS * decoder.bytes_per_second
            for at in range(0, len(data), size):
                pcm += (await asyncio.to_thread(decoder.feed, data[at : at + size])).tobytes()
            return Part(content.type, content.transcript, wav(pcm, RATE))
        field = {"text": "text", "audio": "transcript", "image": "image_url"}[
            content.type.partition("_")[2]
        ]
        if (value := getattr(content, field)) is None:
            raise InvalidRequest(f"{param}.{field} is required", f"{param}.{field}")
        if field != "image_url":
            return Part(content.type, value)
        if "image" not in self._service.omni.prompts:
            raise InvalidRequest(f"{param}: this model does not take image input", param)
        return Part(content.type, data=await self._media.from_url(value, f"{param}.image_url"))
