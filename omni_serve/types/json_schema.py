"""How large a caller's JSON schema is once its references are followed, without compiling it."""

import math
import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from omni_serve.errors import InvalidRequest
from omni_serve.types.query import Query

MAX_DEPTH = 256
"""Grammar compilers recurse, and overflow their stacks at a few times this."""
MAX_NODES = 20_000
_NODE_CHARS = 20
_NOTES = ("title", "description", "$comment")
_COUNTS = re.compile(r"\{\s*(\d+)")


class _Extent(NamedTuple):
    depth: int
    chars: float


def weigh(query: Query) -> float:
    """Roughly its schemas' characters with every reference and repetition written out, erring high.

    That is infinite if one is recursive, or refers by anything but a pointer into itself.
    Schemas past a limit are refused.
    """
    walk = _Walk()
    tools = sum(walk.chars(tool.parameters, "tools") + len(tool.name) for tool in query.tools)
    return tools + walk.chars(query.json_schema, "response_format")


class _Walk:
    def __init__(self) -> None:
        self._nodes = 0

    def chars(self, schema: dict[str, Any] | None, param: str) -> float:
        self._root, self._param = schema, param
        self._known: dict[int, _Extent] = {}
        return self._extent(schema, 0).chars

    def _extent(self, node: Any, above: int) -> _Extent:
        """Any value counts as a schema, since a pointer may lead anywhere."""
        if not isinstance(node, dict | list | tuple):
            return _Extent(0, _NODE_CHARS + (len(node) if isinstance(node, str) else 0))
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise self._refusal(f"more than the limit of {MAX_NODES:,} objects and arrays")
        if id(node) not in self._known and above < MAX_DEPTH:
            self._known[id(node)] = _Extent(0, math.inf)  # for a way back to it
            self._known[id(node)] = self._inside(node, above + 1)
        extent = self._known.get(id(node), _Extent(1, 0))
        if above + extent.depth > MAX_DEPTH:
            raise self._refusal(f"more than the limit of {MAX_DEPTH} levels, with $ref followed")
        return extent

    def _inside(self, node: Any, above: int) -> _Extent:
        if isinstance(node, dict):
            values = [v for k, v in node.items() if not (k in _NOTES and isinstance(v, str))]
        else:
            values = node
        inner = [self._extent(value, above) for value in values]
        if isinstance(node, dict) and isinstance(node.get("$ref"), str):
            target = self._target(node["$ref"])
            inner.append(_Extent(0, math.inf) if target is None else self._extent(target, above))
        chars = _NODE_CHARS + sum(extent.chars for extent in inner)
        if isinstance(node, dict):
            chars = (chars + sum(len(str(key)) for key in node)) * _repeats(node)
            if node is not self._root and any(isinstance(node.get(k), str) for k in ("$id", "id")):
                chars = math.inf  # Pointers within it start from it.
        return _Extent(1 + max((extent.depth for extent in inner), default=0), chars)

    def _target(self, reference: str) -> Any:
        start, *path = unquote(reference).split("/")
        node: Any = self._root if start == "#" else None
        for step in path:
            if isinstance(node, list | tuple) and re.fullmatch(r"[0-9]{1,9}", step):
                node = node[int(step)] if int(step) < len(node) else None
            elif isinstance(node, dict):
                node = node.get(step.replace("~1", "/").replace("~0", "~"))
            else:
                return None
        return node

    def _refusal(self, excess: str) -> InvalidRequest:
        return InvalidRequest(f"the schema in {self._param} has {excess}", self._param)


def _repeats(schema: dict[str, Any]) -> float:
    """How many times over its keywords may ask for what it holds."""
    counts = [schema.get(key) for key in ("minItems", "minLength", "minProperties")]
    patterns = [schema.get("pattern")]
    if isinstance(keys := schema.get("patternProperties"), dict):
        counts.append(len(keys) ** 2)  # each is checked against each
        patterns += keys
    for pattern in patterns:
        counts += map(float, _COUNTS.findall(pattern)) if isinstance(pattern, str) else ()
    return math.prod(float(min(n, 1e9)) for n in counts if isinstance(n, int | float) and n > 1)
