"""The YAML, TOML or header lines at the top of a Markdown or text file."""

import re

import yaml

from omni_serve.batch.documents.document import SourceDocument

_FRONT_MATTER = re.compile(
    r"\A\s*(?:---|\+\+\+) *\n((?:#.*\n|\n)*[\w-]+ *[:=](?s:.){0,20000}?)\n(?:---|\.\.\.|\+\+\+) *$",
    re.MULTILINE,
)
_HEADER_LINES = re.compile(
    r"\A\s*(?=(?:.+\n){0,3}title: )"
    r"((?:(?:title|subtitle|authors?|lang|language|date): .{1,200}\n)+)",
    re.IGNORECASE,
)
"""Lines such as "Title: Salt" with no rules around them, as other audiobook tools take them."""
_PROSE = re.compile(r"\n\n(?:\w|[\"“])[^:=\n]*$", re.MULTILINE)
"""With prose between them, two rules only enclose a scene that opens like "Place: Paris"."""


def without_front_matter(text: str, document: SourceDocument) -> str:
    """Return the text less its front matter, from which `document` gets its title and the like."""
    front_matter = _FRONT_MATTER.match(text) or _HEADER_LINES.match(text)
    if not front_matter or _PROSE.search(front_matter[1]):
        return text
    document.title = _field(front_matter[1], "title")
    document.author = _field(front_matter[1], "author")
    document.language = _field(front_matter[1], "lang(?:uage)?")
    document.skipped["front matter"] += 1
    blank_lines = "\n" * front_matter[0].count("\n")  # These keep the line numbers of errors right.
    return blank_lines + text[front_matter.end() :]


def _field(front_matter: str, key: str) -> str | None:
    """Parse one key alone, so that TOML, or a mistake in another key, does no harm."""
    pattern = rf"^{key}s? *[:=](.*(?:\n[ -].*)*)"
    found = re.search(pattern, front_matter, re.MULTILINE | re.IGNORECASE)
    if not found:
        return None
    try:
        values = yaml.load(found[1], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return found[1].strip()
    if not isinstance(values, list):
        values = [values]
    names = []
    for value in values:
        name = value.get("name") if isinstance(value, dict) else value
        if isinstance(name, str):
            names.append(name)
    return ", ".join(names) or found[1].strip()
