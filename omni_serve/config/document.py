"""YAML as plain data that remembers where each key was written."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from omni_serve.errors import ConfigError

MAX_CHARS = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 100_000
"""Counted with every alias expanded."""

Key = tuple[str | int, ...]
_NO_BREAK = "The text has no-break spaces, as if pasted from a web page: make them plain spaces"
_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Origin:
    source: str
    """A file's name, or a flag."""
    folder: Path
    """What a relative path written there is relative to."""
    line: int | None = None
    blank: bool = False
    """Nothing follows the key's colon."""
    layer: int = 0
    """Later layers win."""

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


@dataclass
class Document:
    data: Any
    origins: dict[Key, Origin] = field(default_factory=dict)

    def origin(self, key: Key) -> Origin:
        """Where `key` was written, or else the nearest mapping around it."""
        while key not in self.origins:
            key = key[:-1]
        return self.origins[key]

    def error(self, key: Key, message: str) -> ConfigError:
        name = ".".join(map(str, key[1:] if key[:1] == ("stages",) and key[1:] else key))
        return ConfigError(f"{self.origin(key)}: {name + ': ' if name else ''}{message}")


def nearest(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the right spelling, or else the choices."""
    known = list(known)
    close = difflib.get_close_matches(str(word).lower(), known, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known)}." if known else "There are none to choose from."


def parse(text: str, origin: Origin) -> Document:
    """`origin.line` is None for text from a flag, whose lines mean nothing to the user."""
    if len(text) > MAX_CHARS:
        raise ConfigError(f"{origin.source} is longer than the limit of {MAX_CHARS:,} characters")
    try:
        loader = _Loader(text, origin)
        root = loader.get_single_node()
        return Document(None if root is None else loader.plain(root, ()), loader.origins)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in problem:
            problem = "found a tab; YAML is indented with spaces"
        elif "\xa0" in text:
            problem += f". {_NO_BREAK}"
        elif error.context_mark and error.problem_mark and origin.line is not None:
            problem += f" (it began on line {error.context_mark.line + 1})"
        mark = error.problem_mark or error.context_mark
        raise ConfigError(f"{_at(origin, mark)}: not valid YAML: {problem}") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{origin.source}: not valid YAML: {error}") from error


def _at(origin: Origin, mark: Any) -> Origin:
    return origin if origin.line is None or mark is None else replace(origin, line=mark.line + 1)


class _Numbers(yaml.resolver.Resolver):
    """YAML 1.2's numbers. In 1.1, 1e-3 is text, 010 is eight, 1:30 is ninety and dates exist."""

    yaml_implicit_resolvers = {
        first: [rule for rule in rules if rule[0][len(_TAG) :] in ("bool", "null", "merge")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_Numbers.add_implicit_resolver(_TAG + "int", re.compile(rf"[-+]?{_DIGITS}$"), list("-+0123456789"))
_Numbers.add_implicit_resolver(
    _TAG + "float",
    re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?$"),
    list("-+0123456789."),
)


class _Dumper(_Numbers, yaml.SafeDumper):
    def represent_float(self, data: float) -> yaml.ScalarNode:
        return self.represent_scalar(_TAG + "float", repr(data))

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(float, _Dumper.represent_float)


def dump(data: Any) -> str:
    """YAML that `parse` reads back as `data`."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


class _Loader(_Numbers, yaml.SafeLoader):
    def __init__(self, text: str, origin: Origin) -> None:
        yaml.SafeLoader.__init__(self, text)
        self.origins: dict[Key, Origin] = {(): origin}
        self._depth = self._values = 0

    def _refuse(self, mark: Any, message: str) -> ConfigError:
        return ConfigError(f"{_at(self.origins[()], mark)}: {message}")

    def _enter(self, mark: Any) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._refuse(mark, f"nested deeper than the limit of {MAX_DEPTH} levels")

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._enter(self.peek_event().start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def plain(self, node: yaml.Node, key: Key) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            message = f"more than the limit of {MAX_VALUES:,} values, with aliases expanded"
            raise self._refuse(node.start_mark, message)
        self._enter(node.start_mark)
        value: Any
        if node.tag == _TAG + "map" and isinstance(node, yaml.MappingNode):
            value = self._mapping(node, key)
        elif node.tag == _TAG + "seq" and isinstance(node, yaml.SequenceNode):
            value = []
            for index, item in enumerate(node.value):
                self.origins[*key, index] = _at(self.origins[()], item.start_mark)
                value.append(self.plain(item, (*key, index)))
        else:
            value = self._scalar(node)
        self._depth -= 1
        return value

    def _scalar(self, node: yaml.Node) -> Any:
        readers: dict[str, Any] = {
            "str": str,
            "int": int,
            "float": float,
            "null": lambda text: None,
            "bool": lambda text: self.bool_values[text.lower()],
        }
        kind = node.tag.removeprefix(_TAG)
        if kind not in readers or not isinstance(node, yaml.ScalarNode):
            raise self._refuse(node.start_mark, f"the YAML tag {kind!r} is not allowed here")
        try:
            return readers[kind](node.value)
        except (KeyError, ValueError) as error:
            raise self._refuse(node.start_mark, f"{node.value[:40]!r} is no {kind}") from error

    def _mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for name, value in node.value:
            if name.tag == _TAG + "merge":
                for item in reversed(value.value if value.tag == _TAG + "seq" else [value]):
                    if not isinstance(item, yaml.MappingNode):
                        raise self._refuse(name.start_mark, "<< takes a mapping or a list of them")
                    result |= self.plain(item, key)
        lines: dict[str, int] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise self._refuse(name.start_mark, "a key must be plain text")
            if name.value.startswith("\xa0"):
                raise self._refuse(name.start_mark, _NO_BREAK)
            if name.value in lines:
                message = f"duplicate key {name.value!r}, first given on line {lines[name.value]}"
                raise self._refuse(name.start_mark, message)
            lines[name.value] = name.start_mark.line + 1
            if name.tag != _TAG + "merge":
                # Keys are taken as written, so that a voice or a word may be called `no` or `1`.
                result[name.value] = self.plain(value, (*key, name.value))
                blank = value.tag == _TAG + "null" and not value.value
                origin = _at(self.origins[()], name.start_mark)
                self.origins[*key, name.value] = replace(origin, blank=blank)
        return result
