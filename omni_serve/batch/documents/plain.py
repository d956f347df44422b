"""Reads plain text, whether wrapped as Project Gutenberg's is, or with a paragraph a line."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from omni_serve.batch.documents.document import (
    MAX_LINES,
    ORNAMENT,
    WRAP,
    SourceDocument,
    TextBlock,
    ends_sentence,
)

_ROMAN = r"(?=[IVXLC])C{0,3}(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})"
_NUMBER = (
    rf"(?:\d{{1,4}}|{_ROMAN}|(?:the )?(?:(?:twen|thir|for|fif|six|seven|eigh|nine)t(?:y|ieth)"
    r"(?:[ -](?=[a-z])(?:one|two|three|four|five|six|seven|eight|nine))?|\w{3,5}teen(?:th)?|one|"
    r"two|three|five|nine|twelve|(?:four|six|seven|ten|eleven)(?:th)?|eighth?|first|second|third|"
    r"fifth|ninth|twelfth|last))\b"
)
# After the number, a sentence such as "Part one was dull." goes on in lower case.
_THEN_A_TITLE = r"(?=\s*(?:$|[.:—–-]|[\"“‘]?[A-ZÀ-Þ]))"
PART = re.compile(rf"(?=[A-Z])(?i:(?:part|book|volume|act|teil|livre) {_NUMBER}){_THEN_A_TITLE}")
CHAPTER = re.compile(
    rf"(?=[A-ZГ])(?i:(?:chapter|letter|canto|stave|kapitel|chapitre|cap[ií]t[uo]lo|hoofdstuk|глава)"
    rf" {_NUMBER}){_THEN_A_TITLE}|第\w{{1,6}}[章回]"
    r"|(?i:prologue|epilogue|preface|foreword|afterword|introduction)(?=\.?$|:)"
)
CONTENTS = re.compile(
    r"(?:(?:table of )?contents|inhalt(?:sverzeichnis)?|table des matières|sommaire|[ií]ndice"
    r"|sum[aá]rio|inhoud(?:sopgave)?)[.:]?",
    re.IGNORECASE,
)
NUMERAL = re.compile(rf"(?:\d{{1,4}}|{_ROMAN})[.:]?")
_NUMBERED_LINE = re.compile(rf"(?:\d{{1,3}}|{_ROMAN})\.?|{_ROMAN}\. +[A-Z].{{1,60}}\w")
_HASHES = re.compile(r"(#{1,6}) +(?=\S)")
_ITEM = re.compile(r"\s*(?:[-*•]|\d{1,3}[.)]) ")
_BULLET = re.compile(r"^[ \t]*[-*•] +(?=[^\s*•-])", re.MULTILINE)
_EMPHASIS = re.compile(r"(?<![\w*])(_{1,2}|\*{1,2})(?=[^\s_*])([^_*]+)(?<=\S)\1(?![_*])")
_INSERT = r"\[(?:{})\b(?:[^\[\]]|\[[^\[\]]{{0,200}}+\]){{0,5000}}+\]"
_INSERTS = {
    "pictures": re.compile(_INSERT.format(r"Illustration|Picture(?! [a-z])")),
    "notes": re.compile(_INSERT.format("Footnote|Sidenote|Transcriber")),
    "page numbers": re.compile(
        r"\[(?:Pg|Page) \w{1,6}\]|^[ \t]*(?:Page \d+(?: of \d+)?|- ?\d{1,4} ?-)[ \t]*$\n?", re.M
    ),
}
_RUN_OF_LINES = re.compile(r"\n[^\S\n]*+\n\s*+\S?")
_NEEDS_NO_SPACE = re.compile(r"(?:\S—|[\u3000-\u9fff，])$")
_HEADING_CHARS = 80
_LONG_HEADING_CHARS = 400
_VERSE_CHARS = 60


def read_plain(text: str, document: SourceDocument) -> None:
    """Add the paragraphs, headings and scene breaks of a plain text to `document`."""
    document.check_count(text.count("\n") + text.count("\f"), MAX_LINES, "lines")
    document.check_paragraphs(_RUN_OF_LINES.finditer(text))
    text = _without_running_heads(text, document)
    for kind, pattern in _INSERTS.items():
        text = document.without(pattern, kind, text)
    width = wrap_width(text)
    for run_of_lines in re.split(r"\n\s*\n", text):
        lines = [line.rstrip() for line in run_of_lines.split("\n") if line.strip()]
        if lines and CONTENTS.fullmatch(lines[0].strip()):
            document.add(TextBlock(lines.pop(0), level=2))
        num_headings = sum(1 for line in lines if heading_level(line))
        if len(lines) > 2 and num_headings > 0.7 * len(lines):
            document.skipped["lines of contents"] += len(lines)
            continue
        for paragraph in _paragraphs(lines, width):
            level = heading_level(paragraph) or _long_heading_level(paragraph)
            if not level and len(lines) == 1 and _NUMBERED_LINE.fullmatch(paragraph):
                level = 2
            block = TextBlock(_without_typed_markup(paragraph), level)
            if _ITEM.match(paragraph):
                block.role = "item"
            document.add(block)


def wrap_width(text: str) -> float | None:
    """Return about where an editor broke the lines, or None if the text is not wrapped.

    It is wrapped if most long lines that another follows end in mid-sentence.
    """
    num_followed = 0
    num_before_lower_case = 0
    broken_lengths = []
    for line, following in pairwise(line.rstrip() for line in text.split("\n")):
        if not following or len(line) < 30:
            continue
        num_followed += 1
        if len(line) <= 130 and not ends_sentence(line):
            broken_lengths.append(len(line))
            initial = following.lstrip()[0]
            if initial.isalpha() and not initial.isupper():
                num_before_lower_case += 1
    if 2 * len(broken_lengths) <= num_followed:
        return None
    if 4 * num_before_lower_case <= len(broken_lengths):
        return None  # The lines of a poem, or of a list, begin with capitals.
    return statistics.median(broken_lengths)


def looks_like_document(text: str) -> bool:
    """Whether text that was given as a prompt a line is rather Markdown or wrapped prose."""
    if re.search(r"\A---\n\w+:|^#{1,6} \S|^```", text, re.MULTILINE):
        return True
    # Transcripts and search terms also end without a stop, but have no capitals or no stops at all.
    return bool(re.search(r"[.!?。]", text) and not text.islower() and wrap_width(text))


def heading_level(text: str) -> int:
    """Return 1 for a part's heading, 2 for a chapter's, the number of any hashes, or else 0."""
    text = text.strip()
    hashes = _HASHES.match(text)
    if hashes:
        return len(hashes[1])
    if len(text) > _HEADING_CHARS:
        return 0
    first_line = text.split("\n")[0]
    if PART.match(first_line):
        return 1
    if CHAPTER.match(first_line):
        return 2
    return 0


def _long_heading_level(text: str) -> int:
    """Return the level of a numbered heading whose name is long, as old novels have them."""
    part = PART.match(text)
    numbered = part or CHAPTER.match(text)
    if not numbered or len(text) > _LONG_HEADING_CHARS:
        return 0
    name = text[numbered.end() :].lstrip(".:—–- ")
    is_one_sentence = not re.search(r"\w{3}[.!?]\s", name) and name[:1].isupper()
    if ends_sentence(name) and not name.isupper() and not is_one_sentence:
        return 0
    if part:
        return 1
    return 2


def _without_running_heads(text: str, document: SourceDocument) -> str:
    """Where form feeds part the pages, drop the first and last lines that many pages share."""
    pages = [page.strip("\n").split("\n") for page in text.split("\f")]
    fewest_repeats = max(3, len(pages) / 3)
    for edge in (0, -1, 0, -1):  # A running head may have two lines.
        pages_by_line = defaultdict(list)
        for page in filter(None, pages):
            line_without_numbers = re.sub(r"\d+", "0", page[edge].strip())
            pages_by_line[line_without_numbers].append(page)
        for line, sharing_pages in pages_by_line.items():
            if line and len(sharing_pages) >= fewest_repeats and not heading_level(line):
                document.skipped["headers and footers"] += len(sharing_pages)
                for page in sharing_pages:
                    del page[edge]
    return "\n".join("\n".join(page).strip("\n") for page in pages)


def _without_typed_markup(paragraph: str) -> str:
    hashes = _HASHES.match(paragraph)
    if hashes:
        paragraph = paragraph[hashes.end() :]
    return _EMPHASIS.sub(r"\2", _BULLET.sub("", paragraph))


def _paragraphs(lines: list[str], width: float | None) -> Iterator[str]:
    """Yield the paragraphs in a run of lines that has no blank one."""
    if not lines:
        return
    if _is_one_heading(lines, width):
        first, *others = (line.strip() for line in lines)
        line_break = "\n"
        is_wrapped = _is_full(first, others[0], width) or others[0][0].islower()
        if is_wrapped and not heading_level("\n".join([first, *others])):
            line_break = " "
        yield first + line_break + " ".join(others)
        return
    is_verse = _is_verse(lines, width)
    parts = [lines[0].strip()]
    for line, following in pairwise(lines):
        line_break = _meaning_of_break(line, following, width, is_verse)
        if line_break == "\n\n":
            yield "".join(parts)
            parts.clear()
        else:
            parts.append(line_break)
        parts.append(following.strip())
    yield "".join(parts)


def _is_one_heading(lines: list[str], width: float | None) -> bool:
    """Whether the lines are a chapter's number and then its name, or one long heading, wrapped."""
    if not 2 <= len(lines) <= 6:
        return False
    text = "\n".join(line.strip() for line in lines)
    if len(lines) == 2 and heading_level(text):
        return not ends_sentence(text)
    if any(map(_stands_alone, lines[1:])) or (ends_sentence(text) and not text.isupper()):
        return False
    is_wrapped = all(_is_full(line, following, width) for line, following in pairwise(lines[1:]))
    return is_wrapped and bool(_long_heading_level(text))


