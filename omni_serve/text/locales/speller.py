"""Parses a number as a locale writes it, and spells it out to agree with the words around it."""

import re
from dataclasses import dataclass
from decimal import Decimal

from omni_serve.text.cldr import MAX_SPELT_DIGITS, Cldr
from omni_serve.text.locales.conventions import WORD_START, Conventions, Reading, Surroundings
from omni_serve.text.rewrite import NUMERIC

START = NUMERIC + r"(?<!\d)(?<!\d[.,'’])"
"""Goes before a number, so that it does not match inside another."""
END = r"(?![.,]?\d)"
"""Goes after a number, so that it does not match only the beginning of another."""
NUMBER = (
    rf"(?:{WORD_START}[1-9]\d{{0,2}}(?: \d{{3}}){{1,6}}(?!\d)(?:[.,]\d+)?"  # "25 000,5"
    r"|\d++(?:[.,'’]\d++)*+)"
)
"""Matches digits with any marks between them. `NumberSpeller.parse` tells what the marks are."""
FRACTION = r"(?:\d{1,3} )?[1-9]/(?:10|[2-9])(?![\d/])"

_PLAIN = re.compile(r"(?P<whole>\d+)(?:[.,](?P<decimals>\d+))?")
_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<mark>[ .,'’])(?:\d{3}(?P=mark))*\d{3}"
    r"|[1-9]\d?(?:,\d\d)+,\d{3})"  # India's lakhs and crores
    r"(?:(?!(?P=mark))[.,](?P<decimals>\d+))?"
)
_FRACTION_PARTS = re.compile(r"(?:(?P<whole>\d+) )?(?P<top>\d+)/(?P<bottom>\d+)")
_MAX_UNGROUPED_DIGITS = 9
_MAX_DECIMALS_IN_FRACTION = 3


@dataclass(frozen=True)
class Numeral:
    whole: str
    """The digits before the decimal mark."""
    decimals: str = ""
    fraction: tuple[int, int] | None = None
    is_grouped: bool = False

    @property
    def is_whole(self) -> bool:
        return not self.decimals and self.fraction is None

    @property
    def count(self) -> Decimal:
        """A number below 200 that a noun agrees with as it does with this one."""
        significant = self.whole.lstrip("0")
        last_digits = int(significant[-2:] or 0)
        if len(significant) > 2:
            last_digits += 100
        if self.fraction and last_digits == 0:
            return Decimal(1)
        if self.is_whole:
            return Decimal(last_digits)
        return last_digits + Decimal("0.5")


