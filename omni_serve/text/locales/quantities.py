"""Rules for money, units and percentages."""

import re
from decimal import Decimal

from omni_serve.text.locales.conventions import WORD_END, WORD_START, Surroundings
from omni_serve.text.locales.speller import FRACTION, NUMBER, START, NumberSpeller, Numeral
from omni_serve.text.patterns import DASH, Match, any_of, full_stop, rule, substitution, table
from omni_serve.text.rewrite import NUMERIC, Rule

_UNITS = table(
    "nm=nanometer, µm μm=micrometer, mm=millimeter, cm=centimeter, dm=decimeter, m=meter,"
    "km Km KM kms=kilometer, cm² cm2=square-centimeter, m² m2=square-meter,"
    "km² km2=square-kilometer, ha=hectare, cm³ cm3=cubic-centimeter, m³ m3=cubic-meter,"
    "µg μg=microgram, mg=milligram, g gr=gram, kg Kg KG=kilogram, t=tonne, oz=ounce, lb=pound,"
    "ml mL=milliliter, cl cL=centiliter, dl dL=deciliter, l L=liter, hl=hectoliter,"
    "ms=millisecond, s=second, min=minute, h=hour, km/h Km/h kmh=kilometer-per-hour,"
    "m/s=meter-per-second, m/s²=meter-per-square-second, mph=mile-per-hour,"
    "l/100km L/100km=liter-per-100-kilometer, Hz=hertz, kHz=kilohertz, MHz=megahertz,"
    "GHz=gigahertz, kB KB=kilobyte, MB=megabyte, GB=gigabyte, TB=terabyte, kbit=kilobit,"
    "Mbit Mb=megabit, Gbit Gb=gigabit, Mbps=megabit-per-second, Gbps=gigabit-per-second,"
    "mW=milliwatt, W=watt, kW KW kw=kilowatt, MW=megawatt, GW=gigawatt,"
    "kWh KWh kwh=kilowatt-hour, V=volt, kV=kilovolt, mA=milliampere, Ω=ohm, kJ=kilojoule,"
    "kcal=kilocalorie, hPa=hectopascal, kPa=kilopascal, mbar=millibar, mmHg=millimeter-ofhg,"
    "Nm=newton-meter, px=pixel, °=degree, °C ℃=celsius, °F ℉=fahrenheit, %=percent, ‰=permille"
)
_UNITS_WITH_LOCAL_SYMBOLS = (
    "millimeter centimeter meter kilometer square-meter square-kilometer cubic-meter hectare "
    "milligram gram kilogram tonne milliliter liter second minute hour kilometer-per-hour "
    "meter-per-second kilobyte megabyte gigabyte terabyte watt kilowatt megawatt kilowatt-hour "
    "kilocalorie megahertz gigahertz"
)
"""CLDR's symbols for these are added to the international ones: "км", "Std.", "Go"."""
_MULTIPLES_OF_WATT_HOUR = {"MWh": "megawatt", "GWh": "gigawatt", "TWh": "terawatt", "Wh": "watt"}
"""CLDR names only the kilowatt hour."""
_DENOMINATORS = "second minute hour gram kilogram liter meter kilometer square-meter"
"""CLDR has a phrase for a rate by each of these."""
_SYMBOLS_THAT_ARE_WORDS = ("ha", "s", "t", "V", "с", "г", "Go", "To", "Ko")
_SYMBOLS_WITHOUT_NUMBER = ("km/h", "kWh", "°C", "°F", "m²", "m³", "km²", "kg", "km", "%")

_CURRENCY_CODES = (
    "USD EUR GBP JPY CHF CAD AUD NZD CNY HKD INR NPR BRL MXN ARS CLP COP PEN UYU RUB UAH KZT GEL "
    "PLN CZK HUF RON RSD SEK NOK DKK ISK TRY VND KRW ILS CDF KES TZS ZAR"
)
_CURRENCY_SYMBOLS = table(
    "$ US$ U$S $US=USD, €=EUR, £=GBP, ¥ ￥=JPY, ₹ Rs Rs.=INR, R$=BRL, ₽=RUB, ₴=UAH, ₸=KZT, ₾=GEL,"
    "₺=TRY, ₫=VND, ₩=KRW, ₪=ILS, zł=PLN, Kč=CZK, CA$ C$ $CA=CAD, A$ AU$=AUD, MX$=MXN, HK$=HKD"
)
_POWERS_OF_TEN = range(3, 13)
_SCALES_OF_MONEY = {"k": 3, "K": 3, "M": 6}

