"""Rules for Roman numerals, which only the words around them tell from letters."""

import re
import unicodedata

from omni_serve.text.english.patterns import ORDINAL_SUFFIX
from omni_serve.text.english.spelling import cardinal, ordinal, year
from omni_serve.text.full_stops import opens_sentence
from omni_serve.text.patterns import (
    DASH,
    ROMAN_NUMERAL,
    Match,
    followed_by,
    preceded_by,
    roman_value,
    rule,
)

NUMERAL = ROMAN_NUMERAL + r"\b"
_NUMBERED_NOUN = (
    r"(?i:\b(?:war|chapter|part|volume|tome|book|act|scene|section|article|title|phase|stage|type|class"
    r"|level|grade|episode|bowl|appendix|table|figure|plate|canto|psalm|letter|sonnet|stave|page"
    r"|annex|schedule|division|tier|category|mark|factor|adventure|apollo|vatican|saturn)s?) "
)
"""Matches a noun after which a numeral is a cardinal, as in "Chapter IV"."""
_SERIES = (
    r"(?:\b(?:Rocky|Rambo|Fantasy|Fighter|Trek|Wars|Godfather|Frozen|Doom|Quake|Diablo|Auto|Halo|"
    r"Civilization|Superman|Jaws|Apple|Pentium|Artemis|Gemini|Voyager|Basel|Calculus|Algebra|"
    r"Physics|Corps)|\b[Tt]he [A-Z]\w+) "
)
"""Matches a title after which a numeral is a cardinal, as in "Rocky II"."""
_MONARCH = (
    r"(?:\b(?:King|Queen|Pope|Emperor|Empress|Tsar|Czar|Sultan|Pharaoh|Prince|Duke) \w+|\b(?:Henry|"
    r"Edward|George|Charles|James|William|Richard|Elizabeth|Louis|Philip|Paul|Benedict|Leo|Mary|"
    r"Napoleon|Alexander|Nicholas|Peter|Frederick|Catherine|Ramses|Wilhelm|Francis|Ferdinand|Otto|"
    r"Pius|Ivan|Constantine|Gregory|Xerxes|Gustav|Mehmed|Alfonso|Ptolemy|Clement|Urban|"
    r"Innocent|Sixtus|Christian|Leopold|Haakon|Harald|Murad|Selim|"
    r"Thutmose|Cleopatra|Seti|[A-Z][a-z]+(?:ius|chus|rus))) "
)
"""Matches a name after which a numeral is an ordinal, as in "Henry VIII"."""
_WORD_OR_INITIALISM = re.compile(r"[CDM].?|XC|LI|MIX|DIV|CLI|MDX|MMX|MCI|XL|XXX")


@rule(r"\bWW(?P<number>II?|[12])\b")
def _world_war(match: Match) -> str:
    """Reads "WWI" and "WW2"."""
    if match["number"] in ("I", "1"):
        return "World War one"
    return "World War two"


@rule(
    rf"(?P<numeral>\b{NUMERAL}|[Ⅰ-ⅿ]{{1,15}})"
    r"(?!['’](?!s))"  # not "I'm" or "D'Arcy"
    rf"(?:(?P<join>{DASH}| and | to | or )(?P<until>(?!I\b){NUMERAL}))?"
)
def _capital_numeral(match: Match) -> str | None:
    """Reads "Chapter IV", "parts II-IV" and "Henry VIII". Unicode's "Ⅳ" is always a numeral."""
    numeral = unicodedata.normalize("NFKC", match["numeral"]).upper()
    value = roman_value(numeral)
    is_certain = not match["numeral"].isascii()
    if match["until"] and (is_certain or preceded_by(match, _NUMBERED_NOUN)):
        join = match["join"]
        if re.fullmatch(DASH, join):
            join = " to "
        return f"{cardinal(value)}{join}{cardinal(roman_value(match['until']))}"

    spoken = _say_by_context(match, numeral, value)
    if spoken is None and is_certain:
        spoken = cardinal(value)
    if spoken is None:
        return None
    return spoken + match[0].removeprefix(match["numeral"])


