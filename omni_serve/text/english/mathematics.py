"""The rule for formulas, in which every letter is a variable and every sign an operator."""

import re

from omni_serve.text.english.numbers import NAMED_POWERS, fraction
from omni_serve.text.english.patterns import NUMBER
from omni_serve.text.english.spelling import SYMBOLS, letters, number
from omni_serve.text.formulas import CLOSE, OPEN
from omni_serve.text.patterns import Match, rule, table

_OPERATORS = SYMBOLS | table(
    "-=minus, /=over, <=less than, >=greater than, ^=to the power of, _=sub, !=factorial,"
    "' ′=prime, ∑=the sum, ∏=the product, ∫=the integral, ∂=partial, ∇=del, |=bar, *=times, :=to,"
    "~=approximately, ¬=not, sin=sine, cos=cosine, tan=tangent, ln=natural log, lim=the limit"
)
_TOKEN = re.compile(
    # A fraction such as "3/4" or "1 3/4", unless it is part of an exponent or a subscript:
    r"(?P<whole>(?<![\d.^_])\d{1,3} )?(?<![\^_])"
    r"(?P<top>\d{1,4})/(?P<bottom>\d{1,4})(?![\d^]|\.\d)"
    rf"|(?P<number>{NUMBER})"
    r"|\^(?P<power>[23])(?!\d|\.\d)"  # a square or a cube
    r"|(?P<letters>[A-Za-z]+)"
    r"|[<>!]=|\S"  # an operator
)
_WORD = re.compile(r"(?=.*[aeiouy])(?!abc|xyz)[A-Za-z][a-z]{2,}|if|or|of|is|to|in|cm|km|kg")
"""Tells a word from a product of variables: it has three letters and a vowel, or is listed here."""

# These substitutions put into words what the layout of a formula implies.
_IMPLIED_WORDS = [
    # "f(x)" is "f of x".
    (r"(?<![A-Za-z])([fghpP]|sin|cos|tan|log|ln) ?\(", r"\1 of ("),
    # "2(x+1)" is a product.
    (r"(?<=[\d)])\(", "×("),
    # "∑_(i=1)^n" has limits.
    (r"([∑∏∫]) ?_(\([^()]*\)|\w+)\^(\([^()]*\)|\d+|\S)", r"\1 from \2 to \3 of "),
    (r"lim ?_(\([^()]*\))", r"lim for \1 of "),
    # Only a pause tells "(a+b)/c" from "a+b/c".
    (r"\)(?=[/^])", "),"),
]


def _say_token(token: Match) -> str:
    text = token[0]
    if token["top"]:
        return fraction(token["whole"], int(token["top"]), int(token["bottom"]))
    if token["number"]:
        return number(text)
    if token["power"]:
        return NAMED_POWERS[token["power"]]
    if text in _OPERATORS:
        return _OPERATORS[text]
    if token["letters"] and not _WORD.fullmatch(text):
        # espeak spells every single letter by itself, except for the article "a".
        return re.sub("[aA]", letters("a"), " ".join(text))
    if text in "()[]":
        return ""
    return text


@rule(f"{OPEN}(?P<formula>[^{CLOSE}]*){CLOSE}")
def _formula(match: Match) -> str:
    """Reads a formula that an earlier step has put between the marks `OPEN` and `CLOSE`."""
    text = match["formula"]
    for pattern, template in _IMPLIED_WORDS:
        text = re.sub(pattern, template, text)
    words = [_say_token(token) for token in _TOKEN.finditer(text)]
    spoken = " ".join(word for word in words if word)
    return re.sub(r" (?=[,.;])", "", spoken)


RULES = [_formula]
