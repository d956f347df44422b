"""Parses YAML into plain data that remembers where each key was written, for error messages.

Numbers follow YAML 1.2 and are decimal: in YAML 1.1, `1e-3` is text, `010` is eight, `1:30` is
ninety and `2024-01-01` is a date. Booleans follow YAML 1.1, because users' saved files rely on `no`
and `off` being false. A key is always text, so that a voice or a word may be called `no` or `1`.
"""

import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from omni_serve.errors import ConfigError

MAX_CHARS = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 100_000
"""These bound the time and memory that a file can take, far above any real pipeline's needs. Values
are counted with every alias expanded, since a few nested aliases can stand for billions."""

Key = tuple[str | int, ...]
"""The path to a value: the keys and list indices that lead to it."""

_NO_BREAK_SPACE = "\xa0"
_NO_BREAK_ADVICE = (
    "The text has no-break spaces, as if pasted from a web page: make them plain spaces"
)
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"

_TAG_PREFIX = "tag:yaml.org,2002:"
_SCALAR_TYPES: dict[str, Callable[[str], str | int | float | None]] = {
    "str": str,
    "int": int,
    "float": float,
    "null": lambda text: None,
    "bool": lambda text: yaml.SafeLoader.bool_values[text.lower()],
}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}$")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?$")


@dataclass(frozen=True)
class Origin:
    """Where a key was written."""

    source: str
    """A file's name, or a flag."""
    folder: Path
    """The folder against which a relative path written there is resolved."""
    line: int | None = None
    """It is None for a flag, whose lines would mean nothing to the user."""
    is_blank: bool = False
    """Nothing follows the key's colon."""
    layer: int = 0
    """The number of its file or flag in the order of merging. Later layers win."""

    def __str__(self) -> str:
        if self.line is None:
            return self.source
        return f"{self.source}:{self.line}"


@dataclass
class Document:
    """Plain data, with the origin of each key."""

    data: Any
    origins: dict[Key, Origin] = field(default_factory=dict)

    def origin(self, key: Key) -> Origin:
        """Where `key` was written, or else the nearest mapping around it."""
        while key not in self.origins:
            key = key[:-1]
        return self.origins[key]

    def error(self, key: Key, message: str) -> ConfigError:
        """An error about `key` that gives its file and line, and names it as `--set` would."""
        origin = self.origin(key)
        if len(key) > 1 and key[0] == "stages":
            key = key[1:]
        name = ".".join(map(str, key))
        if not name:
            return ConfigError(f"{origin}: {message}")
        return ConfigError(f"{origin}: {name}: {message}")


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the right spelling of `word`, or else all the choices."""
    known = list(known)
    if not known:
        return "There are none to choose from."
    close = difflib.get_close_matches(str(word).lower(), known, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known)}."


def _implicit_resolvers(kinds: set[str]) -> dict[str | None, list[tuple[str, re.Pattern[str]]]]:
    """PyYAML's rules that give an unquoted value its type, for these types only."""
    resolvers = {}
    for first_char, rules in yaml.SafeLoader.yaml_implicit_resolvers.items():
        resolvers[first_char] = [
            rule for rule in rules if rule[0].removeprefix(_TAG_PREFIX) in kinds
        ]
    return resolvers


class _YamlLoader(yaml.SafeLoader):
    yaml_implicit_resolvers = _implicit_resolvers({"bool", "null", "merge"})


_YamlLoader.add_implicit_resolver(_TAG_PREFIX + "int", _INTEGER, list("-+0123456789"))
_YamlLoader.add_implicit_resolver(_TAG_PREFIX + "float", _FLOAT, list("-+0123456789."))


class _YamlDumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _YamlLoader.yaml_implicit_resolvers

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_float(self, data: float) -> yaml.ScalarNode:
        return self.represent_scalar(_TAG_PREFIX + "float", repr(data))


_YamlDumper.add_representer(float, _YamlDumper.represent_float)


def dump(data: object) -> str:
    """Write YAML that `parse` reads back as `data`."""
    return yaml.dump(data, Dumper=_YamlDumper, sort_keys=False, allow_unicode=True, width=100)


