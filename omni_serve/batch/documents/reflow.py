"""Joins what typesetting has parted: a drop cap and its word, a sentence's lines, and a stanza."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import groupby, pairwise

from omni_serve.batch.documents.document import OPENING_QUOTES, WRAP, TextBlock, ends_sentence
from omni_serve.batch.documents.plain import heading_level
from omni_serve.text.characters import mend_broken_words

_BROKEN_WORD = re.compile(rf"(?<![\w‐-])([\w‐-]++){WRAP}([\w‐-]*+)")
_COMPOUND = re.compile(r"(?<![\w‐-])\w++(?:[-‐]\w++)+")
_INITIAL = re.compile(rf"[{OPENING_QUOTES}]?([^\W\d_])")
_WORD = re.compile(r"[^\W\d_]+")
_NO_WORD_BEGINS_SO = re.compile(
    r"[^aeiouy]+$|[lmnr][^aeiouy]|[bcdfgpt][^aeiouyhlrws]|(?:bout|bove|mong|gain|nother|magine)$"
)
"""The rest of a word that begins with A, I or O, which could also be words of their own."""
_NEEDS_A_SEQUEL = re.compile(r" (?:the|an|of|Mr\.|Mrs\.|Ms\.|Dr\.)$")
_LIST_MARK = re.compile(r"\(?[a-z]{1,4}\)|[a-z]\.\s")
_MIN_WRAPPED_CHARS = 30
_MIN_PAGE_END_CHARS = 45
_MAX_VERSE_CHARS = 200
_MAX_UNMARKED_VERSE_CHARS = 70


def reflow(blocks: list[TextBlock]) -> list[TextBlock]:
    """Return the blocks with those that belong together joined. No word is lost or moved."""
    blocks = _attach_initials(blocks)
    blocks = _join_stanzas(blocks)
    blocks = [joined for run in _unfinished_runs(blocks) for joined in _join_sentence(run)]
    mend_hyphens(blocks)
    return blocks


def mend_hyphens(blocks: list[TextBlock]) -> None:
    """Close each word that a line's end broke. It keeps its hyphen if it has one elsewhere."""
    broken_blocks = [block for block in blocks if WRAP in block.text]
    if not broken_blocks:
        return
    compounds = {word.lower() for block in blocks for word in _COMPOUND.findall(block.text)}

    def mend(match: re.Match[str]) -> str:
        head, tail = match.groups()
        if (head + tail).lower() in compounds:
            return head + tail
        return mend_broken_words(f"{head}\n{tail}").replace("\n", " ")

    for block in broken_blocks:
        block.text = _BROKEN_WORD.sub(mend, block.text).replace(WRAP, "")


class _Vocabulary:
    def __init__(self, blocks: list[TextBlock]) -> None:
        self._blocks = blocks

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(word for each in self._blocks for word in _WORD.findall(each.text.lower()))


def _attach_initials(blocks: list[TextBlock]) -> list[TextBlock]:
    """Put each drop cap that is a block of its own before the paragraph that it begins."""
    vocabulary = _Vocabulary(blocks)
    attached = blocks[:1]
    for before, block in pairwise(blocks):
        text = _with_initial(before, block, vocabulary)
        if text is None:
            attached.append(block)
        else:
            attached[-1] = replace(block, text=text, chapter=before.chapter or block.chapter)
    return attached


def _with_initial(initial: TextBlock, block: TextBlock, vocabulary: _Vocabulary) -> str | None:
    """Return the block's text after the initial, or None if that is no drop cap of this block."""
    match = _INITIAL.fullmatch(initial.text)
    if not match or not match[1].isupper() or initial.level or block.level or len(block.text) < 2:
        return None
    letter = match[1]
    first_word = _WORD.search(block.text[:40])
    if first_word is None or initial.role == "item":
        return None
    rest = first_word[0]
    if initial.role == "initial" and rest[0] == letter and len(rest) > 1:
        return block.text  # The style sheet hides the paragraph's own first letter.
    is_small_capitals = initial.role == "initial" and rest.isupper()
    if not (rest.islower() or is_small_capitals):
        return None
    if initial.role != "initial" and rest[0] == letter.lower():
        return None  # The letter heads a part of an index.

    if letter not in "AIO" or first_word.start() > 0:
        return initial.text + block.text
    is_word = vocabulary.counts[rest.lower()] > 1
    makes_word = vocabulary.counts[(letter + rest).lower()] > 0
    if _NO_WORD_BEGINS_SO.match(rest.lower()) or (makes_word and not is_word):
        return initial.text + block.text
    return f"{initial.text} {block.text}"


