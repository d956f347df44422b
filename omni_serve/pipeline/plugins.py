"""Finds the engines, processors and pipelines that a YAML file names."""

import importlib
import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from omni_serve.config.schema import Pipeline, Stage
from omni_serve.engines import BUILT_IN, Engine
from omni_serve.engines.processor import Processor, declaration_of
from omni_serve.errors import ConfigError

_PACKAGE = Path(__file__).resolve().parent.parent

SOURCES: dict[str, bytes] = {}
"""In a stage: the contents of users' files as the front read them, which stand in for the disk."""


def sources_of(stage: Stage) -> dict[str, bytes]:
    files = [
        reference.rpartition(":")[0] for reference in (stage.engine, stage.input.processor or "")
    ]
    return {file: Path(file).read_bytes() for file in files if file.endswith(".py")}


def shipped(folder: str) -> Path:
    """`configs` or `stage_processors`: inside the package in a wheel, beside it in a clone."""
    inside = _PACKAGE / folder
    return inside if inside.is_dir() else _PACKAGE.parent / folder


def load_engine(reference: str) -> type[Engine]:
    found = _load(BUILT_IN.get(reference, reference))
    if not (isinstance(found, type) and issubclass(found, Engine)):
        raise ConfigError(f"{reference} is not a subclass of omni_serve.engines.Engine")
    return found


def load_processor(reference: str) -> Processor:
    found = _load(reference)
    if not callable(found):
        raise ConfigError(f"{reference} is not a function")
    return found


def needs_of(stage: Stage) -> frozenset[str] | None:
    """The fields that the stage reads of its source. None: it does not say, and gets them all."""
    if stage.input.processor:
        needs = declaration_of(load_processor(stage.input.processor)).needs
    else:
        engine = load_engine(stage.engine)
        needs = (*engine.inputs, *engine.optional_inputs) if engine.inputs else None
    return None if needs is None else frozenset(needs)


def fields_in(pipeline: Pipeline, name: str) -> frozenset[str]:
    """Those that reach the stage: what it needs, or else all that its source gives."""
    stage = pipeline.stages[name]
    if (needs := needs_of(stage)) is not None:
        return needs
    source = pipeline.stages.get(stage.input.source or "")
    return frozenset(load_engine(source.engine).declare(source) if source else ["text"])


def _load(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if not where:
        raise ConfigError(f"{reference!r} is neither module:name nor file.py:name")
    try:
        module = _module(where)
    except Exception as error:
        raise ConfigError(f"cannot import {where}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise ConfigError(f"{where} has no {name!r}")
    return getattr(module, name)


def _module(where: str) -> ModuleType:
    if where.endswith(".py"):
        return _from_file(Path(where))
    package, _, module = where.partition(".")
    ours = shipped("stage_processors") / f"{module}.py"
    if package == "stage_processors" and ours.is_file():
        return _from_file(ours)
    return importlib.import_module(where)


def _from_file(path: Path) -> ModuleType:
    name = f"omni_serve_plugin_{path.stem}_{zlib.crc32(bytes(path.resolve())):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            source = SOURCES.get(str(path)) or path.read_bytes()
            exec(compile(source, path, "exec"), vars(sys.modules[name]))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