def _is_verse(lines: list[str], width: float | None) -> bool:
    if any(len(line.strip()) >= _VERSE_CHARS for line in lines):
        return False
    if all(ends_sentence(line) or _stands_alone(line) for line in lines[:-1]):
        return False
    if width and any(line.lstrip()[0].islower() for line in lines):
        return False
    return not all(_is_full(line, following, width) for line, following in pairwise(lines))


def _meaning_of_break(line: str, following: str, width: float | None, is_verse: bool) -> str:
    """Return what stands for a line break: a blank line, a new line, a space or nothing."""
    has_stop = ends_sentence(line)
    is_full = _is_full(line, following, width)
    runs_on = following.lstrip()[0].islower() and not has_stop
    if ORNAMENT.fullmatch(line) or ORNAMENT.fullmatch(following) or _HASHES.match(line):
        return "\n\n"
    if heading_level(line) and not runs_on:
        return "\n\n"
    if _stands_alone(following) and (has_stop or not is_full):
        return "\n\n"
    if is_verse or (_ITEM.match(following) and (_ITEM.match(line) or not is_full)):
        return "\n"
    if has_stop and (not is_full or _indent(following) > _indent(line)):
        return "\n\n"
    if not (is_full or runs_on):
        return "\n"
    if re.fullmatch(r"\w[-‐]", line[-2:]):
        return WRAP
    if _NEEDS_NO_SPACE.search(line[-2:]):
        return ""
    return " "


def _is_full(line: str, following: str, width: float | None) -> bool:
    """Whether the next line's first word would hardly have fitted on `line`."""
    return width is not None and len(line) + len(following.split()[0]) > 0.8 * width


def _stands_alone(line: str) -> bool:
    return bool(heading_level(line) or ORNAMENT.fullmatch(line))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
