"""The one place where an error becomes a status and OpenAI's error body."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from omni_serve.errors import InvalidRequest, OmniError, Overloaded, Unavailable
from omni_serve.runtime.observe.quiet import traced, unquoted
from omni_serve.server import request_log
from omni_serve.server.request_log import log

MAX_MESSAGE_CHARS = 2_000
"""A message may quote any amount of the input. Its two ends name the cause and the cure."""

_CODES = {
    401: "invalid_api_key",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    500: "internal_error",
    503: "unavailable",
}


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    param: str | None = None
    headers: Mapping[str, str] | None = None

    @property
    def code(self) -> str:
        return _CODES.get(self.status, "invalid_value")

    @property
    def reason(self) -> str:
        return request_log.reason_of(self.code, self.param, self.message)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message, half = self.message, MAX_MESSAGE_CHARS // 2
        if len(message) > MAX_MESSAGE_CHARS:
            message = f"{message[: half - 1]}…{message[-half:]}"
        return {
            "error": {
                "message": message,
                "type": "rate_limit_error" if self.status == 429 else kind,
                "param": self.param,
                "code": self.code,
            }
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def explain(error: Exception, request_id: str) -> Failure:
    """Also logs what is our fault. The client's own errors may quote its prompt, so are not."""
    failure = _failure(error, request_id)
    request_log.current().reason = failure.reason
    return failure


def _failure(error: Exception, request_id: str) -> Failure:
    match error:
        case RequestValidationError():
            return _invalid_body(error)
        case InvalidRequest():
            return Failure(400, str(error), error.param)
        case HTTPException():
            return Failure(error.status_code, error.detail, headers=error.headers)
        case Overloaded():
            seconds = max(1, math.ceil(error.retry_after))
            return Failure(429, str(error), headers={"Retry-After": str(seconds)})
        case Unavailable():
            return Failure(503, str(error))
        case OmniError():
            log.error("%s failed: %s", request_id, unquoted(error))
            return Failure(500, str(error))
    log.error("%s failed. %s", request_id, traced(error))
    return Failure(500, f"internal error; the server's log has the cause under {request_id}")


def _invalid_body(error: RequestValidationError) -> Failure:
    found = [(_locate(item, error.body), item) for item in error.errors()]
    # A union reports each of its branches. The one that got furthest is what the client meant.
    path, item = max(found, key=lambda pair: len(pair[0]))
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)[1:200]
    if item["type"] == "extra_forbidden":
        return Failure(400, f"{param}: this server does not support that parameter", param)
    causes = [other["msg"].removeprefix("Value error, ") for at, other in found if at == path]
    message = "; or ".join(dict.fromkeys(causes))[:500]
    return Failure(400, f"{param or 'the body'}: {message}", param or None)


def _locate(item: Mapping[str, Any], value: Any) -> list[str | int]:
    """The keys that lead to an error, without the names of union branches among them."""
    path: list[str | int] = []
    keys = item["loc"][1:]
    for at, key in enumerate(keys):
        if item["type"] == "missing" and at == len(keys) - 1:
            return [*path, key]
        # A part of type "image_url" has a branch and a key of that name: the branch comes first.
        is_tag = isinstance(value, dict) and value.get("type") == key and keys[at - 1] != key
        if not is_tag and (
            (isinstance(value, dict) and key in value)
            or (isinstance(value, list) and isinstance(key, int))
        ):
            path.append(key)
            value = value[key]
    return path
