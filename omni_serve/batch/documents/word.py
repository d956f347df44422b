"""Word's docx, as it reads with every tracked change accepted."""

import re
import zipfile

import docx
from docx.opc.exceptions import OpcError
from docx.oxml.ns import qn
from lxml import etree

from omni_serve.batch.documents.draft import MAX_MARKUP_BYTES, Draft
from omni_serve.batch.documents.html import Element, Walker, text_of
from omni_serve.errors import ConfigError

_TAGS = {"p": "p", "tr": "tr", "tc": "td", "del": "del", "moveFrom": "del"}
_TAGS |= {"br": "br", "cr": "br"}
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
_VALUE = qn("w:val")


def read_docx(draft: Draft) -> None:
    with zipfile.ZipFile(draft.path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".rels"))]
        draft.check_size(sum(part.file_size for part in parts), MAX_MARKUP_BYTES)
    try:
        document = docx.Document(str(draft.path))  # its parser expands no entities
        about, body = document.core_properties, document.element.body
        styles = {style.get(qn("w:styleId")): style for style in document.styles.element}
    except (OpcError, KeyError, ValueError, AttributeError, etree.XMLSyntaxError) as error:
        raise ConfigError(f"{draft.path} is damaged, or no Word document: {error}") from error
    for link in document.part.rels.values():
        if link.reltype.endswith(("/header", "/footer")) and not link.is_external:
            draft.skipped["headers and footers"] += bool(text_of(link.target_part.element))
    page = etree.Element("body")
    _convert(body, page, {id: _tag(id, styles) for id in styles}, draft)
    # For a file that has no properties, the library makes up this title.
    named = about.title if about.title != "Word Document" else None
    titles = [line for line in page.iter("title-line") if text_of(line)]
    draft.title = text_of(titles[0]) if len(titles) == 1 else named
    draft.author = about.author
    if len(titles) > 1:  # then it is the style of the chapters
        for title in titles:
            title.tag = "h1"
    for line in list(filter(text_of, page)):
        if line.tag not in ("title-line", "byline"):
            break
        draft.skipped["lines of title and copyright pages"] += 1
        page.remove(line)
    for line in list(page.iter("title-line", "byline")):
        line.tag = "p"
    Walker(draft).read(page)


def _tag(id: str, styles: dict[str, Element]) -> str:
    """The HTML for text of this style, by its name or that of one that it is based on."""
    for _ in range(10):
        if (style := styles.get(id)) is None:
            break
        name = _value(style, "{*}name").lower()
        if tag := next((tag for key, tag in _STYLES.items() if re.fullmatch(key, name)), None):
            return tag
        if _is_raised(style) and style.get(qn("w:type")) == "character":
            return "sup"
        if heading := re.fullmatch("heading ([1-6])", name):
            return f"h{heading[1]}"
        if tag := _outline(style):
            return tag
        id = _value(style, "{*}basedOn")
    return "p"


def _convert(source: Element, parent: Element, tags: dict[str, str], draft: Draft) -> None:
    """Appends the HTML of `source`'s children to `parent`."""
    for element in source.iterchildren(etree.Element):
        name = element.tag.rpartition("}")[2]
        tag = _TAGS.get(name)
        if name == "p":
            tag = _outline(element) or tags.get(_value(element, "{*}pPr/{*}pStyle"), "p")
            numbered = _value(element, "{*}pPr/{*}numPr/{*}numId", "0") != "0"
            draft.skipped["automatic numbers and bullets"] += numbered
        elif name == "r":
            is_raised = (
                _is_raised(element) or tags.get(_value(element, "{*}rPr/{*}rStyle")) == "sup"
            )
            tag = "sup" if is_raised else None
        gallery = _value(element, "{*}sdtPr//{*}docPartGallery")

        if name == "p" and _is_rule(element):
            etree.SubElement(parent, "hr")
        elif name in _UNREAD:
            draft.skipped[_UNREAD[name]] += 1
        elif name == "r" and _value(element, "{*}rPr/{*}vanish", "0") not in ("0", "false"):
            draft.skipped["hidden passages"] += 1
        elif tag == "nav" or "Contents" in gallery:
            draft.skipped["lines of contents"] += len(list(element.iter("{*}p")))
        elif gallery == "Cover Pages" or tag == "listing":
            draft.skipped["code blocks" if tag else "cover, title and copyright pages"] += 1
        elif name == "hyperlink" and element.get(qn("w:anchor")) and not element.get(qn("r:id")):
            _convert(element, etree.SubElement(parent, "a", href="#"), tags, draft)
        elif name == "t" or name in _CHARACTERS:
            etree.SubElement(parent, "span").text = _CHARACTERS.get(name, element.text)
        elif name == "p" and _runs_on(element):
            _convert(element, etree.SubElement(parent, "run-on"), tags, draft)
        elif name not in _NOT_TEXT:
            holder = etree.SubElement(parent, tag) if tag else parent
            while name == "p" and (before := holder.getprevious()) is not None:
                if before.tag != "run-on":
                    break
                holder.insert(0, before)
            _convert(element, holder, tags, draft)


def _is_raised(element: Element) -> bool:
    return _value(element, "{*}rPr/{*}vertAlign") == "superscript"


def _is_rule(paragraph: Element) -> bool:
    drawn = "w:r/w:pict/*[@*[local-name() = 'hr']] or w:pPr/w:pBdr/w:bottom"
    return bool(paragraph.xpath(f"({drawn}) and not(.//w:t)"))


def _runs_on(paragraph: Element) -> bool:
    """A drop cap is a paragraph of its own, and a tracked change may delete a paragraph's end."""
    return bool(paragraph.xpath("w:pPr/w:framePr[@w:dropCap != 'none'] | w:pPr/w:rPr/w:del"))


def _outline(element: Element) -> str | None:
    level = _value(element, "{*}pPr/{*}outlineLvl")
    return f"h{int(level) + 1}" if re.fullmatch("[0-5]", level) else None


def _value(element: Element, path: str, absent: str = "") -> str:
    found = element.find(path)
    return absent if found is None else found.get(_VALUE, "")
