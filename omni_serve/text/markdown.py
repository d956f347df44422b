"""Takes Markdown, HTML tags and footnote marks out of one segment.

The parser tells prose from code, formulas, links and tags. Emphasis and brackets are removed mark
by mark instead, since a pair may span segments.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from omni_serve.text.characters import plain_characters
from omni_serve.text.formulas import CLOSE, OPEN, formula_at, notation

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_inline import StateInline
    from markdown_it.token import Token

_RULE = re.compile(r"[\s|:=*_+-]*")
_LINK_DEFINITION = re.compile(r"\s*\[[^\]^]+\]:\s+\S*[/.#]\S+(?:\s+[\"'(].*)?\s*")
_LINE_MARKS = re.compile(r"\s*(?:>\s*|#{1,6}\s+|[-*+•◦▪‣–]\s+(?:\[[ xX]\]\s+)?)*")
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
_RAISED = str.maketrans("0123456789-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")

_REFERENCE = re.compile(r"(?<![\w\].,;”])!?\[(?![\d^])([^\[\]]{2,})\]\[[\w -]*\]")
_NUMBERS = r"\[+[1-9]\d{0,2}(?: ?[,;–-] ?\d{1,3})*\]+"
_NOTE_MARK = re.compile(
    r"(?P<sure>\[\^[\w-]+\]:?|【\d[^【】]{0,40}】|(?<=\S)[†‡]+|\[(?:(?:note|nb|n) \d+|edit"
    r"|[a-z ]{1,20} needed|who\?|when\?)\]|(?<=[.,;!?”])\[[a-z]\](?!\w)"
    r"|(?:(?<=[a-z]{5}[.?!])(?<!approx\.)|(?<=[.?!]”))\d{1,3}(?= [A-Z][a-z]|\Z))"
    rf"|{_NUMBERS}(?:(?:[,–-]|, )?{_NUMBERS})*(?:(?<=\]):\d+(?:–\d+)?)?"
    r"|(?P<raised>[⁰¹²³⁴-⁹]+(?:[,˒⁻–][⁰¹²³⁴-⁹]+)*)(?![⁄⁺⁻])"
)
_BASE_OF_POWER = re.compile(
    r"(?:(?<![^\W\d])(?!(?i:it|is|us|me|he|we|so|to|up|on|go|do|be)\Z)[^\W\d]{1,2}|[\d)⁻]"
    r"|\b(?:sin|cos|tan|log|sec|mol|\w*met(?:er|re)s?|feet|inch(?:es)?|miles?|seconds?))\Z"
)
_INDEXED = re.compile(
    r"(?:\b(?:[a-z]\w?|[A-Z]|\w+_\w+|[a-z]+[A-Z]\w*|arr|array|arg[sv]|list|row|col|grid|matrix|item|num"
    r"|value|data|vec|buf|cell|line|part|token|result)s?|\]|(?i:\b(?:print|return|set|use|get|read"
    r"|access|array|list)) \w+)\Z"
)
_NAMES_BRACKETS = re.compile(
    r"(?i:\b(?:see|in|of|by|to|from|and|or|is|are|as|the|like|refs?\.?|references?|list|array|vector"
    r"|range|interval|shape|returns?|gives|prints|press|option|step|choose|select|pick|enter"
    r"|rated)|[=:∈|,]) \Z|[=(]\Z"
)
_MARKS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\]\((?:[^\s()]|\([^\s()]*\))*(?:\s+\"[^\"]*\")?\)", "]"),
        # "[T]he" is one word, but row[1][2] has two numbers.
        (r"(?<=\d)[.\]]*\[+(?=\d)|(?<=\d)\]+(?=\d)", ", "),
        (r"(?<=\w)\]*\[+(?=[\w-])|(?<=\d)\]+(?=\w)", " "),
        (r"(?<!\w)!\[|[\[\]]", ""),
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"(?<=[\d)])\*(?=[\d(])|(?<=[\d)] )\*(?= [\d(])|(?<=\b\w )\*(?= \w\b)", "×"),
        (r"(?<=\b[a-z])\*(?=[a-z]\b)", "×"),
        (r"\${3,}", "$"),
        (r"\$\$|\*+|`+|~~+|(?<![^\W_])_++|(?<!_)_++(?![^\W_])|\s#+\s*$", ""),
        (r"^[\s|]+|(?<!\|)(?<!\|\s)\|[\s|]*$", ""),
        (r"([,.;:!?]?)\s*\|[\s|]*", lambda match: f"{match[1] or ','} "),
    ]
]


def plain_text(text: str, starts_line: bool, ends_line: bool, warn: Callable[[str], None]) -> str:
    """What a reader would see, on one line. Formulas are between `OPEN` and `CLOSE`."""
    text = plain_characters(text, warn)
    if _RULE.fullmatch(text):
        return ""
    if _LINK_DEFINITION.fullmatch(text):
        warn("the definition of a link was skipped")
        return ""
    if starts_line:
        text = _without_line_marks(text, ends_line)
    text = " ".join(text.split())
    text = re.sub(r"<sup>\[?(-?\d+)\]?</sup>", lambda match: match[1].translate(_RAISED), text)
    tokens = _parser().parseInline(text)[0].children or []
    text = _visible(tokens, warn)
    text = _REFERENCE.sub(r"\1", _REFERENCE.sub(r"\1", text))  # twice, for an image in a link
    text, marked = _NOTE_MARK.sub(lambda m: "" if _is_note(m) else m[0], text), text
    if text != marked:
        warn("a footnote or citation mark was skipped")
    for pattern, replacement in _MARKS:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    sources = (token.content for token in tokens if token.type == "formula")
    text = re.sub(OPEN, lambda _: OPEN + notation(next(sources), warn) + CLOSE, text)
    return re.sub(r" (?=[,.!?;:]+(?: |$))", "", " ".join(text.split()))


def _without_line_marks(text: str, ends_line: bool) -> str:
    line = _LIST_NUMBER.sub(r"\1.", _LINE_MARKS.sub("", text, count=1))
    is_heading = text.lstrip().startswith("#")
    # Only its place tells that a lone I or V numbers a chapter.
    if is_heading or ends_line:
        after = r"[.:] |\.?[*_\s]*\Z" if is_heading else r"\. (?:The|An?) |\.?[*_\s]*\Z"
        return re.sub(rf"^[*_]*([IVXL])(?={after})", lambda match: _NUMERALS[match[1]], line)
    return line


def _visible(tokens: list["Token"], warn: Callable[[str], None]) -> str:
    text = ""
    for token, following in zip(tokens, [*tokens[1:], None], strict=False):
        after = following.content if following else ""
        if token.type == "formula":
            text += OPEN  # filled in when the marks of the prose are gone
        elif token.type == "code_inline":
            text += re.sub(r"[\[\]]+", " ", token.content.replace("][", ", "))
        elif token.type == "image":
            warn("an image was skipped, but for its description")
            text += "".join(child.content for child in token.children or [])
        elif token.type == "html_inline":
            text += _tag(token.content, text[-20:], after, warn)
        elif token.type == "link_open" and text[-1:].strip() and following:
            if text[-1].isalnum() and str(token.attrs["href"]).isidentifier():
                following.content = f" {after} {token.attrs['href']}"  # handlers[name](event)
            elif after.isdecimal():
                following.content = f"[{after}]"  # a citation that links to its source
        else:
            text += token.content
    return text


def _tag(source: str, before: str, after: str, warn: Callable[[str], None]) -> str:
    """Nothing for markup, but the name of a tag that the text speaks of."""
    if source.startswith(("<!", "<?")):
        warn("a comment was skipped")
        return " "
    tag = _TAG.fullmatch(source)
    if not tag:
        return source  # "a<b and c>d", "<your name>"
    is_closing, name, attributes = tag[1], tag[2].lower(), tag[3]
    stands_alone = re.search(r"(?:\A|[ (])\Z", before) and re.match(r"[ ,.;:?!)]|s\b", after)
    is_subject = stands_alone and (
        re.search(r"(?i)\b(?:the|an?|each|every|use|using|and|or|with|inside|of) \Z", before)
        or re.match(r" (?:tag|element|block)s?\b", after)
        or (before.strip() and not (is_closing or attributes or name in ("br", "hr")))
        or (not is_closing and re.match(r" (?:is|and|or)\b", after))
    )
    if is_subject:
        return tag[2]
    if name == "img":
        warn("an image was skipped, but for its description")
        described = re.search(r"\balt=([\"'])(.*?)\1", source)
        return f" {described[2]} " if described else " "
    if _INLINE_TAGS.fullmatch(name) and not (tag[2].isupper() and before[-1:].isalpha()):
        return ""
    if is_closing or _BLOCK_TAGS.fullmatch(name):
        return " "
    if attributes:
        warn(f"the tag <{name}> was skipped")
    return " " if attributes else f" {tag[2]} "


def _is_note(match: re.Match[str]) -> bool:
    """Whether it points to a note or a source, and is no exponent, index or list of numbers."""
    before = match.string[max(0, match.start() - 40) : match.start()].rstrip("*_")
    after = match.string[match.end() : match.end() + 2]
    if match["sure"] or re.search(r"(?:[.,;!?\"”’%]|\b(?:1\d|20)\d\d)\Z|[.!?] \Z", before):
        return True
    if match["raised"]:
        return bool(before[-1:].strip()) and not _BASE_OF_POWER.search(before)
    if not before.strip() or after == " =" or after.startswith("["):
        return False
    if not before[-1].isalnum() and before[-1] not in "])":
        return not _NAMES_BRACKETS.search(before)
    is_nested = "][" in match[0] and re.search(r"\b[a-z]\w*\Z", before)
    return not (is_nested or _INDEXED.search(before))


def _formula(state: "StateInline", silent: bool) -> bool:
    match = formula_at(state.src, state.pos)
    if not match or match.end() > state.posMax:
        return False
    if not silent:
        state.push("formula", "", 0).content = match[match.lastindex or 0]
    state.pos = match.end()
    return True


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # a process that only cuts text need not import it

    parser = MarkdownIt("commonmark", {"maxNesting": 4}).disable("emphasis")
    parser.inline.ruler.before("escape", "formula", _formula)
    return parser
