"""Numbers as words, and what the rules share."""

# ruff: noqa: SIM905

import re
from collections.abc import Iterable

from omni_serve.text.rewrite import NUMERIC, Replacement

Rules = list[tuple[str, Replacement]]
Match = re.Match[str]

NUMBER = NUMERIC + r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
START = NUMERIC + r"(?<!\w)(?<!\d[.,])"
"""Before a number, and not inside a word or another number."""
END = r"(?!\w|[.,]\d)"
DASH = r"(?: ?[-–] ?|[—~])"

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
).split()
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_SCALES = ["thousand", "million", "billion", "trillion", "quadrillion", "quintillion"]
_ORDINALS = {
    "one": "first",
    "two": "second",
    "three": "third",
    "five": "fifth",
    "eight": "eighth",
    "nine": "ninth",
    "twelve": "twelfth",
}


def cardinal(value: int) -> str:
    if value < 20:
        return _SMALL[value]
    if value < 100:
        head, rest = _TENS[value // 10 - 2], value % 10
    elif value < 1000:
        head, rest = f"{_SMALL[value // 100]} hundred", value % 100
    else:
        power = min((len(str(value)) - 1) // 3, len(_SCALES))
        count, rest = divmod(value, 1000**power)
        head = f"{cardinal(count)} {_SCALES[power - 1]}"
    return f"{head} {cardinal(rest)}" if rest else head


def ordinal(value: int) -> str:
    *head, last = cardinal(value).split()
    return " ".join([*head, _ORDINALS.get(last) or re.sub("y$", "ie", last) + "th"])


def digits(text: str) -> str:
    return " ".join(_SMALL[int(char)] for char in text if char.isdecimal())


def number(text: str) -> str:
    """A match of NUMBER. One that can only be a code is read digit by digit."""
    whole, _, fraction = text.replace(",", "").partition(".")
    is_code = len(whole) > 9 and "," not in text and not whole.endswith("000")
    if not whole or is_code or len(whole) > 21 or whole[0] == "0":
        said = digits(whole)
    else:
        said = cardinal(int(whole))
    return f"{said} point {digits(fraction)}".strip() if fraction else said


def two_digits(value: int) -> str:
    """The end of a year or of a time of day."""
    return "hundred" if value == 0 else f"oh {_SMALL[value]}" if value < 10 else cardinal(value)


def year(value: int) -> str:
    if value < 1000 or value % 1000 < 10:
        return cardinal(value)
    return f"{cardinal(value // 100)} {two_digits(value % 100)}"


def plural(words: str) -> str:
    if words.endswith("foot"):
        return words.removesuffix("foot") + "feet"
    if words.endswith(("s", "z")):
        return words
    return re.sub(r"(?<!a)y$", "ie", words) + ("es" if words.endswith(("ch", "x")) else "s")


def letters(text: str) -> str:
    """The hyphen keeps espeak from taking the letter A for the article."""
    return " ".join("A-" if char == "A" else char for char in text.upper() if char.isalpha())


def table(text: str) -> dict[str, str]:
    """From "kg kgs=kilogram, g=gram": entries between commas, each for one or more keys."""
    entries = (entry.split("=") for entry in text.split(","))
    return {key: " ".join(value.split()) for keys, value in entries for key in keys.split()}


SYMBOLS = table(
    "& &&=and, @=at, +=plus, ±=plus or minus, ×=times, ÷=divided by, ≈=approximately, %=percent,"
    "≠=is not equal to, ≤=less than or equal to, ≥=greater than or equal to, °=degrees,"
    "→ ⇒ ->=to, §=section, §§=sections, ¶=paragraph, ©=copyright, №=number, √=the square root of,"
    "∞=infinity, π=pi, ‰=per mille, −=minus, $=dollars, €=euros, £=pounds, ♯=sharp, ♭=flat,"
    "∛=the cube root of, ∈=in, ∉=not in, ∪=union, ∩=intersection, ∀=for all, ∝=is proportional to"
) | {"=": "equals", "==": "equals", "=>": "to"}
SYMBOLS |= {"!=": SYMBOLS["≠"], "<=": SYMBOLS["≤"], ">=": SYMBOLS["≥"], "+/-": SYMBOLS["±"]}


def any_of(keys: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(keys, key=len, reverse=True)))})"


def follows(match: Match, pattern: str) -> bool:
    """Whether the text just before the match ends with `pattern`."""
    start = match.start()
    return re.compile(rf"(?:{pattern})\Z").search(match.string, start - 40, start) is not None


def precedes(match: Match, pattern: str) -> bool:
    return re.match(pattern, match.string[match.end() : match.end() + 40]) is not None


def full_stop(match: Match) -> str:
    """The full stop that an abbreviation shares with the end of its sentence."""
    return "." if match[0].endswith(".") and precedes(match, r"[\"'”’)]*\Z") else ""
