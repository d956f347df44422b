"""The routes that take a multipart form."""

from collections.abc import AsyncGenerator, Collection
from typing import Any

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.server.middleware import read_body
from omni_serve.server.pace import Pace
from omni_serve.server.schemas import Body

FORM = "multipart/form-data"
_PIECE_BYTES = 1 << 14


def openapi(body: type[Body]) -> dict[str, Any]:
    content = {FORM: {"schema": body.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}


async def read_form(
    request: Request, limits: Limits, files: list[str], lists: Collection[str] = ()
) -> tuple[dict[str, Any], str | None]:
    """The fields, and the media type of the one upload. `files` are the names that it may have."""
    if not request.headers.get("content-type", "").lower().startswith(FORM):
        message = f"send a form with the audio as `{files[0]}`, with Content-Type: {FORM}"
        raise InvalidRequest(message)
    data = await read_body(request, limits)

    async def pieces() -> AsyncGenerator[bytes, None]:
        pace = Pace()
        for start in range(0, len(data), _PIECE_BYTES):
            yield bytes(data[start : start + _PIECE_BYTES])
            await pace.rest()  # the parser is slow on some bytes, and others are listening

    try:
        form = await MultiPartParser(request.headers, pieces(), max_files=1, max_fields=256).parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidRequest(f"the form cannot be read: {error}") from None
    fields: dict[str, Any] = {}
    media_type = None
    try:
        for key, value in form.multi_items():
            name = key.partition("[")[0]  # SDKs write `list[]` and `object[key]`.
            listed = name != key or name in lists
            if listed and isinstance(fields.setdefault(name, []), list):
                fields[name].append(value)
            elif name in fields:
                raise InvalidRequest(f"the form has {name[:100]!r} twice", name[:100])
            elif isinstance(value, UploadFile):
                fields[name], media_type = await value.read(), value.content_type
            elif name in files:
                message = f"{name} must be an upload, not text; with curl, write {name}=@NAME"
                raise InvalidRequest(message, name)
            elif value:
                fields[name] = value
    finally:
        await form.close()
    return fields, media_type
