"""Drops the furniture that is only typed, with no markup: notices, contents and notes."""

import re
from collections import Counter, defaultdict, deque
from itertools import pairwise

from omni_serve.batch.documents.document import SourceDocument, TextBlock, is_prose
from omni_serve.batch.documents.plain import CHAPTER, CONTENTS, NUMERAL, PART, heading_level

_GUTENBERG_START = re.compile(
    r"\*{3} ?START OF TH(?:E|IS) PROJECT GUTENBERG|\*END\*THE SMALL PRINT"
)
_GUTENBERG_CREDIT = re.compile(r"Produced by |E-?text prepared by ")
_GUTENBERG_END = re.compile(
    r"\*{3} ?End of (?:the |this )?Project Gutenberg"
    r"|End of (?:the |this )?Project Gutenberg(?:['’]s|\W+E-?(?:book|text))",
    re.IGNORECASE,
)
_NOTES_HEADING = re.compile(
    r"(?:(?:foot ?|end ?)?notes?(?: (?:to|on|for) chapter \w+)?"
    r"|anmerkungen|fußnoten|notas|noten)[.:]?",
    re.IGNORECASE,
)
_NOTE_MARK = re.compile(r"\[(?:\d{1,3}|[A-Z*])\]")
_RAISED_MARK = re.compile(r"(?<=[^\W\d]{3}|..[.,;:!?”’])[⁰¹²³⁴⁵⁶⁷⁸⁹]{1,3}")
_NOTE_NUMBER = re.compile(r"[\[(]?(\d{1,4}|[*†‡§]+)[\])]?[.:]?\s|([⁰¹²³⁴⁵⁶⁷⁸⁹]{1,3})")
_DIGITS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789")
_TITLE_LINE_CHARS = 60
_BYLINE = re.compile(
    r"(?i:(?:a novel |written )?by)(?:\Z|(?:\s(?:and|[A-Z][\w.'’-]*)){2,6}(?<!\.)$)"
)
IMPRINT = re.compile(
    r"^(?:(?:copyright|©)\W+(?:c\W+)?\d{4}|ISBN\b|all rights reserved|no part of this \w+ may"
    r"|this (?:book )?is a work of fiction|(?:about |approx\w*\.? )?[\d,]+ words$"
    r"|(?:first )?(?:published|printed|edition)(?:\W+\w+)?\W+\d{4}\.?$)",
    re.IGNORECASE | re.MULTILINE,
)
_PROSE = re.compile(r"\b[a-z]{2,}[.!?…][\"'”’]?$|.{80}", re.MULTILINE)
_PAGE_NUMBER = re.compile(r"[ .,…]{1,200}(?:\d{1,3}|[ivx]{1,5}|P(?:age|AGE))\Z")
_COLUMN_HEADS = re.compile(r"(?:chap(?:ter)?\.?\s*)?page\.?|chap(?:ter)?\.?", re.IGNORECASE)
_RUN_ON_PAGE_NUMBERS = re.compile(r"(?: \d{1,3}\s\D+){2}")
"""The page numbers in a table of contents whose lines have no gaps between them."""


def drop_typed_furniture(document: SourceDocument) -> None:
    """Drop a typed title page, table of contents and notes, and count them as skipped."""
    if not document.is_web_page:  # There the byline comes after the headline, which is wanted.
        _drop_title_page(document)
    _drop_contents(document)
    _drop_bracketed_notes(document)
    _drop_numbered_notes(document)
    _drop_bare_notes_headings(document)


def drop_gutenberg_notices(document: SourceDocument) -> None:
    """Drop what stands before and after a Project Gutenberg book, but keep its title and author."""
    blocks = document.blocks
    starts = [index for index, block in enumerate(blocks) if _GUTENBERG_START.search(block.text)]
    first_start = min(starts, default=-1)
    kept = []
    in_book = not starts
    last_start = first_start
    for index, block in enumerate(blocks):  # A file may hold several volumes.
        if _GUTENBERG_START.search(block.text):
            in_book = True
            last_start = index
        elif _GUTENBERG_END.match(block.text):
            in_book = False
        elif in_book and not (starts and index == last_start + 1 and _is_credit(block)):
            kept.append(block)
    document.blocks = kept
    document.skipped["Project Gutenberg's notices"] += len(blocks) - len(kept)

    header = "\n".join(block.text for block in blocks[: first_start + 1])
    fields = dict(re.findall(r"^(Title|Author|Language): (.*)", header, re.MULTILINE))
    document.title = fields.get("Title", document.title)
    document.author = fields.get("Author", document.author)
    document.language = document.language or fields.get("Language")


def _is_credit(block: TextBlock) -> bool:
    return bool(_GUTENBERG_CREDIT.match(block.text))


