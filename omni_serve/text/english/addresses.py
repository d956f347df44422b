"""E-mail and web addresses, file names, and phone and version numbers."""

# ruff: noqa: SIM905

import re

from omni_serve.text.english.spelling import (
    END,
    START,
    Match,
    Rules,
    any_of,
    digits,
    follows,
    letters,
    number,
    precedes,
    table,
)

_MARKS = table(
    ".=dot, /=slash, \\=backslash, -=dash, _=underscore, @=at, :=colon, ?=question mark, &=and,"
    "#=hash, +=plus, %=percent, ~=tilde"
) | {"=": "equals"}
_ENDINGS = any_of(
    "com org net edu gov mil int io ai co dev app info biz me tv xyz tech site online blog cloud "
    "ly gg fm uk us ca de fr es it nl eu au nz jp cn in br ru ch se no pl ie za "
    "txt md pdf doc docx xls xlsx ppt pptx csv json yaml yml toml xml html css js ts py rs sh cpp "
    "java png jpg jpeg gif svg mp3 mp4 wav zip tar gz exe log ini cfg conf env".split()
)
_PATH = r"[^\s<>\"“”]*[\w/=]"
_SPELT = {"www", "io", "ai", "uk", "us", "ca", "de", "eu", "au", "api"}
_VERSIONED = (
    r"(?i:\b(?:version|release|python|ios|macos|android|ubuntu|linux|kernel|node|php|ruby"
    r"|java|cuda|pytorch|section|chapter|figure|table)) "
)
_CALL = r"(?i:\b(?:call|dial|phone|tel|telephone|fax|text|mobile|cell)\b(?: \w+){0,2}[.:]?) "


def _address(match: Match) -> str:
    address = re.sub(r"(?i)^(?:https?://|mailto:)", "", match[0]).rstrip("/")
    said = []
    for part in re.findall(r"[^\W\d_]+|\d+|.", address):
        if part.isdecimal():
            said.append(part if len(part) in (1, 2, 4) else digits(part))
        elif part.lower() in _SPELT:
            said.append(letters(part))
        else:
            said.append(_MARKS.get(part, part))
    return " ".join(said)


def _in_groups(match: Match) -> str:
    groups = ", ".join(digits(group) for group in re.findall(r"\d+", match[0]))
    return f"plus {groups}" if match[0].startswith("+") else groups


def _long_phone(match: Match) -> str | None:
    return _in_groups(match) if sum(map(str.isdecimal, match[0])) >= 8 else None


def _called(match: Match) -> str | None:
    is_phone = len(match[0]) >= 7 or match[0] in ("911", "999", "112", "988", "411", "311")
    return _in_groups(match) if is_phone and follows(match, _CALL) else None


def _local_phone(match: Match) -> str | None:
    """555-0100 is a phone number, and 500-1000 a range."""
    is_range = match[1].endswith("0") and match[2].endswith("0") and match[2][0] != "0"
    is_range |= int(match[1]) < int(match[2]) and (
        follows(match, r"(?i:\b(?:pages|pp\.|lines|between|years|about)) ")
        or precedes(match, r" ?(?:[mk]?[gml]|cm|A\.?D|C\.?E|people|(?!was|has|this)[a-z]{2,}s)\b")
    )
    return None if is_range else _in_groups(match)


def _code(match: Match) -> str | None:
    labels = r"(?i:\b(?:zip|code|pin|ext\.?|extension|isbn)(?: is|:)?) "
    return _in_groups(match) if follows(match, labels) else None


def _dotted(match: Match) -> str | None:
    parts = match[2].split(".")
    is_version = match[1] or follows(match, _VERSIONED)
    if not is_version and len(parts) == 4 and all(len(part) <= 3 for part in parts):
        port = f" colon {digits(match[3])}" if match[3] else ""
        return " dot ".join(map(digits, parts)) + port
    if match[3] or not (is_version or len(parts) > 2):
        return None
    said = " point ".join(part if part == "x" else number(part) for part in parts)
    return f"version {said}" if match[1] and not follows(match, "(?i:version) ") else said


RULES: Rules = [
    (rf"(?i:\b(?:https?://|www\.)){_PATH}", _address),
    (r"(?<![\w.+-])(?:mailto:)?[\w.+-]+@[\w-]+(?:\.[\w-]+)+", _address),
    (rf"(?<![\w./-])[\w/-]+(?:\.[\w-]+)*\.{_ENDINGS}\b(?::\d+)?(?:[/?](?:{_PATH})|/)?", _address),
    (r"(?<![^\s(])(?:~?(?:/[\w.-]*\w){2,}|[A-Z]:(?:\\[\w.-]*\w)+)", _address),
    (r"(?<![^\s(])\.(?=[A-Za-z]{2})", "dot"),
]

CODE_RULES: Rules = [
    (r"(?<![\w+])\+\d{1,3}(?:[ .-]?\(\d{1,4}\))?(?:[ .-]?\d){4,12}(?!\d)", _long_phone),
    (rf"{START}(?:1[ .-])?(?:\(\d{{3}}\) ?|\d{{3}}[ .-])\d{{3}}[ .-]\d{{4}}{END}", _in_groups),
    (rf"{START}\(?0\d{{1,4}}\)?(?:[ -]\d{{2,8}}){{1,4}}{END}", _long_phone),
    (rf"{START}\d{{4}}(?: \d{{4}}){{3}}{END}", _in_groups),
    (rf"{START}\d+(?:-\d+){{2,}}{END}", _long_phone),
    (r"\b1-8\d\d(?=-[A-Z])", _in_groups),
    (rf"{START}\d{{3,}}(?:[ -]\d{{3,}})*{END}", _called),
    (rf"{START}\d{{3,}}(?:-\d+)*{END}", _code),
    (rf"{START}(?<![$£€])(\d{{3}})-(\d{{4}}){END}", _local_phone),
    (rf"{START}(v|V(?=\d+\.\d))?(\d+(?:\.(?:\d+|x\b))*)(:\d{{2,5}}\b)?", _dotted),
]
