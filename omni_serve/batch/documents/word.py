"""Reads Word's docx by way of HTML, as it stands with every tracked change accepted."""

import re
import zipfile

import docx
from docx.opc.exceptions import OpcError
from docx.oxml.ns import qn
from lxml import etree

from omni_serve.batch.documents.document import MAX_MARKUP_BYTES, SourceDocument
from omni_serve.batch.documents.html import Element, HtmlWalker, text_of
from omni_serve.errors import ConfigError

_TAGS = {"p": "p", "tr": "tr", "tc": "td", "del": "del", "moveFrom": "del", "br": "br", "cr": "br"}
_CHARACTERS = {"tab": " ", "ptab": " ", "noBreakHyphen": "-"}
_UNREAD = {
    "footnoteReference": "notes",
    "endnoteReference": "notes",
    "commentReference": "comments",
    "drawing": "pictures and text boxes",
    "pict": "pictures and text boxes",
    "oMath": "equations",
    "sym": "signs from symbol fonts",
    "object": "embedded files",
    "altChunk": "embedded files",
}
_NOT_TEXT = {"pPr", "rPr", "sectPr", "sdtPr", "Fallback", "rt"}
_STYLES = {
    "(?:toc|contents) .*|table of figures": "nav",
    ".*caption": "figcaption",
    "title": "title-line",
    "subtitle|author|date": "byline",
    "source code": "listing",
}
"""The tag for each style's name. Those that HTML lacks are replaced before the page is read."""
_MAX_STYLE_DEPTH = 10
_VALUE = qn("w:val")


def read_docx(document: SourceDocument) -> None:
    """Add the blocks of the file at `document.path`, with its title and author."""
    with zipfile.ZipFile(document.path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".rels"))]
        document.check_size(sum(part.file_size for part in parts), MAX_MARKUP_BYTES)
    try:
        word_file = docx.Document(str(document.path))  # Its parser expands no entities.
        properties = word_file.core_properties
        body = word_file.element.body
        styles = {style.get(qn("w:styleId")): style for style in word_file.styles.element}
    except (OpcError, KeyError, ValueError, AttributeError, etree.XMLSyntaxError) as error:
        raise ConfigError(f"{document.path} is damaged, or no Word document: {error}") from error
    for link in word_file.part.rels.values():
        is_margin = link.reltype.endswith(("/header", "/footer")) and not link.is_external
        if is_margin and text_of(link.target_part.element):
            document.skipped["headers and footers"] += 1

    document.author = properties.author
    if properties.title != "Word Document":  # python-docx makes this up for a file that has none.
        document.title = properties.title
    page = etree.Element("body")
    _DocxConverter(styles, document).convert_children(body, page)
    _take_title_lines(page, document)
    HtmlWalker(document).read(page)


def _take_title_lines(page: Element, document: SourceDocument) -> None:
    """Take the title from the Title style, and drop the title lines that open the page."""
    titles = [line for line in page.iter("title-line") if text_of(line)]
    if len(titles) == 1:
        document.title = text_of(titles[0])
    else:  # Then Title is the style of the chapters.
        for title in titles:
            title.tag = "h1"
    for line in list(filter(text_of, page)):
        if line.tag not in ("title-line", "byline"):
            break
        document.skipped["lines of title and copyright pages"] += 1
        page.remove(line)
    for line in list(page.iter("title-line", "byline")):
        line.tag = "p"


