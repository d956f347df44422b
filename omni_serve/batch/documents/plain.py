"""Plain text: wrapped as Project Gutenberg's is, or with a paragraph a line."""

import re
import statistics
from collections import Counter
from itertools import pairwise

from omni_serve.batch.documents.draft import ORNAMENT, Draft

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
CONTENTS = re.compile(r"(?:table of )?contents[.:]?", re.IGNORECASE)
_NUMERAL = re.compile(rf"(?:\d{{1,3}}|{_ROMAN})\.?|{_ROMAN}\. +[A-Z].{{1,60}}\w")
_HASHES = re.compile(r"(#{1,6}) +(?=\S)")
_STOP = re.compile(r"[.!?…。！？][\"'”’»)\]_*」]*$|[\"”」]$")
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
_HEADING_CHARS = 80
_VERSE_CHARS = 60


def read_plain(text: str, draft: Draft) -> None:
    text = _without_running_heads(text, draft)
    for kind, pattern in _INSERTS.items():
        text = draft.without(pattern, kind, text)
    width = wrap_width(text)
    for block in re.split(r"\n\s*\n", text):
        lines = [line.rstrip() for line in block.split("\n") if line.strip()]
        if lines and CONTENTS.fullmatch(lines[0].strip()):
            draft.add(lines.pop(0), level=2)
        if len(lines) > 2 and sum(bool(heading_level(line)) for line in lines) > 0.7 * len(lines):
            draft.skipped["lines of contents"] += len(lines)
            continue
        for paragraph in _paragraphs(lines, width):
            level = heading_level(paragraph) or 2 * bool(
                len(lines) == 1 and _NUMERAL.fullmatch(paragraph)
            )
            if hashes := _HASHES.match(paragraph):
                paragraph = paragraph[hashes.end() :]
            draft.add(_EMPHASIS.sub(r"\2", _BULLET.sub("", paragraph)), level)


def wrap_width(text: str) -> float | None:
    """About where an editor broke the lines, if most that have a next one end in mid-sentence."""
    lines = (line.rstrip() for line in text.split("\n"))
    inner = [(line, after.lstrip()) for line, after in pairwise(lines) if after and len(line) >= 30]
    broken = [pair for pair in inner if len(pair[0]) <= 130 and not _STOP.search(pair[0])]
    # A poem's lines, or a list's, begin with capitals.
    small = sum(after[0].isalpha() and not after[0].isupper() for _, after in broken)
    wrapped = 2 * len(broken) > len(inner) and 4 * small > len(broken)
    return statistics.median(len(line) for line, _ in broken) if wrapped else None


def looks_like_document(text: str) -> bool:
    """Whether text that was given as a prompt a line is rather Markdown or wrapped prose."""
    if re.search(r"\A---\n\w+:|^#{1,6} \S|^```", text, re.MULTILINE):
        return True
    # Transcripts and search terms also end without a stop, but have no capitals or no stops at all.
    return bool(re.search(r"[.!?。]", text) and not text.islower() and wrap_width(text))


def _without_running_heads(text: str, draft: Draft) -> str:
    """Where form feeds part the pages, drops the first and last lines that many pages share."""
    pages = [page.strip("\n").split("\n") for page in text.split("\f")]
    for edge in (0, -1, 0, -1):  # a head may have two lines
        shapes = [re.sub(r"\d+", "0", page[edge].strip()) if page else "" for page in pages]
        counts = Counter(shapes)
        for page, shape in zip(pages, shapes, strict=True):
            if shape and counts[shape] >= max(3, len(pages) / 3) and not heading_level(shape):
                del page[edge]
                draft.skipped["headers and footers"] += 1
    return "\n".join("\n".join(page).strip("\n") for page in pages)


def heading_level(text: str) -> int:
    text = text.strip()
    if hashes := _HASHES.match(text):
        return len(hashes[1])
    if len(text) > _HEADING_CHARS:
        return 0
    first = text.split("\n")[0]
    return 1 if PART.match(first) else 2 if CHAPTER.match(first) else 0


def _paragraphs(lines: list[str], width: float | None) -> list[str]:
    """Those of one run of lines."""
    if len(lines) == 2 and heading_level("\n".join(lines)) and not _STOP.search(lines[1]):
        return ["\n".join(line.strip() for line in lines)]  # a chapter's number, then its name
    verse = (
        all(len(line.strip()) < _VERSE_CHARS for line in lines)
        and not all(_STOP.search(line) or _stands_alone(line) for line in lines[:-1])
        and not (width and any(line.lstrip()[0].islower() for line in lines))
        and not all(_is_full(line, following, width) for line, following in pairwise(lines))
    )
    parts = [line.strip() for line in lines[:1]]
    for line, following in pairwise(lines):
        parts += [_between(line, following, width, verse), following.strip()]
    return "".join(parts).split("\n\n")


def _between(line: str, following: str, width: float | None, verse: bool) -> str:
    """What a line break means: a new paragraph, a new line, or nothing."""
    ended, full = bool(_STOP.search(line)), _is_full(line, following, width)
    goes_on = following.lstrip()[0].islower() and not ended
    if ORNAMENT.fullmatch(line) or ORNAMENT.fullmatch(following) or _HASHES.match(line):
        return "\n\n"
    if (heading_level(line) and not goes_on) or (_stands_alone(following) and (ended or not full)):
        return "\n\n"
    if verse or (_ITEM.match(following) and (_ITEM.match(line) or not full)):
        return "\n"
    if ended and (not full or _indent(following) > _indent(line)):
        return "\n\n"
    if full or goes_on:
        return "" if re.search(r"(?:\w-|\S—|[\u3000-\u9fff，])$", line[-2:]) else " "
    return "\n"


def _is_full(line: str, following: str, width: float | None) -> bool:
    return width is not None and len(line) + len(following.split()[0]) > 0.8 * width


def _stands_alone(line: str) -> bool:
    return bool(heading_level(line) or ORNAMENT.fullmatch(line))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
