"""Markdown, with tables and footnotes."""

import html
import re
from typing import Any

from lxml.html import defs
from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.footnote import footnote_plugin

from omni_serve.batch.documents.draft import Draft
from omni_serve.batch.documents.html import Walker, parse
from omni_serve.errors import ConfigError

_PANDOC = re.compile(
    r"^:::.*|^\\(?:newpage|pagebreak) *$|(?<= )\{[#.-][^{}\n]*\} *$"
    r"|(?<=[\])])\{(?:[#.][a-z]|(?:width|height)=)[^{}\n]*\}",
    re.MULTILINE,
)
"""Its fenced divisions, page breaks and attributes."""
_TILDES = re.compile(r"(?<=\n\n)~{3,} *(?=\n\n)")
"""A scene break, which would otherwise open a code block and hide the scene."""
_OPENING = re.compile(r"^( *)(<([\w-]+)(?: [^<>\n]*)?(?<!/)>)", re.MULTILINE)
_NEED_NO_END = {*defs.empty_tags, "p", "li", "dt", "dd", "tr", "td", "th"}
_SPEAKER = re.compile(r"^(?=\[[^\[\]\n^]+\]: *(?:(?!\w[.:]\w)[^\s/#<])+(?:\s|$))", re.MULTILINE)
"""As in "[Ann]: Yes.", which would define a link and vanish."""
_HTML_FOR = {
    "footnote_ref": '<a role="doc-noteref"></a>',
    "footnote_reference_open": '<aside role="doc-footnote">',
    "footnote_reference_close": "</aside>",
}


def read_markdown(text: str, draft: Draft) -> None:
    closed = set(re.findall(r"</([\w-]+)", text))

    def is_element(name: str) -> bool:
        """One that never ends, as in "set the <title>", would take the rest of the book."""
        return name in closed or name.lower() in _NEED_NO_END

    def inline_html(_: Any, tokens: list[Token], at: int, *rest: Any) -> str:
        """What only looks like HTML, such as <Enter> or SSML, stays text."""
        tag = re.match(r"</?([\w-]+)", source := tokens[at].content)
        is_html = not tag or (tag[1] in defs.tags and (is_element(tag[1]) or source[-2] == "/"))
        return source if is_html else html.escape(source)

    # Authors indent prose far more often than code.
    parser = MarkdownIt("commonmark", {"maxNesting": 100}).disable("code")
    parser.enable(["table", "strikethrough"])
    parser.use(footnote_plugin, move_to_end=False, always_match_refs=True)
    for rule in _HTML_FOR:
        parser.add_render_rule(rule, lambda _, tokens, at, *rest: _HTML_FOR[tokens[at].type])
    parser.add_render_rule("html_inline", inline_html)
    text = re.sub(r"\\(?=\[(?:pause|voice):)", r"\\\\", text)  # the talker's reader needs it too
    text = _OPENING.sub(lambda m: m[0] if is_element(m[3]) else f"{m[1]}\\{m[2]}", text)
    tokens = parser.parse(_SPEAKER.sub(r"\\", _TILDES.sub("***", _PANDOC.sub("", text))))
    if tokens and (last := tokens[-1]).map and _never_ends(last, *last.map):
        what = "code block" if last.type == "fence" else "comment"
        raise ConfigError(f"{draft.path}:{last.map[0] + 1}: this {what} never ends. Close it")
    page = parser.renderer.render(tokens, parser.options, {})
    draft.skipped["comments"] += page.count("<!--")
    Walker(draft).read(parse(f"<body>{page}", draft))


def _never_ends(token: Token, start: int, end: int) -> bool:
    if token.type == "fence":
        return len(token.content.removesuffix("\n").split("\n")) == end - start - 1 > 1
    return token.content.lstrip().startswith("<!--") and "-->" not in token.content
