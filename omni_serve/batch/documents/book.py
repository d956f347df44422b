"""From a file to a book: the paragraphs to say, with its scenes and chapters."""

import logging
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from omni_serve.batch.documents.archive import check_archive
from omni_serve.batch.documents.draft import MAX_TEXT_BYTES, Block, Draft
from omni_serve.batch.documents.front_matter import without_front_matter
from omni_serve.batch.documents.plain import CHAPTER, CONTENTS, PART, heading_level, read_plain
from omni_serve.batch.documents.prompter import Prompter, undirected
from omni_serve.errors import ConfigError
from omni_serve.loading.text_file import NAME_ENCODING, read_text

log = logging.getLogger("omni_serve")

KINDS = {"": "text", ".txt": "text", ".text": "text", ".md": "Markdown", ".markdown": "Markdown"}
KINDS |= {".html": "HTML", ".htm": "HTML", ".xhtml": "HTML", ".epub": "EPUB", ".docx": "docx"}
_START = re.compile(r"\*{3} ?START OF TH(?:E|IS) PROJECT GUTENBERG|\*END\*THE SMALL PRINT")
_CREDIT = re.compile(r"Produced by |E-?text prepared by ")
_END = re.compile(r"(?:\*{3} ?)?End of (?:the |this )?Project Gutenberg", re.IGNORECASE)
_NOTES = re.compile(r"(?:foot|end)?notes[.:]?", re.IGNORECASE)
_MARK = re.compile(r"\[(?:\d{1,3}|[A-Z*])\]")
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
_PAGE = re.compile(r"[ .,…]{1,200}(?:\d{1,3}|[ivx]{1,5}|P(?:age|AGE))\Z")
_PAGES = re.compile(r"(?: \d{1,3}\s\D+){2}")
"""In a table of contents whose lines have no gaps between them."""


@dataclass(frozen=True, slots=True)
class Paragraph:
    text: str
    """As a verbatim prompt."""
    new_scene: bool = False
    chapter: str | None = None
    """The title of the chapter that begins with it."""


@dataclass(frozen=True)
class Book:
    paragraphs: list[Paragraph]
    title: str | None = None
    author: str | None = None


def read_book(path: Path, encoding: str | None = None, spoken_form: bool = True) -> Book:
    draft = Draft(path)
    _read(draft, encoding)
    _drop_licence(draft)
    title = draft.title or _title(draft.blocks) or path.stem
    _drop_title_page(draft)
    _drop_contents(draft)
    _drop_notes(draft)
    if not any(block.chapter for block in draft.blocks):
        _mark_chapters(draft.blocks)
    paragraphs = _paragraphs(draft.blocks, Prompter(spoken_form))
    for kind, count in (+draft.skipped).items():
        log.warning("%s: not read: %s (%d)", path, kind, count)
    if not paragraphs:
        raise ConfigError(f"{path} holds no text to read")
    if any(paragraph.chapter for paragraph in paragraphs) and not paragraphs[0].chapter:
        paragraphs[0] = Paragraph(paragraphs[0].text, chapter=title)
    return Book(paragraphs, title, draft.author or None)


def _read(draft: Draft, encoding: str | None) -> None:
    path = draft.path
    if (kind := KINDS.get(path.suffix.lower())) is None:
        raise ConfigError(
            f"--document reads .txt, .md, .html, .epub and .docx files. Save {path} as one of them"
        )
    if kind in ("EPUB", "docx"):
        if encoding is not None:
            raise ConfigError(f"{path} names its own encoding. Leave --encoding out")
        check_archive(path)
    else:
        draft.check_size(path.stat().st_size if path.is_file() else 0, MAX_TEXT_BYTES)
        text = read_text(path, encoding, NAME_ENCODING, html=kind == "HTML")
        text = without_front_matter(text, draft)
    if kind == "text":
        return read_plain(text, draft)
    try:
        from omni_serve.batch.documents import epub, html, markdown, word
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"reading {kind} needs {error.name}. In the clone, run: pip install '.[documents]'"
        ) from error
    if kind == "EPUB":
        epub.read_epub(draft)
    elif kind == "docx":
        word.read_docx(draft)
    elif kind == "HTML":
        html.read_html(text, draft)
    else:
        markdown.read_markdown(text, draft)


def _drop_licence(draft: Draft) -> None:
    blocks = draft.blocks
    start = next((at + 1 for at, block in enumerate(blocks) if _START.search(block.text)), 0)
    if 0 < start < len(blocks) and _CREDIT.match(blocks[start].text):
        start += 1
    ends = (at for at in range(start, len(blocks)) if _END.match(blocks[at].text))
    draft.blocks = blocks[start : next(ends, None)]
    draft.skipped["Project Gutenberg's notices"] += len(blocks) - len(draft.blocks)
    header = "\n".join(block.text for block in blocks[:start])
    about = dict(re.findall(r"^(Title|Author): (.*)", header, re.MULTILINE))
    draft.title, draft.author = about.get("Title", draft.title), about.get("Author", draft.author)


