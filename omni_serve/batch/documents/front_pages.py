"""Tells cover, title, copyright and contents pages from the book, and saves what they hold of it.

A type that the markup declares is firm evidence. A class or a file's name is not, since a chapter
may be called "Under Cover", so the page must also look the part.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, TypeAlias

from omni_serve.batch.documents.document import is_prose
from omni_serve.batch.documents.html_tree import BLOCK_TAGS, HEADING_TAGS, Element, text_of
from omni_serve.batch.documents.plain import CONTENTS, heading_level
from omni_serve.batch.documents.typed import IMPRINT

FrontPage: TypeAlias = Literal["title", "legal", "contents"]

MAX_FRONT_PAGE_CHARS = 3_000
"""A file with more text than this holds some of the book too, whatever it is called."""

_PAGES_BY_NAME: dict[str, FrontPage] = {
    "cover": "title",
    "jacket": "title",
    "title": "title",
    "titlepage": "title",
    "title-page": "title",
    "halftitlepage": "title",
    "copyright": "legal",
    "copyright-page": "legal",
    "imprint": "legal",
    "colophon": "legal",
    "legalnotice": "legal",
    "toc": "contents",
    "contents": "contents",
    "loi": "contents",
}
_FILE_NAME = re.compile(
    r"(?:.*[\W_])?(cover|jacket|toc|contents|title|copyright|colophon|imprint|loi)[\W_]?(?:page)?",
    re.IGNORECASE,
)
_TYPES = {"cover", "titlepage", "halftitlepage", "copyright-page", "imprint", "colophon"}
_CLASSES = {*_TYPES, "legalnotice"}
_DIVISION = re.compile(
    r"chapter|part|sect\d|(?:simple|ref)?sect(?:ion)?\d?|preface|appendix|article|glossary|"
    r"bibliography|dedication|acknowledge?ments|partintro|sidebar"
)
"""DocBook gives each of these a `titlepage` that holds only its heading."""
_NOTICE = re.compile(
    r"©|\([Cc]\) ?\d{4}|ISBN\W*\d|(?i:rights reserved|creative commons)"
    r"|(?:Copyright|COPYRIGHT)\W+(?!Act|Law)(?:by )?(?:[A-Z][\w.]*\W+){0,3}\d{4}"
)
_CREDIT = re.compile(r"(?:\w+ ){0,4}by [A-Z]|(?:published|printed) ", re.IGNORECASE)
_AUTHORS_OWN = re.compile(r"epigraph|dedication|\bmotto")
_QUOTATION = re.compile(r"[\"“‘«„].+ .+ .+[\"”’»“]")
_ATTRIBUTION = re.compile(r"(?:[—–―]|--) ?\w")


def types_of(element: Element) -> list[str]:
    """Return what an element declares that it is, by `epub:type` and its ARIA role."""
    declared = f"{element.get('epub:type', '')} {element.get('role', '')}"
    return declared.replace("doc-", "").replace("z3998:", "").split()


def classes_of(element: Element) -> list[str]:
    return element.get("class", "").lower().split()


def is_authors_own(element: Element) -> bool:
    """Whether an element is an epigraph or a dedication, which is read wherever it stands."""
    names = types_of(element) + classes_of(element)
    return any(map(_AUTHORS_OWN.search, names)) or element.tag == "blockquote"


def front_page_named(name: str) -> FrontPage | None:
    """Return the front page that a file's name, or its type in an EPUB's guide, suggests."""
    match = _FILE_NAME.fullmatch(name)
    if match is None:
        return None
    return _PAGES_BY_NAME[match[1].lower()]


def front_page_of_file(
    body: Element, file_name: str, guide_type: str, title: str | None
) -> FrontPage | None:
    """Return the front page that a whole file of an EPUB is, if any."""
    declared = front_page_named(guide_type)
    page = declared or front_page_named(file_name)
    if page is None or len(text_of(body)) >= MAX_FRONT_PAGE_CHARS:
        return None
    if declared == "legal" or _looks_like(page, body, title):
        return page
    # Converters point the guide's cover and contents at the first chapter, for want of a better.
    if declared and not any(map(_is_sentence_of_the_book, _lines(body))):
        return page
    return None


def front_page_of_element(element: Element, title: str | None) -> FrontPage | None:
    """Return the front page that an element is, if any."""
    for name in types_of(element):
        if name in _TYPES:
            return _PAGES_BY_NAME[name]
    for name in _CLASSES.intersection(classes_of(element)):
        page = _PAGES_BY_NAME[name]
        if name in ("legalnotice", "copyright-page"):
            return page
        if page == "title" and any(map(_DIVISION.fullmatch, _names_of_parent(element))):
            return None
        if _looks_like(page, element, title):
            return page
    return None


def parts_to_read(element: Element, page: FrontPage) -> Iterator[Element]:
    """Yield a front page's epigraphs and dedications, and any text of the book that follows."""
    in_book = False
    lines = list(_lines(element))
    unmarked_epigraphs = set()
    if page == "title":
        unmarked_epigraphs = set(_unmarked_epigraphs(lines))
    for line in lines:
        if line in unmarked_epigraphs:
            yield line
            continue
        if page != "legal" and not is_authors_own(line):
            in_book = in_book or _is_sentence_of_the_book(line)
        is_quoted_notice = line.tag == "blockquote" and (page == "legal" or _is_notice(line))
        if (is_authors_own(line) and not is_quoted_notice) or (in_book and not _is_notice(line)):
            yield line


