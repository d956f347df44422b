"""Markdown, with front matter, tables and footnotes."""

import html
import re
from typing import Any

import yaml
from lxml.html.defs import tags as HTML_TAGS
from markdown_it import MarkdownIt
from mdit_py_plugins.footnote import footnote_plugin

from omni_serve.documents.draft import Draft
from omni_serve.documents.html import Walker, parse

_FRONT_MATTER = re.compile(
    r"\A\s*(?:---|\+\+\+) *\n((?:#.*\n|\n)*[\w-]+ *[:=](?s:.){0,20000}?)\n(?:---|\.\.\.|\+\+\+) *$",
    re.MULTILINE,
)
_PANDOC = re.compile(r"^:::.*|^\\(?:newpage|pagebreak) *$|(?<= )\{[#.-][^{}\n]*\} *$", re.MULTILINE)
"""Its fenced divisions, page breaks and attributes."""
_TILDES = re.compile(r"(?<=\n\n)~{3,} *(?=\n\n)")
"""A scene break, which would otherwise open a code block and hide the scene."""
_HTML_FOR = {
    "footnote_ref": '<a role="doc-noteref"></a>',
    "footnote_reference_open": '<aside role="doc-footnote">',
    "footnote_reference_close": "</aside>",
}


def read_markdown(text: str, draft: Draft) -> None:
    if front := _FRONT_MATTER.match(text):
        draft.title, draft.author = (_field(front[1], key) for key in ("title", "author"))
        draft.skipped["front matter"] += 1
        text = text[front.end() :]
    # Authors indent prose far more often than code.
    parser = MarkdownIt("commonmark", {"maxNesting": 100}).disable("code")
    parser.enable(["table", "strikethrough"])
    parser.use(footnote_plugin, move_to_end=False, always_match_refs=True)
    for rule in _HTML_FOR:
        parser.add_render_rule(rule, lambda _, tokens, at, *rest: _HTML_FOR[tokens[at].type])
    parser.add_render_rule("html_inline", _inline_html)
    text = re.sub(r"\\(?=\[(?:pause|voice):)", r"\\\\", text)  # the talker's reader needs it too
    page = parser.render(_TILDES.sub("***", _PANDOC.sub("", text)))
    draft.skipped["comments"] += page.count("<!--")
    Walker(draft).read(parse(f"<body>{page}", draft))


def _inline_html(_: Any, tokens: list[Any], at: int, *rest: Any) -> str:
    """What only looks like HTML, such as <Enter> or SSML, stays text."""
    tag = re.match(r"</?([\w-]+)", source := tokens[at].content)
    return html.escape(source) if tag and tag[1] not in HTML_TAGS else source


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
