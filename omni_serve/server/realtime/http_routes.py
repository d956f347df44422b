"""Realtime's HTTP routes: one creates client secrets, and one explains that WebRTC is not here."""

import time
from typing import Any, Literal

from fastapi import Request
from pydantic import Field
from starlette.responses import JSONResponse

from omni_serve.errors import InvalidRequest
from omni_serve.server.client_secrets import ClientSecret, SecretSealer
from omni_serve.server.realtime.events import new_id, refuse_beta_event
from omni_serve.server.realtime.settings import apply_update, initial_settings
from omni_serve.server.schemas import Body
from omni_serve.server.service import Service

MAX_SECRET_CHARS = 60_000
"""With a browser's other headers, this still fits in `connections.MAX_HEAD_BYTES`."""
_PROXY_HEADER_CHARS = 8_000
"""Proxies often refuse a header line of more than 8 KiB."""
_MIN_SAFE_API_KEY_CHARS = 16


class ExpiresAfter(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(default=600, ge=10, le=7200)


class ClientSecretRequest(Body):
    """The body of POST /v1/realtime/client_secrets."""

    expires_after: ExpiresAfter = ExpiresAfter()
    session: dict[str, Any] = Field(default={}, description="As in the event session.update.")


async def create_client_secret(body: ClientSecretRequest, request: Request) -> JSONResponse:
    """Create a short-lived key that opens Realtime sessions with these settings, and no more."""
    service: Service = request.app.state.service
    sealer: SecretSealer = request.app.state.secret_sealer
    refuse_beta_event({"session": body.session})
    settings, warnings = await apply_update(initial_settings(service), body.session, service)

    expires_at = int(time.time()) + body.expires_after.seconds
    voice = settings.audio.output.voice
    assert not isinstance(voice, Body)  # The update has turned an id into a name.
    value = await sealer.seal(ClientSecret(expires_at, body.session, voice))
    if len(value) > MAX_SECRET_CHARS:
        raise InvalidRequest(
            f"these settings make a secret of {len(value)} characters, and the limit is "
            f"{MAX_SECRET_CHARS}: shorten the instructions or the tools, or send them in a "
            "session.update",
            "session",
        )

    reply: dict[str, Any] = {
        "value": value,
        "expires_at": expires_at,
        "session": {"id": new_id("sess"), **settings.to_json()},
    }
    warnings += _warnings_about(value, service.options.api_key)
    if warnings:
        reply["warnings"] = warnings
    return JSONResponse(reply, headers={"cache-control": "no-store"})


def _warnings_about(secret: str, api_key: str | None) -> list[str]:
    warnings = []
    if len(secret) > _PROXY_HEADER_CHARS:
        warnings.append(
            f"the secret has {len(secret)} characters, and a proxy may refuse so long a header"
        )
    if api_key is None:
        warnings.append("the server has no API key, so it lets in clients without a secret too")
    elif len(api_key) < _MIN_SAFE_API_KEY_CHARS:
        warnings.append(
            f"the server's API key has fewer than {_MIN_SAFE_API_KEY_CHARS} characters, so "
            "whoever holds a secret may be able to guess it"
        )
    return warnings


async def refuse_webrtc_call() -> None:
    """Answer with 400 and not 501, which OpenAI's SDKs would send twice more."""
    raise InvalidRequest(
        "this server has no WebRTC or SIP calls. Connect to the WebSocket /v1/realtime, as a "
        "browser can with a client secret, or put LiveKit or Pipecat in front of it for WebRTC"
    )
