"""Rules for e-mail and web addresses, file names, phone numbers, codes and version numbers."""

# ruff: noqa: SIM905

import re

from omni_serve.text.english.patterns import END, START
from omni_serve.text.english.spelling import digits, letters, number
from omni_serve.text.patterns import (
    Match,
    any_of,
    followed_by,
    preceded_by,
    rule,
    substitution,
    table,
)

_PUNCTUATION = table(
    ".=dot, /=slash, \\=backslash, -=dash, _=underscore, @=at, :=colon, ?=question mark, &=and,"
    "#=hash, +=plus, %=percent, ~=tilde"
) | {"=": "equals"}
_DOMAIN_OR_FILE_SUFFIX = any_of(
    "com org net edu gov mil int io ai co dev app info biz me tv xyz tech site online blog cloud "
    "ly gg fm uk us ca de fr es it nl eu au nz jp cn in br ru ch se no pl ie za "
    "txt md pdf doc docx xls xlsx ppt pptx csv json yaml yml toml xml html css js ts py rs sh cpp "
    "java png jpg jpeg gif svg mp3 mp4 wav zip tar gz exe log ini cfg conf env".split()
)
_PATH = r"[^\s<>\"“”]*[\w/=]"
"""Matches the rest of a URL, without any punctuation of the sentence that follows it."""
_SPELT_OUT = {"www", "io", "ai", "uk", "us", "ca", "de", "eu", "au", "api"}
_SERVICE_NUMBERS = ("911", "999", "112", "988", "411", "311")

# Each cue is a word before a number that tells what kind of number it is.
_VERSION_CUE = (
    r"(?i:\b(?:version|release|python|ios|macos|android|ubuntu|linux|kernel|node|php|ruby"
    r"|java|cuda|pytorch|section|chapter|figure|table)) "
)
_PHONE_CUE = r"(?i:\b(?:call|dial|phone|tel|telephone|fax|text|mobile|cell)\b(?: \w+){0,2}[.:]?) "
_CODE_CUE = r"(?i:\b(?:zip|code|pin|ext\.?|extension|isbn)(?: is|:)?) "
_RANGE_CUE = r"(?i:\b(?:pages|pp\.|lines|between|years|about)) "
_UNIT_OR_PLURAL = r" ?(?:[mk]?[gml]|cm|A\.?D|C\.?E|people|(?!was|has|this)[a-z]{2,}s)\b"


def _say_address(match: Match) -> str:
    """Reads an address part by part, where a part is a word, a number or a punctuation mark."""
    address = re.sub(r"(?i)^(?:https?://|mailto:)", "", match[0]).rstrip("/")
    spoken = []
    for part in re.findall(r"[^\W\d_]+|\d+|.", address):
        # Numbers of one, two and four digits are left to the later rules, as they may be years.
        if part.isdecimal() and len(part) not in (1, 2, 4):
            spoken.append(digits(part))
        elif part.lower() in _SPELT_OUT:
            spoken.append(letters(part))
        else:
            spoken.append(_PUNCTUATION.get(part, part))
    return " ".join(spoken)


# "https://example.com/a" and "www.example.com"
_url = rule(rf"(?i:\b(?:https?://|www\.)){_PATH}")(_say_address)
# "ann@example.com"
_email = rule(r"(?<![\w.+-])(?:mailto:)?[\w.+-]+@[\w-]+(?:\.[\w-]+)+")(_say_address)
# "example.com:80/a" and "docs/notes.txt"
_domain_or_file = rule(
    rf"(?<![\w./-])[\w/-]+(?:\.[\w-]+)*\.{_DOMAIN_OR_FILE_SUFFIX}\b"
    r"(?::\d+)?"  # a port
    rf"(?:[/?](?:{_PATH})|/)?"  # a path or a query
)(_say_address)
_absolute_path = rule(
    r"(?<![^\s(])"  # at the start of a word
    r"(?:~?(?:/[\w.-]*\w){2,}"  # "/usr/bin" and "~/a/b"
    r"|[A-Z]:(?:\\[\w.-]*\w)+)"  # "C:\Users"
)(_say_address)
# ".gitignore" and ".NET"
_leading_dot = substitution(r"(?<![^\s(])\.(?=[A-Za-z]{2})", "dot")


def _say_in_groups(match: Match) -> str:
    """Reads a number digit by digit, with a pause after each group."""
    groups = ", ".join(digits(group) for group in re.findall(r"\d+", match[0]))
    if match[0].startswith("+"):
        return f"plus {groups}"
    return groups


