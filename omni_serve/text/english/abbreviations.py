"""Rules for abbreviations and for symbols that stand alone."""

import re

from omni_serve.text.english.patterns import ORDINAL_SUFFIX
from omni_serve.text.english.spelling import SYMBOLS, letters
from omni_serve.text.full_stops import opens_sentence
from omni_serve.text.patterns import (
    Match,
    any_of,
    followed_by,
    full_stop,
    preceded_by,
    rule,
    substitution,
    table,
)
from omni_serve.text.rewrite import NUMERIC

_GREEK_WORD = re.compile(r"[\u0386-\u03ce\u1f00-\u1fff]{3,}")
_WITH_OPTIONAL_STOP = table(
    "Mr=Mister, Mrs=Missus, Ms=Miz, Prof=Professor, Jr=Junior, Sr=Senior, Esq=Esquire,"
    "Capt=Captain, Lt=Lieutenant, Sgt=Sergeant, Cpl=Corporal, Cmdr=Commander, Ave=Avenue,"
    "Blvd=Boulevard, Rd=Road, Hwy=Highway, Pkwy=Parkway, Inc=Incorporated, Ltd=Limited,"
    "Corp=Corporation, Bros=Brothers, Dept dept=department, Assn=Association,"
    "Govt govt=government, etc=et cetera, vs Vs=versus, approx Approx=approximately,"
    "e.g E.g=for example, i.e I.e=that is, a.k.a aka=also known as, Ph.D PhD=P H D,"
    "misc Misc=miscellaneous, avg=average, appt=appointment, w/o=without, N/A n/a=not applicable"
)
_WITH_STOP = table(
    "Co=Company, Univ=University, Ln=Lane, Ct=Court, Pl=Place, Sq=Square, cf Cf=compare,"
    "viz=namely, incl=including, excl=excluding, esp=especially, Tel tel=telephone"
)
_BEFORE_NAME = table(
    "Rev=Reverend, Hon=Honorable, Pres=President, Gov=Governor, Sen=Senator, Rep=Representative,"
    "Gen=General, Col=Colonel, Maj=Major, Pvt=Private, Adm=Admiral, Supt=Superintendent,"
    "Insp=Inspector, Det=Detective, Fr=Father, Mt=Mount, Ft=Fort, v=versus"
)
_BEFORE_NUMBER = table(
    "no=number, nos=numbers, fig=figure, figs=figures, vol=volume, vols=volumes, ch chap=chapter,"
    "sec=section, art=article, eq=equation, p pg=page, pp=pages, ext=extension, apt=apartment,"
    "ste=suite, rm=room, c ca=circa, op=opus, ver=version, est=established, max=maximum,"
    "min=minimum, lat=latitude"
)
_TITLES = table("Dr=Doctor, St=Saint")
_STREETS = table("Dr=Drive, St=Street")
_ALTERNATIVES = table("and/or=and or, he/she=he or she, his/her=his or her, s/he=she or he")
_COMPARISONS = table("<=less than, >=greater than")

_WORD_START = r"(?<![\w.])"
"""Goes before an abbreviation, so that it does not match the end of a word or of "a.b.c"."""


@rule(
    rf"{_WORD_START}(?P<short>(?ai:{any_of(_BEFORE_NUMBER)}))\."
    r"(?= ?\(?\d"  # before a number
    r"| [IVXivx]+\b(?!(?<= I)[ '’]))"  # or a Roman numeral other than the pronoun I
)
def _label_of_a_number(match: Match) -> str | None:
    """Reads "No. 5" and "vol. ii", but not the unit in "5 min." or the answer "No. 5 men came"."""
    key = match["short"].lower()
    if key in ("sec", "min", "c", "p") and preceded_by(match, r"\d ?"):
        return None
    counts_things = followed_by(match, r" \d+ (?:people|men|more|of|(?!was|has|does)[a-z]{2,}s)\b")
    if match["short"] == "No" and counts_things and preceded_by(match, r"\A\W?"):
        return None
    return _BEFORE_NUMBER[key]


@rule(r"\b(?P<short>Dr|St)\b\.?")
def _title_or_street(match: Match) -> str:
    """Tells "Dr. Lee" and "St. Paul" from "Elm Dr." and "5th St."."""
    is_street = preceded_by(match, rf"\b(?:[A-Z][\w'’]*|\d+{ORDINAL_SUFFIX}) ")
    words_before = match.string[: match.start()].split()
    # A compass point, "Apt" and "Suite" continue an address. Any other capital begins a name.
    if followed_by(match, r" (?![NSEW]{1,2}\b(?!\.? [A-Z])|Apt\b|Suite\b)[A-Z]"):
        # Only a number makes it a street: "Ask Dr. Lee", but "12 Elm Dr. Springfield".
        has_number = preceded_by(match, rf"\b\d+ (?:[A-Z]\w* ){{1,2}}|\d{ORDINAL_SUFFIX} ")
        is_street = is_street and has_number
    elif len(words_before) == 1 and opens_sentence(words_before[0]):
        is_street = False
    if is_street:
        return _STREETS[match["short"]] + full_stop(match)
    return _TITLES[match["short"]] + full_stop(match)


