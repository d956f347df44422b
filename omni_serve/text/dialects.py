"""The names of languages and their regions, as callers and espeak write them."""

import re

_USUAL_CODES = {"nb": "no", "nn": "no", "cmn": "zh"}
_IMPLIED_REGIONS = {"en": "GB", "pt": "PT"}
"""espeak's plain "en" is British, and its plain "pt" European."""


def parse_locale(tag: str) -> tuple[str, str]:
    """Return the language and the region, which may be "", of a tag such as "pt-br" or "de_CH"."""
    language, region = _split(tag)
    return _USUAL_CODES.get(language, language), region


def locale_of_dialect(dialect: str) -> str:
    """Return a tag such as "en-GB" for espeak's name of a language, such as "en-gb-x-rp"."""
    language, region = _split(dialect)
    region = region or _IMPLIED_REGIONS.get(language, "")
    if region:
        return f"{language}-{region}"
    return language


def _split(tag: str) -> tuple[str, str]:
    language, *subtags = re.split("[-_]", tag)
    regions = [subtag for subtag in subtags if re.fullmatch("[A-Za-z]{2}|[0-9]{3}", subtag)]
    return language.lower(), "".join(regions[:1]).upper()
