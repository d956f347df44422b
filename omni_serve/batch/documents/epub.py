"""Reads EPUB 2 and 3: pages in the order of the spine, and chapters from the table of contents."""

import logging
import re
import unicodedata
import zipfile
from collections.abc import Iterator
from pathlib import Path

from lxml import etree

from omni_serve.batch.documents.css import PageStyles
from omni_serve.batch.documents.document import MAX_MARKUP_BYTES, SourceDocument
from omni_serve.batch.documents.front_pages import front_page_named, front_page_of_file
from omni_serve.batch.documents.html import HtmlWalker, declared_language
from omni_serve.batch.documents.html_tree import (
    HEADING_TAGS,
    Element,
    check_markup,
    parse,
    resolve_link,
    text_of,
)
from omni_serve.batch.documents.paragraphs import without_tags
from omni_serve.errors import ConfigError
from omni_serve.loading.text_file import decode

log = logging.getLogger("omni_serve")

_DRM_FILES = {"rights.xml": "Adobe's", "sinf.xml": "Apple's", "license.lcpl": "Readium's"}
_UTF8_FLAG = 0x800
_SENTENCE = re.compile(r"\w{2}[.!?…]$|[。！？]|\w [a-z]+ [a-z]")
"""Part of a sentence, which the labels of a map or a chart seldom are."""
_SVG = "image/svg+xml"


def read_epub(document: SourceDocument) -> None:
    """Add the blocks of the file at `document.path`, with its title, author and chapters."""
    with zipfile.ZipFile(document.path) as archive:
        _EpubReader(archive, document).read()


class _EpubReader:
    def __init__(self, archive: zipfile.ZipFile, document: SourceDocument) -> None:
        self._archive = archive
        self._document = document
        self._entries = {_stored_name(entry): entry for entry in archive.infolist()}
        self._entries_by_folded_name = {_fold(name): entry for name, entry in self._entries.items()}
        self._files_read: set[str] = set()
        self._bytes_read = 0
        self._encrypted: set[str] = set()
        if self._find("META-INF/encryption.xml"):  # Often it names only the fonts.
            references = self._read_xml("META-INF/encryption.xml").iterfind(".//{*}CipherReference")
            self._encrypted = {resolve_link("", each.get("URI", "")) for each in references}

        self._package_name = "content.opf"
        rootfile = self._read_xml("META-INF/container.xml").find(".//{*}rootfile")
        if rootfile is not None:
            self._package_name = rootfile.get("full-path", "")
        self._package = self._read_xml(self._package_name)
        self._items = {item.get("id"): item for item in self._package.iterfind(".//{*}item")}

    def read(self) -> None:
        titles = self._package.iterfind("{*}metadata//{*}title")
        creators = self._package.iterfind("{*}metadata//{*}creator")
        self._document.title = next(map(text_of, titles), None)
        self._document.author = ", ".join(map(text_of, creators))
        languages = self._package.iterfind("{*}metadata//{*}language")
        self._document.language = next(map(text_of, languages), None)
        self._document.cover = self._cover()

        contents = list(self._table_of_contents())
        pages = self._pages({target.partition("#")[0] for target, _ in contents})
        check_markup(map(self._read_text, pages), self._document)
        walker = HtmlWalker(self._document)
        styles = PageStyles(self._read_style_sheet)
        for name, guide_type in pages.items():
            self._read_page(name, guide_type, walker, styles)
        self._mark_chapters(contents, walker.block_indices)

    def _cover(self) -> bytes | None:
        """Return the picture that EPUB 3 marks as `cover-image`, or that EPUB 2's `meta` names."""
        named = self._package.xpath("//*[local-name() = 'meta'][@name = 'cover']/@content")
        for item in self._items.values():
            is_marked = "cover-image" in item.get("properties", "").split()
            is_named = item.get("id") in named or item.get("href") in named
            name = self._file_of(item)
            entry = self._find(name)
            is_picture = item.get("media-type", "").startswith("image/")
            if (is_marked or is_named) and is_picture and entry and name not in self._encrypted:
                return self._archive.read(entry)
        return None

    def _pages(self, listed_files: set[str]) -> dict[str, str]:
        """Return the files to read, in order, each with the type that the guide gives it."""
        skipped = self._document.skipped
        references = self._package.iterfind("{*}guide/{*}reference")
        guide_types = {self._file_of(each): each.get("type", "") for each in references}
        itemrefs = self._package.iterfind("{*}spine/{*}itemref")
        spine = {itemref.get("idref", ""): itemref.get("linear") for itemref in itemrefs}
        pages = {}
        before_contents = bool(listed_files)
        for item_id, linear in spine.items():
            item = self._items.get(item_id, etree.Element("item"))
            name = item_id
            if item.get("href"):
                name = self._file_of(item)
            media_type = item.get("media-type", "")
            guide_type = guide_types.get(name, "")
            if _is_navigation(item):
                guide_type = "toc"
            before_contents = before_contents and name not in listed_files
            if media_type.startswith("image/") and media_type != _SVG:
                skipped["pictures"] += 1
            elif linear == "no":
                skipped["pages outside the reading order"] += 1
            elif self._find(name):
                pages[name] = guide_type
            elif before_contents or any(
                map(_names_a_front_page, (guide_type, _stem(name), item_id))
            ):
                log.warning("%s: the front page %s is missing", self._document.path, name)
            else:
                raise self._missing(name)
        return pages

    def _read_page(
        self, name: str, guide_type: str, walker: HtmlWalker, styles: PageStyles
    ) -> None:
        document = self._document
        root = parse(self._read_text(name), document)
        document.language = document.language or declared_language(root)
        styles.apply(root, name)
        etree.strip_elements(root, "title", with_tail=False)
        _take_text_from_svg(root, document)
        front_page = front_page_of_file(root, _stem(name), guide_type, document.title)
        walker.read(root, name, front_page)

    def _mark_chapters(
        self, contents: list[tuple[str, str]], block_indices: dict[str, int]
    ) -> None:
        blocks = self._document.blocks
        titles = {}
        for target, title in contents:
            index = block_indices.get(target)
            if title and index is not None and index < len(blocks):
                titles[index] = title
        if len(titles) > 1:  # A single entry is a converter's "Start".
            for index, title in titles.items():
                blocks[index].chapter = without_tags(title)

    def _table_of_contents(self) -> Iterator[tuple[str, str]]:
        """Yield each entry's target and title, from EPUB 3's `nav` or else EPUB 2's NCX."""
        nav_files = [self._file_of(item) for item in self._items.values() if _is_navigation(item)]
        ncx_files = self._files_of_type("application/x-dtbncx+xml")
        if nav_files and self._find(nav_files[0]):
            for nav in parse(self._read_text(nav_files[0]), self._document).iter("nav"):
                if "toc" in nav.get("epub:type", "toc").split():
                    for link in nav.iter("a"):
                        yield resolve_link(nav_files[0], link.get("href", "")), text_of(link)
        elif ncx_files and self._find(ncx_files[0]):
            for point in self._read_xml(ncx_files[0]).iterfind(".//{*}navPoint"):
                label = point.find("{*}navLabel")
                content = point.find("{*}content")
                if label is not None and content is not None:
                    yield resolve_link(ncx_files[0], content.get("src", "")), text_of(label)

    def _files_of_type(self, media_type: str) -> list[str]:
        items = self._items.values()
        return [self._file_of(item) for item in items if item.get("media-type") == media_type]

    def _file_of(self, element: Element) -> str:
        return resolve_link(self._package_name, element.get("href", ""))

    def _read_text(self, name: str) -> str:
        return decode(self._read_file(name), Path(f"{self._document.path}/{name}"), html=True)

    def _read_style_sheet(self, name: str) -> str:
        if not self._find(name) or name in self._encrypted:
            return ""
        return self._read_file(name).decode("utf-8-sig", errors="replace")

    def _read_xml(self, name: str) -> Element:
        parser = etree.XMLParser(resolve_entities=False)
        try:
            return etree.fromstring(self._read_file(name).lstrip(), parser)
        except etree.XMLSyntaxError as error:
            raise ConfigError(f"{self._document.path} is damaged: {name}: {error.msg}") from error

    def _read_file(self, name: str) -> bytes:
        path = self._document.path
        if name in self._encrypted:
            raise ConfigError(f"{path} is locked with {self._drm()}, so its text cannot be read")
        entry = self._find(name)
        if entry is None:
            raise self._missing(name)
        if name not in self._files_read:
            self._files_read.add(name)
            self._bytes_read += entry.file_size
            self._document.check_size(self._bytes_read, MAX_MARKUP_BYTES)
        return self._archive.read(entry)

    def _find(self, name: str) -> zipfile.ZipInfo | None:
        return self._entries.get(name) or self._entries_by_folded_name.get(_fold(name))

    def _missing(self, name: str) -> ConfigError:
        return ConfigError(f"{self._document.path} is damaged, or no EPUB: it has no {name}")

    def _drm(self) -> str:
        for file, vendor in _DRM_FILES.items():
            if self._find(f"META-INF/{file}"):
                return f"{vendor} DRM"
        return "DRM"


