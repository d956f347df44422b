"""Stacks a file on those that it extends, and the command line on top."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError
from omni_serve.loading.text_file import read_text
from omni_serve.pipeline.document import Document, Key, Origin, nearest, parse
from omni_serve.pipeline.plugins import shipped


def shipped_names() -> list[str]:
    return sorted(path.stem for path in shipped("configs").glob("*.yaml"))


def locate(config: str | Path, folder: Path) -> Path:
    """The file of a pipeline given by path or by its shipped name."""
    if isinstance(config, Path) or config.lower().endswith((".yaml", ".yml")):
        path = absolute(config, folder)
        if not path.exists():
            raise ConfigError(f"there is no file {path}")
        return path
    if config not in shipped_names():
        raise ConfigError(
            f"no shipped pipeline is called {config!r}. {nearest(config, shipped_names())} "
            "A file's name must end in .yaml or .yml"
        )
    return shipped("configs") / f"{config}.yaml"


def absolute(path: str | Path, folder: Path) -> Path:
    joined = folder / os.path.expanduser(path)
    # Links are kept where possible: a hub cache's files are links to blobs that have no suffix.
    return Path(os.path.realpath(joined.parent), joined.name) if ".." in joined.parts else joined


def read(path: Path) -> Document:
    document = parse(read_text(path), Origin(str(path), path.parent, line=1))
    if not isinstance(document.data, dict):
        raise document.error((), "expected a mapping with `stages` or `extends`")
    return document


class Layers(Document):
    """The sum of all layers so far."""

    def __init__(self) -> None:
        super().__init__({})
        self.files: list[Path] = []
        """The one asked for, then those that it extends."""
        self._count = 0

    def add_file(self, path: Path, read: Callable[[Path], Document]) -> None:
        self.files.append(path)
        document = read(path)
        if "extends" in document.data:
            name = document.data.pop("extends")
            if not isinstance(name, str):
                raise document.error(("extends",), "expected a shipped name or a file's path")
            try:
                base = locate(name, path.parent)
            except ConfigError as error:
                raise document.error(("extends",), str(error)) from error
            if any(base.samefile(seen) for seen in self.files):
                chain = " -> ".join(file.name for file in [*self.files, base])
                raise document.error(("extends",), f"the files form a cycle: {chain}")
            self.add_file(base, read)
        self.origins[()] = document.origins[()]
        self._add(document)

    def set(self, dotted: str, value: Any, flag: str) -> None:
        """`thinker.sampling.max_tokens` for a stage's key, or a top-level key as it is."""
        key = dotted.split(".")
        stages = self.data.get("stages")
        names = list(stages) if isinstance(stages, dict) else []
        # A file from before there was a key `tasks` may have a stage of that name.
        if key[0] not in Pipeline.model_fields or (key[0] == "tasks" and "tasks" in names):
            if key[0] not in names:
                hint = nearest(key[0], [*names, *Pipeline.model_fields])
                raise ConfigError(f"{flag}: {key[0]!r} is no stage and no top-level key. {hint}")
            key.insert(0, "stages")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        for name in reversed(key):
            value = {name: value}
        self._add(Document(value, {(): Origin(flag, Path.cwd())}))

    def _add(self, layer: Document) -> None:
        self._count += 1
        self._merge(self.data, layer.data, (), layer)

    def _merge(self, into: dict, new: Mapping, at: Key, layer: Document) -> None:
        for name, value in new.items():
            key = (*at, name)
            origin = replace(layer.origin(key), layer=self._count)
            inherited = isinstance(into.get(name), dict)
            if inherited and origin.blank:
                continue  # every line under the key is commented out
            if not (inherited and isinstance(value, Mapping)):
                self.origins[key] = origin
                into[name] = {} if isinstance(value, Mapping) else value
            if isinstance(value, Mapping):
                self._merge(into[name], value, key, layer)
