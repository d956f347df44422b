"""Cuts a text that holds direction into segments, pauses and changes of voice.

In a segment, a stand-in takes the place of each span. It is one word that no rule cuts or
rewrites: a Tangut letter that numbers the span, after two Latin ones that keep its letter case.
"""

import re
from collections.abc import Callable, Iterator

from omni_serve.text.direction import Change, Director, Pause, Span
from omni_serve.text.segmenter import Segment, Segmenter

_FIRST, _COUNT = 0x17000, 6_000
"""More numbers than a segment has characters."""
_TANGUT = re.compile(f"[{chr(_FIRST)}-{chr(_FIRST + _COUNT - 1)}]")
_STAND_IN = re.compile(f"(?:[Qq]z)?({_TANGUT.pattern})")


class Script:
    """The arguments are the Director's. With `as_written`, tags are text like any other."""

    def __init__(
        self,
        segmenter: Segmenter,
        warn: Callable[[str], None],
        accepts: Callable[[str], bool],
        allows_tags: bool = False,
        as_written: bool = False,
    ) -> None:
        self._segmenter, self._warn, self._as_written = segmenter, warn, as_written
        self._director = Director(warn, accepts, allows_tags, lambda: segmenter.in_code)
        self._spans: dict[str, Span] = {}
        self._made = 0

    def feed(self, text: str, last: bool = False) -> Iterator[Segment | Pause | Change]:
        """Deal with each before taking the next: stand-ins are used again."""
        if not self._as_written and _TANGUT.search(text):
            self._warn("Tangut letters were skipped")
            text = _TANGUT.sub("", text)
        for event in [text] if self._as_written else self._director.feed(text, last):
            if isinstance(event, str | Span):
                given = event if isinstance(event, str) else self.stand_in(event)
                yield from self._segmenter.feed(given)
            else:
                yield from self._segmenter.flush(clause=isinstance(event, Change))
                yield event
        if last:
            yield from self._segmenter.close()

    def stand_in(self, span: Span) -> str:
        number = chr(_FIRST + self._made % _COUNT)
        self._spans[number], self._made = span, self._made + 1
        first = span.written[:1]
        return ("Qz" if first.isupper() else "qz" if first.islower() else "") + number

    def parts(self, text: str) -> list[str | Span]:
        """Text and spans by turns, with text at both ends."""
        parts = _STAND_IN.split(text) if self._spans else [text]
        return [self._spans.get(p, Span(p, p)) if at % 2 else p for at, p in enumerate(parts)]

    def filled(self, text: str, fill: Callable[[Span], str]) -> str:
        return "".join(p if isinstance(p, str) else fill(p) for p in self.parts(text))
