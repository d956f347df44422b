"""Finds the words and phrases that have a pronunciation of their own."""

import re
from collections.abc import Callable, Mapping

MAX_GROWTH = 2_000
"""The characters that pronunciations may add to one segment."""
_START, _END = re.compile(r"(?<!\w)\S"), re.compile(r"(?<=\S)(?!\w)")


def ipa_of(said: str) -> str | None:
    """What stands between the slashes, if the pronunciation is `/IPA/`."""
    return match[1] if (match := re.fullmatch(r"\s*/([^/]+)/\s*", said)) else None


class Pronunciations:
    """Nothing is compiled but the phrases that a text holds, so each request may bring its own."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        self.applied: dict[str, str] = {}
        sizes: dict[str, set[int]] = {}
        for key in given:
            sizes.setdefault(key[:1].lower(), set()).add(len(key))
        self._sizes = {letter: sorted(own, reverse=True) for letter, own in sizes.items()}
        """Of the keys, by their first letter, longest first."""

    def _held_by(self, text: str) -> dict[str, str]:
        """The longest at each place, as written. A key without capitals matches any case."""
        ends, held, at = {end.start() for end in _END.finditer(text)}, {}, 0
        while start := _START.search(text, at):
            first, at = start.span()
            for size in self._sizes.get(start[0].lower(), ()):
                if first + size not in ends:
                    continue
                phrase = text[first : first + size]
                if (said := self._given.get(phrase, self._given.get(phrase.lower()))) is not None:
                    held[phrase], at = said, first + size
                    break
        return held

    def rule(
        self, text: str, say: Callable[[str, str], str], warn: Callable[[str], None]
    ) -> tuple[re.Pattern[str], Callable[[re.Match[str]], str | None]] | None:
        """What applies them to `text`, longest first. `say` gets the words and their entry."""
        held, room = self._held_by(text) if self._given else {}, MAX_GROWTH

        def replace(match: re.Match[str]) -> str | None:
            nonlocal room
            said = held[match[0]]
            if (room := room - len(said) + len(match[0])) < 0:
                warn(f"pronunciations may add only {MAX_GROWTH} characters to a sentence")
                return None
            self.applied[match[0] if match[0] in self._given else match[0].lower()] = said
            return say(match[0], said)

        keys = map(re.escape, sorted(held, key=len, reverse=True))
        return (re.compile(rf"(?<!\w)(?:{'|'.join(keys)})(?!\w)"), replace) if held else None
