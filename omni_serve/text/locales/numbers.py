"""Rules for signs, codes, ordinals, Roman numerals and all the numbers that no other rule takes."""

import re
import unicodedata

from omni_serve.text.locales.conventions import LETTER, WORD_END, WORD_START, Reading, Surroundings
from omni_serve.text.locales.speller import END, FRACTION, NUMBER, START, NumberSpeller
from omni_serve.text.patterns import (
    DASH,
    ROMAN_NUMERAL,
    Match,
    any_of,
    full_stop,
    roman_value,
    rule,
    substitution,
)
from omni_serve.text.rewrite import NUMERIC, Rule

_SIGNS_OF_OTHER_SCRIPTS = str.maketrans("٫٬٪％．：－＋／⁄‑", ",'%%.:-+//-")
_RAISED_DIGITS = "⁰¹²³⁴-⁹"
_CURRENCY_SIGN = r"(?:[A-Z]{0,2}\$|[€£¥₹₽₴₺])"
_PHONE = (
    rf"{NUMERIC}(?<![\w+])(?<!\d[-.,/ ])(?:\(?\+ ?)?\(?\d{{1,12}}"
    r"(?:(?:\)[ -]?| ?\(| ?[-/] ?|[ .–])\d{1,10}){0,8}(?![.,]?\d)"
)
"""Matches groups of digits, as in "+49 (30) 123-456"."""
_MINUS = (
    rf"(?:{WORD_START}(?<![\d)\]%°€.,–-])(?<!\d\$)|(?<=\d[eE]))"
    rf"[-–](?=(?:{_CURRENCY_SIGN} ?)?\d)|−"
)
"""Matches a minus sign. The dash is one in "1e-5", but not in "A-6" or "3-5"."""
_SPACED_MINUS = r"(?<= )[-–] (?=\d[\d.,]*+ ?(?:[°%]|(?i:gra[dau]|degr)))"
"""Newspapers set a space after the sign of a temperature or a percentage."""
_PHONE_DIGITS = range(7, 17)
_SHORTEST_GROUP_IN_PAIRS = 4


@rule(rf"{NUMERIC}[－＋‑]?\d(?:[٫٬．：／⁄‑]?\d)*[٪％]?{LETTER}*")
def _other_digits(match: Match) -> str | None:
    """Rewrites "२५" as "25", with any marks. It takes in any suffix, to keep that attached."""
    text = match[0].translate(_SIGNS_OF_OTHER_SCRIPTS)
    text = "".join(str(unicodedata.decimal(char, char)) for char in text)
    if text == match[0]:
        return None
    return text


@rule(r"[¼-¾⅐-⅞]|[₀-₉]+|[㎀-㏟]")
def _compatibility_characters(match: Match) -> str:
    """Rewrites "¾" as "3/4", and the small digit of "CO₂" as an ordinary one."""
    return unicodedata.normalize("NFKC", match[0]).replace("⁄", "/")


VARIANT_RULES = [
    _other_digits,
    _compatibility_characters,
    # "20 ºC" and "20° C" become "20 °C".
    substitution(r"(?<=\d) ?(?:º ?|° )([CF])\b", r" °\1"),
    # ",5" becomes "0,5".
    substitution(r"(?<![^\s(−-])([.,]\d+)", r"0\1"),
    # "€ -5" becomes "-€5".
    substitution(rf"(?<![\d\w])(?<!\d )({_CURRENCY_SIGN}) ?[-−](?=\d)", r"-\1"),
]
"""These turn unusual ways to write a number into those that the other rules know."""


