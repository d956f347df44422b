"""Roman numerals, which the words around them tell from letters."""

import re
import unicodedata

from omni_serve.text.english.spelling import (
    DASH,
    Match,
    Rules,
    cardinal,
    follows,
    ordinal,
    precedes,
    year,
)
from omni_serve.text.full_stops import opens_sentence

_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100, "D": 500, "M": 1000}
NUMERAL = r"(?=[IVXLCDM])M{0,3}(?:C[MD]|D?C{0,3})(?:X[CL]|L?X{0,3})(?:I[XV]|V?I{0,3})\b(?<=\w)"
_COUNTED = (
    r"(?i:\b(?:war|chapter|part|volume|tome|book|act|scene|section|article|title|phase|stage|type|class"
    r"|level|grade|episode|bowl|appendix|table|figure|plate|canto|psalm|letter|sonnet|stave|page"
    r"|annex|schedule|division|tier|category|mark|factor|adventure|apollo|vatican|saturn)s?) "
)
_SEQUEL = (
    r"(?:\b(?:Rocky|Rambo|Fantasy|Fighter|Trek|Wars|Godfather|Frozen|Doom|Quake|Diablo|Auto|Halo|"
    r"Civilization|Superman|Jaws|Apple|Pentium|Artemis|Gemini|Voyager|Basel|Calculus|Algebra|"
    r"Physics|Corps)|\b[Tt]he [A-Z]\w+) "
)
_CROWNED = (
    r"(?:\b(?:King|Queen|Pope|Emperor|Empress|Tsar|Czar|Sultan|Pharaoh|Prince|Duke) \w+|\b(?:Henry|"
    r"Edward|George|Charles|James|William|Richard|Elizabeth|Louis|Philip|Paul|Benedict|Leo|Mary|"
    r"Napoleon|Alexander|Nicholas|Peter|Frederick|Catherine|Ramses|Wilhelm|Francis|Ferdinand|Otto|"
    r"Pius|Ivan|Constantine|Gregory|Xerxes|Gustav|Mehmed|Alfonso|Ptolemy|Clement|Urban|"
    r"Innocent|Sixtus|Christian|Leopold|Haakon|Harald|Murad|Selim|"
    r"Thutmose|Cleopatra|Seti|[A-Z][a-z]+(?:ius|chus|rus))) "
)
_NOT_NUMERALS = re.compile(r"[CDM].?|XC|LI|MIX|DIV|CLI|MDX|MMX|MCI|XL|XXX")


def _numeral(match: Match) -> str | None:
    written = unicodedata.normalize("NFKC", match["numeral"]).upper()
    value = value_of(written)
    is_certain = not match["numeral"].isascii()
    is_counted = follows(match, _COUNTED)
    if match["until"] and (is_counted or is_certain):
        join = match["join"] if re.search("[a-z,]", match["join"]) else " to "
        return f"{cardinal(value)}{join}{cardinal(value_of(match['until']))}"
    said = _said(match, written, value, is_counted) or (cardinal(value) if is_certain else None)
    return said and said + match[0].removeprefix(match["numeral"])


def _said(match: Match, written: str, value: int, is_counted: bool) -> str | None:
    if match[0] == "I" and not _is_one(match):
        return None
    if is_counted:
        is_letter = written in ("L", "C", "D", "M") and not follows(match, "(?i:chapter) ")
        return None if is_letter or follows(match, r"\bletters? ") else cardinal(value)
    if follows(match, _CROWNED) and value < 40 and not precedes(match, r"\. [A-Z]"):
        return f"the {ordinal(value)}"
    if len(written) == 1 or _NOT_NUMERALS.fullmatch(written):
        return cardinal(value) if written == "V" and follows(match, _SEQUEL) else None
    if follows(match, r"\A[(\"“]?") and precedes(match, r"\Z|[.:)—]| [-–—] "):
        return cardinal(value)  # it numbers a heading or an item
    if value >= 1000 and len(written) > 3:
        return year(value)
    name = re.search(
        r"\b[A-Z][a-zé]+(?= \Z)", match.string[max(0, match.start() - 20) : match.start()]
    )
    if (
        not name
        or value > 30
        or opens_sentence(name[0])
        or precedes(match, r" (?:drip|fluid|line)")
    ):
        return None
    return cardinal(value) if follows(match, _SEQUEL) else f"the {ordinal(value)}"


def _is_one(match: Match) -> bool:
    """I is far more often the pronoun."""
    if follows(match, rf"World War |[a-z] (?=[A-Z]){_COUNTED}(?<!Mark )"):
        return True
    if follows(match, rf"(?:\A|\b(?:of|by|under) |(?=King|Queen|Pope)){_CROWNED}"):
        return True
    if follows(match, r"\b[A-Z]\w+ "):
        return precedes(match, r"[,.:;)—]|\Z|['’]s| (?:was|is|of|and|[A-Z]\w+)\b")
    return follows(match, r"\b(?:volume|tome|chapter|part) ") and precedes(match, r"[,;)]| page")


def _small(match: Match) -> str | None:
    is_item = follows(match, r"\(|\A") and precedes(match, r"\)|\. ") and len(match[0]) > 1
    is_counted = follows(match, _COUNTED) and match[0] not in ("i", "x")
    return cardinal(value_of(match[0].upper())) if is_counted or is_item else None


def value_of(numeral: str) -> int:
    values = [_VALUES[letter] for letter in numeral]
    return sum(-a if a < b else a for a, b in zip(values, [*values[1:], 0], strict=True))


RULES: Rules = [
    (r"\bWW(II?|[12])\b", lambda m: "World War " + ("one" if m[1] in "I1" else "two")),
    (
        rf"(?P<numeral>\b{NUMERAL}|[Ⅰ-ⅿ]{{1,15}})(?!['’](?!s))"
        rf"(?:(?P<join>{DASH}| and | to | or )(?P<until>(?!I\b){NUMERAL}))?",
        _numeral,
    ),
    (
        r"\b([IVX]{1,6})(?:(?<=[IVX]{2})(?:st|nd|rd|th)\b|(?<=[IVX])(?= [Cc]entur))",
        lambda m: ordinal(value_of(m[1])),
    ),
    (r"\b(?=[ivx])x{0,3}(?:i[xv]|v?i{0,3})\b(?<=[ivx])", _small),
]
