"""Applies the few CSS properties that bear on reading, and records the outcome in the tree."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import cssselect2
import tinycss2
from cssselect2.compiler import CompiledSelector
from lxml import etree
from tinycss2.ast import Node

from omni_serve.batch.documents.document import is_prose
from omni_serve.batch.documents.html_tree import HEADING_TAGS, Element, resolve_link, text_of

MAX_CSS_CHARS = 2 << 20
"""Style sheets beyond this much in one document are ignored, so what they hide is read."""

LAYOUT = "omni-layout"
"""The attribute that says how an inline element is set: as a "line", "left" or in the "margin"."""

_PROPERTIES = ("display", "visibility", "vertical-align", "top", "float", "position")
_ANY_PROPERTY = re.compile(rf"(?<![\w-])(?:{'|'.join(_PROPERTIES)})\s*:", re.IGNORECASE)
_ALL_SCREENS = re.compile(r"(?:^|,)\s*(?:only\s+)?(?:all|screen|speech)\s*(?:,|$)|^\s*$", re.I)
_SEARCHES_SIBLINGS = re.compile(r"~(?!=)|-of-type|:has\(| of ", re.IGNORECASE)
"""The time to match such a selector grows with the square of a page's paragraphs."""
_MAX_MATCHED_DEPTH = 64
"""Only tags that are never closed nest deeper, where matching a selector takes very long."""
_GROUPING_RULES = ("media", "supports", "layer", "container")
_MAX_RULE_DEPTH = 8
_MIN_CONCEALED_BODY_CHARS = 2_000


@dataclass(frozen=True)
class CssDeclaration:
    name: str
    value: str
    important: bool

    @property
    def shows(self) -> bool:
        return self.name in ("display", "visibility") and not _hides({self.name: self.value})


@dataclass(frozen=True)
class StyleSheet:
    rules: list[tuple[CompiledSelector, tuple[CssDeclaration, ...]]]
    imports: list[str]
    """The addresses of the sheets that it imports."""


class PageStyles:
    """Styles the pages of one document, and parses each of its sheets only once."""

    def __init__(self, read_file: Callable[[str], str] = lambda name: "") -> None:
        """`read_file` gives the text of a sheet in the document, or "" if there is none."""
        self._read_file = read_file
        self._files: dict[str, str] = {}
        self._sheets: dict[tuple[str, str], StyleSheet] = {}
        self._num_chars = 0

    def apply(self, root: Element, page: str = "") -> None:
        """Give hidden elements the attribute `hidden`, make raised ones `sup`, and set `LAYOUT`."""
        sheets: list[StyleSheet] = []
        for element in root.iter("style", "link"):
            media = element.get("media", "")
            if element.tag == "style":
                sheets += self._with_imports(element.text or "", page, media)
            elif element.get("rel", "stylesheet").lower() == "stylesheet":
                name = resolve_link(page, element.get("href", ""))
                sheets += self._with_imports(self._file(name), name, media)
        etree.strip_elements(root, "style", with_tail=False)
        _record_styles(root, sheets)
        _reveal_body(root)

    def _with_imports(self, css: str, name: str, media: str) -> list[StyleSheet]:
        sheet = self._sheet(css, media)
        imported = [self._file(resolve_link(name, address)) for address in sheet.imports]
        return [*(self._sheet(each, media) for each in imported), sheet]

    def _file(self, name: str) -> str:
        if name not in self._files:
            self._files[name] = self._read_file(name)
        return self._files[name]

    def _sheet(self, css: str, media: str) -> StyleSheet:
        if (css, media) not in self._sheets:
            self._num_chars += len(css)
            if self._num_chars > MAX_CSS_CHARS:
                return StyleSheet([], [])
            self._sheets[css, media] = _parse_sheet(css, media)
        return self._sheets[css, media]


def _parse_sheet(css: str, media: str) -> StyleSheet:
    """`media` is the attribute of the element that holds the sheet or links to it."""
    nodes = tinycss2.parse_stylesheet(css, skip_comments=True, skip_whitespace=True)
    imports = []
    for node in nodes:
        if node.type == "at-rule" and node.lower_at_keyword == "import":
            address = re.fullmatch(r'(?:url\()?"?([^"()]+)"?\)?', _source(node.prelude))
            if address:
                imports.append(address[1])
    rules = list(_rules(nodes, is_conditional=not _ALL_SCREENS.search(media), depth=0))
    return StyleSheet(rules, imports)


def _record_styles(root: Element, sheets: Iterable[StyleSheet]) -> None:
    invisible = []
    holds_visible: set[Element] = set()
    for element, style in _computed_styles(root, sheets):
        if style.get("display") == "none":
            element.set("hidden", "")
        elif _hides(style):
            invisible.append(element)
        elif style.get("visibility") == "visible":
            holds_visible.update(element.iterancestors())
        _record_layout(element, style)
    for element in invisible:
        if element not in holds_visible:
            element.set("hidden", "")


def _rules(
    nodes: Iterable[Node], is_conditional: bool, depth: int
) -> Iterator[tuple[CompiledSelector, tuple[CssDeclaration, ...]]]:
    """Yield each selector with its declarations.

    A rule for only some screens may show text but never hides it, since some readers do see it.
    """
    for node in nodes:
        if node.type == "qualified-rule":
            declarations = _declarations(node.content)
            if is_conditional:
                declarations = tuple(each for each in declarations if each.shows)
            if declarations:
                yield from ((selector, declarations) for selector in _selectors(node.prelude))
        elif node.type == "at-rule" and node.content and depth < _MAX_RULE_DEPTH:
            keyword = node.lower_at_keyword
            condition = _source(node.prelude)
            if keyword in _GROUPING_RULES and condition.lower() != "print":
                always_holds = keyword == "layer" or bool(_ALL_SCREENS.search(condition))
                inner_nodes = tinycss2.parse_rule_list(node.content)
                yield from _rules(inner_nodes, is_conditional or not always_holds, depth + 1)


