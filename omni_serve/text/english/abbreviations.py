"""Abbreviations and lone symbols."""

from omni_serve.text.english.spelling import (
    SYMBOLS,
    Match,
    Rules,
    any_of,
    follows,
    full_stop,
    letters,
    precedes,
    table,
)
from omni_serve.text.full_stops import opens_sentence
from omni_serve.text.rewrite import NUMERIC

# With or without a full stop.
_ALWAYS = table(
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


def _title_or_street(match: Match) -> str:
    title, street = ("Doctor", "Drive") if match[1] == "Dr" else ("Saint", "Street")
    before = match.string[: match.start()].split()
    is_named = follows(match, r"\b(?:[A-Z][\w'’]*|\d+(?:st|nd|rd|th)) ")
    if precedes(match, r" (?![NSEW]{1,2}\b(?!\.? [A-Z])|Apt\b|Suite\b)[A-Z]"):
        # "Ask Dr. Lee", but "12 Elm Dr. Springfield".
        is_named = is_named and follows(match, r"\b\d+ (?:[A-Z]\w* ){1,2}|\d(?:st|nd|rd|th) ")
    elif len(before) == 1 and opens_sentence(before[0]):
        is_named = False
    return (street if is_named else title) + full_stop(match)


def _before_number(match: Match) -> str | None:
    if follows(match, r"\d ?") and match[1].lower() in ("sec", "min", "c", "p"):
        return None  # a unit
    is_counted = precedes(match, r" \d+ (?:people|men|more|of|(?!was|has|does)[a-z]{2,}s)\b")
    if match[1] == "No" and is_counted and follows(match, r"\A\W?"):
        return None  # an answer: "No. 5 people came."
    return _BEFORE_NUMBER[match[1].lower()]


def _expand(words: dict[str, str], match: Match) -> str:
    return words[match[1]] + full_stop(match)


LABEL_RULES: Rules = [
    (
        rf"(?<![\w.])((?ai:{any_of(_BEFORE_NUMBER)}))\."
        r"(?= ?\(?\d| [IVXivx]+\b(?!(?<= I)[ '’]))",
        _before_number,
    ),
]

RULES: Rules = [
    (r"\b(Dr|St)\b\.?", _title_or_street),
    (rf"(?<![\w.])({any_of(_ALWAYS)})(?![\w/])\.?", lambda m: _expand(_ALWAYS, m)),
    (rf"(?<![\w.])({any_of(_WITH_STOP)})\.", lambda m: _expand(_WITH_STOP, m)),
    (rf"(?<![\w.])({any_of(_BEFORE_NAME)})\.(?= [A-Z])", lambda m: _BEFORE_NAME[m[1]]),
    (r"\bMt(?= [A-Z][a-z])", "Mount"),
    (r"\bet al\b\.?", lambda m: "and others" + full_stop(m)),
    (r"\bw/(?= )", "with"),
    (
        r"\b(?:and/or|he/she|his/her|s/he)\b",
        lambda m: m[0].replace("and/", "and ").replace("s/he", "she/he").replace("/", " or "),
    ),
    (r"(?<![\w.])(?:[A-Z]\.)+[A-Z]\b\.?", lambda m: letters(m[0]) + full_stop(m)),
    (
        NUMERIC + r"(?<=\d) ?(AD|BCE?|CE)\b|\b(AD)(?= \d)",
        lambda m: " " * bool(m[1]) + letters(m[0]),
    ),
    (r"\b([CF])#", r"\1 sharp"),
    (r"#(?=\d)", "number"),
    (r"(?<!\w)#(?=\w)", "hashtag"),
    (r"(?<![\w~])~ ?(?=[\d$£€])", "about "),
    (
        r"[<>](?:(?<![-=].)(?= ?[-\d£€]| ?[$.]\d)|(?<=\S .)(?= \S)|(?<=\b\w.)(?=\w\b(?!>)))",
        lambda m: "less than " if m[0] == "<" else "greater than ",
    ),
]

SYMBOL_RULES: Rules = [
    (r"(?<![\w$])\$(?=[A-Za-z_{])", " "),  # $HOME is no sum of money
    (any_of(SYMBOLS), lambda m: SYMBOLS[m[0]] + (" " if precedes(m, r"[+(]") else "")),
    (r"(?<=\w)_+(?=\w)|[#^<>{}\\~•·]+", " "),
]
