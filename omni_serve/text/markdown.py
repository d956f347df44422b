"""Takes Markdown, HTML tags and footnote marks out of one segment.

markdown-it tells prose from code, formulas, links and tags. Emphasis and brackets are removed mark
by mark instead, since a pair of them may span segments.
"""

import re
from collections.abc import Callable
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING

from omni_serve.text.characters import plain_characters
from omni_serve.text.formulas import CLOSE, OPEN, formula_at, notation
from omni_serve.text.segmenter import TextSegment
from omni_serve.text.spans import Inline, MarkedWord

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_inline import StateInline
    from markdown_it.token import Token

_HORIZONTAL_RULE = re.compile(r"[\s|:=*_+-]*")
_LINK_DEFINITION = re.compile(r"\s*\[[^\]^]+\]:\s+\S*[/.#]\S+(?:\s+[\"'(].*)?\s*")
_LINE_MARKS = re.compile(r"\s*(?:>\s*|#{1,6}\s+|[-*+•◦▪‣–]\s+(?:\[[ xX]\]\s+)?)*")
_BULLETS = re.compile(r"\s*(?:[•◦▪‣–]\s+)*")
_LIST_NUMBER = re.compile(r"^(\d{1,3})\)(?= )")
_NUMERALS = {"I": "Ⅰ", "V": "Ⅴ", "X": "Ⅹ", "L": "Ⅼ"}

_TAG = re.compile(r"<(/?)([\w-]+)(\s+(?:[\w:-]+\s*=|[^<>=]*=\s*[\"'])[^<>]*)?\s*/?>")
_INLINE_TAGS = re.compile(
    "a|b|i|u|s|q|em|strong|code|kbd|sub|sup|span|mark|small|del|ins|abbr|cite|font|tt|var"
)
_BLOCK_TAGS = re.compile(
    "p|br|hr|pre|div|[uod]l|li|d[td]|h[1-6]|img|table|thead|tbody|t[rdh]|details|summary|center|"
    "blockquote|picture|source|figure|figcaption|section|article|html|body|think"
)
_SUPERSCRIPTS = str.maketrans("0123456789-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")

_REFERENCE_LINK = re.compile(r"(?<![\w\].,;”])!?\[(?![\d^])([^\[\]]{2,})\]\[[\w -]*\]")
_CITED_NUMBERS = r"\[+[1-9]\d{0,2}(?: ?[,;–-] ?\d{1,3})*\]+"
_NOTE_MARK = re.compile(
    r"(?P<sure>\[\^[\w-]+\]:?|【\d[^【】]{0,40}】|(?<=\S)[†‡]+|\[(?:(?:note|nb|n) \d+|edit"
    r"|[a-z ]{1,20} needed|who\?|when\?)\]|(?<=[.,;!?”])\[[a-z]\](?!\w)"
    r"|(?:(?<=[a-z]{5}[.?!])(?<!approx\.)|(?<=[.?!]”))\d{1,3}(?= [A-Z][a-z]|\Z))"
    rf"|{_CITED_NUMBERS}(?:(?:[,–-]|, )?{_CITED_NUMBERS})*(?:(?<=\]):\d+(?:–\d+)?)?"
    r"|(?P<raised>[⁰¹²³⁴-⁹]+(?:[,˒⁻–][⁰¹²³⁴-⁹]+)*)(?![⁄⁺⁻])"
)
_BASE_OF_POWER = re.compile(
    r"(?:(?<![^\W\d])(?!(?i:it|is|us|me|he|we|so|to|up|on|go|do|be)\Z)[^\W\d]{1,2}|[\d)⁻]"
    r"|\b(?:sin|cos|tan|log|sec|mol|\w*met(?:er|re)s?|feet|inch(?:es)?|miles?|seconds?))\Z"
)
_VARIABLE_NAME = re.compile(
    r"(?:\b(?:[a-z]\w?|[A-Z]|\w+_\w+|[a-z]+[A-Z]\w*|arr|array|arg[sv]|list|row|col|grid|matrix|item|num"
    r"|value|data|vec|buf|cell|line|part|token|result)s?|\]|(?i:\b(?:print|return|set|use|get|read"
    r"|access|array|list)) \w+)\Z"
)
_INTRODUCES_BRACKETS = re.compile(
    r"(?i:\b(?:see|in|of|by|to|from|and|or|is|are|as|the|like|refs?\.?|references?|list|array|vector"
    r"|range|interval|shape|returns?|gives|prints|press|option|step|choose|select|pick|enter"
    r"|rated)|[=:∈|,]) \Z|[=(]\Z"
)
_AFTER_PUNCTUATION_OR_YEAR = re.compile(r"(?:[.,;!?\"”’%]|\b(?:1\d|20)\d\d)\Z|[.!?] \Z")
_INTRODUCES_A_TAG = re.compile(r"(?i)\b(?:the|an?|each|every|use|using|and|or|with|inside|of) \Z")

