"""Cuts a stream of text into the pieces that a talker says in one breath.

Each decision looks a bounded way ahead and waits until that text has come. So the cuts depend on
the text alone, however it arrives, and the time is linear.
"""

import re
from dataclasses import dataclass
from typing import Literal

from omni_serve.text.formulas import ends_in_formula
from omni_serve.text.full_stops import ends_sentence, is_doubtful, last_word

MAX_CHARS = 300
"""A longer sentence is cut at a clause, or else between words."""
_MAX_ADDRESS = 2_000
_LOOK = 48
_WRAPPED_LINE = 60
"""A line as long as this was probably broken by a text editor, not by its author."""

_SPACED_STOPS = ".!?…‼⁇⁈⁉؟۔।॥։።፧။។\u037e"
_TIGHT_STOPS = "。！？｡"
_SPACED_COMMAS = ",;:،؛፣"
_TIGHT_COMMAS = "，、；："
_CLOSERS = "\"'”’»«“)]}*_`」』）】》〉"
_NOTE_MARKS = r"[⁰¹²³⁴-⁹]*(?:\[[\w^,– -]*\]?)*"

_STOP_RUN = re.compile(f"[{_SPACED_STOPS}{_TIGHT_STOPS}]+([{re.escape(_CLOSERS)}]*{_NOTE_MARKS})")
_COMMA_RUN = re.compile(f".[{re.escape(_CLOSERS)}]*")
_ENDS_IN_STOP = re.compile(rf"{_STOP_RUN.pattern}\Z")
_ENTITY = re.compile(r"&#?\w{1,8}\Z")
_DASH_RUN = re.compile(r"[-–—]+")
_NEXT_WORD = re.compile(r"[^\S\r\n]*[\"'“‘(\[*_]*([\w.]*)")
_NEXT_CHAR = re.compile(r"[^\S\r\n]*")
_FENCE = re.compile(r"(`+|~+)[\w+#.-]*[ \t\r]*")
_RUN = re.compile(r"`+|~+")
_TAG = re.compile(r"(?:</?[a-zA-Z]*(?:>(?: [a-z]*)?)?)?")
_DASHES = re.compile(r"<?!?-*>?")
_UNREAD = "(?i:think|thinking|thought|reasoning|scratchpad|script|style)"
_HIDDEN = re.compile(rf"<({_UNREAD})>(?! (?:tag|block|element|token|and\b|[a-z]+s\b))")
BLOCKS = re.compile(rf"(?si)(```+|~~~+).*?(?:\1|\Z)|<({_UNREAD})>.*?(?:</\2>|\Z)|<!--.*?(?:-->|\Z)")
"""All that may be skipped in a whole text, at a glance: it errs towards too much."""
_LIST_NUMBER = re.compile(r"[\s>#*_]*(?:\d{1,3}|[a-zA-Z]|[ivxIVX]{2,4})")
_BLOCK = re.compile(r"\s*[#|]")
_LIST_ITEM = re.compile(r"\s*(?:[-*+•]|\d+[.)]) ")

End = Literal["word", "clause", "sentence", "line", "text"]
Code = Literal["opening", "hidden", "inside"]


@dataclass(frozen=True)
class Segment:
    text: str
    """As written, with the white space before it. A stream's segments add up to its text."""
    end: End
    """What is over with this segment."""
    starts_line: bool
    code: Code | None = None
    """A block that is not read: code, or else a model's reasoning or a comment."""

    @property
    def starts_paragraph(self) -> bool:
        return self.text.count("\n", 0, len(self.text) - len(self.text.lstrip())) > 1


class _Wait(Exception):
    """The text so far does not settle the question."""


