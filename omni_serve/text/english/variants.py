"""Other ways to write the same thing, turned into the one that the other rules know."""

import re
import unicodedata

from omni_serve.text.english.roman import NUMERAL
from omni_serve.text.english.spelling import END, START, Match, Rules, follows, precedes

_SMALL_WORDS = re.compile(
    "A|AN|THE|AND|OR|BUT|IF|SO|OF|TO|IN|ON|AT|BY|FOR|FROM|WITH|IS|ARE|WAS|WERE|BE|DO|NOT|NO|YOU|"
    "WE|HE|SHE|THEY|ME|MY|THIS|THAT|LET|GET|GO|STOP|HELP|US|IT"
)
# espeak knows most initialisms in any case. These are also words, or other rules look for them.
_INITIALISM = re.compile(
    rf"(?!MRS?\Z|DR\Z|ST\Z|HM+\Z|SH+\Z)[^AEIOUY]+|(?!MIX){NUMERAL}"
    r"|AD|BCE|CE|USA|UK|UN|EU|AI|LA|ID|EUR|USD|OK|FBI|CIA|NASA|CEO|DNA|USB|API|IBM|[CG]PU"
)
_CAPITALS = r"[A-Z]+(?:['’][A-Z]+)?\b"
_NUMBERED = (
    r"(?i:\b(?:page|chapter|room|route|figure|table|number|no\.|version|call|dial|phone|tel|fax"
    r"|code|boeing|airbus|jan\w*|feb\w*|march|april|may|june|july|aug\w*|sep\w*|oct\w*|nov\w*|dec"
    r"|december)[.:]?|\d|\d\)) |[+/:-]"
)
_ROUND = re.compile("[1-9][05]0|32|64|128|256|384|512|768")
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


def _shouted(match: Match) -> str | None:
    """In capitals, espeak spells US and IT. A few initialisms in a row are no sentence."""
    words = re.findall(_CAPITALS, match[0])
    is_sentence = not re.search("[a-z]", match.string) or any(
        _SMALL_WORDS.fullmatch(word) and word not in ("US", "IT", "A") for word in words
    )
    return re.sub(rf"(?<![\w.&-])\b{_CAPITALS}", _calm, match[0]) if is_sentence else None


def _calm(match: Match) -> str:
    word = match[0]
    is_name = word in ("US", "IT") and (
        follows(match, r"\b(?:THE|AN?|OUR|YOUR) ")
        or precedes(match, r" (?:ARMY|NAVY|DOLLAR|GOVERNMENT|DEPARTMENT|SUPPORT\b|TEAM)|\$")
        or (word == "US" and not match.start())
    )
    if is_name or _INITIALISM.fullmatch(word) or precedes(match, r"\.[A-Z]| \d{5}\b|&"):
        return word
    return word.lower() if match.start() and _SMALL_WORDS.fullmatch(word) else word.capitalize()


def _interjection(match: Match) -> str | None:
    is_unit = follows(match, r"(?:\d|\b(?:in|few|per|of|to|an?|the)) ?") and len(match[0]) == 2
    is_initialism = match[0].isupper() and match[0] not in ("MMM", "SHH")
    if is_unit or (is_initialism and not precedes(match, "[!…]")):
        return None
    return list(_INTERJECTIONS.values())[(match.lastindex or 1) - 1]


def _grouped(match: Match) -> str | None:
    """1 299,50 and 1.299,50 and 1'299.50 are all 1,299.50."""
    whole, mark, decimals = match["whole"], match["mark"], match["decimals"]
    groups = whole.split(mark)
    is_euros = follows(match, r"(?:€|EUR|R\$) ?") or precedes(match, r" ?(?:€|EUR\b|euros\b)")
    if mark == "." and not (decimals or "").startswith(","):
        is_price = is_euros and groups[0] != "0" and not precedes(match, "/| per ")
        is_round = len(groups) > 2 and groups[-1] == "000"
        if decimals or not (is_price or is_round or len(groups) == 3):
            return None
    is_series = mark == " " and all(map(_ROUND.fullmatch, groups))
    if is_series or (follows(match, _NUMBERED) and groups[-1] != "000"):
        return None
    return ",".join(groups) + (f".{decimals[1:]}" if decimals else "")


def _decimal_comma(match: Match) -> str | None:
    units = r"EUR|euros|k[gm]|[cm][ml]|[mb]illion|m|bn|Mio|(?:lit|met)(?:er|re)s|tonnes|per ?cent"
    is_amount = precedes(match, rf" ?(?:[€%°]|(?:{units})\b)")
    return f"{match[1]}.{match[2]}" if is_amount or follows(match, r"(?:€|EUR|R\$) ?") else None


RULES: Rules = [
    (r"[！-～￠-￦㎀-㏟]+|‑", lambda m: unicodedata.normalize("NFKC", m[0]).replace("‐", "-")),
    (rf"(?<![\w'’]){_CAPITALS}(?:[^A-Za-z]{{1,12}}\b{_CAPITALS})+", _shouted),
    (
        rf"\b(?<!['’./:-])(?i:{'|'.join(f'({key})' for key in _INTERJECTIONS)})(?![\w/]|\.\w)",
        _interjection,
    ),
    (
        rf"{START}(?P<whole>[1-9]\d{{0,2}}(?P<mark>[ .'’_])\d{{3}}(?:(?P=mark)\d{{3}}){{0,5}})"
        r"(?P<decimals>[.,]\d\d?)?(?!\d|[-.,:/]\d{1,2}\b(?! \d{3})|(?P=mark)\d|-\d{4})",
        _grouped,
    ),
    (rf"{START}\d\d?(?:,\d\d){{1,4}},\d{{3}}(?!,?\d)", lambda m: f"{int(m[0].replace(',', '')):,}"),
    (rf"{START}(\d+),(\d\d?)(?![.,]?\d)", _decimal_comma),
    (rf"{START}(?<![-/])(\d\d?)-(?=[1-7]/(?:[2348]|16){END}(?!/))", r"\1 "),
]
