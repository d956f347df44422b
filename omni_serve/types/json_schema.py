"""Measures a caller's JSON schemas with their references followed, without compiling them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from omni_serve.errors import InvalidRequest
from omni_serve.types.query import Query

MAX_DEPTH = 256
"""Grammar compilers recurse, and overflow their stacks at a few times this depth."""

MAX_NODES = 20_000
"""The most objects and arrays in all the schemas of one request."""

_CHARS_PER_NODE = 20
_ANNOTATION_KEYS = ("title", "description", "$comment")
_REGEX_REPEAT_COUNT = re.compile(r"\{\s*(\d+)")


class _SchemaSize(NamedTuple):
    depth: int
    chars: float


_UNBOUNDED = _SchemaSize(depth=0, chars=math.inf)


def expanded_size(query: Query) -> float:
    """Estimate the characters of a query's schemas with all references and repeats written out.

    The estimate errs high. It is infinite if a schema is recursive, or refers to anything but a
    pointer into itself. Raises InvalidRequest for schemas beyond `MAX_DEPTH` or `MAX_NODES`.
    """
    walker = _SchemaWalker()
    chars = 0.0
    for tool in query.tools:
        chars += len(tool.name) + walker.measure(tool.parameters, "tools")
    return chars + walker.measure(query.json_schema, "response_format")


class _SchemaWalker:
    """Walks the schemas of one request, which share one budget of nodes."""

    def __init__(self) -> None:
        self._num_nodes = 0
        self._root: Mapping[str, Any] | None = None
        self._param = ""
        self._sizes: dict[int, _SchemaSize] = {}

    def measure(self, schema: Mapping[str, Any] | None, param: str) -> float:
        """Return the expanded size of one schema. Errors name `param`."""
        self._root = schema
        self._param = param
        self._sizes = {}
        return self._size(schema, depth=0).chars

    def _size(self, node: object, depth: int) -> _SchemaSize:
        """Measure any value as if it were a schema, since a pointer may lead anywhere."""
        if isinstance(node, str):
            return _SchemaSize(depth=0, chars=_CHARS_PER_NODE + len(node))
        if not isinstance(node, dict | list | tuple):
            return _SchemaSize(depth=0, chars=_CHARS_PER_NODE)

        self._num_nodes += 1
        if self._num_nodes > MAX_NODES:
            raise self._too_large(f"{MAX_NODES:,} objects and arrays")
        if id(node) not in self._sizes and depth < MAX_DEPTH:
            # A reference that leads back to this node finds it unbounded.
            self._sizes[id(node)] = _UNBOUNDED
            if isinstance(node, dict):
                self._sizes[id(node)] = self._object_size(node, depth + 1)
            else:
                self._sizes[id(node)] = _total([self._size(item, depth + 1) for item in node])
        size = self._sizes.get(id(node))
        if size is None or depth + size.depth > MAX_DEPTH:
            raise self._too_large(f"{MAX_DEPTH} levels, with $ref followed")
        return size

    def _object_size(self, node: dict[str, Any], depth: int) -> _SchemaSize:
        children = []
        for key, value in node.items():
            is_annotation = key in _ANNOTATION_KEYS and isinstance(value, str)
            if not is_annotation:
                children.append(self._size(value, depth))
        if isinstance(node.get("$ref"), str):
            target = self._resolve(node["$ref"])
            if target is None:
                children.append(_UNBOUNDED)
            else:
                children.append(self._size(target, depth))

        total = _total(children)
        has_id = isinstance(node.get("$id"), str) or isinstance(node.get("id"), str)
        if has_id and node is not self._root:
            # Pointers inside such a node start from it and not from the root.
            return _SchemaSize(total.depth, math.inf)
        key_chars = sum(len(str(key)) for key in node)
        return _SchemaSize(total.depth, (total.chars + key_chars) * _repeats(node))

    def _resolve(self, reference: str) -> object:
        """Return the value that a JSON pointer into the schema names, or None."""
        document, *steps = unquote(reference).split("/")
        if document != "#":
            return None
        node: object = self._root
        for step in steps:
            if isinstance(node, dict):
                node = node.get(step.replace("~1", "/").replace("~0", "~"))
            elif isinstance(node, list | tuple) and re.fullmatch(r"[0-9]{1,9}", step):
                if int(step) >= len(node):
                    return None
                node = node[int(step)]
            else:
                return None
        return node

    def _too_large(self, limit: str) -> InvalidRequest:
        message = f"the schema in {self._param} has more than the limit of {limit}"
        return InvalidRequest(message, self._param)


def _total(children: Sequence[_SchemaSize]) -> _SchemaSize:
    """Return the size of a node that holds these children."""
    depth = 1 + max((child.depth for child in children), default=0)
    chars = _CHARS_PER_NODE + sum(child.chars for child in children)
    return _SchemaSize(depth, chars)


def _repeats(schema: Mapping[str, Any]) -> float:
    """Return how many times over a schema's keywords may demand its content."""
    counts = [schema.get(key) for key in ("minItems", "minLength", "minProperties")]
    patterns = [schema.get("pattern")]
    key_patterns = schema.get("patternProperties")
    if isinstance(key_patterns, dict):
        # The compiler checks each of these patterns against each other one.
        counts.append(len(key_patterns) ** 2)
        patterns.extend(key_patterns)
    for pattern in patterns:
        if isinstance(pattern, str):
            counts.extend(float(count) for count in _REGEX_REPEAT_COUNT.findall(pattern))

    repeats = 1.0
    for count in counts:
        if isinstance(count, int | float) and count > 1:
            repeats *= min(count, 1e9)
    return repeats
