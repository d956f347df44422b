"""Reads the body of an HTTP request, as JSON or as a multipart form, within the server's limits."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import JsonValue
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest, Unavailable
from omni_serve.server.middleware import check_key
from omni_serve.server.parsing import check_json, read_json
from omni_serve.server.schemas import Body
from omni_serve.server.service import Service
from omni_serve.server.throttle import LoopThrottle

_FORM_TYPE = "multipart/form-data"
_FORM_SLICE_BYTES = 1 << 14


class JsonRoute(APIRoute):
    """A route that takes JSON. It checks the API key first, and only then reads the body.

    FastAPI by itself would read and parse a body of any size before any check.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            service: Service = request.app.state.service
            check_key(request.headers.get("authorization", ""), service.options.api_key)
            # Browsers let any page post other content types to a server on localhost.
            content_type = request.headers.get("content-type", "").partition(";")[0]
            if content_type.strip().lower() != "application/json":
                raise InvalidRequest("send JSON, with the header Content-Type: application/json")

            limits = service.omni.pipeline.limits
            body = await _read_body(request, limits)
            pace = LoopThrottle()
            value = await read_json(body, limits)
            check_json(value, limits)
            await pace.rest()
            return await handler(_ParsedRequest(request, value))

        return parse_and_handle


class _ParsedRequest(Request):
    """A request whose JSON is already parsed, for FastAPI to validate."""

    def __init__(self, request: Request, value: JsonValue) -> None:
        super().__init__(request.scope, request.receive)
        self._value = value

    async def body(self) -> bytes:
        # FastAPI only tests that the body is not empty, and a copy of a large one would take long.
        return b" "

    async def json(self) -> JsonValue:
        return self._value


def form_openapi(body: type[Body]) -> dict[str, Any]:
    """Return the `openapi_extra` that describes the form of a route that calls `read_form`."""
    content = {_FORM_TYPE: {"schema": body.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}


async def read_form(
    request: Request,
    limits: Limits,
    files: list[str],
    lists: Collection[str] = (),
    keep_open: AsyncExitStack | None = None,
) -> tuple[dict[str, Any], str | None]:
    """Return a form's fields, and the media type of its one upload.

    `files` names the fields that may hold the upload, and `lists` the fields that may be repeated.
    A field with no text counts as absent. With `keep_open`, the upload is a recording to
    transcribe. If it is large, its field is a file on disk, which lasts until that stack closes.
    """
    if not request.headers.get("content-type", "").lower().startswith(_FORM_TYPE):
        message = f"send a form with the audio as `{files[0]}`, with Content-Type: {_FORM_TYPE}"
        raise InvalidRequest(message)
    on_disk = None
    if keep_open:
        space = request.app.state.service.upload_space
        keep_open.callback(space.release, keep_open)
        on_disk = partial(space.grow, keep_open, limits=limits)
    form = await _parse_form(request, limits, on_disk)

    fields: dict[str, Any] = {}
    media_type = None
    try:
        for key, value in form.multi_items():
            name = key.partition("[")[0]  # SDKs write `list[]` and `object[key]`.
            is_list_item = name != key or name in lists
            if is_list_item and name not in fields:
                fields[name] = [value]
            elif is_list_item and isinstance(fields[name], list):
                fields[name].append(value)
            elif name in fields:
                raise InvalidRequest(f"the form has {name[:100]!r} twice", name[:100])
            elif isinstance(value, UploadFile):
                if keep_open and (value.size or 0) > MultiPartParser.spool_max_size:
                    fields[name] = value.file
                else:
                    fields[name] = await value.read()
                media_type = value.content_type
            elif name in files:
                message = f"{name} must be an upload, not text; with curl, write {name}=@NAME"
                raise InvalidRequest(message, name)
            elif value:
                fields[name] = value
    finally:
        if keep_open:
            keep_open.push_async_callback(form.close)
        else:
            await form.close()
    return fields, media_type


async def _parse_form(
    request: Request, limits: Limits, on_disk: Callable[[int], None] | None
) -> FormData:
    max_bytes = limits.max_body_bytes
    limit_name = "limits.max_body_bytes"
    if on_disk and limits.max_transcription_bytes > max_bytes:
        max_bytes = limits.max_transcription_bytes
        limit_name = limits.name("max_transcription_bytes")

    async def slices() -> AsyncGenerator[bytes, None]:
        # The parser is written in Python, and some bytes make it slow.
        pace = LoopThrottle()
        size = 0
        async for piece in _body_pieces(request, limits, max_bytes, limit_name):
            size += len(piece)
            if on_disk:
                on_disk(size)
            # Only the upload goes to disk. The other fields stay in memory.
            text_size = sum(len(value) for _, value in parser.items if isinstance(value, str))
            _check_body_size(text_size, limits.max_body_bytes, "limits.max_body_bytes")
            for start in range(0, len(piece), _FORM_SLICE_BYTES):
                yield piece[start : start + _FORM_SLICE_BYTES]
                await pace.rest()

    parser = MultiPartParser(request.headers, slices(), max_files=1, max_fields=256)
    try:
        return await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidRequest(f"the form cannot be read: {error}") from None
    except OSError as error:
        raise Unavailable(f"the server cannot store the upload: {error.strerror}") from error


async def _read_body(request: Request, limits: Limits) -> bytearray:
    body = bytearray()
    pieces = _body_pieces(request, limits, limits.max_body_bytes, "limits.max_body_bytes")
    async for piece in pieces:
        body += piece
    return body


async def _body_pieces(
    request: Request, limits: Limits, max_bytes: int, limit_name: str
) -> AsyncGenerator[bytes, None]:
    _check_body_size(int(request.headers.get("content-length", 0)), max_bytes, limit_name)
    pieces = request.stream()
    size = 0
    while True:
        try:
            async with asyncio.timeout(limits.slow_client_seconds):
                piece = await anext(pieces, None)
        except TimeoutError:
            message = "the body stopped coming (limits.slow_client_seconds)"
            raise HTTPException(408, message, {"Connection": "close"}) from None
        if piece is None:
            return
        size += len(piece)
        _check_body_size(size, max_bytes, limit_name)
        yield piece


def _check_body_size(size: int, max_bytes: int, limit_name: str) -> None:
    if size > max_bytes:
        raise HTTPException(413, f"the body is larger than {max_bytes} bytes ({limit_name})")
