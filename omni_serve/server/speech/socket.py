"""WebSocket /v1/audio/speech/stream: text in as it is written, and speech out."""

import asyncio
import secrets
import time
from contextlib import closing
from typing import Any

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_serve.errors import InvalidRequest
from omni_serve.server import sockets
from omni_serve.server.openai.voice_fields import voice_of
from omni_serve.server.pace import Pace
from omni_serve.server.parsing import check_json, most_chars, read_json
from omni_serve.server.service import Service
from omni_serve.server.sound import Sound
from omni_serve.server.speech.bodies import MESSAGES, Config, Text
from omni_serve.server.speech.utterance import Utterance, error_message
from omni_serve.voices.request import VoiceRequest

_MESSAGE_BYTES = 64
"""What a waiting message counts for, besides its own length."""


async def speech_socket(socket: WebSocket) -> None:
    service: Service = socket.app.state.service
    id = f"sess_{secrets.token_hex(12)}"
    try:
        sockets.admit(socket, service)
    except Exception as error:
        return await sockets.deny(socket, id, error)
    session = _Session(socket, service, id)
    with sockets.counted(socket, id, service):
        await sockets.converse(socket, service, session.read, session.work, finish=session.finish)


class _Session:
    """It reads ahead of its work: behind unread text, a hang-up or a pong would go unseen."""

    def __init__(self, socket: WebSocket, service: Service, id: str) -> None:
        self._socket, self._service, self._id = socket, service, id
        self._limits = service.omni.pipeline.limits
        self._inbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._waiting_bytes = 0
        self._changed = asyncio.Condition()
        self._setting: tuple[Config, VoiceRequest] | None = None
        self._utterance: Utterance | None = None
        self._utterances = 0
        self._played_at = 0.0
        """When a client that plays the audio will have come to its end."""

    async def read(self) -> None:
        pace = Pace()
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            data = sockets.event_of(message) or b""
            self._waiting_bytes += len(data) + _MESSAGE_BYTES
            self._inbox.put_nowait(data)
            async with self._changed:
                await self._changed.wait_for(self._has_room)
            await pace.rest()

    async def work(self) -> None:
        pace, goes_on = Pace(), True
        while goes_on and (data := await self._next()) is not None:
            try:
                goes_on = await self._handle(data)
            except WebSocketDisconnect:
                raise
            except Exception as error:
                await self._send(error_message(error, self._id))
            self._waiting_bytes -= len(data) + _MESSAGE_BYTES
            async with self._changed:
                self._changed.notify_all()
            await pace.rest()
        await self._socket.close()

    async def finish(self) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: not (self._utterance or self._waiting_bytes))

    def _has_room(self) -> bool:
        return self._waiting_bytes < 4 * most_chars(self._limits)

    async def _next(self) -> bytes | None:
        """Between utterances, a session may rest for as long as it answers pings."""
        limit, rests = self._limits.slow_client_seconds, self._setting and not self._utterance
        playing = max(0.0, self._played_at - time.monotonic())
        try:
            async with asyncio.timeout(None if rests else playing + limit):
                return await self._inbox.get()
        except TimeoutError:
            late = InvalidRequest(f"no message came for {limit:g} s (limits.slow_client_seconds)")
            await self._send(error_message(late, self._id))
            return None

    async def _handle(self, data: bytes) -> bool:
        """Returns whether the session goes on."""
        message = await self._parse(data)
        if message.type == "session.close":
            return False
        if isinstance(message, Config):
            await self._configure(message)
            return True
        if self._setting is None:
            raise InvalidRequest("send session.config first", "type")
        if self._utterance is None:
            config, voice = self._setting
            index, self._utterances = self._utterances, self._utterances + 1
            self._utterance = Utterance(config, voice, self._service, self._id, index, self._send)
        utterance, before = self._utterance, self._utterance.seconds
        if isinstance(message, Text):
            await utterance.add(message.text)
            self._played_at = max(self._played_at, time.monotonic()) + utterance.seconds - before
        else:
            self._utterance = None
            await utterance.finish()
        return True

    async def _parse(self, data: bytes) -> Any:
        if not data:
            raise InvalidRequest("send each message as JSON in a text frame")
        value = await read_json(data, self._limits)
        check_json(value, self._limits)
        kind = value.get("type") if isinstance(value, dict) else None
        if not isinstance(kind, str) or kind not in MESSAGES:
            raise InvalidRequest(f"a message's type is one of {', '.join(MESSAGES)}", "type")
        return MESSAGES[kind].checked(value)

    async def _configure(self, config: Config) -> None:
        if self._utterance:
            raise InvalidRequest("send input.done before another session.config", "type")
        with closing(Sound(config.response_format, config.sample_rate)):  # It checks the two.
            self._setting = config, await voice_of(config, self._service)

    async def _send(self, message: dict[str, Any] | bytes) -> None:
        try:
            if isinstance(message, bytes):
                await self._socket.send_bytes(message)
            else:
                await self._socket.send_text(msgspec.json.encode(message).decode())
        except (RuntimeError, OSError):  # What Starlette and uvicorn raise after a close frame.
            raise WebSocketDisconnect from None
