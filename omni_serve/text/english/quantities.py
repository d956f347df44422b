"""Rules for money and units.

Most of them leave the digits for `numbers` to read, unless those could pass for a year.
"""

# ruff: noqa: SIM905

import re

from omni_serve.text.english.patterns import END, NUMBER, START
from omni_serve.text.english.spelling import cardinal, number, plural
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
from omni_serve.text.rewrite import NUMERIC

_CURRENCIES = table(
    "$=dollar, US$ USD=U S dollar, C$ CA$ CAD=Canadian dollar, A$ AU$ AUD=Australian dollar,"
    "NZ$ NZD=New Zealand dollar, HK$ HKD=Hong Kong dollar, £ GBP=pound, € EUR=euro, ¥ JPY=yen,"
    "₹ INR Rs Rs.=rupee, ₩ KRW=won, ₽ RUB=ruble, CHF=Swiss franc, CNY RMB=yuan, ₿ BTC=bitcoin,"
    "₪=shekel, ₱ MXN=peso, S$ SGD=Singapore dollar, ₺=lira, ¢=cent, R$=real"
)
_SCALES = table(
    "k K thousand=thousand, m M mn MM mil mln million Million=million,"
    "b B bn Bn BN bln billion Billion=billion,"
    "T tn trillion Trillion=trillion, lakh=lakh, crore=crore"
)
_UNITS = table(
    "nm=nanometer, µm μm=micrometer, mm=millimeter, cm=centimeter, m=meter, km kms=kilometer,"
    "in=inch, ft=foot, yd yds=yard, mi=mile, ha=hectare, µg μg mcg=microgram, mg=milligram, g=gram,"
    "kg kgs=kilogram, oz=ounce, lb lbs=pound, ml mL=milliliter, cl=centiliter, dl dL=deciliter,"
    "l L=liter, gal=gallon, qt=quart, tsp=teaspoon, tbsp Tbsp=tablespoon, ns=nanosecond,"
    "µs μs=microsecond, ms=millisecond, s sec secs=second, min mins=minute, h hr hrs=hour,"
    "wk wks=week, mo mos=month, yr yrs=year, Hz=hertz, kHz=kilohertz, MHz=megahertz, GHz=gigahertz,"
    "kB KB kb=kilobyte, MB=megabyte, GB=gigabyte, TB=terabyte, PB=petabyte, KiB=kibibyte,"
    "MiB=mebibyte, GiB=gibibyte, TiB=tebibyte, Mb=megabit, Gb=gigabit, px=pixel, MP=megapixel,"
    "mW=milliwatt, W=watt, kW=kilowatt, MW=megawatt, GW=gigawatt, Wh=watt hour, kWh=kilowatt hour,"
    "MWh=megawatt hour, GWh=gigawatt hour, TWh=terawatt hour,"
    "mV=millivolt, V=volt, kV=kilovolt, mA=milliamp, mAh=milliamp hour, Ω=ohm,"
    "kΩ=kilohm, J=joule, kJ=kilojoule, cal=calorie, kcal=kilocalorie, Pa=pascal, hPa=hectopascal,"
    "kPa=kilopascal, MPa=megapascal, atm=atmosphere, dB=decibel, mol=mole, mmol=millimole,"
    "Nm=newton meter, hp=horsepower, °=degree, °C ℃ ºC=degree Celsius, °F ℉ ºF=degree Fahrenheit,"
    "mph MPH=mile per hour, kph kmh=kilometer per hour, mpg=mile per gallon, fps=frame per second,"
    "rpm RPM=revolution per minute, bpm BPM=beat per minute, psi=pound per square inch,"
    "ppm=part per million, dpi=dot per inch, kbps Kbps=kilobit per second, cc=cubic centimeter,"
    "Mbps=megabit per second, Gbps=gigabit per second, MBps=megabyte per second,"
    "GBps=gigabyte per second, mmHg=millimeter of mercury, %=percent"
)
# These units are known in any case. For the others, case matters: "5 ML models", "5G", "3 MW".
_CASELESS_UNITS = {
    key.lower(): _UNITS[key]
    for key in "kg kgs km kms cm mg mcg oz lb lbs ft yd yds tsp tbsp sec secs min mins hr hrs yrs "
    "Hz kHz MHz GHz KB MB GB TB KiB MiB GiB kW kWh MWh kV mAh kcal kPa dB mph kph kmh mpg fps rpm "
    "bpm psi ppm dpi px hp kbps Mbps Gbps mmHg °C °F".split()
}
_AMBIGUOUS_UNITS = table("ML Ml=milliliter, MM=millimeter, MS=millisecond, w=watt, v=volt")
"""These count as units only if they touch their number, end a clause, or come before "of"."""
_COMPASS_POINTS = table("N=north, S=south, E=east, W=west")
_UNIT_MODIFIERS = table("sq=square, cu=cubic, fl=fluid, ² 2 ^2=square, ³ 3 ^3=cubic")
_PER_NOUNS = "second minute hour day night week month year person user unit item share".split()
_DENOMINATORS = (
    _UNITS
    | _CASELESS_UNITS
    | {noun: noun for noun in _PER_NOUNS}
    | table("d=day, H HR=hour, S=second")
)
"""Maps what may follow the slash of a rate, as in "km/h" or "$5/month", to its name."""
_OLD_COINS = table("s=shilling, d=penny")
_IRREGULAR_PLURALS = table(
    "penny=pence, yen=yen, won=won, yuan=yuan, percent=percent, horsepower=horsepower"
)
_COUNTED_IN_MILLIONS = (
    r" (?:people|men|women|children|(?:user|customer|subscriber|viewer|voter|visitor|worker"
    r"|passenger|job|home|household|share|unit|car|ton|tonne|barrel|acre|year|dollar|pound|euro"
    r"|resident|copie|vote|view|download|follower)s)\b"
)

