"""The prompts of a book's paragraphs as manifests of format 2 knew them. Only migration uses this.

Then a paragraph was one Markdown string: its signs were escaped, and the tags in force were
repeated before it. Its result's id and fingerprint came from that string.
"""

import re

from omni_serve.batch.documents.book import Book
from omni_serve.batch.documents.paragraphs import is_direction
from omni_serve.text.tags import Tag, TagScanner

_MAX_OPEN_TAGS = 8
_MARKDOWN_SIGN = re.compile(
    r"[*`|]|\\(?=[^\w\s\[<])|(?<![^\W_])_|_(?![^\W_])|~(?=~)|(?<!\\)<(?=[\w/!?])|&(?=#?\w+;)"
    r"|(?<=\]):|^[#>+~-]",
    re.MULTILINE,
)


def released_texts(book: Book) -> list[str]:
    """Return the format 2 prompt of each of `book.paragraphs`."""
    open_tags: list[Tag] = []
    prompts = []
    for paragraph in book.paragraphs:
        if paragraph.parsed is None:
            prompts.append(paragraph.text)
            continue
        for text in paragraph.tags_before:
            _prompt(text, open_tags)
        prompts.append(_prompt(paragraph.text, open_tags))
    return prompts


def _prompt(text: str, open_tags: list[Tag]) -> str:
    """Return the prompt for `text`, and bring `open_tags` up to date."""
    parts = [tag.source for tag in open_tags]
    for found in TagScanner().feed(text, last=True):
        in_ssml = any(tag.name == "speak" for tag in open_tags)
        source = found.source if isinstance(found, Tag) else found
        if in_ssml or (isinstance(found, Tag) and is_direction(found)):
            parts.append(source)
        else:
            parts.append(_MARKDOWN_SIGN.sub(r"\\\g<0>", source).replace("](", "] ("))
        if isinstance(found, Tag) and found.kind != "link" and found.name in ("speak", "voice"):
            _track(found, open_tags)
    return "".join(parts)


def _track(tag: Tag, open_tags: list[Tag]) -> None:
    if tag.closes:
        for index in reversed(range(len(open_tags))):
            if open_tags[index].kind == "element" and open_tags[index].name == tag.name:
                del open_tags[index:]
                return
    elif tag.opens:
        if tag.kind == "command" and open_tags and open_tags[-1].kind == "command":
            open_tags.pop()
        open_tags.append(tag)
        del open_tags[:-_MAX_OPEN_TAGS]
