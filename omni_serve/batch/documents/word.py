"""Reads Word's docx by way of HTML, as it stands with every tracked change accepted."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator

from lxml import etree

from omni_serve.batch.documents.document import MAX_MARKUP_BYTES, MAX_XML_TAGS, SourceDocument
from omni_serve.batch.documents.html import HtmlWalker
from omni_serve.batch.documents.html_tree import Element, resolve_link, text_of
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
    "list(?: bullet| number)?(?: \\d)?": "li",
    "verse|poem|poetry": "verse-line",
}
"""The tag for each style's name. Those that HTML lacks are replaced before the page is read."""
_MAX_STYLE_DEPTH = 10
_COUNTED_TAG = re.compile(rb"<(/?)(?:\w+:)?(t|p|tr)[ >]")
_MAX_GATHERED_CHARS = 5_000


def read_docx(document: SourceDocument) -> None:
    """Add the blocks of the file at `document.path`, with its title, author and language.

    Names are matched without their namespace, which Word's Strict format has of its own.
    """
    with zipfile.ZipFile(document.path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".rels"))]
        document.check_size(sum(part.file_size for part in parts), MAX_MARKUP_BYTES)
        try:
            page = _convert_package(archive, document)
        except (KeyError, etree.XMLSyntaxError) as error:
            raise _damaged(document, error.args[0]) from error
    _take_title_lines(page, document)
    HtmlWalker(document).read(page)


def _damaged(document: SourceDocument, cause: str) -> ConfigError:
    return ConfigError(f"{document.path} is damaged, or no Word document: {cause}")


def _convert_package(archive: zipfile.ZipFile, document: SourceDocument) -> Element:
    package_parts = _related_parts(archive, "")
    main_parts = [name for name, kind in package_parts.items() if kind == "officeDocument"]
    if not main_parts:
        raise _damaged(document, "it has no main part")
    _check_counts(archive, main_parts[0], document)

    styles = etree.Element("styles")
    for name, kind in (package_parts | _related_parts(archive, main_parts[0])).items():
        if kind == "styles":
            styles = _read_xml(archive, name)
        elif kind in ("header", "footer") and text_of(_read_xml(archive, name)):
            document.skipped["headers and footers"] += 1
        elif kind == "core-properties":
            properties = _read_xml(archive, name)
            document.author = properties.findtext("{*}creator")
            document.language = properties.findtext("{*}language")
            title = properties.findtext("{*}title")
            if title != "Word Document":  # Some libraries make this up for a file that has none.
                document.title = title

    page = etree.Element("body")
    converter = _DocxConverter(styles, document)
    for element in _children_of_body(archive, main_parts[0], document):
        converter.convert(element, page)
    document.language = converter.main_language() or document.language
    return page


def _related_parts(archive: zipfile.ZipFile, source: str) -> dict[str, str]:
    """Return the files that a part, or for "" the package, refers to, each with its kind."""
    folder, slash, file = source.rpartition("/")
    names = set(archive.namelist())
    relationships = f"{folder}{slash}_rels/{file}.rels"
    if relationships not in names:
        return {}
    kinds = {
        resolve_link(source, each.get("Target", "")): each.get("Type", "").rpartition("/")[2]
        for each in _read_xml(archive, relationships).iterfind("{*}Relationship")
    }
    return {name: kind for name, kind in kinds.items() if name in names}


def _read_xml(archive: zipfile.ZipFile, name: str) -> Element:
    return etree.fromstring(archive.read(name), etree.XMLParser(resolve_entities=False))


def _check_counts(archive: zipfile.ZipFile, name: str, document: SourceDocument) -> None:
    """Refuse too many tags or paragraphs without parsing. A table's row is one paragraph."""
    xml = archive.read(name)
    document.check_count(xml.count(b"<"), MAX_XML_TAGS, "tags")
    document.check_paragraphs(_paragraph_ends(xml))


def _paragraph_ends(xml: bytes) -> Iterator[re.Match[bytes]]:
    has_text = False
    in_row = False
    for match in _COUNTED_TAG.finditer(xml):
        tag = match[1] + match[2]
        if tag in (b"tr", b"/tr"):
            in_row = tag == b"tr"
        if tag == b"/t":
            has_text = True
        elif has_text and tag in (b"/p", b"/tr") and not in_row:
            has_text = False
            yield match


def _children_of_body(
    archive: zipfile.ZipFile, name: str, document: SourceDocument
) -> Iterator[Element]:
    """Yield each paragraph or table as it is parsed, and then free it."""
    tags = ("{*}body", "{*}p", "{*}tbl")
    has_body = False
    with archive.open(name) as file:
        for _, element in etree.iterparse(file, tag=tags, resolve_entities=False):
            parent = element.getparent()
            if _name(element) == "body":
                has_body = True
                yield from element.iterchildren(etree.Element)
            elif parent is not None and _name(parent) == "body":
                finished = [*reversed(list(element.itersiblings(preceding=True))), element]
                yield from (each for each in finished if isinstance(each.tag, str))
                del parent[: len(finished) - 1]
                element.clear()
                element.tag = "done"
    if not has_body:
        raise _damaged(document, f"{name} has no body")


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
    for line in list(page.iter("verse-line")):
        line.tag = "p"
        line.set("class", "verse")