_FRACTION = r"(?:\d+ )?\d+/\d+|\d* ?[¼-¾⅐-⅞]"
_POWER = r"[²³]|\^[23]|(?<=m)[23]"
"""Matches the exponent in "ft²", "ft^2" and "m2"."""
_CURRENCY = any_of(_CURRENCIES)
_SCALE = rf"(?: (?!.[-&'’]))?{any_of(_SCALES)}\b"
"""Matches the scale in "$5m" and "$5 million", but not the letter in "$5 T-shirt"."""
_AMOUNT_OR_RANGE = (
    rf"(?P<amount>{NUMBER})(?P<scale>{_SCALE})?"
    # The other end of a range, as in "$5-10m" and "$5k to $10k":
    rf"(?:(?:{DASH}|(?<=[^\W\d]) to (?=[$£€]))(?P<end_currency>[$£€])?"
    rf"(?P<end_amount>{NUMBER})(?P<end_scale>{_SCALE})?(?![\d%]))?"
)
_DENOMINATOR = rf"(?P<per>{any_of(_DENOMINATORS)})(?P<per_power>{_POWER})?"
_EQUATION_TERMS = r"(?:[\d.\s()+×*/^²³–-]|(?<![A-Za-z])[A-Za-z](?![A-Za-z]))+"
"""Matches a run of numbers, operators and single letters."""


def _inflect(unit: str, *, singular: bool) -> str:
    """Returns the name of a unit or a currency in the singular or the plural."""
    if singular:
        return unit
    if unit in _IRREGULAR_PLURALS:
        return _IRREGULAR_PLURALS[unit]
    # The noun is not always the last word: "miles per hour", "degrees Celsius".
    noun, rest = re.split(r"(?= per | of )|(?<=degree)|$", unit, maxsplit=1)
    return plural(noun) + rest


def _with_unit(count: str, unit: str) -> str:
    return f"{count} {_inflect(unit, singular=count == '1')}"


def _is_adjective(match: Match) -> bool:
    """Returns whether a quantity describes a noun, as in "a 5 km run", and so stays singular."""
    return preceded_by(match, r"\b(?:[Aa]n?) ") and followed_by(match, r" [a-z]")


def _say_denominator(match: Match) -> str:
    """Reads a match of `_DENOMINATOR`, such as the "s²" of "m/s²"."""
    name = _DENOMINATORS[match["per"]]
    if not match["per_power"]:
        return f" per {name}"
    if name == "second":
        return " per second squared"
    return f" per {_UNIT_MODIFIERS[match['per_power']]} {name}"


# "-5" and "-$5", at the start of a word that does not follow a number
_negative_sign = substitution(r"(?<![^\s(=:])(?<!\d )[-−–](?=[$£€¥]?\.?\d)", "minus ")


@rule(r"\b(?P<count>\d\d?)(?P<coin>[sd])\b\.?")
def _shillings_and_pence(match: Match) -> str | None:
    """Reads the shillings and the pence in "£3 8s. 6d."."""
    if not (preceded_by(match, r"£ ?[\d,]+ |\ds\. ") or followed_by(match, r" \d\d?d\.")):
        return None
    coins = _inflect(_OLD_COINS[match["coin"]], singular=match["count"] == "1")
    return f"{cardinal(int(match['count']))} {coins}{full_stop(match)}"


