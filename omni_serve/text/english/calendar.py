"""Dates, decades and times of day."""

# ruff: noqa: SIM905

import re

from omni_serve.text.english.spelling import (
    DASH,
    END,
    START,
    Match,
    Rules,
    any_of,
    cardinal,
    follows,
    full_stop,
    letters,
    ordinal,
    plural,
    precedes,
    table,
    two_digits,
    year,
)
from omni_serve.text.rewrite import NUMERIC

MONTHS = (
    "January February March April May June July August September October November December"
).split()
_MONTH_NAMES = {key: name for name in MONTHS for key in (name, name[:3])} | {"Sept": "September"}
_WEEKDAYS = table(
    "Mon=Monday, Tue Tues=Tuesday, Wed=Wednesday, Thu Thur Thurs=Thursday, Fri=Friday,"
    "Sat=Saturday, Sun=Sunday"
)
_NAMES = _MONTH_NAMES | _WEEKDAYS | {name: name for name in _WEEKDAYS.values()}
_MONTH = rf"(?P<month>(?ai:{any_of(_MONTH_NAMES)}))\b(?i:(?<!May)(?<=\b\w{{3}})\.|(?<=Sept)\.)?"
_DAY = NUMERIC + r"(?:3[01]|[12]\d|0?[1-9])"
_DAYS = (
    rf"(?P<day>{_DAY})(?:st|nd|rd|th)?"
    rf"(?:(?P<join>[-–]| (?:[-–]|to|and|or|through) )(?P<until>{_DAY})(?:st|nd|rd|th)?)?"
)
_YEAR = rf"(?:(?P<comma>,?)(?: |(?<=[A-Za-z])-)(?P<year>[12]\d{{3}}){END})?"
_SAID_DAY = r"(?:first|second|third|(?!with)\w+th)\b"
_BOOK = (
    r"\b(?:Gen|Ex|Lev|Num|Deut|Josh|Judg|Ruth|Sam|Kings|Chron|Job|Ps|Prov|Eccl|Isa|Jer|Ezek|Dan|Matt"
    r"|Mark|Luke|John|Acts|Rom|Cor|Gal|Eph|Phil|Col|Thess|Tim|Heb|James|Pet|Rev|Quran|Surah?)"
    r"(?:\.|esis|odus|iticus|bers|eronomy|ua|es|u?el|icles|alms?|erbs|esiastes|iah|emiah|iel|hew|ans"
    r"|inthians|atians|esians|ippians|ossians|alonians|othy|rews|er|elation)? "
)
_HALF = r" ?(?P<half>[AaPp])(?:\. ?[Mm]\b\.?|[Mm]\b)"
_CLOCK = NUMERIC + r"\d{1,2}(?::\d\d)?"


def _date(month: int, day: int, written_year: str | None) -> str | None:
    if month > 12:
        month, day = day, month
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return None
    said = f"{MONTHS[month - 1]} {ordinal(day)}"
    if not written_year:
        return said
    value = int(written_year) or 2000
    return f"{said}, {two_digits(value) if value < 100 else year(value)}"


def _iso_date(match: Match) -> str | None:
    said = _date(int(match[3]), int(match[4]), match[1])
    return f"{said} at" if said and match[0].endswith("T") else said


def _numeric_date(match: Match) -> str | None:
    first, second = int(match[1]), int(match[3])
    if match[2] == ".":  # the European way, or else a version
        return _date(second, first, match[4]) if len(match[4]) == 4 else None
    return _date(first, second, match[4])


def _short_date(match: Match) -> str | None:
    if not follows(match, r"(?i:\b(?:on|due|until|since|dated)|day,?) ") or precedes(match, " of"):
        return None
    return _date(int(match[1]), int(match[2]), None)


def _days(match: Match, article: str = "") -> str:
    said = ordinal(int(match["day"]))
    if match["until"]:
        join = match["join"].strip()
        said += f" {join if join.isalpha() else 'to'} {article}{ordinal(int(match['until']))}"
    return said


