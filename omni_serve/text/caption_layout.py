"""Breaks a text into the lines and cues of captions, by the width that it takes on a screen."""

import unicodedata
from itertools import accumulate

import regex

LINE_COLUMNS = 42
CUE_COLUMNS = 74
"""Two lines, with room for an uneven break."""

_UNSPACED = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
    r"\u3001-\u303f\u30fc\uff01-\uff0f\uff1a-\uff20]"
)
_OPENS = r"[\p{Ps}\p{Pi}เ-ไເ-ໄ]"
_CLOSES = r"[\p{Pe}\p{Pf}、。，．！？：；,.!?:;…・ー々ぁぃぅぇぉっゃゅょァィゥェォッャュョะาๆ]"
_UNIT = regex.compile(
    rf"(?:{_OPENS}{{0,3}}(?={_UNSPACED})\X{_CLOSES}{{0,4}}"
    rf"|(?:(?!{_UNSPACED})[^ ])+{_CLOSES}{{0,4}}) ?"
)
"""What stays on one line: a word, or a letter of a script without spaces, with its punctuation."""
_GRAPHEME = regex.compile(r"\X")
_ENDS_CLAUSE = regex.compile(r"[\p{Terminal_Punctuation}…—]\p{P}* ?$")
_CLAUSE_BONUS_COLUMNS = 14
"""A cue may be this far from its even share of the text, to end with a clause."""
_WIDE_UNSPACED = regex.compile(rf"(?={_UNSPACED})[\p{{ea=W}}\p{{ea=F}}]")


def display_width(text: str) -> int:
    """The columns that a text takes: two for a Chinese character, and none for an accent."""
    width = 0
    for char in text:
        if unicodedata.category(char) not in ("Mn", "Me", "Cf"):
            width += 1 + (unicodedata.east_asian_width(char) in "WF")
    return width


def join_words(words: list[str]) -> str:
    """Put spaces between words, except between those of Chinese and Japanese."""
    text = ""
    for word in words:
        if text and not (_WIDE_UNSPACED.match(text[-1]) and _WIDE_UNSPACED.match(word)):
            text += " "
        text += word
    return text


def lay_out(text: str) -> list[list[str]]:
    """Return the cues of a text that has only single spaces. Each is one or two lines.

    A line keeps the space that follows it, so that all the lines add up to the text.
    """
    units = _units(text)
    widths = [display_width(unit) for unit in units]
    columns_left = sum(widths)
    cues = []
    start = 0
    while start < len(units):
        line_end = _end_of_line(units, widths, start)
        end = _end_of_line(units, widths, line_end)
        if end < len(units):
            end = start + _even_cut(units[start:end], widths[start:end], columns_left)
            line_end = min(line_end, end)
        lines = ["".join(units[start:line_end]), "".join(units[line_end:end])]
        cues.append([line for line in lines if line])
        columns_left -= sum(widths[start:end])
        start = end
    return cues


def _units(text: str) -> list[str]:
    """A word that is wider than a line, such as a long address, may break anywhere."""
    units = []
    for unit in _UNIT.findall(text):
        if display_width(unit.rstrip(" ")) <= LINE_COLUMNS:
            units.append(unit)
            continue
        units += _GRAPHEME.findall(unit.rstrip(" "))
        if unit.endswith(" "):
            units[-1] += " "
    return units


def _end_of_line(units: list[str], widths: list[int], start: int) -> int:
    columns = 0
    for index in range(start, len(units)):
        columns += widths[index]
        if index > start and columns - units[index].endswith(" ") > LINE_COLUMNS:
            return index
    return len(units)


def _even_cut(units: list[str], widths: list[int], columns_left: int) -> int:
    """How many of the units that fit to put in a cue, so that the last cue is no lone word."""
    num_cues = max(2, -(-columns_left // CUE_COLUMNS))
    share = columns_left / num_cues
    costs = [
        abs(columns - share) - _CLAUSE_BONUS_COLUMNS * bool(_ENDS_CLAUSE.search(unit))
        for unit, columns in zip(units, accumulate(widths), strict=True)
    ]
    return 1 + costs.index(min(costs))
