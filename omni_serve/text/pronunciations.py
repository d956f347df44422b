"""Finds the words and phrases that have a pronunciation of their own."""

import re
from collections.abc import Callable, Mapping

MAX_GROWTH = 2_000
"""The characters that pronunciations may add to one segment."""
_START, _END = re.compile(r"(?<!\w)(?=\S)"), re.compile(r"(?<=\S)(?!\w)")


def ipa_of(said: str) -> str | None:
    """What stands between the slashes, if the pronunciation is `/IPA/`."""
    return match[1] if (match := re.fullmatch(r"\s*/([^/]+)/\s*", said)) else None


class Pronunciations:
    """Nothing is compiled but the keys that a text holds, so each request may bring its own."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        self._sizes = sorted(set(map(len, given)))

    def held_by(self, text: str) -> dict[str, str]:
        """Those in plain `text`. As in a search box, a key without capitals matches any case."""
        if not self._given:
            return {}
        ends = {end.start() for end in _END.finditer(text)}
        phrases = (
            text[at : at + size]
            for at in (start.start() for start in _START.finditer(text))
            for size in self._sizes
            if at + size in ends
        )
        keys = (key for phrase in phrases for key in (phrase, phrase.lower()))
        return {key: self._given[key] for key in keys if key in self._given}

    def rule(
        self, text: str, say: Callable[[str, str], str], warn: Callable[[str], None]
    ) -> tuple[re.Pattern[str], Callable[[re.Match[str]], str | None]] | None:
        """What applies them to `text`, longest first. `say` gets the words and their entry."""
        held, room = self.held_by(text), MAX_GROWTH

        def replace(match: re.Match[str]) -> str | None:
            nonlocal room
            if (said := held.get(match[0], held.get(match[0].lower()))) is None:
                return None
            if (room := room - len(said) + len(match[0])) < 0:
                warn(f"pronunciations may add only {MAX_GROWTH} characters to a sentence")
                return None
            return say(match[0], said)

        keys = (
            f"(?i:{re.escape(key)})" if key.islower() else re.escape(key)
            for key in sorted(held, key=len, reverse=True)
        )
        return (re.compile(rf"(?<!\w)(?:{'|'.join(keys)})(?!\w)"), replace) if held else None
