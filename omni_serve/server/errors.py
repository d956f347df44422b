"""The one place where an exception becomes an HTTP status and OpenAI's error body."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from omni_serve.errors import InvalidRequest, OmniError, Overloaded, Unavailable
from omni_serve.runtime.redaction import message_for_log, traceback_for_log
from omni_serve.server import request_log
from omni_serve.server.request_log import log

MAX_MESSAGE_CHARS = 2_000

_CODES = {
    401: "invalid_api_key",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    409: "conflict",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    500: "internal_error",
    503: "unavailable",
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    """The body of every error response."""

    error: ErrorDetail


@dataclass(frozen=True)
class ApiError:
    """An error as a client of the API sees it."""

    status: int
    message: str
    param: str | None = None
    headers: Mapping[str, str] | None = None

    @property
    def code(self) -> str:
        return _CODES.get(self.status, "invalid_value")

    @property
    def type(self) -> str:
        if self.status == 429:
            return "rate_limit_error"
        if self.status >= 500:
            return "server_error"
        return "invalid_request_error"

    @property
    def reason(self) -> str:
        """A summary for the log, which holds none of the client's own words."""
        return request_log.reason_of(self.code, self.param, self.message)

    def detail(self) -> ErrorDetail:
        message = self.message
        if len(message) > MAX_MESSAGE_CHARS:
            # A message may quote any amount of input. Its two ends name the cause and the cure.
            half = MAX_MESSAGE_CHARS // 2
            message = f"{message[: half - 1]}…{message[-half:]}"
        return ErrorDetail(message=message, type=self.type, param=self.param, code=self.code)

    def body(self) -> dict[str, Any]:
        return ErrorBody(error=self.detail()).model_dump()

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def to_api_error(error: Exception, request_id: str) -> ApiError:
    """Convert an exception for the client, and note its reason for the request's log line.

    The server's own faults are also logged in full. A client's are not, as they may quote a prompt.
    """
    failure = _convert(error, request_id)
    request_log.current().reason = failure.reason
    return failure


def _convert(error: Exception, request_id: str) -> ApiError:
    match error:
        case RequestValidationError():
            return _convert_validation_error(error)
        case InvalidRequest():
            return ApiError(400, str(error), error.param)
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case Overloaded():
            seconds = max(1, math.ceil(error.retry_after))
            return ApiError(429, str(error), headers={"Retry-After": str(seconds)})
        case Unavailable():
            return ApiError(503, str(error))
        case OmniError():
            log.error("%s failed: %s", request_id, message_for_log(error))
            return ApiError(500, str(error))
    log.error("%s failed. %s", request_id, traceback_for_log(error))
    return ApiError(500, f"internal error; the server's log has the cause under {request_id}")


def _convert_validation_error(error: RequestValidationError) -> ApiError:
    details = error.errors()
    paths = [_path_to(detail, error.body) for detail in details]
    # A union reports an error for each branch. The one that got furthest is what the client meant.
    deepest = max(paths, key=len)
    at_deepest = [detail for detail, path in zip(details, paths, strict=True) if path == deepest]

    param = _format_path(deepest)
    if at_deepest[0]["type"] == "extra_forbidden":
        return ApiError(400, f"{param}: this server does not support that parameter", param)
    causes = dict.fromkeys(detail["msg"].removeprefix("Value error, ") for detail in at_deepest)
    message = "; or ".join(causes)[:500]
    return ApiError(400, f"{param or 'the body'}: {message}", param or None)


def _path_to(detail: Mapping[str, Any], body: object) -> list[str | int]:
    """Return the keys that lead to a pydantic error, without the names of union branches."""
    path: list[str | int] = []
    keys = detail["loc"][1:]
    value = body
    for index, key in enumerate(keys):
        if detail["type"] == "missing" and index == len(keys) - 1:
            return [*path, key]
        if isinstance(value, dict):
            # A part of type "image_url" has both a branch and a key of that name, in that order.
            names_branch = value.get("type") == key and keys[index - 1] != key
            if key in value and not names_branch:
                path.append(key)
                value = value[key]
        elif isinstance(value, list) and isinstance(key, int):
            path.append(key)
            value = value[key]
    return path


def _format_path(path: list[str | int]) -> str:
    """Write a path as OpenAI's `param` does, such as `messages[0].content`."""
    text = ""
    for key in path:
        if isinstance(key, int):
            text += f"[{key}]"
        else:
            text += f".{key}"
    return text.removeprefix(".")[:199]
