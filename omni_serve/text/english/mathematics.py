"""Formulas, in which every letter is a variable and every sign an operator."""

import re

from omni_serve.text.english.numbers import fraction
from omni_serve.text.english.spelling import NUMBER, SYMBOLS, Match, Rules, letters, number, table
from omni_serve.text.formulas import CLOSE, OPEN

_OPERATORS = SYMBOLS | table(
    "-=minus, /=over, <=less than, >=greater than, ^=to the power of, _=sub, !=factorial,"
    "' ′=prime, ∑=the sum, ∏=the product, ∫=the integral, ∂=partial, ∇=del, |=bar, *=times, :=to,"
    "~=approximately, ¬=not, sin=sine, cos=cosine, tan=tangent, ln=natural log, lim=the limit"
)
_TERM = re.compile(
    r"(?P<whole>(?<![\d.^_])\d{1,3} )?(?<![\^_])"
    r"(?P<top>\d{1,4})/(?P<bottom>\d{1,4})(?![\d^]|\.\d)"
    rf"|(?P<number>{NUMBER})|\^(?P<power>[23])(?!\d|\.\d)|(?P<word>[A-Za-z]+)|[<>!]=|\S"
)
_WORDS = re.compile(r"(?=.*[aeiouy])(?!abc|xyz)[A-Za-z][a-z]{2,}|if|or|of|is|to|in|cm|km|kg")


def _term(match: Match) -> str:
    if match["top"]:
        return fraction(match["whole"], int(match["top"]), int(match["bottom"]))
    if match["number"]:
        return number(match[0])
    if match["power"]:
        return "squared" if match["power"] == "2" else "cubed"
    if match[0] in _OPERATORS:
        return _OPERATORS[match[0]]
    if match["word"] and not _WORDS.fullmatch(match[0]):
        return " ".join(letters(char) if char in "aA" else char for char in match[0])
    return "" if match[0] in "()[]" else match[0]


def _formula(match: Match) -> str:
    text = re.sub(r"(?<![A-Za-z])([fghpP]|sin|cos|tan|log|ln) ?\(", r"\1 of (", match[1])
    text = re.sub(r"(?<=[\d)])\(", "×(", text)
    text = re.sub(r"([∑∏∫]) ?_(\([^()]*\)|\w+)\^(\([^()]*\)|\d+|\S)", r"\1 from \2 to \3 of ", text)
    text = re.sub(r"lim ?_(\([^()]*\))", r"lim for \1 of ", text)
    text = re.sub(r"\)(?=[/^])", "),", text)  # only a pause tells (a+b)/c from a+b/c
    said = " ".join(filter(None, map(_term, _TERM.finditer(text))))
    return re.sub(r" (?=[,.;])", "", said)


RULES: Rules = [(f"{OPEN}([^{CLOSE}]*){CLOSE}", _formula)]
