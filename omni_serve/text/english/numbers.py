"""Rules for fractions, powers, ordinals, years and plain numbers."""

import unicodedata

from omni_serve.text.english.patterns import END, NUMBER, START
from omni_serve.text.english.spelling import cardinal, number, ordinal, plural, two_digits, year
from omni_serve.text.patterns import Match, followed_by, preceded_by, rule, substitution

NAMED_POWERS = {"2": "squared", "3": "cubed"}
_NAMED_DENOMINATORS = {2: "half", 4: "quarter"}
_COMMON_LARGE_DENOMINATORS = (32, 64, 100, 1000)
_IDIOMS = {
    "24/7": "twenty four seven",
    "50/50": "fifty fifty",
    "9/11": "nine eleven",
    "20/20": "twenty twenty",
}

_SUPERSCRIPT_DIGIT = "[⁰¹²³⁴-⁹]"
_YEAR = r"(?:1\d{3}|20\d\d|2100)"
_ERA = r" (?:A- D|B C|C E)\b"
"""Matches "AD", "BC" or "CE" as the rule for eras has spelt them."""

# Each cue is a word before a number that tells a year from an amount.
_YEAR_CUE = (
    r"(?i:\b(?:in|since|until|till|years?|circa|during|early|late|mid|born|died|dated"
    r"|copyright|A- D|(?:in|since|until|built|founded) (?:about|around))|©)[ -]"
)
_WEAK_YEAR_CUE = r"(?i:\b(?:from|to|by|before|after|between|and|of|around|established)) |\("
_AMOUNT_CUE = (
    r"(?i:\b(?:about|over|under|than|nearly|almost|only|exactly|approximately|minus|plus|times"
    r"|number|page|total|costs?|scored?)|[=+×÷]) "
)
_COUNTED_THINGS = (
    r"(?: to \d+)?(?: more| other| new)? (?:people|men|women|children|feet|staff|"
    # Any word that ends in a single "s" is taken for a plural, except for these:
    r"(?!(?:was|is|has|as|this|his|its|us|does|plus|versus|elections|series)\b)[a-z]+[^\Ws]s)\b"
    r"| ?[-+×÷=] ?\d"
)
"""Matches what makes the number before it an amount: a plural noun, or arithmetic."""
_STREET_NAME = r"[A-Z]? (?:[A-Z]\w*\.? ){1,3}(?:Street|Avenue|Road|Drive|Lane|Boulevard)"


def fraction(whole: str | None, top: int, bottom: int) -> str:
    """Spells out a fraction and the whole number before it. An unusual one is read with "over"."""
    whole = (whole or "").strip()
    has_a_name = bottom <= 20 or bottom in _COMMON_LARGE_DENOMINATORS
    if not (0 < top < bottom and has_a_name):
        return f"{number(whole)} {cardinal(top)} over {cardinal(bottom)}".strip()

    name = _NAMED_DENOMINATORS.get(bottom) or ordinal(bottom).removeprefix("one ")
    if top > 1:
        part = f"{cardinal(top)} {plural(name)}"
    elif not whole:
        part = f"one {name}"
    elif name.startswith("e"):
        part = f"an {name}"
    else:
        part = f"a {name}"
    if whole:
        return f"{number(whole)} and {part}"
    return part


@rule(rf"[¼-¾⅐-⅞]|{_SUPERSCRIPT_DIGIT}+[⁄/][₀-₉]+")
def _fraction_character(match: Match) -> str:
    """Rewrites "¾" and "³/₄" as "3/4", for the next rule."""
    return unicodedata.normalize("NFKC", match[0]).replace("⁄", "/")


@rule(
    rf"{START}(?<!/)"
    r"(?:(?P<whole>\d{1,3}) +(?=\d\d?[/⁄]))?"
    r"(?P<top>\d{1,4})[/⁄](?P<bottom>\d{1,4})"
    rf"(?:th|rd)?s?{END}(?!/)"  # as in "2/3rds"
)
def _fraction_or_score(match: Match) -> str:
    """Reads the fraction "1 3/4", the score in "rated 4/5", and idioms such as "24/7"."""
    if match[0] in _IDIOMS:
        return _IDIOMS[match[0]]
    top = int(match["top"])
    bottom = int(match["bottom"])
    is_rated = preceded_by(match, r"\b(?:rated|scored?|rating)(?::| of)? ")
    if is_rated or top == bottom or followed_by(match, r" (?:stars|points)"):
        return f"{match['whole'] or ''} {cardinal(top)} out of {cardinal(bottom)}".strip()
    return fraction(match["whole"], top, bottom)


# "4.5/5", "6 / 3", "16:9" and "1.5e-3"
_decimal_score = substitution(r"(?<=\d\.\d)/(?=(?:5|10)\b)", "out of")
_division = substitution(r"(?<=\d) / (?=\d)", " divided by ")
_ratio = substitution(r"(?<=\d):(?=\d)", "to")
_scientific_notation = substitution(rf"{START}({NUMBER})[eE]\+?(-?\d{{1,3}})\b", r"\1 times 10^\2")


