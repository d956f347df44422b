"""Divides the text of one utterance into segments that are each spoken by a request."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from omni_serve.client.streaming_input import TEXT_CHUNK_CHARS
from omni_serve.text.parser import SpanParser
from omni_serve.text.scripts import count_words_by_script, main_script
from omni_serve.text.segmenter import Segmenter, SegmenterOutput
from omni_serve.text.spans import (
    ParsedText,
    Pause,
    SkippedBlock,
    Span,
    VoiceChange,
    source_text,
    with_short_strings,
)

CLAUSE_WORDS = 2
_SPACE_AFTER = {"sentence": " ", "line": "\n"}
"""What followed a segment decides the pause after it, so its request gets that too."""


@dataclass(frozen=True)
class UtteranceSegment:
    input: str
    """The segment as the client wrote it, with its own tags."""
    shown: str
    """Its words alone."""
    parsed: ParsedText | None = None
    """Its spans, which begin with any voice that an earlier segment chose."""


class UtteranceSplitter:
    """Parses and segments an utterance as its text arrives."""

    def __init__(
        self,
        language: str,
        *,
        spoken_form: bool,
        allows_plain_ipa: bool,
        at_clauses: bool,
        model_tags: Collection[str] = (),
    ) -> None:
        self._warnings: dict[str, None] = {}
        """The parser's warnings since the last segment, each once."""
        self._parser: SpanParser | None = None
        if spoken_form:
            # It accepts every voice: whether one may speak is for each request to say.
            self._parser = SpanParser(
                self._warnings.setdefault, allows_plain_ipa=allows_plain_ipa, model_tags=model_tags
            )
        clause_words = CLAUSE_WORDS if at_clauses else None
        self._segmenter = Segmenter(language, first_clause_words=clause_words, every_clause=True)
        self._voice: str | None = None
        self._pauses: list[Span] = []
        """The pauses since the last segment, which go before the next."""
        self._words_by_script: Counter[str] = Counter()

    def feed(self, text: str, last: bool = False) -> Iterator[UtteranceSegment]:
        """Yield the segments that `text` completes."""
        spans = self._parser.feed(text, last) if self._parser else [text]
        for span in with_short_strings(spans, TEXT_CHUNK_CHARS):
            yield from self._segments(self._segmenter.feed(span))
        if last:
            yield from self._segments(self._segmenter.close())
            if self._pauses:
                yield self._make_segment([], shown="")

    def _segments(self, outputs: list[SegmenterOutput]) -> Iterator[UtteranceSegment]:
        for output in outputs:
            if isinstance(output, Pause):
                self._pauses.append(output)
            elif isinstance(output, VoiceChange):
                self._voice = output.voice
            elif isinstance(output, SkippedBlock):
                yield self._make_segment([output], shown=output.opening)
            elif source_text(output.spans).strip():
                spans = [*output.spans, _SPACE_AFTER.get(output.end, "")]
                yield self._make_segment(spans, shown=output.text)

    def _make_segment(self, own_spans: Sequence[Span], shown: str) -> UtteranceSegment:
        spans = [*self._pauses, *own_spans]
        self._pauses = []
        if self._voice:
            spans.insert(0, VoiceChange(self._voice))
        if self._parser is None:
            return UtteranceSegment(source_text(spans), shown)

        parsed = ParsedText(
            spans=spans,
            is_markdown=True,
            warnings=list(self._warnings),
            main_script=main_script(self._words_by_script),
        )
        self._warnings.clear()
        self._words_by_script.update(count_words_by_script(shown))
        return UtteranceSegment(source_text(spans), shown, parsed)
