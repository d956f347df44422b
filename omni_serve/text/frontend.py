"""From a stream of written text to the pieces that a talker says, and the pauses between them."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from omni_serve.text.dialects import parse_locale
from omni_serve.text.locales.conventions import conventions_for
from omni_serve.text.markdown import plain_spans, plain_text
from omni_serve.text.model_tags import mark_model_tags
from omni_serve.text.parser import SpanParser
from omni_serve.text.pronunciations import PronunciationTable
from omni_serve.text.rewrite import AlignedText, AlignedWord, Edit, Rule
from omni_serve.text.scripts import ScriptCheck, can_say
from omni_serve.text.segmenter import Segmenter, SegmenterOutput, TextSegment
from omni_serve.text.spans import (
    Inline,
    MarkedWord,
    ModelTag,
    ParsedText,
    Pause,
    SkippedBlock,
    Span,
    VoiceChange,
    join_strings,
    with_short_strings,
    written_text,
)

MAX_SPOKEN_CHARS = 400
"""Numbers and addresses grow when spelt out, so a segment may need several pieces."""
MAX_VOICES = 30
"""The limit on the voices in one text. It is fewer than an engine keeps loaded."""
NO_IPA = "this model does not take IPA, so the written word was read"

_BATCH_CHARS = 1_000
"""Pieces are handed on after this much text, so that a long text delays no one."""
_MAX_SILENCE_PIECE_SECONDS = 1.0
_EMPTY_TEXT_SECONDS = 0.3
_CHARS_PER_DIGIT = 8
"""espeak spells out the digits that we leave, and silently drops the end of too long a clause."""
_FEW_DIGITS = re.compile(r"(?:\D*\d){1,40}\D*|\D+")
"""Matches a stretch of text with at most 40 digits."""
_FEW_CHARS = re.compile(rf"\S.{{0,{MAX_SPOKEN_CHARS - 1}}}(?!\S)|\S{{1,{MAX_SPOKEN_CHARS}}}")
"""Matches as many whole words as fit one piece, or else as much of one word."""
_AUDIBLE = re.compile(r"[^\s.,;:!?…\"'“”‘’()。、！？*_–—-]")
_UNPUNCTUATED = re.compile(r"[\w%][\"'”’)]*\Z")
_HEADING_ITEM_OR_ROW = re.compile(r"\s*(?:[#|]|[-*+•] |\d+[.)] )")
# espeak gives no sign of an ellipsis, and runs the words around it together.
_ELLIPSIS_RULES: list[Rule] = [
    (re.compile(r"(?<=\w)(?:…|\.{2,})\Z"), "."),
    (re.compile(r"(?<=\w)(?:…|\.{2,})"), ","),
]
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


@dataclass(frozen=True)
class SpeechPiece:
    """What a talker says in one run, or a silence."""

    words: list[tuple[str, str]]
    """Each word as written, less its markup, and as spoken. A silence has none."""
    pause: float
    """Seconds of silence after it."""
    voice: str | None = None
    """The engine's name for its voice, unless that is the request's own."""
    phonemes: list[list[str]] | None = None
    """If the piece holds IPA: for each word, text to say alternating with IPA."""
    is_tagged_pause: bool = False
    """Whether it is part of a pause that a tag asks for."""
    ends_sentence: bool = False
    """Whether it is the last piece of a sentence or of a line."""

    @property
    def text(self) -> str:
        return " ".join(spoken for _, spoken in self.words if spoken)


@dataclass(frozen=True)
class TaggedVoice:
    """What the name in a voice tag stands for."""

    name: str | None
    """The engine's name for the voice. None is the request's own."""
    language: str | None


@dataclass(frozen=True)
class _NormalizedWord:
    written: str
    spoken: list[Inline]
    """Text alternating with marked words. Only the words that have IPA are still marked."""


class TextFrontend:
    """The text front end of one request: it parses, cuts and normalises one text.

    Args:
        language: The language of the request's voice, such as "de" or "en-GB". None is English.
        pronunciations: Words or phrases, and what to say for them.
        as_written: Only cut the text: obey no tag and rewrite nothing.
        is_reply: Whether a model wrote the text. A block that it leaves open is then skipped.
        is_stream: Whether the text is still being written.
        first_clause_words, first_sentence_chars: See `Segmenter`.
        sentence_pause, paragraph_pause: Seconds of silence after each.
        warn: Is told of whatever is skipped or not obeyed, as often as that happens.
        find_voice: Gives the voice that a tag names, or None if the voice is not to change.
        takes_ipa: Whether the talker says phonemes.
        checks_script: Whether to refuse a text that is mostly in a script foreign to its voice.
        allows_plain_ipa: See `SpanParser`.
        model_tags: The talker's own tags, which are passed to it as they are written.
        reads_digits: Whether the talker can read digits. They are then left to it in the languages
            whose numbers our rules do not inflect.
    """

    def __init__(
        self,
        language: str | None = None,
        pronunciations: Mapping[str, str] | None = None,
        *,
        as_written: bool = False,
        is_reply: bool = False,
        is_stream: bool = False,
        first_clause_words: int | None = None,
        first_sentence_chars: int = 0,
        sentence_pause: float = 0.25,
        paragraph_pause: float = 0.6,
        warn: Callable[[str], None] = lambda warning: None,
        find_voice: Callable[[str], TaggedVoice | None] = lambda name: None,
        takes_ipa: bool = False,
        checks_script: bool = False,
        allows_plain_ipa: bool = False,
        model_tags: Collection[str] = (),
        reads_digits: bool = False,
    ) -> None:
        self._reads_digits = reads_digits
        self._model_tags = model_tags
        self._as_written = as_written
        self._warn = warn
        self._find_voice = find_voice
        self._takes_ipa = takes_ipa
        self._checks_script = checks_script
        self._pauses = {
            "word": 0.0,
            "clause": sentence_pause / 3,
            "sentence": sentence_pause,
            "line": sentence_pause,
            "text": sentence_pause / 3,
        }
        self._extra_paragraph_pause = paragraph_pause - sentence_pause

        self._parser = SpanParser(
            warn,
            self._accepts_voice,
            allows_plain_ipa=allows_plain_ipa,
            reads_unclosed=not is_reply,
            model_tags=model_tags,
        )
        self._segmenter = Segmenter(
            first_clause_words=first_clause_words, first_sentence_chars=first_sentence_chars
        )
        self._pronunciations = PronunciationTable(pronunciations or {})
        self._applied_pronunciations: dict[str, str] = {}
        self._script_check = ScriptCheck(is_stream)
        self._is_markdown = True
        self._main_script: str | None = None

        self._voices: dict[str | None, TaggedVoice] = {None: TaggedVoice(None, language)}
        self._use_voice(self._voices[None])
        self._pending: list[SpeechPiece] = []
        self._has_released = False
        self._has_spoken = False
        self._starts_paragraph = False

    def read(self, text: str | ParsedText, last: bool = False) -> Iterator[SpeechPiece]:
        """Take the next part of the text, and yield the pieces that it completes.

        A text with nothing to say gives a moment of silence.
        """
        num_chars = 0
        for span in with_short_strings(self._spans_of(text, last), _BATCH_CHARS):
            if num_chars >= _BATCH_CHARS:
                num_chars = 0
                yield from self._release()
            num_chars += len(written_text([span])) + 1
            for output in self._segmenter.feed(span):
                self._handle(output)
        if last:
            for output in self._segmenter.close():
                self._handle(output)
            self._script_check.finish()
            if not (self._has_released or self._pending):
                self._pending.append(SpeechPiece([], _EMPTY_TEXT_SECONDS))
        yield from self._release()

    def take_applied_pronunciations(self) -> dict[str, str]:
        """Return the entries that were applied since the last call."""
        applied = self._applied_pronunciations
        self._applied_pronunciations = {}
        return applied

    def _spans_of(self, text: str | ParsedText, last: bool) -> Iterable[Span]:
        if isinstance(text, ParsedText):
            self._is_markdown = text.is_markdown
            self._main_script = text.main_script
            for warning in text.warnings:
                self._warn(warning)
            return text.spans
        if self._as_written:
            return [text]
        return self._parser.feed(text, last)

    def _release(self) -> list[SpeechPiece]:
        """Take the pending pieces, unless the text may yet be refused before any audio leaves."""
        if not self._has_released and self._script_check.is_mostly_foreign:
            return []
        pieces = self._pending
        self._pending = []
        if pieces:
            self._has_released = True
        return pieces

    def _handle(self, output: SegmenterOutput) -> None:
        if isinstance(output, TextSegment):
            self._starts_paragraph |= output.starts_paragraph
            self._say(self._normalize(output), output.end)
        elif isinstance(output, VoiceChange):
            if output.voice is None or self._accepts_voice(output.voice):
                self._use_voice(self._voices[output.voice])
        elif isinstance(output, Pause):
            count = math.ceil(output.seconds / _MAX_SILENCE_PIECE_SECONDS)
            silence = SpeechPiece([], output.seconds / count, self._voice, is_tagged_pause=True)
            self._pending += [silence] * count
        else:
            self._skip(output)

    def _skip(self, block: SkippedBlock) -> None:
        self._warn(block.warning)
        if block.is_code:
            note = _CODE_NOTES.get(self._language, "Code.")
            self._say(_unchanged_words(note), "line")

    def _accepts_voice(self, name: str) -> bool:
        if name in self._voices:
            return True
        if len(self._voices) > MAX_VOICES:
            self._warn(f"the voice did not change: a text may name at most {MAX_VOICES} voices")
            return False
        voice = self._find_voice(name)
        if voice is None:
            return False
        self._voices[name] = voice
        return True

    def _use_voice(self, voice: TaggedVoice) -> None:
        self._voice = voice.name
        self._language, self._region = parse_locale(voice.language or "en")
        self._knows_language = voice.language not in (None, "und")
        self._rules = _rules_for(self._language, self._region, self._reads_digits)
        # An undetermined language is cut as English, which waits the least, but not spelt out.
        self._segmenter.language = "en" if self._language == "und" else self._language

    def _normalize(self, segment: TextSegment) -> list[_NormalizedWord]:
        """Take the markup out of a segment, apply the pronunciations, and then the rules."""
        if self._as_written:
            return _unchanged_words(segment.text)
        segment = mark_model_tags(segment, self._model_tags)
        sentence = AlignedText(plain_spans(segment, self._is_markdown, self._warn))
        sentence.edit(self._pronunciation_edits(sentence))
        sentence.apply(self._rules)
        words = [self._resolve(word) for word in sentence.words()]

        # Without a full stop, a voice leaves a heading or a list's item hanging in the air.
        is_whole_line = segment.end == "line"
        if segment.end == "text" and segment.starts_line:
            is_whole_line = bool(_HEADING_ITEM_OR_ROW.match(segment.text))
        if is_whole_line and words and _UNPUNCTUATED.search(_with_placeholders(words[-1].spoken)):
            words[-1] = _NormalizedWord(words[-1].written, join_strings([*words[-1].spoken, "."]))
        return words

    def _pronunciation_edits(self, sentence: AlignedText) -> Iterator[Edit]:
        for match in self._pronunciations.find(sentence.text, self._warn):
            if sentence.touches_marked_word(match.start, match.end):
                continue
            if self._takes_ipa or not match.ipa:
                self._applied_pronunciations[match.key] = match.said
            if match.ipa:
                phrase = sentence.text[match.start : match.end]
                yield Edit(match.start, match.end, MarkedWord(phrase, phrase, ipa=match.ipa))
            else:
                yield Edit(match.start, match.end, match.said)

    def _resolve(self, word: AlignedWord) -> _NormalizedWord:
        """Put text in the place of a word's marked parts, except for IPA that the talker takes."""
        written = "".join(self._shown_text(span) for span in word.written)
        spoken: list[Inline] = []
        for span in word.spoken:
            if isinstance(span, str) or (span.ipa and self._takes_ipa):
                spoken.append(span)
                continue
            if span.ipa:
                self._warn(NO_IPA)
            spoken.append(self._spoken_text(span))
        return _NormalizedWord(written, join_strings(spoken))

    def _shown_text(self, span: Inline) -> str:
        if isinstance(span, str):
            return span
        if isinstance(span, ModelTag):
            return span.written
        return plain_text(span.written, self._warn, is_markdown=self._is_markdown)

    def _spoken_text(self, span: Inline) -> str:
        """Return what is said for a span, if any IPA in it is left aside."""
        if isinstance(span, str):
            return span
        if isinstance(span, ModelTag):
            return span.written
        text = span.alias or self._shown_text(span)
        if span.say_as:
            from omni_serve.text.say_as import say_as  # It imports the English rules.

            kind, format = span.say_as
            said = say_as(text, kind, format, self._language, self._region)
            if said is None:
                self._warn(f"{text!r} cannot be said as {kind!r}, and was read as text")
            text = said or text
        phrase = AlignedText([" ".join(text.split())])
        phrase.apply(self._rules)
        spoken_words = [written_text(word.spoken) for word in phrase.words()]
        return " ".join(word for word in spoken_words if word)

    def _say(self, words: list[_NormalizedWord], end: str) -> None:
        """Add the pieces of one segment to the pending ones. `end` is its `TextSegment.end`."""
        if not any(_AUDIBLE.search(_with_placeholders(word.spoken)) for word in words):
            return
        self._check_script(words)
        # The pause comes here, as a sentence leaves before it is known to end its paragraph.
        if self._starts_paragraph and self._has_spoken and self._extra_paragraph_pause > 0:
            self._pending.append(SpeechPiece([], self._extra_paragraph_pause, self._voice))
        self._has_spoken = True
        self._starts_paragraph = False
        *earlier_groups, last_group = _group_by_length(words)
        for group in earlier_groups:
            self._pending.append(self._make_piece(group, "word"))
        self._pending.append(self._make_piece(last_group, end))

    def _check_script(self, words: list[_NormalizedWord]) -> None:
        if not (self._checks_script and self._knows_language):
            return
        if self._main_script and can_say(self._language, self._main_script):
            return  # Whatever is foreign here is a quotation within the longer text.
        written = " ".join(word.written for word in words)
        spoken = " ".join(span for word in words for span in word.spoken if isinstance(span, str))
        self._script_check.add(written, spoken, self._language)

    def _make_piece(self, words: list[_NormalizedWord], end: str) -> SpeechPiece:
        pairs = [(word.written, "".join(map(self._spoken_text, word.spoken))) for word in words]
        phonemes = None
        has_ipa = any(len(word.spoken) > 1 for word in words)  # Plain text is a single span.
        if has_ipa:
            phonemes = [list(map(_text_or_ipa, word.spoken)) for word in words]
        ends_sentence = end in ("sentence", "line")
        return SpeechPiece(
            pairs, self._pauses[end], self._voice, phonemes, ends_sentence=ends_sentence
        )