_LINK_TARGET = re.compile(r"\]\((?:[^\s()]|\([^\s()]*\))*(?:\s+\"[^\"]*\")?\)")
_MARK_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # Brackets. "[T]he" is one word, but row[1][2] has two numbers.
        (r"(?<=\d)[.\]]*\[+(?=\d)|(?<=\d)\]+(?=\d)", ", "),
        (r"(?<=\w)\]*\[+(?=[\w-])|(?<=\d)\]+(?=\w)", " "),
        (r"(?<!\w)!\[|[\[\]]", ""),
        # Asterisks that are arithmetic.
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"(?<=[\d)])\*(?=[\d(])|(?<=[\d)] )\*(?= [\d(])|(?<=\b\w )\*(?= \w\b)", "×"),
        (r"(?<=\b[a-z])\*(?=[a-z]\b)", "×"),
        # Emphasis, code, and the hashes that close a heading.
        (r"\${3,}", "$"),
        (r"\$\$|\*+|`+|~~+|(?<![^\W_])_++|(?<!_)_++(?![^\W_])|\s#+\s*$", ""),
        # A table's outer borders.
        (r"^[\s|]+|(?<!\|)(?<!\|\s)\|[\s|]*$", ""),
    ]
]
_CELL_BORDER = re.compile(r"([,.;:!?]?)\s*\|[\s|]*")
_SPACE_BEFORE_PUNCTUATION = re.compile(r" (?=[,.!?;:]+(?: |$))")
_IMAGE_SKIPPED = "an image was skipped, but for its description"


def plain_spans(
    segment: TextSegment, is_markdown: bool, warn: Callable[[str], None]
) -> list[Inline]:
    """Apply `plain_text` to each string of a segment, in the context of the words around it."""
    spans = list(segment.spans)
    for index, span in enumerate(segment.spans):
        if isinstance(span, MarkedWord):
            continue
        before = _placeholder_at(segment, index - 1)
        after = _placeholder_at(segment, index + 1)
        text = plain_text(
            before + span + after,
            warn,
            is_markdown=is_markdown,
            starts_line=segment.starts_line and index == 0,
            ends_line=segment.end == "line",
        )
        spans[index] = text[len(before) : len(text) - len(after)]
    return spans


def plain_text(
    text: str,
    warn: Callable[[str], None],
    *,
    is_markdown: bool = True,
    starts_line: bool = False,
    ends_line: bool = False,
) -> str:
    """Return what a reader would see, on one line. Formulas are between `OPEN` and `CLOSE`.

    Text that is not Markdown has no links, tags, escapes or headings. It still loses its footnote
    marks, and signs such as `*` that nobody would read aloud.
    """
    text = plain_characters(text, warn)
    if _HORIZONTAL_RULE.fullmatch(text):
        return ""
    if is_markdown and _LINK_DEFINITION.fullmatch(text):
        warn("the definition of a link was skipped")
        return ""
    if starts_line:
        text = _without_line_marks(text, is_markdown, ends_line)
    text = " ".join(text.split())
    if is_markdown:
        text = re.sub(r"<sup>\[?(-?\d+)\]?</sup>", _as_superscript, text)

    tokens = _inline_parser(is_markdown).parseInline(text)[0].children or []
    text = _visible_text(tokens, warn)
    if is_markdown:
        for _ in range(2):  # twice, for an image within a link
            text = _REFERENCE_LINK.sub(r"\1", text)
    else:
        text = text.replace("](", "] (")  # "[sic](twice)" is two words, and no link.
    text = _without_note_marks(text, warn)
    text = _LINK_TARGET.sub("]", text)  # of a link that began in an earlier segment
    for pattern, replacement in _MARK_RULES:
        text = pattern.sub(replacement, text)
    text = _CELL_BORDER.sub(lambda match: f"{match[1] or ','} ", text)

    formulas = (token.content for token in tokens if token.type == "formula")
    text = re.sub(OPEN, lambda _: OPEN + notation(next(formulas), warn) + CLOSE, text)
    return _SPACE_BEFORE_PUNCTUATION.sub("", " ".join(text.split()))


def _placeholder_at(segment: TextSegment, index: int) -> str:
    if 0 <= index < len(segment.spans):
        span = segment.spans[index]
        if isinstance(span, MarkedWord):
            return span.placeholder
    return ""


def _as_superscript(match: re.Match[str]) -> str:
    return match[1].translate(_SUPERSCRIPTS)


def _without_line_marks(text: str, is_markdown: bool, ends_line: bool) -> str:
    """Take out the marks of a quotation, a heading or a list's item."""
    marks = _LINE_MARKS if is_markdown else _BULLETS
    line = _LIST_NUMBER.sub(r"\1.", marks.sub("", text, count=1))
    # Only its place tells that a lone I or V numbers a chapter.
    if is_markdown and text.lstrip().startswith("#"):
        after_numeral = r"[.:] |\.?[*_\s]*\Z"
    elif ends_line:
        after_numeral = r"\. (?:The|An?) |\.?[*_\s]*\Z"
    else:
        return line
    return re.sub(rf"^[*_]*([IVXL])(?={after_numeral})", lambda match: _NUMERALS[match[1]], line)


