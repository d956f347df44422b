"""The rule for titles and other abbreviations, and what the segmenter asks about them."""

import re
from collections.abc import Iterable
from functools import lru_cache

from omni_serve.text.dialects import parse_locale
from omni_serve.text.locales.conventions import (
    WORD_END,
    WORD_START,
    Conventions,
    Surroundings,
    conventions_for,
)
from omni_serve.text.patterns import Match, any_of, full_stop, rule
from omni_serve.text.rewrite import Rule

_NUMBER_FOLLOWS = r"\d.*|(?-i:[IVXL]{2,}|[IVX](?!\w))"


class Abbreviations:
    """The abbreviations of one language.

    An entry also matches with a capital first letter, and without the spaces inside it.
    """

    def __init__(self, conventions: Conventions) -> None:
        self.conventions = conventions
        self._leading = _with_variants(conventions.leading)
        self._labels = _with_variants(conventions.labels)
        self._trailing = _with_variants(conventions.trailing)
        self._unexpanded = _with_variants(dict.fromkeys(conventions.unexpanded, ""))
        self._all = [*self._leading, *self._labels, *self._trailing]

    def rules(self) -> list[Rule]:
        return [
            rule(rf"{WORD_START}(?<![.@/]){_any_abbreviation(self._all)}")(self._expand),
            rule(rf"\b(?P<stem>\w{{3,40}}?)(?P<ending>{any_of(self.conventions.endings)})")(
                self._expand_ending
            ),
        ]

    def ends_sentence(self, before: str, following: str) -> bool | None:
        """Whether a full stop between the text `before` and the word `following` ends a sentence.

        Returns None if it belongs to no abbreviation of this language.
        """
        text = before + "."
        last_part = re.split(r"[\s.(]", before)[-1]
        first_part = following.partition(".")[0]
        if any(f" {last_part}. {first_part}." in f" {entry}" for entry in self._all):
            return False  # It is within one, such as "EE. UU.".
        if _ends_with(text, self._leading):
            return False
        if Surroundings(after=following).precedes(_NUMBER_FOLLOWS) and _ends_with(
            text, self._labels
        ):
            return False
        if text.endswith(tuple(self.conventions.endings)):
            return self.opens_sentence(following)
        is_unexpanded = _ends_with(text, self._unexpanded)
        if is_unexpanded or _ends_with(text, self._trailing):
            if is_unexpanded or self.conventions.capitalizes_nouns:
                return self.opens_sentence(following)
            return not following[:1].isdigit()
        return None

    def opens_sentence(self, word: str) -> bool:
        """Whether a word is capitalised, and likelier to begin a sentence than to be a name."""
        is_initial = len(word) == 2 and word[1] == "."
        is_opener = Surroundings(after=word).precedes(self.conventions.openers)
        return is_opener and word[0].isupper() and not is_initial

    def _expand(self, match: Match) -> str | None:
        written = match[0]
        around = Surroundings.of(match)
        if written in self._labels and around.precedes(_NUMBER_FOLLOWS):
            return self._labels[written]
        if written in self._trailing:
            return self._trailing[written] + full_stop(match)
        if written not in self._leading or self._is_an_initial(written, around):
            return None
        return self._leading[written] + full_stop(match)

    def _expand_ending(self, match: Match) -> str:
        return match["stem"] + self.conventions.endings[match["ending"]] + full_stop(match)

    def _is_an_initial(self, written: str, around: Surroundings) -> bool:
        """Tells the initial in "J. M. Coetzee" from the title in "selon M. Petit"."""
        if not (len(written) == 2 and written[0].isupper() and written[1] == "."):
            return False
        if not around.precedes(r"\w.*"):
            return True
        previous = re.search(r"(\w+)(\.?)[ -]?\Z", around.before)
        if previous is None:
            return False
        if previous[2]:
            return len(previous[1]) == 1
        is_name = previous[1][0].isupper() and not self.opens_sentence(previous[1])
        return is_name or previous[1].isdigit()


@lru_cache(maxsize=64)
def abbreviations_for(language: str) -> Abbreviations:
    return Abbreviations(conventions_for(*parse_locale(language)) or Conventions())


def _with_variants(entries: dict[str, str]) -> dict[str, str]:
    variants = {}
    for written, said in entries.items():
        for spelling in (written, written.replace(". ", ".")):
            # A single capital with a full stop would be an initial.
            if len(spelling) > 2:
                variants[_capitalized(spelling)] = _capitalized(said)
            variants[spelling] = said
    return variants | entries


def _capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def _any_abbreviation(entries: Iterable[str]) -> str:
    """One that ends in a letter must end its word too. After a full stop, a name may follow."""
    alternatives = []
    for entry in sorted(set(entries), key=lambda entry: (-len(entry), entry)):
        if entry.endswith("."):
            alternatives.append(re.escape(entry) + r"(?![a-z]|\w\.)")
        else:
            alternatives.append(re.escape(entry) + WORD_END)
    return f"(?:{'|'.join(alternatives) or '(?!)'})"


def _ends_with(text: str, entries: Iterable[str]) -> bool:
    """Whether `text` ends with one of `entries`, as a whole word."""
    stems = [text.removesuffix(entry) for entry in entries if text.endswith(entry)]
    return any(not stem[-1:].isalpha() for stem in stems)
