"""Imports the engines and processors that a pipeline names, and reads their declarations."""

import importlib
import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType

from omni_serve.config.schema import Pipeline, Stage
from omni_serve.engines import BUILT_IN, Engine
from omni_serve.engines.processor import Processor, declaration_of
from omni_serve.errors import ConfigError

_PACKAGE_FOLDER = Path(__file__).resolve().parent.parent

SOURCES: dict[str, bytes] = {}
"""In a stage's process, the user's files by path, as the front process read them. They stand in for
the disk, which may be another machine's, or may have changed before a restart."""


def shipped(folder: str) -> Path:
    """Find `configs` or `stage_processors`: inside the package in a wheel, beside it in a clone."""
    inside = _PACKAGE_FOLDER / folder
    if inside.is_dir():
        return inside
    return _PACKAGE_FOLDER.parent / folder


def sources_of(stage: Stage) -> dict[str, bytes]:
    """Read the Python files that a stage names as `file.py:name`, for its processes' `SOURCES`."""
    sources = {}
    for reference in (stage.engine, stage.input.processor or ""):
        file = reference.rpartition(":")[0]
        if file.endswith(".py"):
            sources[file] = Path(file).read_bytes()
    return sources


def load_engine(reference: str) -> type[Engine]:
    """Import an engine by its built-in name, or as `module:Class` or `file.py:Class`."""
    engine = _import_object(BUILT_IN.get(reference, reference))
    if not (isinstance(engine, type) and issubclass(engine, Engine)):
        raise ConfigError(f"{reference} is not a subclass of omni_serve.engines.Engine")
    return engine


def load_processor(reference: str) -> Processor:
    """Import a processor, given as `module:function` or `file.py:function`."""
    processor = _import_object(reference)
    if not callable(processor):
        raise ConfigError(f"{reference} is not a function")
    return processor


def declared_inputs(stage: Stage) -> frozenset[str] | None:
    """The fields that a stage declares that it reads of its source, or None if it does not say."""
    if stage.input.processor:
        needs = declaration_of(load_processor(stage.input.processor)).needs
        if needs is None:
            return None
        return frozenset(needs)
    engine = load_engine(stage.engine)
    if not engine.inputs:
        return None
    return frozenset([*engine.inputs, *engine.optional_inputs])


def input_fields(pipeline: Pipeline, name: str) -> frozenset[str]:
    """The fields that reach a stage: those that it declares, or else all that its source gives."""
    stage = pipeline.stages[name]
    declared = declared_inputs(stage)
    if declared is not None:
        return declared
    source = pipeline.stages.get(stage.input.source or "")
    if source is None:
        return frozenset(["text"])
    return frozenset(load_engine(source.engine).declare(source))


def _import_object(reference: str) -> object:
    location, _, name = reference.rpartition(":")
    if not location:
        raise ConfigError(f"{reference!r} is neither module:name nor file.py:name")
    try:
        module = _import_module(location)
    except Exception as error:
        raise ConfigError(f"cannot import {location}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise ConfigError(f"{location} has no {name!r}")
    return getattr(module, name)


def _import_module(location: str) -> ModuleType:
    if location.endswith(".py"):
        return _import_file(Path(location))
    package, _, module = location.partition(".")
    shipped_file = shipped("stage_processors") / f"{module}.py"
    # In a wheel this is no top-level package, and the user may have a folder of the same name.
    if package == "stage_processors" and shipped_file.is_file():
        return _import_file(shipped_file)
    return importlib.import_module(location)


def _import_file(path: Path) -> ModuleType:
    """Import a file once, under a name that no other file or module has."""
    name = f"omni_serve_plugin_{path.stem}_{zlib.crc32(bytes(path.resolve())):x}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None  # The path ends in .py.
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        source = SOURCES.get(str(path)) or path.read_bytes()
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
