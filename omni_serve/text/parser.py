"""Parses a stream of text into spans. It knows Kokoro-FastAPI's tags and SSML's."""

import html
import re
from collections.abc import Callable, Collection, Iterator

from omni_serve.text.blocks import COMMENT_OPENING, BlockScanner
from omni_serve.text.spans import BlockStart, MarkedWord, Pause, SkippedBlock, Span, VoiceChange
from omni_serve.text.tags import Tag, TagScanner, named_voices

MAX_PAUSE_SECONDS = 60.0
MAX_SILENCE_SECONDS = 600.0
"""The limit on all of a text's pauses together."""
MAX_MARKED_CHARS = 200
"""The limit on a marked word, and on the attribute that says how to read it."""

PHONETIC = re.compile(
    r"[\u0250-\u02ff\u1d00-\u1dbf]|\A[a-zA-Z. ]*[æðøŋœθ][a-zA-Zæðøŋœθ. ]*\Z"
)  # The last few signs are also letters of some languages.
SSML_ONLY_ELEMENTS = re.compile(
    r"speak|break|voice|phoneme|say-as|prosody|emphasis|lexicon|(?:amazon|mstts|google):.*"
)
"""Outside `speak`, any other element is taken for HTML."""

_DURATION = re.compile(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?(m?s)", re.IGNORECASE)
_BREAK_SECONDS = {
    "none": 0,
    "x-weak": 0.1,
    "weak": 0.25,
    "medium": 0.5,
    "strong": 1,
    "x-strong": 1.5,
}
_ONLY_LETTERS = re.compile(r"(?:[^\W\d_]|[\u0300-\u036f .':])+")
_VOICE_NAME = re.compile(r"[^\s+]+(?: ?\+ ?[^\s+]+)*")
_MARKING_ATTRIBUTES = {"phoneme": "ph", "sub": "alias", "say-as": "interpret-as"}
"""The elements that make a `MarkedWord`, and the attribute that says how it is read."""
_STRUCTURE_BREAKS = {"speak": " ", "s": "\n", "p": "\n\n"}
_MENTIONS_A_TAG = re.compile(r"(?i)\b(?:the|an?|each|every|use|using) \Z")
_TAG_ESCAPE = re.compile(r"\\(?=<|\[\S)")


class SpanParser:
    """Turns text, cut anywhere, into spans.

    After the `last` of one text, it can parse the next part of the same document: the voice and
    any `<speak>` stay in force.

    Args:
        warn: Is told of each tag that is not obeyed.
        accepts_voice: Is asked whether the text may change to a voice.
        allows_plain_ipa: Whether `[word](/letters/)` is IPA even with no phonetic sign in it.
        is_markdown: Whether the text is Markdown. Then its escapes and entities are left in the
            spans for `markdown.plain_text`. Other text must be fed whole.
        reads_unclosed: See `BlockScanner`.
        model_tags: The talker's own tags, which stay in the text even within `<speak>`.
    """

    def __init__(
        self,
        warn: Callable[[str], None],
        accepts_voice: Callable[[str], bool] = lambda name: True,
        *,
        allows_plain_ipa: bool = False,
        is_markdown: bool = True,
        reads_unclosed: bool = True,
        model_tags: Collection[str] = (),
    ) -> None:
        self._model_tags = model_tags
        self._warn = warn
        self._accepts_voice = accepts_voice
        self._allows_tags = allows_plain_ipa
        self._is_markdown = is_markdown
        self._reads_unclosed = reads_unclosed
        self.in_ssml = False
        self._voices: list[str | None] = [None]
        """The voice outside all `<voice>` elements, and then the voice within each open one."""
        self._begin_text()

    def _begin_text(self) -> None:
        self._blocks = BlockScanner(self._is_markdown, self._reads_unclosed)
        self._tags = TagScanner()
        self._silence = 0.0
        self._after_space = True
        self._recent_text = ""
        """The last few characters since the last tag."""
        self._marking_tag: Tag | None = None
        self._marked_text = ""
        self._abandoned_element: str | None = None

    @property
    def voice(self) -> str | None:
        """The voice in force, as the text names it. None is the request's own."""
        return self._voices[-1]

    def feed(self, text: str, last: bool = False) -> Iterator[Span]:
        for found in self._blocks.feed(text, last):
            yield from self._parse_prose_or_block(found)
        if last:
            yield from self._parse_prose("", last=True)
            yield from self._abandon_marked_word()
            self._begin_text()

    def _parse_prose_or_block(self, found: str | BlockStart | SkippedBlock) -> Iterator[Span]:
        if isinstance(found, str):
            yield from self._parse_prose(found, last=False)
            return
        yield from self._parse_prose("", last=True)
        if isinstance(found, BlockStart):
            if found.is_code or not self.in_ssml:
                yield from self._interrupt(found)
        elif not (self.in_ssml and found.opening == COMMENT_OPENING):
            yield from self._interrupt(found)

    def _parse_prose(self, text: str, last: bool) -> Iterator[Span]:
        for found in self._tags.feed(text, last):
            if isinstance(found, str):
                yield from self._text(found)
                self._recent_text = (self._recent_text + found)[-10:]
            else:
                yield from self._tag(found)
                self._recent_text = ""

    def _text(self, text: str) -> Iterator[Span]:
        if self.in_ssml:  # Line breaks and indentation mean nothing there.
            text = re.sub(r"\s+", " ", text)
            if self._after_space:
                text = text.removeprefix(" ")
        if not self._is_markdown:
            text = _TAG_ESCAPE.sub("", text)
            if self.in_ssml:
                text = html.unescape(text)
        if not text:
            return
        self._after_space = text[-1].isspace()
        if self._marking_tag is None:
            yield text
            return
        self._marked_text += text
        if len(self._marked_text) > MAX_MARKED_CHARS:
            yield from self._abandon_marked_word()

    def _tag(self, tag: Tag) -> Iterator[Span]:
        if tag.source in self._model_tags:
            yield from self._text(tag.source)
        elif tag.kind == "element" and not self._is_mentioned(tag):
            yield from self._element(tag)
        elif tag.kind == "command":
            yield from self._command(tag)
        elif tag.kind == "link" and self._is_ipa(tag.value):
            yield from self._interrupt(MarkedWord(tag.source, tag.name, ipa=tag.value))
            self._after_space = False
        elif tag.kind == "comment" and (self.in_ssml or tag.source.startswith("<?")):
            return
        else:
            yield from self._text(tag.source)

    def _is_mentioned(self, tag: Tag) -> bool:
        """Whether the text speaks of the tag, as in "the <break> tag"."""
        is_bare = tag.source.lower() == f"<{tag.name}>" and tag.name != "emphasis"
        return is_bare and not self.in_ssml and bool(_MENTIONS_A_TAG.search(self._recent_text))

    def _is_ipa(self, target: str) -> bool:
        if PHONETIC.search(target):
            return True
        return self._allows_tags and bool(_ONLY_LETTERS.fullmatch(target))

    def _command(self, tag: Tag) -> Iterator[Span]:
        if tag.name == "pause":
            seconds = _parse_duration(tag.value)
            if seconds is not None:
                yield from self._pause(tag, seconds)
            else:
                self._warn(f"{tag.source} was read as text: a pause is written [pause:1.5s]")
                yield from self._text(tag.source)
        elif tag.name == "voice" and _VOICE_NAME.fullmatch(tag.value):
            yield from self._ask_for_voice(tag.value)
        elif tag.name == "rate" and re.fullmatch(r"[\d.]+", tag.value):
            self._warn("[rate:] is not supported, and was dropped; a request has a speed")
            yield from self._text(" ")
        else:
            yield from self._text(tag.source)

    def _element(self, tag: Tag) -> Iterator[Span]:
        is_ssml = (
            self.in_ssml or SSML_ONLY_ELEMENTS.fullmatch(tag.name) or "alias" in tag.attributes
        )
        if tag.closes and self._marking_tag and tag.name == self._marking_tag.name:
            yield from self._finish_marked_word(self._marking_tag)
        elif tag.closes and tag.name == self._abandoned_element:
            self._abandoned_element = None
        elif not is_ssml:
            yield from self._text(tag.source)
        elif tag.name in _STRUCTURE_BREAKS:
            yield from self._structure_element(tag)
        elif tag.name == "voice":
            yield from self._voice_element(tag)
        elif tag.closes:
            return
        elif tag.name == "break":
            yield from self._break_element(tag)
        elif tag.name in _MARKING_ATTRIBUTES:
            yield from self._begin_marked_word(tag)
        else:
            self._warn(f"SSML's <{tag.name}> is not supported: only its text was read")

    def _structure_element(self, tag: Tag) -> Iterator[Span]:
        if tag.name == "speak":
            self.in_ssml = tag.opens
        if tag.name == "p" or not tag.opens:
            yield from self._interrupt(_STRUCTURE_BREAKS[tag.name])
            self._after_space = True

    def _break_element(self, tag: Tag) -> Iterator[Span]:
        if "time" in tag.attributes:
            seconds = _parse_duration(tag.attributes["time"])
        else:
            seconds = _BREAK_SECONDS.get(tag.attributes.get("strength", "medium"))
        if seconds is None:
            self._warn(f"{tag.source} was dropped: it needs a time such as 500ms, or a strength")
            yield from self._text(" ")
        else:
            yield from self._pause(tag, seconds)

    def _pause(self, tag: Tag, asked_seconds: float) -> Iterator[Span]:
        seconds = min(asked_seconds, MAX_PAUSE_SECONDS, MAX_SILENCE_SECONDS - self._silence)
        if seconds < asked_seconds:
            limits = f"{MAX_PAUSE_SECONDS:g} s each and {MAX_SILENCE_SECONDS:g} s in all"
            self._warn(f"a pause was shortened: the limits are {limits}")
        self._silence += seconds
        if seconds >= 0.001:
            yield from self._interrupt(Pause(tag.source, seconds))
        else:
            yield from self._text(" ")

    def _voice_element(self, tag: Tag) -> Iterator[Span]:
        if tag.closes and len(self._voices) > 1:
            yield from self._change_voice(self._voices[-2])
            self._voices.pop()
        elif tag.opens:
            self._voices.append(self.voice)
            name = tag.attributes.get("name")
            if name:
                yield from self._ask_for_voice(name)
            else:
                self._warn("<voice> needs a name, so the voice did not change")
                yield from self._text(" ")

    def _ask_for_voice(self, name: str) -> Iterator[Span]:
        if self._accepts_voice(name):
            yield from self._change_voice(name)
        else:
            yield from self._text(" ")

    def _change_voice(self, voice: str | None) -> Iterator[Span]:
        if voice == self.voice:
            yield from self._text(" ")
        else:
            self._voices[-1] = voice
            yield from self._interrupt(VoiceChange(voice))

    def _begin_marked_word(self, tag: Tag) -> Iterator[Span]:
        problem = _problem_with(tag)
        if problem:
            self._warn(f"<{tag.name}> {problem}, so its text was read as written")
            self._abandoned_element = tag.name
            return
        yield from self._abandon_marked_word()
        self._marking_tag = tag
        if tag.is_empty:
            yield from self._finish_marked_word(tag)

    def _finish_marked_word(self, tag: Tag) -> Iterator[Span]:
        content = self._take_marked_text()
        written = " ".join(content.split())
        value = tag.attributes[_MARKING_ATTRIBUTES[tag.name]]
        source = tag.source
        if not tag.is_empty:
            source += f"{written}</{tag.name}>"

        if content[:1].isspace():
            yield " "
        if tag.name == "phoneme":
            yield MarkedWord(source, written, ipa=value)
        elif tag.name == "sub":
            yield MarkedWord(source, written, alias=value)
        else:
            say_as = (value.lower(), tag.attributes.get("format", ""))
            yield MarkedWord(source, written, say_as=say_as)
        self._after_space = content[-1:].isspace()
        if self._after_space:
            yield " "

    def _interrupt(self, span: Span) -> Iterator[Span]:
        """Yield a span that cannot stand within a marked word."""
        yield from self._abandon_marked_word()
        yield span

    def _abandon_marked_word(self) -> Iterator[Span]:
        if self._marking_tag is None:
            return
        name = self._marking_tag.name
        cause = f"holds a tag or over {MAX_MARKED_CHARS} characters, or is not closed"
        self._warn(f"<{name}> {cause}, so its text was read as written")
        self._abandoned_element = name
        yield self._take_marked_text()

    def _take_marked_text(self) -> str:
        text = self._marked_text
        self._marking_tag = None
        self._marked_text = ""
        return text


def voices_outside_blocks(text: str) -> list[str]:
    """Return the voices that a whole text's tags name, less those in blocks that are skipped."""
    if not named_voices(text):
        return []
    prose = [found for found in BlockScanner().feed(text, last=True) if isinstance(found, str)]
    return named_voices(" ".join(prose))


def _problem_with(tag: Tag) -> str | None:
    """Say why a marking element cannot be obeyed, if it cannot."""
    attribute = _MARKING_ATTRIBUTES[tag.name]
    value = tag.attributes.get(attribute)
    if not value:
        return f"needs the attribute {attribute}"
    if len(value) > MAX_MARKED_CHARS:
        return f"takes at most {MAX_MARKED_CHARS} characters as {attribute}"
    if tag.attributes.get("alphabet", "ipa").lower() != "ipa":
        return "takes only IPA"
    return None


def _parse_duration(text: str) -> float | None:
    """Return the seconds of "1.5s" or "500ms"."""
    match = _DURATION.fullmatch(text)
    if match is None:
        return None
    if match[2].lower() == "ms":
        return float(match[1]) / 1000
    return float(match[1])
