"""YAML as plain data that remembers where each key was written."""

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
"""Counted with every alias expanded."""

Key = tuple[str | int, ...]
_NO_BREAK = "The text has no-break spaces, as if pasted from a web page: make them plain spaces"
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_TAG = "tag:yaml.org,2002:"
_SCALARS: dict[str, Callable[[str], Any]] = {
    "str": str,
    "int": int,
    "float": float,
    "null": lambda text: None,
    "bool": lambda text: yaml.SafeLoader.bool_values[text.lower()],
}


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
    reader = _Reader(origin)
    try:
        root = yaml.compose(text, _Loader)
        return Document(None if root is None else reader.plain(root, (), 1), reader.origins)
    except RecursionError:
        raise ConfigError(f"{origin.source}: {_TOO_DEEP}") from None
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


class _Loader(yaml.SafeLoader):
    """YAML 1.2's numbers. In 1.1, 1e-3 is text, 010 is eight, 1:30 is ninety and dates exist."""

    yaml_implicit_resolvers = {
        first: [rule for rule in rules if rule[0][len(_TAG) :] in ("bool", "null", "merge")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_Loader.add_implicit_resolver(_TAG + "int", re.compile(rf"[-+]?{_DIGITS}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _TAG + "float",
    re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?$"),
    list("-+0123456789."),
)


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(float, lambda dumper, n: dumper.represent_scalar(_TAG + "float", repr(n)))


def dump(data: Any) -> str:
    """YAML that `parse` reads back as `data`."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


class _Reader:
    def __init__(self, origin: Origin) -> None:
        self.origins: dict[Key, Origin] = {(): origin}
        self._values = 0

    def plain(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            message = f"more than the limit of {MAX_VALUES:,} values, with aliases expanded"
            raise self._refuse(node, message)
        if depth > MAX_DEPTH:
            raise self._refuse(node, _TOO_DEEP)
        match node, node.tag.removeprefix(_TAG):
            case yaml.MappingNode(), "map":
                return self._mapping(node, key, depth + 1)
            case yaml.SequenceNode(value=items), "seq":
                self.origins |= {(*key, at): self._at(item) for at, item in enumerate(items)}
                return [self.plain(item, (*key, at), depth + 1) for at, item in enumerate(items)]
            case yaml.ScalarNode(value=text), kind if kind in _SCALARS:
                try:
                    return _SCALARS[kind](text)
                except (KeyError, ValueError) as error:
                    raise self._refuse(node, f"{text[:40]!r} is no {kind}") from error
            case _, kind:
                raise self._refuse(node, f"the YAML tag {kind!r} is not allowed here")

    def _mapping(self, node: yaml.Node, key: Key, depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        lines: dict[str, int] = {}
        # What is merged comes first, so that the mapping's own keys win.
        for name, value in sorted(node.value, key=lambda pair: pair[0].tag != _TAG + "merge"):
            if not isinstance(name, yaml.ScalarNode):
                raise self._refuse(name, "a key must be plain text")
            if name.value.startswith("\xa0"):
                raise self._refuse(name, _NO_BREAK)
            if name.value in lines:
                message = f"duplicate key {name.value!r}, first given on line {lines[name.value]}"
                raise self._refuse(name, message)
            lines[name.value] = name.start_mark.line + 1
            if name.tag == _TAG + "merge":
                for item in reversed(value.value if value.tag == _TAG + "seq" else [value]):
                    if not isinstance(item, yaml.MappingNode):
                        raise self._refuse(name, "<< takes a mapping or a list of them")
                    result |= self.plain(item, key, depth)
            else:
                # Keys are taken as written, so that a voice or a word may be called `no` or `1`.
                result[name.value] = self.plain(value, (*key, name.value), depth)
                blank = value.tag == _TAG + "null" and not value.value
                self.origins[*key, name.value] = replace(self._at(name), blank=blank)
        return result

    def _at(self, node: yaml.Node) -> Origin:
        return _at(self.origins[()], node.start_mark)

    def _refuse(self, node: yaml.Node, message: str) -> ConfigError:
        return ConfigError(f"{self._at(node)}: {message}")
