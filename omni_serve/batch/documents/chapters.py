"""Finds a document's chapters among its headings, and gives each its whole name."""

from collections import Counter
from itertools import pairwise

from omni_serve.batch.documents.document import TextBlock
from omni_serve.batch.documents.paragraphs import without_tags
from omni_serve.batch.documents.plain import CHAPTER, NUMERAL, PART, heading_level

_TITLE_LINE_CHARS = 60


def mark_chapters(blocks: list[TextBlock]) -> None:
    """Set `chapter` on the blocks that begin one, unless a table of contents has done so."""
    if not any(block.chapter for block in blocks):
        _mark_headings(blocks)
    for number, name in pairwise(blocks):
        if number.chapter and _is_only_a_number(number) and _is_name_after(number, name):
            number.chapter = f"{number.chapter.rstrip('.:')}. {without_tags(name.text)}"
            name.chapter = None


def opening_title(blocks: list[TextBlock]) -> str | None:
    """Return the opening heading, if it is of level 1 and no other such heading differs from it."""
    top_headings = {block.text for block in blocks if block.level == 1}
    if len(top_headings) == 1 and blocks[0].level == 1:
        return without_tags(blocks[0].text)
    return None


def _mark_headings(blocks: list[TextBlock]) -> None:
    """Make chapters of the highest level that has several headings, and of those above it.

    Headings of parts are not counted, and a title that is printed twice counts once.
    """
    if not any(block.level for block in blocks):  # a manuscript whose headings are only bold
        for block in blocks:
            block.level = heading_level(block.text)
    headings = Counter((block.level, _words(block)) for block in blocks if block.level)
    levels = Counter(level for level, words in headings if not PART.match(words.title()))
    chapter_level = min((level for level, count in levels.items() if count > 1), default=None)

    for block in blocks[_end_of_title_page(blocks) :]:
        if not block.level:
            continue
        is_chapter = chapter_level is None or block.level <= chapter_level
        is_above_chapters = chapter_level is not None and block.level < chapter_level
        if is_above_chapters and headings[block.level, _words(block)] > 1:
            is_chapter = bool(PART.match(block.text))
        if is_chapter or CHAPTER.match(block.text):
            block.chapter = without_tags(block.text)


def _words(heading: TextBlock) -> str:
    return " ".join(heading.text.casefold().split()).rstrip(".")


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


def _is_only_a_number(heading: TextBlock) -> bool:
    """Whether both the heading and its chapter's title are such as "01" or "Chapter IV"."""
    title = heading.chapter or ""
    if _words(heading) != title.casefold().rstrip("."):
        return False
    numbered = CHAPTER.fullmatch(title.rstrip(".:"))
    return bool(NUMERAL.fullmatch(title) or (numbered and " " in title))


def _is_name_after(number: TextBlock, name: TextBlock) -> bool:
    if not name.text or heading_level(name.text) or NUMERAL.fullmatch(name.text):
        return False
    if name.level:
        return name.level == number.level or (name.level > number.level and not name.chapter)
    is_short = name.role == "prose" and len(name.text) < _TITLE_LINE_CHARS and "\n" not in name.text
    is_title_case = name.text.isupper() or name.text.istitle()
    return is_short and is_title_case and name.text[-1].isalpha()
