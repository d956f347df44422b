"""Keeps the operator's secrets from clients, and clients' text out of the log.

An exception's message may quote either: a library repeats the URL or the key that it was given,
and an engine may repeat what a user wrote.
"""

import logging
import re
import traceback
from collections.abc import Iterable, Mapping

from omni_serve.config.schema import Stage

HIDDEN = "***"
MIN_SECRET_CHARS = 8
"""A shorter value, such as `true`, also occurs in ordinary text, so it is not searched for."""

_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)$", re.IGNORECASE)
_URL = re.compile(r"\b[A-Za-z][A-Za-z0-9+]{0,15}://[^\s'\"<>]+")
_URL_USER = re.compile(r"(?<=://)[^/?#]+@")
_URL_PARAMETER = re.compile(r"([?&][\w-]*(?:key|token|secret|password|sig|signature)=)[^&#]*", re.I)
_ENGINE_FAILURE = re.compile(r"stage '[^']*' failed: \w+")


def is_secret_variable(name: str, stage: Stage) -> bool:
    """Whether an environment variable holds a secret, by its name or by the stage's use of it."""
    return bool(_SECRET_VARIABLE.search(name)) or name == stage.engine_args.get("api_key_env")


def secret_values(stage: Stage, inherited: Mapping[str, str]) -> list[str]:
    """The secrets in a stage's environment, longest first, since one may contain another."""
    values = []
    for name, value in [*inherited.items(), *stage.env.items()]:
        value = value.strip()
        if is_secret_variable(name, stage) and len(value) >= MIN_SECRET_CHARS:
            values.append(value)
    return sorted(values, key=len, reverse=True)


def hide_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    """Replace the given secrets, and the passwords and keys in any URL."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return _URL.sub(_hide_credentials, text)


def _hide_credentials(url: re.Match[str]) -> str:
    without_user = _URL_USER.sub(f"{HIDDEN}@", url[0])
    return _URL_PARAMETER.sub(rf"\g<1>{HIDDEN}", without_user)


def hide_urls(text: str) -> str:
    """Replace whole URLs, which would show a client the operator's internal addresses."""
    return _URL.sub("<URL>", text)


def traceback_for_log(error: BaseException) -> str:
    """An exception's type and where it was raised. Its message is included only with `-v`."""
    if _is_verbose():
        return "".join(traceback.format_exception(error)).rstrip()
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback:\n{frames}{type(error).__name__} (-v logs its message)"


def message_for_log(error: BaseException) -> str:
    """An OmniError's message. That of an engine's exception within it is kept only with `-v`."""
    failure = _ENGINE_FAILURE.match(str(error))
    if failure and not _is_verbose():
        return failure[0]
    return str(error)


def _is_verbose() -> bool:
    return logging.getLogger("omni_serve").isEnabledFor(logging.INFO)
