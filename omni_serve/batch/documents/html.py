"""HTML to blocks. Markdown, EPUB and docx come this way too."""

import posixpath
import re
from collections.abc import Iterator
from typing import TypeAlias
from urllib.parse import unquote
from xml.sax.saxutils import quoteattr

from lxml import etree

from omni_serve.batch.documents.draft import Draft
from omni_serve.batch.documents.prompter import spoken_of
from omni_serve.errors import ConfigError
from omni_serve.text.direction import PHONETIC, SSML_ALONE

Element: TypeAlias = etree._Element

_BLOCKS = re.compile(
    "p|div|h[1-6]|li|[oud]l|d[td]|blockquote|pre|section|article|main|aside|header|footer|hgroup|"
    "table|tr|t[dh]|caption|figure|address|center|details|summary|body|hr"
)
_NEWER_BLOCKS = ("section", "article", "main", "aside", "header", "footer", "nav", "figure")
_NOT_TEXT = {"title", "script", "style", "template", "rt", "rp", "annotation"}
_NAMES = {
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
_BY_NAME = {name: kind for kind, names in _NAMES.items() for name in names.split()}
"""By `epub:type`, ARIA role or class."""
_BY_TAG = {
    **dict.fromkeys(["nav", "button", "select", "textarea", "noscript"], "menus and sidebars"),
    **dict.fromkeys(["audio", "video", "iframe", "svg"], "pictures"),
    "figcaption": "pictures' captions",
    "del": "deleted passages",
}
_PROLOGUE = re.compile(r"<!DOCTYPE[^\[>]{0,500}+\[[^\]]{0,5000}+\]\s*>")
_ENDS = re.compile(r"</(?:body|html)\s*>", re.IGNORECASE)
"""The parser drops what follows these, and a browser does not."""
_LAID_OUT = ("mfrac", "msup", "msubsup", "msqrt", "mroot", "mtable")
"""Without its layout, such MathML says something else: a half is "12"."""
_MARK = re.compile(r"[\[(]?(?:\d{1,4}|[*†‡§]+|[a-z])[\])]?|\[[\w ]{1,20}\]")
_RAISES = re.compile(r"vertical-align: ?(?:super|top|text-top)|(?<![\w-])top: ?-")
_RAISED = str.maketrans("0123456789-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁻")
_CELL = "\0"
_ROW_CHARS = 1_000
"""A table's row with more text than this lays out a page."""


def parse(text: str, draft: Draft) -> Element:
    """This parser expands no entities but HTML's own, and fetches nothing."""
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True)
    root = etree.fromstring(_ENDS.sub("", _PROLOGUE.sub("", text, count=1)).encode(), parser)
    for error in parser.error_log.filter_from_fatals():
        raise ConfigError(f"cannot read {draft.path}, at line {error.line}: {error.message}")
    if root is None:
        return etree.Element("html")
    # The parser leaves a paragraph open at HTML5's blocks, where a browser ends it.
    for paragraph in list(root.iter("p")):
        for block in list(paragraph.iterchildren(*_NEWER_BLOCKS))[:1]:
            for element in reversed([block, *block.itersiblings()]):
                paragraph.addnext(element)
    return root


def text_of(element: Element) -> str:
    return " ".join("".join(element.itertext()).split())


def place(page: str, href: str) -> str:
    """Where a link on `page` leads: a file's path, and perhaps "#" and an id."""
    path, mark, id = map(unquote, href.partition("#"))
    if path:
        page = posixpath.normpath(posixpath.join(posixpath.dirname(page), path)).lstrip("/")
    return page + mark + id


def _raised_classes(css: str) -> set[str]:
    rules = (rule.rpartition("{") for rule in css.split("}"))
    selectors = " ".join(selector for selector, _, body in rules if _RAISES.search(body))
    return set(re.findall(r"\.([\w-]+)(?:\s*,|\s*$| )", selectors))


def _is_numerator(element: Element) -> bool:
    return element.tag == "sup" and element.tail in ("/", "⁄")


