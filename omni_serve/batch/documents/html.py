"""Turns HTML into a document's blocks. Markdown, EPUB and docx are read by way of HTML too."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from urllib.parse import unquote
from xml.sax.saxutils import quoteattr

from omni_serve.batch.documents.css import LAYOUT, PageStyles
from omni_serve.batch.documents.document import (
    OPENING_QUOTES,
    WRAP,
    BlockRole,
    SourceDocument,
    TextBlock,
    is_prose,
)
from omni_serve.batch.documents.front_pages import (
    FrontPage,
    classes_of,
    front_page_of_element,
    is_authors_own,
    parts_to_read,
    types_of,
)
from omni_serve.batch.documents.html_tree import (
    BLOCK_TAGS,
    HEADING_TAGS,
    Element,
    check_markup,
    parse,
    resolve_link,
    text_of,
)
from omni_serve.batch.documents.paragraphs import is_direction
from omni_serve.batch.documents.unread import unread_kind
from omni_serve.batch.documents.web_page import mark_furniture
from omni_serve.text.parser import PHONETIC, SSML_ONLY_ELEMENTS
from omni_serve.text.tags import TagScanner

_NOT_TEXT = {"title", "style", "rt", "rp", "annotation"}
_ITEM_TAGS = {"li", "dt", "dd", "caption", "address", "summary", "pre"}
_VERSE_NAME = re.compile(r"(?:.*[_-])?(?:poem|poetry|verse|stanza|linegroup|lg|song|hymn|line)\d*")
_NOTE_MARK = re.compile(r"[\[(]?(?:\d{1,4}|[*†‡§]+|[a-z])[\])]?|\[[\w ]{1,20}\]")
_NAMED_MARK = re.compile(r"\[(?:\d+|[a-z]|(?:foot|end)?note \w+|fn ?\d+)\]|[*†‡]+", re.IGNORECASE)
_NEEDS_AN_OBJECT = re.compile(
    r"\b(?:in|of|by|to|from|at|on|with|and|or|see|also|cf\.|per|under|than|"
    r"section|clause|paragraph|rule|item|step|figure|table|equation|reference)s?\s+\Z",
    re.IGNORECASE,
)
"""A link after such a word is part of the sentence, however much it looks like a note's mark."""
_WAY_BACK = re.compile(r"\b(?:back|return|top|contents|toc|previous|index|home)\b", re.IGNORECASE)
_HYPHEN_AT_LINE_END = re.compile(r"(?<=\w[-‐])[ \t]*\n\s*(?=\w)")
_NAME_OF_A_DROP_CAP = re.compile(r"^(?i:(?:drop ?-?cap|initial|letter)\W+)+(?=[A-Z]$)")
_GAP_AFTER_INITIAL = re.compile(r"^(\W*[B-HJ-NP-XZ])\s+")
"""The other capitals may be words, as "A" and "I" are."""
_SUPERSCRIPTS = str.maketrans("0123456789-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁻")
_CELL_BORDER = "\0"
_LINE_BORDER = "\1"
"""Ends a line, unless a `br` beside it does so."""
_LINE_BORDERS = re.compile(rf"\s*+(?:{_LINE_BORDER}\s*+)++|\s++")
_MAX_ROW_CHARS = 1_000
_MAX_PHONEME_CHARS = 200
_FRONT_PAGE_KINDS = {
    "title": "cover, title and copyright pages",
    "legal": "cover, title and copyright pages",
    "contents": "tables of contents",
}


def read_html(text: str, document: SourceDocument) -> None:
    """Add a page's blocks to `document`, with its title, author and language."""
    check_markup([text], document)
    root = parse(text, document)
    document.title = next(map(text_of, root.iterfind("html/head/title")), None)
    document.author = next(iter(root.xpath("//meta[@name='author']/@content")), None)
    document.language = declared_language(root)
    PageStyles().apply(root)
    for body in root.iterfind("html/body"):
        mark_furniture(body, document)
    HtmlWalker(document).read(root)