def _year_after(match: Match) -> str:
    return f"{match['comma']} {year(int(match['year']))}" if match["year"] else full_stop(match)


def _month(match: Match) -> str | None:
    """In lower case, "march 9 miles" and "5 may come" are no dates."""
    if match["month"] in ("march", "may", "mar", "august"):
        has_year = match["year"] and not precedes(match, r" (?:miles|men|people|times)\b")
        is_cued = follows(match, r"(?i:\b(?:on|by|since|until|due|from|before|after|dated)|day,?) ")
        has_ordinal = re.search(r"[a-z] \d+(?:st|nd|rd|th)|[a-z] of ", match[0])
        if not (has_year or has_ordinal or is_cued) or precedes(match, r" (?:be|have|not)\b"):
            return None
    return _MONTH_NAMES[match["month"].capitalize()]


def _month_first(match: Match) -> str | None:
    month = _month(match)
    return month and f"{month} {_days(match)}{_year_after(match)}"


def _month_and_year(match: Match) -> str | None:
    month = _month(match)
    return month and month + _year_after(match)


def _day_first(match: Match) -> str | None:
    article = "" if follows(match, r"\b[Tt]he ") else "the "
    month = _month(match)
    return month and f"{article}{_days(match, 'the ')} of {month}{_year_after(match)}"


def _short_name(match: Match) -> str | None:
    """Jan is also a person, and the Sun a star."""
    in_date = precedes(match, rf",? (?:\d|{any_of(_MONTH_NAMES)}\b)") and match[1] in _WEEKDAYS
    if match[1] in ("Jan", "Mar", "Sun", "Sat", "Wed", "Mon", "May"):
        cued = follows(match, r"\b(?:in|on|next|last|every|until|since) ") and "." in match[0]
        if not (in_date or cued) or follows(match, r"\b[Tt]he "):
            return None
    return _NAMES[match[1]] + full_stop(match)


def _clock(hour: int, minute: int, on_the_hour: str = "") -> str:
    return f"{cardinal(hour)} {two_digits(minute) if minute else on_the_hour}".strip()


def _time_with_half(match: Match) -> str:
    said = _clock(int(match[1]), int(match[2] or 0)) + _seconds(match[3])
    return f"{said} {letters(match['half'])} M{full_stop(match)}"


def _time(match: Match) -> str | None:
    hour, minute = int(match[1]), int(match[2])
    if follows(match, r"(?i:\b(?:ratio|scale|odds)(?: of| is)?) ") or precedes(
        match, " (?:ratio|scale)"
    ):
        return None
    if match[3] and not follows(match, r"\bat "):
        counts = {"hour": hour, "minute": minute, "second": int(match[3])}
        *head, last = [_count(*item) for item in counts.items() if item[1]] or ["zero seconds"]
        return f"{' '.join(head)} and {last}" if head else last
    has_oclock = precedes(match, " o['’]clock") or precedes(match, r" to [\w ]+ (?:A-|P) M\b")
    on_the_hour = "" if has_oclock else "o'clock" if 1 <= hour <= 12 else "hundred"
    return _clock(hour, minute, on_the_hour) + _seconds(match[3])


def _verse(match: Match) -> str | None:
    return f"{cardinal(int(match[1]))}, " if follows(match, _BOOK) else None


def _count(unit: str, count: int) -> str:
    return f"{cardinal(count)} {unit if count == 1 else plural(unit)}"


def _seconds(written: str | None) -> str:
    return f" and {_count('second', int(written))}" if written and int(written) else ""


def _decade(match: Match) -> str | None:
    if len(match[1]) == 2 and follows(match, r"\b(?:for|every|after|took|takes|wait|within|in) "):
        return None  # seconds
    if follows(match, r"£ ?[\d,]+ ") or precedes(match, r"\. \d\d?d\."):
        return None  # shillings
    return plural(year(int(match[1])))


