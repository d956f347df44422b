"""Text to read aloud, on its way to the first stage: whole, or as it is written."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest, OmniError
from omni_serve.payload import Payload, codec
from omni_serve.runtime.front.router import Router
from omni_serve.runtime.request_state import RequestState
from omni_serve.types.prompt import check_piece

TEXT_PIECE = 1_000
"""Text enters in chunks of at most this many characters, so that speech starts at once. No more is
asked of a writer while the first stage has this many still to take."""


def cut(text: str, whole: bool = False) -> list[Payload]:
    size = len(text) if whole else TEXT_PIECE
    return [{"text": text[at : at + size]} for at in range(0, len(text), size)]


class Writing:
    def __init__(
        self, pieces: AsyncIterable[str], limits: Limits, *, whole: bool, echoes: bool
    ) -> None:
        """`whole`: the first stage is a thinker, which takes its text in one chunk."""
        self._pieces, self._limits, self._whole, self._echoes = pieces, limits, whole, echoes
        self._untaken: deque[tuple[int, int]] = deque()
        """For each piece: how many chunks, and how many characters, had been written with it."""
        self._chars = self._taken_chars = 0
        self._progress = asyncio.Event()

    def taken(self, chunks: int) -> None:
        while self._untaken and self._untaken[0][0] <= chunks:
            self._taken_chars = self._untaken.popleft()[1]
        self._progress.set()

    async def run(self, router: Router, flight: RequestState, echo: Callable[[str], None]) -> None:
        """Cancel it when the request ends."""
        try:
            await self._write(router, flight, echo)
        except OmniError as error:
            router.end(flight, error=error)
        except Exception as error:
            failure = InvalidRequest(f"the input raised {type(error).__name__}: {error}", "input")
            failure.__cause__ = error
            router.end(flight, error=failure)
        finally:
            if flight.writing:  # what the iterable awaited was cancelled
                router.end(flight, error=InvalidRequest("the input was cancelled", "input"))
            if isinstance(self._pieces, AsyncGenerator):
                await self._pieces.aclose()

    async def _write(
        self, router: Router, flight: RequestState, echo: Callable[[str], None]
    ) -> None:
        kept: list[str] = []
        blank = True
        async for piece in self._pieces:
            check_piece(piece, self._chars, self._limits)
            self._chars, blank = self._chars + len(piece), blank and not piece.strip()
            if piece and flight.writing:
                if self._echoes:
                    echo(piece)
                if self._whole:
                    kept.append(piece)
                    router.write(flight, [])
                else:
                    router.write(flight, [*map(codec.encode, cut(piece))])
                    self._untaken.append((flight.written, self._chars))
            await asyncio.sleep(0)  # or an iterable that never waits would hold the event loop
            if not flight.writing:
                return
            while self._untaken and self._chars - self._taken_chars >= TEXT_PIECE:
                self._progress.clear()
                await self._progress.wait()
        if blank:
            raise InvalidRequest("input is blank", "input")
        if flight.writing:
            router.write(flight, [codec.encode({"text": "".join(kept)} if kept else {})], last=True)