def declared_language(root: Element) -> str | None:
    """Return the language that a page's `body`, `html` or `meta` element declares."""
    for element in (*root.iterfind("html/body"), *root.iterfind("html")):
        language = element.get("lang") or element.get("xml:lang")
        if language:
            return language
    for meta in root.iterfind("html/head/meta"):
        name = meta.get("http-equiv") or meta.get("name", "")
        if name.lower() in ("content-language", "dc.language"):
            return meta.get("content", "").partition(",")[0]
    return None


@dataclass(frozen=True, slots=True)
class _TextContext:
    """What the enclosing elements say about the text within them."""

    heading_level: int = 0
    role: BlockRole = "prose"
    group: int = 0
    group_of_children: int = 0
    in_row: bool = False
    in_pre: bool = False


class HtmlWalker:
    """Walks the pages of one document, and adds their text to its blocks."""

    def __init__(self, document: SourceDocument) -> None:
        self.block_indices: dict[str, int] = {}
        """For each page and each `page#id`, the index of the block that it leads to."""
        self._document = document
        self._page = ""
        self._note_targets: set[str] = set()
        """The places that footnote marks lead to."""
        self._context = _TextContext()
        self._groups = count(1)
        self._parts: list[str] = []
        """The text of the open block."""
        self._block = TextBlock("")
        """All else that is known of the open block."""
        self._has_text = False

    def read(self, root: Element, page: str = "", front_page: FrontPage | None = None) -> None:
        """Read a page, or only what belongs to the book if it is a `front_page`."""
        self._page = page
        first_index = len(self._document.blocks)
        num_front_pages = self._document.skipped[_FRONT_PAGE_KINDS["title"]]
        self.block_indices[page] = first_index
        if front_page:
            self._read_front_page(root, front_page)
        else:
            self._visit(root)
        self._end_block()
        is_front = (
            front_page or self._document.skipped[_FRONT_PAGE_KINDS["title"]] > num_front_pages
        )
        if is_front and len(self._document.blocks) == first_index:
            del self.block_indices[page]  # Or the next page would take its name in the contents.

    def _visit(self, element: Element) -> None:
        if element.tag in _NOT_TEXT:
            return
        kind = self._unread_kind(element)
        if kind:
            self._skip(element, kind)
            return
        if element.tag in BLOCK_TAGS and element.keys():
            front_page = front_page_of_element(element, self._document.title)
            if front_page:
                self._read_front_page(element, front_page)
                return
        self._read_element(element)

    def _read_front_page(self, element: Element, front_page: FrontPage) -> None:
        self._document.skipped[_FRONT_PAGE_KINDS[front_page]] += 1
        self._end_block()
        for part in parts_to_read(element, front_page):
            ancestors = (part, *part.iterancestors())
            if not any(map(unread_kind, ancestors)):
                self._read_element(part)
                self._end_block()

    def _read_element(self, element: Element) -> None:
        tag = element.tag
        is_block = tag in BLOCK_TAGS
        outer_context = self._context
        if is_block:
            self._block_boundary(tag)
            self._context = self._context_within(element)
        self._record_anchors(element)
        before, after = self._text_around(element)
        _rewrite_content(element)

        self._append(before)
        self._add_text(element.text)
        for child in element:
            self._visit(child)
            self._add_text(child.tail)
        self._append(after)

        if is_block:
            self._context = replace(self._context, in_row=outer_context.in_row)
            self._block_boundary(tag)
            self._context = outer_context

    def _context_within(self, block: Element) -> _TextContext:
        outer = self._context
        tag = block.tag
        heading_level = outer.heading_level
        if tag in HEADING_TAGS:
            heading_level = int(tag[1])
        in_row = outer.in_row or (tag == "tr" and not _lays_out_a_page(block))
        role = outer.role
        if tag in _ITEM_TAGS or in_row:
            role = "item"
        elif any(map(_VERSE_NAME.fullmatch, classes_of(block) + types_of(block))):
            role = "verse"
        elif role == "prose" and is_authors_own(block):
            role = "quotation"
        return _TextContext(
            heading_level=heading_level,
            role=role,
            group=outer.group_of_children,
            group_of_children=next(self._groups),
            in_row=in_row,
            in_pre=outer.in_pre or tag == "pre",
        )

    def _skip(self, element: Element, kind: str) -> None:
        self._document.skipped[kind] += 1
        if kind == "page numbers":  # A table of contents may lead to one.
            self._record_anchors(element)
        if kind in ("equations", "code blocks"):
            self._block.has_gap = True
        if kind != "footnote marks":
            return
        mark = text_of(element).strip("[]()")
        targets = list(self._link_targets(element))
        if not self._has_text:  # This is the note's own number, and any link leads back.
            self._block.opening_mark = mark
        elif targets:
            self._note_targets.update(targets)
        else:
            self._block.note_marks += (mark,)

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
            self._document.add(TextBlock("*"))
        elif tag == "img":
            return self._text_of_picture(element), ""
        elif SSML_ONLY_ELEMENTS.fullmatch(tag) or (tag == "sub" and "alias" in element.attrib):
            attributes = "".join(f" {key}={quoteattr(value)}" for key, value in element.items())
            if tag == "break":
                return f"<{tag}{attributes}/>", ""
            return f"<{tag}{attributes}>", f"</{tag}>"
        elif tag == "a" and re.fullmatch("/.+/", href) and PHONETIC.search(href[1:-1]):
            return "[", f"]({href})"
        elif _is_numerator(element):
            return " ", ""
        elif "ssml:ph" in element.attrib:
            return self._phoneme_tags(element)
        elif element.get(LAYOUT) == "line" and tag not in BLOCK_TAGS:
            return _LINE_BORDER, _LINE_BORDER
        elif not self._has_text and _is_drop_cap(element):
            self._block.role = "initial"
        return "", ""

    def _text_of_picture(self, picture: Element) -> str:
        """Return the letter of a drop cap that is a picture. Other pictures have no text."""
        description = _NAME_OF_A_DROP_CAP.sub("", picture.get("alt", "").strip())
        letter = description.lstrip(OPENING_QUOTES)
        if len(letter) != 1:
            self._document.skipped["pictures"] += 1
            return ""
        if self._has_text:
            return description
        self._block.role = "initial"
        following = (picture.tail or "").strip()
        if not following and picture.getnext() is not None:
            following = text_of(picture.getnext())
        if letter.isupper() and following.lstrip(OPENING_QUOTES).startswith(letter):
            self._block.role = "prose"
            return ""  # The style sheet hides the text's own first letter.
        return description

    def _phoneme_tags(self, element: Element) -> tuple[str, str]:
        """Return the SSML for the pronunciation that an EPUB gives for an element's words."""
        phonemes = element.get("ssml:ph").strip()
        words = text_of(element)
        if not (phonemes and words and self._document.obeys_tags):
            return "", ""
        alphabets = (each.get("ssml:alphabet") for each in (element, *element.iterancestors()))
        is_ipa = next(filter(None, alphabets), "ipa").lower() == "ipa"
        is_short = max(len(phonemes), len(words)) <= _MAX_PHONEME_CHARS
        has_blocks = next(element.iterdescendants("br", *BLOCK_TAGS), None) is not None
        if not is_ipa or not is_short or has_blocks:
            self._document.skipped["pronunciations (ssml:ph) that are too long or not IPA"] += 1
            return "", ""
        for inner in element.iterdescendants():
            inner.attrib.pop("ssml:ph", None)
        return f"<phoneme ph={quoteattr(phonemes)}>", "</phoneme>"

    def _unread_kind(self, element: Element) -> str | None:
        """Return the kind of thing that an element is, if it is no part of the text."""
        tag = element.tag
        if tag in ("p", "li", "tr", "dd", "aside"):
            if self._is_note(element):
                return "notes"
            if self._is_line_of_contents(element):
                return "lines of contents"
        kind = unread_kind(element, self._context.heading_level > 0, self._context.role == "verse")
        if kind:
            return kind
        if tag in ("a", "sup") and not _is_numerator(element) and self._is_note_mark(element):
            return "footnote marks"
        return None

    def _is_note_mark(self, element: Element) -> bool:
        text = text_of(element)
        if not _NOTE_MARK.fullmatch(text):
            return False
        is_linked = any(self._link_targets(element))
        before = "".join(part[-20:] for part in self._parts[-12:])[-20:]
        if element.tag == "a" and element.find(".//sup") is None:
            return is_linked and _stands_as_a_mark(text, before)
        if element.tag == "a":
            return is_linked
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
        if not links:
            return False
        target = next(self._link_targets(links[0]), None)
        label = text_of(links[0])
        if not target or not label:
            return False
        text = text_of(element)
        unlinked_text = "".join(element.xpath(".//text()[not(ancestor::a[@href])]")).strip()
        is_list_of_links = len(links) > 3 and len(element.findall("br")) >= len(links) - 1
        if element.tag == "tr" or is_list_of_links:
            is_described = element.tag == "tr" and is_prose(unlinked_text)
            return text.startswith(label) and len(text) < 120 * len(links) and not is_described
        if not re.fullmatch(r"[\d\s.]*", unlinked_text):
            return False
        if len(links) > 1 or _has_a_link_beside_it(element):
            return True
        # Alone, it may be a sentence that refers to something, or a heading that leads back.
        leads_back = target in self.block_indices or self._anchors(links[0]) or element.get("id")
        is_heading = element.tag == "p" and leads_back and not _WAY_BACK.search(text)
        return not is_prose(text) and not is_heading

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
        if "\n" in text and not self._context.in_pre:
            text = _HYPHEN_AT_LINE_END.sub(WRAP, text).replace("\n", " ")
        self._append(text)

    def _append(self, text: str) -> None:
        if text:
            self._parts.append(text)
            self._has_text = self._has_text or bool(text.strip(" \t\n\xa0" + _LINE_BORDER))

    def _block_boundary(self, tag: str) -> None:
        """Deal with the start or the end of a block element. A table's row is one block."""
        if not self._context.in_row:
            self._end_block()
        elif tag in ("td", "th"):
            self._parts.append(_CELL_BORDER)
        else:
            self._parts.append(" ")

    def _end_block(self) -> None:
        text = "".join(self._parts)
        block = self._block
        self._parts = []
        self._has_text = False
        if not text.strip():
            block.role = "prose"
            return
        self._block = TextBlock("")
        if _LINE_BORDER in text:
            text = _LINE_BORDERS.sub(_line_break, text)
        text = _join_cells(text.split(_CELL_BORDER))

        block.level = self._context.heading_level
        block.group = self._context.group
        if block.role == "initial" and len(text.lstrip(OPENING_QUOTES)) > 1:
            text = _GAP_AFTER_INITIAL.sub(r"\1", text)
            block.role = self._context.role
        elif block.role != "initial":
            block.role = self._context.role
        paragraphs = [text]
        if not block.level:
            paragraphs = re.split(r"\n\s*\n", text)
        for paragraph in paragraphs:
            self._document.add(replace(block, text=paragraph))
            block.note_marks = ()
            block.opening_mark = ""


