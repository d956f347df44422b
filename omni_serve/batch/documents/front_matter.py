"""The YAML or TOML at the top of a Markdown or text file."""

import re

import yaml

from omni_serve.batch.documents.draft import Draft

_FRONT_MATTER = re.compile(
    r"\A\s*(?:---|\+\+\+) *\n((?:#.*\n|\n)*[\w-]+ *[:=](?s:.){0,20000}?)\n(?:---|\.\.\.|\+\+\+) *$",
    re.MULTILINE,
)
_PROSE = re.compile(r"\n\n(?:\w|[\"“])[^:=\n]*$", re.MULTILINE)
"""Then the two rules only enclose a scene that opens with a line such as "Place: Paris"."""


def without_front_matter(text: str, draft: Draft) -> str:
    if not (front := _FRONT_MATTER.match(text)) or _PROSE.search(front[1]):
        return text
    draft.title, draft.author = (_field(front[1], key) for key in ("title", "author"))
    draft.skipped["front matter"] += 1
    return "\n" * front[0].count("\n") + text[front.end() :]  # an error names a line


def _field(front: str, key: str) -> str | None:
    """One key is parsed alone, so that TOML, or a mistake in another key, does no harm."""
    found = re.search(rf"^{key}s? *[:=](.*(?:\n[ -].*)*)", front, re.MULTILINE | re.IGNORECASE)
    if not found:
        return None
    try:
        value = yaml.load(found[1], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        value = None
    values = value if isinstance(value, list) else [value]
    names = [item.get("name") if isinstance(item, dict) else item for item in values]
    return ", ".join(name for name in names if isinstance(name, str)) or found[1].strip()
