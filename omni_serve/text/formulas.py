"""Finds LaTeX formulas, and writes them in plain notation."""

import re
from collections.abc import Callable
from html.entities import html5

OPEN = "\x02"
CLOSE = "\x03"
"""These enclose a formula in plain text, so that no rule for prose takes its `2m` for metres."""

_FORMULA = re.compile(
    r"\$\$([^$]+)\$\$|\\\((.+?)\\\)|\\\[(?![\w, -]+\\\])(.+?)\\\]|\\\[( .+? )\\\]"
    r"|(?<![\w$])\$(?P<inline>(?:\\.|[^$\\])+)\$(?!\$|(?!th\b|s\b)\w)"
    r"|(\\(?:[dt]?frac|sqrt|boxed)(?:\{(?:[^{}]|\{[^{}]*\})*\})+)"
)
_PROSE = re.compile(
    r"(?<!\S)(?:[A-Za-z]{3,}|or|to|is|of|in|vs)\b|[€£¥]|(?:[-/(,;:] ?|\b(?:US|AU|NZ|HK))\Z"
)
_TWO_PRICES = re.compile(r"\d[\d.,]* (?:[^\W\d]{1,2} [^=^+<>*/_]+|\(?(?:[ACRS]|CA|MX|NT))")
"""An amount, and then any language's short word and no operator, or a currency such as R$."""
_DISPLAYED = re.compile(r"\s*(?:\$\$[^$]*|\\\[\s(?:(?!\\\]).)*)", re.DOTALL)
_BEGUN = re.compile(r"(?:(?<![^\s(*])\$\$?(?:[a-zA-Z\\(-]|\d+(?:[a-z^]| [-+=]))|\\\()[^$]*\Z")

# HTML names most of LaTeX's symbols as LaTeX does. These are the others.
_SYMBOLS = {
    "cdot": "×",
    "neq": "≠",
    "infty": "∞",
    "to": "→",
    "partial": "∂",
    "circ": "°",
    "ldots": "…",
    "cdots": "…",
    "dots": "…",
    "sqrt": "√",
    "sim": "~",
    "mid": "|",
}
_FUNCTIONS = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|lim|min|max|det|gcd|mod")
_LAYOUT = re.compile(
    r"\\(?:(?:begin|end|label|tag)\{[^{}]*\}|(?:left|right|[bB]igg?[lr]?|q?quad|displaystyle|limits"
    r"|boxed|math[a-z]+|boldsymbol)(?![a-zA-Z])|[,;:! ])|(?<!\\)&"
)
_ARGUMENT = r"\s*(\{[^{}]*\}|\w)"
_FRACTION = re.compile(rf"\\frac{_ARGUMENT}{_ARGUMENT}")
_SCRIPT_OR_ROOT = re.compile(r"([_^√∛])(\{[^{}]*\})")
_MAX_DEPTH = 4
_SKIPPED = "a part of a formula that cannot be said was skipped"


def formula_at(text: str, start: int) -> re.Match[str] | None:
    """Match a formula at `start`. The last group of the match is its LaTeX."""
    match = _FORMULA.match(text, start)
    if match and match["inline"] and _is_prose(match["inline"]):
        return None
    return match


def ends_in_formula(text: str, displayed: bool = False) -> bool:
    """Whether a formula seems to be open where `text` ends. With `displayed`, not an inline one."""
    if _DISPLAYED.fullmatch(text):
        return True
    if displayed:
        return False
    begun = _BEGUN.search(text)
    return begun is not None and begun[0].count("\\(") >= 2 * begun[0].count("\\)")


def notation(latex: str, warn: Callable[[str], None]) -> str:
    r"""Return a formula in plain notation: `\frac{\pi}{2}` becomes `π/2`."""

    def replace_command(match: re.Match[str]) -> str:
        name = match[1]
        if name.endswith("frac"):
            return "\\frac"
        if name in ("hat", "bar", "vec", "dot", "tilde") or _FUNCTIONS.fullmatch(name):
            return f" {name} "
        symbol = _SYMBOLS.get(name) or html5.get(f"{name};")
        if symbol is None:
            warn(_SKIPPED)
            return " "
        return symbol

    text = latex.replace("\\\\", ", ").replace("\\sqrt[3]", "∛")
    text = _LAYOUT.sub(" ", text)
    text = re.sub(r"\\binom\{([^{}]*)\}", r" \1 choose ", text)
    text = re.sub(r"\\(?:text[a-z]*|operatorname)\{([^{}]*)\}", r" \1 ", text)
    text = text.replace("{,}", ",")
    text = re.sub(r"\\([a-zA-Z]+)", replace_command, text)
    for _ in range(_MAX_DEPTH):  # Each round resolves the innermost braces.
        text = _SCRIPT_OR_ROOT.sub(lambda match: match[1] + _grouped(match[2]), text)
        text = _FRACTION.sub(lambda match: f" {_grouped(match[1])}/{_grouped(match[2])} ", text)
    if "\\frac" in text:
        warn(_SKIPPED)
    text = re.sub(r"\\frac|[\\{}]", " ", text).replace("^°", "°")
    return " ".join(text.split())


def _is_prose(between_dollars: str) -> bool:
    """Whether two dollar signs are those of two prices or two shell variables."""
    if "\\" in between_dollars:
        return False
    if _TWO_PRICES.fullmatch(between_dollars):
        return True
    is_padded = between_dollars != between_dollars.strip()
    if is_padded and not re.fullmatch(r" .*[=^+<>].* | \w ", between_dollars):
        return True
    is_equation = re.match(r"[a-zA-Z].*[=^(]", between_dollars)
    return not is_equation and _PROSE.search(between_dollars) is not None


def _grouped(argument: str) -> str:
    """Return a LaTeX argument without its braces, and in brackets unless it is a single term."""
    content = argument.strip("{} ")
    if re.fullmatch(r"-?[\d.]+|.", content):
        return content
    return f"({content})"
