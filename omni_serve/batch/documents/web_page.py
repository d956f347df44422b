"""Finds the furniture around a web page's article: menus, notices, comments and the like.

Readability says where the article is, but its word alone removes nothing, since it also drops
short paragraphs and whole chapters. The markup must agree: an element goes only if it is named as
furniture, is mostly links or a form, or stands outside the page's `main` or `article`.
"""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, groupby

from lxml import etree

from omni_serve.batch.documents.document import SourceDocument, ends_sentence, is_prose
from omni_serve.batch.documents.html_tree import BLOCK_TAGS, HEADING_TAGS, Element, text_of
from omni_serve.batch.documents.plain import heading_level

log = logging.getLogger("omni_serve")

FURNITURE = "omni-furniture"
"""The attribute that marks an element as furniture. Its value is the kind."""
MAX_EXTRACTED_ELEMENTS = 30_000
"""A page with more elements is a book, on which readability would only take time."""

_MENUS = "menus and sidebars"
_MARGINS = "headers and footers"
_FURNITURE_WORDS = re.compile(
    r"(?:main|top|sub|site|global)?(?:nav|navbar|navigation|menu|menubar|footer)|sidebar|toolbar|"
    r"breadcrumbs?|pagination|pager|masthead|banner|skip|cookies?|consent|gdpr|modal|popup|dialog|"
    r"comments?|commentlist|disqus|respond|related|recommend(?:ed|ations?)|trending|popular|teasers?|"
    r"share|sharing|sharedaddy|social|follow|newsletter|subscribe|subscription|signup|login|"
    r"ads?|advert|advertisement|advertising|sponsor(?:ed)?|promo|outbrain|taboola|widget|tags|"
    r"catlinks|navbox|noprint|printfooter"
)
_FURNITURE_TAGS = {"aside", "footer", "form", "dialog"}
_SEPARATORS = " \t\r\n\xa0|·•»›>/-"
_ITEM_TAGS = {"li", "dt", "dd", "tr", "td", "th"}
"""A list or a table in the article is kept whole or not at all."""
_ENTRY_TAGS = {"li", "dd", "tr"}
_CONTROL_TAGS = {"input", "button", "select", "textarea"}
_WORD_IN_A_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_INDEX = "data-omni-index"
_MAINS = ".//*[self::main or @role = 'main']"
_FRAMES = ".//*[self::article or self::main or @role = 'main' or @itemprop = 'articleBody']"
_MAX_LABEL_CHARS = 40
_MAX_SITE_NAME_WORDS = 4
_FEW_CHARS = 200
_MIN_ENTRIES = 2
_MIN_PASSAGE_CHARS = 400
"""Unnamed prose of this length is read even outside `main`, as a book's preface may stand."""


def mark_furniture(body: Element, document: SourceDocument) -> None:
    """Set `FURNITURE` on the elements that are not read."""
    headline = _headline(body, document.title or "")
    _mark_landmarks(body, headline)
    has_links = any(map(_leaves_the_page, body.iter("a")))
    has_controls = next(body.iter(*_CONTROL_TAGS), None) is not None
    if not (has_links or has_controls or body.xpath(_FRAMES)):
        return
    _wrap_loose_links(body)
    page = _WebPage(body, headline)
    if page.has_furniture():
        document.is_web_page = True
        page.mark(_extract_article(body, document))


def _headline(body: Element, title: str) -> Element | None:
    """Return the heading that gives most of the page's title, or else its only `h1`."""
    title = title.casefold()
    shown = body.xpath("(.//h1 | .//h2 | .//h3)[not(ancestor-or-self::*[@hidden or self::nav])]")
    headings = [heading for heading in shown if text_of(heading) and not _links_home(heading)]
    frames = set(body.xpath(_FRAMES))
    framed = {heading for heading in headings if not frames.isdisjoint(heading.iterancestors())}
    if framed:
        headings = [each for each in headings if each in framed or not _may_name_the_site(each)]

    in_title = [heading for heading in headings if text_of(heading).casefold() in title]
    if in_title:
        return max(in_title, key=lambda heading: (len(text_of(heading)), heading.tag == "h1"))
    top_headings = [heading for heading in headings if heading.tag == "h1"]
    if len(top_headings) == 1:
        return top_headings[0]
    return None


