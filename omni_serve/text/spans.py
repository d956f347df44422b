"""The typed spans that a text is parsed into. A span is a plain `str` or one of these structs."""

from collections.abc import Iterable, Iterator

import msgspec


class _Span(msgspec.Struct, frozen=True, tag=True):
    """The tag lets a list of spans travel in a payload."""


class MarkedWord(_Span, frozen=True):
    """A word or phrase whose tag says how to read it: by IPA, by an alias, or by `say-as`."""

    source: str
    """The words with their tags, as the author wrote them."""
    written: str
    """The words alone, which captions show."""
    ipa: str | None = None
    alias: str | None = None
    say_as: tuple[str, str] | None = None
    """SSML's `interpret-as` and `format`."""

    @property
    def placeholder(self) -> str:
        """What patterns over the surrounding text see here: an ordinary word of the same case.

        Nothing within a marked word can then end a sentence or be taken for markup.
        """
        initial = self.written[:1]
        if initial.isupper():
            return "Foo"
        if initial.islower():
            return "foo"
        return "\N{HEBREW LETTER ALEF}"  # a letter that has no case


class ModelTag(MarkedWord, frozen=True):
    """A tag of the talker's own, such as `<laugh>`, which reaches it exactly as it was written."""


class Pause(_Span, frozen=True):
    """Silence that a tag asks for."""

    source: str
    seconds: float


class VoiceChange(_Span, frozen=True):
    voice: str | None
    """The voice from here on, as the text names it. None is the request's own voice."""


class BlockStart(_Span, frozen=True):
    """The opening of a block, which lets the text before it be spoken at once."""

    is_code: bool


class SkippedBlock(_Span, frozen=True):
    """A block that is not read: fenced code, a model's reasoning, a script or a comment."""

    opening: str
    """Its opening mark, such as "```" or "<think>"."""
    is_code: bool

    @property
    def warning(self) -> str:
        if self.is_code:
            return "a code block was skipped"
        return f"what stood in {self.opening} was skipped"


Inline = str | MarkedWord
"""The spans that a sentence is made of."""
Span = str | MarkedWord | Pause | VoiceChange | BlockStart | SkippedBlock


class ParsedText(msgspec.Struct, frozen=True, kw_only=True):
    """One part of a longer text that was parsed before it was divided into requests.

    It is a book's paragraph, or a segment of the speech WebSocket. A request carries it beside the
    part's plain text, and the stage that reads it aloud does not parse it again.
    """

    spans: list[Span]
    is_markdown: bool
    """Whether its strings may still hold inline Markdown. A document's are plain text."""
    warnings: list[str] = []
    """What the parser had to say about this part."""
    main_script: str | None = None
    """The script of most of the longer text, such as "Latin". This part may be a quotation."""
    context: dict[str, str | bool] = {}
    """The `voice` and `ssml` that earlier parts left in force, which its own text does not show."""

    @property
    def voices(self) -> list[str]:
        """The voices that it changes to, each once."""
        changes = [span for span in self.spans if isinstance(span, VoiceChange)]
        return list(dict.fromkeys(change.voice for change in changes if change.voice))


def written_text(spans: Iterable[Span]) -> str:
    """Return the words of `spans` as they were written, with no tags."""
    parts = []
    for span in spans:
        if isinstance(span, str):
            parts.append(span)
        elif isinstance(span, MarkedWord):
            parts.append(span.written)
    return "".join(parts)


def source_text(spans: Iterable[Span]) -> str:
    """Return `spans` as the author wrote them, less changes of voice and the content of blocks."""
    parts = []
    for span in spans:
        if isinstance(span, str):
            parts.append(span)
        elif isinstance(span, MarkedWord | Pause):
            parts.append(span.source)
        elif isinstance(span, SkippedBlock):
            parts.append(span.opening)
    return "".join(parts)


def with_short_strings(spans: Iterable[Span], max_chars: int) -> Iterator[Span]:
    """Yield `spans` with long strings cut up, so that the work on each is brief."""
    for span in spans:
        if isinstance(span, str):
            for start in range(0, len(span), max_chars):
                yield span[start : start + max_chars]
        else:
            yield span


def join_strings(spans: Iterable[Inline]) -> list[Inline]:
    """Return strings and marked words by turns, with a string, perhaps empty, at both ends."""
    joined: list[Inline] = []
    text = ""
    for span in spans:
        if isinstance(span, str):
            text += span
        else:
            joined += [text, span]
            text = ""
    return [*joined, text]
