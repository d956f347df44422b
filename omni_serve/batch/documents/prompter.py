"""From a document's blocks to prompts, which the talker's reader takes each by itself.

So that reader must not find Markdown in them again, and must hear of a voice that was chosen in an
earlier one.
"""

import re
from collections.abc import Iterator

from omni_serve.text.direction import PHONETIC, SSML_ALONE
from omni_serve.text.tags import Scanner, Tag

MAX_PARAGRAPH_CHARS = 5_000
"""A longer one becomes several prompts, since each prompt's audio is held whole."""
_MAX_OPEN = 8

_MARKUP = re.compile(
    r"[*`|]|\\(?=[^\w\s\[<])|(?<![^\W_])_|_(?![^\W_])|~(?=~)|(?<!\\)<(?=[\w/!?])|&(?=#?\w+;)"
    r"|(?<=\]):|^[#>+~-]",
    re.MULTILINE,
)
_CUTS = [
    re.compile(rf"(?s).{{1000,{MAX_PARAGRAPH_CHARS - 3}}}(?:{end})(?![^<\[]{{0,200}}[>\]])")
    for end in (r"[.!?…][\"'”’]?\s|[。！？]", r"\s")
]


class Prompter:
    """For one document's blocks, in order. Without `spoken_form`, tags and signs are just text."""

    def __init__(self, spoken_form: bool) -> None:
        self._spoken_form = spoken_form
        self._open: list[Tag] = []
        """The `speak` and the voices that are in force."""

    def prompts(self, text: str, is_heading: bool) -> Iterator[str]:
        if is_heading and self._spoken_form and re.match(r"[IVXL](?:$|[.:\n])", text):
            text = "ⅠⅤⅩⅬ"["IVXL".index(text[0])] + text[1:]  # a numeral here, and no letter
        if text[-1:].isalnum():  # or the voice leaves a heading or an item hanging in the air
            text += "."
        for part in _bounded(text):
            if prompt := self._prompt(part) if self._spoken_form else part:
                yield prompt

    def _prompt(self, text: str) -> str:
        """Empty, if it only changes what is in force."""
        carried, parts, is_heard = [tag.source for tag in self._open], [], False
        for part in _parts(text):
            in_ssml = any(tag.name == "speak" for tag in self._open)
            source = part if isinstance(part, str) else part.source
            if isinstance(part, Tag) and part.kind != "link" and part.name in ("speak", "voice"):
                self._note(part)
            else:
                is_heard |= bool(source.strip()) and not source.startswith("<?xml")
            stays = in_ssml or (isinstance(part, Tag) and _directs(part))
            parts.append(source if stays else _escaped(source))
        return "".join(carried + parts) if is_heard else ""

    def _note(self, tag: Tag) -> None:
        if tag.closes:
            opened = [at for at, old in enumerate(self._open) if old.kind == "element"]
            if same := [at for at in opened if self._open[at].name == tag.name]:
                del self._open[same[-1] :]
        elif not tag.is_empty:
            if tag.kind == "command" and self._open and self._open[-1].kind == "command":
                self._open.pop()
            self._open = [*self._open, tag][-_MAX_OPEN:]


def undirected(text: str) -> str:
    """For a title."""
    shown = (p if isinstance(p, str) else _shown(p) for p in _parts(text))
    return " ".join("".join(shown).split())


def spoken_of(code: str) -> str:
    """With a backslash before each tag, which the reader then says and does not follow."""
    return "".join(p if isinstance(p, str) else "\\" * _directs(p) + p.source for p in _parts(code))


def _escaped(text: str) -> str:
    # The reader takes even an escaped "](" for the end of a link that began in an earlier sentence.
    return _MARKUP.sub(r"\\\g<0>", text).replace("](", "] (")


def _parts(text: str) -> Iterator[str | Tag]:
    return Scanner().feed(text, last=True)


def _shown(tag: Tag) -> str:
    return tag.source if not _directs(tag) else tag.name if tag.kind == "link" else ""


def _directs(tag: Tag) -> bool:
    if tag.kind == "link":
        return bool(PHONETIC.search(tag.value))
    if tag.name == "sub":
        return tag.closes or "alias" in tag.attributes
    return tag.kind == "command" or bool(SSML_ALONE.fullmatch(tag.name)) or tag.source[1] == "?"


def _bounded(text: str) -> Iterator[str]:
    """Cut after a sentence if there is one, else after a word, and not within a tag."""
    at = 0
    while len(text) - at > MAX_PARAGRAPH_CHARS:
        cuts = (cut[0] for pattern in _CUTS if (cut := pattern.match(text, at)))
        part = next(cuts, text[at : at + MAX_PARAGRAPH_CHARS])
        at += len(part)
        yield part.strip()
    yield text[at:].strip()
