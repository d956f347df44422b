"""Streets, states and ZIP codes."""

import re

from omni_serve.text.english.spelling import (
    END,
    Match,
    Rules,
    any_of,
    digits,
    follows,
    full_stop,
    precedes,
    table,
)

_STATES = table(
    "AL=Alabama, AK=Alaska, AZ=Arizona, AR=Arkansas, CA=California, CO=Colorado, CT=Connecticut,"
    "DE=Delaware, DC=D C, FL=Florida, GA=Georgia, HI=Hawaii, ID=Idaho, IL=Illinois, IN=Indiana,"
    "IA=Iowa, KS=Kansas, KY=Kentucky, LA=Louisiana, ME=Maine, MD=Maryland, MA=Massachusetts,"
    "MI=Michigan, MN=Minnesota, MS=Mississippi, MO=Missouri, MT=Montana, NE=Nebraska, NV=Nevada,"
    "NH=New Hampshire, NJ=New Jersey, NM=New Mexico, NY=New York, NC=North Carolina, OH=Ohio,"
    "ND=North Dakota, OK=Oklahoma, OR=Oregon, PA=Pennsylvania, RI=Rhode Island, TN=Tennessee,"
    "SC=South Carolina, SD=South Dakota, TX=Texas, UT=Utah, VT=Vermont, VA=Virginia, WY=Wyoming,"
    "WA=Washington, WV=West Virginia, WI=Wisconsin, PR=Puerto Rico"
)
_ALSO_WORDS = re.compile("OK|OR|IN|ME|HI|OH|ID|MD|MA|MS|PA|PR|LA|AR|CT|SD|CO|DE|AL|MI|MT")
_STREETS = table(
    "St=Street, Dr=Drive, Ave Av=Avenue, Rd=Road, Blvd=Boulevard, Ln=Lane, Ct=Court, Pl=Place,"
    "Sq=Square, Ter=Terrace, Cir=Circle, Trl=Trail, Hwy=Highway, Pkwy=Parkway, Way=Way"
)
_STREET = any_of([*_STREETS, *_STREETS.values()])
_POINTS = table(
    "N=North, S=South, E=East, W=West, NE=Northeast, NW=Northwest, SE=Southeast, SW=Southwest"
)
_POINT = any_of(_POINTS)
_NAME = r"(?:[A-Z][a-z]+ ){0,2}[A-Z][a-z]+|\d+(?:st|nd|rd|th)"


def _street(match: Match) -> str | None:
    if follows(match, r"(?i:\b(?:in|since|by)) \d{4} "):
        return None  # "In 1906 Young Dr. Lee"
    kind = _STREETS.get(match["kind"], match["kind"])
    parts = [_POINTS.get(match["before"]), match["name"], kind, _POINTS.get(match["after"])]
    return " ".join(filter(None, parts)) + full_stop(match)


def _state(match: Match) -> str | None:
    name = _STATES.get(match["state"], match["state"])
    if match["zip"]:
        if not match["comma"] and match["state"] not in _STATES:
            return None  # "In Texas 25000 people"
        return f"{match['comma']} {name}, {', '.join(map(digits, match['zip'].split('-')))}"
    is_doubtful = _ALSO_WORDS.fullmatch(match["state"]) and not follows(
        match, rf"(?:\b{_STREET}\.?,|\b(?:in|from|near)) [A-Z][\w ]+"
    )
    in_list = precedes(match, r",? (?:and |or )?[A-Z]{2}\b")
    is_town = match["comma"] and follows(match, r"\b[A-Z][a-z]+")
    return f", {name}" if is_town and not (is_doubtful or in_list) else None


RULES: Rules = [
    (
        rf"(?<=\d )(?:(?P<before>{_POINT})\.? )?(?P<name>{_NAME}) (?P<kind>{_STREET})\b"
        rf"(?:\.? (?P<after>{_POINT})\b(?!\.? [A-Z][a-z]))?\.?",
        _street,
    ),
    (
        rf"(?<=[a-z.])(?P<comma>,?) (?P<state>{any_of([*_STATES, *_STATES.values()])})\b"
        rf"(?:,? (?P<zip>\d{{5}}(?:-\d{{4}})?){END}(?! [a-z]+s\b| people))?",
        _state,
    ),
    (
        r"\b(Apt|Ste|Rm)\.? #?(?=\d)",
        lambda m: {"Apt": "apartment ", "Ste": "suite ", "Rm": "room "}[m[1]],
    ),
    (r"\bPO(?= Box)", "P O"),
]
