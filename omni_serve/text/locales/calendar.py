"""Rules for dates, years and times of day."""

import re
from decimal import Decimal

from omni_serve.text.locales.conventions import WORD_END, WORD_START, Surroundings
from omni_serve.text.locales.speller import END, START, NumberSpeller, Numeral
from omni_serve.text.patterns import DASH, Match, any_of, full_stop, rule, substitution
from omni_serve.text.rewrite import NUMERIC, Rule

_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_YEAR = r"(?:1\d{3}|2[01]\d\d)"
_HOUR = r"(?:[01]?\d|2[0-4])"
_ALONE = rf"{START}(?<!\d[-/:])"
"""Goes before a date, so that it does not match within a telephone number."""
_DATE_END = r"(?!\d|[-/.,]\d)"
_SHORT_DATE = r"\d\d?(?:/\d\d?|\.\d\d?\.)"
_FULL_DATE = rf"(?:\d\d?[-/.]\d\d?[-/.]{_YEAR}|{_YEAR}-\d\d-\d\d)(?!\d)"
_HALF_OF_DAY = r"[AaPp]\.? ?[Mm]\b"


class DateRules:
    """Rules for dates in digits or with a month's name, and for years."""

    def __init__(self, speller: NumberSpeller) -> None:
        self._speller = speller
        self._cldr = speller.cldr
        self._conventions = speller.conventions

        self._months: dict[str, int] = {}
        for month in range(1, 13):
            _add_name(self._months, self._cldr.month_name(month), month)
            _add_name(self._months, self._cldr.month_name(month, "MMM"), month)
        self._weekdays: dict[str, int] = {}
        for weekday in range(7):
            _add_name(self._weekdays, self._cldr.weekday_name(weekday, "EEE"), weekday)
        self._month = rf"(?i:{any_of(self._months)}){WORD_END}"

    def rules(self) -> list[Rule]:
        to = self._conventions.to
        weekday = rf"(?i:{any_of(self._weekdays)}){WORD_END}"
        named_date = rf"{_DAY}\.? (?:de )?{self._month}"
        return [
            # "Mo-Fr", and then "Mo., 3. Mai"
            rule(
                rf"{WORD_START}(?P<first>{weekday})\.?(?:{DASH}| (?P<join>{to}|tot en met) )"
                rf"(?P<last>{weekday})\.?"
            )(self._range_of_weekdays),
            rule(
                rf"{NUMERIC}{WORD_START}(?P<name>{weekday})\.?"
                rf"(?=,? (?:{_SHORT_DATE}|{named_date}))"
            )(self._weekday),
            # The dash in "3.-5. Mai" and between two dates
            substitution(
                rf"{NUMERIC}(?<=[\d.]){DASH}(?={_FULL_DATE}|{named_date})"
                rf"|(?<=\d\.){DASH}(?={_SHORT_DATE})",
                f" {to} ",
            ),
            rule(
                rf"{_ALONE}(?P<day>{_DAY})(?:\.? |-)(?P<name>{self._month})\.?"
                rf"(?:[ -](?P<year>{_YEAR}){END})?"
            )(self._date_with_short_month),
            rule(rf"{NUMERIC}{WORD_START}(?P<name>{self._month})\.?")(self._short_month),
            rule(rf"{START}{_YEAR}{END}")(self._year_after_month),
            rule(rf"{_ALONE}(?P<day>{_DAY})\.?(?= (?:de )?{self._month})")(self._day_before_month),
            rule(
                rf"{_ALONE}(?P<year>{_YEAR})(?P<mark>[-/]|\. ?)(?P<month>\d\d?)(?P=mark)"
                rf"(?P<day>{_DAY})(?:T(?=\d)|{_DATE_END})"
            )(self._date_from_year),
            rule(
                rf"{_ALONE}(?P<first>{_DAY})(?P<mark>[-/]|\. ?)(?P<second>{_DAY})(?P=mark)"
                rf"(?P<year>{_YEAR}|(?<! )\d\d){_DATE_END}"
            )(self._date_from_day),
            rule(
                rf"{_ALONE}(?P<first>{_DAY})(?:/|(?P<dot>\.))(?P<second>{_DAY})(?(dot)\.)"
                rf"{_DATE_END}"
            )(self._date_without_year),
            rule(rf"{_ALONE}(?P<month>0[1-9]|1[0-2])/(?P<year>{_YEAR}){_DATE_END}")(
                self._month_and_year
            ),
        ]

    def year_rules(self) -> list[Rule]:
        """These follow the rules for quantities, which take the amounts that look like years."""
        return [
            rule(
                rf"{_ALONE}(?P<first>{_YEAR})(?:{DASH}|(?P<slash>/))(?P<last>{_YEAR}|\d\d){_DATE_END}"
            )(self._range_of_years),
            rule(rf"{START}{WORD_START}{_YEAR}{END}")(self._year),
        ]

    def say_date(
        self, day: int | None, month: int, year: str | None, around: Surroundings
    ) -> str | None:
        """Say a date in the locale's order, or return None if it is impossible."""
        if not 1 <= month <= 12 or not (day is None or 1 <= day <= 31):
            return None
        said = self._cldr.date_template(month, has_day=day is not None, has_year=bool(year))
        if day is not None:
            month_follows = Surroundings(around.before, f" {self._cldr.month_name(month)}")
            said = said.replace("{day}", self._say_day(day, month_follows))
        if year and len(year) == 2:
            said = said.replace("{year}", self._speller.part(year))
        elif year:
            said = said.replace("{year}", self._say_year_of_date(int(year)))
        return self._speller.correct(said)

    def _say_day(self, day: int, around: Surroundings) -> str:
        said = self._speller.read(self._conventions.days, day, around)
        if said is None and self._conventions.ordinal_by_full_stop:
            said = self._speller.read(self._conventions.ordinals, day, around, suffix=".")
        return said or self._speller.alone(day)

    def _say_year_of_date(self, year: int) -> str:
        said = self._speller.read(self._conventions.years_of_dates, year, Surroundings())
        return said or self._speller.alone(year)

    def _range_of_weekdays(self, match: Match) -> str:
        first = self._weekday_name(match["first"])
        last = self._weekday_name(match["last"])
        return f"{first} {match['join'] or self._conventions.to} {last}{full_stop(match)}"

    def _weekday(self, match: Match) -> str:
        return self._weekday_name(match["name"])

    def _weekday_name(self, written: str) -> str:
        weekday = self._weekdays.get(written.lower())
        if weekday is None:
            return written
        return self._cldr.weekday_name(weekday)

    def _year_after_month(self, match: Match) -> str | None:
        around = Surroundings.of(match)
        if re.match(rf"[-/]\d|{DASH}\d{{4}}", around.after):
            return None
        if not around.follows(rf"{self._month}\.?(?: del?|,)?"):
            return None
        return self._say_year_of_date(int(match[0]))

    def _abbreviated_month(self, written: str) -> int | None:
        month = self._months.get(written.lower())
        if month is None or written.lower() == self._cldr.month_name(month).lower():
            return None
        return month

    def _date_with_short_month(self, match: Match) -> str | None:
        """Reads "3 ene. 2025"."""
        month = self._abbreviated_month(match["name"])
        if month is None:
            return None
        said = self.say_date(int(match["day"]), month, match["year"], Surroundings.of(match))
        return said and said + full_stop(match)

    def _short_month(self, match: Match) -> str | None:
        """Expands the month in "1er janv." and "Okt. 1990"."""
        month = self._abbreviated_month(match["name"])
        if month is None:
            return None
        around = Surroundings.of(match)
        has_day = around.follows(rf"(?<!\d){_DAY}(?:\.|er|\.?[º°])?(?: de)?")
        if not has_day and not around.precedes(rf"(?:de )?{_YEAR}(?!\d)"):
            return None
        return self._cldr.month_name(month) + full_stop(match)

    def _day_before_month(self, match: Match) -> str:
        return self._say_day(int(match["day"]), Surroundings.of(match))

    def _date_from_year(self, match: Match) -> str | None:
        """Reads "2024-03-05", and pauses for the "T" before a time."""
        around = Surroundings.of(match)
        said = self.say_date(int(match["day"]), int(match["month"]), match["year"], around)
        if said and match[0].endswith("T"):
            return f"{said},"
        return said

    def _date_from_day(self, match: Match) -> str | None:
        """Reads "05/03/2024" and "5.3.24", but not the version "1.2.10"."""
        around = Surroundings.of(match)
        if len(match["year"]) == 2 and match["mark"] != "/":
            is_padded = len(match["first"] + match["second"]) == 4
            if not (is_padded or around.follows(self._conventions.date_cue)):
                return None
        if around.follows(r"v|versi\w+"):
            return None
        return self.say_date(*self._day_and_month(match), match["year"], around)

    def _date_without_year(self, match: Match) -> str | None:
        """Tells the dates in "el 5/3" and "am 5.3." from a fraction and from a decimal."""
        around = Surroundings.of(match)
        # No fraction or score looks like "05/03" or "25/12".
        is_padded = len(match["first"] + match["second"]) == 4 and (
            match["second"] < "10" or match["second"] <= "12" < match["first"]
        )
        if match["dot"]:
            if not self._conventions.ordinal_by_full_stop:
                return None
            goes_on = not full_stop(match)
            is_date = goes_on or around.follows(self._conventions.date_cue)
            is_date = is_date and not around.follows(self._conventions.section_cue)
        else:
            is_fraction = int(match["second"]) - int(match["first"]) == 1
            is_part_of = is_fraction and around.precedes(r"d(?:e|el|u|es|i|o|a)|van")
            is_cued = around.follows(self._conventions.date_cue) and not is_part_of
            is_date = is_padded or is_cued or match[0].startswith("0")
        if not is_date:
            return None
        said = self.say_date(*self._day_and_month(match), None, around)
        return said and said + full_stop(match)

    def _month_and_year(self, match: Match) -> str | None:
        return self.say_date(None, int(match["month"]), match["year"], Surroundings.of(match))

    def _day_and_month(self, match: Match) -> tuple[int, int]:
        """The locale decides the order, unless only one of the two can be a month."""
        first = int(match["first"])
        second = int(match["second"])
        if second > 12 or (self._cldr.puts_month_first and first <= 12):
            return second, first
        return first, second

    def _range_of_years(self, match: Match) -> str | None:
        """Reads "1914-1918" and "2023/24", but not the amount in "1200-1500 Gäste"."""
        around = Surroundings.of(match)
        first = self._speller.read(self._conventions.years, int(match["first"]), around)
        is_season = match["slash"] and (int(match["last"]) - int(match["first"])) % 100 == 1
        if first is None and is_season:
            first = self._say_year_of_date(int(match["first"]))
        if first is None:
            return None
        if len(match["last"]) == 2:
            last = self._speller.part(match["last"])
        else:
            last = self._say_year_of_date(int(match["last"]))
        if match["slash"]:
            return f"{first} {last}"
        return self._speller.correct(f"{first} {self._conventions.to} {last}")

    def _year(self, match: Match) -> str | None:
        return self._speller.read(self._conventions.years, int(match[0]), Surroundings.of(match))


