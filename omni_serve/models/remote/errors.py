"""The failures of a remote server, and how much of them a caller may see.

The server's address and key belong to the operator. Callers never see either, even where the
server repeats them in an error of its own. The operator's log has the address, but not the server's
own words, because those may quote a caller's prompt.
"""

import re
from urllib.parse import urlsplit

from omni_serve.errors import InvalidRequest, OmniError

_MAX_QUOTE_CHARS = 600

# Servers share no error codes for these cases, so only their words can tell.
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length|prompt is too long")
_BAD_MEDIA = re.compile(r"(image|audio|video) input is not supported|Failed to load image or audio")

_SETTINGS_TO_CHECK = {401: "api_key_env", 403: "api_key_env", 404: "base_url and model"}

# A gateway's errors also name the machines behind it, so anything shaped like an address is hidden.
_ANY_ADDRESS = re.compile(
    r"""
      [a-z][a-z0-9+]*(://|%3A%2F%2F)[^\s"'<>]+          # a URL
    | \b\d{1,3}(\.\d{1,3}){3}(:\d+)?                    # IPv4
    | \[[0-9a-f]*:[0-9a-f:.]*:[0-9a-f:.]*\](:\d+)?      # IPv6
    | \b[a-z][\w.-]*:\d{2,5}\b                          # a host and its port
    | \bhost=['"]?[\w.:-]+['"]?                         # as Python's HTTP clients write a host
    | \b[\w.-]+\.(internal|local|lan|svc)\b             # a name in a private domain
    """,
    re.VERBOSE | re.IGNORECASE,
)

_MASKED_KEY = re.compile(r"[\w-]*\*{3,}[\w-]*")
"""Some servers show the two ends of a key that they refuse, with stars between them."""


class RemoteError(OmniError):
    """The server failed a request. The message is fit for callers."""


class AttemptFailed(Exception):
    """One attempt at a request failed. The client tries again, or raises `for_caller`.

    Args:
        problem: What went wrong, in our own words, with no address.
        quote: The server's own words about it.
        transient: Whether another attempt may succeed.
        retry_after: How many seconds the server asks us to wait before that.
    """

    def __init__(
        self, problem: str, quote: str = "", transient: bool = False, retry_after: float = 0.0
    ) -> None:
        super().__init__(problem)
        self.quote = quote
        self.transient = transient
        self.retry_after = retry_after

    def for_caller(self, base_url: str, api_key: str | None) -> OmniError:
        message = f"the thinker's server: {self}"
        if self.quote:
            message += f": {redact(self.quote, base_url, api_key)}"
        return RemoteError(message)


class ModelLoading(AttemptFailed):
    """The server is up, but it has not loaded its model yet."""


class RequestRefused(AttemptFailed):
    """The server finds fault with the request itself."""

    def __init__(self, quote: str, too_long: bool) -> None:
        super().__init__("it refuses the request", quote)
        self.too_long = too_long

    def for_caller(self, base_url: str, api_key: str | None) -> OmniError:
        # A Realtime session leaves out its oldest turns when the messages are to blame.
        param = "messages" if self.too_long else "model"
        quote = redact(self.quote, base_url, api_key)
        return InvalidRequest(f"the thinker's server refuses the request: {quote}", param)


def failure_for_status(status: int, body: object, retry_after: float = 0.0) -> AttemptFailed:
    """Interpret an error status, whether it heads the response or comes inside the stream.

    `body` is the error as parsed JSON, or as text if it is not JSON.
    """
    quote = _innermost_message(body)
    if status in (400, 413, 422) or (status == 500 and _BAD_MEDIA.match(quote)):
        too_long = status == 413 or bool(_TOO_LONG.search(str(body)))
        return RequestRefused(quote, too_long)
    if status == 503 and quote == "Loading model":
        return ModelLoading("it is still loading its model", "", True, retry_after)

    problem = f"it answered {status}"
    if quote == "Context size has been exceeded.":
        problem += (
            " (check that llama-server has --parallel, without which all replies share one context)"
        )
    elif status < 400:
        problem += " (check base_url)"
    elif status in _SETTINGS_TO_CHECK:
        problem += f" (check {_SETTINGS_TO_CHECK[status]})"
    transient = status in (408, 409, 429) or status >= 500
    return AttemptFailed(problem, quote, transient, retry_after)


def _innermost_message(body: object) -> str:
    if isinstance(body, dict):
        for key in ("message", "error", "detail"):
            if key in body:
                return _innermost_message(body[key])
    return str(body)


def redact(quote: str, base_url: str, api_key: str | None) -> str:
    """Return a server's words on one line of limited length, without its key or any address."""
    if api_key:
        quote = quote.replace(api_key, "[key]")
    quote = " ".join(quote.split())
    if len(quote) > _MAX_QUOTE_CHARS:
        # Drop the word that is cut, since half of an address would not be recognised below.
        whole_words, _, _ = quote[:_MAX_QUOTE_CHARS].rpartition(" ")
        quote = f"{whole_words} ..."

    quote = _MASKED_KEY.sub("[key]", quote)
    quote = _ANY_ADDRESS.sub("[address]", quote)
    url = urlsplit(base_url)
    for part in filter(None, [url.hostname, url.path]):
        whole_part = rf"(?<![^\W_]){re.escape(part)}(?![^\W_])"
        quote = re.sub(whole_part, "[address]", quote, flags=re.IGNORECASE)
    return quote
