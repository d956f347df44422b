"""Turns HTML into a document's blocks. Markdown, EPUB and docx are read by way of HTML too."""

import posixpath
import re
from collections.abc import Iterator
from typing import TypeAlias
from urllib.parse import unquote
from xml.sax.saxutils import quoteattr

from lxml import etree

from omni_serve.batch.documents.document import SourceDocument
from omni_serve.batch.documents.paragraphs import is_direction
from omni_serve.errors import ConfigError
from omni_serve.text.parser import PHONETIC, SSML_ONLY_ELEMENTS
from omni_serve.text.tags import TagScanner

Element: TypeAlias = etree._Element

_BLOCK_TAGS = re.compile(
    "p|div|h[1-6]|li|[oud]l|d[td]|blockquote|pre|section|article|main|aside|header|footer|hgroup|"
    "table|tr|t[dh]|caption|figure|address|center|details|summary|body|hr"
)
_HTML5_BLOCK_TAGS = ("section", "article", "main", "aside", "header", "footer", "nav", "figure")
_NOT_TEXT = {"title", "script", "style", "template", "rt", "rp", "annotation"}
_UNREAD_NAMES = {
    "footnote marks": "noteref backlink footnote-ref footnote-reference fnanchor",
    "notes": "footnote footnotes endnote endnotes rearnote rearnotes sidenote references "
    "tnote transnote",
    "pictures' captions": "caption",
    "page numbers": "pagebreak pagenum pageno page-number linenum",
    "tables of contents": "toc loi lot landmarks page-list",
    "cover, title and copyright pages": "cover titlepage halftitlepage copyright-page imprint "
    "colophon",
    "menus and sidebars": "navigation complementary search headerlink mw-editsection",
    "headers and footers": "banner contentinfo pageheader pagefooter",
    "Project Gutenberg's notices": "pg-boilerplate",
}
_UNREAD_BY_NAME = {name: kind for kind, names in _UNREAD_NAMES.items() for name in names.split()}
"""The kind of thing that is not read, by its `epub:type`, ARIA role or class."""
_UNREAD_BY_TAG = {
    **dict.fromkeys(["nav", "button", "select", "textarea", "noscript"], "menus and sidebars"),
    **dict.fromkeys(["audio", "video", "iframe", "svg"], "pictures"),
    "figcaption": "pictures' captions",
    "del": "deleted passages",
}
_DOCTYPE_WITH_ENTITIES = re.compile(r"<!DOCTYPE[^\[>]{0,500}+\[[^\]]{0,5000}+\]\s*>")
_END_OF_PAGE = re.compile(r"</(?:body|html)\s*>", re.IGNORECASE)
"""The parser drops what follows these, and a browser does not."""
_MATH_LAYOUT_TAGS = ("mfrac", "msup", "msubsup", "msqrt", "mroot", "mtable")
"""Without its layout, such MathML says something else: a half is "12"."""
_NOTE_MARK = re.compile(r"[\[(]?(?:\d{1,4}|[*†‡§]+|[a-z])[\])]?|\[[\w ]{1,20}\]")
_RAISING_STYLE = re.compile(r"vertical-align: ?(?:super|top|text-top)|(?<![\w-])top: ?-")
_SUPERSCRIPTS = str.maketrans("0123456789-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁻")
_CELL_BORDER = "\0"
_MAX_ROW_CHARS = 1_000
"""A table's row with more text than this lays out a page."""


def parse(text: str, document: SourceDocument) -> Element:
    """Parse a page. The parser expands no entities but HTML's own, and fetches nothing."""
    text = _DOCTYPE_WITH_ENTITIES.sub("", text, count=1)
    text = _END_OF_PAGE.sub("", text)
    # A comment that is never closed would hide the rest of the page.
    closed, last_closing, rest = text.rpartition("-->")
    text = closed + last_closing + rest.replace("<!--", "")

    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True)
    root = etree.fromstring(text.encode(), parser)
    for error in parser.error_log.filter_from_fatals():
        raise ConfigError(f"cannot read {document.path}, at line {error.line}: {error.message}")
    if root is None:
        return etree.Element("html")
    # The parser leaves a paragraph open at HTML5's blocks, where a browser ends it.
    for paragraph in list(root.iter("p")):
        block = next(paragraph.iterchildren(*_HTML5_BLOCK_TAGS), None)
        if block is not None:
            for element in reversed([block, *block.itersiblings()]):
                paragraph.addnext(element)
    return root


