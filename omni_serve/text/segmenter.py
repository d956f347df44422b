"""Cuts a stream of spans into the segments that a talker says in one breath.

Each decision looks a bounded way ahead and waits until that text has come. So the cuts depend on
the text alone, however it arrives, and the time is linear.
"""

import re
from collections import deque
from dataclasses import dataclass
from typing import Literal

from omni_serve.text.formulas import ends_in_formula
from omni_serve.text.full_stops import ends_sentence, is_doubtful, last_word
from omni_serve.text.spans import (
    BlockStart,
    Inline,
    MarkedWord,
    Pause,
    SkippedBlock,
    Span,
    VoiceChange,
    written_text,
)

MAX_CHARS = 300
"""A longer sentence is cut at a clause, or else between words."""
_MAX_URL_CHARS = 2_000
_LOOK_AHEAD = 48
_WRAPPED_LINE_CHARS = 60
"""A line as long as this was probably broken by a text editor, not by its author."""

# Chinese and Japanese punctuation is "tight": no space follows it.
_SPACED_STOPS = ".!?…‼⁇⁈⁉؟۔।॥։።፧။។\u037e"
_TIGHT_STOPS = "。！？｡"
_SPACED_COMMAS = ",;:،؛፣"
_TIGHT_COMMAS = "，、；："
_CLOSERS = re.escape("\"'”’»«“)]}*_`」』）】》〉")
_NOTE_MARKS = r"[⁰¹²³⁴-⁹]*(?:\[[\w^,– -]*\]?)*"

_STOP_RUN = re.compile(
    f"(?P<stops>[{_SPACED_STOPS}{_TIGHT_STOPS}]+)(?P<trailing>[{_CLOSERS}]*{_NOTE_MARKS})"
)
_ENDS_IN_STOP = re.compile(rf"{_STOP_RUN.pattern}\Z")
_COMMA_RUN = re.compile(f".[{_CLOSERS}]*")
_DASH_RUN = re.compile(r"[-–—]+")
_ENTITY = re.compile(r"&#?\w{1,8}\Z")
_NEXT_WORD = re.compile(r"[^\S\r\n]*[\"'“‘(\[*_]*([\w.]*)")
_SPACES = re.compile(r"[^\S\r\n]*")
_LIST_NUMBER = re.compile(r"[\s>#*_]*(?:\d{1,3}|[a-zA-Z]|[ivxIVX]{2,4})")
_HEADING_OR_ROW = re.compile(r"\s*[#|]")
_LIST_ITEM = re.compile(r"\s*(?:[-*+•]|\d+[.)]) ")
_UP_TO_GAP_BETWEEN_WORDS = re.compile(r"(?s).{100,}[^\W\d](?=\s+[^\W\d])")
_UP_TO_ANY_GAP = re.compile(r"(?s).*\S(?=\s)")
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|\w[^\s\u3040-\u9fff]*")
"""Two Chinese or Japanese characters count as a word."""

SegmentEnd = Literal["word", "clause", "sentence", "line", "text"]


@dataclass(frozen=True)
class TextSegment:
    spans: tuple[Inline, ...]
    """Its text as written, with the white space before it. Segments add up to the whole text."""
    end: SegmentEnd
    """What ends with this segment."""
    starts_line: bool

    @property
    def text(self) -> str:
        return written_text(self.spans)

    @property
    def starts_paragraph(self) -> bool:
        return _leading_space(self.text).count("\n") > 1


SegmenterOutput = TextSegment | Pause | VoiceChange | SkippedBlock


class _CutUndecided(Exception):
    """The text so far does not show whether to cut."""


