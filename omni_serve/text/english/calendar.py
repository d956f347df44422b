"""Rules for dates, decades and times of day."""

# ruff: noqa: SIM905

import re

from omni_serve.text.cldr import cldr_for
from omni_serve.text.english.patterns import END, ORDINAL_SUFFIX, START
from omni_serve.text.english.spelling import cardinal, letters, ordinal, plural, two_digits, year
from omni_serve.text.patterns import (
    DASH,
    Match,
    any_of,
    followed_by,
    full_stop,
    preceded_by,
    rule,
    substitution,
    table,
)
from omni_serve.text.rewrite import NUMERIC, Rule

MONTHS = (
    "January February March April May June July August September October November December"
).split()
_MONTH_NAMES = {key: name for name in MONTHS for key in (name, name[:3])} | {"Sept": "September"}
_SHORT_MONTHS = [key for key, name in _MONTH_NAMES.items() if key != name]
_SHORT_WEEKDAYS = table(
    "Mon=Monday, Tue Tues=Tuesday, Wed=Wednesday, Thu Thur Thurs=Thursday, Fri=Friday,"
    "Sat=Saturday, Sun=Sunday"
)
_FULL_NAMES = _MONTH_NAMES | _SHORT_WEEKDAYS | {name: name for name in _SHORT_WEEKDAYS.values()}
"""Maps each way to write a month or a weekday to its full name."""
_SHORT_NAMES_THAT_ARE_WORDS = ("Jan", "Mar", "Sun", "Sat", "Wed", "Mon", "May")
_MONTHS_THAT_ARE_WORDS = ("march", "may", "mar", "august")

_MONTH = (
    rf"(?P<month>(?ai:{any_of(_MONTH_NAMES)}))\b"
    r"(?i:(?<!May)(?<=\b\w{3})\.|(?<=Sept)\.)?"  # the full stop of an abbreviated month
)
_DAY = NUMERIC + r"(?:3[01]|[12]\d|0?[1-9])"
_DAY_OR_DAYS = (
    rf"(?P<day>{_DAY}){ORDINAL_SUFFIX}?"
    # The second day of "3-5" or "3rd and 4th":
    rf"(?:(?P<join>[-–]| (?:[-–]|to|and|or|through) )(?P<until>{_DAY}){ORDINAL_SUFFIX}?)?"
)
_OPTIONAL_YEAR = rf"(?:(?P<comma>,?)(?: |(?<=[A-Za-z])-)(?P<year>[12]\d{{3}}){END})?"
"""Matches the year in "March 3, 2024" and "3-Mar-2024", or nothing."""
_ORDINAL_WORD = r"(?:first|second|third|(?!with)\w+th)\b"
_AM_OR_PM = r" ?(?P<half>[AaPp])(?:\. ?[Mm]\b\.?|[Mm]\b)"
_CLOCK_TIME = NUMERIC + r"\d{1,2}(?::\d\d)?"
_BOOK_OF_SCRIPTURE = (
    r"\b(?:Gen|Ex|Lev|Num|Deut|Josh|Judg|Ruth|Sam|Kings|Chron|Job|Ps|Prov|Eccl|Isa|Jer|Ezek|Dan|Matt"
    r"|Mark|Luke|John|Acts|Rom|Cor|Gal|Eph|Phil|Col|Thess|Tim|Heb|James|Pet|Rev|Quran|Surah?)"
    r"(?:\.|esis|odus|iticus|bers|eronomy|ua|es|u?el|icles|alms?|erbs|esiastes|iah|emiah|iel|hew|ans"
    r"|inthians|atians|esians|ippians|ossians|alonians|othy|rews|er|elation)? "
)
"""Matches a book's abbreviation, and then a full stop or the rest of some book's name."""
_DATE_CUE = r"(?i:\b(?:on|by|since|until|due|from|before|after|dated)|day,?) "


# The time zone of "10:30Z"
_utc = substitution(r"(?<=:\d\d)Z\b", " U T C")
# The dash in "2024-03-05 - 2024-03-09"
_range_of_iso_dates = substitution(rf"(?<=\d){DASH}(?=\d{{4}}-\d\d-\d\d\b)", " to ")

_ISO_DATE = re.compile(
    rf"{START}(?P<year>[12]\d{{3}})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)"
    rf"(?:T(?=\d)|{END})"
)
_NUMERIC_DATE = re.compile(
    rf"{START}(?<![-/])(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)"
    rf"(?P<year>[12]\d{{3}}|(?<=/)\d\d){END}"  # A year of two digits needs slashes.
)
_DATE_WITHOUT_YEAR = re.compile(rf"{START}(?P<first>\d\d?)/(?P<second>\d\d?){END}(?!/)")