def text_of(element: Element) -> str:
    return " ".join("".join(element.itertext()).split())


def resolve_link(page: str, href: str) -> str:
    """Return where a link on `page` leads: a file's path, and perhaps "#" and an id."""
    path, hash_sign, anchor = map(unquote, href.partition("#"))
    if path:
        page = posixpath.normpath(posixpath.join(posixpath.dirname(page), path)).lstrip("/")
    return page + hash_sign + anchor


def read_html(text: str, document: SourceDocument) -> None:
    """Add a page's blocks to `document`, with its title and author."""
    root = parse(text, document)
    document.title = next(map(text_of, root.iterfind("head/title")), None)
    document.author = next(iter(root.xpath("//meta[@name='author']/@content")), None)

    # Within the text, these three hold a chapter's title, a letter's signature or a box.
    within_text = "ancestor::article | ancestor::section | ancestor::main | ancestor::blockquote"
    outside_text = f"[not({within_text} | @role)]"
    banners = root.xpath(f"//footer{outside_text}")
    banners += root.xpath("//div[@title='header' or @title='footer']")  # LibreOffice's
    headers = root.xpath(f"//header{outside_text}")
    if len(headers) == 1:  # Several headers begin chapters.
        banners += headers
    for element in root.xpath(f"//aside{outside_text}"):
        element.set("role", "complementary")
    for element in banners:
        element.set("role", "banner")

    css = "".join(root.xpath("//style/text()"))
    HtmlWalker(document, css).read(root)