def _span_of_years(match: Match) -> str | None:
    first, last = int(match[1]), int(match[2])
    if len(match[2]) == 2:
        return f"{year(first)} to {two_digits(last)}" if last > first % 100 else None
    if precedes(match, r" ?(?:B\.?C|A\.?D|C\.?E)"):
        return f"{year(first)} to {match[2]}"
    is_amount = first % 100 == last % 100 == 0 and precedes(match, r" ?[a-z]")
    return None if is_amount or last < first else f"{year(first)} to {year(last)}"


RULES: Rules = [
    (r"(?<=:\d\d)Z\b", " U T C"),
    (rf"(?<=\d){DASH}(?=\d{{4}}-\d\d-\d\d\b)", " to "),
    (rf"{START}([12]\d{{3}})([-/.])(\d\d?)\2(\d\d?)(?:T(?=\d)|{END})", _iso_date),
    (rf"{START}(?<![-/])(\d\d?)([-/.])(\d\d?)\2([12]\d{{3}}|(?<=/)\d\d){END}", _numeric_date),
    (rf"{START}(\d\d?)/(\d\d?){END}(?!/)", _short_date),
    (
        rf"{NUMERIC}(?<=[\d.a-z]){DASH}(?={any_of(_MONTH_NAMES)}\.? \d)",
        lambda m: " to " if follows(m, r"\d(?:st|nd|rd|th)?") else None,
    ),
    (
        rf"\b({any_of(_NAMES)})\.?{DASH}({any_of(_NAMES)})\b",
        lambda m: f"{_NAMES[m[1]]} to {_NAMES[m[2]]}",
    ),
    (rf"\b({any_of(_WEEKDAYS)})\b\.?", _short_name),
    (rf"\b{_MONTH} {_DAYS}{END}(?![:%]\d|%| ?[AaPp]\.?[Mm]\b){_YEAR}", _month_first),
    (rf"{START}(?<!:){_DAYS}(?: of | |-){_MONTH}(?! {_SAID_DAY}){_YEAR}", _day_first),
    (
        rf"{NUMERIC}\b{_MONTH}(?P<comma>,?) (?P<year>[12]\d{{3}}){END}",
        _month_and_year,
    ),
    (rf"\b({any_of(key for key, name in _MONTH_NAMES.items() if key != name)})\b\.?", _short_name),
    (
        rf"{DASH}(?={_CLOCK}{_HALF}|\d\d?:\d\d)",
        lambda m: " to " if follows(m, r"\d(?: ?[AaPp]\.?[Mm]\.?)?") else None,
    ),
    (rf"{START}(\d\d?)(?:[:.]([0-5]\d)(?::([0-5]\d))?)?{_HALF}", _time_with_half),
    (rf"{START}(\d{{1,3}}):(?=[1-9]\d{{0,2}}{END})", _verse),
    (rf"{START}(?<!:)(\d\d?):(?=[0-5]\d\.\d)", lambda m: _count("minute", int(m[1]))),
    (rf"{START}(?<!\d:)([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?(?!\d|[.,:]\d)", _time),
    (rf"{START}(10{{1,3}})['’]?s(?= of\b)", lambda m: cardinal(int(m[1])).split()[-1] + "s"),
    (rf"(?<=0s){DASH}(?=['’]?\d+0s)", " to "),
    (rf"(?:(?<!\w)['’])?{START}([12]\d\d0|[1-9]0)['’]?s\b", _decade),
    (r"(?<![\w'’])['’](\d\d)\b(?!['’])", lambda m: two_digits(int(m[1])) if int(m[1]) else None),
    (
        rf"{START}(?<![$£€-])(1\d{{3}}|20\d\d)(?:{DASH}|/)(1\d{{3}}|20\d\d|\d\d){END}(?!-\d)",
        _span_of_years,
    ),
]
