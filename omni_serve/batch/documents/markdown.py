"""Reads a Markdown document, with tables and footnotes, by way of HTML."""

import html
import re

from lxml.html import defs
from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.footnote import footnote_plugin

from omni_serve.batch.documents.css import PageStyles
from omni_serve.batch.documents.document import MAX_LINES, SourceDocument
from omni_serve.batch.documents.html import HtmlWalker
from omni_serve.batch.documents.html_tree import parse
from omni_serve.text.blocks import is_underline

_PANDOC_MARKUP = re.compile(
    r"^:::.*|^\\(?:newpage|pagebreak) *$|(?<= )\{[#.-][^{}\n]*\} *$"
    r"|(?<=[\])])\{(?:[#.][a-z]|(?:width|height)=)[^{}\n]*\}",
    re.MULTILINE,
)
"""Pandoc's fenced divisions, page breaks and attributes."""
_SCENE_BREAK = re.compile(r"(?<=\n\n)~{3,} *(?=\n\n)")
_FENCE_LINE = re.compile(
    r"(?P<indent>[ \t>]*+(?:[-*+] +|\d+[.)] +)?)(?P<fence>`{3,}+(?!.*`)|~{3,}+)(?P<info>.*)"
)
_RAW_HTML_CLOSINGS = {"<!--": "-->", "<?": "?>", "<![CDATA[": "]]>"}
_ELEMENT_AT_LINE_START = re.compile(r"^( *)(<([\w-]+)(?: [^<>\n]*)?(?<!/)>)", re.MULTILINE)
_NEED_NO_END_TAG = {*defs.empty_tags, "p", "li", "dt", "dd", "tr", "td", "th"}
_SPEAKER = re.compile(r"^(?=\[[^\[\]\n^]+\]: *(?:(?!\w[.:]\w)[^\s/#<])+(?:\s|$))", re.MULTILINE)
"""The start of a line such as "[Ann]: Yes.", which would define a link and vanish."""
_ESCAPED_TAG = re.compile(r"\\(?=\[(?:pause|voice):)")
_START_OF_BLOCK = re.compile(
    r"\n[^\S\n]*+(?:\n\s*+\S?|[-*+] |\d{1,9}[.)] |#{1,6} |\||>[^\S\n]*+$)", re.MULTILINE
)
_INLINE_PART = re.compile(r"(?s).{1,10000}\Z|.{5000,10000}(?<=[.!?] )|.{5000,10000}(?<= )|.{10000}")
"""The parser's time grows with the square of a paragraph's length, so a huge one goes in parts."""
_FOOTNOTE_HTML = {
    "footnote_ref": '<a role="doc-noteref"></a>',
    "footnote_reference_open": '<aside role="doc-footnote">',
    "footnote_reference_close": "</aside>",
}