class _NumericDates:
    """The rules for dates in digits, which America writes and says with the month first."""

    def __init__(self, puts_month_first: bool) -> None:
        self._puts_month_first = puts_month_first
        self.rules: list[Rule] = [
            (_ISO_DATE, self._iso_date),
            (_NUMERIC_DATE, self._numeric_date),
            (_DATE_WITHOUT_YEAR, self._date_without_year),
        ]

    def _iso_date(self, match: Match) -> str | None:
        """Reads "2024-03-05", and the "T" before a time as "at"."""
        spoken = self._say(match, int(match["month"]), int(match["day"]), match["year"])
        if spoken and match[0].endswith("T"):
            return f"{spoken} at"
        return spoken

    def _numeric_date(self, match: Match) -> str | None:
        """Reads "3/5/2024" in the region's order, and "5.3.2024" with the day first."""
        first = int(match["first"])
        second = int(match["second"])
        if self._puts_month_first and match["mark"] != ".":
            return self._say(match, first, second, match["year"])
        return self._say(match, second, first, match["year"])

    def _date_without_year(self, match: Match) -> str | None:
        """Tells the date in "due 3/5" from the fraction in "on 3/5 of them"."""
        is_cued = preceded_by(match, r"(?i:\b(?:on|due|until|since|dated)|day,?) ")
        if not is_cued or followed_by(match, " of"):
            return None
        first = int(match["first"])
        second = int(match["second"])
        if self._puts_month_first:
            return self._say(match, first, second, None)
        return self._say(match, second, first, None)

    def _say(self, match: Match, month: int, day: int, written_year: str | None) -> str | None:
        """Returns None for an impossible date. If only the day can be a month, the two swap."""
        if month > 12:
            month, day = day, month
        if not (1 <= month <= 12 and 1 <= day <= 31):
            return None
        if self._puts_month_first:
            spoken = f"{MONTHS[month - 1]} {ordinal(day)}"
        elif preceded_by(match, r"\b[Tt]he "):
            spoken = f"{ordinal(day)} of {MONTHS[month - 1]}"
        else:
            spoken = f"the {ordinal(day)} of {MONTHS[month - 1]}"
        if not written_year:
            return spoken
        value = int(written_year) or 2000
        if value < 100:
            return f"{spoken}, {two_digits(value)}"
        return f"{spoken}, {year(value)}"


@rule(rf"{NUMERIC}(?<=[\d.a-z]){DASH}(?={any_of(_MONTH_NAMES)}\.? \d)")
def _range_of_dates(match: Match) -> str | None:
    """Reads the dash in "March 3rd - April 5th"."""
    if preceded_by(match, rf"\d{ORDINAL_SUFFIX}?"):
        return " to "
    return None


@rule(rf"\b(?P<first>{any_of(_FULL_NAMES)})\.?{DASH}(?P<last>{any_of(_FULL_NAMES)})\b")
def _range_of_names(match: Match) -> str:
    """Reads "Mon-Fri" and "Jan.-March"."""
    return f"{_FULL_NAMES[match['first']]} to {_FULL_NAMES[match['last']]}"


def _say_short_name(match: Match) -> str | None:
    """Expands "Tue." or "Feb". A name that is also a word, as in "the Sun", needs a cue."""
    name = match["name"]
    if name in _SHORT_NAMES_THAT_ARE_WORDS:
        date_follows = followed_by(match, rf",? (?:\d|{any_of(_MONTH_NAMES)}\b)")
        begins_a_date = date_follows and name in _SHORT_WEEKDAYS
        is_cued = "." in match[0] and preceded_by(
            match, r"\b(?:in|on|next|last|every|until|since) "
        )
        if not (begins_a_date or is_cued) or preceded_by(match, r"\b[Tt]he "):
            return None
    return _FULL_NAMES[name] + full_stop(match)


_short_weekday = rule(rf"\b(?P<name>{any_of(_SHORT_WEEKDAYS)})\b\.?")(_say_short_name)
_short_month = rule(rf"\b(?P<name>{any_of(_SHORT_MONTHS)})\b\.?")(_say_short_name)


