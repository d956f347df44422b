"""Money and units. The digits stay, for `numbers` to read, unless they could pass for a year."""

# ruff: noqa: SIM905

import re

from omni_serve.text.english.spelling import (
    DASH,
    END,
    NUMBER,
    START,
    Match,
    Rules,
    any_of,
    cardinal,
    follows,
    full_stop,
    number,
    plural,
    precedes,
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
# The case of these does not matter. Of the others it does: "5 ML models", "5G", "3 MW".
_ANY_CASE = {
    key.lower(): _UNITS[key]
    for key in "kg kgs km kms cm mg mcg oz lb lbs ft yd yds tsp tbsp sec secs min mins hr hrs yrs "
    "Hz kHz MHz GHz KB MB GB TB KiB MiB GiB kW kWh MWh kV mAh kcal kPa dB mph kph kmh mpg fps rpm "
    "bpm psi ppm dpi px hp kbps Mbps Gbps mmHg °C °F".split()
}
_ATTACHED = table("ML Ml=milliliter, MM=millimeter, MS=millisecond, w=watt, v=volt")
_COMPASS = table("N=north, S=south, E=east, W=west")
_KINDS = table("sq=square, cu=cubic, fl=fluid, ² 2 ^2=square, ³ 3 ^3=cubic")
_PERIODS = "second minute hour day night week month year person user unit item share".split()
_PER = _UNITS | _ANY_CASE | {word: word for word in _PERIODS} | table("d=day, H HR=hour, S=second")
_UNCOUNTED = ("yen", "won", "yuan", "percent", "horsepower")
_MILLIONS = (
    r" (?:people|men|women|children|(?:user|customer|subscriber|viewer|voter|visitor|worker"
    r"|passenger|job|home|household|share|unit|car|ton|tonne|barrel|acre|year|dollar|pound|euro"
    r"|resident|copie|vote|view|download|follower)s)\b"
)
_FRACTION = r"(?:\d+ )?\d+/\d+|\d* ?[¼-¾⅐-⅞]"
_POWER = r"[²³]|\^[23]|(?<=m)[23]"
_CURRENCY = any_of(_CURRENCIES)
_SCALE = rf"(?: (?!.[-&'’]))?{any_of(_SCALES)}\b"


def _counted(name: str, is_one: bool) -> str:
    if is_one or name in _UNCOUNTED:
        return name
    head, tail = re.split(r"(?= per | of )|(?<=degree)|$", name, maxsplit=1)
    return plural(head) + tail


def _describes_a_noun(match: Match) -> bool:
    """As in "a 5 km run" and "a $20 bill"."""
    return follows(match, r"\b(?:[Aa]n?) ") and precedes(match, r" [a-z]")


def _money(match: Match) -> str:
    name = _CURRENCIES[match["currency"]]
    scale, last = (
        f" {_SCALES[key.strip()]}" if key else "" for key in match.group("scale", "last")
    )
    amount, until = (
        re.sub(r"(?<=\d)\.00?\Z", "", key or "") for key in match.group("amount", "until")
    )
    if not until:
        return _price(amount, scale, name, _describes_a_noun(match))
    other = _CURRENCIES.get(match["sign"], name)
    if not name.endswith(other) or ("." in amount + until and not (scale or last)):
        return f"{_price(amount, scale, name)} to {_price(until, last, other)}"
    return f"{number(amount)}{scale} to {number(until)}{last} {_counted(name, False)}"


def _price(amount: str, scale: str, name: str, is_adjective: bool = False) -> str:
    whole, _, cents = amount.replace(",", "").partition(".")
    if scale or len(cents) not in (1, 2) or not name.endswith(("dollar", "pound", "euro")):
        return f"{number(amount)}{scale} {_counted(name, is_adjective or amount + scale == '1')}"
    cents = cents.ljust(2, "0")
    parts = []
    if whole.strip("0") or not int(cents):
        units = number(amount.partition(".")[0] or "0")
        parts.append(f"{units} {_counted(name, is_adjective or whole == '1')}")
    if int(cents):
        one, many = ("penny", "pence") if name == "pound" else ("cent", "cents")
        parts.append(f"{cardinal(int(cents))} {one if is_adjective or int(cents) == 1 else many}")
    return " and ".join(parts)


def _old_money(match: Match) -> str | None:
    """As in "£3 8s. 6d."."""
    if not (follows(match, r"£ ?[\d,]+ |\ds\. ") or precedes(match, r" \d\d?d\.")):
        return None
    one, many = ("shilling", "shillings") if match[2] == "s" else ("penny", "pence")
    return f"{cardinal(int(match[1]))} {one if match[1] == '1' else many}{full_stop(match)}"


def _per(match: Match) -> str:
    name = _PER[match["per"]]
    if not match["per_power"]:
        return f" per {name}"
    if name == "second":
        return " per second squared"
    return f" per {_KINDS[match['per_power']]} {name}"


def _measure(match: Match) -> str | None:
    unit, amount = match["unit"], match["amount"]
    if unit == "in" and match["gap"] and not match["per"]:
        is_short = match[0].endswith(".") and precedes(match, r" [a-z(]")
        is_short = is_short or follows(match, r"\d ?ft\.? +")
        if not (is_short or match["kind"] or precedes(match, r" (?:[x×]|long|wide|tall|deep)\b")):
            return None
    if len(unit) == 1 and unit.isalpha() and precedes(match, r"['’&-]\w"):
        return None
    if unit == "W" and precedes(match, r" (?:[A-Z]|\d+\w\w )"):
        return None  # 12 W. Main Street
    if unit == "m" and not match["gap"] and precedes(match, _MILLIONS) and not match["per"]:
        return f"{amount} million"
    if unit in ("HP", "FT") and match["gap"] and precedes(match, r" [a-z]+s\b"):
        return None  # 3 HP laptops
    if unit in _ATTACHED and match["gap"] and not precedes(match, r" of\b|[.,)]|\Z"):
        return None
    unit = unit.replace(" ", "")
    name = _UNITS.get(unit) or _ATTACHED.get(unit) or _ANY_CASE[unit.lower()]
    if kind := match["kind"] or match["power"]:
        name = f"{_KINDS[kind]} {name}"
    is_part = re.fullmatch(r"\d/\d+|[¼-¾⅐-⅞]", amount)
    is_one = amount == "1" and not follows(match, r"\d to ")
    name = _counted(
        name, bool(is_one or is_part or match["gap"] == "-" or _describes_a_noun(match))
    )
    said = number(amount) if re.fullmatch(r"\d{4}", amount) else amount
    return f"{said} {name}{_per(match) if match['per'] else ''}{full_stop(match)}"


def _scaled(match: Match) -> str | None:
    is_label = match[2] in "KB" and "." not in match[1] and not precedes(match, r" [a-z]+s\b")
    if is_label or match[0] in ("401k", "4K", "8K", "3M"):
        return None
    return f"{number(match[1])} {_SCALES[match[2]]}"


def _height(match: Match) -> str:
    feet, inches = _counted("foot", match[1] == "1"), _counted("inch", match[2] == "1")
    return f"{match[1]} {feet} {match[2]} {inches}"


def _bearing(match: Match) -> str | None:
    if match[0] == "°":
        return None
    counts = zip(match.group(1, 2), ("minute", "second"), strict=True)
    parts = [f"{count} {_counted(unit, count == '1')}" for count, unit in counts if count]
    return " ".join(["°", *parts, _COMPASS.get(match[3], "")]).rstrip() + full_stop(match)


def _inches(match: Match) -> str | None:
    if re.search(r'(?<![^\s(—])"[^"]*\Z', match.string[: match.start()]):
        return None  # it closes a quotation
    return f"{match[1]} {_counted('inch', match[1] == '1' or _describes_a_noun(match))}"


def _by(match: Match) -> str | None:
    if follows(match, r"\b0"):
        return None  # hexadecimal
    is_size = "x" in match[0] or precedes(match, r"[\d.]+ ?[cm]?m\b|\d{3,4}\b")
    is_product = precedes(match, r"[\d. ]+(?:[=^⁻⁰¹²³⁴-⁹]|is \d+\b|equals)")
    return " by " if is_size and not is_product else " times "


def _oven(match: Match) -> str | None:
    is_heat = re.search(r"(?i)oven|bake|roast|heat", match.string) and follows(match, r"[ (/]\d{3}")
    return f"°{match[1]}" if is_heat else None


def _range(match: Match) -> str | None:
    if (
        match[0] == "—"
        and follows(match, r"\d{4}")
        and not precedes(match, r"\d{4}|\d\d(?! \w+s\b)")
    ):
        return None  # "It was 1984—20 years on."
    return " to "


def _minus(match: Match) -> str | None:
    """Only what stands in an equation is a difference."""
    terms = r"(?:[\d.\s()+×*/^²³–-]|(?<![A-Za-z])[A-Za-z](?![A-Za-z]))+"
    is_right = " " in match[0] and follows(match, f"={terms}")
    return " minus " if is_right or precedes(match, f"{terms}=") else None


_AMOUNTS = (
    rf"(?P<amount>{NUMBER})(?P<scale>{_SCALE})?"
    rf"(?:(?:{DASH}|(?<=[^\W\d]) to (?=[$£€]))(?P<sign>[$£€])?"
    rf"(?P<until>{NUMBER})(?P<last>{_SCALE})?(?![\d%]))?"
)
_PER_UNIT = rf"(?P<per>{any_of(_PER)})(?P<per_power>{_POWER})?"

RULES: Rules = [
    (r"(?<![^\s(=:])(?<!\d )[-−–](?=[$£€¥]?\.?\d)", "minus "),
    (r"\b(\d\d?)([sd])\b\.?", _old_money),
    (r"(?<=\w)(?: [-–] |[-–])(?=\w)|(?<=\)) [-–] ", _minus),
    # Or "in 1990 $5" is heard as 1995.
    (
        rf"{NUMERIC}\b(?:\d+0|(?:twen|thir|for|fif|six|seven|eigh|nine)ty)(?= [$£€]?[1-9](?!\d?/))",
        r"\g<0>,",
    ),
    (r"([$£€])\((?=[\d,.]+\))", r"(\1"),
    (r"([$£€])[-−](?=\d)", r"minus \1"),
    (rf"(?<=[\dkKM]) ?/ ?{_PER_UNIT}\b", _per),
    (rf"\$(?P<amount>{NUMBER}) (?P<code>USD|CAD|AUD|NZD)\b", r"\g<code> \g<amount>"),
    (
        rf"(?<![A-Za-z])(?P<currency>{_CURRENCY}) ?{_AMOUNTS}(?: (?:dollars|euros|pounds)\b)?",
        _money,
    ),
    (rf"{START}{_AMOUNTS} ?(?P<currency>{_CURRENCY})(?<!\.)(?!\w)", _money),
    (rf"(?:(?<=[\d%°])|(?<=°[CF])){DASH}(?=\.?\d)", _range),
    (rf"{START}({NUMBER}[a-zA-Z]{{1,3}})[-–](?={NUMBER}[a-zA-Z]{{1,3}}\b)", r"\1 to "),
    (r"(?<=\d\d0|\d[27]5) ?([CF])\b", _oven),
    (r"(?<=\d) ?[x×] ?(?=\d)", _by),
    (r"(?<=\d)°(?: ?(\d\d?)[′'](?: ?(\d[\d.]*)[″\"])?)?(?: ?([NSEW])\b\.?)?", _bearing),
    (r"\b(\d)['’′] ?(\d\d?)(?:[\"”″]|'')?(?!\w)", _height),
    (rf"{START}({NUMBER})[\"″]", _inches),
    (r"(?<=\d)(h|m|min|ft|lb)(?=\d+(?:m|min|s|in|oz)\b)", r"\1 "),
    (
        r"(?<=\d)m\b",
        lambda m: "min" if follows(m, r"\d ?h +\d+") or precedes(m, r" \d+s\b") else None,
    ),
    (
        rf"{START}(?P<amount>{_FRACTION}|{NUMBER})(?P<gap> *|-)(?:(?P<kind>sq|cu|fl)\.? ?)?"
        rf"(?P<unit>° [CF]|(?ai:{any_of(_ANY_CASE)})|{any_of(_UNITS | _ATTACHED)})"
        rf"(?P<power>{_POWER})?(?:/{_PER_UNIT})?"
        r"(?!\w)(?:\.(?![.\w]))?",
        _measure,
    ),
    (rf"{START}({NUMBER})(k|K|M|B|bn){END}", _scaled),
    (rf"(?<=per )(\w+)/({'|'.join(_PERIODS)}|[dh]|hr|min)\b", lambda m: f"{m[1]} per {_PER[m[2]]}"),
    (r"\bkm/h\b|\bmph\b", lambda m: "miles per hour" if m[0] == "mph" else "kilometers per hour"),
    (r"°[CF]\b|[℃℉]", lambda m: _counted(_UNITS[m[0]], False)),
    (r"(?<=per )(?:kg|km|lb|kWh|hr|sec|min|GB)\b", lambda m: _UNITS[m[0]]),
]