def _lays_out_a_page(row: Element) -> bool:
    return len(text_of(row)) >= _MAX_ROW_CHARS or next(row.iter("h1", "h2"), None) is not None


def _line_break(space: re.Match[str]) -> str:
    if _LINE_BORDER not in space[0]:
        return space[0]
    return "\n" * max(1, space[0].count("\n"))


def _stands_as_a_mark(label: str, before: str) -> bool:
    """Whether a link that is not raised is a note's mark, by its label and the text before it."""
    if not before.strip():
        return not label.isalnum() and bool(_NAMED_MARK.fullmatch(label))
    is_attached = re.search(r"[\w.,;:!?”’\"')\]]\Z", before)
    if is_attached:
        return not label.isalpha() and not (label[0] == "(" and before[-1].isalnum())
    return bool(_NAMED_MARK.fullmatch(label)) and not _NEEDS_AN_OBJECT.search(before)


def _has_a_link_beside_it(line: Element) -> bool:
    """Whether the line before or after is also little but a link."""
    for neighbour in (line.getprevious(), line.getnext()):
        if neighbour is None:
            continue
        link = neighbour.find(".//a[@href]")
        if link is not None and text_of(link) and text_of(neighbour).startswith(text_of(link)):
            return True
    return False


def _is_drop_cap(element: Element) -> bool:
    is_named_so = "drop" in element.get("class", "").lower()
    if not is_named_so and element.get(LAYOUT) != "left":
        return False
    return len(text_of(element).lstrip(OPENING_QUOTES)) == 1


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
