"""From a stream of written text to the pieces that a talker says, and the pauses between them."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from omni_serve.text.markdown import plain_text
from omni_serve.text.rewrite import Rule, rewrite
from omni_serve.text.segmenter import Segment, Segmenter

MAX_SPOKEN_CHARS = 400
"""Numbers and addresses grow when spelt out, so a segment may need several pieces."""
_DIGIT_CHARS = 8
"""espeak spells out the digits that we leave, and silently drops the end of too long a clause."""
_FEW_DIGITS = re.compile(r"(?:\D*\d){1,40}\D*|\D+")
_FEW_CHARS = re.compile(rf"\S.{{0,{MAX_SPOKEN_CHARS - 1}}}(?!\S)|\S{{1,{MAX_SPOKEN_CHARS}}}")

_CODE_NOTES = {
    "en": "Code block skipped.",
    "de": "Codeblock übersprungen.",
    "es": "Bloque de código omitido.",
    "fr": "Bloc de code ignoré.",
    "it": "Blocco di codice omesso.",
    "nl": "Codeblok overgeslagen.",
    "pl": "Pominięto blok kodu.",
    "pt": "Bloco de código omitido.",
    "ru": "Блок кода пропущен.",
    "zh": "已跳过代码块。",
}
_UNPUNCTUATED = re.compile(r"[\w%][\"'”’)]*\Z")


@dataclass(frozen=True)
class Piece:
    words: list[tuple[str, str]]
    """Each word as written, less its markup, and as spoken. Empty in a pause between paragraphs."""
    pause: float
    """Seconds of silence after it."""

    @property
    def text(self) -> str:
        return " ".join(spoken for _, spoken in self.words if spoken)


class Reader:
    """One text's way from `feed` to `close`. With `as_written` it is only cut, not rewritten.

    `warn` is told of whatever is skipped or not obeyed, as often as that happens.
    """

    def __init__(
        self,
        language: str | None = None,
        pronunciations: Mapping[str, str] | None = None,
        *,
        as_written: bool = False,
        first_clause_words: int | None = None,
        first_sentence_chars: int = 0,
        sentence_pause: float = 0.25,
        paragraph_pause: float = 0.6,
        warn: Callable[[str], None] = lambda warning: None,
    ) -> None:
        language = re.split("[-_]", language or "en")[0].lower()
        self._segmenter = Segmenter(
            # An undetermined language is cut as English, which waits the least, but not spelt out.
            "en" if language == "und" else language,
            code_blocks=not as_written,
            first_clause_words=first_clause_words,
            first_sentence_chars=first_sentence_chars,
        )
        self._as_written, self._warn = as_written, warn
        self._rules = _rules(language, tuple((pronunciations or {}).items()))
        self._code_note = _CODE_NOTES.get(language, "Code.")
        self._pauses = {
            "word": 0.0,
            "clause": sentence_pause / 3,
            "sentence": sentence_pause,
            "line": sentence_pause,
            "text": sentence_pause / 3,
        }
        self._paragraph_extra = paragraph_pause - sentence_pause
        self._has_spoken = False
        self._new_paragraph = False

    def feed(self, text: str) -> list[Piece]:
        return [piece for segment in self._segmenter.feed(text) for piece in self._read(segment)]

    def close(self) -> list[Piece]:
        """The rest. A text with nothing to say gives a moment of silence."""
        pieces = [piece for segment in self._segmenter.close() for piece in self._read(segment)]
        return pieces if self._has_spoken else [Piece([], 0.3)]

    def _read(self, segment: Segment) -> Iterator[Piece]:
        self._new_paragraph |= segment.starts_paragraph and segment.code != "inside"
        if segment.code == "opening":
            self._warn("a code block was skipped")
        elif segment.code == "hidden":
            self._warn(f"what stood in {segment.text.strip()} was skipped")
        words = self._words(segment)
        if not any(re.search(r"[^\s.,;:!?…\"'“”‘’()。、！？*_–—-]", said) for _, said in words):
            return
        # A sentence leaves before anyone knows that it was its paragraph's last.
        if self._new_paragraph and self._has_spoken and self._paragraph_extra > 0:
            yield Piece([], self._paragraph_extra)
        self._has_spoken, self._new_paragraph = True, False
        *others, last = _bounded(words)
        yield from (Piece(part, 0.0) for part in others)
        yield Piece(last, self._pauses[segment.end])

    def _words(self, segment: Segment) -> list[tuple[str, str]]:
        if segment.code or self._as_written:
            text = {"opening": self._code_note, None: segment.text}.get(segment.code, "")
            return [(word, word) for word in text.split()]
        text = plain_text(segment.text, segment.starts_line, segment.end == "line", self._warn)
        words = rewrite(text.split(), self._rules)
        # Without a full stop, a voice leaves a heading or a list's item hanging in the air.
        marked = segment.starts_line and re.match(r"\s*(?:[#|]|[-*+•] |\d+[.)] )", segment.text)
        whole = segment.end == "line" or (segment.end == "text" and marked)
        if whole and words and _UNPUNCTUATED.search(words[-1][1]):
            words[-1] = (words[-1][0], words[-1][1] + ".")
        return words


def spoken_form(
    text: str, language: str | None = "en", pronunciations: Mapping[str, str] | None = None
) -> str:
    """The words that a cascade talker is given for `text`.

    Markdown and emoji are cleaned up in every language. Numbers, abbreviations and addresses are
    spelt out in English only.
    """
    reader = Reader(language, pronunciations)
    return " ".join(piece.text for piece in reader.feed(text) + reader.close() if piece.words)


@lru_cache(maxsize=32)
def _rules(language: str, pronunciations: tuple[tuple[str, str], ...]) -> list[Rule]:
    rules: list[Rule] = []
    if pronunciations:
        exact = dict(pronunciations)
        # As in a search box, a key without capitals matches any case.
        keys = (
            f"(?i:{re.escape(key)})" if key.islower() else re.escape(key)
            for key in sorted(exact, key=len, reverse=True)
        )
        pattern = re.compile(rf"(?<!\w)(?:{'|'.join(keys)})(?!\w)")
        rules.append((pattern, lambda match: exact.get(match[0], exact.get(match[0].lower()))))

    if language == "en":
        # Compiling them takes a moment that a process which only imports this should not pay.
        from omni_serve.text.english import RULES

        rules += RULES
    # espeak gives no sign of an ellipsis, and runs the words around it together.
    return [*rules, (re.compile(r"(?<=\w)(?:…|\.{2,})(?=(.?))"), lambda m: "," if m[1] else ".")]


def _bounded(words: list[tuple[str, str]]) -> list[list[tuple[str, str]]]:
    parts: list[list[tuple[str, str]]] = [[]]
    total = 0
    for written, spoken in words:
        chunks = [chunk for run in _FEW_DIGITS.findall(spoken) for chunk in _FEW_CHARS.findall(run)]
        for said in chunks or [""]:
            size = len(said) + _DIGIT_CHARS * sum(map(str.isdigit, said))
            if total and total + size > MAX_SPOKEN_CHARS:
                parts.append([])
                total = 0
            parts[-1].append((written, said))
            total += size + 1
            written = ""
    return parts