def _join_stanzas(blocks: list[TextBlock]) -> list[TextBlock]:
    """Make one block of the lines of verse that stand side by side, each in a block of its own."""
    group_sizes = Counter(block.group for block in blocks)
    joined = []
    for _, run in groupby(blocks, _stanza_key):
        lines = list(run)
        if _is_stanza(lines, group_sizes[lines[0].group]):
            text = "\n".join(line.text for line in lines)
            joined.append(replace(lines[0], text=text, role="verse"))
        else:
            joined += lines
    return joined


def _stanza_key(block: TextBlock) -> object:
    """Return a value that neighbours share only if they could be lines of one stanza."""
    max_chars = _MAX_UNMARKED_VERSE_CHARS
    if block.role == "verse":
        max_chars = _MAX_VERSE_CHARS
    is_line = 0 < len(block.text) <= max_chars and "\n" not in block.text
    if not is_line or not block.group or block.level or block.chapter or block.role == "item":
        return id(block)
    return block.group, block.role


def _is_stanza(lines: list[TextBlock], group_size: int) -> bool:
    """Whether lines are verse that runs on. Whole sentences read well as they are."""
    open_lines = [line.text for line in lines[:-1] if not ends_sentence(line.text)]
    if not open_lines or lines[0].role == "verse":
        return bool(open_lines)
    # Without markup, it must be unlike a list, an address, a dialogue or wrapped prose.
    has_the_shape = (
        len(open_lines) >= 2
        and 2 * len(open_lines) >= len(lines)
        and ends_sentence(lines[-1].text)
        and all(len(line.text.split()) >= 4 and not line.text[0].islower() for line in lines)
        and not any(heading_level(line.text) for line in lines)
    )
    stands_apart = len(lines) == group_size
    return has_the_shape and (stands_apart or any(line[-1] in ",;" for line in open_lines))


def _unfinished_runs(blocks: list[TextBlock]) -> Iterator[list[TextBlock]]:
    """Group the blocks so that each one that may break off in mid-sentence is with the next."""
    run = blocks[:1]
    for line, following in pairwise(blocks):
        if not _may_run_on(line, following):
            yield run
            run = []
        run.append(following)
    yield run


def _may_run_on(line: TextBlock, following: TextBlock) -> bool:
    if line.role not in ("prose", "quotation") or following.role != line.role:
        return False
    if line.level or following.level or following.chapter or not following.text:
        return False
    if "\n" in line.text or "\n" in following.text or _LIST_MARK.match(following.text):
        return False
    if heading_level(line.text) or heading_level(following.text):
        return False
    if line.has_gap or following.has_gap:
        return False
    min_chars = _MIN_WRAPPED_CHARS
    if line.group != following.group:  # It may end a page, but a short one is rather an example.
        min_chars = _MIN_PAGE_END_CHARS
    is_long = len(line.text) >= min_chars or _ends_in_hyphen(line.text)
    has_stop = ends_sentence(line.text) and not _NEEDS_A_SEQUEL.search(line.text[-10:])
    return is_long and not has_stop and not line.text.endswith(":")


def _join_sentence(lines: list[TextBlock]) -> list[TextBlock]:
    """Join lines that a converter made paragraphs of, if they go on as one sentence does."""
    if len(lines) < 2 or not (ends_sentence(lines[-1].text) or lines[-1].text.endswith(":")):
        return lines
    breaks = list(pairwise(line.text for line in lines))
    num_plain = sum(_plainly_goes_on(line, following) for line, following in breaks)
    if 3 * num_plain < len(breaks) or all(line[-1] == ";" for line, _ in breaks):
        return lines

    width = max(len(line.text) for line in lines)
    paragraphs = [[lines[0]]]
    for line, following in pairwise(lines):
        is_full = len(line.text) + len(following.text.split()[0]) >= 0.85 * width
        if is_full or _plainly_goes_on(line.text, following.text):
            paragraphs[-1].append(following)
        else:
            paragraphs.append([following])
    return [_as_one_block(paragraph) for paragraph in paragraphs]


def _plainly_goes_on(line: str, following: str) -> bool:
    return following[0].islower() or bool(_NEEDS_A_SEQUEL.search(line[-10:]))


def _as_one_block(lines: list[TextBlock]) -> TextBlock:
    parts = []
    for line in lines[:-1]:
        if _ends_in_hyphen(line.text):
            parts.append(line.text + WRAP)
        else:
            parts.append(line.text + " ")
    return replace(lines[0], text="".join(parts) + lines[-1].text)


def _ends_in_hyphen(line: str) -> bool:
    return bool(re.fullmatch(r"\w[-‐]", line[-2:]))