class Segmenter:
    """With `first_clause_words`, the first segment ends at the first clause of that many words,
    provided that its sentence turns out to have at least `first_sentence_chars` characters.
    With `every_clause`, so do the others.
    """

    def __init__(
        self,
        language: str = "en",
        *,
        code_blocks: bool = True,
        first_clause_words: int | None = None,
        first_sentence_chars: int = 0,
        every_clause: bool = False,
    ) -> None:
        self.language = language
        self._code_blocks = code_blocks
        self._first_words = first_clause_words
        self._first_chars = first_sentence_chars
        self._every_clause = every_clause
        self._text = ""
        self._start = 0  # of the open segment
        self._at = 0  # the next character to judge
        self._clauses: list[int] = []  # where the open segment could be cut, from its start
        self._line = ""  # the beginning of the current line
        self._fence = ""
        self._at_line_start = True
        self._closed = False
        self._done: list[Segment] = []

    def feed(self, text: str) -> list[Segment]:
        """The segments that `text` completes."""
        self._text = self._text[self._start :] + text
        self._at -= self._start
        self._start = 0
        while self._at < len(self._text):
            try:
                end = self._judge_code() if self._fence else self._judge()
            except _Wait:
                break
            passed = self._text[self._at : end]
            self._line = "" if passed == "\n" else (self._line + passed)[:_WRAPPED_LINE]
            self._at = end
            self._shorten()
        done, self._done = self._done, []
        return done

    def close(self) -> list[Segment]:
        """The rest."""
        self._closed = True
        done = self.feed("")
        self._cut(len(self._text), "text")
        return done + self.feed("")

    def flush(self, clause: bool) -> list[Segment]:
        """All so far, though more will come. It ends a word or a `clause`, or else a sentence."""
        self._closed = True
        done = self.feed("")
        stopped = _ENDS_IN_STOP.search(self._text[self._start :].rstrip()[-_LOOK:])
        self._cut(len(self._text), "sentence" if stopped else "clause" if clause else "word")
        self._closed = False
        return done + self.feed("")

    @property
    def in_code(self) -> bool:
        return bool(self._fence)

    def _judge(self) -> int:
        """Cut, or note a clause, at the current character. Returns where to go on."""
        char = self._text[self._at]
        if char.isalnum() or char == " ":
            return self._at + 1
        if char == "\n":
            if self._text[self._start : self._at].strip() and self._line_ends_segment():
                self._cut(self._at, "line")
        elif char in _SPACED_STOPS or char in _TIGHT_STOPS:
            run = self._ahead(_STOP_RUN, self._at)
            if self._stop_ends_sentence(run):
                self._cut(run.end(), "sentence")
            return run.end()
        elif char == ";" and _ENTITY.search(self._text, max(self._start, self._at - 10), self._at):
            pass
        elif char in _SPACED_COMMAS or char in _TIGHT_COMMAS:
            end = self._ahead(_COMMA_RUN, self._at).end()
            in_numbers = self._before().isdigit() and self._next_char(end).isdigit()
            if not in_numbers and (char in _TIGHT_COMMAS or self._text[end : end + 1].isspace()):
                self._note_clause(end)
            return end
        elif char in "-–—":
            end = self._ahead(_DASH_RUN, self._at).end()
            spaced = self._before() == " " and self._text[end : end + 1] == " "
            if (spaced or char == "—") and self._next_char(end).isalpha():
                self._note_clause(end)
            return end
        elif char in "`~" and self._code_blocks:
            return self._judge_fence()
        elif char == "<" and self._code_blocks:
            return self._judge_tag()
        return self._at + 1

    def _note_clause(self, end: int) -> None:
        if not ends_in_formula(self._text[self._start : self._at]):
            self._clauses.append(end - self._start)

    def _judge_tag(self) -> int:
        before = self._text[self._start : self._at]
        if hidden := _HIDDEN.match(self._ahead(_TAG, self._at)[0]):
            opening, closing = f"<{hidden[1]}>", f"</{hidden[1]}>"
        elif self._ahead(_DASHES, self._at)[0].rstrip("-") == "<!" and not before.strip():
            opening, closing = "<!--", "-->"
        else:
            return self._at + 1
        if not self._text.startswith(opening, self._at):
            return self._at + 1
        # "The <think> tag" hides nothing, and nor does List<Style>.
        after = self._text[self._at + len(opening) :][:1]
        is_type = before[-1:].isalnum() and opening.istitle()
        if is_type or (before.strip() and hidden and after in " ,.;:?!)`"):
            return self._at + 1
        self._cut(self._start + len(before.rstrip()), "word")
        self._cut(self._at + len(opening), "word", "hidden")
        self._fence = closing.lower()
        return self._at + len(opening)

    def _judge_fence(self) -> int:
        run = self._ahead(_RUN, self._at)
        if len(run[0]) < 3:
            return run.end()
        end = self._ahead(_FENCE, self._at).end()
        opens = self._text[end : end + 1] == "\n"
        if not opens and not self._line.strip():
            # More may follow the language's name, but a second run makes it inline code.
            end = self._ahead(re.compile(r"[^\n`~]*"), run.end()).end()
            opens = self._text[end : end + 1] not in ("`", "~")
        if opens:
            self._cut(self._start + len(self._text[self._start : self._at].rstrip()), "line")
            self._cut(run.end(), "line", "opening")
            self._fence = run[0]
        return run.end()

    def _judge_code(self) -> int:
        if self._text[self._at] != self._fence[0]:
            return self._at + 1
        if self._fence.endswith(">"):
            ahead = self._ahead(_TAG if self._fence[0] == "<" else _DASHES, self._at)[0]
            if not ahead.lower().startswith(self._fence):
                return self._at + 1
            self._cut(self._at + len(self._fence), "word")
            self._fence, self._at_line_start = "", True
            return self._start
        run = self._ahead(_RUN, self._at)
        if run[0].startswith(self._fence) and not self._text[run.end() : run.end() + 1].strip():
            self._cut(run.end(), "line")
            self._fence = ""
        return run.end()

    def _stop_ends_sentence(self, run: re.Match[str]) -> bool:
        stops = run[0].removesuffix(run[1])
        if stops[-1] in _TIGHT_STOPS:
            return True
        if ends_in_formula(self._text[self._start : self._at], displayed=True):
            return False
        after = self._text[run.end() : run.end() + 1]
        if not after.isspace():
            return stops[-1] in "!?" and "\u3040" <= after <= "\u9fff"
        if stops in ("!", "?") and not run[1]:
            return self.language != "fr" or self._next_char(run.end()) != "»"
        if stops != ".":
            return not self._next_char(run.end()).islower()
        before = self._text[self._start : self._at]
        if _LIST_NUMBER.fullmatch(before) and self._starts_line(before):
            return False
        before = before[-_LOOK:]
        if not is_doubtful(last_word(before), self.language):
            return True
        if after in "\r\n":
            return False  # the line break decides
        return ends_sentence(before, self._ahead(_NEXT_WORD, run.end())[1], self.language)

    def _line_ends_segment(self) -> bool:
        if _BLOCK.match(self._line):
            return True
        following = self._next_char(self._at + 1)
        text = self._text[self._start : self._at]
        is_broken_word = following.isalnum() and re.search(r"\w-\r?\Z", text[-3:])
        if following.islower() or is_broken_word:
            return False
        if following.strip() and ends_in_formula(text, displayed=True):
            return False
        last = text.rstrip()[-1]
        wrapped = len(self._line) >= _WRAPPED_LINE and not _LIST_ITEM.match(self._line)
        return not (wrapped and following.isalpha() and (last.isalnum() or last == ","))

    def _shorten(self) -> None:
        """Cut where no sentence ends: early for the first audio, or because it is too long."""
        length = self._at - self._start
        if self._first_words and self._clauses and length >= self._first_chars:
            while self._clauses:
                end = self._start + self._clauses.pop(0)
                if _count_words(self._text[self._start : end]) >= self._first_words:
                    self._cut(end, "clause")
                    return
        if length < MAX_CHARS:
            return
        if self._clauses and self._clauses[-1] > MAX_CHARS // 3:
            self._cut(self._start + self._clauses[-1], "clause")
            return
        text = self._text[self._start : self._at]
        if "://" in text and length < _MAX_ADDRESS and len(text.split(maxsplit=1)) == 1:
            return
        # A number keeps its neighbours if it can: they decide how it is read.
        gap = re.match(r"(?s).{100,}[^\W\d](?=\s+[^\W\d])", text) or re.match(
            r"(?s).*\S(?=\s)", text
        )
        self._cut(self._start + gap.end() if gap else self._at, "word")

    def _cut(self, at: int, end: End, opening: Code | None = None) -> None:
        text = self._text[self._start : at]
        if not text:
            return
        starts_line = self._starts_line(text)
        code: Code | None = "inside" if self._fence else opening
        self._done.append(Segment(text, end, starts_line, code))
        self._at_line_start = starts_line and text.isspace()
        self._clauses = [clause - len(text) for clause in self._clauses if clause > len(text)]
        self._start = at
        if _count_words(text) and not (self._every_clause or code):
            self._first_words = None

    def _starts_line(self, text: str) -> bool:
        return self._at_line_start or "\n" in text[: len(text) - len(text.lstrip())]

    def _ahead(self, pattern: re.Pattern[str], at: int) -> re.Match[str]:
        """A match that more text cannot lengthen. The character after it has come too."""
        match = pattern.match(self._text, at, at + _LOOK)
        assert match is not None
        if match.end() == len(self._text) and not self._closed:
            raise _Wait
        return match

    def _next_char(self, at: int) -> str:
        end = self._ahead(_NEXT_CHAR, at).end()
        return self._text[end : end + 1]

    def _before(self) -> str:
        return self._text[max(self._start, self._at - 1) : self._at]


def _count_words(text: str) -> int:
    """Two Chinese or Japanese characters count as a word."""
    return len(re.findall(r"[\u3040-\u9fff]{1,2}|\w[^\s\u3040-\u9fff]*", text))