def parse(text: str, origin: Origin) -> Document:
    """Parse the YAML that was found at `origin`, or raise ConfigError."""
    if len(text) > MAX_CHARS:
        raise ConfigError(f"{origin.source} is longer than the limit of {MAX_CHARS:,} characters")
    converter = _NodeConverter(origin)
    data = None
    try:
        root = yaml.compose(text, _YamlLoader)
        if root is not None:
            data = converter.convert(root, key=(), depth=1)
    except RecursionError:
        raise ConfigError(f"{origin.source}: {_TOO_DEEP}") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, origin) from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{origin.source}: not valid YAML: {error}") from error
    return Document(data, converter.origins)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, origin: Origin) -> ConfigError:
    problem = ", ".join(part for part in (error.context, error.problem) if part)
    if "'\\t'" in problem:
        problem = "found a tab; YAML is indented with spaces"
    elif _NO_BREAK_SPACE in text:
        problem += f". {_NO_BREAK_ADVICE}"
    elif error.context_mark and error.problem_mark and origin.line is not None:
        problem += f" (it began on line {error.context_mark.line + 1})"
    place = _at_mark(origin, error.problem_mark or error.context_mark)
    return ConfigError(f"{place}: not valid YAML: {problem}")


def _at_mark(origin: Origin, mark: yaml.Mark | None) -> Origin:
    if origin.line is None or mark is None:
        return origin
    return replace(origin, line=mark.line + 1)


def _kind_of(node: yaml.Node) -> str:
    """A node's YAML type, such as "map", "int" or "merge"."""
    return node.tag.removeprefix(_TAG_PREFIX)


class _NodeConverter:
    """Turns PyYAML's nodes into plain data, within the limits, and collects the keys' origins."""

    def __init__(self, origin: Origin) -> None:
        self.origins: dict[Key, Origin] = {(): origin}
        self._num_values = 0

    def convert(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self._num_values += 1
        if self._num_values > MAX_VALUES:
            message = f"more than the limit of {MAX_VALUES:,} values, with aliases expanded"
            raise self._error(node, message)
        if depth > MAX_DEPTH:
            raise self._error(node, _TOO_DEEP)

        kind = _kind_of(node)
        if isinstance(node, yaml.MappingNode) and kind == "map":
            return self._convert_mapping(node, key, depth + 1)
        if isinstance(node, yaml.SequenceNode) and kind == "seq":
            items = []
            for index, item in enumerate(node.value):
                self.origins[*key, index] = self._origin_of(item)
                items.append(self.convert(item, (*key, index), depth + 1))
            return items
        if isinstance(node, yaml.ScalarNode) and kind in _SCALAR_TYPES:
            try:
                return _SCALAR_TYPES[kind](node.value)
            except (KeyError, ValueError) as error:
                raise self._error(node, f"{node.value[:40]!r} is no {kind}") from error
        raise self._error(node, f"the YAML tag {kind!r} is not allowed here")

    def _convert_mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        first_lines: dict[str, int] = {}
        # What `<<` merges comes first, so that the mapping's own keys win.
        pairs = sorted(node.value, key=lambda pair: _kind_of(pair[0]) != "merge")
        for name_node, value_node in pairs:
            if not isinstance(name_node, yaml.ScalarNode):
                raise self._error(name_node, "a key must be plain text")
            name = name_node.value
            if name.startswith(_NO_BREAK_SPACE):
                raise self._error(name_node, _NO_BREAK_ADVICE)
            if name in first_lines:
                message = f"duplicate key {name!r}, first given on line {first_lines[name]}"
                raise self._error(name_node, message)
            first_lines[name] = name_node.start_mark.line + 1

            if _kind_of(name_node) == "merge":
                sources = [value_node]
                if _kind_of(value_node) == "seq":
                    sources = value_node.value
                for source in reversed(sources):  # Of several, the first wins.
                    if not isinstance(source, yaml.MappingNode):
                        raise self._error(name_node, "<< takes a mapping or a list of them")
                    mapping |= self.convert(source, key, depth)
            else:
                mapping[name] = self.convert(value_node, (*key, name), depth)
                is_blank = _kind_of(value_node) == "null" and not value_node.value
                self.origins[*key, name] = replace(self._origin_of(name_node), is_blank=is_blank)
        return mapping

    def _origin_of(self, node: yaml.Node) -> Origin:
        return _at_mark(self.origins[()], node.start_mark)

    def _error(self, node: yaml.Node, message: str) -> ConfigError:
        return ConfigError(f"{self._origin_of(node)}: {message}")
