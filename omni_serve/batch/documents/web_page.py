"""Finds the furniture around a web page's article: menus, notices, comments and the like.

Readability says where the article is, but its word alone removes nothing, since it also drops
short paragraphs and whole chapters. The markup must agree: an element goes only if it is named as
furniture, is mostly links or a form, or stands outside the page's `main` or `article`.
"""

import logging
import re
from dataclasses import dataclass

from lxml import etree

from omni_serve.batch.documents.document import SourceDocument, is_prose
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
_CONTROL_TAGS = {"input", "button", "select", "textarea"}
_WORD_IN_A_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_INDEX = "data-omni-index"
_MAX_LABEL_CHARS = 40
_MIN_PASSAGE_CHARS = 400
"""Unnamed prose of this length is read even outside `main`, as a book's preface may stand."""


def mark_furniture(body: Element, document: SourceDocument) -> None:
    """Set `FURNITURE` on the elements that are not read."""
    headline = _headline(body, document.title or "")
    _mark_landmarks(body, headline)
    has_frame = body.xpath("boolean(.//article | .//main | .//*[@role = 'main'])")
    if not has_frame and sum(map(_leaves_the_page, body.iter("a"))) < 2:
        return
    page = _WebPage(body, headline)
    if page.has_furniture():
        document.is_web_page = True
        page.mark(_extract_article(body, document))


def _headline(body: Element, title: str) -> Element | None:
    """Return the heading that gives most of the page's title, or else its only `h1`."""
    title = title.casefold()
    shown = body.xpath("(.//h1 | .//h2 | .//h3)[not(ancestor-or-self::*[@hidden or self::nav])]")
    lengths = {}
    for heading in shown:
        text = text_of(heading).casefold()
        if text and text in title:
            lengths[heading] = (len(text), heading.tag == "h1")
    best = max(lengths, key=lengths.__getitem__, default=None)
    if best is not None and not _links_home(best):
        return best
    top_headings = [each for each in shown if each.tag == "h1" and not _links_home(each)]
    if len(top_headings) == 1:
        return top_headings[0]
    return None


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
    # Where the book's own paragraphs stand beside them, they are its boxes and signatures.
    for kind, elements in ((_MARGINS, margins), (_MENUS, sidebars)):
        for element in elements:
            if not _is_amid_prose(element):
                element.set(FURNITURE, kind)
    for element in body.xpath(".//div[@title = 'header' or @title = 'footer']"):  # LibreOffice's
        element.set(FURNITURE, _MARGINS)


def _is_amid_prose(element: Element) -> bool:
    """Whether an element with no links has the text's own blocks before and after it."""
    if any(map(_leaves_the_page, element.iter("a"))):
        return False
    before = element.getprevious()
    after = element.getnext()
    text_tags = ("p", "blockquote", *HEADING_TAGS)
    follows_text = before is not None and before.tag in text_tags
    if after is None:
        return follows_text and element.getparent().tag != "body"
    return follows_text and after.tag in text_tags


def _leaves_the_page(link: Element) -> bool:
    return not link.get("href", "#").startswith("#") or link.get("href") == "#"


def _extract_article(body: Element, document: SourceDocument) -> set[Element] | None:
    """Return the elements with text that readability takes for the article, if it can tell."""
    from readability.readability import Document, Unparseable  # slow to import

    if body.xpath("count(.//*)") > MAX_EXTRACTED_ELEMENTS:
        return None
    elements = list(body.iter())
    for index, element in enumerate(elements):
        element.set(_INDEX, str(index))
    try:
        summary = Document(etree.tostring(body, encoding="unicode", method="html")).summary()
    except Unparseable as error:
        log.warning("%s: no article was found, so all its text is read: %s", document.path, error)
        return None
    article = etree.fromstring(summary.encode(), etree.HTMLParser(encoding="utf-8"))
    # Readability wraps loose text in paragraphs of its own, which have no index.
    indices = article.xpath(f"//text()[normalize-space()]/ancestor::*[@{_INDEX}][1]/@{_INDEX}")
    return {elements[int(index)] for index in indices} or None