@rule(rf"{_WORD_START}(?P<short>{any_of(_WITH_OPTIONAL_STOP)})(?![\w/])\.?")
def _with_optional_stop(match: Match) -> str:
    """Reads abbreviations such as "Mr" and "etc.", which can mean nothing else."""
    return _WITH_OPTIONAL_STOP[match["short"]] + full_stop(match)


@rule(rf"{_WORD_START}(?P<short>{any_of(_WITH_STOP)})\.")
def _with_stop(match: Match) -> str:
    """Reads abbreviations such as "Co.", which only their full stop gives away."""
    return _WITH_STOP[match["short"]] + full_stop(match)


@rule(rf"{_WORD_START}(?P<short>{any_of(_BEFORE_NAME)})\.(?= [A-Z])")
def _title_before_a_name(match: Match) -> str:
    """Reads the title in "Gen. Grant"."""
    return _BEFORE_NAME[match["short"]]


# "Mt Everest" has no full stop.
_mount = substitution(r"\bMt(?= [A-Z][a-z])", "Mount")


@rule(r"\bet al\b\.?")
def _et_al(match: Match) -> str:
    return "and others" + full_stop(match)


# "tea w/ milk"
_with = substitution(r"\bw/(?= )", "with")


@rule(rf"\b{any_of(_ALTERNATIVES)}\b")
def _alternatives(match: Match) -> str:
    """Reads "and/or" and "he/she"."""
    return _ALTERNATIVES[match[0]]


@rule(rf"{_WORD_START}(?:[A-Z]\.)+[A-Z]\b\.?")
def _dotted_initials(match: Match) -> str:
    """Reads "U.S.A." letter by letter."""
    return letters(match[0]) + full_stop(match)


@rule(NUMERIC + r"(?<=\d) ?(?P<after_year>AD|BCE?|CE)\b|\bAD(?= \d)")
def _era(match: Match) -> str:
    """Reads the era in "44 BC" and "AD 79" letter by letter."""
    if match["after_year"]:
        return " " + letters(match[0])
    return letters(match[0])


# "C#", "#1" and "#monday"
_sharp = substitution(r"\b([CF])#", r"\1 sharp")
_number_sign = substitution(r"#(?=\d)", "number")
_hashtag = substitution(r"(?<!\w)#(?=\w)", "hashtag")
# "~5" and "~$5", but not the range "3~5"
_about = substitution(r"(?<![\w~])~ ?(?=[\d$£€])", "about ")


@rule(
    r"[<>]"
    r"(?:(?<![-=].)(?= ?[-\d£€]| ?[$.]\d)"  # before an amount, unless it is an arrow's head
    r"|(?<=\S .)(?= \S)"  # or between spaces
    r"|(?<=\b\w.)(?=\w\b(?!>)))"  # or between single characters, unless it opens a tag
)
def _comparison(match: Match) -> str:
    """Reads "<5", "cost > value" and "a<b"."""
    return _COMPARISONS[match[0]] + " "


# "$HOME" is no sum of money.
_shell_variable = substitution(r"(?<![\w$])\$(?=[A-Za-z_{])", " ")


@rule(any_of(SYMBOLS))
def _symbol(match: Match) -> str | None:
    """Reads any symbol that is left, such as "&" or "≥"."""
    if match[0] == "π" and _is_in_greek_word(match):
        return None
    if followed_by(match, r"[+(]"):
        return SYMBOLS[match[0]] + " "
    return SYMBOLS[match[0]]


def _is_in_greek_word(match: Match) -> bool:
    words = _GREEK_WORD.finditer(match.string, max(0, match.start() - 2), match.end() + 2)
    return any(word.start() <= match.start() < word.end() for word in words)


# The underscores in "snake_case", and marks that have no spoken form, become spaces.
_silent_marks = substitution(r"(?<=\w)_+(?=\w)|[#^<>{}\\~•·]+", " ")

LABEL_RULES = [_label_of_a_number]
"""These run before the rules for dates and codes, which would take the number."""

RULES = [
    _title_or_street,
    _with_optional_stop,
    _with_stop,
    _title_before_a_name,
    _mount,
    _et_al,
    _with,
    _alternatives,
    _dotted_initials,
    _era,
    _sharp,
    _number_sign,
    _hashtag,
    _about,
    _comparison,
]

SYMBOL_RULES = [_shell_variable, _symbol, _silent_marks]
"""These run last, on the symbols that no other rule has taken."""
