"""Which words of a turn to send while it is spoken, from guesses at its last seconds. Pure."""

import re

WINDOW_MS = 6_000
"""A guess hears no more, so a turn costs in proportion to its length."""
_STEPS_MS = (600, 1_000)
"""From one guess to the next: at a turn's start, and later."""
_TAIL = 6
"""So many of the words that were sent are looked for in a guess. It may not hold more."""
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"\W*+([{_UNSPACED}]|[^\s.,:;!?…。，、？！\"{_UNSPACED}]+)")
"""With the marks before it: those after a word are not known until the next has been heard."""


class Captions:
    """Deltas cannot be taken back, so a word goes out once two guesses in a row have it."""

    def __init__(self, start_ms: int) -> None:
        self._start = self._end = start_ms
        self._sent: list[str] = []
        self._waiting: list[str] = []
        """The last guess's words after those."""
        self._place = 0
        """Where in that guess they began."""

    def due(self, now_ms: int) -> tuple[int, int] | None:
        """The span to guess at next. When guesses are slow, they fall behind and skip nothing."""
        least, most = _STEPS_MS
        if now_ms - self._end < min(max(least, (self._end - self._start) // 4), most):
            return None
        self._end = min(now_ms, self._end + 2 * most)
        return max(self._start, self._end - WINDOW_MS), self._end

    def guessed(self, text: str) -> str:
        """The delta that a guess allows, which may be empty."""
        found = list(_WORD.finditer(text := text.strip()))
        words = [word[1].casefold() for word in found]
        first = last = _end_of(self._sent[-_TAIL:], words, self._place)
        for before, now in zip(self._waiting, words[first:], strict=False):
            if before != now:
                break
            last += 1
        delta = "".join(word[0] for word in found[first:last])
        if delta and self._sent and not first:
            delta = f" {delta}"
        self._sent += words[first:last]
        self._waiting, self._place = words[last:], last
        return delta

    def rest(self, transcript: str) -> str:
        """The last delta: what the whole turn's transcript has after the words that were sent."""
        if not self._sent:
            return transcript
        found = list(_WORD.finditer(transcript))
        words = [word[1].casefold() for word in found]
        at = _end_of(self._sent[-3 * _TAIL :], words, len(self._sent))
        return transcript[found[at - 1].end() :] if at else transcript and f" {transcript}"


def _end_of(tail: list[str], words: list[str], expected: int) -> int:
    """Where `tail` ends in `words`, by the fewest edits. Of equal places, the nearest expected."""
    edits = [0] * (len(words) + 1)
    for wanted in tail:
        above, edits = edits, [edits[0] + 1]
        for at, word in enumerate(words):
            edits.append(min(above[at] + (word != wanted), above[at + 1] + 1, edits[at] + 1))
    return min(range(len(edits)), key=lambda at: (edits[at], abs(at - expected)))
