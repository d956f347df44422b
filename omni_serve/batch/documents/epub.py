"""Reads EPUB 2 and 3: pages in the order of the spine, and chapters from the table of contents."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from lxml import etree

from omni_serve.batch.documents.document import MAX_MARKUP_BYTES, SourceDocument
from omni_serve.batch.documents.html import Element, HtmlWalker, parse, resolve_link, text_of
from omni_serve.batch.documents.paragraphs import without_tags
from omni_serve.errors import ConfigError
from omni_serve.loading.text_file import decode

_DRM_FILES = {"rights.xml": "Adobe's", "sinf.xml": "Apple's", "license.lcpl": "Readium's"}
_FRONT_PAGE_NAME = re.compile(
    r"(?:.*[\W_])?(?:cover|jacket|toc|contents|title|copyright|colophon|imprint|loi)[\W_]?(?:page)?",
    re.IGNORECASE,
)
_MAX_FRONT_PAGE_CHARS = 3_000
"""A page with more text than this holds some of the book too, whatever it is called."""


def read_epub(document: SourceDocument) -> None:
    """Add the blocks of the file at `document.path`, with its title, author and chapters."""
    with zipfile.ZipFile(document.path) as archive:
        _EpubReader(archive, document).read()


class _EpubReader:
    def __init__(self, archive: zipfile.ZipFile, document: SourceDocument) -> None:
        self._archive = archive
        self._document = document
        self._bytes_read = 0
        self._encrypted: set[str] = set()
        if "META-INF/encryption.xml" in archive.namelist():  # Often it names only the fonts.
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

        style_sheets = set(self._files_of_type("text/css")).intersection(self._archive.namelist())
        css = b"".join(map(self._read_file, style_sheets))
        walker = HtmlWalker(self._document, css.decode("latin-1"))
        self._read_spine(walker)
        self._mark_chapters(walker.block_indices)

    def _cover(self) -> bytes | None:
        """Return the picture that EPUB 3 marks as `cover-image`, or that EPUB 2's `meta` names."""
        named = self._package.xpath("//*[local-name() = 'meta'][@name = 'cover']/@content")
        for item in self._items.values():
            is_marked = "cover-image" in item.get("properties", "").split()
            is_named = item.get("id") in named or item.get("href") in named
            name = self._file_of(item)
            is_readable = name in self._archive.namelist() and name not in self._encrypted
            is_picture = item.get("media-type", "").startswith("image/")
            if (is_marked or is_named) and is_picture and is_readable:
                return self._archive.read(name)
        return None

    def _read_spine(self, walker: HtmlWalker) -> None:
        skipped = self._document.skipped
        references = self._package.iterfind("{*}guide/{*}reference")
        guide_types = {self._file_of(each): each.get("type", "") for each in references}
        itemrefs = self._package.iterfind("{*}spine/{*}itemref")
        spine = {itemref.get("idref"): itemref.get("linear") for itemref in itemrefs}
        for item_id, linear in spine.items():
            item = self._items.get(item_id)
            if item is None:
                path = self._document.path
                raise ConfigError(f"{path} is damaged: it does not say where {item_id!r} is")
            if item.get("media-type", "").startswith("image/"):
                skipped["pictures"] += 1
            elif _is_navigation(item):
                skipped["tables of contents"] += 1
            elif linear == "no":
                skipped["pages outside the reading order"] += 1
            else:
                name = self._file_of(item)
                page = self._read_html(name)
                if _is_front_page(page, name, guide_types.get(name, "")):
                    skipped["cover, title and copyright pages"] += 1
                else:
                    walker.read(page, name)

    def _mark_chapters(self, block_indices: dict[str, int]) -> None:
        blocks = self._document.blocks
        titles = {}
        for target, title in self._table_of_contents():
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
        if nav_files:
            for nav in self._read_html(nav_files[0]).iter("nav"):
                if "toc" in nav.get("epub:type", "toc").split():
                    for link in nav.iter("a"):
                        yield resolve_link(nav_files[0], link.get("href", "")), text_of(link)
        elif ncx_files:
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

    def _read_html(self, name: str) -> Element:
        path = Path(f"{self._document.path}/{name}")
        return parse(decode(self._read_file(name), path, html=True), self._document)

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
        try:
            self._bytes_read += self._archive.getinfo(name).file_size
        except KeyError:
            raise ConfigError(f"{path} is damaged, or no EPUB: it has no {name}") from None
        self._document.check_size(self._bytes_read, MAX_MARKUP_BYTES)
        return self._archive.read(name)

    def _drm(self) -> str:
        for file, vendor in _DRM_FILES.items():
            if f"META-INF/{file}" in self._archive.namelist():
                return f"{vendor} DRM"
        return "DRM"


def _is_navigation(item: Element) -> bool:
    return "nav" in item.get("properties", "").split()


def _is_front_page(page: Element, file_name: str, guide_type: str) -> bool:
    """Whether a page is only a cover, a title page, a copyright page or the like."""
    names = [guide_type, Path(file_name).stem]
    is_named_so = any(_FRONT_PAGE_NAME.fullmatch(name) for name in names)
    return is_named_so and len(text_of(page)) < _MAX_FRONT_PAGE_CHARS