def _say_in_groups_if_long(match: Match) -> str | None:
    num_digits = sum(char.isdecimal() for char in match[0])
    if num_digits < 8:
        return None
    return _say_in_groups(match)


# "+44 (0) 20 7946 0958"
_international_phone = rule(
    r"(?<![\w+])\+\d{1,3}"  # the country
    r"(?:[ .-]?\(\d{1,4}\))?"  # an area in brackets
    r"(?:[ .-]?\d){4,12}(?!\d)"
)(_say_in_groups_if_long)
# "(555) 010-0100" and "1-555-010-0100"
_american_phone = rule(
    rf"{START}(?:1[ .-])?"
    r"(?:\(\d{3}\) ?|\d{3}[ .-])"  # the area
    rf"\d{{3}}[ .-]\d{{4}}{END}"
)(_say_in_groups)
# "020 7946 0958"
_phone_with_leading_zero = rule(rf"{START}\(?0\d{{1,4}}\)?(?:[ -]\d{{2,8}}){{1,4}}{END}")(
    _say_in_groups_if_long
)
# "1234 5678 9012 3456"
_card_number = rule(rf"{START}\d{{4}}(?: \d{{4}}){{3}}{END}")(_say_in_groups)
# "123-45-6789"
_hyphenated_code = rule(rf"{START}\d+(?:-\d+){{2,}}{END}")(_say_in_groups_if_long)
# "1-800-FLOWERS"
_toll_free_prefix = rule(r"\b1-8\d\d(?=-[A-Z])")(_say_in_groups)


@rule(rf"{START}\d{{3,}}(?:[ -]\d{{3,}})*{END}")
def _cued_phone(match: Match) -> str | None:
    """Reads the number in "call 911" and "fax: 5550100" digit by digit."""
    could_be_phone = len(match[0]) >= 7 or match[0] in _SERVICE_NUMBERS
    if could_be_phone and preceded_by(match, _PHONE_CUE):
        return _say_in_groups(match)
    return None


@rule(rf"{START}\d{{3,}}(?:-\d+)*{END}")
def _cued_code(match: Match) -> str | None:
    """Reads the number in "your PIN is 1234" digit by digit."""
    if preceded_by(match, _CODE_CUE):
        return _say_in_groups(match)
    return None


@rule(rf"{START}(?<![$£€])(?P<first>\d{{3}})-(?P<second>\d{{4}}){END}")
def _local_phone(match: Match) -> str | None:
    """Tells the phone number "555-0100" from the ranges "500-1000" and "pages 987-1012"."""
    first = match["first"]
    second = match["second"]
    if first.endswith("0") and second.endswith("0") and not second.startswith("0"):
        return None
    rises = int(first) < int(second)
    if rises and (preceded_by(match, _RANGE_CUE) or followed_by(match, _UNIT_OR_PLURAL)):
        return None
    return _say_in_groups(match)


@rule(
    rf"{START}(?P<v>v|V(?=\d+\.\d))?"
    r"(?P<parts>\d+(?:\.(?:\d+|x\b))*)"
    r"(?P<port>:\d{2,5}\b)?"
)
def _version_or_ip_address(match: Match) -> str | None:
    """Reads "v2", "Python 3.11", "1.2.x" and "10.0.0.1:80", but no ordinary decimal."""
    parts = match["parts"].split(".")
    is_cued = bool(match["v"]) or preceded_by(match, _VERSION_CUE)
    if not is_cued and len(parts) == 4 and all(len(part) <= 3 for part in parts):
        address = " dot ".join(map(digits, parts))
        if match["port"]:
            return f"{address} colon {digits(match['port'])}"
        return address
    is_version = is_cued or len(parts) > 2
    if match["port"] or not is_version:
        return None
    spoken = " point ".join(part if part == "x" else number(part) for part in parts)
    if match["v"] and not preceded_by(match, "(?i:version) "):
        return f"version {spoken}"
    return spoken


RULES = [_url, _email, _domain_or_file, _absolute_path, _leading_dot]

CODE_RULES = [
    _international_phone,
    _american_phone,
    _phone_with_leading_zero,
    _card_number,
    _hyphenated_code,
    _toll_free_prefix,
    _cued_phone,
    _cued_code,
    _local_phone,
    _version_or_ip_address,
]
"""These run after the rules for dates, since "2024-03-05" would pass for a code."""