def _is_navigation(item: Element) -> bool:
    return "nav" in item.get("properties", "").split()


def _names_a_front_page(name: str) -> bool:
    """Whether any word of a name such as "front_cover1" suggests one."""
    return any(map(front_page_named, re.findall(r"[A-Za-z]+", name)))


def _stem(name: str) -> str:
    return Path(name).stem


def _stored_name(entry: zipfile.ZipInfo) -> str:
    """An EPUB's names are UTF-8, but without the flag that says so, zipfile takes them as cp437."""
    if entry.flag_bits & _UTF8_FLAG:
        return entry.filename
    return entry.filename.encode("cp437").decode(errors="replace")


def _fold(name: str) -> str:
    """Books made on Windows or macOS may differ from their links in case, accents or slashes."""
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/")


def _take_text_from_svg(root: Element, document: SourceDocument) -> None:
    """Turn the words of an SVG picture into text, if it is a heading or a page of sentences.

    Other pictures' words, such as a map's, are counted and left out.
    """
    pictures = root.xpath("//svg[.//text[normalize-space()]][not(ancestor::svg)]")
    is_whole_page = not root.xpath("boolean(//text()[normalize-space()][not(ancestor::svg)])")
    for picture in pictures:
        for span in picture.xpath(".//tspan[@y or @dy]"):  # Each of these begins a line.
            span.text = " " + (span.text or "")
        lines = [text_of(text) for text in picture.iter("text")]
        is_heading = next(picture.iterancestors(*HEADING_TAGS), None) is not None
        has_sentences = any(map(_SENTENCE.search, lines))
        tail = picture.tail
        picture.clear()
        picture.tail = tail
        picture.tag = "span"
        if is_heading:
            picture.text = " ".join(lines)
        elif is_whole_page and has_sentences:
            picture.tag = "p"
            for line in filter(None, lines):
                etree.SubElement(picture, "br").tail = line
        else:
            document.skipped["words in SVG pictures"] += 1
