"""Fractions, ordinals, powers, years and plain numbers."""

import unicodedata

from omni_serve.text.english.spelling import (
    END,
    NUMBER,
    START,
    Match,
    Rules,
    cardinal,
    follows,
    number,
    ordinal,
    plural,
    precedes,
    two_digits,
    year,
)

_IDIOMS = {
    "24/7": "twenty four seven",
    "50/50": "fifty fifty",
    "9/11": "nine eleven",
    "20/20": "twenty twenty",
}
_YEAR = r"(?:1\d{3}|20\d\d|2100)"
_ERA = r" (?:A- D|B C|C E)\b"
_WHEN = (
    r"(?i:\b(?:in|since|until|till|years?|circa|during|early|late|mid|born|died|dated"
    r"|copyright|A- D|(?:in|since|until|built|founded) (?:about|around))|©)[ -]"
)
_PERHAPS_WHEN = r"(?i:\b(?:from|to|by|before|after|between|and|of|around|established)) |\("
_HOW_MANY = (
    r"(?i:\b(?:about|over|under|than|nearly|almost|only|exactly|approximately|minus|plus|times"
    r"|number|page|total|costs?|scored?)|[=+×÷]) "
)
_COUNTED = (
    r"(?: to \d+)?(?: more| other| new)? (?:people|men|women|children|feet|staff|"
    r"(?!(?:was|is|has|as|this|his|its|us|does|plus|versus|elections|series)\b)[a-z]+[^\Ws]s)\b"
    r"| ?[-+×÷=] ?\d"
)


def fraction(whole: str | None, top: int, bottom: int) -> str:
    whole = whole and whole.strip()
    if not 0 < top < bottom or (bottom > 20 and bottom not in (32, 64, 100, 1000)):
        return f"{number(whole or '')} {cardinal(top)} over {cardinal(bottom)}".strip()
    name = {2: "half", 4: "quarter"}.get(bottom) or ordinal(bottom).removeprefix("one ")
    if top > 1:
        part = f"{cardinal(top)} {plural(name)}"
    else:
        part = f"{'one' if not whole else 'an' if name[0] == 'e' else 'a'} {name}"
    return f"{number(whole)} and {part}" if whole else part


def _fraction_or_score(match: Match) -> str:
    whole, top, bottom = match[1], int(match[2]), int(match[3])
    if match[0] in _IDIOMS:
        return _IDIOMS[match[0]]
    is_rated = follows(match, r"\b(?:rated|scored?|rating)(?::| of)? ")
    if is_rated or top == bottom or precedes(match, r" (?:stars|points)"):
        return f"{whole or ''} {cardinal(top)} out of {cardinal(bottom)}".strip()
    return fraction(whole, top, bottom)


def _power(match: Match) -> str:
    exponent = unicodedata.normalize("NFKC", match[0]).strip("^ ").replace("−", "-")
    said = number(exponent.lstrip("-"))
    named = {"2": "squared", "3": "cubed"}.get(exponent)
    return named or f"to the power of {'minus ' if exponent[0] == '-' else ''}{said}"


def _year(match: Match) -> str | None:
    value = int(match[0])
    if precedes(match, _ERA):
        return year(value)
    if (
        precedes(match, r" (?:to|and|or) (?:one|two) thousand(?! (?:[a-z]+ ){0,2}(?:A- D|B C))")
        and value < 1900
    ):
        return None  # the other end of the range had a unit
    if precedes(match, _COUNTED):
        is_year = follows(match, _WHEN + r"|\b[Tt]he ") and value % 100 != 0
    elif value < 1500:
        is_year = follows(match, f"{_WHEN}|{_PERHAPS_WHEN}")
    else:
        is_year = not follows(match, _HOW_MANY)
    return year(value) if is_year else None


def _years(match: Match) -> str | None:
    """Both ends of a range are read alike."""
    first, last = int(match[1]), int(match[3])
    is_round = first % 50 == last % 50 == 0
    is_amount = (
        last < first
        or (precedes(match, _COUNTED) and not follows(match, r"\b[Tt]he "))
        or (is_round and follows(match, _HOW_MANY) and not follows(match, r"from \w+ "))
    )
    if is_amount and not (precedes(match, _ERA) or follows(match, _WHEN)):
        return f"{cardinal(first)}{match[2]}{cardinal(last)}" if precedes(match, _COUNTED) else None
    return f"{year(first)}{match[2]}{year(last)}"


def _label(match: Match) -> str | None:
    """Rooms, flights and houses are read in pairs of digits."""
    is_house = precedes(
        match, r"[A-Z]? (?:[A-Z]\w*\.? ){1,3}(?:Street|Avenue|Road|Drive|Lane|Boulevard)"
    )
    if not (is_house or follows(match, r"(?i:\b(?:room|flight|suite|apartment|boeing)) ")):
        return None
    head, tail = divmod(int(match[0]), 100)
    return None if int(match[0]) % 1000 == 0 else f"{cardinal(head)} {two_digits(tail)}"


RULES: Rules = [
    (
        r"[¼-¾⅐-⅞]|[⁰¹²³⁴-⁹]+[⁄/][₀-₉]+",
        lambda m: unicodedata.normalize("NFKC", m[0]).replace("⁄", "/"),
    ),
    (
        rf"{START}(?<!/)(?:(\d{{1,3}}) +(?=\d\d?[/⁄]))?"
        rf"(\d{{1,4}})[/⁄](\d{{1,4}})(?:th|rd)?s?{END}(?!/)",
        _fraction_or_score,
    ),
    (r"(?<=\d\.\d)/(?=(?:5|10)\b)", "out of"),
    (r"(?<=\d) / (?=\d)", " divided by "),
    (r"(?<=\d):(?=\d)", "to"),
    (rf"{START}({NUMBER})[eE]\+?(-?\d{{1,3}})\b", r"\1 times 10^\2"),
    (r"(?<=[\w)])(?<![⁰¹²³⁴-⁹])(?: ?\^ ?-?\d+|⁻?[⁰¹²³⁴-⁹]++(?![⁺⁻]))", _power),
    (r"(?<=\w)(?:\^(?=[a-z]\b)|ⁿ)", lambda m: "to the power of" + " n" * (m[0] == "ⁿ")),
    (r"(?<=[\w)])\^(?=\()", "to the power of "),
    (r"[₀-₉]+|[⁰¹²³⁴-⁻]+", lambda m: unicodedata.normalize("NFKC", m[0])),
    (
        rf"{START}(\d{{1,3}}(?:,\d{{3}}){{1,5}}|\d{{1,15}})(?i:st|nd|rd|th)(s?)\b",
        lambda m: ordinal(int(m[1].replace(",", ""))) + m[2],
    ),
    (rf"{START}({NUMBER})[x×](?!\w)(?! ?[-+=])", r"\1 times"),
    (rf"{START}[1-9]\d{{2,3}}(?!\d|[.,]\d)", _label),
    (
        rf"{START}({_YEAR})( (?:to|and|or|until|till|through) (?:about |around )?)({_YEAR}){END}",
        _years,
    ),
    (rf"{START}{_YEAR}{END}", _year),
    (r"(?<=[A-Za-z])-(?=\d)", " "),
    (NUMBER, lambda m: number(m[0])),
]
