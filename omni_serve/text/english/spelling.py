"""Spells out numbers, letters and symbols as English words."""

# ruff: noqa: SIM905

import re

from omni_serve.text.english.patterns import table

_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
).split()
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_SCALES = ["thousand", "million", "billion", "trillion", "quadrillion", "quintillion"]
_IRREGULAR_ORDINALS = {
    "one": "first",
    "two": "second",
    "three": "third",
    "five": "fifth",
    "eight": "eighth",
    "nine": "ninth",
    "twelve": "twelfth",
}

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
    if value < 20:
        return _BELOW_TWENTY[value]
    if value < 100:
        tens, rest = divmod(value, 10)
        head = _TENS[tens - 2]
    elif value < 1000:
        hundreds, rest = divmod(value, 100)
        head = f"{_BELOW_TWENTY[hundreds]} hundred"
    else:
        power = min((len(str(value)) - 1) // 3, len(_SCALES))
        count, rest = divmod(value, 1000**power)
        head = f"{cardinal(count)} {_SCALES[power - 1]}"
    if rest == 0:
        return head
    return f"{head} {cardinal(rest)}"


def ordinal(value: int) -> str:
    """Spells out a position: 21 is "twenty first"."""
    *head, last = cardinal(value).split()
    regular = re.sub("y$", "ie", last) + "th"
    return " ".join([*head, _IRREGULAR_ORDINALS.get(last, regular)])


def digits(text: str) -> str:
    """Spells out each digit of `text` and drops the rest: "0-7" is "zero seven"."""
    return " ".join(_BELOW_TWENTY[int(char)] for char in text if char.isdecimal())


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
        return f"oh {_BELOW_TWENTY[value]}"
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
