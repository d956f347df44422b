"""Finds what may be a tag in a stream of text, however the stream is cut.

Text is held back only while it could still become a tag, and never beyond `MAX_TAG_CHARS`.
"""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import regex

MAX_TAG_CHARS = 512

_ATTRIBUTE = r"""([\w:.-]++)\s*+=\s*+(?:"([^"<]*+)"|'([^'<]*+)'|([^\s<>"'/]++))"""
_COMMAND = r"\[(?P<name>(?i:pause|voice|rate)):(?P<value>[^\[\]\n]{0,200}+)\]"
_LINK = r"\[(?P<name>[^\[\]\n]{1,60}+)\]\(/(?P<value>(?:[^/()\n]|\(\w\)){1,200}+)/\)"
_ELEMENT = rf"</?(?P<name>[A-Za-z][\w:-]*+)(?P<value>(?:\s++{_ATTRIBUTE})*+)\s*+/?>"
_COMMENT = r"<\?xml\s[^<>]*+>|<!--(?:(?!-->)[^\0])*+-->"
# No pattern matches more once it has matched, so a match never depends on what is yet to come.
_PATTERNS_BY_FIRST_CHAR = {
    "[": {"command": regex.compile(_COMMAND), "link": regex.compile(_LINK)},
    "<": {"element": regex.compile(_ELEMENT), "comment": regex.compile(_COMMENT)},
}
_OPENING = re.compile(r"(?<![\\`])[\[<]")
"""After a backslash or a backtick, a tag is only mentioned."""
_VOICE_TAG = re.compile(
    r"(?i)(?<![\\`])(?:\[voice: *+([^\s\[\]]{1,200}+) *+\]"
    r"""|<voice\s++name=["']([^"'<&]{1,200}+)["'])"""
)


@dataclass(frozen=True)
class Tag:
    kind: str
    """`command` for `[name:value]`, `link` for `[name](/value/)`, `element` for XML's tags, and
    `comment` for its comments and its declaration."""
    source: str
    name: str = ""
    value: str = ""
    attributes: dict[str, str] = field(default_factory=dict)

    @property
    def closes(self) -> bool:
        return self.source.startswith("</")

    @property
    def is_empty(self) -> bool:
        return self.source.endswith("/>")

    @property
    def opens(self) -> bool:
        return not (self.closes or self.is_empty)


class TagScanner:
    """Splits a stream into text and tags. What a tag means is for `SpanParser` to say."""

    def __init__(self) -> None:
        self._text = " "
        """The last character that was passed on, and then those that are held back."""

    def feed(self, text: str, last: bool = False) -> Iterator[str | Tag]:
        text = self._text + text
        passed = 1
        held_from = len(text)
        for opening in _OPENING.finditer(text, passed):
            start = opening.start()
            if start < passed:  # within the tag before
                continue
            may_grow = not last and len(text) < start + MAX_TAG_CHARS
            found = _match_tag(text, start, may_grow)
            if found is None:
                continue
            kind, match = found
            if match.partial:
                held_from = start
                break
            yield text[passed:start]
            yield _make_tag(kind, match)
            passed = match.end()
        self._text = text[held_from - 1 :]
        yield text[passed:held_from]


def named_voices(text: str) -> list[str]:
    """Return the names in a text's voice tags, by a quick search that does not skip blocks."""
    return ["".join(groups) for groups in dict.fromkeys(_VOICE_TAG.findall(text))]


def _match_tag(text: str, start: int, may_grow: bool) -> tuple[str, regex.Match[str]] | None:
    for kind, pattern in _PATTERNS_BY_FIRST_CHAR[text[start]].items():
        match = pattern.match(text, start, start + MAX_TAG_CHARS, partial=may_grow)
        if match:
            return kind, match
    return None


def _make_tag(kind: str, match: regex.Match[str]) -> Tag:
    source = match[0]
    if kind == "comment":
        return Tag(kind, source)
    if kind == "link":
        return Tag(kind, source, match["name"], match["value"].strip())
    if kind == "command":
        return Tag(kind, source, match["name"].lower(), match["value"].strip())
    attributes = {}
    for key, *quoted_or_not in regex.findall(_ATTRIBUTE, match["value"]):
        attributes[key.lower()] = html.unescape("".join(quoted_or_not)).strip()
    return Tag(kind, source, match["name"].lower(), attributes=attributes)
