"""Loads the images, audio and video of a request from base64, a URL or a file."""

import asyncio
from pathlib import Path
from urllib.parse import unquote

import httpx

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.server.parsing import from_base64
from omni_serve.server.service import ServerOptions

MAX_URL_CHARS = 16_384
"""The longest URL. In a data: URI, only what stands before the data counts."""


class MediaLoader:
    """Loads one request's media, within the limits on each file and on their sum.

    It fetches a URL or opens a file only where the operator has allowed that. Each method's `param`
    is the request's field that an error names.
    """

    def __init__(self, options: ServerOptions, limits: Limits) -> None:
        self._options = options
        self._limits = limits
        self._total_bytes = 0

    async def from_base64(self, text: str, param: str, start: int = 0) -> bytes:
        data = await from_base64(text, param, start)
        self._check_size(data, param)
        return data

    async def from_url(self, url: str, param: str) -> bytes:
        scheme = url[:6].partition(":")[0].lower()
        if scheme == "data":
            prefix = url[:MAX_URL_CHARS].partition(",")[0]
            if not prefix.lower().endswith(";base64"):
                raise InvalidRequest(f"{param} must have the form data:TYPE;base64,DATA", param)
            return await self.from_base64(url, param, start=len(prefix) + 1)

        if len(url) > MAX_URL_CHARS:
            message = f"{param} is no data: URI, and has more than {MAX_URL_CHARS} characters"
            raise InvalidRequest(message, param)
        folder = self._options.media_folder
        if scheme in ("http", "https") and self._options.media_hosts:
            data = await self._download(url, param)
        elif scheme == "file" and folder:
            data = await asyncio.to_thread(self._read_file, url, folder, param)
        else:
            raise InvalidRequest(
                f"{param} must be a data: URI. The server fetches no URL and opens no path unless "
                "it runs with --allow-media-host or --allow-media-folder",
                param,
            )
        self._check_size(data, param)
        return data

    async def _download(self, url: str, param: str) -> bytes:
        data = bytearray()
        try:
            address = httpx.URL(url)
            # An allowed host that has no port matches only the scheme's default port.
            if address.netloc.decode().lower() not in self._options.media_hosts:
                raise InvalidRequest(f"{param}: its host is not in --allow-media-host", param)
            # The client follows no redirect, which could lead to any host. It is created in a
            # thread because it loads certificates.
            async with (
                asyncio.timeout(self._limits.slow_client_seconds),
                await asyncio.to_thread(httpx.AsyncClient, timeout=None) as client,
                client.stream("GET", address, headers={"Accept-Encoding": "identity"}) as response,
            ):
                status = response.status_code
                if status != 200:
                    raise InvalidRequest(f"{param}: its host answered {status}", param)
                async for piece in response.aiter_raw():
                    data += piece
                    if len(data) > self._limits.max_media_bytes:
                        break
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, TimeoutError) as error:
            raise InvalidRequest(f"cannot fetch {param}: {error!r}", param) from None
        return bytes(data)

    def _read_file(self, url: str, folder: Path, param: str) -> bytes:
        # Every failure gets the same answer, so that a client learns nothing about other files.
        refusal = InvalidRequest(f"{param} is not a readable file in --allow-media-folder", param)
        try:
            path = Path(unquote(url[len("file://") :])).resolve()
            if not (path.is_relative_to(folder.resolve()) and path.is_file()):
                raise refusal
            with path.open("rb") as file:
                return file.read(self._limits.max_media_bytes + 1)
        except (OSError, ValueError, RuntimeError):
            raise refusal from None

    def _check_size(self, data: bytes, param: str) -> None:
        limit = self._limits.max_media_bytes
        if not data:
            raise InvalidRequest(f"{param} is empty", param)
        if len(data) > limit:
            raise InvalidRequest(f"{param} is over {limit} bytes (limits.max_media_bytes)", param)
        # Without this limit, a small body could bring in any amount by URL.
        self._total_bytes += len(data)
        if self._total_bytes > self._limits.max_body_bytes:
            raise InvalidRequest("the media add up to more than limits.max_body_bytes", param)
