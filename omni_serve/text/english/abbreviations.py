"""Abbreviations, Roman numerals and lone symbols."""

from omni_serve.text.english.spelling import (
    Match,
    Rules,
    any_of,
    cardinal,
    follows,
    full_stop,
    letters,
    ordinal,
    precedes,
    table,
)
from omni_serve.text.full_stops import opens_sentence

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
    "min=minimum"
)
_SYMBOLS = table(
    "&=and, @=at, +=plus, ±=plus or minus, ×=times, ÷=divided by, ≈=approximately, %=percent,"
    "≠=is not equal to, ≤=less than or equal to, ≥=greater than or equal to, °=degrees,"
    "→ ⇒ ->=to, §=section, §§=sections, ¶=paragraph, ©=copyright, №=number, √=the square root of,"
    "∞=infinity, π=pi, ‰=per mille, −=minus, $=dollars, €=euros, £=pounds, ♯=sharp, ♭=flat"
) | {"=": "equals", "==": "equals", "=>": "to"}
_SYMBOLS |= {"!=": _SYMBOLS["≠"], "<=": _SYMBOLS["≤"], ">=": _SYMBOLS["≥"], "+/-": _SYMBOLS["±"]}
_COUNTED = (
    r"(?i:\b(?:war|chapter|part|volume|book|act|scene|section|article|title|phase|stage|type|class"
    r"|level|grade|episode|bowl|appendix|table|figure|apollo|vatican)) "
)
_CROWNED = (
    r"(?:\b(?:King|Queen|Pope|Emperor|Tsar|Prince) \w+|\b(?:Henry|Edward|George|Charles|James|"
    r"William|Richard|Elizabeth|Louis|Philip|Paul|Pius|Benedict|Leo|Napoleon|Alexander|Nicholas|"
    r"Peter|Frederick|Catherine|Ramses|Wilhelm)) "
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
    return _BEFORE_NUMBER[match[1].lower()]


def _roman(match: Match) -> str | None:
    values = [{"I": 1, "V": 5, "X": 10, "L": 50}[letter] for letter in match[0]]
    value = sum(-a if a < b else a for a, b in zip(values, [*values[1:], 0], strict=True))
    if match[0] == "I":  # far more often the pronoun
        is_name = follows(match, r"\b[A-Z]\w+ ") and precedes(match, r"[,.:;)]|\Z| (?:was|is|of)\b")
        if not (is_name or follows(match, "World War ")):
            return None
    if follows(match, _CROWNED):
        return f"the {ordinal(value)}"
    is_sequel = match[0] in ("II", "III", "VII", "VIII") and follows(match, r"\b[A-Z]\w+ ")
    return cardinal(value) if is_sequel or follows(match, _COUNTED) else None


def _expand(words: dict[str, str], match: Match) -> str:
    return words[match[1]] + full_stop(match)


RULES: Rules = [
    (r"\b(Dr|St)\b\.?", _title_or_street),
    (rf"(?<![\w.])({any_of(_ALWAYS)})(?![\w/])\.?", lambda m: _expand(_ALWAYS, m)),
    (rf"(?<![\w.])({any_of(_WITH_STOP)})\.", lambda m: _expand(_WITH_STOP, m)),
    (rf"(?<![\w.])({any_of(_BEFORE_NAME)})\.(?= [A-Z])", lambda m: _BEFORE_NAME[m[1]]),
    (r"\bMt(?= [A-Z][a-z])", "Mount"),
    (rf"(?<![\w.])((?i:{any_of(_BEFORE_NUMBER)}))\.(?= ?\d| [IVX]{{2}})", _before_number),
    (r"\bet al\b\.?", lambda m: "and others" + full_stop(m)),
    (r"\bw/(?= )", "with"),
    (
        r"\b(?:and/or|he/she|his/her|s/he)\b",
        lambda m: m[0].replace("and/", "and ").replace("s/he", "she/he").replace("/", " or "),
    ),
    (r"(?<![\w.])(?:[A-Z]\.)+[A-Z]\b\.?", lambda m: letters(m[0]) + full_stop(m)),
    (r"\bWW(II?|[12])\b", lambda m: "World War " + ("one" if m[1] in "I1" else "two")),
    (r"\b(?=[IVXL])(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})\b(?<=[IVXL])(?!['’](?!s))", _roman),
    (r"\b([CF])#", r"\1 sharp"),
    (r"#(?=\d)", "number"),
    (r"(?<!\w)#(?=\w)", "hashtag"),
    (r"(?<![\w~])~ ?(?=[\d$£€])", "about "),
    (
        r"(?<![-=])[<>](?= ?[-\d£€]| ?\$\d)|(?<=\w )[<>](?= \w)",
        lambda m: "less than " if m[0] == "<" else "greater than ",
    ),
]

SYMBOL_RULES: Rules = [
    (any_of(_SYMBOLS), lambda m: _SYMBOLS[m[0]] + (" " if precedes(m, r"[+(]") else "")),
    (r"(?<=\w)_+(?=\w)|[#^<>{}\\~•·]+", " "),
]