def _say_by_context(match: Match, numeral: str, value: int) -> str | None:
    """Returns a cardinal, an ordinal or a year, or None if the letters seem to be no numeral."""
    if match[0] == "I" and not _is_the_number_one(match):
        return None
    if preceded_by(match, _NUMBERED_NOUN):
        # "Appendix C" and "the letter X" are letters.
        is_letter = numeral in ("L", "C", "D", "M") and not preceded_by(match, "(?i:chapter) ")
        if is_letter or preceded_by(match, r"\bletters? "):
            return None
        return cardinal(value)
    # In "George V. Smith" it is an initial.
    if preceded_by(match, _MONARCH) and value < 40 and not followed_by(match, r"\. [A-Z]"):
        return f"the {ordinal(value)}"
    if numeral == "V" and preceded_by(match, _SERIES):
        return cardinal(value)
    if len(numeral) == 1 or _WORD_OR_INITIALISM.fullmatch(numeral):
        return None
    # At the start of a line, "IV." numbers a heading or an item.
    if preceded_by(match, r"\A[(\"“]?") and followed_by(match, r"\Z|[.:)—]| [-–—] "):
        return cardinal(value)
    if value >= 1000 and len(numeral) > 3:
        return year(value)
    if value > 30 or not _follows_a_name(match) or followed_by(match, r" (?:drip|fluid|line)"):
        return None
    if preceded_by(match, _SERIES):
        return cardinal(value)
    return f"the {ordinal(value)}"


def _follows_a_name(match: Match) -> bool:
    before = match.string[max(0, match.start() - 20) : match.start()]
    word = re.search(r"\b[A-Z][a-zé]+(?= \Z)", before)
    return word is not None and not opens_sentence(word[0])


def _is_the_number_one(match: Match) -> bool:
    """Tells the numeral "I" from the pronoun, which is far more common."""
    # "World War I", and a noun with a capital in mid-sentence, as in "see Part I"
    if preceded_by(match, rf"World War |[a-z] (?=[A-Z]){_NUMBERED_NOUN}(?<!Mark )"):
        return True
    # "Charles I" at the start, "under Charles I" and "King Charles I"
    if preceded_by(match, rf"(?:\A|\b(?:of|by|under) |(?=King|Queen|Pope)){_MONARCH}"):
        return True
    # After any other name, it must be followed by something that cannot follow the pronoun.
    if preceded_by(match, r"\b[A-Z]\w+ "):
        return followed_by(match, r"[,.:;)—]|\Z|['’]s| (?:was|is|of|and|[A-Z]\w+)\b")
    is_cited = preceded_by(match, r"\b(?:volume|tome|chapter|part) ")
    return is_cited and followed_by(match, r"[,;)]| page")


@rule(
    r"\b(?P<numeral>[IVX]{1,6})"
    rf"(?:(?<=[IVX]{{2}}){ORDINAL_SUFFIX}\b|(?<=[IVX])(?= [Cc]entur))"
)
def _ordinal_numeral(match: Match) -> str:
    """Reads "XIXth", and the numeral in "XIX century"."""
    return ordinal(roman_value(match["numeral"]))


@rule(r"\b(?=[ivx])x{0,3}(?:i[xv]|v?i{0,3})\b(?<=[ivx])")
def _lower_case_numeral(match: Match) -> str | None:
    """Reads the numeral in "page xiv", and the item "(ii)"."""
    numeral = match[0]
    is_item = len(numeral) > 1 and preceded_by(match, r"\(|\A") and followed_by(match, r"\)|\. ")
    is_numbered = numeral not in ("i", "x") and preceded_by(match, _NUMBERED_NOUN)
    if is_item or is_numbered:
        return cardinal(roman_value(numeral.upper()))
    return None


RULES = [_world_war, _capital_numeral, _ordinal_numeral, _lower_case_numeral]
