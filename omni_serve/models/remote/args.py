"""The `engine_args` of the `openai` engine."""

import os
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from omni_serve.config.schema import Count, Seconds, Section
from omni_serve.errors import ConfigError

PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_RENAMABLE = (
    "temperature",
    "top_p",
    "top_k",
    *PENALTIES,
    "max_tokens",
    "stop",
    "seed",
    "stream_options",
)


class RemoteArgs(Section):
    base_url: str = Field(
        description="The server's address, up to but not including `/chat/completions`. It may "
        "hold no password and no query."
    )
    api_key_env: str | None = Field(
        default=None,
        description="The name of the environment variable that holds the server's API key. If it "
        "is unset, no key is sent.",
    )
    connect_seconds: Seconds = Field(
        default=5.0, description="How long opening a connection may take."
    )
    first_token_seconds: Seconds = Field(
        default=60.0,
        description="How long an attempt may wait for its first token, including its time in the "
        "server's queue.",
    )
    next_token_seconds: Seconds = Field(
        default=30.0,
        description="How long the server may take between two tokens. Keep-alive comments do not "
        "count as tokens.",
    )
    retries: int = Field(
        default=2,
        ge=0,
        description="How many further attempts are made after a failure that may pass. A request "
        "is never tried again after its first token.",
    )
    max_connections: Count = Field(
        default=64,
        description="How many requests each replica has at the server at once. Others wait, and "
        "their time-outs do not run meanwhile.",
    )
    rename: dict[str, str | None] = Field(
        default={},
        description="The server's own names for sampling parameters, `seed` and `stream_options`. "
        "`null` leaves one out, and a caller who sets that one gets a warning.",
    )
    extra_body: dict[str, Any] = Field(
        default={},
        description="Fields to add to every request. The fields that the engine sends for the "
        "prompt and the sampling take precedence.",
    )

    @field_validator("base_url")
    @classmethod
    def _check_base_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("expected an address such as http://127.0.0.1:8080/v1")
        return url.rstrip("/")

    @field_validator("rename")
    @classmethod
    def _check_rename(cls, names: dict[str, str | None]) -> dict[str, str | None]:
        for name in sorted(names):
            if name not in _RENAMABLE:
                raise ValueError(f"{name!r} is not one of {', '.join(_RENAMABLE)}")
        return names

    @field_validator("extra_body")
    @classmethod
    def _check_extra_body(cls, body: dict[str, Any]) -> dict[str, Any]:
        for name in ("messages", "n", "stream"):
            if name in body:
                raise ValueError(f"it cannot set {name}")
        return body

    def read_api_key(self) -> str | None:
        """Return the key from the environment, or raise ConfigError if it is in the wrong place."""
        # This check is not in the validator, because pydantic's errors repeat the value.
        url = urlsplit(self.base_url)
        if "@" in url.netloc or url.query or url.fragment:
            raise ConfigError("base_url may hold no password and no query: use api_key_env")
        if self.api_key_env is None:
            return None
        # Neither message repeats the variable's name, which may be a key pasted by mistake.
        key = os.environ.get(self.api_key_env, "").strip()
        if not key:
            raise ConfigError("the environment variable that api_key_env names is not set")
        if not (key.isascii() and key.isprintable()):
            raise ConfigError("the variable that api_key_env names holds more than printable ASCII")
        return key
