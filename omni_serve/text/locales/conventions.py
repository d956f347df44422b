"""What CLDR does not know about a language, as its file in `data/` gives it.

A file's keys are the fields of `Conventions`. Its table `regions` has the keys that differ in a
country. Its table `words` names patterns, which any other pattern can include as `<name>`.
"""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from omni_serve.text.patterns import Match

LETTER = r"(?:[^\W\d_\u2e80-\u9fff]|[\u0900-\u0963\u0980-\u0dff])"
"""Matches a letter of a script that has spaces between its words. Unlike `\\w`, it takes in the
vowel signs of India's scripts."""
WORD_START = rf"(?<!{LETTER})"
WORD_END = rf"(?!{LETTER})"

_DATA = Path(__file__).with_name("data")
_CONTEXT_CHARS = 60
_LANGUAGES_WITHOUT_FILE = "af az be bs eo ga hy ky lt mk ms mt sq ta th"
"""CLDR spells the numbers of these languages too, so they are read with the defaults."""


class Surroundings(NamedTuple):
    """The text on each side of a number."""

    before: str = ""
    after: str = ""

    @classmethod
    def of(cls, match: Match) -> "Surroundings":
        before = match.string[max(0, match.start() - _CONTEXT_CHARS) : match.start()]
        after = match.string[match.end() : match.end() + _CONTEXT_CHARS]
        # An earlier rule may have left two spaces.
        return cls(before.replace("  ", " "), after.replace("  ", " "))

    def follows(self, words: str) -> bool:
        """Whether the pattern `words` matches the words just before. An empty one never does."""
        return bool(words) and _pattern_before(words).search(self.before) is not None

    def precedes(self, words: str) -> bool:
        """Whether the pattern `words` matches the words just after. An empty one never does."""
        return bool(words) and _pattern_after(words).match(self.after) is not None