def _drop_title_page(document: SourceDocument) -> None:
    """Drop a typed title page: the lines before any prose, up to the last byline or imprint."""
    end = 0
    for index, block in enumerate(document.blocks):
        text = block.text
        if IMPRINT.search(text) or (_BYLINE.match(text) and not block.level):
            end = index + 1
            if text.lower() == "by":  # The author's name has the next line.
                end += 1
        elif (
            _PROSE.search(text) or is_prose(text) or CHAPTER.match(text) or CONTENTS.fullmatch(text)
        ):
            epigraphs = list(filter(_is_epigraph, document.blocks[:end]))
            document.skipped["lines of title and copyright pages"] += end - len(epigraphs)
            document.blocks[:end] = epigraphs
            return


def _is_epigraph(block: TextBlock) -> bool:
    return block.role in ("quotation", "verse") and not IMPRINT.search(block.text)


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
        # A chapter's name may have a line of its own, under the number.
        is_named_entry = (
            end > heading_index + 1
            and _is_only_a_number(before)
            and _is_title_line(line)
            and not heading_level(line.text)
            and (_gives_page(line) or heading_level(after.text))
        )
        is_column_heads = _COLUMN_HEADS.fullmatch(line.text) and not line.level
        is_entry = later_labels[label] or is_new_entry or is_named_entry
        if not (is_entry or is_column_heads or _is_list_of_pages(line, after)):
            break
        listed_labels |= {label, _PAGE_NUMBER.sub("", label)}
        end += 1
    return end


def _is_only_a_number(block: TextBlock) -> bool:
    """Whether a line is such as "CHAPTER IV.", with at most the heads of columns after it."""
    numbered = PART.match(block.text) or CHAPTER.match(block.text)
    if not numbered:
        return bool(NUMERAL.fullmatch(block.text))
    rest = block.text[numbered.end() :].strip(" .:\n")
    return not rest or bool(_COLUMN_HEADS.fullmatch(rest))


def _is_list_of_pages(block: TextBlock, following: TextBlock) -> bool:
    """Whether a block is several lines with their pages, or the number of such a line."""
    if NUMERAL.fullmatch(block.text):
        return _is_title_line(following) and _gives_page(following)
    lines = block.text.split("\n")
    num_with_pages = sum(1 for line in lines if _PAGE_NUMBER.search(line))
    return num_with_pages > 1 and 2 * num_with_pages >= len(lines)


def _is_title_line(block: TextBlock) -> bool:
    return len(block.text) <= 2 * _TITLE_LINE_CHARS and not is_prose(block.text)


def _gives_page(block: TextBlock) -> bool:
    without_chapter_number = PART.sub("", CHAPTER.sub("", block.text))
    return bool(_PAGE_NUMBER.search(without_chapter_number[-220:]))


def _chapter_label(block: TextBlock) -> str:
    """Return what a heading and its line in the contents have in common, such as "chapter iv"."""
    numbered = PART.match(block.text) or CHAPTER.match(block.text)
    if numbered:
        return numbered[0].casefold()
    return block.text.casefold()


def _drop_bracketed_notes(document: SourceDocument) -> None:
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


def _drop_numbered_notes(document: SourceDocument) -> None:
    """Drop each paragraph under a heading of notes whose number an earlier raised mark gave."""
    marked_blocks: dict[str, deque[TextBlock]] = defaultdict(deque)
    notes_level = 0
    kept: list[TextBlock] = []
    for block in document.blocks:
        if _NOTES_HEADING.fullmatch(block.text):
            notes_level = block.level or 6
        elif 0 < block.level <= notes_level or block.chapter:
            notes_level = 0
        elif notes_level and not block.level:
            number = _note_number(block)
            if marked_blocks[number]:
                _drop_raised_mark(marked_blocks[number].popleft(), number, document)
                document.skipped["notes"] += 1
                continue
        typed_marks = [mark.translate(_DIGITS) for mark in _RAISED_MARK.findall(block.text)]
        for mark in (*block.note_marks, *typed_marks):
            marked_blocks[mark].append(block)
        kept.append(block)
    document.blocks = kept


def _note_number(block: TextBlock) -> str:
    number = _NOTE_NUMBER.match(block.text)
    if block.opening_mark or not number:
        return block.opening_mark
    return number[1] or number[2].translate(_DIGITS)


def _drop_raised_mark(block: TextBlock, number: str, document: SourceDocument) -> None:
    """Take a mark that is typed, as in "closed.¹", out of its paragraph."""
    for mark in _RAISED_MARK.finditer(block.text):
        if mark[0].translate(_DIGITS) == number:
            block.text = block.text[: mark.start()] + block.text[mark.end() :]
            document.skipped["footnote marks"] += 1
            return


def _drop_bare_notes_headings(document: SourceDocument) -> None:
    """Drop a heading such as "Notes" that has nothing left under it."""
    kept: list[TextBlock] = []
    end_of_book = TextBlock("", level=1)
    for block, following in pairwise([*document.blocks, end_of_book]):
        ends_section = following.chapter or 0 < following.level <= (block.level or 6)
        if (ends_section or not following.text) and _NOTES_HEADING.fullmatch(block.text):
            document.skipped["notes"] += 1
        else:
            kept.append(block)
    document.blocks = kept
