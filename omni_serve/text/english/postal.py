"""Rules for American postal addresses: streets, states and ZIP codes."""

import re

from omni_serve.text.english.patterns import END, ORDINAL_SUFFIX
from omni_serve.text.english.spelling import digits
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
_AMBIGUOUS_STATE = re.compile("OK|OR|IN|ME|HI|OH|ID|MD|MA|MS|PA|PR|LA|AR|CT|SD|CO|DE|AL|MI|MT")
"""Matches the codes of states that are also words or common initialisms."""
_STREET_KINDS = table(
    "St=Street, Dr=Drive, Ave Av=Avenue, Rd=Road, Blvd=Boulevard, Ln=Lane, Ct=Court, Pl=Place,"
    "Sq=Square, Ter=Terrace, Cir=Circle, Trl=Trail, Hwy=Highway, Pkwy=Parkway, Way=Way"
)
_COMPASS_POINTS = table(
    "N=North, S=South, E=East, W=West, NE=Northeast, NW=Northwest, SE=Southeast, SW=Southwest"
)
_ROOM_KINDS = table("Apt=apartment, Ste=suite, Rm=room")

_STREET_KIND = any_of([*_STREET_KINDS, *_STREET_KINDS.values()])
_COMPASS_POINT = any_of(_COMPASS_POINTS)
_STREET_NAME = rf"(?:[A-Z][a-z]+ ){{0,2}}[A-Z][a-z]+|\d+{ORDINAL_SUFFIX}"
"""Matches up to three capitalised words, or an ordinal such as "5th"."""


@rule(
    r"(?<=\d )"  # after the number of a house
    rf"(?:(?P<point_before>{_COMPASS_POINT})\.? )?"
    rf"(?P<name>{_STREET_NAME}) (?P<kind>{_STREET_KIND})\b"
    rf"(?:\.? (?P<point_after>{_COMPASS_POINT})\b(?!\.? [A-Z][a-z]))?\.?"
)
def _street(match: Match) -> str | None:
    """Reads the street in "12 N. Main St. NW", but not the person in "In 1906 Young Dr. Lee"."""
    if preceded_by(match, r"(?i:\b(?:in|since|by)) \d{4} "):
        return None
    words = [match["name"], _STREET_KINDS.get(match["kind"], match["kind"])]
    if match["point_before"]:
        words.insert(0, _COMPASS_POINTS[match["point_before"]])
    if match["point_after"]:
        words.append(_COMPASS_POINTS[match["point_after"]])
    return " ".join(words) + full_stop(match)


@rule(
    rf"(?<=[a-z.])(?P<comma>,?) (?P<state>{any_of([*_STATES, *_STATES.values()])})\b"
    rf"(?:,? (?P<zip>\d{{5}}(?:-\d{{4}})?){END}"
    r"(?! [a-z]+s\b| people))?"  # A number before a plural is an amount.
)
def _state_and_zip_code(match: Match) -> str | None:
    """Reads the state in "Austin, TX" and "Austin TX 78701", and the ZIP code digit by digit."""
    name = _STATES.get(match["state"], match["state"])
    if match["zip"]:
        if not match["comma"] and match["state"] not in _STATES:
            return None  # as in "In Texas 25000 fled"
        zip_code = ", ".join(digits(group) for group in match["zip"].split("-"))
        return f"{match['comma']} {name}, {zip_code}"

    follows_a_town = match["comma"] and preceded_by(match, r"\b[A-Z][a-z]+")
    is_in_a_list_of_initialisms = followed_by(match, r",? (?:and |or )?[A-Z]{2}\b")
    if not follows_a_town or is_in_a_list_of_initialisms:
        return None
    # "Thanks Ann, OK" names no state, but "near Tulsa, OK" does.
    place = rf"(?:\b{_STREET_KIND}\.?,|\b(?:in|from|near)) [A-Z][\w ]+"
    if _AMBIGUOUS_STATE.fullmatch(match["state"]) and not preceded_by(match, place):
        return None
    return f", {name}"


@rule(r"\b(?P<kind>Apt|Ste|Rm)\.? #?(?=\d)")
def _room(match: Match) -> str:
    """Reads the label in "Apt. #4"."""
    return _ROOM_KINDS[match["kind"]] + " "


_post_office_box = substitution(r"\bPO(?= Box)", "P O")

RULES = [_street, _state_and_zip_code, _room, _post_office_box]