class NumberSpeller:
    def __init__(self, cldr: Cldr, conventions: Conventions) -> None:
        self.cldr = cldr
        self.conventions = conventions
        self._corrections = [
            (re.compile(pattern), said) for pattern, said in conventions.corrections.items()
        ]
        self.minus = conventions.minus or cldr.minus_word
        self.point = conventions.point or cldr.point_word
        self.dot = conventions.dot or self.point

    def parse(self, text: str) -> Numeral | None:
        """Parse a match of `NUMBER` or `FRACTION`. Returns None for one such as "1.2.3"."""
        fraction = _FRACTION_PARTS.fullmatch(text)
        if fraction:
            top_and_bottom = (int(fraction["top"]), int(fraction["bottom"]))
            return Numeral(fraction["whole"] or "0", fraction=top_and_bottom)
        plain = _PLAIN.fullmatch(text)
        grouped = _GROUPED.fullmatch(text)
        if grouped and (not plain or self._groups_digits(grouped["mark"])):
            whole = re.sub(r"\D", "", grouped["whole"])
            return Numeral(whole, grouped["decimals"] or "", is_grouped=True)
        if plain:
            return Numeral(plain["whole"], plain["decimals"] or "")
        return None

    def say(self, numeral: Numeral, around: Surroundings) -> str:
        if numeral.fraction:
            return self._say_fraction(int(numeral.whole), *numeral.fraction, around)
        if numeral.decimals:
            return self._say_decimal(numeral)
        if _is_code(numeral):
            return self.digits(numeral.whole)
        return self.cardinal(int(numeral.whole), around)

    def say_with_noun(self, numeral: Numeral, template: str, before: str = "") -> str:
        """Put a number into a template such as "{} horas", in the form that the noun asks for."""
        noun = template.partition("{}")[2]
        said = self.say(numeral, Surroundings(before, noun))
        return self.correct(template.replace("{}", f" {said} "))

    def cardinal(self, value: int, around: Surroundings) -> str:
        return self.read(self.conventions.cardinals, value, around) or self.alone(value)

    def alone(self, value: int) -> str:
        """Spell out a whole number that counts nothing."""
        if not self.conventions.is_spelt_by_cldr:
            return str(value)
        return self.correct(self.cldr.spell(value, self.conventions.rule_set))

    def digits(self, text: str) -> str:
        return " ".join(self.alone(int(digit)) for digit in text)

    def part(self, text: str) -> str:
        """Spell out one run of digits in a code or a version, with any zeros before it."""
        if _is_code(Numeral(text)):
            return self.digits(text)
        return self.alone(int(text))

    def read(
        self,
        readings: list[Reading],
        value: int,
        around: Surroundings,
        *,
        written: str = "",
        suffix: str = "",
        parts: dict[str, str] | None = None,
    ) -> str | None:
        """Say a number by the first of `readings` that fits, or return None if none does."""
        for reading in readings:
            if reading.fits(value, written or str(value), suffix, around):
                words = self.fill(reading.say, value, parts)
                for pattern, said in reading.corrections.items():
                    words = re.sub(pattern, said, words)
                return words
        return None

    def fill(self, say: str, value: int, parts: dict[str, str] | None = None) -> str:
        """Fill in a `Reading.say`. `parts` has the words for any further names in it."""

        def words_for(match: re.Match[str]) -> str:
            name = match[1]
            if parts and name in parts:
                return parts[name]
            if name == "digits":
                return self.digits(str(value))
            if name == "hundreds":
                return self.alone(value // 100)
            if name == "rest":
                return self.alone(value % 100)
            if not self.conventions.is_spelt_by_cldr:
                return str(value)
            return self.cldr.spell(value, name)

        return self.correct(re.sub(r"\{([\w-]+)\}", words_for, say))

    def correct(self, words: str) -> str:
        words = " ".join(words.split()).replace(" ,", ",")
        for pattern, said in self._corrections:
            words = pattern.sub(said, words)
        return words

    def unit(self, unit: str, count: Decimal) -> str:
        """Return the template of a unit that CLDR knows, such as "kilowatt-hour"."""
        if unit in self.conventions.unit_names:
            return self.inflect(self.conventions.unit_names[unit], count)
        template = self.cldr.unit_template(unit, count)
        return template.replace("/", f" {self.conventions.per} ")

    def inflect(self, forms: str, count: Decimal) -> str:
        """Choose from a noun's "singular|plural"."""
        singular, _, plural = forms.partition("|")
        if plural and not self.cldr.is_singular(count):
            return plural
        return singular

    def _groups_digits(self, mark: str) -> bool:
        """Whether the one mark in "1.500" or "1,500" separates thousands."""
        if mark == ",":
            return self.cldr.group_mark == ","
        return self.cldr.decimal_mark != "."

    def _say_decimal(self, numeral: Numeral) -> str:
        decimals = numeral.decimals
        style = self.conventions.decimals
        is_short = len(decimals) <= _MAX_DECIMALS_IN_FRACTION and len(numeral.whole) < 7
        # CLDR's rules take a value, which has no zeros at either end.
        has_outer_zero = decimals.endswith("0") or numeral.whole.startswith("0")
        if style == "fraction" and is_short and not has_outer_zero:
            return self.cldr.spell(float(f"{numeral.whole}.{decimals}"))
        if _is_code(numeral):
            whole = self.digits(numeral.whole)
        else:
            whole = self.alone(int(numeral.whole))
        if style != "digits" and len(decimals) == 2:
            return f"{whole} {self.point} {self.part(decimals)}"
        return f"{whole} {self.point} {self.digits(decimals)}"

    def _say_fraction(self, whole: int, top: int, bottom: int, around: Surroundings) -> str:
        conventions = self.conventions
        if (top, bottom) == (1, 2) and conventions.halves:
            return self.read(conventions.halves, whole, around) or ""
        if top < bottom and bottom in conventions.denominators:
            name = self.inflect(conventions.denominators[bottom], Decimal(top))
            fraction = f"{self.cardinal(top, Surroundings(after=name))} {name}"
        else:
            fraction = f"{self.alone(top)} {conventions.symbols.get('/', '/')} {self.alone(bottom)}"
        if whole == 0:
            return fraction
        return self.correct(f"{self.alone(whole)} {conventions.fraction_join} {fraction}")


def _is_code(numeral: Numeral) -> bool:
    """Whether the digits before the decimal mark can only be read one by one."""
    whole = numeral.whole
    if len(whole) > MAX_SPELT_DIGITS or (len(whole) > 1 and whole.startswith("0")):
        return True
    is_amount = numeral.is_grouped or whole.endswith("000")
    return len(whole) > _MAX_UNGROUPED_DIGITS and not is_amount
