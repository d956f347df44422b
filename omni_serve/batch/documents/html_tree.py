"""Parses HTML into a tree of bounded depth, however many of its tags are left open."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias
from urllib.parse import unquote

from lxml import etree

from omni_serve.batch.documents.document import MAX_HTML_TAGS, SourceDocument
from omni_serve.errors import ConfigError
from omni_serve.text.characters import TERMINAL_COLOUR

Element: TypeAlias = etree._Element

MAX_OPEN_TAGS = 50_000
"""The parser searches all the open tags for each end tag that has no start."""

HEADING_TAGS = ("h1", "h2", "h3", "h4", "h5", "h6")
BLOCK_TAGS = frozenset(
    {
        *HEADING_TAGS,
        *("p", "div", "blockquote", "pre", "address", "center", "hr", "body", "hgroup"),
        *("li", "ol", "ul", "dl", "dd", "dt", "table", "tr", "td", "th", "caption"),
        *("section", "article", "main", "aside", "header", "footer", "nav", "form"),
        *("figure", "details", "summary"),
    }
)
_FORMATTING_TAGS = frozenset(
    {"font", "b", "i", "u", "s", "em", "strong", "small", "big", "tt", "nobr", "span", "a"}
)
_ENDED_BY = {"p": BLOCK_TAGS, "li": {"li"}, "dd": {"dd", "dt"}, "dt": {"dd", "dt"}}
"""The tags at which a browser ends an element that has no end tag."""
_MAX_BLOCK_DEPTH = 150
_MAX_INLINE_DEPTH = 200
_DEPTH_AFTER_CLOSING = 100

_DOCTYPE_WITH_ENTITIES = re.compile(r"<!DOCTYPE[^\[>]{0,500}+\[[^\]]{0,5000}+\]\s*>")
_END_OF_PAGE = re.compile(r"</(?:body|html)\s*>", re.IGNORECASE)
"""The parser drops what follows these, and a browser does not."""
_NAME = re.compile(r"[A-Za-z_][\w:.-]*")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_PARAGRAPH_TAG = r"(?:p|li|h[1-6]|div|tr|d[dt])[\s>]"
_PARAGRAPH_WITH_TEXT = re.compile(
    rf"<(?:(?={_PARAGRAPH_TAG})|br ?/?>\s*+<br)[^<>]*+>"
    rf"(?:\s|&nbsp;|<(?!{_PARAGRAPH_TAG})[^<>]*+>)*+[^<]",
    re.IGNORECASE,
)


def check_markup(pages: Iterable[str], document: SourceDocument) -> None:
    """Refuse a document that has too many tags or paragraphs, without parsing it."""

    def paragraphs() -> Iterable[re.Match[str]]:
        num_tags = 0
        for page in pages:
            num_tags += page.count("<")
            document.check_count(num_tags, MAX_HTML_TAGS, "tags")
            yield from _PARAGRAPH_WITH_TEXT.finditer(page)

    document.check_paragraphs(paragraphs())


def parse(text: str, document: SourceDocument) -> Element:
    """Parse a page. The parser expands no entities but HTML's own, and fetches nothing."""
    text = _DOCTYPE_WITH_ENTITIES.sub("", text, count=1)
    text = _END_OF_PAGE.sub("", text)
    # A comment that is never closed would hide the rest of the page.
    closed, last_closing, rest = text.rpartition("-->")
    text = closed + last_closing + rest.replace("<!--", "")

    builder = _PageBuilder(document)
    parser = etree.HTMLParser(encoding="utf-8", huge_tree=True, target=builder)
    root = etree.fromstring(text.encode() or b" ", parser)
    for error in parser.error_log.filter_from_fatals():
        raise ConfigError(f"cannot read {document.path}, at line {error.line}: {error.message}")
    etree.strip_elements(root, "script", "template", with_tail=False)
    return root


def text_of(element: Element) -> str:
    return " ".join("".join(element.itertext()).split())


def resolve_link(page: str, href: str) -> str:
    """Return where a link on `page` leads: a file's path, and perhaps "#" and an id."""
    path, hash_sign, anchor = map(unquote, href.partition("#"))
    if path:
        page = posixpath.normpath(posixpath.join(posixpath.dirname(page), path)).lstrip("/")
    return page + hash_sign + anchor


class _PageBuilder:
    """Builds the tree from the parser's events, and ends the elements that it leaves open.

    After `<p><font>` with no end tags, the parser puts the next paragraph inside this one, and so
    on to the end of the page. A browser ends each paragraph at the next.
    """

    def __init__(self, document: SourceDocument) -> None:
        self._document = document
        self._builder = etree.TreeBuilder(parser=etree.HTMLParser())
        self._open = [self._builder.start("page", {})]  # The parser may give no root, or several.
        self._open_in_parser: list[Element] = []

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        valid_attributes = {
            name: _NOT_XML.sub(" ", value)
            for name, value in attributes.items()
            if _NAME.fullmatch(name)
        }
        if tag in BLOCK_TAGS and self._open[-1].tag == "head":
            # The parser does not know that HTML5's blocks, such as `article`, begin the body.
            self._close_to(len(self._open) - 1)
            self._open_element("body", {})
        if tag == "body" and self._open[-1].tag == "body":
            self._open[-1].attrib.update(valid_attributes)
        else:
            self._open_element(tag, valid_attributes)
        self._open_in_parser.append(self._open[-1])
        self._document.check_count(len(self._open_in_parser), MAX_OPEN_TAGS, "tags left open")

    def end(self, tag: str) -> None:
        element = self._open_in_parser.pop()
        if element is self._open[-1]:
            self._close_to(len(self._open) - 1)

    def data(self, text: str) -> None:
        # Without its escape character, the rest of a colour code would be read aloud.
        text = TERMINAL_COLOUR.sub("", text)
        self._builder.data(_NOT_XML.sub(" ", text))

    def close(self) -> Element:
        self._close_to(0)
        return self._builder.close()

    def _open_element(self, tag: str, attributes: Mapping[str, str]) -> None:
        depth_limit = _MAX_INLINE_DEPTH
        if tag in BLOCK_TAGS:
            depth_limit = _MAX_BLOCK_DEPTH
            self._end_unclosed_block(tag)
        if len(self._open) > depth_limit:
            self._close_to(_DEPTH_AFTER_CLOSING)
        if not _NAME.fullmatch(tag):
            tag = "span"
        self._open.append(self._builder.start(tag, attributes))

    def _end_unclosed_block(self, next_tag: str) -> None:
        depth = len(self._open) - 1
        while self._open[depth].tag in _FORMATTING_TAGS:
            depth -= 1
        if next_tag in _ENDED_BY.get(self._open[depth].tag, ()):
            self._close_to(depth)

    def _close_to(self, depth: int) -> None:
        while len(self._open) > depth:
            self._builder.end(self._open.pop().tag)