def _selectors(prelude: Sequence[Node]) -> Iterator[CompiledSelector]:
    for is_comma, nodes in groupby(prelude, lambda node: node == ","):
        # To the HTML parser, a namespace's prefix is part of the attribute's name.
        source = _source(list(nodes)).replace("epub|", r"epub\:")
        if is_comma or _SEARCHES_SIBLINGS.search(source):
            continue
        try:
            selectors = cssselect2.compile_selector_list(source)
        except cssselect2.SelectorError:
            continue  # A browser, too, ignores a selector that it does not know.
        yield from (selector for selector in selectors if not selector.pseudo_element)


def _declarations(content: str | Sequence[Node]) -> tuple[CssDeclaration, ...]:
    return tuple(
        CssDeclaration(node.lower_name, _source(node.value).lower(), node.important)
        for node in tinycss2.parse_blocks_contents(content, skip_comments=True)
        if node.type == "declaration" and node.lower_name in _PROPERTIES
    )


@lru_cache(maxsize=1024)
def _inline_declarations(style: str) -> tuple[CssDeclaration, ...]:
    if not _ANY_PROPERTY.search(style):
        return ()
    return _declarations(style)


def _source(nodes: Sequence[Node]) -> str:
    return tinycss2.serialize(nodes).strip()


def _computed_styles(
    root: Element, sheets: Iterable[StyleSheet]
) -> Iterator[tuple[Element, dict[str, str]]]:
    """Yield the elements that have a style, each with the values that win."""
    matcher = cssselect2.Matcher()
    for sheet in sheets:
        for selector, declarations in sheet.rules:
            matcher.add_selector(selector, declarations)
    matches: dict[Element, list[tuple[CssDeclaration, ...]]]
    matches = {element: [] for element in root.iterfind(".//*[@style]")}
    wrappers = []
    if matcher.order:  # It has a selector.
        wrappers.append(cssselect2.ElementWrapper.from_html_root(root))
    for _ in range(_MAX_MATCHED_DEPTH):
        for wrapper in wrappers:
            matched = [declarations for *_, declarations in matcher.match(wrapper)]
            if matched:
                matches[wrapper.etree_element] = matched
        wrappers = [
            child
            for wrapper in wrappers
            if wrapper.local_name not in ("math", "svg")  # Those are read whole, if at all.
            for child in wrapper.iter_children()
        ]
    for element, matched in matches.items():
        yield element, _cascade(element, matched)


def _cascade(element: Element, matched: list[tuple[CssDeclaration, ...]]) -> dict[str, str]:
    """`matched` runs from the weakest rule to the strongest."""
    declarations = [declaration for rule in matched for declaration in rule]
    declarations += _inline_declarations(element.get("style", ""))
    declarations.sort(key=lambda declaration: declaration.important)
    return {declaration.name: declaration.value for declaration in declarations}


def _hides(style: dict[str, str]) -> bool:
    return style.get("display") == "none" or style.get("visibility") in ("hidden", "collapse")


def _record_layout(element: Element, style: dict[str, str]) -> None:
    position = style.get("position")
    is_shifted_up = style.get("top", "").startswith("-") and position != "absolute"
    is_raised = style.get("vertical-align") in ("super", "top", "text-top") or is_shifted_up
    if style.get("float") == "right" or position == "absolute":
        element.set(LAYOUT, "margin")
    elif style.get("float") == "left":
        element.set(LAYOUT, "left")
    elif style.get("display") == "block":
        element.set(LAYOUT, "line")
    elif is_raised and element.tag == "span":
        element.tag = "sup"  # Word processors and converters raise a number by its style.


def _reveal_body(root: Element) -> None:
    """Show what is hidden only until a script runs, as a whole page or a book's chapters may be."""
    always_shown = "//html[@hidden] | //body[@hidden] | //*[@hidden = 'until-found']"
    for element in root.xpath(always_shown):
        del element.attrib["hidden"]

    # An accordion's or a tab's panel is folded away as the text of `details` is.
    opened_ids = set(root.xpath("//*[@aria-expanded or @role = 'tab']/@aria-controls"))
    for element in root.xpath("//*[@hidden][@id]"):
        if element.get("id") in opened_ids and _has_prose(element):
            del element.attrib["hidden"]

    outermost = root.xpath("//*[@hidden][not(ancestor::*[@hidden])]")
    passages = list(filter(_has_prose, outermost))
    if not passages:
        return
    hidden_chars = sum(len(text_of(passage)) for passage in passages)
    has_heading = any(next(each.iter(*HEADING_TAGS), None) is not None for each in passages)
    is_substantial = has_heading or hidden_chars >= _MIN_CONCEALED_BODY_CHARS
    if is_substantial and 2 * hidden_chars > len(text_of(root)):
        for passage in passages:
            del passage.attrib["hidden"]


def _has_prose(element: Element) -> bool:
    return any(is_prose(text_of(paragraph)) for paragraph in element.iter("p"))
