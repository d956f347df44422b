"""Finds a pipeline's file, and merges it over the files that it extends and under the flags."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError
from omni_serve.loading.text_file import read_text
from omni_serve.pipeline.document import Document, Key, Origin, parse, suggest
from omni_serve.pipeline.plugins import shipped


def shipped_names() -> list[str]:
    """The names of the pipelines that come with the package."""
    return sorted(path.stem for path in shipped("configs").glob("*.yaml"))


def locate(config: str | Path, folder: Path) -> Path:
    """The file of a pipeline that is given by its shipped name, or by a path from `folder`."""
    if isinstance(config, Path) or config.lower().endswith((".yaml", ".yml")):
        path = absolute(config, folder)
        if not path.exists():
            raise ConfigError(f"there is no file {path}")
        return path
    if config not in shipped_names():
        raise ConfigError(
            f"no shipped pipeline is called {config!r}. {suggest(config, shipped_names())} "
            "A file's name must end in .yaml or .yml"
        )
    return shipped("configs") / f"{config}.yaml"


def absolute(path: str | Path, folder: Path) -> Path:
    """Make a path absolute from `folder`, without following a link in its last part.

    A file in the hub's cache is a link to a blob that has no suffix, and its name must stay.
    """
    joined = folder / os.path.expanduser(path)
    if ".." in joined.parts:
        return Path(os.path.realpath(joined.parent), joined.name)
    return joined


def read_document(path: Path) -> Document:
    """Parse a YAML file that must hold a mapping."""
    document = parse(read_text(path), Origin(str(path), path.parent, line=1))
    if not isinstance(document.data, dict):
        raise document.error((), "expected a mapping with `stages` or `extends`")
    return document


class LayeredDocument(Document):
    """Files and overrides merged in order. Mappings merge key by key; other values replace."""

    def __init__(self) -> None:
        super().__init__({})
        self.files: list[Path] = []
        """The file that was asked for, followed by those that it extends."""
        self._num_layers = 0

    def add_file(self, path: Path, read: Callable[[Path], Document]) -> None:
        """Merge the files that `path` extends, and then that file itself."""
        self.files.append(path)
        document = read(path)
        if "extends" in document.data:
            self.add_file(self._take_base(document, path.parent), read)
        self.origins[()] = document.origins[()]
        self._add_layer(document)

    def _take_base(self, document: Document, folder: Path) -> Path:
        """Remove a document's `extends`, and return the file that it names."""
        name = document.data.pop("extends")
        if not isinstance(name, str):
            raise document.error(("extends",), "expected a shipped name or a file's path")
        try:
            base = locate(name, folder)
        except ConfigError as error:
            raise document.error(("extends",), str(error)) from error
        if any(base.samefile(file) for file in self.files):
            chain = " -> ".join(file.name for file in [*self.files, base])
            raise document.error(("extends",), f"the files form a cycle: {chain}")
        return base

    def add_override(self, dotted_key: str, value: object, flag: str) -> None:
        """Set a top-level key, or a stage's key such as `thinker.sampling.max_tokens`."""
        key = dotted_key.split(".")
        stage_names = []
        if isinstance(self.data.get("stages"), dict):
            stage_names = list(self.data["stages"])
        is_top_level = key[0] in Pipeline.model_fields
        if key[0] == "tasks" and "tasks" in stage_names:  # Saved files may be older than that key.
            is_top_level = False
        if not is_top_level:
            if key[0] not in stage_names:
                hint = suggest(key[0], [*stage_names, *Pipeline.model_fields])
                raise ConfigError(f"{flag}: {key[0]!r} is no stage and no top-level key. {hint}")
            key.insert(0, "stages")

        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        for name in reversed(key):
            value = {name: value}
        self._add_layer(Document(value, {(): Origin(flag, Path.cwd())}))

    def _add_layer(self, layer: Document) -> None:
        self._num_layers += 1
        self._merge(self.data, layer.data, (), layer)

    def _merge(
        self, target: dict[str, Any], values: Mapping[str, Any], parent: Key, layer: Document
    ) -> None:
        for name, value in values.items():
            key = (*parent, name)
            origin = replace(layer.origin(key), layer=self._num_layers)
            inherits_mapping = isinstance(target.get(name), dict)
            if inherits_mapping and origin.is_blank:
                continue  # Every line under the key has been commented out.
            if not isinstance(value, Mapping):
                self.origins[key] = origin
                target[name] = value
                continue
            if not inherits_mapping:
                self.origins[key] = origin
                target[name] = {}
            self._merge(target[name], value, key, layer)
