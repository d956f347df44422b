"""What earlier audio replies said, so that a later turn can refer to one by its id."""

import time
from collections import OrderedDict

LIFETIME = 3600


class Turns:
    """Only transcripts are kept: they are what a thinker reads. The oldest go first."""

    def __init__(self, max_turns: int = 10_000, max_chars: int = 16_000_000) -> None:
        self._turns: OrderedDict[str, tuple[str, int]] = OrderedDict()
        self._max_turns = max_turns
        self._room = max_chars

    def put(self, id: str, transcript: str) -> int:
        """Returns when it expires, in Unix time."""
        now = int(time.time())
        self._turns[id] = transcript, now + LIFETIME
        self._room -= len(transcript)
        while self._turns and (
            self._room < 0
            or len(self._turns) > self._max_turns
            or next(iter(self._turns.values()))[1] < now
        ):
            self._room += len(self._turns.popitem(last=False)[1][0])
        return now + LIFETIME

    def get(self, id: str) -> str | None:
        transcript, expires = self._turns.get(id, (None, 0))
        return transcript if time.time() <= expires else None