@rule(r"(?<=\w)(?: [-–] |[-–])(?=\w)|(?<=\)) [-–] ")
def _subtraction(match: Match) -> str | None:
    """Reads a dash as "minus" only in an equation, as in "5-3 = 2" and "y = x - 1"."""
    is_on_the_right = " " in match[0] and preceded_by(match, f"={_EQUATION_TERMS}")
    if is_on_the_right or followed_by(match, f"{_EQUATION_TERMS}="):
        return " minus "
    return None


# Without a pause, "in 1990 $5" would be heard as 1995.
_pause_after_tens = substitution(
    rf"{NUMERIC}\b(?:\d+0|(?:twen|thir|for|fif|six|seven|eigh|nine)ty)(?= [$£€]?[1-9](?!\d?/))",
    r"\g<0>,",
)
# "$(5)" becomes "($5)", and "$-5" becomes "minus $5".
_bracketed_amount = substitution(r"([$£€])\((?=[\d,.]+\))", r"(\1")
_negative_amount = substitution(r"([$£€])[-−](?=\d)", r"minus \1")
# The "/month" of "$5/month"
_rate = rule(rf"(?<=[\dkKM]) ?/ ?{_DENOMINATOR}\b")(_say_denominator)
# "$5 CAD" becomes "CAD 5".
_dollars_with_code = substitution(
    rf"\$(?P<amount>{NUMBER}) (?P<code>USD|CAD|AUD|NZD)\b", r"\g<code> \g<amount>"
)


def _say_money(match: Match) -> str:
    """Reads a match of `_AMOUNT_OR_RANGE` that also has the group `currency`."""
    currency = _CURRENCIES[match["currency"]]
    amount = _without_zero_cents(match["amount"])
    scale = _say_scale(match["scale"])
    if not match["end_amount"]:
        return _say_price(amount, scale, currency, is_adjective=_is_adjective(match))

    end_currency = _CURRENCIES.get(match["end_currency"], currency)
    end_amount = _without_zero_cents(match["end_amount"])
    end_scale = _say_scale(match["end_scale"])
    has_cents = "." in amount + end_amount and not (scale or end_scale)
    if has_cents or not currency.endswith(end_currency):
        start = _say_price(amount, scale, currency)
        return f"{start} to {_say_price(end_amount, end_scale, end_currency)}"
    currencies = _inflect(currency, singular=False)
    return f"{number(amount)}{scale} to {number(end_amount)}{end_scale} {currencies}"


def _without_zero_cents(amount: str) -> str:
    return re.sub(r"(?<=\d)\.00?\Z", "", amount)


def _say_scale(written: str | None) -> str:
    if not written:
        return ""
    return " " + _SCALES[written.strip()]


def _say_price(amount: str, scale: str, currency: str, *, is_adjective: bool = False) -> str:
    """Reads one amount of money, with its cents or pence if the currency has them."""
    whole, _, decimals = amount.partition(".")
    has_cents = len(decimals) in (1, 2) and currency.endswith(("dollar", "pound", "euro"))
    if scale or not has_cents:
        is_one = amount == "1" and not scale
        return f"{number(amount)}{scale} {_inflect(currency, singular=is_adjective or is_one)}"

    cents = int(decimals.ljust(2, "0"))
    parts = []
    if whole.strip("0,") or not cents:
        name = _inflect(currency, singular=is_adjective or whole == "1")
        parts.append(f"{number(whole or '0')} {name}")
    if cents:
        coin = "penny" if currency == "pound" else "cent"
        parts.append(f"{cardinal(cents)} {_inflect(coin, singular=is_adjective or cents == 1)}")
    return " and ".join(parts)


# "$5.50", "USD 5-10m", and the redundant "$5 dollars"
_currency_then_amount = rule(
    rf"(?<![A-Za-z])(?P<currency>{_CURRENCY}) ?{_AMOUNT_OR_RANGE}(?: (?:dollars|euros|pounds)\b)?"
)(_say_money)
# "5 €" and "5m USD"
_amount_then_currency = rule(rf"{START}{_AMOUNT_OR_RANGE} ?(?P<currency>{_CURRENCY})(?<!\.)(?!\w)")(
    _say_money
)