class Segmenter:
    """Groups strings and marked words into segments. Any other span ends one and is passed on.

    Args:
        language: Chooses the abbreviations. It may be changed between spans.
        first_clause_words: The first segment ends at the first clause of this many words,
        first_sentence_chars: provided that its sentence has at least this many characters.
        every_clause: Whether the later segments end at such clauses too.
    """

    def __init__(
        self,
        language: str = "en",
        *,
        first_clause_words: int | None = None,
        first_sentence_chars: int = 0,
        every_clause: bool = False,
    ) -> None:
        self.language = language
        self._clause_words = first_clause_words
        self._first_sentence_chars = first_sentence_chars
        self._every_clause = every_clause

        self._text = ""
        """The open segment and what follows it, with each marked word as its placeholder."""
        self._num_dropped = 0
        """How many characters of the stream came before `_text`."""
        self._marked_words: deque[tuple[int, MarkedWord]] = deque()
        """The marked words in `_text`, each with its offset in the stream."""
        self._start = 0
        """Where in `_text` the open segment begins."""
        self._position = 0
        """The next character of `_text` to scan."""
        self._clause_ends: list[int] = []
        """Where the open segment could be cut, counted from its start."""
        self._line = ""
        """The beginning of the current line."""
        self._at_line_start = True
        self._output: list[SegmenterOutput] = []
        self._may_wait = True

    def feed(self, span: Span) -> list[SegmenterOutput]:
        """Return the segments that `span` completes, and then the span itself if it is no text."""
        if isinstance(span, str):
            self._add_text(span)
        elif isinstance(span, MarkedWord):
            self._marked_words.append((self._num_dropped + len(self._text), span))
            self._add_text(span.placeholder)
        else:
            self._interrupt(span)
        return self._take_output()

    def close(self) -> list[SegmenterOutput]:
        """Return the remaining segments."""
        self._scan(may_wait=False)
        self._cut(len(self._text), "text")
        return self._take_output()

    def _take_output(self) -> list[SegmenterOutput]:
        output = self._output
        self._output = []
        return output

    def _add_text(self, text: str) -> None:
        self._text = self._text[self._start :] + text
        self._num_dropped += self._start
        self._position -= self._start
        self._start = 0
        self._scan(may_wait=True)

    def _interrupt(self, span: Pause | VoiceChange | BlockStart | SkippedBlock) -> None:
        """End the open segment, since `span` cannot stand within one."""
        self._scan(may_wait=False)
        open_text = self._text[self._start :].rstrip()
        end: SegmentEnd = "word"
        if isinstance(span, BlockStart):
            if span.is_code:
                end = "line"
        elif _ENDS_IN_STOP.search(open_text[-_LOOK_AHEAD:]):
            end = "sentence"
        elif isinstance(span, VoiceChange):
            end = "clause"
        self._cut(len(self._text), end)

        if isinstance(span, SkippedBlock):
            self._at_line_start = True
            self._line = ""
        if not isinstance(span, BlockStart):
            self._output.append(span)

    def _scan(self, may_wait: bool) -> None:
        """Scan as far as the text allows. Without `may_wait`, the text is taken to end here."""
        self._may_wait = may_wait
        while self._position < len(self._text):
            try:
                end = self._scan_char()
            except _CutUndecided:
                return
            scanned = self._text[self._position : end]
            if scanned == "\n":
                self._line = ""
            else:
                self._line = (self._line + scanned)[:_WRAPPED_LINE_CHARS]
            self._position = end
            self._cut_within_sentence()
            if self._position < self._start:  # The cut was moved past a marked word.
                self._position = self._start

    def _scan_char(self) -> int:
        """Cut, or note a clause, at the current character. Return where the scan goes on."""
        char = self._text[self._position]
        if char.isalnum() or char == " ":
            return self._position + 1
        if char in _SPACED_STOPS or char in _TIGHT_STOPS:
            run = self._look_ahead(_STOP_RUN, self._position)
            if self._stop_ends_sentence(run):
                self._cut(run.end(), "sentence")
            return run.end()
        if char in _SPACED_COMMAS or char in _TIGHT_COMMAS:
            return self._scan_comma(char)
        if char in "-–—":
            return self._scan_dash(char)
        if char == "\n" and self._open_text().strip() and self._line_ends_segment():
            self._cut(self._position, "line")
        return self._position + 1

    def _scan_comma(self, comma: str) -> int:
        if comma == ";" and _ENTITY.search(self._open_text()[-10:]):
            return self._position + 1
        end = self._look_ahead(_COMMA_RUN, self._position).end()
        is_between_numbers = self._previous_char().isdigit() and self._next_char(end).isdigit()
        is_spaced = self._text[end : end + 1].isspace()
        if not is_between_numbers and (is_spaced or comma in _TIGHT_COMMAS):
            self._note_clause(end)
        return end

    def _scan_dash(self, dash: str) -> int:
        end = self._look_ahead(_DASH_RUN, self._position).end()
        is_spaced = self._previous_char() == " " and self._text[end : end + 1] == " "
        if (is_spaced or dash == "—") and self._next_char(end).isalpha():
            self._note_clause(end)
        return end

    def _note_clause(self, end: int) -> None:
        if not ends_in_formula(self._open_text()):
            self._clause_ends.append(end - self._start)

    def _stop_ends_sentence(self, run: re.Match[str]) -> bool:
        stops = run["stops"]
        if stops[-1] in _TIGHT_STOPS:
            return True
        before = self._open_text()
        if ends_in_formula(before, displayed=True):
            return False
        after = self._text[run.end() : run.end() + 1]
        if not after.isspace():
            is_chinese_or_japanese = "\u3040" <= after <= "\u9fff"
            return stops[-1] in "!?" and is_chinese_or_japanese
        if stops in ("!", "?") and not run["trailing"]:
            # French puts a space before its closing quotation mark.
            return self.language != "fr" or self._next_char(run.end()) != "»"
        if stops != ".":
            return not self._next_char(run.end()).islower()
        if _LIST_NUMBER.fullmatch(before) and self._starts_line(before):
            return False
        before = before[-_LOOK_AHEAD:]
        if not is_doubtful(last_word(before), self.language):
            return True
        if after in "\r\n":
            return False  # The line break decides.
        next_word = self._look_ahead(_NEXT_WORD, run.end())[1]
        return ends_sentence(before, next_word, self.language)

    def _line_ends_segment(self) -> bool:
        if _HEADING_OR_ROW.match(self._line):
            return True
        following = self._next_char(self._position + 1)
        text = self._open_text()
        is_broken_word = following.isalnum() and re.search(r"\w-\r?\Z", text[-3:])
        if following.islower() or is_broken_word:
            return False
        if following.strip() and ends_in_formula(text, displayed=True):
            return False
        last_char = text.rstrip()[-1]
        is_long = len(self._line) >= _WRAPPED_LINE_CHARS and not _LIST_ITEM.match(self._line)
        runs_on = following.isalpha() and (last_char.isalnum() or last_char == ",")
        return not (is_long and runs_on)

    def _cut_within_sentence(self) -> None:
        """Cut where no sentence ends: early for the first audio, or because it is too long."""
        length = self._position - self._start
        if self._clause_words and length >= self._first_sentence_chars:
            while self._clause_ends:
                end = self._start + self._clause_ends.pop(0)
                if len(_WORD.findall(self._text[self._start : end])) >= self._clause_words:
                    self._cut(end, "clause")
                    return
        if length < MAX_CHARS:
            return
        if self._clause_ends and self._clause_ends[-1] > MAX_CHARS // 3:
            self._cut(self._start + self._clause_ends[-1], "clause")
            return
        text = self._open_text()
        if "://" in text and length < _MAX_URL_CHARS and len(text.split(maxsplit=1)) == 1:
            return
        # A number keeps its neighbours if it can, because they decide how it is read.
        up_to_gap = _UP_TO_GAP_BETWEEN_WORDS.match(text) or _UP_TO_ANY_GAP.match(text)
        if up_to_gap:
            self._cut(self._start + up_to_gap.end(), "word")
        else:
            self._cut(self._position, "word")

    def _cut(self, at: int, end: SegmentEnd) -> None:
        """End the open segment at `at`, or after the marked word that `at` falls within."""
        spans: list[Inline] = []
        taken = self._start
        while self._marked_words and self._marked_words[0][0] - self._num_dropped < at:
            offset, word = self._marked_words.popleft()
            word_start = offset - self._num_dropped
            spans += [self._text[taken:word_start], word]
            taken = word_start + len(word.placeholder)
        at = max(at, taken)
        spans.append(self._text[taken:at])

        text = self._text[self._start : at]
        if not text:
            return
        starts_line = self._starts_line(text)
        self._output.append(TextSegment(tuple(spans), end, starts_line))
        self._at_line_start = starts_line and text.isspace()
        self._clause_ends = [other - len(text) for other in self._clause_ends if other > len(text)]
        self._start = at
        if not self._every_clause and _WORD.search(text):
            self._clause_words = None

    def _open_text(self) -> str:
        """Return the open segment, up to the current character."""
        return self._text[self._start : self._position]

    def _starts_line(self, text: str) -> bool:
        return self._at_line_start or "\n" in _leading_space(text)

    def _look_ahead(self, pattern: re.Pattern[str], start: int) -> re.Match[str]:
        """Return a match that more text cannot lengthen. The character after it has come too."""
        match = pattern.match(self._text, start, start + _LOOK_AHEAD)
        assert match is not None
        if match.end() == len(self._text) and self._may_wait:
            raise _CutUndecided
        return match

    def _next_char(self, start: int) -> str:
        """Return the first character from `start` that is no space. It may be a line break."""
        end = self._look_ahead(_SPACES, start).end()
        return self._text[end : end + 1]

    def _previous_char(self) -> str:
        return self._open_text()[-1:]


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]
