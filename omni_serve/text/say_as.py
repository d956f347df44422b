"""SSML's `say-as`: from what it holds to text that the rules of the language read as it asks."""

import re

from omni_serve.text.english.calendar import MONTHS
from omni_serve.text.english.roman import value_of
from omni_serve.text.english.spelling import cardinal, digits, letters, ordinal, two_digits, year

_SIGNS = {".": "dot", "-": "dash", "_": "underscore", "/": "slash", ",": "comma", ":": "colon"}
_SIGNS |= {"!": "exclamation mark", "?": "question mark", "*": "star", "#": "hash", "+": "plus"}
_BY_THE_RULES = ("time", "currency", "fraction", "unit", "address")


def say_as(text: str, kind: str, format: str, english: bool) -> str | None:
    """None if it cannot be read so."""
    if kind in _BY_THE_RULES or (kind == "date" and english and not format):
        return text
    if kind == "number":
        kind = format or "cardinal"
    if kind in ("characters", "spell-out", "verbatim", "letters"):
        return " ".join(_character(char, english) for char in text if not char.isspace())
    if kind in ("digits", "number_digit"):
        return " ".join(_character(char, english) for char in text if char.isalnum())
    if kind == "telephone":
        groups = re.findall(r"\+?[^\W_]+", text)
        return ", ".join(" ".join(_character(char, english) for char in g) for g in groups)
    if not english:
        return text if kind == "cardinal" else None
    if kind == "date":
        return _date(text, format.lower())
    return _cardinal(text) if kind == "cardinal" else _ordinal(text) if kind == "ordinal" else None


def _character(char: str, english: bool) -> str:
    if not english:
        return char.upper()
    return digits(char) or letters(char) or _SIGNS.get(char, char)


def _whole(text: str) -> int | None:
    if re.fullmatch(r"\d[\d,]{0,19}", text):
        return int(text.replace(",", ""))
    return value_of(text) if re.fullmatch(r"[IVXLCDM]{1,15}", text) else None


def _cardinal(text: str) -> str | None:
    if (value := _whole(text.lstrip("-−"))) is not None:
        return "minus " * (text[0] in "-−") + cardinal(value)
    return text if re.fullmatch(r"[-−+]?[\d,]*\.?\d+", text) else None


def _ordinal(text: str) -> str | None:
    value = _whole(re.sub(r"(?:st|nd|rd|th|\.)\Z", "", text))
    return None if value is None else ordinal(value)


def _date(text: str, format: str) -> str | None:
    """`format` is the order of the fields, such as "dmy" or "yyyymmdd"."""
    fields = [run[0] for run in re.finditer(r"y+|m+|d+", format)]
    numbers = re.findall(r"\d+", text)
    if len(numbers) == 1 and len(fields) > 1:  # written without separators
        packed = "".join(r"(\d{4})" if f in ("y", "yyyy") else r"(\d\d)" for f in fields)
        numbers = list(match.groups()) if (match := re.fullmatch(packed, text)) else []
    if len(numbers) != len(fields) or any(len(number) > 4 for number in numbers):
        return None
    date = {field[0]: int(number) for field, number in zip(fields, numbers, strict=True)}
    if not (date and 1 <= date.get("m", 1) <= 12 and 1 <= date.get("d", 1) <= 31):
        return None
    said = [MONTHS[date["m"] - 1]] if "m" in date else []
    said += [ordinal(date["d"]) + "," * ("y" in date)] if "d" in date else []
    if "y" in date:
        said.append(two_digits(date["y"]) if 0 < date["y"] < 100 else year(date["y"] or 2000))
    return " ".join(said)