@rule(rf"(?:(?<=[\d%°])|(?<=°[CF])){DASH}(?=\.?\d)")
def _range(match: Match) -> str | None:
    """Reads the dash in "3-5" and "10%-20%", but not the one in "It was 1984—20 years on"."""
    is_em_dash_after_a_year = match[0] == "—" and preceded_by(match, r"\d{4}")
    if is_em_dash_after_a_year and not followed_by(match, r"\d{4}|\d\d(?! \w+s\b)"):
        return None
    return " to "


# "5kg-10kg"
_range_with_units = substitution(
    rf"{START}({NUMBER}[a-zA-Z]{{1,3}})[-–](?={NUMBER}[a-zA-Z]{{1,3}}\b)", r"\1 to "
)


@rule(r"(?<=\d\d0|\d[27]5) ?(?P<scale>[CF])\b")
def _oven_temperature(match: Match) -> str | None:
    """Adds the missing degree sign in "bake at 350 F"."""
    if re.search(r"(?i)oven|bake|roast|heat", match.string) and preceded_by(match, r"[ (/]\d{3}"):
        return f"°{match['scale']}"
    return None


@rule(r"(?<=\d) ?[x×] ?(?=\d)")
def _size_or_product(match: Match) -> str | None:
    """Tells the size "1920x1080" from the product "3 x 4 = 12" and the hexadecimal "0x10"."""
    if preceded_by(match, r"\b0"):
        return None
    is_size = "x" in match[0] or followed_by(match, r"[\d.]+ ?[cm]?m\b|\d{3,4}\b")
    is_product = followed_by(match, r"[\d. ]+(?:[=^⁻⁰¹²³⁴-⁹]|is \d+\b|equals)")
    if is_size and not is_product:
        return " by "
    return " times "


@rule(
    r"(?<=\d)°"
    r"(?: ?(?P<minute>\d\d?)[′'](?: ?(?P<second>\d[\d.]*)[″\"])?)?"
    r"(?: ?(?P<point>[NSEW])\b\.?)?"
)
def _coordinate(match: Match) -> str | None:
    """Reads what follows the degrees in "51° 28' N", and leaves those to the rule for units."""
    if match[0] == "°":
        return None
    words = ["°"]
    for unit in ("minute", "second"):
        if match[unit]:
            words.append(_with_unit(match[unit], unit))
    if match["point"]:
        words.append(_COMPASS_POINTS[match["point"]])
    return " ".join(words) + full_stop(match)


@rule(r"\b(?P<feet>\d)['’′] ?(?P<inches>\d\d?)(?:[\"”″]|'')?(?!\w)")
def _feet_and_inches(match: Match) -> str:
    """Reads a height such as 5'11"."""
    return f"{_with_unit(match['feet'], 'foot')} {_with_unit(match['inches'], 'inch')}"


@rule(rf"{START}(?P<amount>{NUMBER})[\"″]")
def _inches(match: Match) -> str | None:
    """Reads the mark in a 15" screen, unless it closes a quotation."""
    if re.search(r'(?<![^\s(—])"[^"]*\Z', match.string[: match.start()]):
        return None
    singular = match["amount"] == "1" or _is_adjective(match)
    return f"{match['amount']} {_inflect('inch', singular=singular)}"


# "1h30m" becomes "1h 30m", and "5ft11in" becomes "5ft 11in".
_joined_units = substitution(r"(?<=\d)(h|m|min|ft|lb)(?=\d+(?:m|min|s|in|oz)\b)", r"\1 ")


@rule(r"(?<=\d)m\b")
def _m_for_minutes(match: Match) -> str | None:
    """Rewrites the "m" in "1h 30m" and "5m 20s" as "min", so that it is not taken for meters."""
    if preceded_by(match, r"\d ?h +\d+") or followed_by(match, r" \d+s\b"):
        return "min"
    return None