def _may_name_the_site(heading: Element) -> bool:
    is_short = len(text_of(heading).split()) <= _MAX_SITE_NAME_WORDS
    return is_short and bool(heading.xpath("ancestor::header"))


def _links_home(heading: Element) -> bool:
    links = heading.xpath("(.//a | ancestor::a)/@href")
    return any(re.fullmatch(r"(?:(?:https?:)?//[^/]+)?/?(?:index\.\w+)?", href) for href in links)


def _mark_landmarks(body: Element, headline: Element | None) -> None:
    """Mark the page's own header, footer and sidebars, as HTML defines them.

    Within the text, the same tags hold a chapter's title, a letter's signature or a box.
    """
    sections = "ancestor::article | ancestor::section | ancestor::main | ancestor::blockquote"
    of_the_page = f"[not({sections} | @role | .//article | .//main)]"
    margins = body.xpath(f".//footer{of_the_page}")
    headers = body.xpath(f".//header{of_the_page}")
    if len(headers) == 1 and headline not in headers[0].iter():
        margins += headers
    sidebars = body.xpath(f".//aside{of_the_page}")
    for kind, elements in ((_MARGINS, margins), (_MENUS, sidebars)):
        for element in elements:
            if not _may_be_the_books(element):
                element.set(FURNITURE, kind)
    for element in body.xpath(".//div[@title = 'header' or @title = 'footer']"):  # LibreOffice's
        element.set(FURNITURE, _MARGINS)


def _may_be_the_books(element: Element) -> bool:
    """Whether a landmark may be an epigraph, a box or a signature: prose, or amid paragraphs."""
    has_links = any(map(_leaves_the_page, element.iter("a")))
    has_prose = any(is_prose(text_of(each)) for each in element.iter())
    if has_prose and not has_links and element.tag != "footer":
        return True
    if has_links and not has_prose:
        return False
    before = element.getprevious()
    after = element.getnext()
    text_tags = ("p", "blockquote", *HEADING_TAGS)
    follows_text = before is not None and before.tag in text_tags
    if after is None:
        return follows_text and not has_links and element.getparent().tag != "body"
    return follows_text and after.tag in text_tags


def _wrap_loose_links(body: Element) -> None:
    """Give a block of its own to a row of links that stands between blocks, as in "Home | Shop"."""
    for parent in {link.getparent() for link in body.iter("a")}:
        has_words = any(re.search(r"\w", text) for text in parent.xpath("text()"))
        if has_words or not any(child.tag in BLOCK_TAGS for child in parent):
            continue
        for is_link, run in groupby(list(parent), lambda child: child.tag in ("a", "br")):
            links = list(run)
            if is_link and sum(link.tag == "a" for link in links) > 1:
                row = parent.makeelement("div")
                links[0].addprevious(row)
                row.extend(links)


def _leaves_the_page(link: Element) -> bool:
    return not link.get("href", "#").startswith("#") or link.get("href") == "#"


def _extract_article(body: Element, document: SourceDocument) -> set[Element]:
    """Return the elements with text that readability takes for the article. It may take none."""
    from readability.readability import Document, Unparseable  # slow to import

    elements = list(body.iter())
    for index, element in enumerate(elements):
        element.set(_INDEX, str(index))
    if len(elements) > MAX_EXTRACTED_ELEMENTS:
        return set()
    try:
        summary = Document(etree.tostring(body, encoding="unicode", method="html")).summary()
    except Unparseable as error:
        log.warning("%s: no article was found, so all its prose is read: %s", document.path, error)
        return set()
    article = etree.fromstring(summary.encode(), etree.HTMLParser(encoding="utf-8"))
    # Readability wraps loose text in paragraphs of its own, which have no index.
    indices = article.xpath(f"//text()[normalize-space()]/ancestor::*[@{_INDEX}][1]/@{_INDEX}")
    return {elements[int(index)] for index in indices}