@rule(
    rf"(?<=[\w)])(?<!{_SUPERSCRIPT_DIGIT})"
    r"(?: ?\^ ?-?\d+"
    rf"|⁻?{_SUPERSCRIPT_DIGIT}++(?![⁺⁻]))"  # but not the charge of an ion
)
def _numeric_power(match: Match) -> str:
    """Reads the exponent in "x^2" and "10⁻³"."""
    exponent = unicodedata.normalize("NFKC", match[0]).strip("^ ").replace("−", "-")
    if exponent in NAMED_POWERS:
        return NAMED_POWERS[exponent]
    if exponent.startswith("-"):
        return f"to the power of minus {number(exponent[1:])}"
    return f"to the power of {number(exponent)}"


@rule(r"(?<=\w)(?:\^(?=[a-z]\b)|ⁿ)")
def _variable_power(match: Match) -> str:
    """Reads the exponent in "2^k" and "2ⁿ"."""
    if match[0] == "ⁿ":
        return "to the power of n"
    return "to the power of"


# "2^(n+1)"
_bracketed_power = substitution(r"(?<=[\w)])\^(?=\()", "to the power of ")


@rule(r"[₀-₉]+|[⁰¹²³⁴-⁻]+")
def _subscript_or_charge(match: Match) -> str:
    """Rewrites the small characters of "H₂O" and "Ca²⁺" as ordinary ones."""
    return unicodedata.normalize("NFKC", match[0])


@rule(rf"{START}(?P<value>\d{{1,3}}(?:,\d{{3}}){{1,5}}|\d{{1,15}})(?i:st|nd|rd|th)(?P<plural>s?)\b")
def _ordinal(match: Match) -> str:
    """Reads "21st", "1,000th" and "5ths"."""
    return ordinal(int(match["value"].replace(",", ""))) + match["plural"]


# "3x faster", but not the variable in "3x + 1"
_multiplier = substitution(rf"{START}({NUMBER})[x×](?!\w)(?! ?[-+=])", r"\1 times")


@rule(rf"{START}[1-9]\d{{2,3}}(?!\d|[.,]\d)")
def _room_or_house_number(match: Match) -> str | None:
    """Reads the numbers of rooms, flights and houses in pairs: "room 101" is "one oh one"."""
    is_house = followed_by(match, _STREET_NAME)
    if not (is_house or preceded_by(match, r"(?i:\b(?:room|flight|suite|apartment|boeing)) ")):
        return None
    value = int(match[0])
    if value % 1000 == 0:
        return None
    return f"{cardinal(value // 100)} {two_digits(value % 100)}"


@rule(
    rf"{START}(?P<first>{_YEAR})"
    r"(?P<join> (?:to|and|or|until|till|through) (?:about |around )?)"
    rf"(?P<last>{_YEAR}){END}"
)
def _pair_of_years(match: Match) -> str | None:
    """Reads both ends of "1914 to 1918" as years, and both of "1200 to 1500 men" as amounts."""
    first = int(match["first"])
    last = int(match["last"])
    counts_things = followed_by(match, _COUNTED_THINGS)
    are_round = first % 50 == 0 and last % 50 == 0
    is_amount = (
        last < first
        or (counts_things and not preceded_by(match, r"\b[Tt]he "))
        or (are_round and preceded_by(match, _AMOUNT_CUE) and not preceded_by(match, r"from \w+ "))
    )
    if not is_amount or followed_by(match, _ERA) or preceded_by(match, _YEAR_CUE):
        return f"{year(first)}{match['join']}{year(last)}"
    if counts_things:
        return f"{cardinal(first)}{match['join']}{cardinal(last)}"
    return None


@rule(rf"{START}{_YEAR}{END}")
def _year(match: Match) -> str | None:
    """Tells the year in "in 1500" from the amount in "1500 people"."""
    value = int(match[0])
    if followed_by(match, _ERA):
        return year(value)
    # In "1200 to 1500 km", the rule for units has already spelt the other end as an amount.
    spelt_amount = r" (?:to|and|or) (?:one|two) thousand(?! (?:[a-z]+ ){0,2}(?:A- D|B C))"
    if value < 1900 and followed_by(match, spelt_amount):
        return None
    if followed_by(match, _COUNTED_THINGS):
        is_year = value % 100 != 0 and preceded_by(match, _YEAR_CUE + r"|\b[Tt]he ")
    elif value < 1500:
        is_year = preceded_by(match, f"{_YEAR_CUE}|{_WEAK_YEAR_CUE}")
    else:
        is_year = not preceded_by(match, _AMOUNT_CUE)
    if is_year:
        return year(value)
    return None


# The hyphen in "COVID-19" is no minus sign.
_hyphen_before_a_number = substitution(r"(?<=[A-Za-z])-(?=\d)", " ")


@rule(NUMBER)
def _plain_number(match: Match) -> str:
    """Reads every number that no other rule has taken."""
    return number(match[0])


RULES = [
    _fraction_character,
    _fraction_or_score,
    _decimal_score,
    _division,
    _ratio,
    _scientific_notation,
    _numeric_power,
    _variable_power,
    _bracketed_power,
    _subscript_or_charge,
    _ordinal,
    _multiplier,
    _room_or_house_number,
    _pair_of_years,
    _year,
    _hyphen_before_a_number,
    _plain_number,
]
