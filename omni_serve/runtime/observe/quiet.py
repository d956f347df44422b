"""Errors as the log shows them. An exception's message may quote what a user wrote."""

import logging
import re
import traceback

_FAILURE = re.compile(r"stage '[^']*' failed: \w+")


def traced(error: BaseException) -> str:
    """Its type and where it was raised, and only with -v its message."""
    if _verbose():
        return "".join(traceback.format_exception(error)).rstrip()
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback:\n{frames}{type(error).__name__} (-v logs its message)"


def unquoted(error: BaseException) -> str:
    """One of our own errors, less the message of the engine's exception that it passes on."""
    passed_on = None if _verbose() else _FAILURE.match(str(error))
    return passed_on[0] if passed_on else str(error)


def _verbose() -> bool:
    return logging.getLogger("omni_serve").isEnabledFor(logging.INFO)