class _DocxConverter:
    """Builds HTML from WordprocessingML, and counts what it leaves out."""

    def __init__(self, styles: Element, document: SourceDocument) -> None:
        by_id = {_attribute(style, "styleId"): style for style in styles.iterfind("{*}style")}
        self._style_tags = {style_id: _tag_of_style(style_id, by_id) for style_id in by_id}
        self._skipped = document.skipped

        self._style_languages = {key: _value(by_id[key], "{*}rPr/{*}lang") for key in by_id}
        normal_styles = [key for key in by_id if _value(by_id[key], "{*}name").lower() == "normal"]
        normal_language = next((self._style_languages[key] for key in normal_styles), "")
        self._default_language = normal_language or _value(styles, "{*}docDefaults//{*}lang")
        self._paragraph_language = ""
        self._chars_by_language: Counter[str] = Counter()

    def main_language(self) -> str:
        """Return the language in which Word checks the spelling of most of the text."""
        counts = self._chars_by_language
        return max(counts, key=counts.__getitem__, default="")

    def _convert_children(self, source: Element, parent: Element) -> None:
        for element in source.iterchildren(etree.Element):
            self.convert(element, parent)

    def convert(self, element: Element, parent: Element) -> None:
        """Append the HTML of `element` to `parent`."""
        name = _name(element)
        if name == "t" or name in _CHARACTERS:
            _append_text(parent, _CHARACTERS.get(name, element.text or ""))
        elif name in _UNREAD:
            self._skipped[_UNREAD[name]] += 1
        elif name == "r":
            self._convert_run(element, parent)
        elif name not in _NOT_TEXT:
            self._convert_container(element, name, parent)

    def _convert_run(self, run: Element, parent: Element) -> None:
        properties = {
            _name(each): _attribute(each, "val")
            for group in run.iterchildren("{*}rPr")
            for each in group.iterchildren(etree.Element)
        }
        if properties.get("vanish", "0") not in ("0", "false", "off"):
            self._skipped["hidden passages"] += 1
            return
        style_tag = self._style_tags.get(properties.get("rStyle", ""))
        if properties.get("vertAlign") == "superscript" or style_tag == "sup":
            parent = etree.SubElement(parent, "sup")
        language = properties.get("lang") or self._paragraph_language or self._default_language
        self._chars_by_language[language] += sum(map(len, run.itertext("{*}t")))
        self._convert_children(run, parent)

    def _convert_container(self, element: Element, name: str, parent: Element) -> None:
        tag = _TAGS.get(name)
        gallery = ""
        if name == "sdt":
            gallery = _value(element, "{*}sdtPr//{*}docPartGallery")
        elif name == "p":
            tag = self._begin_paragraph(element)

        if tag == "nav" or "Contents" in gallery:
            self._skipped["lines of contents"] += len(list(element.iter("{*}p")))
        elif tag == "hr":
            etree.SubElement(parent, "hr")
        elif tag == "listing":
            self._skipped["code blocks"] += 1
        elif gallery == "Cover Pages":
            self._skipped["cover, title and copyright pages"] += 1
        elif (
            name == "hyperlink" and _attribute(element, "anchor") and not _attribute(element, "id")
        ):
            self._convert_children(element, etree.SubElement(parent, "a", href="#"))
        elif tag is None:
            self._convert_children(element, parent)
        elif name != "p" or len(element):
            converted = etree.SubElement(parent, tag)
            if name == "p" and tag != "run-on":
                _take_in_run_ons(converted)
            self._convert_children(element, converted)

    def _begin_paragraph(self, paragraph: Element) -> str:
        """Take in a paragraph's properties, and return its HTML tag."""
        self._paragraph_language = ""
        if next(paragraph.iter("{*}pPr", "{*}pict"), None) is None:
            return "p"
        style = _value(paragraph, "{*}pPr/{*}pStyle")
        self._paragraph_language = self._style_languages.get(style, "")
        tag = _heading_tag(paragraph) or self._style_tags.get(style, "p")
        if _value(paragraph, "{*}pPr/{*}numPr/{*}numId", "0") != "0":
            self._skipped["automatic numbers and bullets"] += 1
            if tag == "p":
                tag = "li"
        if _is_rule(paragraph):
            return "hr"
        if _runs_on(paragraph) and tag not in ("nav", "listing"):
            return "run-on"
        return tag


def _append_text(parent: Element, text: str) -> None:
    """Add text to an element. After much text it gets a child, so that none is copied again."""
    before = parent.text or ""
    if next(iter(parent), None) is None and len(before) < _MAX_GATHERED_CHARS:
        parent.text = before + text
    else:
        etree.SubElement(parent, "span").text = text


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
        if _is_raised(style) and _attribute(style, "type") == "character":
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
    if next(paragraph.iter("{*}t"), None) is not None:
        return False
    shapes = paragraph.iterfind("{*}r/{*}pict/*")
    has_border = paragraph.find("{*}pPr/{*}pBdr/{*}bottom") is not None
    return has_border or any(_attribute(shape, "hr") for shape in shapes)


def _runs_on(paragraph: Element) -> bool:
    """Whether a paragraph is only the start of the next: a drop cap, or one with a deleted end."""
    frames = paragraph.iterfind("{*}pPr/{*}framePr")
    is_drop_cap = any(_attribute(frame, "dropCap") not in ("", "none") for frame in frames)
    return is_drop_cap or paragraph.find("{*}pPr/{*}rPr/{*}del") is not None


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
    return _attribute(found, "val")


def _attribute(element: Element, name: str) -> str:
    """Return the attribute of this name in any namespace, or else ""."""
    for key, value in element.items():
        if key.rpartition("}")[2] == name:
            return value
    return ""


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]