def _visible_text(tokens: list["Token"], warn: Callable[[str], None]) -> str:
    text = ""
    for token, next_token in zip_longest(tokens, tokens[1:]):
        after = next_token.content if next_token else ""
        if token.type == "formula":
            text += OPEN  # The formula is filled in once the marks of the prose are gone.
        elif token.type == "code_inline":
            text += re.sub(r"[\[\]]+", " ", token.content.replace("][", ", "))
        elif token.type == "image":
            warn(_IMAGE_SKIPPED)
            text += "".join(child.content for child in token.children or [])
        elif token.type == "html_inline":
            text += _text_for_html(token.content, text[-20:], after, warn)
        elif token.type == "link_open" and text[-1:].strip() and next_token:
            target = str(token.attrs["href"])
            if text[-1].isalnum() and target.isidentifier():
                next_token.content = f" {after} {target}"  # handlers[name](event) is code.
            elif after.isdecimal():
                next_token.content = f"[{after}]"  # a citation that links to its source
        else:
            text += token.content
    return text


def _text_for_html(source: str, before: str, after: str, warn: Callable[[str], None]) -> str:
    """Return what is read for an HTML tag: nothing if it is markup, and its name if it is not."""
    if source.startswith(("<!", "<?")):
        warn("a comment was skipped")
        return " "
    tag = _TAG.fullmatch(source)
    if not tag:
        return source  # "a<b and c>d", "<your name>"
    closing_slash, written_name, attributes = tag.groups()
    name = written_name.lower()
    if _is_mentioned(tag, before, after):
        return written_name
    if name == "img":
        warn(_IMAGE_SKIPPED)
        description = re.search(r"\balt=([\"'])(.*?)\1", source)
        if description:
            return f" {description[2]} "
        return " "
    is_type_parameter = written_name.isupper() and before[-1:].isalpha()  # Box<A>
    if _INLINE_TAGS.fullmatch(name) and not is_type_parameter:
        return ""
    if closing_slash or _BLOCK_TAGS.fullmatch(name):
        return " "
    if attributes:
        warn(f"the tag <{name}> was skipped")
        return " "
    return f" {written_name} "


def _is_mentioned(tag: re.Match[str], before: str, after: str) -> bool:
    """Whether the text speaks of the tag, as in "the <div> element"."""
    closing_slash, name, attributes = tag.groups()
    stands_alone = before[-1:] in ("", " ", "(") and re.match(r"[ ,.;:?!)]|s\b", after)
    if not stands_alone:
        return False
    if _INTRODUCES_A_TAG.search(before) or re.match(r" (?:tag|element|block)s?\b", after):
        return True
    if closing_slash:
        return False
    if before.strip() and not attributes and name.lower() not in ("br", "hr"):
        return True
    return re.match(r" (?:is|and|or)\b", after) is not None


def _without_note_marks(text: str, warn: Callable[[str], None]) -> str:
    def replace(match: re.Match[str]) -> str:
        if not _is_note_mark(match):
            return match[0]
        warn("a footnote or citation mark was skipped")
        return ""

    return _NOTE_MARK.sub(replace, text)


def _is_note_mark(match: re.Match[str]) -> bool:
    """Whether a mark points to a note or a source, and is no exponent, index or list of numbers."""
    before = match.string[max(0, match.start() - 40) : match.start()].rstrip("*_")
    after = match.string[match.end() : match.end() + 2]
    if match["sure"] or _AFTER_PUNCTUATION_OR_YEAR.search(before):
        return True
    if match["raised"]:
        return bool(before[-1:].strip()) and not _BASE_OF_POWER.search(before)
    if not before.strip() or after == " =" or after.startswith("["):
        return False
    if not before[-1].isalnum() and before[-1] not in "])":
        return not _INTRODUCES_BRACKETS.search(before)
    is_nested_index = "][" in match[0] and re.search(r"\b[a-z]\w*\Z", before)
    return not (is_nested_index or _VARIABLE_NAME.search(before))


def _parse_formula(state: "StateInline", silent: bool) -> bool:
    """An inline rule for markdown-it, which makes a `formula` token."""
    match = formula_at(state.src, state.pos)
    if not match or match.end() > state.posMax:
        return False
    if not silent:
        token = state.push("formula", "", 0)
        token.content = match[match.lastindex or 0]
    state.pos = match.end()
    return True


@cache
def _inline_parser(is_markdown: bool) -> "MarkdownIt":
    from markdown_it import MarkdownIt  # A process that only cuts text need not import it.

    if is_markdown:
        parser = MarkdownIt("commonmark", {"maxNesting": 4}).disable("emphasis")
    else:
        parser = MarkdownIt("zero")
    parser.inline.ruler.before("escape", "formula", _parse_formula)
    return parser