def _drop_title_page(draft: Draft) -> None:
    """A typed one: the lines before any prose, up to the last byline or imprint."""
    end = 0
    for at, block in enumerate(draft.blocks):
        text = block.text
        if _IMPRINT.search(text) or (_BYLINE.match(text) and not block.level):
            end = at + 1 + (text.lower() == "by")
        elif _PROSE.search(text) or CHAPTER.match(text) or CONTENTS.fullmatch(text):
            draft.skipped["lines of title and copyright pages"] += end
            del draft.blocks[:end]
            return


def _gives_page(block: Block) -> bool:
    return bool(_PAGE.search(PART.sub("", CHAPTER.sub("", block.text))))


def _drop_contents(draft: Draft) -> None:
    """After "Contents", the lines that name a chapter which comes later, or that give pages."""
    blocks = draft.blocks
    start = next((at for at, block in enumerate(blocks) if CONTENTS.fullmatch(block.text)), None)
    if start is None:
        return
    later = Counter(map(_label, blocks[start + 1 :]))
    listed: set[str] = set()
    end = start + 1
    while end < len(blocks) - 1:
        before, line, after = blocks[end - 1 : end + 2]
        later[label := _label(line)] -= 1
        if len(after.text) > 2 * _TITLE_LINE_CHARS and not _gives_page(after):
            break  # a chapter itself, whose number a later part has too
        in_column = _gives_page(before) or _gives_page(after) or _PAGES.search(line.text)
        if not later[label] and (label in listed or not (_gives_page(line) and in_column)):
            break
        listed |= {label, _PAGE.sub("", label)}
        end += 1
    # The heading alone may be that of a parcel's contents.
    if end > start + 1 or draft.skipped["lines of contents"] or draft.skipped["tables of contents"]:
        draft.skipped["lines of contents"] += end - start
        del blocks[start:end]


def _label(block: Block) -> str:
    named = PART.match(block.text) or CHAPTER.match(block.text)
    return (named[0] if named else block.text).casefold()


def _drop_notes(draft: Draft) -> None:
    """Marks that are only typed, as in "1932.[7]", with their notes and a heading left bare."""
    notes = {note[0] for block in draft.blocks if (note := _MARK.match(block.text))}
    marks: set[str] = set()

    def unmarked(match: re.Match[str]) -> str:
        """Without a stop before it or a note after, it may be an index, as in items[1]."""
        before = match.string[max(0, match.start() - 1) : match.start()]
        if not before.strip() or not (match[0] in notes or before in '.,;:!?"”’'):
            return match[0]
        marks.add(match[0])
        draft.skipped["footnote marks"] += 1
        return ""

    kept: list[Block] = []
    for block in draft.blocks:
        if (note := re.match(r"(\[\w+\]):? ", block.text)) and note[1] in marks:
            draft.skipped["notes"] += 1
        else:
            block.text = _MARK.sub(unmarked, block.text)
            kept.append(block)
    draft.blocks = []
    for block, following in pairwise([*kept, Block("", 1)]):
        is_bare = not following.text or 0 < following.level <= (block.level or 6)
        if is_bare and _NOTES.fullmatch(block.text):
            draft.skipped["notes"] += 1
        else:
            draft.blocks.append(block)


def _mark_chapters(blocks: list[Block]) -> None:
    """Chapters are the highest headings that repeat. Those of parts do not count for that."""
    if not any(block.level for block in blocks):  # a manuscript whose headings are only bold
        for block in blocks:
            block.level = heading_level(block.text)
    headings = [block for block in blocks if block.level]
    counts = Counter(block.level for block in headings if not PART.match(block.text))
    lowest = min((level for level, count in counts.items() if count > 1), default=6)
    # A title page has headings of any level.
    first = next((at for at, b in enumerate(blocks) if b.level and heading_level(b.text)), 0)
    is_title_page = all(len(block.text) < _TITLE_LINE_CHARS for block in blocks[:first])
    for block in blocks[first * is_title_page :]:
        if block.level and (block.level <= lowest or CHAPTER.match(block.text)):
            block.chapter = undirected(block.text)


def _title(blocks: list[Block]) -> str | None:
    """The opening heading, if no other is as high."""
    top = [block for block in blocks if block.level == 1]
    return undirected(top[0].text) if top and top == blocks[:1] else None


def _paragraphs(blocks: list[Block], prompter: Prompter) -> list[Paragraph]:
    paragraphs: list[Paragraph] = []
    new_scene, chapter, after_heading = False, None, False
    for block in blocks:
        new_scene |= not block.text or (bool(block.level) and not after_heading)
        chapter, after_heading = block.chapter or chapter, bool(block.level)
        for text in prompter.prompts(block.text, bool(block.level)):
            paragraphs.append(Paragraph(text, new_scene, chapter))
            new_scene, chapter = False, None
    return paragraphs
