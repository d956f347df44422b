"""From a file to a book: the paragraphs to say, with its scenes and chapters."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from omni_serve.batch.documents.archive import check_archive
from omni_serve.batch.documents.chapters import mark_chapters, opening_title
from omni_serve.batch.documents.document import MAX_TEXT_BYTES, SourceDocument
from omni_serve.batch.documents.front_matter import without_front_matter
from omni_serve.batch.documents.language import language_tag
from omni_serve.batch.documents.paragraphs import Paragraph, paragraphs_of
from omni_serve.batch.documents.plain import read_plain
from omni_serve.batch.documents.reflow import mend_hyphens, reflow
from omni_serve.batch.documents.typed import drop_gutenberg_notices, drop_typed_furniture
from omni_serve.errors import ConfigError
from omni_serve.loading.text_file import NAME_ENCODING, read_text

log = logging.getLogger("omni_serve")

KINDS = {
    "": "text",
    ".txt": "text",
    ".text": "text",
    ".md": "Markdown",
    ".markdown": "Markdown",
    ".html": "HTML",
    ".htm": "HTML",
    ".xhtml": "HTML",
    ".epub": "EPUB",
    ".docx": "docx",
}


@dataclass(frozen=True)
class Book:
    paragraphs: list[Paragraph]
    title: str | None = None
    author: str | None = None
    language: str | None = None
    """The language that the document declares, as a tag such as "de" or "en-GB"."""
    cover: bytes | None = None
    """An EPUB's cover picture, in whatever format the file has it."""
    skipped: dict[str, int] = field(default_factory=dict)
    """How many of each kind of thing are not read."""


def read_book(
    path: Path,
    encoding: str | None = None,
    spoken_form: bool = True,
    model_tags: Collection[str] = (),
) -> Book:
    """Read a document of any kind, and log a warning for each kind of thing that is left out."""
    document = SourceDocument(path, obeys_tags=spoken_form)
    _read_document(document, encoding)
    mend_hyphens(document.blocks)
    drop_gutenberg_notices(document)
    title = document.title or opening_title(document.blocks) or path.stem
    drop_typed_furniture(document)
    document.blocks = reflow(document.blocks)
    mark_chapters(document.blocks)
    paragraphs = paragraphs_of(document.blocks, spoken_form, model_tags)

    skipped = {kind: count for kind, count in document.skipped.items() if count}
    for kind, count in skipped.items():
        log.warning("%s: not read: %s (%d)", path, kind, count)
    if not paragraphs:
        message = f"{path} holds no text to read"
        if skipped:
            message += f". Not read: {', '.join(skipped)}"
        raise ConfigError(message)
    if any(paragraph.chapter for paragraph in paragraphs) and not paragraphs[0].chapter:
        paragraphs[0] = replace(paragraphs[0], new_scene=False, chapter=title)
    return Book(
        paragraphs,
        title,
        author=document.author or None,
        language=language_tag(document.language),
        cover=document.cover,
        skipped=skipped,
    )


def _read_document(document: SourceDocument, encoding: str | None) -> None:
    path = document.path
    kind = KINDS.get(path.suffix.lower())
    if kind is None:
        raise ConfigError(
            f"--document reads .txt, .md, .html, .epub and .docx files. Save {path} as one of them"
        )
    if kind in ("EPUB", "docx"):
        if encoding is not None:
            raise ConfigError(f"{path} names its own encoding. Leave --encoding out")
        check_archive(path)
    else:
        if path.is_file():
            document.check_size(path.stat().st_size, MAX_TEXT_BYTES)
        text = read_text(path, encoding, NAME_ENCODING, html=kind == "HTML")
        text = without_front_matter(text, document)
    if kind == "text":
        read_plain(text, document)
        return

    try:
        from omni_serve.batch.documents import epub, html, markdown, word
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"reading {kind} needs {error.name}. In the clone, run: pip install '.[documents]'"
        ) from error
    if kind == "EPUB":
        epub.read_epub(document)
    elif kind == "docx":
        word.read_docx(document)
    elif kind == "HTML":
        html.read_html(text, document)
    else:
        markdown.read_markdown(text, document)
