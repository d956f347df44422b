"""Finds the blocks that are not read aloud in a stream of text, however the stream is cut.

They are fenced code, comments, and elements such as `<think>`. Each decision looks a bounded way
back and ahead, so the result depends on the text alone and the time is linear.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from omni_serve.text.spans import BlockStart, SkippedBlock

COMMENT_OPENING = "<!--"

_MAX_FENCE_CHARS = 200
_LOOK_BACK = 256
"""More than a title, or than the longest closing mark."""
_SIGNIFICANT_FENCE_CHARS = 8
"""A fence this long closes any block. That bounds how often a text is searched for a closing."""

_HIDDEN_ELEMENTS = "(?i:think|thinking|thought|reasoning|scratchpad|script|style)"
_OPENING = re.compile(
    rf"(?<!`)`{{3,{_MAX_FENCE_CHARS}}}|(?<!~)~{{3,{_MAX_FENCE_CHARS}}}"
    rf"|{COMMENT_OPENING}|<{_HIDDEN_ELEMENTS}>"
)
_INCOMPLETE_OPENING = re.compile(r"(?:``?|~~?|<!-?|<[a-zA-Z]{0,10})\Z")
_LANGUAGE_NAME = re.compile(r"[\w+#.-]{0,48}[ \t\r]{0,48}")
_REST_OF_LINE = re.compile(r"[^\n`~]{0,48}")
_SPACES = re.compile(r"[ \t\r]{0,48}")
_NEXT_WORD = re.compile(r"(?: [a-z]{0,36})?")
_NAMES_AN_ELEMENT = re.compile(r" (?:tag|block|element|token|and\b|[a-z]+s\b)")
_BEFORE_A_SENTENCE = re.compile(
    r"(?:\n|[.!?…][\"'”’)*_]*\s|[。！？]"
    rf"|\[(?i:pause|voice):[^\[\]]*\]|-->|</{_HIDDEN_ELEMENTS}>)\s*\Z"
)


class _BlockUndecided(Exception):
    """The text so far does not show whether a block opens."""


@dataclass
class _OpenBlock:
    opening: str
    closing: re.Pattern[str]
    content: list[str] = field(default_factory=list)

    @property
    def is_code(self) -> bool:
        return self.opening[0] in "`~"


class BlockScanner:
    """Passes text through, with a `BlockStart` and a `SkippedBlock` in place of each block.

    With `reads_unclosed`, a block that is never closed is text like any other, so a block's
    content is held until its end shows which it is. Without, such a block is skipped to the end of
    the text. That suits a model's reply, which may be cut off within its code or its reasoning.

    Text that is not Markdown has no fences and no comments, but its elements are still skipped.
    """

    def __init__(self, is_markdown: bool = True, reads_unclosed: bool = True) -> None:
        self._is_markdown = is_markdown
        self._reads_unclosed = reads_unclosed
        self._text = "\n"
        """Some text that has been dealt with, to look back at, and then the text that has not."""
        self._position = 1
        self._has_ended = False
        self._block: _OpenBlock | None = None
        self._missing_closings: set[re.Pattern[str]] = set()
        """The closing marks that the rest of the text is known to lack."""

    def feed(self, text: str, last: bool = False) -> Iterator[str | BlockStart | SkippedBlock]:
        dropped = max(0, self._position - _LOOK_BACK)
        self._text = self._text[dropped:] + text
        self._position -= dropped
        self._has_ended = last
        while True:
            if self._block is None:
                yield from self._scan_prose()
                if self._block is None:
                    return
            yield from self._scan_block(self._block)
            if self._block is not None:
                return

    def _scan_prose(self) -> Iterator[str | BlockStart | SkippedBlock]:
        """Pass text on until a block opens, or until more text is needed."""
        for match in _OPENING.finditer(self._text, self._position):
            try:
                opens = self._opens_block(match)
            except _BlockUndecided:
                yield self._take(match.start())
                return
            if not opens:
                continue
            yield self._take(match.start())
            block = _OpenBlock(self._take(match.end()), _closing_of(match[0]))
            if block.closing in self._missing_closings:
                yield _as_prose(block.opening)
                continue
            self._block = block
            yield BlockStart(block.is_code)
            if not self._reads_unclosed:
                yield SkippedBlock(block.opening, block.is_code)
            return

        end = len(self._text)
        incomplete = _INCOMPLETE_OPENING.search(self._text, max(self._position, end - 12))
        if incomplete and not self._has_ended:
            end = incomplete.start()
        yield self._take(end)

    def _scan_block(self, block: _OpenBlock) -> Iterator[str | SkippedBlock]:
        """Pass over the content of the open block, and close the block if it ends."""
        closing = block.closing.search(self._text, self._position)
        if closing and (self._has_ended or closing.end() < len(self._text)):
            self._position = closing.end()
            self._block = None
            if self._reads_unclosed:
                yield SkippedBlock(block.opening, block.is_code)
        elif self._has_ended and self._reads_unclosed:
            self._text = block.opening + "".join(block.content) + self._text[self._position :]
            self._position = len(block.opening)
            self._missing_closings.add(block.closing)
            self._block = None
            yield _as_prose(block.opening)
        else:
            # The last characters may be the first of the closing mark.
            content = self._take(max(self._position, len(self._text) - _LOOK_BACK))
            if self._reads_unclosed:
                block.content.append(content)

    def _take(self, end: int) -> str:
        text = self._text[self._position : end]
        self._position = end
        return text

    def _opens_block(self, match: re.Match[str]) -> bool:
        mark = match[0]
        before = self._text[max(0, match.start() - _LOOK_BACK) : match.start()]
        if mark[0] in "`~":
            return self._is_markdown and self._opens_fence(mark, before, match.end())
        if mark == COMMENT_OPENING:  # Within a sentence, a comment is left to `plain_text`.
            return self._is_markdown and _begins_sentence(before)

        if before[-1].isalnum() and mark.istitle():  # List<Style>
            return False
        next_word, _ = self._peek(_NEXT_WORD, match.end())
        if _NAMES_AN_ELEMENT.match(next_word):  # "<think> tags hide the reasoning."
            return False
        next_char = self._text[match.end() : match.end() + 1]
        return next_char not in " ,.;:?!)`" or _begins_sentence(before)

    def _opens_fence(self, fence: str, before: str, end: int) -> bool:
        earlier_lines, _, line = before.rpartition("\n")
        starts_line = not line.strip()
        language, next_char = self._peek(_LANGUAGE_NAME, end)
        if next_char != "\n":
            if not starts_line:
                return False
            # More may follow the language's name, but a second fence makes it inline code.
            _, next_char = self._peek(_REST_OF_LINE, end)
            return next_char not in ("`", "~")
        if fence[0] == "`" or language.strip():
            return True

        # Bare tildes are also an ornament: after a word, under a title, or between scenes.
        if not starts_line or is_underline(fence, earlier_lines.rpartition("\n")[2].strip()):
            return False
        _, first_char_below = self._peek(_SPACES, end + len(language) + 1)
        return first_char_below != "\n"

    def _peek(self, pattern: re.Pattern[str], start: int) -> tuple[str, str]:
        """Return what `pattern` matches at `start`, and the character after that."""
        match = pattern.match(self._text, start)
        assert match is not None  # Each pattern matches the empty string.
        if match.end() == len(self._text) and not self._has_ended:
            raise _BlockUndecided
        return match[0], self._text[match.end() : match.end() + 1]


def _closing_of(opening: str) -> re.Pattern[str]:
    if opening == COMMENT_OPENING:
        return re.compile("-->")
    if opening.startswith("<"):
        return re.compile(f"</{opening[1:].lower()}", re.IGNORECASE)
    char = opening[0]
    fewest = min(len(opening), _SIGNIFICANT_FENCE_CHARS)
    return re.compile(rf"(?<!{char}){char}{{{fewest},{_MAX_FENCE_CHARS}}}+(?!\S)")


def _as_prose(opening: str) -> str:
    """Return the text that stands for the opening of a block that is never closed."""
    if opening == COMMENT_OPENING:
        return " "  # The other marks are Markdown or HTML, which the reader takes out.
    return opening


def _begins_sentence(before: str) -> bool:
    return _BEFORE_A_SENTENCE.search(before[-64:]) is not None


def is_underline(tildes: str, line_above: str) -> bool:
    """Whether a line of tildes underlines a title, and so opens no block of code."""
    if not line_above:
        return False
    if len(tildes) >= len(line_above):
        return True
    introduces_code = line_above.endswith((":", "."))
    return len(tildes) > 3 and not introduces_code