def _say_month(match: Match) -> str | None:
    """Returns the month's name, or None if it is a word, as in "march 9 miles" or "5 may come"."""
    if match["month"] in _MONTHS_THAT_ARE_WORDS:
        has_year = match["year"] and not followed_by(match, r" (?:miles|men|people|times)\b")
        has_ordinal = re.search(rf"[a-z] \d+{ORDINAL_SUFFIX}|[a-z] of ", match[0])
        looks_like_date = has_year or has_ordinal or preceded_by(match, _DATE_CUE)
        if not looks_like_date or followed_by(match, r" (?:be|have|not)\b"):
            return None
    return _MONTH_NAMES[match["month"].capitalize()]


def _say_days(match: Match, article: str = "") -> str:
    """Reads a match of `_DAY_OR_DAYS`. `article` goes before the second day."""
    first = ordinal(int(match["day"]))
    if not match["until"]:
        return first
    join = match["join"].strip()
    if not join.isalpha():
        join = "to"
    return f"{first} {join} {article}{ordinal(int(match['until']))}"


def _say_year_or_full_stop(match: Match) -> str:
    if match["year"]:
        return f"{match['comma']} {year(int(match['year']))}"
    return full_stop(match)


@rule(
    rf"\b{_MONTH} {_DAY_OR_DAYS}{END}"
    r"(?![:%]\d|%| ?[AaPp]\.?[Mm]\b)"  # The number is no time and no percentage.
    rf"{_OPTIONAL_YEAR}"
)
def _month_then_day(match: Match) -> str | None:
    """Reads "March 3", "Mar. 3-5" and "March 3rd, 2024"."""
    month = _say_month(match)
    if month is None:
        return None
    return f"{month} {_say_days(match)}{_say_year_or_full_stop(match)}"


@rule(
    rf"{START}(?<!:){_DAY_OR_DAYS}(?: of | |-){_MONTH}"
    rf"(?! {_ORDINAL_WORD})"  # The rule before has not already given this month a day.
    rf"{_OPTIONAL_YEAR}"
)
def _day_then_month(match: Match) -> str | None:
    """Reads "3 March 2024" and "the 3rd of March" as "the third of March"."""
    month = _say_month(match)
    if month is None:
        return None
    spoken = f"{_say_days(match, article='the ')} of {month}{_say_year_or_full_stop(match)}"
    if preceded_by(match, r"\b[Tt]he "):
        return spoken
    return f"the {spoken}"


@rule(rf"{NUMERIC}\b{_MONTH}(?P<comma>,?) (?P<year>[12]\d{{3}}){END}")
def _month_and_year(match: Match) -> str | None:
    """Reads "March 2024"."""
    month = _say_month(match)
    if month is None:
        return None
    return month + _say_year_or_full_stop(match)


def _say_count(count: int, unit: str) -> str:
    if count == 1:
        return f"one {unit}"
    return f"{cardinal(count)} {plural(unit)}"


def _say_clock_time(match: Match, on_the_hour: str = "") -> str:
    """Reads the groups `hour`, `minute` and `second`. `on_the_hour` stands for zero minutes."""
    minute = int(match["minute"] or 0)
    second = int(match["second"] or 0)
    words = [cardinal(int(match["hour"]))]
    if minute:
        words.append(two_digits(minute))
    elif on_the_hour:
        words.append(on_the_hour)
    if second:
        words += ["and", _say_count(second, "second")]
    return " ".join(words)


def _say_duration(match: Match) -> str:
    """Reads "1:02:03" as "one hour two minutes and three seconds"."""
    counts = {unit: int(match[unit]) for unit in ("hour", "minute", "second")}
    parts = [_say_count(count, unit) for unit, count in counts.items() if count]
    if not parts:
        return "zero seconds"
    if len(parts) > 1:
        parts.insert(-1, "and")
    return " ".join(parts)


@rule(rf"{DASH}(?={_CLOCK_TIME}{_AM_OR_PM}|\d\d?:\d\d)")
def _range_of_times(match: Match) -> str | None:
    """Reads the dash in "9am-5pm" and "9:00-17:00"."""
    if preceded_by(match, r"\d(?: ?[AaPp]\.?[Mm]\.?)?"):
        return " to "
    return None


@rule(
    rf"{START}(?P<hour>\d\d?)"
    r"(?:[:.](?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?)?"
    rf"{_AM_OR_PM}"
)
def _twelve_hour_time(match: Match) -> str:
    """Reads "5pm" and "5:30 p.m."."""
    return f"{_say_clock_time(match)} {letters(match['half'])} M{full_stop(match)}"


