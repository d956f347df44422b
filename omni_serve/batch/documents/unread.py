"""Says which HTML elements are no part of the text, by what their markup declares or shows."""

import re

from omni_serve.batch.documents.css import LAYOUT
from omni_serve.batch.documents.document import is_prose
from omni_serve.batch.documents.front_pages import classes_of, types_of
from omni_serve.batch.documents.html_tree import HEADING_TAGS, Element, text_of
from omni_serve.batch.documents.web_page import FURNITURE


def _by_name(names_by_kind: dict[str, str]) -> dict[str, str]:
    return {name: kind for kind, names in names_by_kind.items() for name in names.split()}


_BY_TYPE = _by_name(
    {
        "footnote marks": "noteref backlink",
        "notes": "footnote footnotes endnote endnotes rearnote rearnotes",
        "page numbers": "pagebreak",
        "tables of contents": "toc loi lot landmarks page-list pagelist",
        "menus and sidebars": "navigation complementary search",
        "headers and footers": "banner contentinfo pageheader pagefooter",
    }
)
"""The kind of thing that is not read, by its `epub:type` or its ARIA role."""
_BY_CLASS = _by_name(
    {
        "footnote marks": "noteref backlink footnote-ref footnote-reference fnanchor",
        "notes": "footnote footnotes endnote endnotes rearnote rearnotes sidenote references "
        "tnote transnote",
        "pictures' captions": "caption wp-caption-text thumbcaption",
        "page numbers": "pagebreak pagenum pageno page-number",
        "line numbers": "linenum lnum lineno line-number linenumber",
        "tables of contents": "toc loi lot landmarks page-list",
        "menus and sidebars": "navigation headerlink mw-editsection navheader navfooter",
        "headers and footers": "pageheader pagefooter",
        "Project Gutenberg's notices": "pg-boilerplate",
    }
)
_BY_TAG = _by_name(
    {
        "menus and sidebars": "nav button select textarea noscript",
        "pictures": "audio video iframe svg",
        "pictures' captions": "figcaption",
        "deleted passages": "del",
    }
)
_MAX_CHARS = {"page numbers": 20, "line numbers": 20, "pictures' captions": 1_000}
"""Some converters wrap a whole page in the mark of its number, or a line in that of its own."""
_MATH_LAYOUT_TAGS = ("mfrac", "msup", "msubsup", "msqrt", "mroot", "mtable")
"""Without its layout, such MathML says something else: a half is "12"."""
_NUMBER = re.compile(r"\[?\d{1,5}\]?")
_FIFTH_NUMBER = re.compile(r"\d{0,2}[05]")
_PERMALINK = re.compile(r"[#¶🔗⚓↩↑∞]\ufe0e?\ufe0f?")
_SKIP = re.compile(r"(?:Skip|Jump) to (?:the )?(?:main|content|navigation|search)", re.IGNORECASE)
_HEADING_LINK = re.compile(r"§|permalink|link|anchor|\[?edit\]?", re.IGNORECASE)


def unread_kind(element: Element, in_heading: bool = False, in_verse: bool = False) -> str | None:
    """Return the kind of thing that an element is, if it is no part of the text."""
    tag = element.tag
    if element.keys():
        kind = element.get(FURNITURE) or _kind_by_type(element) or _kind_by_class(element)
        if kind:
            return kind
        if "hidden" in element.attrib and tag not in ("br", "hr"):  # These still part the words.
            return "hidden passages"
        if in_verse and not in_heading and _is_line_number(element):
            return "line numbers"
    if tag == "button" and (in_heading or text_of(element).endswith("?")):
        return None  # It folds a section or an answer away, and its label is their heading.
    if tag == "pre" and element.find("code") is not None:
        return "code blocks"
    if tag == "math" and next(element.iter(*_MATH_LAYOUT_TAGS), None) is not None:
        return "equations"
    if tag == "a" and _is_permalink(element, in_heading):
        return "permalinks"
    if tag == "a" and element.get("href", "").startswith("#") and _SKIP.match(text_of(element)):
        return "menus and sidebars"
    return _BY_TAG.get(tag)


def _kind_by_type(element: Element) -> str | None:
    for name in types_of(element):
        kind = _BY_TYPE.get(name)
        if kind and _has_the_size_of(kind, element):
            return kind
    return None


def _kind_by_class(element: Element) -> str | None:
    """A class is only the designer's name for a style, so the element must also look the part."""
    # On a heading it is a look, and on the whole page it says what the page has.
    if element.tag in ("html", "body", "main", "article", *HEADING_TAGS):
        return None
    for name in classes_of(element):
        kind = _BY_CLASS.get(name)
        if kind is None or not _has_the_size_of(kind, element):
            continue
        if kind in ("tables of contents", "menus and sidebars") and _has_unlinked_prose(element):
            continue
        if kind == "line numbers" and re.search(r"[^\W\d]{2}", text_of(element)):
            continue
        if kind in _MAX_CHARS and next(element.iter(*HEADING_TAGS), None) is not None:
            continue
        return kind
    return None


def _has_the_size_of(kind: str, element: Element) -> bool:
    return kind not in _MAX_CHARS or len(text_of(element)) <= _MAX_CHARS[kind]


def _has_unlinked_prose(element: Element) -> bool:
    paragraphs = element.xpath("descendant-or-self::p[not(.//a[@href] | ancestor::li)]")
    return any(is_prose(text_of(paragraph)) for paragraph in paragraphs)


def _is_line_number(element: Element) -> bool:
    """Whether an element in verse is a number in the margin, or one of five that is set apart."""
    if element.get(LAYOUT) in ("left", "margin"):
        return bool(_NUMBER.fullmatch(text_of(element)))
    is_set_apart = element.tag == "span" and "class" in element.attrib
    is_at_an_end = not (element.tail or "").strip() or not (element.getparent().text or "").strip()
    return is_set_apart and is_at_an_end and bool(_FIFTH_NUMBER.fullmatch(text_of(element)))


def _is_permalink(link: Element, in_heading: bool) -> bool:
    if "#" not in link.get("href", ""):
        return False
    label = text_of(link)
    if _PERMALINK.fullmatch(label):
        return True
    if not in_heading or not _HEADING_LINK.fullmatch(label) or (link.tail or "").strip():
        return False
    return text_of(link.getparent()) != label