@dataclass(slots=True)
class _TextMeasure:
    """What an element and its descendants hold. Hidden ones and known furniture do not count."""

    chars: int = 0
    link_chars: int = 0
    num_links: int = 0
    """The links that lead to other pages."""
    prose_chars: int = 0
    num_entries: int = 0
    """The items and rows that have words outside their links, as a menu's have not."""
    has_control: bool = False

    @property
    def has_content(self) -> bool:
        """Whether it holds sentences, or a list or a table such as a recipe's."""
        return self.prose_chars > 0 or self.num_entries >= _MIN_ENTRIES

    @property
    def is_widget(self) -> bool:
        return self.is_mostly_links or self.has_control

    @property
    def is_teasers(self) -> bool:
        return self.num_links > 2 and 4 * self.link_chars > self.chars

    @property
    def is_mostly_links(self) -> bool:
        return 2 * self.link_chars > self.chars

    @property
    def has_few_links(self) -> bool:
        return 5 * self.link_chars < self.chars

    @property
    def is_passage(self) -> bool:
        return self.prose_chars >= _MIN_PASSAGE_CHARS and 10 * self.link_chars < self.chars

    @property
    def is_interactive(self) -> bool:
        return self.num_links > 0 or self.has_control

    def add(self, other: "_TextMeasure") -> None:
        self.chars += other.chars
        self.link_chars += other.link_chars
        self.num_links += other.num_links
        self.prose_chars += other.prose_chars
        self.num_entries += other.num_entries
        self.has_control |= other.has_control


class _Zone(Enum):
    """Where an element stands. The nearer to the text, the more it takes to call it furniture."""

    OUTSIDE = auto()
    BESIDE = auto()
    """After the article's element, in the same parent or in the same `main`."""
    EDGE = auto()
    """In the article's element, or after its headline, but before or after its text."""
    TEXT = auto()


