"""WebSocket /v1/audio/speech/stream: text comes in as it is written, and speech goes out."""

import asyncio
import secrets
import time
from typing import Literal

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_serve.errors import InvalidRequest
from omni_serve.server import sockets
from omni_serve.server.encoding import AsyncEncoder
from omni_serve.server.openai.voice_fields import voice_request_of
from omni_serve.server.parsing import check_json, max_json_chars, read_json
from omni_serve.server.schemas import Body
from omni_serve.server.service import Service
from omni_serve.server.speech.utterance import (
    ServerMessage,
    SocketUtterance,
    SpeechSessionConfig,
    error_message,
)
from omni_serve.server.throttle import LoopThrottle
from omni_serve.voices.request import VoiceRequest

_MESSAGE_OVERHEAD_BYTES = 64
"""What a queued message counts for, besides its own length."""


class _InputText(Body):
    type: Literal["input.text"]
    text: str


class _InputDone(Body):
    type: Literal["input.done"]


class _SessionClose(Body):
    type: Literal["session.close"]


_CLIENT_MESSAGES: dict[str, type[Body]] = {
    "session.config": SpeechSessionConfig,
    "input.text": _InputText,
    "input.done": _InputDone,
    "session.close": _SessionClose,
}


async def speech_socket(socket: WebSocket) -> None:
    service: Service = socket.app.state.service
    session_id = f"sess_{secrets.token_hex(12)}"
    try:
        sockets.check_handshake(socket, service)
    except Exception as error:
        await sockets.refuse_handshake(socket, session_id, error)
        return
    session = _SpeechSession(socket, service, session_id)
    with sockets.track_session(socket, session_id, service, "speech"):
        loops = (session.receive_loop, session.handle_loop)
        await sockets.run_session(socket, service, *loops, finish=session.wait_until_idle)


class _SpeechSession:
    """One connection, with a loop that receives messages and another that handles them.

    Receiving runs ahead, because a hang-up or a pong would go unseen behind unread text.
    """

    def __init__(self, socket: WebSocket, service: Service, session_id: str) -> None:
        self._socket = socket
        self._service = service
        self._session_id = session_id
        self._limits = service.omni.pipeline.limits
        self._queue: asyncio.Queue[bytes] = asyncio.Queue()
        self._queued_bytes = 0
        self._message_handled = asyncio.Condition()
        self._config: SpeechSessionConfig | None = None
        self._voice = VoiceRequest()
        self._utterance: SocketUtterance | None = None
        self._num_utterances = 0
        self._playback_ends_at = 0.0
        """When a client that plays the audio will have come to its end."""

    async def receive_loop(self) -> None:
        pace = LoopThrottle()
        while True:
            message = await self._socket.receive()
            if message["type"] != "websocket.receive":
                return
            data = sockets.frame_text(message) or b""
            self._queued_bytes += len(data) + _MESSAGE_OVERHEAD_BYTES
            self._queue.put_nowait(data)
            async with self._message_handled:
                await self._message_handled.wait_for(self._queue_has_room)
            await pace.rest()

    async def handle_loop(self) -> None:
        pace = LoopThrottle()
        is_open = True
        while is_open:
            data = await self._next_message()
            if data is None:
                break
            try:
                is_open = await self._handle(await self._parse(data))
            except WebSocketDisconnect:
                raise
            except Exception as error:
                await self._send(error_message(error, self._session_id))
            self._queued_bytes -= len(data) + _MESSAGE_OVERHEAD_BYTES
            async with self._message_handled:
                self._message_handled.notify_all()
            await pace.rest()
        await self._socket.close()

    async def wait_until_idle(self) -> None:
        async with self._message_handled:
            await self._message_handled.wait_for(self._is_idle)

    def _is_idle(self) -> bool:
        return self._utterance is None and self._queued_bytes == 0

    def _queue_has_room(self) -> bool:
        return self._queued_bytes < 4 * max_json_chars(self._limits)

    async def _next_message(self) -> bytes | None:
        """Return the next message, or tell a client that is too slow so and return None."""
        if self._config and self._utterance is None:
            # Between utterances, a session may rest for as long as it answers pings.
            return await self._queue.get()
        limit = self._limits.slow_client_seconds
        seconds_to_play = max(0.0, self._playback_ends_at - time.monotonic())
        try:
            async with asyncio.timeout(seconds_to_play + limit):
                return await self._queue.get()
        except TimeoutError:
            late = InvalidRequest(f"no message came for {limit:g} s (limits.slow_client_seconds)")
            await self._send(error_message(late, self._session_id))
            return None

    async def _parse(self, data: bytes) -> Body:
        if not data:
            raise InvalidRequest("send each message as JSON in a text frame")
        value = await read_json(data, self._limits)
        check_json(value, self._limits)
        kind = value.get("type") if isinstance(value, dict) else None
        if not isinstance(kind, str) or kind not in _CLIENT_MESSAGES:
            known = ", ".join(_CLIENT_MESSAGES)
            raise InvalidRequest(f"a message's type is one of {known}", "type")
        return _CLIENT_MESSAGES[kind].checked(value)

    async def _handle(self, message: Body) -> bool:
        """Act on a message, and return whether the session stays open."""
        if isinstance(message, _SessionClose):
            return False
        if isinstance(message, SpeechSessionConfig):
            await self._configure(message)
        elif isinstance(message, _InputText):
            await self._add_text(message.text)
        else:
            utterance = self._current_utterance()
            self._utterance = None
            await utterance.finish()
        return True

    async def _configure(self, config: SpeechSessionConfig) -> None:
        if self._utterance:
            raise InvalidRequest("send input.done before another session.config", "type")
        AsyncEncoder(config.response_format, config.sample_rate)  # This checks the two.
        self._voice = await voice_request_of(config, self._service)
        self._config = config

    async def _add_text(self, text: str) -> None:
        utterance = self._current_utterance()
        seconds_before = utterance.audio_seconds
        await utterance.add(text)
        new_seconds = utterance.audio_seconds - seconds_before
        self._playback_ends_at = max(self._playback_ends_at, time.monotonic()) + new_seconds

    def _current_utterance(self) -> SocketUtterance:
        """Return the open utterance, and begin one if there is none."""
        if self._config is None:
            raise InvalidRequest("send session.config first", "type")
        if self._utterance is None:
            self._utterance = SocketUtterance(
                self._config,
                self._voice,
                self._service,
                self._session_id,
                self._num_utterances,
                self._send,
            )
            self._num_utterances += 1
        return self._utterance

    async def _send(self, message: ServerMessage) -> None:
        try:
            if isinstance(message, bytes):
                await self._socket.send_bytes(message)
            else:
                await self._socket.send_text(msgspec.json.encode(message).decode())
        except (RuntimeError, OSError):  # Starlette and uvicorn raise these after a close frame.
            raise WebSocketDisconnect from None
