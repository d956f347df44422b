"""Puts the rules of one locale in order."""

from functools import lru_cache

from omni_serve.text.cldr import cldr_for
from omni_serve.text.locales.abbreviations import Abbreviations
from omni_serve.text.locales.calendar import DateRules, TimeRules
from omni_serve.text.locales.conventions import conventions_for
from omni_serve.text.locales.numbers import VARIANT_RULES, NumberRules
from omni_serve.text.locales.quantities import QuantityRules
from omni_serve.text.locales.speller import NumberSpeller
from omni_serve.text.rewrite import Rule


@lru_cache(maxsize=64)
def speller_for(language: str, region: str = "") -> NumberSpeller | None:
    """Return the speller of a locale, or None if its language has no rules."""
    conventions = conventions_for(language, region)
    if conventions is None:
        return None
    return NumberSpeller(cldr_for(f"{language}_{region}".rstrip("_")), conventions)


def rules_for(language: str, region: str = "") -> list[Rule]:
    """Return the rules that read a language as it is written in a region, such as "de" and "CH".

    They run one after another over a whole sentence. Each takes the digits that are its own and
    leaves words, so the most particular go first.
    """
    speller = speller_for(language, region)
    if speller is None:
        return []
    dates = DateRules(speller)
    numbers = NumberRules(speller)
    return [
        *VARIANT_RULES,
        *Abbreviations(speller.conventions).rules(),
        *dates.rules(),
        *TimeRules(speller).rules(),
        *numbers.code_rules(),
        *numbers.ordinal_rules(),
        *QuantityRules(speller).rules(),
        *dates.year_rules(),
        *numbers.rules(),
    ]