class _WebPage:
    def __init__(self, body: Element, headline: Element | None) -> None:
        self._body = body
        self._headline = headline
        self._measures: dict[Element, _TextMeasure] = {}
        """The measure of each block, and of each element that holds a block."""
        self._prose_blocks: list[Element] = []
        self._measure(body)
        self._frames = {each for each in body.xpath(_FRAMES) if each in self._measures}
        """The elements that declare themselves the page's article or its main content."""
        self._mains = set(body.xpath(_MAINS))
        self._frame = body
        self._article: set[Element] = set()
        """The elements of the article, with their ancestors."""
        self._span_of_text = range(0)
        self._span_of_lead = range(0)
        """The positions from the headline to the article's element, if that comes later."""

    def has_furniture(self) -> bool:
        """Whether this is a site's page. Otherwise it is a book, in which names prove nothing."""
        if any(map(_leaves_the_page, self._body.iterfind(".//nav//a"))):
            return True
        framed = _with_ancestors(self._frames)
        for frame in self._frames:
            framed.update(frame.iter())
        for element, measure in self._measures.items():
            is_links = measure.is_mostly_links and not measure.prose_chars
            if is_links and (measure.num_links > 1 or _is_named_furniture(element)):
                return True
            is_outside = self._frames and element not in framed
            if (is_outside or measure.has_control) and _is_named_furniture(element):
                return True
        return False

    def mark(self, extracted: set[Element]) -> None:
        """Mark the furniture. If no article was `extracted`, all the page's prose counts as one."""
        text = {each for each in extracted if not self._is_in_a_notice(each)}
        if not text:
            text = {each for each in self._prose_blocks if not self._is_in_a_notice(each)}
        if not text:
            for element, measure in self._measures.items():
                if measure.is_mostly_links and _is_named_furniture(element):
                    element.set(FURNITURE, _MENUS)
            return

        self._frame = self._find_frame(text)
        strays = text.difference(self._frame.iter())
        if (
            sum(self._measures[each].chars for each in strays if each in self._measures)
            < _FEW_CHARS
        ):
            text -= strays
        positions = [_position(each) for each in text if each is not self._frame] or [0]
        self._span_of_text = range(min(positions), max(positions))
        self._article = _with_ancestors([self._frame, *text])
        if self._headline is not None:
            self._article |= _with_ancestors([self._headline])
            self._span_of_lead = range(_position(self._headline), _position(self._frame))
        self._forget_shared_names()
        self._visit(self._body, _Zone.OUTSIDE)

    def _forget_shared_names(self) -> None:
        """Remove each class that the article has too, as where a builder calls all a "widget"."""
        classes = {each.get("class", "") for each in self._article}
        shared = set(filter(_has_furniture_word, classes))
        for element in self._measures:
            if element.get("class", "") in shared and element not in self._article:
                element.attrib.pop("class", None)

    def _measure(self, element: Element, in_link: bool = False) -> _TextMeasure:
        measure = _TextMeasure(has_control=element.tag in _CONTROL_TAGS)
        is_unread = "hidden" in element.attrib or FURNITURE in element.attrib
        if is_unread or element.tag in ("nav", "svg", "noscript", *_CONTROL_TAGS):
            return measure
        if element.tag == "a" and _leaves_the_page(element):
            in_link = True
            measure.num_links = 1
        own_texts = [element.text, *(child.tail for child in element)]
        measure.chars = sum(len(text.strip(_SEPARATORS)) for text in own_texts if text)
        own_chars = measure.chars
        if in_link:
            measure.link_chars = measure.chars
        holds_blocks = False
        for child in element:
            measure.add(self._measure(child, in_link))
            holds_blocks = holds_blocks or child in self._measures

        if holds_blocks and own_chars > 200 and not in_link:
            measure.prose_chars += own_chars
            self._prose_blocks.append(element)
        elif element.tag in BLOCK_TAGS and not holds_blocks:
            is_all_links = measure.link_chars > 0.9 * measure.chars
            is_list_of_links = measure.is_mostly_links and measure.num_links > 4
            if not is_all_links and not is_list_of_links and is_prose(text_of(element)):
                measure.prose_chars = measure.chars
                self._prose_blocks.append(element)
        is_entry = element.tag in _ENTRY_TAGS and measure.chars > measure.link_chars
        if is_entry and not measure.num_entries and not _has_linked_heading(element):
            measure.num_entries = 1
        if holds_blocks or element.tag in BLOCK_TAGS:
            self._measures[element] = measure
        return measure

    def _is_in_a_notice(self, element: Element) -> bool:
        """Whether an element is in a small menu or notice. Readability may take those."""
        for holder in (element, *element.iterancestors()):
            measure = self._measures.get(holder)
            if measure is None:
                continue
            if measure.chars >= _FEW_CHARS or self._headline in holder.iter(*HEADING_TAGS):
                return False
            is_menu = measure.is_mostly_links and not measure.prose_chars
            is_site_header = holder.tag == "header" and holder.getparent() is self._body
            if is_menu or is_site_header or _is_named_furniture(holder):
                return True
        return False

    def _find_frame(self, text: set[Element]) -> Element:
        """Return the element that holds the article: one that the page declares, if any does."""
        frames = self._frames
        holders = _with_ancestors(text)
        if self._headline is not None:
            for frame in self._headline.iterancestors():
                if frame in frames and frame in holders and self._measures[frame].prose_chars:
                    return frame
        innermost = _common_ancestor(text)
        around = (innermost, *innermost.iterancestors())
        return next((each for each in around if each in frames), innermost)

    def _visit(self, parent: Element, zone: _Zone) -> None:
        """Mark the furniture among an element's descendants."""
        if parent is self._frame and zone is _Zone.OUTSIDE:
            zone = _Zone.EDGE
        children = [child for child in parent if child in self._measures]
        # Readability takes the longest chapter or two. The others are marked up as those are.
        chapter_markups = {_markup_of_section(each) for each in children if each in self._article}
        chapter_markups.discard(None)
        for element in children:
            measure = self._measures[element]
            own_zone = zone
            if zone is _Zone.EDGE and _position(element) in self._span_of_text:
                own_zone = _Zone.TEXT
            elif zone is _Zone.OUTSIDE and _position(element) in self._span_of_lead:
                own_zone = _Zone.EDGE
            elif zone is _Zone.OUTSIDE and self._is_beside_the_frame(element):
                own_zone = _Zone.BESIDE

            if element in self._article:
                self._visit(element, zone)
            elif measure.has_few_links and _markup_of_section(element) in chapter_markups:
                self._visit(element, _Zone.TEXT)
            elif self._is_furniture(element, measure, own_zone):
                element.set(FURNITURE, _MENUS)
            elif own_zone in (_Zone.OUTSIDE, _Zone.BESIDE) and measure.has_content:
                self._visit(element, _Zone.EDGE)
            else:
                self._visit(element, own_zone)

    def _is_beside_the_frame(self, element: Element) -> bool:
        if self._frame in self._mains or _position(element) < _position(self._frame):
            return False
        is_in_main = not self._mains.isdisjoint(element.iterancestors())
        return is_in_main or element.getparent() is self._frame.getparent()

    def _is_furniture(self, element: Element, measure: _TextMeasure, zone: _Zone) -> bool:
        """Judge an element that readability left out."""
        is_inside = zone in (_Zone.EDGE, _Zone.TEXT)
        if element.tag in HEADING_TAGS and (is_inside or heading_level(text_of(element))):
            return False
        if zone is _Zone.TEXT:
            return _is_furniture_amid_text(element, measure)
        if zone is _Zone.EDGE:
            return _is_furniture_at_the_edge(element, measure)

        if _is_named_furniture(element):
            return True
        is_declared = self._frame in self._frames
        may_be_text = zone is _Zone.BESIDE or not is_declared
        if may_be_text and measure.has_content and not _has_linked_heading(element):
            return measure.is_teasers
        if not measure.prose_chars:
            return measure.is_interactive or is_declared
        return not measure.is_passage and (is_declared or measure.is_teasers)


