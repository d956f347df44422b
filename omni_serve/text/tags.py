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
# No pattern matches more once it has matched, so a match never depends on what is yet to come.
_PATTERNS = {
    "[": {
        "command": r"\[(?P<name>(?i:pause|voice|rate)):(?P<value>[^\[\]\n]{0,200}+)\]",
        "link": r"\[(?P<name>[^\[\]\n]{1,60}+)\]\(/(?P<value>(?:[^/()\n]|\(\w\)){1,200}+)/\)",
    },
    "<": {
        "element": rf"</?(?P<name>[A-Za-z][\w:-]*+)(?P<value>(?:\s++{_ATTRIBUTE})*+)\s*+/?>",
        "aside": r"<\?xml\s[^<>]*+>|<!--(?:(?!-->)[^\0])*+-->",
    },
}
_COMPILED = {
    first: {kind: regex.compile(pattern) for kind, pattern in kinds.items()}
    for first, kinds in _PATTERNS.items()
}
_OPENING = re.compile(r"(?<![\\`])[\[<]")
"""After a backslash or a backtick, a tag is only spoken of."""
_VOICE = re.compile(
    r"(?i)(?<![\\`])(?:\[voice: *+([^\s\[\]]{1,200}+) *+\]"
    r"""|<voice\s++name=["']([^"'<&]{1,200}+)["'])"""
)


@dataclass(frozen=True)
class Tag:
    kind: str
    """A command, `[name:value]`; a link, `[name](/value/)`; an element; or an XML aside."""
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


class Scanner:
    def __init__(self) -> None:
        self._text = " "
        """The last character that has left, and then those held back."""

    def feed(self, text: str, last: bool = False) -> Iterator[str | Tag]:
        text, done, at, end = self._text + text, 1, 1, None
        while end is None and (opening := _OPENING.search(text, at)):
            start, at = opening.span()
            may_grow = not last and len(text) < start + MAX_TAG_CHARS
            for kind, pattern in _COMPILED[opening[0]].items():
                if match := pattern.match(text, start, start + MAX_TAG_CHARS, partial=may_grow):
                    if match.partial:
                        end = start
                    else:
                        yield from (text[done:start], _tag(kind, match))
                        done = at = match.end()
                    break
        end = end or len(text)
        self._text = text[end - 1 :]
        yield text[done:end]


def named_voices(text: str) -> list[str]:
    """Those of a whole text's voice tags, at a glance: a code block is not told from prose."""
    return ["".join(found) for found in dict.fromkeys(_VOICE.findall(text))]


def _tag(kind: str, match: regex.Match[str]) -> Tag:
    name, value = (match.groupdict().get(part, "") for part in ("name", "value"))
    if kind != "element":
        return Tag(kind, match[0], name if kind == "link" else name.lower(), value.strip())
    pairs = regex.findall(_ATTRIBUTE, value)
    attributes = {key.lower(): html.unescape("".join(given)).strip() for key, *given in pairs}
    return Tag(kind, match[0], name.lower(), attributes=attributes)
