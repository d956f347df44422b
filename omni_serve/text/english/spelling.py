"""Spells out numbers, letters and symbols as English words."""

import re
from functools import lru_cache

from omni_serve.text.cldr import cldr_for
from omni_serve.text.patterns import table

_CLDR = cldr_for("en")
_SCALES_BEYOND_CLDR = {10**18: "quintillion", 10**15: "quadrillion"}

SYMBOLS = table(
    "& &&=and, @=at, +=plus, ±=plus or minus, ×=times, ÷=divided by, ≈=approximately, %=percent,"
    "≠=is not equal to, ≤=less than or equal to, ≥=greater than or equal to, °=degrees,"
    "→ ⇒ ->=to, §=section, §§=sections, ¶=paragraph, ©=copyright, №=number, √=the square root of,"
    "∞=infinity, π=pi, ‰=per mille, −=minus, $=dollars, €=euros, £=pounds, ♯=sharp, ♭=flat,"
    "∛=the cube root of, ∈=in, ∉=not in, ∪=union, ∩=intersection, ∀=for all, ∝=is proportional to"
) | {"=": "equals", "==": "equals", "=>": "to"}
SYMBOLS |= {"!=": SYMBOLS["≠"], "<=": SYMBOLS["≤"], ">=": SYMBOLS["≥"], "+/-": SYMBOLS["±"]}


def cardinal(value: int) -> str:
    """Spells out a whole number that is not negative: 121 is "one hundred twenty one"."""
    return _spell(value, "numbering")


def ordinal(value: int) -> str:
    """Spells out a position: 21 is "twenty first"."""
    return _spell(value, "ordinal")


@lru_cache(maxsize=4096)
def _spell(value: int, rule_set: str) -> str:
    for scale, name in _SCALES_BEYOND_CLDR.items():
        count, rest = divmod(value, scale)
        if count and rest:
            return f"{cardinal(count)} {name} {_spell(rest, rule_set)}"
        if count:
            return f"{cardinal(count)} {name}" + "th" * (rule_set == "ordinal")
    return _CLDR.spell(value, rule_set).replace("-", " ")


def digits(text: str) -> str:
    """Spells out each digit of `text` and drops the rest: "0-7" is "zero seven"."""
    return " ".join(cardinal(int(char)) for char in text if char.isdecimal())


def number(text: str) -> str:
    """Spells out a match of `NUMBER`. One that can only be a code is read digit by digit."""
    whole, _, decimals = text.replace(",", "").partition(".")
    is_code = len(whole) > 9 and "," not in text and not whole.endswith("000")
    if not whole or is_code or len(whole) > 21 or whole.startswith("0"):
        spoken = digits(whole)
    else:
        spoken = cardinal(int(whole))
    if not decimals:
        return spoken
    return f"{spoken} point {digits(decimals)}".strip()


def two_digits(value: int) -> str:
    """Spells out the last two digits of a year or a time of day: 5 is "oh five"."""
    if value == 0:
        return "hundred"
    if value < 10:
        return f"oh {cardinal(value)}"
    return cardinal(value)


def year(value: int) -> str:
    """Spells out a year: 1906 is "nineteen oh six", and 2006 is "two thousand six"."""
    if value < 1000 or value % 1000 < 10:
        return cardinal(value)
    return f"{cardinal(value // 100)} {two_digits(value % 100)}"


def plural(name: str) -> str:
    """Returns the plural of the name of a unit, a fraction or a decade."""
    if name.endswith("foot"):
        return name.removesuffix("foot") + "feet"
    if name.endswith(("s", "z")):
        return name
    if name.endswith(("ch", "x")):
        return name + "es"
    return re.sub(r"(?<!a)y$", "ie", name) + "s"


def letters(text: str) -> str:
    """Spells out each letter of `text` and drops the rest: "b.c." is "B C"."""
    spelt = " ".join(char for char in text.upper() if char.isalpha())
    # The hyphen keeps espeak from taking the letter A for the article.
    return spelt.replace("A", "A-")