_AMOUNT = rf"(?:(?P<low>{FRACTION}|{NUMBER}){DASH})?(?P<amount>{FRACTION}|{NUMBER})"
"""Matches a number or a range."""
_NO_CENTS = r"(?:[.,][-–—]{1,2}(?!\d))?"
"""Matches the dash in "5,- €"."""


class QuantityRules:
    def __init__(self, speller: NumberSpeller) -> None:
        self._speller = speller
        self._cldr = speller.cldr
        self._conventions = speller.conventions
        self._units = self._local_units() | _UNITS | self._conventions.units
        self._units |= dict.fromkeys(_MULTIPLES_OF_WATT_HOUR, "kilowatt-hour")
        self._currencies = self._currency_symbols()
        self._currency_names = {
            _noun(self._currency(code, Decimal(5))): code for code in self._conventions.coins
        }

        self._scales = dict(self._conventions.scales)
        """The power of ten of each abbreviation, in small letters and without its full stop."""
        self._scale_words: set[str] = set()
        for power in _POWERS_OF_TEN:
            self._add_scale(power)

    def rules(self) -> list[Rule]:
        symbol = any_of(self._currencies)
        currency = rf"(?P<currency>{symbol})"
        # The sign between two numbers goes with the one that it touches, or else as is usual.
        leads = rf"(?:(?<!\d )|(?={symbol}\d))"
        if self._cldr.puts_currency_first:
            leads = ""
        unit = any_of(self._units)
        scale_name = rf"(?i:{any_of([*self._scales, *self._scale_words])}){WORD_END}"
        abbreviation = rf"(?i:{any_of(self._scales)}){WORD_END}"
        # The "Mio." in "3 Mio. €", the "de" in "3 millones de €", and the "/kg" in "3 €/kg"
        scale = rf"(?: ?(?P<scale>{scale_name}|[kKM](?!\w))(?:(?<=\w)\.(?= ?[^\W\d]| ?[€$£]))?)?"
        of = rf"(?: (?:{self._conventions.of} |d['’]))?"
        rate = rf"(?: ?/ ?(?P<per>{unit}|[^\W\d]{{3,}}){WORD_END})?"
        return [
            # "10 €-20 €" and "5%-10%"
            substitution(
                rf"{NUMERIC}(?:(?<=[%€°])|(?<=\d\$)|(?<=°[CF])|(?<=\d[kcm][mgl])){DASH}(?=\d)"
                rf"|(?<=\d){DASH}(?=(?:R\$ ?|[$€£₹])\d)",
                f" {self._conventions.to} ",
            ),
            # "3€50" becomes "3,50€".
            substitution(rf"{START}(\d+) ?€ ?(\d\d)(?![\d.,]?\d| \w)", r"\1,\2 €"),
            # "$5", and then "5 $"
            rule(
                rf"{NUMERIC}{WORD_START}(?<!\d){leads}{currency} ?{_AMOUNT}{_NO_CENTS}{scale}"
                rf"(?: (?P<code>{any_of(_CURRENCY_CODES.split())})\b)?{rate}"
            )(self._money),
            rule(rf"{START}{_AMOUNT}{_NO_CENTS}{scale}{of} ?{currency}{WORD_END}{rate}")(
                self._money
            ),
            rule(
                rf"{START}(?P<amount>{NUMBER})(?<=[.,]\d\d) "
                rf"(?P<name>{any_of(self._currency_names)}){WORD_END}"
            )(self._price_with_name),
            rule(
                rf"{START}{_AMOUNT}(?: (?P<scale>{scale_name})\.?{of})?(?P<gap>[ -]?)"
                rf"(?P<unit>{unit}){WORD_END}(?![²³]|(?<=\w)\d){rate}(?:(?<=\w)\.(?![.\w]))?"
            )(self._measurement),
            rule(rf"{NUMERIC}(?<!\S)(?P<unit>%)(?P<amount>{NUMBER})")(self._percent_first),
            rule(rf"{START}{_AMOUNT} ?(?P<scale>{abbreviation})\.?")(self._scaled_number),
            rule(rf"{WORD_START}(?<![\d/])(?:{any_of(_SYMBOLS_WITHOUT_NUMBER)})(?![\w/])")(
                self._unit_alone
            ),
            rule(rf"[{re.escape('$€£¥₹₽₴₺')}](?!\w)")(self._currency_alone),
        ]

    def _local_units(self) -> dict[str, str]:
        units = {}
        for unit in _UNITS_WITH_LOCAL_SYMBOLS.split():
            symbol = self._cldr.unit_symbol(unit)
            if not (len(symbol) == 1 and symbol.isascii()):
                units[symbol.rstrip(".")] = unit
                units[symbol.replace("॰", "")] = unit
        return {symbol: unit for symbol, unit in units.items() if not symbol.endswith(".")}

    def _currency_symbols(self) -> dict[str, str]:
        """A symbol means what it means in the locale: "$" is the peso in Mexico."""
        codes = _CURRENCY_CODES.split()
        symbols = {code: code for code in codes} | _CURRENCY_SYMBOLS
        for code in codes:
            symbols[self._cldr.currency_symbol(code).rstrip(".")] = code
        return symbols | self._conventions.currency_symbols

    def _add_scale(self, power: int) -> None:
        if not self._cldr.names_power(power):
            return
        abbreviation = self._cldr.scale_abbreviation(power).rstrip(".").lower()
        names = set()
        for count in ("1", "1.5", "2", "5"):
            template = self._cldr.scale_template(power, Decimal(count))
            names.add(template.replace("{}", "").strip().lower())
        self._scale_words |= names - {""}
        if len(abbreviation) > 1 and abbreviation not in names:
            self._scales.setdefault(abbreviation, power)

    def _money(self, match: Match) -> str | None:
        numeral = self._speller.parse(match["amount"])
        if numeral is None:
            return None
        code = match.groupdict().get("code") or self._currencies[match["currency"]]
        is_price = len(numeral.decimals) == 2 and not match["scale"]
        if is_price and numeral.decimals == "00":
            numeral = Numeral(numeral.whole, is_grouped=numeral.is_grouped)
        elif is_price and code in self._conventions.coins and not match["low"]:
            said = self._say_price(numeral, code, Surroundings.of(match).before)
            return self._with_rate(said, match) + full_stop(match)
        template = self._currency(code, self._count(numeral, match))
        return self._say_quantity(match, numeral, template)

    def _price_with_name(self, match: Match) -> str | None:
        """Reads "2,50 Euro"."""
        numeral = self._speller.parse(match["amount"])
        if numeral is None:
            return None
        code = self._currency_names[match["name"]]
        return self._say_price(numeral, code, Surroundings.of(match).before)

    def _say_price(self, numeral: Numeral, code: str, before: str) -> str:
        speller = self._speller
        whole = Numeral(numeral.whole, is_grouped=numeral.is_grouped)
        cents = Numeral(str(int(numeral.decimals)))
        coin = speller.inflect(self._conventions.coins[code], cents.count)
        coins = speller.say_with_noun(cents, "{} " + coin)
        said = speller.say_with_noun(whole, self._currency(code, whole.count), before)
        if cents.count == 0:
            return said
        if whole.count == 0:
            return coins
        parts = {"whole": said, "coins": coins, "cents": speller.alone(int(cents.whole))}
        return speller.fill(self._conventions.price, 0, parts)

    def _currency(self, code: str, count: Decimal) -> str:
        if code in self._conventions.currencies:
            return "{} " + self._speller.inflect(self._conventions.currencies[code], count)
        return self._cldr.currency_template(code, count)

    def _measurement(self, match: Match) -> str | None:
        numeral = self._speller.parse(match["amount"])
        if numeral is None or not self._is_a_unit(match):
            return None
        template = self._unit(match["unit"], self._count(numeral, match))
        return self._say_quantity(match, numeral, template)

    def _is_a_unit(self, match: Match) -> bool:
        """Whether the group `unit` is one, and not a word or a label that looks like one."""
        symbol = match["unit"]
        around = Surroundings.of(match)
        if symbol.isalpha() and len(symbol) == 1 and re.match(r"['’/]|-\w", around.after):
            return match["gap"] == "-"  # "5 l'an" and "3 t-shirts", but "100-m-Lauf"
        if symbol in _SYMBOLS_THAT_ARE_WORDS and symbol not in self._conventions.units:
            is_year = re.fullmatch(r"[12]\d{3}", match["amount"]) is not None
            ends_phrase = not around.precedes(r"[^\W_].*") or around.precedes(self._conventions.of)
            return not is_year and (ends_phrase or not match["gap"])
        return True

    def _unit(self, symbol: str, count: Decimal) -> str:
        template = self._speller.unit(self._units[symbol], count)
        if symbol not in _MULTIPLES_OF_WATT_HOUR:
            return template
        # Most languages' word for kilowatt hour has the same prefix as their word for kilowatt.
        power = _MULTIPLES_OF_WATT_HOUR[symbol]
        kilo = self._prefix_of("kilowatt")
        if kilo and kilo in template:
            return template.replace(kilo, self._prefix_of(power), 1)
        return f"{self._speller.unit(power, count)} {_noun(self._speller.unit('hour', Decimal(1)))}"

    def _prefix_of(self, power: str) -> str:
        """Return what is before "watt" in the name of a unit of power, or "" if that is unclear."""
        watt = _noun(self._speller.unit("watt", Decimal(1))).lower()
        name = _noun(self._speller.unit(power, Decimal(1)))
        if not name.lower().endswith(watt):
            return ""
        return name[: -len(watt)]

    def _percent_first(self, match: Match) -> str | None:
        """Reads the Turkish "%25"."""
        numeral = self._speller.parse(match["amount"])
        if numeral is None:
            return None
        return self._speller.say_with_noun(numeral, self._unit("%", numeral.count))

    def _scaled_number(self, match: Match) -> str | None:
        """Reads "3 Mio. Einwohner"."""
        numeral = self._speller.parse(match["amount"])
        if numeral is None:
            return None
        return self._say_quantity(match, numeral, "{}")

    def _unit_alone(self, match: Match) -> str:
        return _noun(self._unit(match[0], self._implied_count(match)))

    def _currency_alone(self, match: Match) -> str:
        return _noun(self._currency(self._currencies[match[0]], self._implied_count(match)))

    def _implied_count(self, match: Match) -> Decimal:
        """A unit without a number is singular in "pro kg", and plural in "in kg"."""
        if Surroundings.of(match).follows(self._conventions.each):
            return Decimal(1)
        return Decimal(5)

    def _count(self, numeral: Numeral, match: Match) -> Decimal:
        """Return what the noun agrees with. After a word such as "million", that is many."""
        if match["scale"]:
            return Decimal(100)
        return numeral.count

    def _say_quantity(self, match: Match, numeral: Numeral, template: str) -> str | None:
        """Say a match of `_AMOUNT`, with its scale and rate, in the template of its noun."""
        is_millions = numeral.is_whole and re.search(r"[1-9]0{6,}\Z", numeral.whole) is not None
        scale = "{}"
        if match["scale"]:
            scale, is_millions = self._scale(match["scale"], numeral.count)
        if is_millions and template.startswith("{} "):
            template = template.replace("{}", "{} " + self._conventions.of)
        template = template.replace("{}", scale)

        before = Surroundings.of(match).before
        said = self._speller.say_with_noun(numeral, template, before)
        if match["low"]:
            low = self._speller.parse(match["low"])
            if low is None:
                return None
            noun = template.partition("{}")[2]
            said_low = self._speller.say(low, Surroundings(before, noun))
            said = f"{said_low} {self._conventions.to} {said}"
        return self._with_rate(self._speller.correct(said), match) + full_stop(match)

    def _scale(self, written: str, count: Decimal) -> tuple[str, bool]:
        """Return the template of a scale, and whether it is a million or more."""
        power = _SCALES_OF_MONEY.get(written) or self._scales.get(written.lower())
        if power is None:
            thousands = _noun(self._cldr.scale_template(3, Decimal(2)))
            return "{} " + written, written.lower() != thousands.lower()
        if power == 3:
            return "{} " + _noun(self._cldr.scale_template(3, max(count, Decimal(2)))), False
        return self._cldr.scale_template(power, count), True

    def _with_rate(self, said: str, match: Match) -> str:
        """Add the "/kg" of "5 €/kg", or the "/mes" of "5 €/mes"."""
        per = match.groupdict().get("per")
        if not per:
            return said
        unit = self._units.get(per)
        if unit in _DENOMINATORS.split():
            template = self._cldr.rate_template(unit)
            if "{}" in template and "/" not in template:
                return template.replace("{}", said)
        if unit:
            per = _noun(self._unit(per, Decimal(1)))
        return f"{said} {self._conventions.per} {per}"


def _noun(template: str) -> str:
    return template.replace("{}", "").strip()
