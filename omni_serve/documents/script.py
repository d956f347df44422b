"""From a block of a document to prompts, which the talker's reader takes one by one."""

import re
from collections.abc import Iterator

MAX_PARAGRAPH_CHARS = 5_000
"""A longer one becomes several prompts, since each prompt's audio is held whole."""

SSML = {"speak", "break", "phoneme", "say-as", "voice", "prosody", "emphasis", "lang"}
_DIRECTION = re.compile(
    r"(\[(?:pause|voice):[^\[\]]*\]|\[[^\[\]]+\]\(/[^()]+/\)"
    rf"|</?(?:{'|'.join(SSML)}|sub)\b[^<>]*>)"
)
_MARKUP = re.compile(
    r"[*`|]|\\(?=[^\w\s])|(?<![^\W_])_|_(?![^\W_])|~(?=~)|<(?=[\w/!?])|&(?=#?\w+;)|(?<=\])[(:]"
    r"|^[#>+~-]",
    re.MULTILINE,
)
"""What the reader would take for Markdown."""
_CUTS = [
    re.compile(rf"(?s).{{{MAX_PARAGRAPH_CHARS // 4},}}(?:{end})(?![^<\[]{{0,200}}[>\]])")
    for end in (r"[.!?…][\"'”’]?\s|[。！？]", r"\s")
]


def is_pronunciation(href: str) -> bool:
    return bool(re.fullmatch(r"/.*[\u0250-\u02ffæðθŋ].*/", href))


class Script:
    """One document's blocks, in order. Without `spoken_form` the reader takes them as they are."""

    def __init__(self, spoken_form: bool) -> None:
        self._spoken_form = spoken_form

    def prompts(self, text: str) -> Iterator[str]:
        if text[-1:].isalnum():  # or the voice leaves a heading or an item hanging in the air
            text += "."
        for part in _bounded(text):
            yield _escaped(part) if self._spoken_form else part


def _escaped(text: str) -> str:
    parts = _DIRECTION.split(text)
    parts[::2] = (_MARKUP.sub(r"\\\g<0>", part) for part in parts[::2])
    return "".join(parts)


def _bounded(text: str) -> Iterator[str]:
    """Cut after a sentence if there is one, else after a word, and not within a tag."""
    at = 0
    while len(text) - at > MAX_PARAGRAPH_CHARS:
        window = text[at : at + MAX_PARAGRAPH_CHARS]
        part = next((cut[0] for pattern in _CUTS if (cut := pattern.match(window))), window)
        at += len(part)
        yield part.strip()
    if rest := text[at:].strip():
        yield rest