@rule(
    rf"{START}(?P<amount>{_FRACTION}|{NUMBER})(?P<gap> *|-)"
    r"(?:(?P<modifier>sq|cu|fl)\.? ?)?"
    rf"(?P<unit>° [CF]|(?ai:{any_of(_CASELESS_UNITS)})|{any_of(_UNITS | _AMBIGUOUS_UNITS)})"
    rf"(?P<power>{_POWER})?(?:/{_DENOMINATOR})?"
    r"(?!\w)(?:\.(?![.\w]))?"  # with the abbreviation's full stop
)
def _measurement(match: Match) -> str | None:
    """Reads "5 kg", "1/2 tsp.", "300 sq ft" and "9.8 m/s²", and the millions in "5m people"."""
    if not _is_a_unit(match):
        return None
    amount = match["amount"]
    unit = match["unit"].replace(" ", "")
    is_bare_m = unit == "m" and not match["gap"] and not match["per"]
    if is_bare_m and followed_by(match, _COUNTED_IN_MILLIONS):
        return f"{amount} million"

    name = _UNITS.get(unit) or _AMBIGUOUS_UNITS.get(unit) or _CASELESS_UNITS[unit.lower()]
    modifier = match["modifier"] or match["power"]
    if modifier:
        name = f"{_UNIT_MODIFIERS[modifier]} {name}"
    is_one = amount == "1" and not preceded_by(match, r"\d to ")
    is_fraction = re.fullmatch(r"\d/\d+|[¼-¾⅐-⅞]", amount) is not None
    singular = is_one or is_fraction or match["gap"] == "-" or _is_adjective(match)
    if re.fullmatch(r"\d{4}", amount):
        amount = number(amount)  # A later rule would take it for a year.
    spoken = f"{amount} {_inflect(name, singular=singular)}"
    if match["per"]:
        spoken += _say_denominator(match)
    return spoken + full_stop(match)


def _is_a_unit(match: Match) -> bool:
    """Returns whether the group `unit` is one, and not a word or initials that look like one."""
    unit = match["unit"]
    stands_apart = bool(match["gap"])
    if unit == "in" and stands_apart and not match["per"]:
        # "5 in Paris" has no inches, unlike "5 in. of rain", "6 ft 2 in" and "5 in long".
        is_abbreviated = match[0].endswith(".") and followed_by(match, r" [a-z(]")
        follows_feet = preceded_by(match, r"\d ?ft\.? +")
        is_a_size = followed_by(match, r" (?:[x×]|long|wide|tall|deep)\b")
        return is_abbreviated or follows_feet or is_a_size or bool(match["modifier"])
    if len(unit) == 1 and unit.isalpha() and followed_by(match, r"['’&-]\w"):
        return False  # "3 V-necks"
    if unit == "W" and followed_by(match, r" (?:[A-Z]|\d+\w\w )"):
        return False  # "12 W. Main Street"
    if unit in ("HP", "FT") and stands_apart and followed_by(match, r" [a-z]+s\b"):
        return False  # "3 HP laptops"
    if unit in _AMBIGUOUS_UNITS and stands_apart:
        return followed_by(match, r" of\b|[.,)]|\Z")
    return True


@rule(rf"{START}(?P<amount>{NUMBER})(?P<scale>k|K|M|B|bn){END}")
def _scaled_number(match: Match) -> str | None:
    """Reads "10k" and "7B parameters", but not labels such as "seat 12B", "4K" and "401k"."""
    could_be_a_label = match["scale"] in ("K", "B") and "." not in match["amount"]
    if could_be_a_label and not followed_by(match, r" [a-z]+s\b"):
        return None
    if match[0] in ("401k", "4K", "8K", "3M"):
        return None
    return f"{number(match['amount'])} {_SCALES[match['scale']]}"


@rule(rf"(?<=per )(?P<first>\w+)/(?P<second>{'|'.join(_PER_NOUNS)}|[dh]|hr|min)\b")
def _second_denominator(match: Match) -> str:
    """Reads the last slash of "$5/user/month", whose first has already become "per"."""
    return f"{match['first']} per {_DENOMINATORS[match['second']]}"


@rule(r"\bkm/h\b|\bmph\b")
def _speed_without_number(match: Match) -> str:
    """Reads the unit in "measured in km/h"."""
    if match[0] == "mph":
        return "miles per hour"
    return "kilometers per hour"


@rule(r"°[CF]\b|[℃℉]")
def _degrees_without_number(match: Match) -> str:
    """Reads the unit in "given in °C"."""
    return _inflect(_UNITS[match[0]], singular=False)


@rule(r"(?<=per )(?:kg|km|lb|kWh|hr|sec|min|GB)\b")
def _unit_after_per(match: Match) -> str:
    """Reads the unit in "per kg"."""
    return _UNITS[match[0]]


RULES = [
    _negative_sign,
    _shillings_and_pence,
    _subtraction,
    _pause_after_tens,
    _bracketed_amount,
    _negative_amount,
    _rate,
    _dollars_with_code,
    _currency_then_amount,
    _amount_then_currency,
    _range,
    _range_with_units,
    _oven_temperature,
    _size_or_product,
    _coordinate,
    _feet_and_inches,
    _inches,
    _joined_units,
    _m_for_minutes,
    _measurement,
    _scaled_number,
    _second_denominator,
    _speed_without_number,
    _degrees_without_number,
    _unit_after_per,
]
