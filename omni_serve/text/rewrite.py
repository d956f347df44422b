"""Substitutions that remember which written word each spoken word came from."""

import re
from collections.abc import Callable, Iterable

from omni_serve.text import formulas

Replacement = str | Callable[[re.Match[str]], str | None]
"""A template, or a function that may decline a match by returning None."""
Rule = tuple[re.Pattern[str], Replacement]
NUMERIC = "(?#numeric)"
"""Marks a pattern that needs a number. Most sentences have none, and are spared those rules."""
_NUMBER = re.compile(r"[\d¼-¾⅐-⅞]")
_UNMARKED = str.maketrans("", "", formulas.OPEN + formulas.CLOSE)


def rewrite(words: list[str], rules: Iterable[Rule]) -> list[tuple[str, str]]:
    """Each word with what the rules, applied in turn to the whole text, made of it."""
    if not words:
        return []
    text = " ".join(words)
    owners = [index for index, word in enumerate(words) for _ in range(len(word) + 1)]
    searched, has_number = "", False
    for rule in rules:
        if text is not searched:
            searched, has_number = text, _NUMBER.search(text) is not None
        if has_number or NUMERIC not in rule[0].pattern:
            text, owners = _apply(rule, text, owners)
    spoken: list[list[str]] = [[] for _ in words]
    for match in re.finditer(r"\S+", text):
        spoken[owners[match.start()]].append(match[0])
    return [
        (word.translate(_UNMARKED), " ".join(said).translate(_UNMARKED))
        for word, said in zip(words, spoken, strict=True)
    ]


def _apply(rule: Rule, text: str, owners: list[int]) -> tuple[str, list[int]]:
    pattern, replacement = rule
    parts: list[str] = []
    new_owners: list[int] = []
    done = 0
    for match in pattern.finditer(text):
        said = match.expand(replacement) if isinstance(replacement, str) else replacement(match)
        if said is None:
            continue
        start, end = match.span()
        # "B12" becomes two words, not "Btwelve".
        if text[start - 1 : start].isalnum() and said[:1].isalnum():
            said = " " + said
        if text[end : end + 1].isalnum():
            said += " "
        parts += [text[done:start], said]
        new_owners += owners[done:start] + _share(said, owners[start], owners[end - 1])
        done = end
    if not parts:
        return text, owners
    return "".join(parts) + text[done:], new_owners + owners[done:]


def _share(said: str, first: int, last: int) -> list[int]:
    """An owner for each character. Later written words get one word each, the first the rest."""
    words = re.findall(r"\s*\S+\s*|\s+", said)
    surplus = max(0, len(words) - (last - first + 1))
    return [first + max(0, index - surplus) for index, word in enumerate(words) for _ in word]
