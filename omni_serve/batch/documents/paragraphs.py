"""Parses a document's blocks into the paragraphs that are read aloud, each as a request."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from omni_serve.batch.documents.document import TextBlock
from omni_serve.text.parser import PHONETIC, SSML_ONLY_ELEMENTS, SpanParser
from omni_serve.text.scripts import count_words_by_script, main_script
from omni_serve.text.spans import ParsedText, Span, VoiceChange, written_text
from omni_serve.text.tags import Tag

MAX_PARAGRAPH_CHARS = 5_000
"""A longer block becomes several paragraphs, since each one's audio is held whole."""

_NUMERALS = {"I": "Ⅰ", "V": "Ⅴ", "X": "Ⅹ", "L": "Ⅼ"}
_LONG_START = rf"(?s).{{1000,{MAX_PARAGRAPH_CHARS - 3}}}"
_OUTSIDE_A_TAG = r"(?![^<\[]{0,200}[>\]])"
_UP_TO_SENTENCE_END = re.compile(rf"{_LONG_START}(?:[.!?…][\"'”’]?\s|[。！？]){_OUTSIDE_A_TAG}")
_UP_TO_WORD_END = re.compile(rf"{_LONG_START}\s{_OUTSIDE_A_TAG}")


@dataclass(frozen=True, slots=True)
class Paragraph:
    text: str
    """As the author wrote it: with its own tags, and without the document's markup."""
    new_scene: bool = False
    chapter: str | None = None
    """The title of the chapter that begins with it."""
    parsed: ParsedText | None = None
    """Its spans. None if the document is to be read as written, with no tag obeyed."""
    tags_before: tuple[str, ...] = ()
    """The blocks since the paragraph before that hold nothing but tags, such as `<speak>`."""


def paragraphs_of(
    blocks: list[TextBlock], spoken_form: bool, model_tags: Collection[str]
) -> list[Paragraph]:
    """Parse the blocks in order. Without `spoken_form`, tags are text like any other."""
    parser = _DocumentParser(blocks, model_tags) if spoken_form else None
    paragraphs: list[Paragraph] = []
    tags_before: list[str] = []
    new_scene = False
    chapter = None
    after_heading = False
    for block in blocks:
        if not block.text or (block.level and not after_heading):
            new_scene = True
        chapter = block.chapter or chapter
        after_heading = bool(block.level)

        for text in _split_long(_text_to_read(block, spoken_form)):
            parsed = parser.parse(text) if parser else None
            if parser and parsed is None:
                tags_before.append(text)
                continue
            paragraphs.append(Paragraph(text, new_scene, chapter, parsed, tuple(tags_before)))
            tags_before = []
            new_scene = False
            chapter = None
    return paragraphs


def without_tags(title: str) -> str:
    """Return a heading's words alone, for the title of a chapter or a book."""
    parser = SpanParser(lambda warning: None, is_markdown=False)  # Its paragraph gets the warnings.
    return " ".join(written_text(parser.feed(title, last=True)).split())


def is_direction(tag: Tag) -> bool:
    """Whether a tag directs the speech even outside `<speak>`."""
    if tag.kind == "link":
        return bool(PHONETIC.search(tag.value))
    if tag.name == "sub":
        return tag.closes or "alias" in tag.attributes
    if tag.kind == "command" or tag.source.startswith("<?"):
        return True
    return bool(SSML_ONLY_ELEMENTS.fullmatch(tag.name))


class _DocumentParser:
    """One parser for all paragraphs, so that a voice or `<speak>` lasts from one to the next."""

    def __init__(self, blocks: list[TextBlock], model_tags: Collection[str]) -> None:
        self._warnings: list[str] = []
        self._parser = SpanParser(self._warnings.append, is_markdown=False, model_tags=model_tags)
        words_by_script: Counter[str] = Counter()
        for block in blocks:
            words_by_script.update(count_words_by_script(block.text))
        self._main_script = main_script(words_by_script)

    def parse(self, text: str) -> ParsedText | None:
        """Return the spans of the next paragraph, or None if it only changes what is in force."""
        spans: list[Span] = []
        context: dict[str, str | bool] = {}
        if self._parser.voice:
            spans.append(VoiceChange(self._parser.voice))
            context["voice"] = self._parser.voice
        if self._parser.in_ssml:
            context["ssml"] = True
        spans += self._parser.feed(text, last=True)

        is_text_or_voice = (isinstance(span, str | VoiceChange) for span in spans)
        if all(is_text_or_voice) and not written_text(spans).strip():
            return None
        warnings = list(dict.fromkeys(self._warnings))
        self._warnings.clear()
        return ParsedText(
            spans=spans,
            is_markdown=False,
            warnings=warnings,
            main_script=self._main_script,
            context=context,
        )


def _text_to_read(block: TextBlock, spoken_form: bool) -> str:
    text = block.text
    if block.level and spoken_form and re.match(r"[IVXL](?:$|[.:\n])", text):
        text = _NUMERALS[text[0]] + text[1:]  # In a heading it is a numeral, and no letter.
    if text[-1:].isalnum():  # Or the voice leaves a heading or an item hanging in the air.
        text += "."
    return text


def _split_long(text: str) -> Iterator[str]:
    """Cut after a sentence if there is one, or else after a word, and never within a tag."""
    start = 0
    while start < len(text):
        end = start + MAX_PARAGRAPH_CHARS
        if end < len(text):
            cut = _UP_TO_SENTENCE_END.match(text, start) or _UP_TO_WORD_END.match(text, start)
            if cut:
                end = cut.end()
        part = text[start:end].strip()
        if part:
            yield part
        start = end
