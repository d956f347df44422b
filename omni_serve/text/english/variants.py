"""Rules that turn unusual ways to write something into the one that the other rules know."""

import re
import unicodedata

from omni_serve.text.english.patterns import END, START
from omni_serve.text.english.roman import NUMERAL
from omni_serve.text.patterns import Match, followed_by, preceded_by, rule, substitution

_COMMON_WORD = re.compile(
    "A|AN|THE|AND|OR|BUT|IF|SO|OF|TO|IN|ON|AT|BY|FOR|FROM|WITH|IS|ARE|WAS|WERE|BE|DO|NOT|NO|YOU|"
    "WE|HE|SHE|THEY|ME|MY|THIS|THAT|LET|GET|GO|STOP|HELP|US|IT"
)
# espeak knows most initialisms in any case. These are also words, or other rules look for them.
_INITIALISM = re.compile(
    r"(?!MRS?\Z|DR\Z|ST\Z|HM+\Z|SH+\Z)[^AEIOUY]+"  # no vowels, and not a title or an interjection
    rf"|(?!MIX){NUMERAL}"
    r"|AD|BCE|CE|USA|UK|UN|EU|AI|LA|ID|EUR|USD|OK|FBI|CIA|NASA|CEO|DNA|USB|API|IBM|[CG]PU"
)
_WORD_IN_CAPITALS = r"[A-Z]+(?:['’][A-Z]+)?\b"
_LABEL_CUE = (
    r"(?i:\b(?:page|chapter|room|route|figure|table|number|no\.|version|call|dial|phone|tel|fax"
    r"|code|boeing|airbus|jan\w*|feb\w*|march|april|may|june|july|aug\w*|sep\w*|oct\w*|nov\w*|dec"
    r"|december)[.:]?|\d|\d\)) |[+/:-]"
)
"""Matches what makes the next number a label, which is separate from a number that follows it."""
_ROUND_NUMBER = re.compile("[1-9][05]0|32|64|128|256|384|512|768")
_CURRENCY_WITH_DECIMAL_COMMA = r"(?:€|EUR|R\$) ?"
_UNIT_WITH_DECIMAL_COMMA = (
    r" ?(?:[€%°]|"
    r"(?:EUR|euros|k[gm]|[cm][ml]|[mb]illion|m|bn|Mio|(?:lit|met)(?:er|re)s|tonnes|per ?cent)\b)"
)
_INTERJECTIONS = {
    r"m+-h?m+|m+hm+": "um-hmm",
    r"h+m+|mmm+|(?<![\d.] )(?-i:Mm)|mm(?=[,.!?…])": "hmmm",
    r"s+hh+|ss+h(?=!)|(?-i:Ssh|Sh)(?=[,.!])|sh(?=!)": "shush",
    r"h+m+p[hf]+": "humph",
    r"pss+t|pst(?=!)": "psst",
    r"pf+t|pff+": "puff",
    r"brr+": "burr",
    r"grr+": "gur",
    r"zzz+": "snore",
    r"nooo+": "no",
    r"sooo+": "so",
    r"ooo+h+": "ooh",
    r"uhh+": "uh",
    r"umm+": "um",
    r"aww+": "aw",
    r"eww+": "ew",
}
"""Maps the patterns of interjections that espeak would spell to spellings that it can say."""
_INTERJECTION_GROUPS = "|".join(f"({pattern})" for pattern in _INTERJECTIONS)
_INTERJECTION_BY_GROUP = dict(enumerate(_INTERJECTIONS.values(), start=1))


@rule(r"[！-～￠-￦㎀-㏟]+|‑")
def _compatibility_characters(match: Match) -> str:
    """Rewrites full-width characters, squared units such as "㎏", and non-breaking hyphens."""
    return unicodedata.normalize("NFKC", match[0]).replace("‐", "-")


@rule(rf"(?<![\w'’]){_WORD_IN_CAPITALS}(?:[^A-Za-z]{{1,12}}\b{_WORD_IN_CAPITALS})+")
def _text_in_capitals(match: Match) -> str | None:
    """Lowers the case of "LET US DO IT", in which espeak would spell out "US" and "IT".

    A few initialisms in a row, such as "NASA, ESA", are left alone.
    """
    words = re.findall(_WORD_IN_CAPITALS, match[0])
    has_common_word = any(
        _COMMON_WORD.fullmatch(word) and word not in ("US", "IT", "A") for word in words
    )
    if not has_common_word and re.search("[a-z]", match.string):
        return None
    return re.sub(rf"(?<![\w.&-])\b{_WORD_IN_CAPITALS}", _lower_unless_initialism, match[0])