class TimeRules:
    def __init__(self, speller: NumberSpeller) -> None:
        self._speller = speller
        self._conventions = speller.conventions
        self._time_word = rf"(?:{self._conventions.time_word or '(?!)'}){WORD_END}"

    def rules(self) -> list[Rule]:
        clock = rf"{_HOUR}(?:[:hu][0-5]\d|\.[0-5]\d(?= ?{self._time_word})| ?h(?!\w))"
        return [
            rule(rf"{NUMERIC}(?<=[\dh]){DASH}(?={clock})")(self._range),
            rule(
                rf"{_ALONE}(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
                r"(?::(?P<second>[0-5]\d))?(?![.,:]?\d)"
                rf"(?: ?(?P<unit>h|Std\.?|Stunden|[Mm]in\w*\.?){WORD_END})?"
            )(self._duration),
            rule(
                rf"{_ALONE}(?P<hour>{_HOUR})(?P<mark>[:.u]| ?h ?)(?P<minute>[0-5]\d)"
                r"(?::(?P<second>[0-5]\d))?(?![.,:]?\d)"
                rf"(?: ?(?P<word>{self._time_word}|(?:(?<=h\d\d)|(?<=h\d\d )|(?<=h \d\d ))min\b))?"
            )(self._time),
            rule(rf"(?<=\w) ?{WORD_START}{_HALF_OF_DAY}\.?")(self._half_of_day),
        ]

    def _range(self, match: Match) -> str | None:
        """Reads the dash in "9:00-17:00" and "9h-12h"."""
        if Surroundings.of(match).follows(r"\d(?: ?h)?"):
            return f" {self._conventions.to} "
        return None

    def _duration(self, match: Match) -> str | None:
        """Reads "2:03:59" and "3:45 min", unless the words around them make a time of day."""
        around = Surroundings.of(match)
        conventions = self._conventions
        if around.follows(conventions.time_cue) or around.precedes(self._time_word):
            return None
        unit = match["unit"] or ""
        is_time_word = re.fullmatch(self._time_word, unit) is not None
        if not match["second"] and (not unit or is_time_word):
            return None
        names = ["hour", "minute", "second"]
        if not match["second"] and unit.lower().startswith("min"):
            names = ["minute", "second"]
        counts = [int(count) for count in match.group("hour", "minute", "second") if count]
        parts = [self._say_count(*pair) for pair in zip(counts, names, strict=False) if pair[0]]
        return " ".join(parts or [self._say_count(0, "second")]) + full_stop(match)

    def _time(self, match: Match) -> str | None:
        around = Surroundings.of(match)
        if not self._is_time(match, around):
            return None
        hour = int(match["hour"])
        minute = int(match["minute"])
        parts = {
            "hour": self._say_bare_count(hour, "hour"),
            "hours": self._say_count(hour, "hour"),
            "minute": self._say_bare_count(minute, "minute"),
            "minutes": self._say_count(minute, "minute"),
        }
        if self._conventions.hour:
            parts["hour"] = self._speller.fill(self._conventions.hour, hour)
        suffix = "+" if match["word"] else ""
        said = self._speller.read(
            self._conventions.times, minute, around, suffix=suffix, parts=parts
        )
        if said is None:
            word = match["word"] or ""
            said = f"{parts['hour']} {self._speller.part(match['minute'])} {word}".strip()
        if match["second"] and int(match["second"]):
            said += " " + self._say_count(int(match["second"]), "second")
        return said + full_stop(match)

    def _is_time(self, match: Match, around: Surroundings) -> bool:
        """Tells the time "14.30" from a decimal, and "10:15" from a score."""
        if match["word"]:
            return True
        if match["mark"] == ":":
            return not around.follows(self._conventions.score_cue)
        if match["mark"] != ".":
            return True
        begins_range = around.precedes(rf"(?:[-–]|\w+) ?{_HOUR}[.:]\d\d ?{self._time_word}")
        is_amount = around.precedes(r"[%€$°].*|[kcm]?[mgl]|euros?|km/h")
        return begins_range or (around.follows(self._conventions.time_cue) and not is_amount)

    def _half_of_day(self, match: Match) -> str | None:
        """Spells the letters of "p. m.", which lose their full stops."""
        if "." not in match[0][:-1]:
            return None
        return f" {match[0].strip()[0].lower()} m{full_stop(match)}"

    def _say_count(self, count: int, unit: str) -> str:
        numeral = Numeral(str(count))
        return self._speller.say_with_noun(numeral, self._speller.unit(unit, numeral.count))

    def _say_bare_count(self, count: int, unit: str) -> str:
        noun = self._speller.unit(unit, Decimal(count)).partition("{}")[2]
        return self._speller.cardinal(count, Surroundings(after=noun))


def _add_name(names: dict[str, int], name: str, value: int) -> None:
    """Chinese and Vietnamese number their months and weekdays, and so have no names to find."""
    if len(name) > 1 and not re.search(r"[\d\u2e80-\u9fff]", name):
        names[name.rstrip(".॰").lower()] = value
