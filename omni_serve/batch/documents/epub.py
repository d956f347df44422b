"""EPUB 2 and 3: the pages in the order of the spine, and chapters from the table of contents."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from lxml import etree

from omni_serve.batch.documents.draft import MAX_MARKUP_BYTES, Draft
from omni_serve.batch.documents.html import Element, Walker, parse, place, text_of
from omni_serve.batch.documents.prompter import undirected
from omni_serve.errors import ConfigError
from omni_serve.loading.text_file import decode

_LOCKS = {"rights.xml": "Adobe's", "sinf.xml": "Apple's", "license.lcpl": "Readium's"}
_FURNITURE = re.compile(
    r"(?:.*[\W_])?(?:cover|jacket|toc|contents|title|copyright|colophon|imprint|loi)[\W_]?(?:page)?",
    re.IGNORECASE,
)
_FURNITURE_CHARS = 3_000
"""A page with more text than this holds some of the book too, whatever it is called."""


def read_epub(draft: Draft) -> None:
    with zipfile.ZipFile(draft.path) as archive:
        _Epub(archive, draft).read()


class _Epub:
    def __init__(self, archive: zipfile.ZipFile, draft: Draft) -> None:
        self._archive, self._draft = archive, draft
        self._bytes = 0
        self._locked: set[str] = set()
        if "META-INF/encryption.xml" in archive.namelist():  # often for the fonts alone
            references = self._xml("META-INF/encryption.xml").iterfind(".//{*}CipherReference")
            self._locked = {place("", reference.get("URI", "")) for reference in references}
        rootfile = self._xml("META-INF/container.xml").find(".//{*}rootfile")
        self._name = "content.opf" if rootfile is None else rootfile.get("full-path", "")
        self._package = self._xml(self._name)
        self._items = {item.get("id"): item for item in self._package.iterfind(".//{*}item")}

    def read(self) -> None:
        draft, find = self._draft, self._package.iterfind
        draft.title = next(map(text_of, find("{*}metadata//{*}title")), None)
        draft.author = ", ".join(map(text_of, find("{*}metadata//{*}creator")))
        guide = {self._path(page): page.get("type", "") for page in find("{*}guide/{*}reference")}
        spine = {ref.get("idref"): ref.get("linear") for ref in find("{*}spine/{*}itemref")}
        sheets = [self._path(i) for i in self._items.values() if i.get("media-type") == "text/css"]
        css = b"".join(map(self._member, set(sheets).intersection(self._archive.namelist())))
        walker = Walker(draft, css.decode("latin-1"))
        for id, linear in spine.items():
            if (item := self._items.get(id)) is None:
                raise ConfigError(f"{draft.path} is damaged: it does not say where {id!r} is")
            if item.get("media-type", "").startswith("image/"):
                draft.skipped["pictures"] += 1
            elif "nav" in item.get("properties", "").split():
                draft.skipped["tables of contents"] += 1
            elif linear == "no":
                draft.skipped["pages outside the reading order"] += 1
            else:
                page = self._html(name := self._path(item))
                named = any(map(_FURNITURE.fullmatch, [guide.get(name, ""), Path(name).stem]))
                if named and len(text_of(page)) < _FURNITURE_CHARS:
                    draft.skipped["cover, title and copyright pages"] += 1
                else:
                    walker.read(page, name)
        marks = {walker.places.get(target): title for target, title in self._contents() if title}
        starts = [at for at in marks if at is not None and at < len(draft.blocks)]
        for at in starts if len(starts) > 1 else []:  # a single entry is a converter's "Start"
            draft.blocks[at].chapter = undirected(marks[at])

    def _contents(self) -> Iterator[tuple[str, str]]:
        """Each entry's place and title."""
        items = self._items.values()
        navs = [self._path(i) for i in items if "nav" in i.get("properties", "").split()]
        ncxs = [self._path(i) for i in items if i.get("media-type") == "application/x-dtbncx+xml"]
        if navs:
            for nav in self._html(navs[0]).iter("nav"):
                if "toc" in nav.get("epub:type", "toc").split():
                    yield from (
                        (place(navs[0], a.get("href", "")), text_of(a)) for a in nav.iter("a")
                    )
        elif ncxs:
            for point in self._xml(ncxs[0]).iterfind(".//{*}navPoint"):
                label, content = point.find("{*}navLabel"), point.find("{*}content")
                if label is not None and content is not None:
                    yield place(ncxs[0], content.get("src", "")), text_of(label)

    def _path(self, element: Element) -> str:
        return place(self._name, element.get("href", ""))

    def _html(self, name: str) -> Element:
        text = decode(self._member(name), Path(f"{self._draft.path}/{name}"), html=True)
        return parse(text, self._draft)

    def _xml(self, name: str) -> Element:
        parser = etree.XMLParser(resolve_entities=False)
        try:
            return etree.fromstring(self._member(name).lstrip(), parser)
        except etree.XMLSyntaxError as error:
            raise ConfigError(f"{self._draft.path} is damaged: {name}: {error.msg}") from error

    def _member(self, name: str) -> bytes:
        path = self._draft.path
        if name in self._locked:
            names = self._archive.namelist()
            owner = next((f"{o} " for f, o in _LOCKS.items() if f"META-INF/{f}" in names), "")
            raise ConfigError(f"{path} is locked with {owner}DRM, so its text cannot be read")
        try:
            self._bytes += self._archive.getinfo(name).file_size
        except KeyError:
            raise ConfigError(f"{path} is damaged, or no EPUB: it has no {name}") from None
        self._draft.check_size(self._bytes, MAX_MARKUP_BYTES)
        return self._archive.read(name)