@dataclass(slots=True)
class _TextMeasure:
    """What an element and its descendants hold. Hidden ones and known furniture do not count."""

    chars: int = 0
    link_chars: int = 0
    num_links: int = 0
    """The links that lead to other pages."""
    prose_chars: int = 0
    has_control: bool = False

    @property
    def is_mostly_links(self) -> bool:
        return 2 * self.link_chars > self.chars

    @property
    def is_interactive(self) -> bool:
        return self.num_links > 0 or self.has_control

    def add(self, other: "_TextMeasure") -> None:
        self.chars += other.chars
        self.link_chars += other.link_chars
        self.num_links += other.num_links
        self.prose_chars += other.prose_chars
        self.has_control |= other.has_control


class _WebPage:
    def __init__(self, body: Element, headline: Element | None) -> None:
        self._body = body
        self._headline = headline
        self._measures: dict[Element, _TextMeasure] = {}
        """The measure of each block, and of each element that holds a block."""
        self._measure(body)
        self._article: set[Element] = set()
        """The elements of the article, with their ancestors."""
        self._frame: Element = body
        self._frame_is_declared = False
        self._span_of_article = range(0)
        """The positions from the first element that readability took to the last."""
        self._is_after_headline = False

    def has_furniture(self) -> bool:
        """Whether this is a site's page. Otherwise it is a book, in which names prove nothing."""
        if self._body.xpath("boolean(.//nav//a[@href][not(starts-with(@href, '#'))])"):
            return True
        has_frame = self._body.xpath("boolean(.//article | .//main | .//*[@role = 'main'])")
        for element, measure in self._measures.items():
            is_menu = measure.num_links > 1 and measure.is_mostly_links and not measure.prose_chars
            if is_menu or (has_frame and measure.is_interactive and _is_named_furniture(element)):
                return True
        return bool(has_frame) and any(map(self._is_named_outside_frames, self._measures))

    def mark(self, extracted: set[Element] | None) -> None:
        """Mark the furniture. Without an `extracted` article, only menus that say so are marked."""
        if extracted is None:
            for element, measure in self._measures.items():
                if measure.is_mostly_links and _is_named_furniture(element):
                    element.set(FURNITURE, _MENUS)
            return
        self._find_frame(extracted)
        anchors = [each for each in extracted if self._is_within_frame(each)]
        positions = [_position(each) for each in anchors if each is not self._frame] or [0]
        self._span_of_article = range(min(positions), max(positions))
        if self._headline is not None:
            anchors.append(self._headline)
        for element in [self._frame, *anchors]:
            while element is not None and element not in self._article:
                self._article.add(element)
                element = element.getparent()
        self._visit(self._body, in_text=False)

    def _measure(self, element: Element, in_link: bool = False) -> _TextMeasure:
        measure = _TextMeasure(has_control=element.tag in _CONTROL_TAGS)
        is_unread = "hidden" in element.attrib or FURNITURE in element.attrib
        if is_unread or element.tag in ("nav", "svg", "noscript", *_CONTROL_TAGS):
            return measure
        if element.tag == "a" and _leaves_the_page(element):
            in_link = True
            measure.num_links = 1
        own_texts = [element.text, *(child.tail for child in element)]
        measure.chars = sum(len(text.strip()) for text in own_texts if text)
        own_chars = measure.chars
        if in_link:
            measure.link_chars = measure.chars
        holds_blocks = False
        for child in element:
            measure.add(self._measure(child, in_link))
            holds_blocks = holds_blocks or child in self._measures

        if holds_blocks and own_chars > 200 and not in_link:
            measure.prose_chars += own_chars
        elif element.tag in BLOCK_TAGS and not holds_blocks:
            is_all_links = measure.link_chars > 0.9 * measure.chars
            is_list_of_links = measure.is_mostly_links and measure.num_links > 4
            if not is_all_links and not is_list_of_links and is_prose(text_of(element)):
                measure.prose_chars = measure.chars
        if holds_blocks or element.tag in BLOCK_TAGS:
            self._measures[element] = measure
        return measure

    def _is_named_outside_frames(self, element: Element) -> bool:
        frames = "ancestor-or-self::*[self::article or self::main or @role = 'main']"
        return _is_named_furniture(element) and not element.xpath(f"{frames} | .//article")

    def _find_frame(self, extracted: set[Element]) -> None:
        """Choose the element that holds the article: one that the page declares, if it agrees."""
        frames = "self::article or self::main or @role = 'main' or @itemprop = 'articleBody'"
        declared = [each for each in self._body.xpath(f".//*[{frames}]") if each in self._measures]
        # On a short page, or one with long comments, readability may take too much or miss.
        if self._headline is not None:
            around_headline = [each for each in self._headline.iterancestors() if each in declared]
            for frame in around_headline:
                holds_extract = not extracted.isdisjoint(frame.iter())
                if self._measures[frame].prose_chars and holds_extract:
                    self._frame = frame
                    self._frame_is_declared = True
                    break
        if not self._frame_is_declared:
            self._frame = _common_ancestor(extracted)
            for frame in (self._frame, *self._frame.iterancestors()):
                if frame in declared:
                    self._frame = frame
                    self._frame_is_declared = True
                    break
        outside = [
            each for each in extracted if each in self._measures and not self._is_within_frame(each)
        ]
        self._article.update(each for each in outside if not _is_in_named_furniture(each))
        for element in list(self._article):
            self._article.update(element.iterancestors())

    def _is_within_frame(self, element: Element) -> bool:
        return element is self._frame or self._frame in element.iterancestors()

    def _visit(self, parent: Element, in_text: bool) -> None:
        """Mark the furniture among an element's children. `in_text` says that it is the text's."""
        if parent is self._frame:
            in_text = True
            self._is_after_headline = False
        for element in parent:
            if element is self._headline:
                self._is_after_headline = not in_text
            measure = self._measures.get(element)
            if measure is None:
                continue
            if element in self._article:
                self._visit(element, in_text)
            elif self._is_furniture(element, measure, in_text):
                element.set(FURNITURE, _MENUS)
            else:
                self._visit(element, in_text or _is_passage(measure))

    def _is_furniture(self, element: Element, measure: _TextMeasure, in_text: bool) -> bool:
        """Judge an element that readability left out."""
        if element.tag in HEADING_TAGS and (in_text or heading_level(text_of(element))):
            return False
        is_named = _is_named_furniture(element)
        if in_text and _position(element) in self._span_of_article:
            has_content = measure.prose_chars or measure.chars > _MAX_LABEL_CHARS
            return is_named and (not has_content or measure.is_mostly_links or measure.has_control)
        if is_named:
            return not in_text or measure.is_interactive or not measure.prose_chars
        if in_text:
            is_sentence = element.tag == "p" and is_prose(text_of(element))
            is_widget = measure.is_mostly_links or measure.has_control
            return is_widget and not measure.prose_chars and not is_sentence
        if not measure.prose_chars:
            return measure.is_interactive or self._frame_is_declared
        if self._is_after_headline or _is_passage(measure):
            return False
        is_teasers = measure.num_links > 2 and 4 * measure.link_chars > measure.chars
        return self._frame_is_declared or is_teasers


def _position(element: Element) -> int:
    return int(element.get(_INDEX))


def _is_passage(measure: _TextMeasure) -> bool:
    return measure.prose_chars >= _MIN_PASSAGE_CHARS and 10 * measure.link_chars < measure.chars


def _is_named_furniture(element: Element) -> bool:
    if element.tag in _FURNITURE_TAGS or element.get("role") in ("dialog", "alertdialog"):
        return True
    names = element.get("class", "")
    # A section's id is made from its heading, which may well be "Related work".
    if element.tag != "section" and element.tag not in HEADING_TAGS:
        names += " " + element.get("id", "")
    words = _WORD_IN_A_NAME.findall(names)
    return any(_FURNITURE_WORDS.fullmatch(word.lower()) for word in words)


def _is_in_named_furniture(element: Element) -> bool:
    return any(map(_is_named_furniture, (element, *element.iterancestors())))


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
