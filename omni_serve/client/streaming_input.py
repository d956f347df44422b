"""Sends text that is to be read aloud to the first stage: whole, or while it is being written."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from typing import NamedTuple

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest, OmniError
from omni_serve.payload import Payload, codec
from omni_serve.runtime.front.router import Router
from omni_serve.runtime.request_state import RequestState
from omni_serve.types.prompt import check_piece

TEXT_CHUNK_CHARS = 1_000
"""Text enters in chunks of at most this many characters, so that speech starts at once. No more is
read from the caller while the first stage has this many still to take."""


def text_payloads(text: str) -> list[Payload]:
    """Cut a text into the payloads of its chunks."""
    starts = range(0, len(text), TEXT_CHUNK_CHARS)
    return [{"text": text[start : start + TEXT_CHUNK_CHARS]} for start in starts]


class _Totals(NamedTuple):
    """How much had been sent once a piece was."""

    num_chunks: int
    num_chars: int


class StreamingInput:
    """Reads the caller's pieces of text, no faster than the first stage takes them.

    Args:
        whole: The first stage is a thinker, which takes all its text in one chunk at the end.
        echoes: The caller wants each piece back as text output.
    """

    def __init__(
        self, pieces: AsyncIterable[str], limits: Limits, *, whole: bool, echoes: bool
    ) -> None:
        self._pieces = pieces
        self._limits = limits
        self._whole = whole
        self._echoes = echoes
        self._untaken: deque[_Totals] = deque()
        self._num_chars = 0
        self._num_chars_taken = 0
        self._progress = asyncio.Event()

    def on_taken(self, num_chunks: int) -> None:
        """Note that the first stage has taken this many chunks in all."""
        while self._untaken and self._untaken[0].num_chunks <= num_chunks:
            self._num_chars_taken = self._untaken.popleft().num_chars
        self._progress.set()

    async def run(self, router: Router, state: RequestState, echo: Callable[[str], None]) -> None:
        """Send all the text, or end the request with an error. Cancel this at the request's end."""
        try:
            await self._send_pieces(router, state, echo)
        except OmniError as error:
            router.end(state, error=error)
        except Exception as error:
            failure = InvalidRequest(f"the input raised {type(error).__name__}: {error}", "input")
            failure.__cause__ = error
            router.end(state, error=failure)
        finally:
            if state.input_open:  # What the iterable awaited was cancelled.
                router.end(state, error=InvalidRequest("the input was cancelled", "input"))
            if isinstance(self._pieces, AsyncGenerator):
                await self._pieces.aclose()

    async def _send_pieces(
        self, router: Router, state: RequestState, echo: Callable[[str], None]
    ) -> None:
        held_pieces: list[str] = []
        is_blank = True
        async for piece in self._pieces:
            check_piece(piece, self._num_chars, self._limits)
            self._num_chars += len(piece)
            if piece.strip():
                is_blank = False
            if piece and state.input_open:
                if self._echoes:
                    echo(piece)
                if self._whole:
                    held_pieces.append(piece)
                    router.write(state, [])  # This shows that the caller is still there.
                else:
                    router.write(state, [codec.encode(chunk) for chunk in text_payloads(piece)])
                    self._untaken.append(_Totals(state.num_input_chunks, self._num_chars))
            await asyncio.sleep(0)  # An iterable that never waits would hold the event loop.
            if not state.input_open:
                return
            await self._wait_for_room()

        if is_blank:
            raise InvalidRequest("input is blank", "input")
        if state.input_open:
            last_payload = {"text": "".join(held_pieces)} if self._whole else {}
            router.write(state, [codec.encode(last_payload)], last=True)

    async def _wait_for_room(self) -> None:
        while self._untaken and self._num_chars - self._num_chars_taken >= TEXT_CHUNK_CHARS:
            self._progress.clear()
            await self._progress.wait()
