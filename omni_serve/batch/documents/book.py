"""From a file to a book: the paragraphs to say, with its scenes and chapters."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from omni_serve.batch.documents.archive import check_archive
from omni_serve.batch.documents.document import MAX_TEXT_BYTES, SourceDocument, TextBlock
from omni_serve.batch.documents.front_matter import without_front_matter
from omni_serve.batch.documents.paragraphs import Paragraph, paragraphs_of, without_tags
from omni_serve.batch.documents.plain import CHAPTER, CONTENTS, PART, heading_level, read_plain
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
_GUTENBERG_START = re.compile(
    r"\*{3} ?START OF TH(?:E|IS) PROJECT GUTENBERG|\*END\*THE SMALL PRINT"
)
_GUTENBERG_CREDIT = re.compile(r"Produced by |E-?text prepared by ")
_GUTENBERG_END = re.compile(r"(?:\*{3} ?)?End of (?:the |this )?Project Gutenberg", re.IGNORECASE)
_NOTES_HEADING = re.compile(r"(?:foot|end)?notes[.:]?", re.IGNORECASE)
_NOTE_MARK = re.compile(r"\[(?:\d{1,3}|[A-Z*])\]")
_TITLE_LINE_CHARS = 60
_BYLINE = re.compile(
    r"(?i:(?:a novel |written )?by)(?:\Z|(?:\s(?:and|[A-Z][\w.'’-]*)){2,6}(?<!\.)$)"
)
_IMPRINT = re.compile(
    r"^(?:(?:copyright|©)\W+(?:c\W+)?\d{4}|ISBN\b|all rights reserved|no part of this \w+ may"
    r"|this (?:book )?is a work of fiction|(?:about |approx\w*\.? )?[\d,]+ words$"
    r"|(?:first )?(?:published|printed|edition)(?:\W+\w+)?\W+\d{4}\.?$)",
    re.IGNORECASE | re.MULTILINE,
)
_PROSE = re.compile(r"\b[a-z]{2,}[.!?…][\"'”’]?$|.{80}", re.MULTILINE)
_PAGE_NUMBER = re.compile(r"[ .,…]{1,200}(?:\d{1,3}|[ivx]{1,5}|P(?:age|AGE))\Z")
_RUN_ON_PAGE_NUMBERS = re.compile(r"(?: \d{1,3}\s\D+){2}")
"""The page numbers in a table of contents whose lines have no gaps between them."""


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


def read_book(path: Path, encoding: str | None = None, spoken_form: bool = True) -> Book:
    """Read a document of any kind, and log a warning for each kind of thing that is left out."""
    document = _read_document(path, encoding)
    _drop_gutenberg_notices(document)
    title = document.title or _opening_title(document.blocks) or path.stem
    _drop_title_page(document)
    _drop_contents(document)
    _drop_notes(document)
    _drop_bare_notes_headings(document)
    if not any(block.chapter for block in document.blocks):
        _mark_chapters(document.blocks)
    paragraphs = paragraphs_of(document.blocks, spoken_form)

    skipped = {kind: count for kind, count in document.skipped.items() if count}
    for kind, count in skipped.items():
        log.warning("%s: not read: %s (%d)", path, kind, count)
    if not paragraphs:
        raise ConfigError(f"{path} holds no text to read")
    if any(paragraph.chapter for paragraph in paragraphs) and not paragraphs[0].chapter:
        paragraphs[0] = replace(paragraphs[0], new_scene=False, chapter=title)
    return Book(
        paragraphs,
        title,
        author=document.author or None,
        language=document.language or None,
        cover=document.cover,
        skipped=skipped,
    )


def _read_document(path: Path, encoding: str | None) -> SourceDocument:
    document = SourceDocument(path)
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
        return document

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
    return document


def _drop_gutenberg_notices(document: SourceDocument) -> None:
    """Drop what stands before and after a Project Gutenberg book, but keep its title and author."""
    blocks = document.blocks
    start = 0
    for index, block in enumerate(blocks):
        if _GUTENBERG_START.search(block.text):
            start = index + 1
            break
    if 0 < start < len(blocks) and _GUTENBERG_CREDIT.match(blocks[start].text):
        start += 1
    end = start
    while end < len(blocks) and not _GUTENBERG_END.match(blocks[end].text):
        end += 1
    document.blocks = blocks[start:end]
    document.skipped["Project Gutenberg's notices"] += len(blocks) - len(document.blocks)

    header = "\n".join(block.text for block in blocks[:start])
    fields = dict(re.findall(r"^(Title|Author): (.*)", header, re.MULTILINE))
    document.title = fields.get("Title", document.title)
    document.author = fields.get("Author", document.author)


def _drop_title_page(document: SourceDocument) -> None:
    """Drop a typed title page: the lines before any prose, up to the last byline or imprint."""
    end = 0
    for index, block in enumerate(document.blocks):
        text = block.text
        if _IMPRINT.search(text) or (_BYLINE.match(text) and not block.level):
            end = index + 1
            if text.lower() == "by":  # The author's name has the next line.
                end += 1
        elif _PROSE.search(text) or CHAPTER.match(text) or CONTENTS.fullmatch(text):
            document.skipped["lines of title and copyright pages"] += end
            del document.blocks[:end]
            return


def _drop_contents(document: SourceDocument) -> None:
    """Drop the lines after "Contents" that name a later chapter, or that give page numbers."""
    blocks = document.blocks
    headings = [index for index, block in enumerate(blocks) if CONTENTS.fullmatch(block.text)]
    if not headings:
        return
    start = headings[0]
    end = _end_of_contents(blocks, start)
    # A heading that stands alone may be that of a parcel's contents.
    skipped = document.skipped
    if end > start + 1 or skipped["lines of contents"] or skipped["tables of contents"]:
        skipped["lines of contents"] += end - start
        del blocks[start:end]


def _end_of_contents(blocks: list[TextBlock], heading_index: int) -> int:
    later_labels = Counter(_chapter_label(block) for block in blocks[heading_index + 1 :])
    listed_labels: set[str] = set()
    end = heading_index + 1
    while end < len(blocks) - 1:
        before, line, after = blocks[end - 1 : end + 2]
        label = _chapter_label(line)
        later_labels[label] -= 1
        if len(after.text) > 2 * _TITLE_LINE_CHARS and not _gives_page(after):
            break  # This is a chapter itself, whose number a later part has too.
        is_among_pages = (
            _gives_page(before) or _gives_page(after) or _RUN_ON_PAGE_NUMBERS.search(line.text)
        )
        is_new_entry = label not in listed_labels and _gives_page(line) and is_among_pages
        if not (later_labels[label] or is_new_entry):
            break
        listed_labels |= {label, _PAGE_NUMBER.sub("", label)}
        end += 1
    return end


def _gives_page(block: TextBlock) -> bool:
    without_chapter_number = PART.sub("", CHAPTER.sub("", block.text))
    return bool(_PAGE_NUMBER.search(without_chapter_number))


def _chapter_label(block: TextBlock) -> str:
    """Return what a heading and its line in the contents have in common, such as "chapter iv"."""
    numbered = PART.match(block.text) or CHAPTER.match(block.text)
    if numbered:
        return numbered[0].casefold()
    return block.text.casefold()


def _drop_notes(document: SourceDocument) -> None:
    """Drop footnote marks that are only typed, as in "1932.[7]", and the notes that they name."""
    openings = (_NOTE_MARK.match(block.text) for block in document.blocks)
    marks_with_notes = {opening[0] for opening in openings if opening}
    dropped_marks: set[str] = set()

    def drop_mark(match: re.Match[str]) -> str:
        before = match.string[max(0, match.start() - 1) : match.start()]
        # With no stop before it and no note after, it may be an index, as in items[1].
        if not before.strip() or not (match[0] in marks_with_notes or before in '.,;:!?"”’'):
            return match[0]
        dropped_marks.add(match[0])
        document.skipped["footnote marks"] += 1
        return ""

    kept: list[TextBlock] = []
    for block in document.blocks:
        note = re.match(r"(\[\w+\]):? ", block.text)
        if note and note[1] in dropped_marks:
            document.skipped["notes"] += 1
        else:
            block.text = _NOTE_MARK.sub(drop_mark, block.text)
            kept.append(block)
    document.blocks = kept


def _drop_bare_notes_headings(document: SourceDocument) -> None:
    """Drop a heading such as "Notes" that has nothing left under it."""
    kept: list[TextBlock] = []
    end_of_book = TextBlock("", level=1)
    for block, following in pairwise([*document.blocks, end_of_book]):
        is_bare = not following.text or 0 < following.level <= (block.level or 6)
        if is_bare and _NOTES_HEADING.fullmatch(block.text):
            document.skipped["notes"] += 1
        else:
            kept.append(block)
    document.blocks = kept


def _mark_chapters(blocks: list[TextBlock]) -> None:
    """Make chapters of the highest headings that repeat. Headings of parts are not counted."""
    if not any(block.level for block in blocks):  # a manuscript whose headings are only bold
        for block in blocks:
            block.level = heading_level(block.text)
    counts = Counter(block.level for block in blocks if block.level and not PART.match(block.text))
    chapter_level = min((level for level, count in counts.items() if count > 1), default=6)
    for block in blocks[_end_of_title_page(blocks) :]:
        if block.level and (block.level <= chapter_level or CHAPTER.match(block.text)):
            block.chapter = without_tags(block.text)


def _end_of_title_page(blocks: list[TextBlock]) -> int:
    """Return the index of the first numbered chapter or part, if only short lines come before it.

    Those lines are a title page, whose headings may be of any level.
    """
    for index, block in enumerate(blocks):
        if block.level and heading_level(block.text):
            return index
        if len(block.text) >= _TITLE_LINE_CHARS:
            break
    return 0


def _opening_title(blocks: list[TextBlock]) -> str | None:
    """Return the opening heading, if it is of level 1 and no other heading is."""
    top_headings = [block for block in blocks if block.level == 1]
    if top_headings and top_headings == blocks[:1]:
        return without_tags(top_headings[0].text)
    return None