def _is_furniture_amid_text(element: Element, measure: _TextMeasure) -> bool:
    if not _is_named_furniture(element):
        return False
    if measure.is_widget:
        return True
    if measure.prose_chars or measure.chars > _MAX_LABEL_CHARS:
        return False
    # A page builder calls each of the article's headings and lists a widget.
    has_heading = next(element.iter(*HEADING_TAGS), None) is not None
    return measure.is_interactive or not (has_heading or measure.has_content)


def _is_furniture_at_the_edge(element: Element, measure: _TextMeasure) -> bool:
    if element.tag == "p" and ends_sentence(text_of(element)):
        return False
    if not _is_named_furniture(element):
        return measure.is_widget and not measure.has_content and element.tag not in _ITEM_TAGS
    if not measure.prose_chars:
        return True
    is_box = element.tag == "aside" and not _has_furniture_name(element)
    if is_box and not _has_linked_heading(element):
        return measure.is_widget or measure.is_teasers
    return measure.is_interactive


def _has_linked_heading(element: Element) -> bool:
    """Whether an element has a heading that leads to another page, as a teaser has."""
    links = (each.xpath(".//a | ancestor::a") for each in element.iter(*HEADING_TAGS))
    return any(map(_leaves_the_page, chain.from_iterable(links)))


def _markup_of_section(element: Element) -> tuple[str, str, str] | None:
    """Return an element's tag, its class and its heading's tag, if it could be a chapter."""
    heading = next(element.iter(*HEADING_TAGS), None)
    classes = element.get("class", "")
    if heading is None or not (classes or element.tag in ("section", "article")):
        return None
    return element.tag, classes, heading.tag


def _with_ancestors(elements: Iterable[Element]) -> set[Element]:
    found = set()
    for element in elements:
        while element is not None and element not in found:
            found.add(element)
            element = element.getparent()
    return found


def _position(element: Element) -> int:
    return int(element.get(_INDEX))


def _is_named_furniture(element: Element) -> bool:
    if element.tag in _FURNITURE_TAGS or element.get("role") in ("dialog", "alertdialog"):
        return True
    return _has_furniture_name(element)


def _has_furniture_name(element: Element) -> bool:
    names = element.get("class", "")
    # A section's id is made from its heading, which may well be "Related work".
    if element.tag not in ("section", *HEADING_TAGS) and "section" not in names.split():
        names += " " + element.get("id", "")
    return _has_furniture_word(names)


def _has_furniture_word(names: str) -> bool:
    words = _WORD_IN_A_NAME.findall(names)
    return any(_FURNITURE_WORDS.fullmatch(word.lower()) for word in words)


def _common_ancestor(elements: set[Element]) -> Element:
    first = next(iter(elements))
    path = [first, *first.iterancestors()]
    positions = {element: position for position, element in enumerate(path)}
    highest = 0
    for element in elements:
        while element not in positions:
            element = element.getparent()
        highest = max(highest, positions[element])
    return path[highest]