def _unmarked_epigraphs(lines: list[Element]) -> Iterator[Element]:
    """Yield each line that is in quotation marks, or is followed by a dash and its source."""
    for line in lines:
        if _QUOTATION.fullmatch(text_of(line)):
            yield line
    for line, following in pairwise(lines):
        if line.tag not in HEADING_TAGS and _ATTRIBUTION.match(text_of(following)):
            yield from (line, following)


def _looks_like(page: FrontPage, element: Element, title: str | None) -> bool:
    text = text_of(element)
    if not text:
        return True
    lines = [text_of(line) for line in _lines(element)]
    if page == "contents":
        linked_chars = sum(len(text_of(link)) for link in element.iterfind(".//a[@href]"))
        is_mostly_links = 2 * linked_chars > len(text) - len(lines[0])  # less its heading
        is_typed = any(map(CONTENTS.fullmatch, lines)) and not any(map(is_prose, lines))
        return is_mostly_links or is_typed
    if any(map(heading_level, lines)):
        return False
    has_notice = any(map(_is_notice, _lines(element)))
    if page == "legal":
        headings = map(text_of, element.iter(*HEADING_TAGS))
        is_chapter = any(
            not (front_page_named(each) or _is_title(each, title)) for each in headings
        )
        return has_notice and not is_chapter and len(text) < MAX_FRONT_PAGE_CHARS
    return has_notice or text.lower() == "cover" or any(_is_title(each, title) for each in lines)


def _is_title(line: str, title: str | None) -> bool:
    """Whether a line gives the title, with or without a subtitle or the author's name."""
    line_words = " ".join(re.findall(r"\w+", line.casefold())) + " "
    title_words = " ".join(re.findall(r"\w+", (title or "").casefold())) + " "
    if is_prose(line) and line_words != title_words:
        return False
    return line_words.startswith(title_words) or title_words.startswith(line_words)


def _names_of_parent(element: Element) -> list[str]:
    parent = element.getparent()
    return classes_of(parent) + types_of(parent)


def _lines(element: Element) -> Iterator[Element]:
    """Yield the innermost blocks that have text, and each epigraph whole."""
    has_own_text = any(text.strip() for text in element.xpath("text()"))
    has_blocks = next(element.iterdescendants(*BLOCK_TAGS), None) is not None
    if has_blocks and not has_own_text and not is_authors_own(element):
        for child in element:
            yield from _lines(child)
    elif text_of(element):
        yield element


def _is_sentence_of_the_book(line: Element) -> bool:
    is_link = line.xpath("boolean(.//a[@href]) and not(normalize-space(text()))")
    text = text_of(line)
    is_credit = len(text) < 200 and _CREDIT.match(text)
    return is_prose(text) and not (is_link or is_credit or _is_notice(line))


def _is_notice(line: Element) -> bool:
    text = text_of(line)
    return len(text) < 1_000 and bool(IMPRINT.search(text) or _NOTICE.search(text))