class NumberRules:
    def __init__(self, speller: NumberSpeller) -> None:
        self._speller = speller
        self._conventions = speller.conventions

    def code_rules(self) -> list[Rule]:
        """Rules for the digits that are no amounts, and then for the signs of those that are."""
        return [
            rule(_PHONE)(self._phone),
            rule(rf"{START}\d+(?:-\d+){{2,}}{END}")(self._code),
            rule(rf"{START}\d++(?:\.\d++)++")(self._section),
            rule(_MINUS)(self._minus),
            rule(_SPACED_MINUS)(self._spaced_minus),
        ]

    def ordinal_rules(self) -> list[Rule]:
        conventions = self._conventions
        return [
            substitution(rf"(?<=\d[.ºª]){DASH}(?=\d+[.ºª])", f" {conventions.to} "),
            rule(rf"{START}(?P<digits>\d{{1,6}})(?P<suffix>{_suffixes(conventions.ordinals)})")(
                self._ordinal
            ),
            rule(
                rf"(?<![\w&])(?P<numeral>{ROMAN_NUMERAL}|[ivx]{{1,6}}|[Ⅰ-ⅿ]{{1,15}})"
                rf"(?:(?P<suffix>{_suffixes(conventions.romans)})|(?![\w&]|['’]\w))"
            )(self._roman),
        ]

    def rules(self) -> list[Rule]:
        """Rules for all that is left."""
        return [
            rule(rf"{START}(?P<first>{NUMBER})(?P<dash>{DASH})(?=(?P<last>\d+))")(self._range),
            rule(rf"{START}(?<!/){FRACTION}{END}")(self._number),
            rule(r"(?<=\d) ?[:/x×*] ?(?=\d)")(self._operator),
            rule(
                rf"(?<=[\w)])(?:\^|(?=[⁻{_RAISED_DIGITS}]))(?:⁻?[{_RAISED_DIGITS}]+|\d+|(?= ?\w))"
            )(self._power),
            rule(any_of(self._conventions.symbols.keys() - {"/", "^", "²", "³"}))(self._symbol),
            rule(rf"{START}{NUMBER}")(self._number),
        ]

    def _phone(self, match: Match) -> str | None:
        """Reads a number that its first sign, or a word before it, shows to be a telephone's."""
        written = match[0]
        groups = re.findall(r"\d+", written)
        if len("".join(groups)) not in _PHONE_DIGITS:
            return None
        around = Surroundings.of(match)
        is_cued = around.follows(rf"(?:{self._conventions.phone_cue})\W*(?: [^\W\d]+\W*){{0,3}}")
        has_prefix = re.match(r"\(?\+|\(?0\d|\(\d{2,3}\)", written) is not None
        if not (is_cued or has_prefix) or self._is_amount_or_span(written, around):
            return None
        said = ", ".join(self._say_phone_group(group) for group in groups)
        if "+" in written:
            said = f"{self._conventions.symbols.get('+', '+')} {said}"
        if written.count("(") > written.count(")"):
            return f"({said}"
        return said

    def _is_amount_or_span(self, written: str, around: Surroundings) -> bool:
        """Tells "+1.234.567", "09.00-17.00" and "1990-1995" from telephone numbers."""
        if re.fullmatch(r"\d\d?\.\d\d ?[-–] ?\d\d?\.\d\d|[12]\d{3}[-–/][12]\d{3}", written):
            return True
        unsigned = written.lstrip("(+")
        numeral = self._speller.parse(unsigned)
        if numeral is None or unsigned.startswith("0"):
            return False
        has_point = bool(numeral.decimals) or ("+" in written and "." in written)
        return has_point or written.endswith("000") or around.precedes("[%€$].*|euros?")

    def _say_phone_group(self, digits: str) -> str:
        if not self._conventions.reads_phone_in_pairs:
            return self._speller.digits(digits)
        if len(digits) < _SHORTEST_GROUP_IN_PAIRS:
            return self._speller.part(digits)
        return ", ".join(self._speller.part(pair) for pair in re.findall(r"\d\d?", digits))

    def _code(self, match: Match) -> str:
        """Reads "978-3-16-148410-0", and the line-up "4-4-2"."""
        return ", ".join(self._say_phone_group(group) for group in match[0].split("-"))

    def _section(self, match: Match) -> str | None:
        """Reads the number of a version or a section, and an IP address."""
        around = Surroundings.of(match)
        is_cued = around.follows(self._conventions.section_cue) or around.follows(
            r"v|python|ios|android|windows|ubuntu|usb|bluetooth|web|§"
        )
        numeral = self._speller.parse(match[0])
        is_address = re.fullmatch(r"\d+(?:\.\d+){3}", match[0]) and not match[0].endswith("000")
        if numeral and not is_address and (numeral.is_grouped or not is_cued):
            return None
        if around.precedes(r",\d+"):
            return None
        return self._say_parts(match[0])

    def _say_parts(self, text: str) -> str:
        """Reads digits with marks between them that make no one number."""
        words = []
        for part in re.findall(r"\d+|\S", text):
            if part.isdecimal():
                words.append(self._speller.part(part))
            elif part == ".":
                words.append(self._speller.dot)
            else:
                words.append(",")
        return self._speller.correct(" ".join(words))

    def _minus(self, match: Match) -> str:
        return f"{self._speller.minus} "

    def _spaced_minus(self, match: Match) -> str | None:
        if Surroundings.of(match).follows(self._conventions.sign_cue):
            return self._minus(match)
        return None

    def _ordinal(self, match: Match) -> str | None:
        digits = match["digits"]
        suffix = match["suffix"]
        around = Surroundings.of(match)
        said = self._speller.read(self._conventions.ordinals, int(digits), around, suffix=suffix)
        if said is None or (len(digits) > 1 and digits.startswith("0")):
            return None
        return said + full_stop(match)

    def _roman(self, match: Match) -> str | None:
        """Reads a Roman numeral where the words around it tell it from letters."""
        written = unicodedata.normalize("NFKC", match["numeral"])
        is_certain = not match["numeral"].isascii()
        if is_certain:
            written = written.upper()
        if not re.fullmatch(ROMAN_NUMERAL, written.upper()):
            return None
        value = roman_value(written.upper())
        suffix = match["suffix"] or ""
        around = Surroundings.of(match)
        readings = self._conventions.romans
        said = self._speller.read(readings, value, around, written=written, suffix=suffix)
        if said is not None:
            return said + full_stop(match)
        if suffix not in ("", "."):
            return None

        # The full stop may be the sentence's own.
        around = Surroundings(around.before, suffix + around.after)
        said = self._speller.read(readings, value, around, written=written)
        if said is not None:
            return said + suffix
        is_heading = not around.before and re.match(r"\Z|[.:)]| [-–—] ", around.after)
        if is_certain or (is_heading and re.fullmatch("[IVX]{2,}", written)):
            return self._speller.alone(value) + suffix
        if re.fullmatch("M[CDM][CDLXVI]{2,}", written):
            return self._speller.fill("{numbering-year}", value) + suffix
        return None

    def _range(self, match: Match) -> str | None:
        """Reads the first number and the dash of the range "10-15" and of the score "2-1"."""
        first = self._speller.parse(match["first"])
        if first is None:
            return None
        around = Surroundings.of(match)
        last = match["last"]
        if len(last) > 1 and last.startswith("0"):
            join = ","
        elif match["dash"] == " - " and re.match(r"[\d.,]+ ?=", around.after):
            join = self._speller.minus
        elif first.is_whole and len(last) < 3 and float(last) <= float(first.whole) < 200:
            join = self._conventions.versus
        else:
            join = self._conventions.to
        noun = re.sub(rf"\A{NUMBER}", "", around.after)
        said = self._speller.say(first, Surroundings(around.before, noun))
        return self._speller.correct(f"{said} {join}") + " "

    def _operator(self, match: Match) -> str | None:
        """Reads the sign in "3:1", "24/7" and "4x4"."""
        if match[0] == ": ":
            return None
        words = {":": self._conventions.versus, "/": self._conventions.symbols.get("/")}
        said = words.get(match[0].strip(), self._conventions.symbols.get("×"))
        if said == ",":
            return ", "
        return said and f" {said} "

    def _power(self, match: Match) -> str | None:
        """Reads "10²" and "2^n"."""
        exponent = unicodedata.normalize("NFKC", match[0]).lstrip("^")
        symbols = self._conventions.symbols
        if "^" not in symbols:
            return None
        named = symbols.get({"2": "²", "3": "³"}.get(exponent, ""))
        if named:
            return named
        exponent = exponent.replace("−", f"{self._speller.minus} ")
        return f"{symbols['^']} {exponent}"

    def _number(self, match: Match) -> str:
        numeral = self._speller.parse(match[0])
        if numeral is None:
            return self._say_parts(match[0])
        around = Surroundings.of(match)
        if re.search(rf"{LETTER}-?\Z", around.before):  # "A1" and "COVID-19" count nothing.
            around = Surroundings()
        elif self._conventions.joins:
            noun = re.sub(rf"\A (?:{self._conventions.joins}) {NUMBER}", "", around.after)
            around = Surroundings(around.before, noun)
        return self._speller.say(numeral, around)

    def _symbol(self, match: Match) -> str | None:
        around = Surroundings.of(match)
        is_spaced = around.before.endswith(" ") and around.after.startswith(" ")
        if match[0] in "<>" and not is_spaced and not around.precedes(r"\d.*"):
            return None  # It is a bracket.
        return self._conventions.symbols[match[0]]


def _suffixes(readings: list[Reading]) -> str:
    """Return a pattern for any suffix that one of `readings` takes."""
    suffixes = dict.fromkeys(reading.suffix for reading in readings if reading.suffix)
    return rf"(?:{'|'.join(suffixes) or '(?!)'}){WORD_END}(?!\d)"
