"""SSML's `say-as`: turns its content into text that the language's rules read as it asks."""

import re

from omni_serve.text.cldr import MAX_SPELT_DIGITS
from omni_serve.text.english.calendar import MONTHS
from omni_serve.text.english.spelling import cardinal, digits, letters, ordinal, two_digits, year
from omni_serve.text.locales.calendar import DateRules
from omni_serve.text.locales.conventions import Surroundings
from omni_serve.text.locales.rules import speller_for
from omni_serve.text.locales.speller import NumberSpeller
from omni_serve.text.patterns import roman_value

_SIGN_NAMES = {
    ".": "dot",
    "-": "dash",
    "_": "underscore",
    "/": "slash",
    ",": "comma",
    ":": "colon",
    "!": "exclamation mark",
    "?": "question mark",
    "*": "star",
    "#": "hash",
    "+": "plus",
}
_LEFT_TO_THE_RULES = ("time", "currency", "fraction", "unit", "address")


def say_as(text: str, kind: str, format: str, language: str, region: str) -> str | None:
    """Return `text` as `interpret-as=kind` reads it, or None if it cannot be read so."""
    is_english = language == "en"
    speller = speller_for(language, region)
    has_rules = is_english or speller is not None
    if kind in _LEFT_TO_THE_RULES or (kind == "date" and has_rules and not format):
        return text
    if kind == "number":
        kind = format or "cardinal"
    if kind in ("characters", "spell-out", "verbatim", "letters"):
        return _spell("".join(text.split()), is_english)
    if kind in ("digits", "number_digit"):
        return _spell("".join(filter(str.isalnum, text)), is_english)
    if kind == "telephone":
        groups = re.findall(r"\+?[^\W_]+", text)
        return ", ".join(_spell(group, is_english) for group in groups)
    if kind == "cardinal":
        return _say_cardinal(text) if is_english else text
    if kind == "ordinal" and is_english:
        return _say_ordinal(text)
    if kind == "date" and is_english:
        return _say_date(text, format.lower())
    if kind == "ordinal" and speller:
        return _say_local_ordinal(text, speller)
    if kind == "date" and speller:
        return _say_local_date(text, format.lower(), speller)
    return None


def _spell(text: str, is_english: bool) -> str:
    if not is_english:
        return " ".join(char.upper() for char in text)
    return " ".join(digits(char) or letters(char) or _SIGN_NAMES.get(char, char) for char in text)


def _parse_whole_number(text: str) -> int | None:
    if re.fullmatch(r"\d[\d,]{0,19}", text):
        return int(text.replace(",", ""))
    if re.fullmatch(r"[IVXLCDM]{1,15}", text):
        return roman_value(text)
    return None


def _say_cardinal(text: str) -> str | None:
    value = _parse_whole_number(text.lstrip("-−"))
    if value is not None and text[0] in "-−":
        return f"minus {cardinal(value)}"
    if value is not None:
        return cardinal(value)
    if re.fullmatch(r"[-−+]?[\d,]*\.?\d+", text):
        return text  # The rules read a decimal as it is.
    return None


def _say_ordinal(text: str) -> str | None:
    value = _parse_whole_number(re.sub(r"(?:st|nd|rd|th|\.)\Z", "", text))
    if value is None:
        return None
    return ordinal(value)


def _say_date(text: str, format: str) -> str | None:
    date = _parse_date(text, format)
    if not date or not 1 <= date.get("m", 1) <= 12 or not 1 <= date.get("d", 1) <= 31:
        return None
    words = []
    if "m" in date:
        words.append(MONTHS[date["m"] - 1])
    if "d" in date:
        words.append(ordinal(date["d"]))
        if "y" in date:
            words[-1] += ","
    if "y" in date:
        if 0 < date["y"] < 100:
            words.append(two_digits(date["y"]))
        else:
            words.append(year(date["y"] or 2000))
    return " ".join(words)


def _say_local_ordinal(text: str, speller: NumberSpeller) -> str | None:
    value = _parse_whole_number(text.rstrip(".º"))
    if value is None or len(str(value)) > MAX_SPELT_DIGITS or not speller.conventions.ordinal:
        return None
    return speller.fill(speller.conventions.ordinal, value)


def _say_local_date(text: str, format: str, speller: NumberSpeller) -> str | None:
    date = _parse_date(text, format)
    if not date or "m" not in date:
        return None
    written_year = f"{date['y']:02}" if "y" in date else None
    return DateRules(speller).say_date(date.get("d"), date["m"], written_year, Surroundings())


def _parse_date(text: str, format: str) -> dict[str, int] | None:
    """Return the date's `y`, `m` and `d`. `format` is their order, such as "dmy" or "yyyymmdd"."""
    fields = re.findall(r"y+|m+|d+", format)
    numbers = re.findall(r"\d+", text)
    if len(numbers) == 1 and len(fields) > 1:  # It is written without separators.
        pattern = "".join(r"(\d{4})" if field in ("y", "yyyy") else r"(\d\d)" for field in fields)
        match = re.fullmatch(pattern, text)
        if match is None:
            return None
        numbers = list(match.groups())
    if len(numbers) != len(fields) or any(len(number) > 4 for number in numbers):
        return None
    return {field[0]: int(number) for field, number in zip(fields, numbers, strict=True)}
