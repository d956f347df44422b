"""Word's docx, as it reads with every tracked change accepted."""

import re
import zipfile

import docx
from docx.opc.exceptions import OpcError
from docx.oxml.ns import qn
from lxml import etree

from omni_serve.documents.draft import MAX_MARKUP_BYTES, Draft
from omni_serve.documents.html import Element, Walker, text_of
from omni_serve.errors import ConfigError

_TAGS = {"p": "p", "tr": "tr", "tc": "td", "del": "del", "moveFrom": "del"}
_TAGS |= {"br": "br", "cr": "br"}
_CHARACTERS = {"tab": " ", "noBreakHyphen": "-"}
_UNREAD = {
    "footnoteReference": "notes",
    "endnoteReference": "notes",
    "commentReference": "comments",
    "drawing": "pictures and text boxes",
    "pict": "pictures and text boxes",
    "oMath": "equations",
    "object": "embedded files",
    "altChunk": "embedded files",
}
_NOT_TEXT = {"pPr", "rPr", "sectPr", "sdtPr", "Fallback", "rt"}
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
    draft.title = next(map(text_of, page.iterfind(".//title-line")), named)
    draft.author = about.author
    for title in page.iterfind(".//title-line"):
        title.tag = "p"
    Walker(draft).read(page)


def _tag(id: str, styles: dict[str, Element]) -> str:
    """The HTML for a paragraph of this style, by its name or that of one that it is based on."""
    for _ in range(10):
        if (style := styles.get(id)) is None:
            break
        name = _value(style, "{*}name").lower()
        if name.startswith(("toc ", "contents ", "table of figures")):
            return "nav"
        if name.endswith("caption"):
            return "figcaption"
        if name == "title":
            return "title-line"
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
        elif name == "r" and _value(element, "{*}rPr/{*}vertAlign") == "superscript":
            tag = "sup"

        if name == "p" and _is_rule(element):
            etree.SubElement(parent, "hr")
        elif name in _UNREAD:
            draft.skipped[_UNREAD[name]] += 1
        elif name == "r" and _value(element, "{*}rPr/{*}vanish", "0") not in ("0", "false"):
            draft.skipped["hidden passages"] += 1
        elif tag == "nav" or "Contents" in _value(element, "{*}sdtPr//{*}docPartGallery"):
            draft.skipped["lines of contents"] += len(list(element.iter("{*}p")))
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
