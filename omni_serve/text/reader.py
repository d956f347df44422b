"""From a stream of written text to the pieces that a talker says, and the pauses between them."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from omni_serve.text.direction import Change, Pause, Span
from omni_serve.text.markdown import plain_text
from omni_serve.text.pronunciations import Pronunciations, ipa_of
from omni_serve.text.rewrite import Rule, rewrite
from omni_serve.text.script import Script
from omni_serve.text.segmenter import Segment, Segmenter

MAX_SPOKEN_CHARS = 400
"""Numbers and addresses grow when spelt out, so a segment may need several pieces."""
MAX_VOICES = 30
"""In one text, which is fewer than an engine keeps loaded."""
NO_IPA = "this model does not take IPA, so the written word was read"
_SILENCE_SECONDS = 1.0
"""A longer pause comes in several pieces."""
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
    voice: str | None = None
    """The engine's name for it, unless it is the request's own."""
    phonemes: list[list[str]] | None = None
    """If it holds IPA: for each word, text to say and IPA by turns."""
    asked_for: bool = False
    """Whether it is part of a pause that a tag asks for."""

    @property
    def text(self) -> str:
        return " ".join(spoken for _, spoken in self.words if spoken)


@dataclass(frozen=True)
class Speaker:
    voice: str | None
    language: str | None


class Reader:
    """One text's way from `feed` to `close`. With `as_written` it is only cut, not rewritten.

    `warn` is told of whatever is skipped or not obeyed, as often as that happens. `speakers`
    gives the one that a tag names, or None if the voice is not to change.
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
        speakers: Callable[[str], Speaker | None] = lambda name: None,
        takes_ipa: bool = False,
        allows_tags: bool = False,
    ) -> None:
        self._segmenter = Segmenter(
            code_blocks=not as_written,
            first_clause_words=first_clause_words,
            first_sentence_chars=first_sentence_chars,
        )
        self._as_written, self._warn = as_written, warn
        self._script = Script(self._segmenter, warn, self._accepts, allows_tags, as_written)
        self._pronunciations, self._takes_ipa = Pronunciations(pronunciations or {}), takes_ipa
        self._find_speaker = speakers
        self._speakers: dict[str | None, Speaker] = {None: Speaker(None, language)}
        self._change(self._speakers[None])
        self._pauses = {
            "word": 0.0,
            "clause": sentence_pause / 3,
            "sentence": sentence_pause,
            "line": sentence_pause,
            "text": sentence_pause / 3,
        }
        self._paragraph_extra = paragraph_pause - sentence_pause
        self._has_spoken = self._has_paused = False
        self._new_paragraph = False

    @property
    def applied(self) -> dict[str, str]:
        return self._pronunciations.applied

    def feed(self, text: str) -> list[Piece]:
        return list(self._pieces(text))

    def close(self) -> list[Piece]:
        """The rest. A text with nothing to say gives a moment of silence."""
        pieces = list(self._pieces("", last=True))
        return pieces if self._has_spoken or self._has_paused else [Piece([], 0.3)]

    def _pieces(self, text: str, last: bool = False) -> Iterator[Piece]:
        for part in self._script.feed(text, last):
            if isinstance(part, Change):
                self._change(self._speakers[part.voice])
            elif isinstance(part, Pause):
                self._has_paused = True
                count = math.ceil(part.seconds / _SILENCE_SECONDS)
                yield from [Piece([], part.seconds / count, self._voice, asked_for=True)] * count
            else:
                yield from self._read(part)

    def _accepts(self, name: str) -> bool:
        if name not in self._speakers and len(self._speakers) > MAX_VOICES:
            self._warn(f"the voice did not change: a text may name at most {MAX_VOICES} voices")
        elif name not in self._speakers and (speaker := self._find_speaker(name)):
            self._speakers[name] = speaker
        return name in self._speakers

    def _change(self, speaker: Speaker) -> None:
        self._voice = speaker.voice
        language = self._language = re.split("[-_]", speaker.language or "en")[0].lower()
        # An undetermined language is cut as English, which waits the least, but not spelt out.
        self._segmenter.language = "en" if language == "und" else language
        self._rules = _rules(language)
        self._code_note = _CODE_NOTES.get(language, "Code.")

    def _read(self, segment: Segment) -> Iterator[Piece]:
        self._new_paragraph |= segment.starts_paragraph and segment.code != "inside"
        if segment.code == "opening":
            self._warn("a code block was skipped")
        elif segment.code == "hidden":
            self._warn(f"what stood in {segment.text.strip()} was skipped")
        fill = self._script.filled
        words = [(fill(w, self._shown), fill(said, self._said)) for w, said in self._words(segment)]
        if not any(re.search(r"[^\s.,;:!?…\"'“”‘’()。、！？*_–—-]", said) for _, said in words):
            return
        # A sentence leaves before anyone knows that it was its paragraph's last.
        if self._new_paragraph and self._has_spoken and self._paragraph_extra > 0:
            yield Piece([], self._paragraph_extra, self._voice)
        self._has_spoken, self._new_paragraph = True, False
        *others, last = _bounded(words)
        yield from (self._piece(part, 0.0) for part in others)
        yield self._piece(last, self._pauses[segment.end])

    def _piece(self, words: list[tuple[str, str]], pause: float) -> Piece:
        """By now only IPA has stand-ins. `words` get what would be said without it."""
        parts = [self._script.parts(said) for _, said in words]
        if all(len(own) == 1 for own in parts):
            return Piece(words, pause, self._voice)
        phonemes = [[p if isinstance(p, str) else p.ipa or "" for p in own] for own in parts]
        plain = [(w, self._script.filled(said, self._without_ipa)) for w, said in words]
        return Piece(plain, pause, self._voice, phonemes)

    def _shown(self, span: Span) -> str:
        return plain_text(span.written, False, False, self._warn)

    def _said(self, span: Span) -> str:
        if span.ipa and self._takes_ipa:
            return self._script.stand_in(span)[-1]
        if span.ipa:
            self._warn(NO_IPA)
        return self._without_ipa(span)

    def _without_ipa(self, span: Span) -> str:
        text = span.alias or self._shown(span)
        if span.say_as:
            from omni_serve.text.say_as import say_as  # see `_rules`

            if (said := say_as(text, *span.say_as, self._language == "en")) is None:
                self._warn(f"{text!r} cannot be said as {span.say_as[0]!r}, and was read as text")
            text = said or text
        return " ".join(said for _, said in rewrite(text.split(), self._rules) if said)

    def _pronounced(self, written: str, said: str) -> str:
        ipa = ipa_of(said)
        return self._script.stand_in(Span(written, written, ipa=ipa)) if ipa else said

    def _words(self, segment: Segment) -> list[tuple[str, str]]:
        if segment.code or self._as_written:
            text = {"opening": self._code_note, None: segment.text}.get(segment.code, "")
            return [(word, word) for word in text.split()]
        text = plain_text(segment.text, segment.starts_line, segment.end == "line", self._warn)
        own = self._pronunciations.rule(text, self._pronounced, self._warn)
        words = rewrite(text.split(), [own, *self._rules] if own else self._rules)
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
    spelt out in English only. Tags are left out, and a word that has IPA is given as written.
    """
    reader = Reader(language, pronunciations)
    return " ".join(piece.text for piece in reader.feed(text) + reader.close() if piece.words)


def pronunciations_in(text: str, pronunciations: Mapping[str, str]) -> dict[str, str]:
    """Return the entries of `pronunciations` that apply when `text` is read aloud."""
    if not pronunciations:
        return {}
    reader = Reader("und", pronunciations)
    reader.feed(text)
    reader.close()
    return reader.applied


@lru_cache(maxsize=32)
def _rules(language: str) -> list[Rule]:
    rules: list[Rule] = []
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