class HtmlWalker:
    """Walks the pages of one document, and adds their text to its blocks."""

    def __init__(self, document: SourceDocument, css: str = "") -> None:
        self.block_indices: dict[str, int] = {}
        """For each page and each `page#id`, the index of the block that it leads to."""
        self._document = document
        self._raised_classes = _raised_classes(css)
        self._page = ""
        self._note_targets: set[str] = set()
        """The places that footnote marks lead to."""
        self._parts: list[str] = []
        """The text of the open block."""
        self._heading_level = 0
        self._in_row = False
        self._in_pre = False

    def read(self, root: Element, page: str = "") -> None:
        self._page = page
        self.block_indices[page] = len(self._document.blocks)
        self._visit(root)
        self._end_block()

    def _visit(self, element: Element) -> None:
        if element.tag == "span" and self._is_raised(element):
            element.tag = "sup"  # Word processors and converters raise a number by its style.
        tag = element.tag
        if tag in _NOT_TEXT:
            return
        unread_kind = self._unread_kind(element)
        if unread_kind:
            self._skip(element, unread_kind)
            return

        is_block = bool(_BLOCK_TAGS.fullmatch(tag))
        if is_block:
            self._block_boundary(tag)
        self._record_anchors(element)
        before, after = self._text_around(element)
        _rewrite_content(element)

        outer_level = self._heading_level
        was_in_row = self._in_row
        was_in_pre = self._in_pre
        if re.fullmatch("h[1-6]", tag):
            self._heading_level = int(tag[1])
        elif tag == "pre":
            self._in_pre = True
        elif tag == "tr" and len(text_of(element)) < _MAX_ROW_CHARS:
            self._in_row = True

        self._parts.append(before)
        self._add_text(element.text)
        for child in element:
            self._visit(child)
            self._add_text(child.tail)
        self._parts.append(after)

        self._in_row = was_in_row
        self._in_pre = was_in_pre
        if is_block:
            self._block_boundary(tag)
        self._heading_level = outer_level

    def _is_raised(self, element: Element) -> bool:
        if self._raised_classes.intersection(element.get("class", "").split()):
            return True
        return bool(_RAISING_STYLE.search(element.get("style", "")))

    def _skip(self, element: Element, kind: str) -> None:
        self._document.skipped[kind] += 1
        if kind == "footnote marks":
            self._note_targets.update(self._link_targets(element))
        elif kind == "page numbers":  # A table of contents may lead to one.
            self._record_anchors(element)

    def _record_anchors(self, element: Element) -> None:
        for anchor in self._anchors(element):
            self.block_indices[anchor] = len(self._document.blocks)

    def _text_around(self, element: Element) -> tuple[str, str]:
        """Return the text that stands for an element's start tag and for its end tag.

        SSML and IPA links, which the HTML or Markdown parser has taken for its own, become the
        tags that the author wrote.
        """
        tag = element.tag
        href = unquote(element.get("href", ""))
        if tag == "br":
            return "\n", ""
        if tag == "hr":
            self._document.add("*")
        elif tag == "img":
            description = element.get("alt", "").strip()
            if len(description) == 1:  # a drop cap
                return description, ""
            self._document.skipped["pictures"] += 1
        elif SSML_ONLY_ELEMENTS.fullmatch(tag) or (tag == "sub" and "alias" in element.attrib):
            attributes = "".join(f" {key}={quoteattr(value)}" for key, value in element.items())
            if tag == "break":
                return f"<{tag}{attributes}/>", ""
            return f"<{tag}{attributes}>", f"</{tag}>"
        elif tag == "a" and re.fullmatch("/.+/", href) and PHONETIC.search(href[1:-1]):
            return "[", f"]({href})"
        elif _is_numerator(element):
            return " ", ""
        return "", ""

    def _unread_kind(self, element: Element) -> str | None:
        """Return the kind of thing that an element is, if it is no part of the text."""
        tag = element.tag
        kind = _declared_kind(element)
        if kind == "page numbers" and len(text_of(element)) > 20:
            return None  # Some converters wrap a whole page in the mark of its number.
        if kind:
            return kind
        if "hidden" in element.attrib or re.search(r"display:\s*none", element.get("style", "")):
            return "hidden passages"
        if tag == "pre" and element.find("code") is not None:
            return "code blocks"
        if tag == "math" and next(element.iter(*_MATH_LAYOUT_TAGS), None) is not None:
            return "equations"
        if tag in ("a", "sup") and not _is_numerator(element) and self._is_note_mark(element):
            return "footnote marks"
        if tag in ("p", "li", "tr", "dd", "aside"):
            if self._is_note(element):
                return "notes"
            if self._is_line_of_contents(element):
                return "lines of contents"
        return None

    def _is_note_mark(self, element: Element) -> bool:
        text = text_of(element)
        if not _NOTE_MARK.fullmatch(text):
            return False
        is_linked = any(self._link_targets(element))
        before = "".join(self._parts[-12:])[-3:]
        if element.tag == "a":
            is_attached = text.isdigit() and re.search(r"[\w.,;!?”’]\Z", before)
            return is_linked and bool(is_attached or not text.isalnum() or element.xpath(".//sup"))
        # A number that is raised after a figure, a unit or a variable is a power.
        is_power = text.isdigit() and re.search(r"(?:\d|\)|(?<![^\W\d])[^\W\d]{1,2})$", before)
        return is_linked or not (text.isalpha() or is_power)

    def _is_note(self, element: Element) -> bool:
        """Whether an earlier footnote mark leads to the element, or to what it begins with."""
        if not self._note_targets:
            return False
        anchors = self._anchors(element)
        if _begins_with_child(element):
            anchors += self._anchors(element[0])
        return not self._note_targets.isdisjoint(anchors)

    def _is_line_of_contents(self, element: Element) -> bool:
        """Whether it is a link within the document, or a row or a list that begins with one."""
        links = element.findall(".//a[@href]")
        if not links or not any(self._link_targets(links[0])):
            return False
        label = text_of(links[0])
        if not label:
            return False
        is_list_of_links = len(links) > 3 and len(element.findall("br")) >= len(links) - 1
        if element.tag == "tr" or is_list_of_links:
            text = text_of(element)
            return text.startswith(label) and len(text) < 120 * len(links)
        unlinked_text = "".join(element.xpath(".//text()[not(ancestor::a[@href])]"))
        return re.fullmatch(r"[\d\s.]*", unlinked_text) is not None

    def _link_targets(self, element: Element) -> Iterator[str]:
        """Yield the places within the document that the element's links lead to."""
        for link in element.iter("a"):
            href = link.get("href", "")
            if href.startswith("#") or (self._page and href and ":" not in href):
                yield resolve_link(self._page, href)

    def _anchors(self, element: Element) -> list[str]:
        names = [element.get("id"), element.get("name")]
        return [f"{self._page}#{name}" for name in names if name]

    def _add_text(self, text: str | None) -> None:
        if not text:
            return
        if not self._in_pre:
            text = text.replace("\n", " ")
        self._parts.append(text)

    def _block_boundary(self, tag: str) -> None:
        """Deal with the start or the end of a block element. A table's row is one block."""
        if not self._in_row:
            self._end_block()
        elif tag in ("td", "th"):
            self._parts.append(_CELL_BORDER)
        else:
            self._parts.append(" ")

    def _end_block(self) -> None:
        text = _join_cells("".join(self._parts).split(_CELL_BORDER))
        self._parts = []
        if self._heading_level:
            self._document.add(text, self._heading_level)
        else:
            for paragraph in re.split(r"\n\s*\n", text):
                self._document.add(paragraph)


