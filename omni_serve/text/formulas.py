"""Finds LaTeX formulas, and writes them in plain notation."""

import re
from collections.abc import Callable
from html.entities import html5

OPEN, CLOSE = "\x02", "\x03"
"""Around a formula in plain text, so that no rule for prose takes its `2m` for metres."""

_FORMULA = re.compile(
    r"\$\$([^$]+)\$\$|\\\((.+?)\\\)|\\\[(?![\w, -]+\\\])(.+?)\\\]|\\\[( .+? )\\\]"
    r"|(?<![\w$])\$(?P<inline>(?:\\.|[^$\\])+)\$(?!\$|(?!th\b|s\b)\w)"
    r"|(\\(?:[dt]?frac|sqrt|boxed)(?:\{(?:[^{}]|\{[^{}]*\})*\})+)"
)
_PROSE = re.compile(
    r"(?<!\S)(?:[A-Za-z]{3,}|or|to|is|of|in|vs)\b|[€£¥]|(?:[-/(,;:] ?|\b(?:US|AU|NZ|HK))\Z"
)
_DISPLAYED = re.compile(r"\s*(?:\$\$[^$]*|\\\[\s(?:(?!\\\]).)*)", re.DOTALL)
_BEGUN = re.compile(r"(?:(?<![^\s(*])\$\$?(?:[a-zA-Z\\(-]|\d+(?:[a-z^]| [-+=]))|\\\()[^$]*\Z")

# HTML names most of LaTeX's symbols as LaTeX does. These are the others.
_SYMBOLS = {"cdot": "×", "neq": "≠", "infty": "∞", "to": "→", "partial": "∂", "circ": "°"}
_SYMBOLS |= {"ldots": "…", "cdots": "…", "dots": "…", "sqrt": "√", "sim": "~", "mid": "|"}
_FUNCTIONS = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|lim|min|max|det|gcd|mod")
_LAYOUT = re.compile(
    r"\\(?:(?:begin|end|label|tag)\{[^{}]*\}|(?:left|right|[bB]igg?[lr]?|q?quad|displaystyle|limits"
    r"|boxed|math[a-z]+|boldsymbol)(?![a-zA-Z])|[,;:! ])|(?<!\\)&"
)
_ARGUMENT = r"\s*(\{[^{}]*\}|\w)"
_MAX_DEPTH = 4


def formula_at(text: str, at: int) -> re.Match[str] | None:
    """Its last group is the source. Two prices or two shell variables enclose no formula."""
    match = _FORMULA.match(text, at)
    if match and (source := match["inline"]) and "\\" not in source:
        is_padded = source != source.strip() and not re.fullmatch(r" .*[=^+<>].* | \w ", source)
        if is_padded or (_PROSE.search(source) and not re.match(r"[a-zA-Z].*[=^(]", source)):
            return None
    return match


def ends_in_formula(text: str, displayed: bool = False) -> bool:
    """Whether a formula seems to be open where `text` ends. A displayed one may span lines."""
    if _DISPLAYED.fullmatch(text):
        return True
    begun = None if displayed else _BEGUN.search(text)
    return begun is not None and begun[0].count("\\(") >= 2 * begun[0].count("\\)")


def notation(source: str, warn: Callable[[str], None]) -> str:
    r"""`\frac{\pi}{2}` is `π/2`."""

    def command(match: re.Match[str]) -> str:
        name = match[1]
        if name.endswith("frac"):
            return "\\frac"
        if name in ("hat", "bar", "vec", "dot", "tilde") or _FUNCTIONS.fullmatch(name):
            return f" {name} "
        if symbol := _SYMBOLS.get(name) or html5.get(f"{name};"):
            return symbol
        warn("a part of a formula that cannot be said was skipped")
        return " "

    text = _LAYOUT.sub(" ", source.replace("\\\\", ", ").replace("\\sqrt[3]", "∛"))
    text = re.sub(r"\\binom\{([^{}]*)\}", r" \1 choose ", text)
    text = re.sub(r"\\(?:text[a-z]*|operatorname)\{([^{}]*)\}", r" \1 ", text)
    text = re.sub(r"\\([a-zA-Z]+)", command, text.replace("{,}", ","))
    for _ in range(_MAX_DEPTH):
        text = re.sub(r"([_^√∛])(\{[^{}]*\})", lambda m: m[1] + _grouped(m[2]), text)
        text = re.sub(
            rf"\\frac{_ARGUMENT}{_ARGUMENT}", lambda m: f" {_grouped(m[1])}/{_grouped(m[2])} ", text
        )
    if "\\frac" in text:
        warn("a part of a formula that cannot be said was skipped")
    return " ".join(re.sub(r"\\frac|[\\{}]", " ", text).replace("^°", "°").split())


def _grouped(argument: str) -> str:
    inner = argument.strip("{} ")
    return inner if re.fullmatch(r"-?[\d.]+|.", inner) else f"({inner})"
