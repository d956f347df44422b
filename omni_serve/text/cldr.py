"""What Unicode's CLDR knows about a locale: number words, separators, units, money and dates.

The data comes through ICU, its reference implementation, which reads it from a mapped file as it
is needed. ICU only formats, so a name or a separator is found by formatting a sample.
"""

import re
from datetime import datetime
from decimal import Decimal
from functools import cached_property, lru_cache

from icu4py.messageformat import MessageFormat

MAX_SPELT_DIGITS = 15
"""ICU computes some rules in floating point, which holds no more digits than this."""

_FORMATTED_NUMBER = re.compile(r"\d+(?:\D\d+)?")
_SOFT_HYPHENS_AND_DIRECTION_MARKS = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u061c"))
_SAMPLE_YEAR = 2033
_SAMPLE_DAY = 22


class Cldr:
    """The data of one locale, such as "de" or "es_MX". Get one from `cldr_for`.

    A template is a phrase with `{}` where its number goes, such as "{} Kilowattstunden".
    """

    def __init__(self, locale: str) -> None:
        self._locale = f"{locale}@calendar=gregorian;numbers=latn"
        self._formats: dict[str, MessageFormat] = {}

    def spell(self, value: int | float, rule_set: str = "numbering") -> str:
        """Spell out a number by one of CLDR's rule sets, such as "ordinal-feminine"."""
        return self._format(f"spellout,%spellout-{rule_set}", value)

    @cached_property
    def minus_word(self) -> str:
        return self.spell(-7).removesuffix(self.spell(7)).strip()

    @cached_property
    def point_word(self) -> str:
        """The word for the decimal mark."""
        return self.spell(7.8).removeprefix(self.spell(7)).removesuffix(self.spell(8)).strip()

    @cached_property
    def decimal_mark(self) -> str:
        return self._format("number", 1.5)[1]

    @cached_property
    def group_mark(self) -> str:
        return self._format("number", 10_000)[2]

    @cached_property
    def puts_month_first(self) -> bool:
        """Whether 3/4/2026 is in March."""
        numbers = re.findall(r"\d+", self._format_date("dMy", month=11))
        return numbers[0] == "11"

    @cached_property
    def puts_currency_first(self) -> bool:
        return self._template("currency/EUR", Decimal(2)).endswith("{}")

    def is_singular(self, count: Decimal) -> bool:
        """Whether a noun stays singular after `count`, as in the French "1,5 litre"."""
        return self._format("plural,one {one} other {other}", float(count)) == "one"

    def unit_template(self, unit: str, count: Decimal) -> str:
        """Name a unit, such as "kilowatt-hour", in the form that agrees with `count`."""
        return self._template(f"unit/{unit} unit-width-full-name", count)

    def unit_symbol(self, unit: str) -> str:
        return _without_number(self._template(f"unit/{unit}", Decimal(2)))

    def rate_template(self, unit: str) -> str:
        """Return a template such as "{} pro Stunde", whose `{}` stands for a whole quantity."""
        grams = self.unit_template("gram", Decimal(5))
        return self.unit_template(f"gram-per-{unit}", Decimal(5)).replace(grams, "{}")

    def currency_template(self, code: str, count: Decimal) -> str:
        """Name a currency, such as "EUR", in the form that agrees with `count`."""
        return self._template(f"currency/{code} unit-width-full-name", count)

    def currency_symbol(self, code: str) -> str:
        return _without_number(self._template(f"currency/{code}", Decimal(2)))

    def names_power(self, power: int) -> bool:
        """Whether a power of ten has a word of its own: 6 has in English, and 5 in Hindi."""
        return re.findall(r"\d+", self._format("number,::compact-long", 2 * 10**power)) == ["2"]

    def scale_template(self, power: int, count: Decimal) -> str:
        """Name a power of ten, as in "{} Millionen". `count` must be below the next named one."""
        return _as_template(self._format("number,::compact-long .#", count * 10**power))

    def scale_abbreviation(self, power: int) -> str:
        """Return an abbreviation such as "Mio.", or "" if the power of ten has no name."""
        formatted = self._format("number,::compact-short", 2 * 10**power)
        if re.findall(r"\d+", formatted) != ["2"]:
            return ""
        return formatted.replace("2", "").strip()

    def date_template(self, month: int, *, has_day: bool, has_year: bool) -> str:
        """Return a template such as "{day} de marzo de {year}"."""
        skeleton = "d" * has_day + "MMMM" + "y" * has_year
        # A full stop after a number makes an ordinal of it, which the number's words will show.
        template = re.sub(rf"{_SAMPLE_YEAR}\.?", "{year}", self._format_date(skeleton, month))
        return re.sub(rf"{_SAMPLE_DAY}\.?", "{day}", template)

    def month_name(self, month: int, pattern: str = "MMMM") -> str:
        """Return the month's name in the form that it has after a day. "MMM" abbreviates it."""
        return self._format(f"date,{pattern}", _sample_date(month))

    def weekday_name(self, weekday: int, pattern: str = "EEEE") -> str:
        """Return the name of a day of the week, where Monday is 0. "EEE" abbreviates it."""
        date = datetime.fromisocalendar(_SAMPLE_YEAR, 10, weekday + 1).replace(hour=12)
        return self._format(f"date,{pattern}", date)

    def _format_date(self, skeleton: str, month: int) -> str:
        return self._format(f"date,::{skeleton}", _sample_date(month))

    def _template(self, skeleton: str, count: Decimal) -> str:
        precision = "precision-integer" if count == int(count) else ".0"
        return _as_template(self._format(f"number,::{skeleton} {precision} group-off", count))

    def _format(self, style: str, value: int | float | Decimal | datetime) -> str:
        if style not in self._formats:
            self._formats[style] = MessageFormat(f"{{value,{style}}}", self._locale)
        text = self._formats[style].format({"value": value})
        return re.sub(r"\s", " ", text.translate(_SOFT_HYPHENS_AND_DIRECTION_MARKS))


@lru_cache(maxsize=64)
def cldr_for(locale: str) -> Cldr:
    return Cldr(locale)


def _sample_date(month: int) -> datetime:
    return datetime(_SAMPLE_YEAR, month, _SAMPLE_DAY, hour=12)


def _as_template(formatted: str) -> str:
    return _FORMATTED_NUMBER.sub("{}", formatted, count=1)


def _without_number(template: str) -> str:
    return template.replace("{}", "").strip()