def _raised_classes(css: str) -> set[str]:
    """Return the classes that a style sheet sets above the line."""
    selectors = []
    for rule in css.split("}"):
        selector, _, declarations = rule.rpartition("{")
        if _RAISING_STYLE.search(declarations):
            selectors.append(selector)
    return set(re.findall(r"\.([\w-]+)(?:\s*,|\s*$| )", " ".join(selectors)))


def _declared_kind(element: Element) -> str | None:
    """Return the unread kind of thing that an element's type, role, class or tag says it is."""
    names = element.get("epub:type", "").split()
    names += element.get("role", "").replace("doc-", "").split()
    if element.tag not in ("html", "body"):  # A class on these says what the page has.
        names += element.get("class", "").lower().split()
    for name in names:
        if name in _UNREAD_BY_NAME:
            return _UNREAD_BY_NAME[name]
    return _UNREAD_BY_TAG.get(element.tag)


def _is_numerator(element: Element) -> bool:
    return element.tag == "sup" and element.tail in ("/", "⁄")


def _begins_with_child(element: Element) -> bool:
    return len(element) > 0 and not (element.text or "").strip()


def _rewrite_content(element: Element) -> None:
    """Put into an element's text what its markup shows: a power, code, or an item's number."""
    if element.tag == "sup" and not _is_numerator(element):
        power = text_of(element)
        if power.lstrip("-−").isdigit():
            del element[:]
            element.text = power.translate(_SUPERSCRIPTS)
    elif element.tag == "code":
        element.text = _with_tags_escaped(element.text or "")
    elif element.tag == "ol":
        start = element.get("start", "")
        first_number = int(start) if re.fullmatch(r"\d{1,9}", start) else 1
        for number, item in enumerate(element.iterfind("li"), first_number):
            item.set("value", item.get("value", str(number)))
    elif element.tag == "li" and "value" in element.attrib:
        first_block = element
        if _begins_with_child(element) and element[0].tag == "p":
            first_block = element[0]
        first_block.text = f"{element.get('value')}. {first_block.text or ''}"


def _with_tags_escaped(code: str) -> str:
    """Put a backslash before each tag in inline code, as an author does who only mentions one."""
    text = ""
    for found in TagScanner().feed(code, last=True):
        if isinstance(found, str):
            text += found
        elif is_direction(found):
            text += f"\\{found.source}"
        else:
            text += found.source
    return text


def _join_cells(cells: list[str]) -> str:
    """Join a row's cells, with a comma after each that has no punctuation of its own."""
    row = ""
    for cell in filter(None, map(str.strip, cells)):
        if row and row[-1] not in ",.;:!?":
            row += ","
        row += f" {cell}"
    return row.lstrip()