@rule(rf"{START}(?P<chapter>\d{{1,3}}):(?=[1-9]\d{{0,2}}{END})")
def _chapter_before_verse(match: Match) -> str | None:
    """Reads the chapter in "John 3:16", so that the rest is not taken for a time."""
    if preceded_by(match, _BOOK_OF_SCRIPTURE):
        return f"{cardinal(int(match['chapter']))}, "
    return None


@rule(rf"{START}(?<!:)(?P<minutes>\d\d?):(?=[0-5]\d\.\d)")
def _race_time(match: Match) -> str:
    """Reads the minutes of "3:43.13", and leaves the seconds to the rule for decimals."""
    return _say_count(int(match["minutes"]), "minute")


@rule(
    rf"{START}(?<!\d:)(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?"
    r"(?!\d|[.,:]\d)"
)
def _time_or_duration(match: Match) -> str | None:
    """Reads the times "9:00" and "17:30" and the duration "1:02:03", but no ratio."""
    if preceded_by(match, r"(?i:\b(?:ratio|scale|odds)(?: of| is)?) "):
        return None
    if followed_by(match, " (?:ratio|scale)"):
        return None
    if match["second"] and not preceded_by(match, r"\bat "):
        return _say_duration(match)
    # In "9:00 to 5pm", the end of the range has already become "five P M".
    if followed_by(match, " o['’]clock") or followed_by(match, r" to [\w ]+ (?:A-|P) M\b"):
        return _say_clock_time(match)
    if 1 <= int(match["hour"]) <= 12:
        return _say_clock_time(match, on_the_hour="o'clock")
    return _say_clock_time(match, on_the_hour="hundred")


@rule(rf"{START}(?P<power>10{{1,3}})['’]?s(?= of\b)")
def _hundreds_of(match: Match) -> str:
    """Reads "100s of" as "hundreds of", before it can be taken for a decade."""
    return cardinal(int(match["power"])).removeprefix("one ") + "s"


# The dash in "1960s-70s"
_range_of_decades = substitution(rf"(?<=0s){DASH}(?=['’]?\d+0s)", " to ")


@rule(rf"(?:(?<!\w)['’])?{START}(?P<decade>[12]\d\d0|[1-9]0)['’]?s\b")
def _decade(match: Match) -> str | None:
    """Reads "1960s" and "'60s", but not the seconds in "wait 30s" or the shillings in "£1 10s"."""
    cues_seconds = preceded_by(match, r"\b(?:for|every|after|took|takes|wait|within|in) ")
    if len(match["decade"]) == 2 and cues_seconds:
        return None
    if preceded_by(match, r"£ ?[\d,]+ ") or followed_by(match, r"\. \d\d?d\."):
        return None
    return plural(year(int(match["decade"])))


@rule(r"(?<![\w'’])['’](?P<year>\d\d)\b(?!['’])")
def _short_year(match: Match) -> str | None:
    """Reads "'05" as "oh five"."""
    value = int(match["year"])
    if value == 0:
        return None
    return two_digits(value)


@rule(
    rf"{START}(?<![$£€-])(?P<first>1\d{{3}}|20\d\d)(?:{DASH}|/)"
    rf"(?P<last>1\d{{3}}|20\d\d|\d\d){END}(?!-\d)"
)
def _range_of_years(match: Match) -> str | None:
    """Reads "1914-18" and "1914-1918", but not the amount in "1000-2000 people"."""
    first = int(match["first"])
    last = int(match["last"])
    if len(match["last"]) == 2:
        if last <= first % 100:
            return None
        return f"{year(first)} to {two_digits(last)}"
    if followed_by(match, r" ?(?:B\.?C|A\.?D|C\.?E)"):
        # The last year keeps its digits, by which the rule for eras finds the era.
        return f"{year(first)} to {match['last']}"
    are_round = first % 100 == 0 and last % 100 == 0
    if last < first or (are_round and followed_by(match, r" ?[a-z]")):
        return None
    return f"{year(first)} to {year(last)}"


def rules_for(region: str) -> list[Rule]:
    puts_month_first = region in ("", "US") or cldr_for(f"en_{region}").puts_month_first
    return [
        _utc,
        _range_of_iso_dates,
        *_NumericDates(puts_month_first).rules,
        _range_of_dates,
        _range_of_names,
        _short_weekday,
        _month_then_day,
        _day_then_month,
        _month_and_year,
        _short_month,
        _range_of_times,
        _twelve_hour_time,
        _chapter_before_verse,
        _race_time,
        _time_or_duration,
        _hundreds_of,
        _range_of_decades,
        _decade,
        _short_year,
        _range_of_years,
    ]
