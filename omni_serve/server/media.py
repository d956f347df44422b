"""The bytes of a message's image, audio or video. URLs and paths need the operator's leave."""

import asyncio
from pathlib import Path
from urllib.parse import unquote

import httpx

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.server.parsing import from_base64
from omni_serve.server.service import Options

MAX_URL_CHARS = 16_384
"""Of a data: URI, only what stands before the data counts."""


class Media:
    """Loads the media of one request."""

    def __init__(self, options: Options, limits: Limits) -> None:
        self._options = options
        self._limits = limits
        # By URL, a small body could otherwise bring in any amount.
        self._room = limits.max_body_bytes

    async def from_base64(self, text: str, param: str, start: int = 0) -> bytes:
        return self._counted(await from_base64(text, param, start), param)

    async def from_url(self, url: str, param: str) -> bytes:
        scheme = url[:6].partition(":")[0].lower()
        if scheme == "data":
            head = url[:MAX_URL_CHARS].partition(",")[0]
            if not head.lower().endswith(";base64"):
                raise InvalidRequest(f"{param} must have the form data:TYPE;base64,DATA", param)
            return await self.from_base64(url, param, len(head) + 1)
        if len(url) > MAX_URL_CHARS:
            message = f"{param} is no data: URI, and has more than {MAX_URL_CHARS} characters"
            raise InvalidRequest(message, param)
        if scheme in ("http", "https") and self._options.media_hosts:
            return self._counted(await self._download(url, param), param)
        if scheme == "file" and (folder := self._options.media_folder):
            return self._counted(await asyncio.to_thread(self._read, url, folder, param), param)
        raise InvalidRequest(
            f"{param} must be a data: URI. The server fetches no URL and opens no path unless it "
            "runs with --allow-media-host or --allow-media-folder",
            param,
        )

    async def _download(self, url: str, param: str) -> bytes:
        data = bytearray()
        try:
            address = httpx.URL(url)
            # An entry without a port allows only the scheme's own.
            if address.netloc.decode().lower() not in self._options.media_hosts:
                raise InvalidRequest(f"{param}: its host is not in --allow-media-host", param)
            # Redirects are not followed: they could lead to any host.
            async with (
                asyncio.timeout(self._limits.slow_client_seconds),
                await asyncio.to_thread(httpx.AsyncClient, timeout=None) as client,
                client.stream("GET", address, headers={"Accept-Encoding": "identity"}) as response,
            ):
                if response.status_code != 200:
                    raise InvalidRequest(
                        f"{param}: its host answered {response.status_code}", param
                    )
                async for piece in response.aiter_raw():
                    data += piece
                    if len(data) > self._limits.max_media_bytes:
                        break
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, TimeoutError) as error:
            raise InvalidRequest(f"cannot fetch {param}: {error!r}", param) from None
        return bytes(data)

    def _read(self, url: str, folder: Path, param: str) -> bytes:
        # One answer for every failure, so that a client learns nothing of other files.
        refusal = InvalidRequest(f"{param} is not a readable file in --allow-media-folder", param)
        try:
            path = Path(unquote(url[len("file://") :])).resolve()
            if not (path.is_relative_to(folder.resolve()) and path.is_file()):
                raise refusal
            with path.open("rb") as file:
                return file.read(self._limits.max_media_bytes + 1)
        except (OSError, ValueError, RuntimeError):
            raise refusal from None

    def _counted(self, data: bytes, param: str) -> bytes:
        most = self._limits.max_media_bytes
        self._room -= len(data)
        if not data:
            raise InvalidRequest(f"{param} is empty", param)
        if len(data) > most:
            raise InvalidRequest(f"{param} is over {most} bytes (limits.max_media_bytes)", param)
        if self._room < 0:
            raise InvalidRequest("the media add up to more than limits.max_body_bytes", param)
        return data