class _DocxConverter:
    """Builds HTML from WordprocessingML, and counts what it leaves out."""

    def __init__(self, styles: dict[str, Element], document: SourceDocument) -> None:
        self._style_tags = {style_id: _tag_of_style(style_id, styles) for style_id in styles}
        self._skipped = document.skipped

    def convert_children(self, source: Element, parent: Element) -> None:
        """Append the HTML of `source`'s children to `parent`."""
        for element in source.iterchildren(etree.Element):
            self._convert(element, parent)

    def _convert(self, element: Element, parent: Element) -> None:
        name = element.tag.rpartition("}")[2]
        tag = self._html_tag(element, name)
        if name == "p" and _value(element, "{*}pPr/{*}numPr/{*}numId", "0") != "0":
            self._skipped["automatic numbers and bullets"] += 1
        gallery = _value(element, "{*}sdtPr//{*}docPartGallery")

        if name == "p" and _is_rule(element):
            etree.SubElement(parent, "hr")
        elif name in _UNREAD:
            self._skipped[_UNREAD[name]] += 1
        elif name == "r" and _value(element, "{*}rPr/{*}vanish", "0") not in ("0", "false"):
            self._skipped["hidden passages"] += 1
        elif tag == "nav" or "Contents" in gallery:
            self._skipped["lines of contents"] += len(list(element.iter("{*}p")))
        elif tag == "listing":
            self._skipped["code blocks"] += 1
        elif gallery == "Cover Pages":
            self._skipped["cover, title and copyright pages"] += 1
        elif name == "hyperlink" and element.get(qn("w:anchor")) and not element.get(qn("r:id")):
            self.convert_children(element, etree.SubElement(parent, "a", href="#"))
        elif name == "t" or name in _CHARACTERS:
            etree.SubElement(parent, "span").text = _CHARACTERS.get(name, element.text)
        elif name == "p" and _runs_on(element):
            self.convert_children(element, etree.SubElement(parent, "run-on"))
        elif name in _NOT_TEXT:
            return
        elif tag is None:
            self.convert_children(element, parent)
        else:
            converted = etree.SubElement(parent, tag)
            if name == "p":
                _take_in_run_ons(converted)
            self.convert_children(element, converted)

    def _html_tag(self, element: Element, name: str) -> str | None:
        if name == "p":
            style = _value(element, "{*}pPr/{*}pStyle")
            return _heading_tag(element) or self._style_tags.get(style, "p")
        if name == "r":
            style = _value(element, "{*}rPr/{*}rStyle")
            if _is_raised(element) or self._style_tags.get(style) == "sup":
                return "sup"
        return _TAGS.get(name)


def _tag_of_style(style_id: str, styles: dict[str, Element]) -> str:
    """Return the HTML tag for a style, by its name or by that of a style that it is based on."""
    for _ in range(_MAX_STYLE_DEPTH):
        style = styles.get(style_id)
        if style is None:
            break
        name = _value(style, "{*}name").lower()
        for pattern, tag in _STYLES.items():
            if re.fullmatch(pattern, name):
                return tag
        if _is_raised(style) and style.get(qn("w:type")) == "character":
            return "sup"
        if re.fullmatch("heading [1-6]", name):
            return f"h{name[-1]}"
        heading_tag = _heading_tag(style)
        if heading_tag:
            return heading_tag
        style_id = _value(style, "{*}basedOn")
    return "p"


def _take_in_run_ons(paragraph: Element) -> None:
    """Move the paragraphs that run on into `paragraph` to its beginning."""
    previous = paragraph.getprevious()
    while previous is not None and previous.tag == "run-on":
        paragraph.insert(0, previous)
        previous = paragraph.getprevious()


def _is_raised(element: Element) -> bool:
    return _value(element, "{*}rPr/{*}vertAlign") == "superscript"


def _is_rule(paragraph: Element) -> bool:
    drawn = "w:r/w:pict/*[@*[local-name() = 'hr']] or w:pPr/w:pBdr/w:bottom"
    return bool(paragraph.xpath(f"({drawn}) and not(.//w:t)"))


def _runs_on(paragraph: Element) -> bool:
    """Whether a paragraph is only the start of the next: a drop cap, or one with a deleted end."""
    return bool(paragraph.xpath("w:pPr/w:framePr[@w:dropCap != 'none'] | w:pPr/w:rPr/w:del"))


def _heading_tag(element: Element) -> str | None:
    """Return the heading that a paragraph's or a style's outline level stands for."""
    level = _value(element, "{*}pPr/{*}outlineLvl")
    if re.fullmatch("[0-5]", level):
        return f"h{int(level) + 1}"
    return None


def _value(element: Element, path: str, default: str = "") -> str:
    """Return the `w:val` of the element at `path`, or `default` if there is no such element."""
    found = element.find(path)
    if found is None:
        return default
    return found.get(_VALUE, "")