def _lower_unless_initialism(match: Match) -> str:
    word = match[0]
    is_first = match.start() == 0
    is_name = word in ("US", "IT") and (
        preceded_by(match, r"\b(?:THE|AN?|OUR|YOUR) ")
        or followed_by(match, r" (?:ARMY|NAVY|DOLLAR|GOVERNMENT|DEPARTMENT|SUPPORT\b|TEAM)|\$")
        or (word == "US" and is_first)
    )
    # The rules for "U.S.", "AT&T" and a state before its ZIP code need the capitals.
    if is_name or _INITIALISM.fullmatch(word) or followed_by(match, r"\.[A-Z]| \d{5}\b|&"):
        return word
    if _COMMON_WORD.fullmatch(word) and not is_first:
        return word.lower()
    return word.capitalize()


@rule(rf"\b(?<!['’./:-])(?i:{_INTERJECTION_GROUPS})(?![\w/]|\.\w)")
def _interjection(match: Match) -> str | None:
    """Respells "hmm" and "shh", but not the unit in "a few mm" or an initialism such as "HM"."""
    written = match[0]
    if len(written) == 2 and preceded_by(match, r"(?:\d|\b(?:in|few|per|of|to|an?|the)) ?"):
        return None
    is_initialism = written.isupper() and written not in ("MMM", "SHH")
    if is_initialism and not followed_by(match, "[!…]"):
        return None
    return _INTERJECTION_BY_GROUP[match.lastindex or 1]


@rule(
    rf"{START}(?P<whole>[1-9]\d{{0,2}}(?P<mark>[ .'’_])\d{{3}}(?:(?P=mark)\d{{3}}){{0,5}})"
    r"(?P<decimals>[.,]\d\d?)?"
    r"(?!\d|[-.,:/]\d{1,2}\b(?! \d{3})|(?P=mark)\d|-\d{4})"  # not part of a longer code
)
def _thousands_separators(match: Match) -> str | None:
    """Rewrites "1 299,50", "1.299,50" and "1'299.50" as "1,299.50"."""
    mark = match["mark"]
    groups = match["whole"].split(mark)
    if mark == "." and not _dots_separate_thousands(match, groups):
        return None
    # "128 256 512" is a series of numbers, and "page 12 345" has two.
    if mark == " " and all(_ROUND_NUMBER.fullmatch(group) for group in groups):
        return None
    if groups[-1] != "000" and preceded_by(match, _LABEL_CUE):
        return None
    if match["decimals"]:
        return ",".join(groups) + "." + match["decimals"][1:]
    return ",".join(groups)


def _dots_separate_thousands(match: Match, groups: list[str]) -> bool:
    """Tells "€1.299" and "1.000.000" from the decimal "1.299" and from an IP address."""
    if match["decimals"]:
        return match["decimals"].startswith(",")
    if len(groups) == 3 or (len(groups) > 3 and groups[-1] == "000"):
        return True
    has_currency = preceded_by(match, _CURRENCY_WITH_DECIMAL_COMMA)
    is_price = has_currency or followed_by(match, r" ?(?:€|EUR\b|euros\b)")
    # The price of a unit, as in "€1.299 per liter", may well have three decimals.
    return is_price and not followed_by(match, "/| per ")


@rule(rf"{START}\d\d?(?:,\d\d){{1,4}},\d{{3}}(?!,?\d)")
def _indian_grouping(match: Match) -> str:
    """Rewrites "12,34,567" as "1,234,567"."""
    value = int(match[0].replace(",", ""))
    return f"{value:,}"


@rule(rf"{START}(?P<whole>\d+),(?P<decimals>\d\d?)(?![.,]?\d)")
def _decimal_comma(match: Match) -> str | None:
    """Rewrites "3,5 kg" and "€3,50" with a point. Without a unit, "3,5" may be a list."""
    has_unit = followed_by(match, _UNIT_WITH_DECIMAL_COMMA)
    if has_unit or preceded_by(match, _CURRENCY_WITH_DECIMAL_COMMA):
        return f"{match['whole']}.{match['decimals']}"
    return None


# "th' boy" and "th'end"
_elided_the = substitution(r"(?<![\w'’])([Tt]h)['’](?= ?[A-Za-z])", r"\1e")
# "1-1/2" becomes "1 1/2".
_hyphenated_fraction = substitution(
    rf"{START}(?<![-/])(\d\d?)-(?=[1-7]/(?:[2348]|16){END}(?!/))", r"\1 "
)

RULES = [
    _compatibility_characters,
    _text_in_capitals,
    _interjection,
    _elided_the,
    _thousands_separators,
    _indian_grouping,
    _decimal_comma,
    _hyphenated_fraction,
]
