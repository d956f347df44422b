"""The engine's `engine_args`, and the key that they name."""

import os
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from omni_serve.config.schema import Count, Seconds, Section
from omni_serve.errors import ConfigError

PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
RENAMABLE = (
    *("temperature", "top_p", "top_k", *PENALTIES, "max_tokens", "stop", "seed"),
    "stream_options",
)


class RemoteArgs(Section):
    base_url: str
    """What comes before `/chat/completions`."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the key."""
    connect_seconds: Seconds = 5.0
    first_token_seconds: Seconds = 60.0
    next_token_seconds: Seconds = 30.0
    retries: int = Field(default=2, ge=0)
    max_connections: Count = 64
    rename: dict[str, str | None] = {}
    """The server's own names for our parameters. null leaves one out."""
    extra_body: dict[str, Any] = {}

    @field_validator("base_url")
    @classmethod
    def _plain_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("expected an address such as http://127.0.0.1:8080/v1")
        return url.rstrip("/")

    @field_validator("rename")
    @classmethod
    def _our_parameters(cls, names: dict[str, str | None]) -> dict[str, str | None]:
        if unknown := sorted(names.keys() - set(RENAMABLE)):
            raise ValueError(f"{unknown[0]!r} is not one of {', '.join(RENAMABLE)}")
        return names

    @field_validator("extra_body")
    @classmethod
    def _one_streamed_reply(cls, body: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(body.keys() & {"messages", "stream", "n"}):
            raise ValueError(f"it cannot set {taken[0]}")
        return body

    def key(self) -> str | None:
        # Not in the validator, whose errors repeat the value.
        url = urlsplit(self.base_url)
        if "@" in url.netloc or url.query or url.fragment:
            raise ConfigError("base_url may hold no password and no query: use api_key_env")
        if self.api_key_env is None:
            return None
        # Neither message repeats the name: it may be a key, pasted in the wrong place.
        key = os.environ.get(self.api_key_env, "").strip()
        if not key:
            raise ConfigError("the environment variable that api_key_env names is not set")
        if not (key.isascii() and key.isprintable()):
            raise ConfigError("the variable that api_key_env names holds more than printable ASCII")
        return key