class Reading(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One way to say a number, and when it applies. Of a list of them, the first that fits wins."""

    say: str
    """The words. A name in braces is the number by that rule set of CLDR's, as in "der {ordinal}".
    `{digits}` is the number digit by digit, and `{hundreds}` and `{rest}` are a year's halves."""
    before: str = ""
    """A pattern for the words before the number, in any letter case."""
    after: str = ""
    """A pattern for the words after it."""
    written: str = "[^a-z]*"
    """A pattern for the number itself. By default, a Roman numeral has to be in capitals."""
    suffix: str = ""
    """A pattern for what is attached to the number, such as the "e" of "3e"."""
    up_to: int | None = None
    """The largest number that is read so."""
    corrections: dict[str, str] = {}
    """Patterns in this reading's words, and what to say instead."""

    def fits(self, value: int, written: str, suffix: str, around: Surroundings) -> bool:
        return (
            (self.up_to is None or value <= self.up_to)
            and _compile(self.suffix).fullmatch(suffix) is not None
            and _compile(self.written).fullmatch(written) is not None
            and (not self.before or around.follows(self.before))
            and (not self.after or around.precedes(self.after))
        )


class Conventions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The conventions of one language. A noun is given as "singular|plural", or as one form."""

    inflects_fully: bool = False
    """Whether the readings below make numbers agree as the language's grammar asks."""

    # Numbers
    is_spelt_by_cldr: bool = True
    """If not, whole numbers keep their digits for espeak, and `minus` and `point` are needed."""
    rule_set: str = "numbering"
    """CLDR's rule set for a number that stands alone."""
    corrections: dict[str, str] = {}
    """Patterns in what CLDR gives, and what to say instead."""
    minus: str = ""
    point: str = ""
    """The words for the minus sign and the decimal mark, in place of CLDR's."""
    sign_cue: str = ""
    """A pattern for the words after which the dash of "– 3 °C" is a minus, despite the space."""
    dot: str = ""
    """The word for the full stop in a version number. By default it is the decimal mark's."""
    decimals: Literal["digits", "pairs", "fraction"] = "digits"
    """How 3.14 is read: "digits" as three point one four, "pairs" as three point fourteen, and
    "fraction" as three and fourteen hundredths."""
    to: str = ","
    """The word between the ends of a range."""
    joins: str = ""
    """A pattern for the words between two numbers that count one noun, as in "1 o 2 horas"."""
    versus: str = ","
    """The word in a score or a ratio."""
    symbols: dict[str, str] = {}
    """The words for signs such as "+". Any other sign is left to espeak."""
    cardinals: list[Reading] = []
    ordinals: list[Reading] = []
    ordinal: str = ""
    """What `<say-as>` makes of an ordinal, in the form of `Reading.say`."""
    romans: list[Reading] = []
    halves: list[Reading] = []
    """How a half is read, by the whole number before it, which may be 0."""
    denominators: dict[int, str] = {}
    fraction_join: str = ""
    """The word between a whole number and its fraction."""

    # Dates and times
    days: list[Reading] = []
    years: list[Reading] = []
    """A number of four digits that fits none of these is an amount."""
    years_of_dates: list[Reading] = msgspec.field(
        default_factory=lambda: [Reading("{numbering-year}", up_to=1999)]
    )
    """How a year is read after a month. CLDR's years from 2000 on are wrong in some languages."""
    date_cue: str = ""
    """A pattern for the words before "5/3" that make it a date."""
    times: list[Reading] = []
    """How a time is read, by its minutes. `{hour}` and `{minute}` are the bare numbers, and
    `{hours}` and `{minutes}` have their units. `suffix` matches "+" after a `time_word`."""
    hour: str = ""
    """The bare hour, in the form of `Reading.say`. By default it agrees with the word for hour."""
    time_word: str = ""
    """A pattern for the word after a time, such as "Uhr", which `times` says in its own place."""
    time_cue: str = ""
    """A pattern for the words before "14.30" that make it a time."""
    score_cue: str = ""
    """A pattern for the words before "21:19" that make it no time."""

    # Quantities
    units: dict[str, str] = {}
    """More symbols, each with CLDR's name for its unit."""
    unit_names: dict[str, str] = {}
    """Templates for units, in place of CLDR's."""
    currency_symbols: dict[str, str] = {}
    """More symbols, each with its ISO code."""
    currencies: dict[str, str] = {}
    """Everyday names by ISO code. CLDR has the formal ones, such as "US-Dollar"."""
    coins: dict[str, str] = {}
    """The name of a currency's hundredth part."""
    price: str = "{whole} {cents}"
    """How a price is read. `{cents}` is the bare number, and `{coins}` has its coin's name."""
    scales: dict[str, int] = {}
    """More abbreviations for powers of ten."""
    of: str = ""
    """The word between "million" and what it counts."""
    per: str = "/"
    """The word for the slash in a rate such as "5 €/mes"."""
    each: str = ""
    """A pattern for the words after which a unit with no number is singular."""

    # Codes
    phone_cue: str = r"tel\w*|тел\w*|fax"
    """A pattern for the words that announce a telephone number."""
    reads_phone_in_pairs: bool = False
    section_cue: str = ""
    """A pattern for the words before "3.2" that make it no decimal, such as "Kapitel"."""

    # Abbreviations and the ends of sentences
    leading: dict[str, str] = {}
    """Titles and other abbreviations that never end a sentence."""
    labels: dict[str, str] = {}
    """What is an abbreviation only before a number, such as "p."."""
    trailing: dict[str, str] = {}
    """Abbreviations that may end a sentence."""
    endings: dict[str, str] = {}
    """Abbreviations at the end of a compound, as in "Hauptstr."."""
    unexpanded: list[str] = []
    """More abbreviations for the segmenter, which are left as written, or to another rule."""
    openers: str = ""
    """A pattern for capitalised words that are likelier to begin a sentence than to be a name."""
    capitalizes_nouns: bool = False
    ordinal_by_full_stop: bool = False
    ordinal_cue: str = ""
    """A pattern for the words after which "100." is surely an ordinal."""


@lru_cache(maxsize=64)
def conventions_for(language: str, region: str = "") -> Conventions | None:
    """Return the conventions of a language such as "de", or None if there are no rules for it."""
    if language in _LANGUAGES_WITHOUT_FILE.split():
        return Conventions()
    if language not in languages_with_a_file():
        return None
    fields = msgspec.toml.decode((_DATA / f"{language}.toml").read_bytes())
    words = fields.pop("words", {})
    regions = fields.pop("regions", {})
    for regions_of_entry, changes in regions.items():
        if region in regions_of_entry.split():
            fields |= changes
    return msgspec.convert(_with_words(fields, words), Conventions, str_keys=True)


@cache
def languages_with_a_file() -> frozenset[str]:
    return frozenset(path.stem for path in _DATA.glob("*.toml"))


def _with_words(value: object, words: dict[str, str]) -> object:
    """Put the named patterns in the place of each `<name>`, anywhere within `value`."""
    if isinstance(value, dict):
        return {key: _with_words(item, words) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_words(item, words) for item in value]
    if not isinstance(value, str):
        return value
    one_line = re.sub(r"\A {4}|\n\s*", "", value)
    return re.sub(r"<(\w+)>", lambda name: f"(?:{_with_words(words[name[1]], words)})", one_line)


# The patterns are few, as they all come from the files. The cache of `re` is too small for them
# once several languages are in use.
_compile = cache(re.compile)


@cache
def _pattern_before(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{WORD_START}|(?!{LETTER}))(?:{words}) ?\Z", re.IGNORECASE)


@cache
def _pattern_after(words: str) -> re.Pattern[str]:
    return re.compile(rf" ?(?:{words}){WORD_END}", re.IGNORECASE)