def read_html(text: str, draft: Draft) -> None:
    root = parse(text, draft)
    draft.title = next(map(text_of, root.iterfind("head/title")), None)
    draft.author = next(iter(root.xpath("//meta[@name='author']/@content")), None)
    # Within the text, these hold a chapter's title, a letter's signature or a box.
    within = "ancestor::article | ancestor::section | ancestor::main | ancestor::blockquote"
    headers, footers, asides = (
        root.xpath(f"//{tag}[not({within} | @role)]") for tag in ("header", "footer", "aside")
    )
    footers += root.xpath("//div[@title='header' or @title='footer']")  # LibreOffice's
    for element in footers + (headers if len(headers) == 1 else []):  # several begin chapters
        element.set("role", "banner")
    for element in asides:
        element.set("role", "complementary")
    Walker(draft, "".join(root.xpath("//style/text()"))).read(root)


class Walker:
    """Adds the pages of one document to its draft."""

    def __init__(self, draft: Draft, css: str = "") -> None:
        self.places: dict[str, int] = {}
        """For each page and each `page#id`, the number of the block that it leads to."""
        self._draft, self._raised = draft, _raised_classes(css)
        self._page = ""
        self._notes: set[str] = set()
        """The places that footnote marks lead to."""
        self._parts: list[str] = []
        self._level = 0
        self._in_row = self._in_pre = False

    def read(self, root: Element, page: str = "") -> None:
        self._page = page
        self.places[page] = len(self._draft.blocks)
        self._visit(root)
        self._flush()

    def _visit(self, element: Element) -> None:
        if element.tag == "span" and (
            self._raised.intersection(element.get("class", "").split())
            or _RAISES.search(element.get("style", ""))
        ):
            element.tag = "sup"  # word processors and converters raise a number by its style
        tag = element.tag
        if tag in _NOT_TEXT:
            return
        if kind := self._unread(element):
            self._draft.skipped[kind] += 1
            if kind == "footnote marks":
                self._notes.update(self._targets(element))
            elif kind == "page numbers":  # a table of contents may lead to one
                self._note_places(element)
            return
        block = bool(_BLOCKS.fullmatch(tag))
        if block:
            self._boundary(tag)
        self._note_places(element)
        outer = self._level, self._in_row, self._in_pre
        before, after = self._around(element)
        if re.fullmatch("h[1-6]", tag):
            self._level = int(tag[1])
        self._in_pre |= tag == "pre"
        self._in_row |= tag == "tr" and len(text_of(element)) < _ROW_CHARS
        self._parts.append(before)
        self._text(element.text)
        for child in element:
            self._visit(child)
            self._text(child.tail)
        self._parts.append(after)
        self._in_row = outer[1]
        if block:
            self._boundary(tag)
        self._level, self._in_row, self._in_pre = outer

    def _note_places(self, element: Element) -> None:
        self.places |= dict.fromkeys(self._anchors(element), len(self._draft.blocks))

    def _around(self, element: Element) -> tuple[str, str]:
        """What stands for an element's tags. Direction is kept, for the talker's reader."""
        tag, href = element.tag, unquote(element.get("href", ""))
        if tag == "br":
            return "\n", ""
        if tag == "hr":
            self._draft.add("*")
        elif tag == "img":
            if len(initial := element.get("alt", "").strip()) == 1:  # a drop cap
                return initial, ""
            self._draft.skipped["pictures"] += 1
        elif SSML_ALONE.fullmatch(tag) or (tag == "sub" and "alias" in element.attrib):
            attributes = "".join(f" {key}={quoteattr(value)}" for key, value in element.items())
            if tag == "break":
                return f"<{tag}{attributes}/>", ""
            return f"<{tag}{attributes}>", f"</{tag}>"
        elif tag == "a" and re.fullmatch("/.+/", href) and PHONETIC.search(href[1:-1]):
            return "[", f"]({href})"
        elif _is_numerator(element):
            return " ", ""
        elif tag == "sup" and (power := text_of(element)).lstrip("-−").isdigit():
            element[:], element.text = [], power.translate(_RAISED)
        elif tag == "code":
            element.text = spoken_of(element.text or "")
        elif tag == "ol":
            first = int(start) if re.fullmatch(r"\d{1,9}", start := element.get("start", "")) else 1
            for number, item in enumerate(element.iterfind("li"), first):
                item.set("value", item.get("value", str(number)))
        elif tag == "li" and "value" in element.attrib:
            holder = element[0] if len(element) and not (element.text or "").strip() else element
            holder = holder if holder.tag == "p" else element
            holder.text = f"{element.get('value')}. {holder.text or ''}"
        return "", ""

    def _unread(self, element: Element) -> str | None:
        """The kind of thing that it is, if it is not part of the text."""
        tag, get = element.tag, element.get
        names = f"{get('epub:type', '')} {get('role', '').replace('doc-', '')}".split()
        # A class on these says what the page has, not what it is.
        names += [] if tag in ("html", "body") else get("class", "").lower().split()
        if kind := next((_BY_NAME[name] for name in names if name in _BY_NAME), _BY_TAG.get(tag)):
            # Some converters wrap a whole page in the mark of its number.
            return None if kind == "page numbers" and len(text_of(element)) > 20 else kind
        if "hidden" in element.attrib or re.search(r"display:\s*none", get("style", "")):
            return "hidden passages"
        if tag == "pre" and element.find("code") is not None:
            return "code blocks"
        if tag == "math" and next(element.iter(*_LAID_OUT), None) is not None:
            return "equations"
        if tag in ("a", "sup") and not _is_numerator(element) and self._is_mark(element):
            return "footnote marks"
        if tag in ("p", "li", "tr", "dd", "aside"):
            leading = [element, *([] if (element.text or "").strip() else element[:1])]
            if self._notes and any(p in self._notes for e in leading for p in self._anchors(e)):
                return "notes"
            if self._is_contents(element):
                return "lines of contents"
        return None

    def _is_mark(self, element: Element) -> bool:
        if not _MARK.fullmatch(text := text_of(element)):
            return False
        linked = any(self._targets(element))
        before = "".join(self._parts[-12:])[-3:]
        if element.tag == "a":
            is_attached = text.isdigit() and re.search(r"[\w.,;!?”’]\Z", before)
            return linked and bool(is_attached or not text.isalnum() or element.xpath(".//sup"))
        # A number that is raised after a figure, a unit or a variable is a power.
        power = re.search(r"(?:\d|\)|(?<![^\W\d])[^\W\d]{1,2})$", before)
        return linked or not (text.isalpha() or (text.isdigit() and power))

    def _is_contents(self, element: Element) -> bool:
        """Whether it is a link within the document, or a row or a list that begins with one."""
        links = element.findall(".//a[@href]")
        if not links or not any(self._targets(links[0])) or not (label := text_of(links[0])):
            return False
        text = text_of(element)
        if element.tag == "tr" or len(element.findall("br")) >= len(links) - 1 > 2:
            return text.startswith(label) and len(text) < 120 * len(links)
        rest = "".join(element.xpath(".//text()[not(ancestor::a[@href])]"))
        return re.fullmatch(r"[\d\s.]*", rest) is not None

    def _targets(self, element: Element) -> Iterator[str]:
        """Where its links lead within the document."""
        for href in (link.get("href", "") for link in element.iter("a")):
            if href.startswith("#") or (self._page and href and ":" not in href):
                yield place(self._page, href)

    def _anchors(self, element: Element) -> list[str]:
        names = [element.get("id"), element.get("name")]
        return [f"{self._page}#{name}" for name in names if name]

    def _text(self, text: str | None) -> None:
        if text:
            self._parts.append(text if self._in_pre else text.replace("\n", " "))

    def _boundary(self, tag: str) -> None:
        if not self._in_row:
            self._flush()
        elif tag in ("td", "th"):
            self._parts.append(_CELL)
        else:
            self._parts.append(" ")

    def _flush(self) -> None:
        text, self._parts = "".join(self._parts), []
        *cells, last = [cell.strip() for cell in text.split(_CELL) if cell.strip()] or [""]
        text = " ".join([*(cell if cell[-1] in ",.;:!?" else f"{cell}," for cell in cells), last])
        for part in [text] if self._level else re.split(r"\n\s*\n", text):
            self._draft.add(part, self._level)