def spoken_form(
    text: str, language: str | None = "en", pronunciations: Mapping[str, str] | None = None
) -> str:
    """Return the words that a cascade's talker is given for `text`.

    `language` is a code such as "de", which may have a region, as in "en-GB" or "es_MX". Numbers
    and abbreviations are spelt out if there are rules for it. Markdown and emoji are cleaned up in
    any case. Tags are left out, and a word that has IPA is given as written.
    """
    pieces = TextFrontend(language, pronunciations).read(text, last=True)
    return " ".join(piece.text for piece in pieces if piece.words)


def pronunciations_in(text: str | ParsedText, pronunciations: Mapping[str, str]) -> dict[str, str]:
    """Return the entries of `pronunciations` that apply when `text` is read aloud."""
    if not pronunciations:
        return {}
    # No language is needed, because pronunciations apply before its rules.
    frontend = TextFrontend("und", pronunciations, takes_ipa=True)
    list(frontend.read(text, last=True))
    return frontend.take_applied_pronunciations()


@lru_cache(maxsize=64)
def _rules_for(language: str, region: str, reads_digits: bool) -> list[Rule]:
    # Compiling rules takes a moment, which a process pays only for the languages that it reads.
    if language == "en":
        from omni_serve.text import english

        return [*english.rules_for(region), *_ELLIPSIS_RULES]
    conventions = conventions_for(language, region)
    if conventions is None or (reads_digits and not conventions.inflects_fully):
        return _ELLIPSIS_RULES
    from omni_serve.text.locales.rules import rules_for

    return [*rules_for(language, region), *_ELLIPSIS_RULES]


