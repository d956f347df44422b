"""What the tags in a text ask for: Kokoro-FastAPI's, and SSML's."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from omni_serve.text.tags import Scanner, Tag

MAX_PAUSE_SECONDS = 60.0
MAX_SILENCE_SECONDS = 600.0
"""Of all a text's pauses together."""
MAX_SPAN_CHARS = 200

_TIME = re.compile(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?(m?s)", re.IGNORECASE)
_STRENGTHS = {"none": 0, "x-weak": 0.1, "weak": 0.25, "medium": 0.5, "strong": 1, "x-strong": 1.5}
PHONETIC = re.compile(
    r"[\u0250-\u02ff\u1d00-\u1dbf]|\A[a-zA-Z. ]*[æðøŋœθ][a-zA-Zæðøŋœθ. ]*\Z"
)  # the last few are letters of some languages too
_LETTERS = re.compile(r"(?:[^\W\d_]|[\u0300-\u036f .':])+")
_NEEDS = {"phoneme": "ph", "sub": "alias", "say-as": "interpret-as"}
"""The elements that say how their content is read, and the attribute that says it."""
SSML_ALONE = re.compile(
    r"speak|break|voice|phoneme|say-as|prosody|emphasis|lexicon|(?:amazon|mstts|google):.*"
)
"""Outside `speak`, any other element is taken for HTML."""
_NAMES_A_TAG = re.compile(r"(?i)\b(?:the|an?|each|every|use|using) \Z")
_ENDINGS = {"speak": " ", "s": "\n", "p": "\n\n"}


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class Change:
    voice: str | None
    """As the text names it. None: the request's own."""


@dataclass(frozen=True)
class Span:
    """Words that are read in one of three ways of their own."""

    source: str
    written: str
    ipa: str | None = None
    alias: str | None = None
    say_as: tuple[str, str] | None = None
    """SSML's `interpret-as` and `format`."""


Event = str | Pause | Change | Span


class Director:
    """`accepts` is asked of each voice. With `allows_tags`, IPA may be all plain letters.

    `in_code` is asked at each tag, once the events before that have been taken.
    """

    def __init__(
        self,
        warn: Callable[[str], None],
        accepts: Callable[[str], bool],
        allows_tags: bool = False,
        in_code: Callable[[], bool] = lambda: False,
    ) -> None:
        self._warn, self._accepts = warn, accepts
        self._allows_tags, self._in_code = allows_tags, in_code
        self._scanner = Scanner()
        self._voices: list[str | None] = [None]
        self._silence = 0.0
        self.in_ssml = False
        self._after_space = True
        self._before = ""
        """The last few characters since the last tag."""
        self._open: Tag | None = None
        self._content = ""

    def feed(self, text: str, last: bool = False) -> Iterator[Event]:
        for found in self._scanner.feed(text, last):
            if isinstance(found, str):
                yield from self._text(found)
            elif self._in_code():
                yield found.source
            elif self._is_spoken_of(found):
                yield from self._text(found.source)
            else:
                yield from self._tag(found)
            self._before = (self._before + found)[-10:] if isinstance(found, str) else ""
        if last:
            yield from self._abandon()

    def _is_spoken_of(self, tag: Tag) -> bool:
        """As in "the <break> tag"."""
        is_bare = tag.source.lower() == f"<{tag.name}>" and tag.name != "emphasis"
        return is_bare and not self.in_ssml and _NAMES_A_TAG.search(self._before) is not None

    def _text(self, text: str) -> Iterator[Event]:
        if self.in_ssml:  # where line breaks and indentation mean nothing
            text = re.sub(r"\s+", " ", text).removeprefix(" " * self._after_space)
        if not text:
            return
        self._after_space = text[-1].isspace()
        if self._open is None:
            yield text
            return
        self._content += text
        if len(self._content) > MAX_SPAN_CHARS:
            yield from self._abandon()

    def _tag(self, tag: Tag) -> Iterator[Event]:
        if tag.kind == "element":
            yield from self._element(tag)
        elif tag.kind == "aside":
            if not (self.in_ssml or tag.source.startswith("<?")):
                yield from self._text(tag.source)
        elif tag.kind == "command":
            yield from self._command(tag)
        elif PHONETIC.search(tag.value) or (self._allows_tags and _LETTERS.fullmatch(tag.value)):
            yield from self._event(Span(tag.source, tag.name, ipa=tag.value))
        else:
            yield from self._text(tag.source)

    def _command(self, tag: Tag) -> Iterator[Event]:
        if tag.name == "pause" and (time := _TIME.fullmatch(tag.value)):
            yield from self._pause(_seconds(time))
        elif tag.name == "voice" and re.fullmatch(r"[^\s+]+(?: ?\+ ?[^\s+]+)*", tag.value):
            yield from self._change(tag.value if self._accepts(tag.value) else self._voices[-1])
        elif tag.name == "rate" and re.fullmatch(r"[\d.]+", tag.value):
            self._warn("[rate:] is not supported, and was dropped; a request has a speed")
            yield from self._text(" ")
        else:
            if tag.name == "pause":
                self._warn(f"{tag.source} was read as text: a pause is written [pause:1.5s]")
            yield from self._text(tag.source)

    def _element(self, tag: Tag) -> Iterator[Event]:
        name, opens = tag.name, not (tag.closes or tag.is_empty)
        if self._open and tag.closes and name == self._open.name:
            yield from self._span(self._open)
        elif not (self.in_ssml or SSML_ALONE.fullmatch(name) or "alias" in tag.attributes):
            yield from self._text(tag.source)
        elif name in _ENDINGS:
            self.in_ssml = opens if name == "speak" else self.in_ssml
            if name == "p" or not opens:
                yield from self._event(_ENDINGS[name])
                self._after_space = True
        elif name == "voice":
            yield from self._voice(tag)
        elif tag.closes:
            return
        elif name == "break":
            yield from self._break(tag)
        elif name not in _NEEDS:
            self._warn(f"SSML's <{name}> is not supported: only its text was read")
        elif flaw := _flaw(tag):
            self._warn(f"<{name}> {flaw}, so its text was read as written")
        else:
            yield from self._abandon()
            self._open = tag
            if tag.is_empty:
                yield from self._span(tag)

    def _break(self, tag: Tag) -> Iterator[Event]:
        given = tag.attributes
        if time := _TIME.fullmatch(given.get("time", "")):
            yield from self._pause(_seconds(time))
        elif "time" not in given and (strength := given.get("strength", "medium")) in _STRENGTHS:
            yield from self._pause(_STRENGTHS[strength])
        else:
            self._warn(f"{tag.source} was dropped: it needs a time such as 500ms, or a strength")
            yield from self._text(" ")

    def _pause(self, asked: float) -> Iterator[Event]:
        seconds = min(asked, MAX_PAUSE_SECONDS, MAX_SILENCE_SECONDS - self._silence)
        if seconds < asked:
            limits = f"{MAX_PAUSE_SECONDS:g} s each and {MAX_SILENCE_SECONDS:g} s in all"
            self._warn(f"a pause was shortened: the limits are {limits}")
        self._silence += seconds
        yield from self._event(Pause(seconds)) if seconds >= 0.001 else self._text(" ")

    def _voice(self, tag: Tag) -> Iterator[Event]:
        if tag.closes and len(self._voices) > 1:
            yield from self._change(self._voices[-2])
            self._voices.pop()
        elif not (tag.closes or tag.is_empty):
            self._voices.append(self._voices[-1])
            if not (name := tag.attributes.get("name")):
                self._warn("<voice> needs a name, so the voice did not change")
            yield from self._change(name if name and self._accepts(name) else self._voices[-1])

    def _change(self, voice: str | None) -> Iterator[Event]:
        same, self._voices[-1] = voice == self._voices[-1], voice
        yield from self._text(" ") if same else self._event(Change(voice))

    def _span(self, tag: Tag) -> Iterator[Event]:
        content, self._open, self._content = self._content, None, ""
        written, how = " ".join(content.split()), tag.attributes[_NEEDS[tag.name]]
        source = tag.source + ("" if tag.is_empty else f"{written}</{tag.name}>")
        yield " " * content[:1].isspace()
        if tag.name == "phoneme":
            yield Span(source, written, ipa=how)
        elif tag.name == "sub":
            yield Span(source, written, alias=how)
        else:
            yield Span(source, written, say_as=(how.lower(), tag.attributes.get("format", "")))
        self._after_space = content[-1:].isspace()
        yield " " * self._after_space

    def _event(self, event: Event) -> Iterator[Event]:
        yield from self._abandon()
        self._after_space &= not isinstance(event, Span)
        yield event

    def _abandon(self) -> Iterator[Event]:
        if self._open:
            cause = f"holds a tag or over {MAX_SPAN_CHARS} characters, or is not closed"
            self._warn(f"<{self._open.name}> {cause}, so its text was read as written")
            content, self._open, self._content = self._content, None, ""
            yield content


def _flaw(tag: Tag) -> str | None:
    if not (how := tag.attributes.get(_NEEDS[tag.name])):
        return f"needs the attribute {_NEEDS[tag.name]}"
    if len(how) > MAX_SPAN_CHARS:
        return f"takes at most {MAX_SPAN_CHARS} characters as {_NEEDS[tag.name]}"
    return None if tag.attributes.get("alphabet", "ipa").lower() == "ipa" else "takes only IPA"


def _seconds(time: re.Match[str]) -> float:
    return float(time[1]) / (1000 if len(time[2]) == 2 else 1)
