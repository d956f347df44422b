"""Seals and opens client secrets, the short-lived keys with which a browser opens Realtime.

A secret carries its own expiry and its session's settings, encrypted and authenticated under a key
that is derived from the API key. So nothing is stored, and every server with that API key opens it.
"""

import asyncio
import base64
import hashlib
import secrets
import time
import zlib
from typing import TYPE_CHECKING, Any

import msgspec
from starlette.exceptions import HTTPException

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

PREFIX = "ek_"
"""OpenAI's SDKs let a browser hold a key only if it begins like this."""

_NONCE_BYTES = 12
_SALT = b"omni-serve client secret 1"
"""Servers share nothing but the API key, so the salt is fixed. Its number is the format's."""


class ClientSecret(msgspec.Struct, frozen=True):
    """What a secret holds."""

    expires_at: int
    session: dict[str, Any]
    """Changes to a new session's settings, as in a `session.update`."""
    voice: str | None
    """The session's first voice. It is the only stored voice that the holder may use."""


class SecretSealer:
    """Turns a `ClientSecret` into the text that a client holds, and back."""

    def __init__(self, api_key: str | None) -> None:
        """Without a key anyone can make secrets, but they still carry their settings and expire."""
        self._api_key = api_key or ""
        self._cipher: AESGCM | None = None
        self._cipher_lock = asyncio.Lock()

    async def seal(self, secret: ClientSecret) -> str:
        cipher = await self._get_cipher()
        # Instructions and tools can be long, and a secret has to fit in an HTTP header.
        content = await asyncio.to_thread(zlib.compress, msgspec.json.encode(secret))
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return _to_text(nonce + cipher.encrypt(nonce, content, None))

    async def open(self, text: str) -> ClientSecret:
        """Return what a secret holds, or raise 401 if it is not genuine or has expired."""
        from cryptography.exceptions import InvalidTag

        cipher = await self._get_cipher()
        try:
            sealed = _from_text(text)
            content = cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
        except (InvalidTag, ValueError):
            raise _refusal("the client secret was not made with this server's API key") from None
        secret = msgspec.json.decode(zlib.decompress(content), type=ClientSecret)
        if time.time() >= secret.expires_at:
            raise _refusal("the client secret has expired: create a new one")
        return secret

    async def _get_cipher(self) -> "AESGCM":
        """Derive the cipher at its first use, so that the server's start does not wait for it."""
        async with self._cipher_lock:
            if self._cipher is None:
                self._cipher = await asyncio.to_thread(_derive_cipher, self._api_key)
        return self._cipher


def _derive_cipher(api_key: str) -> "AESGCM":
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    # Whoever holds a secret can test guesses at the API key against it, without asking the server.
    # scrypt makes each guess cost 32 MiB and a fraction of a second.
    key = hashlib.scrypt(api_key.encode(), salt=_SALT, n=2**15, r=8, p=3, maxmem=2**26, dklen=32)
    return AESGCM(key)


def _to_text(sealed: bytes) -> str:
    # A browser sends the secret in the name of a subprotocol, which may not hold "=".
    return PREFIX + base64.urlsafe_b64encode(sealed).decode().rstrip("=")


def _from_text(text: str) -> bytes:
    sealed = base64.urlsafe_b64decode(text.removeprefix(PREFIX) + "==")
    if _to_text(sealed) != text:  # The decoder skips stray characters and spare bits.
        raise ValueError("this is not how a secret is written")
    return sealed


def _refusal(message: str) -> HTTPException:
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