def _unchanged_words(text: str) -> list[_NormalizedWord]:
    return [_NormalizedWord(word, [word]) for word in text.split()]


def _with_placeholders(spans: list[Inline]) -> str:
    return "".join(span if isinstance(span, str) else span.placeholder for span in spans)


def _text_or_ipa(span: Inline) -> str:
    if isinstance(span, str):
        return span
    assert span.ipa is not None
    return span.ipa


def _group_by_length(words: list[_NormalizedWord]) -> list[list[_NormalizedWord]]:
    """Divide a segment's words into groups that are each short enough for one piece."""
    groups: list[list[_NormalizedWord]] = [[]]
    group_chars = 0
    for word in words:
        for part in _split_long_word(word):
            text = _with_placeholders(part.spoken)
            num_chars = len(text) + _CHARS_PER_DIGIT * sum(map(str.isdigit, text))
            if group_chars and group_chars + num_chars > MAX_SPOKEN_CHARS:
                groups.append([])
                group_chars = 0
            groups[-1].append(part)
            group_chars += num_chars + 1
    return groups


def _split_long_word(word: _NormalizedWord) -> list[_NormalizedWord]:
    """Split a word that is too long for a piece when spoken. The first part keeps its spelling."""
    parts = [_NormalizedWord(word.written, [])]
    for span in word.spoken:
        chunks = []
        if isinstance(span, str):
            for few_digits in _FEW_DIGITS.findall(span):
                chunks += _FEW_CHARS.findall(few_digits)
        if len(chunks) > 1:
            parts[-1].spoken.append(chunks[0])
            parts += [_NormalizedWord("", [chunk]) for chunk in chunks[1:]]
        else:
            parts[-1].spoken.append(span)
    return parts