def read_markdown(text: str, document: SourceDocument) -> None:
    """Add the text's blocks to `document`. What only looks like markup loses no text."""
    num_lines_and_signs = sum(map(text.count, "\n|*_[<>`"))
    document.check_count(num_lines_and_signs, MAX_LINES, "lines and signs of Markdown")
    document.check_paragraphs(_START_OF_BLOCK.finditer(text))

    # An element that never ends, as in "set the <title>", would take the rest of the book.
    complete_elements = set(re.findall(r"</([\w-]+)", text))

    def is_element(name: str) -> bool:
        return name in complete_elements or name.lower() in _NEED_NO_END_TAG

    def escape_unless_element(match: re.Match[str]) -> str:
        indent, tag, name = match.groups()
        if is_element(name):
            return match[0]
        return f"{indent}\\{tag}"

    def render_inline_html(renderer: object, tokens: list[Token], index: int, *_: object) -> str:
        source = tokens[index].content
        tag = re.match(r"</?([\w-]+)", source)
        if not tag or (tag[1] in defs.tags and (is_element(tag[1]) or source.endswith("/>"))):
            return source
        return html.escape(source)  # It only looks like HTML, as <Enter> and SSML do.

    text = _ESCAPED_TAG.sub(r"\\\\", text)  # The backslash is meant for the tag parser.
    text = _ELEMENT_AT_LINE_START.sub(escape_unless_element, text)
    text = _PANDOC_MARKUP.sub("", text)
    text = _without_false_fences(_SCENE_BREAK.sub("***", text))
    text = _without_unclosed_raw_html(text)
    text = _SPEAKER.sub(r"\\", text)

    parser = MarkdownIt("commonmark", {"maxNesting": 100})
    parser.disable("code")  # Authors indent prose far more often than code.
    parser.enable(["table", "strikethrough"])
    parser.use(footnote_plugin, move_to_end=False, always_match_refs=True)
    for token_type in _FOOTNOTE_HTML:
        parser.add_render_rule(token_type, _render_footnote)
    parser.add_render_rule("html_inline", render_inline_html)
    page = _render(text, parser)
    document.skipped["comments"] += page.count("<!--")
    root = parse(f"<body>{page}", document)
    PageStyles().apply(root)
    HtmlWalker(document).read(root)


def _render(text: str, parser: MarkdownIt) -> str:
    """Render a paragraph at a time, so that the tokens of all words are never held at once."""
    environment: dict[str, object] = {}
    tokens: list[Token] = []
    parser.block.parse(text, parser, environment, tokens)
    for token in tokens:
        if token.type == "inline":
            parts = _INLINE_PART.findall(token.content)
            token.content = "".join(parser.renderInline(part, environment) for part in parts)
            token.type = "html_block"
    return parser.renderer.render(tokens, parser.options, environment)


def _render_footnote(renderer: object, tokens: list[Token], index: int, *_: object) -> str:
    return _FOOTNOTE_HTML[tokens[index].type]


def _without_false_fences(text: str) -> str:
    """Replace the lines that CommonMark would take for fences, but that open no block of code.

    Tildes under a title become a heading's underline, and tildes that end a paragraph a rule.
    A fence that is never closed is removed.
    """
    lines = text.split("\n")
    matches = map(_FENCE_LINE.fullmatch, lines)
    fences = {number: match for number, match in enumerate(matches) if match}
    closable = _closable_fences(fences)
    open_fence = None
    for number, match in fences.items():
        indent, fence, info = match.groups()
        is_bare = not info.strip()
        if open_fence:
            if is_bare and fence.startswith(open_fence):
                open_fence = None
            continue
        above = "".join(lines[number - 1 : number]).strip()
        below = "".join(lines[number + 1 : number + 2]).strip()
        is_bare_tildes = is_bare and fence[0] == "~"
        if is_bare_tildes and number - 1 not in fences and is_underline(fence, above):
            lines[number] = f"{indent}---"
        elif is_bare_tildes and not below:
            lines[number] = f"{indent}***"
        elif number in closable:
            open_fence = fence
        else:
            lines[number] = indent + info.strip("~ ")
    return "\n".join(lines)


def _closable_fences(fences: dict[int, re.Match[str]]) -> set[int]:
    """Return the numbers of the fence lines that a later line could close."""
    closable = set()
    longest_later = {"`": 0, "~": 0}
    for number, match in reversed(fences.items()):
        fence = match["fence"]
        if len(fence) <= longest_later[fence[0]]:
            closable.add(number)
        elif not match["info"].strip():
            longest_later[fence[0]] = len(fence)
    return closable


def _without_unclosed_raw_html(text: str) -> str:
    """Remove the opening of a comment or the like that would run to the end of the document."""
    for opening, closing in _RAW_HTML_CLOSINGS.items():
        closed, last_closing, rest = text.rpartition(closing)
        rest = re.sub(rf"(?m)^([ \t>]*){re.escape(opening)}", r"\1", rest)
        text = closed + last_closing + rest
    return text
