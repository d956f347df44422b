"""From a pipeline's name or file to a description that is ready to start."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_serve.config.schema import Pipeline, Stage
from omni_serve.engines import Engine
from omni_serve.pipeline import wiring
from omni_serve.pipeline.document import Document, Key
from omni_serve.pipeline.layers import Layers, absolute, locate
from omni_serve.pipeline.plugins import shipped
from omni_serve.pipeline.tasks import with_tasks
from omni_serve.pipeline.validation import validate
from omni_serve.pipeline.vllm_omni import read_any


@dataclass(frozen=True)
class Loaded:
    pipeline: Pipeline
    files: list[Path]
    """The one asked for, then those that it extends."""


def load_pipeline(
    config: str | Path = "default",
    *,
    model: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Pipeline:
    """A checked pipeline: stages in flow order, models resolved, files named absolutely."""
    return load(config, model=model, overrides=overrides).pipeline


def load(
    config: str | Path,
    *,
    model: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    shipped_folder: Path | None = None,
) -> Loaded:
    """`shipped_folder` stands in for `configs`, to load the pipeline as an earlier release did."""
    layers, overrides = Layers(), overrides or {}
    checkpoint = model or overrides.get("model") or overrides.get("thinker.model")

    def read(path: Path) -> Document:
        if shipped_folder and path.resolve().parent == shipped("configs"):
            path = shipped_folder / path.name
        return read_any(path, None if checkpoint is None else str(checkpoint))

    layers.add_file(locate(config, Path.cwd()), read)
    for key, value in overrides.items():
        layers.set(key, value, f"--set {key}")
    if model is not None:
        layers.set("model", model, "--model")
    _drop_nulls(layers.data)
    validate(Pipeline, layers.data, layers)
    _anchor_paths(layers)
    return Loaded(_wire(validate(Pipeline, layers.data, layers), layers), layers.files)


def _drop_nulls(data: dict[str, Any]) -> None:
    """null removes an inherited stage, and takes a key back to its default."""

    def drop(section: Any, known: Any) -> None:
        if isinstance(section, dict):
            for key in [key for key in section if section[key] is None and key in known]:
                del section[key]

    drop(data, Pipeline.model_fields)
    stages = data.get("stages")
    if isinstance(stages, dict):
        drop(stages, stages)
        for stage in stages.values():
            drop(stage, Stage.model_fields)
            if isinstance(stage, dict):
                drop(stage.get("input"), ["processor_args"])


def _anchor_paths(document: Document) -> None:
    """Make each relative path absolute, from the folder of the layer that wrote it."""

    def code(section: dict[str, Any], at: Key, key: str) -> None:
        file, _, name = (section.get(key) or "").rpartition(":")
        if file.endswith(".py"):
            section[key] = f"{absolute(file, document.origin((*at, key)).folder)}:{name}"

    def weights(section: dict[str, Any], at: Key, key: str, is_voice: bool = False) -> None:
        if value := section.get(key):
            stage, colon, voice = value.partition(":")
            prefix = stage + colon if is_voice and voice and stage in data["stages"] else ""
            value = value.removeprefix(prefix)
            path = absolute(value, document.origin((*at, key)).folder)
            # Anything else is a hub id or a voice's name, which a stray folder must not capture.
            found = os.path.exists(path) and (not is_voice or os.path.isfile(path))
            if found or value.startswith(("./", "../", "~/")):
                section[key] = f"{prefix}{path}"

    def arguments(section: dict[str, Any], at: Key, key: str) -> None:
        for name, value in section.get(key, {}).items():
            if isinstance(value, str) and value.startswith(("./", "../")):
                section[key][name] = str(absolute(value, document.origin((*at, key, name)).folder))

    data = document.data
    weights(data, (), "model")
    weights(data, (), "turn_model")
    weights(data, (), "voice", is_voice=True)
    if folder := data.get("voices_dir"):
        data["voices_dir"] = str(absolute(folder, document.origin(("voices_dir",)).folder))
    for name in data.get("voices", {}):
        weights(data["voices"], ("voices",), name, is_voice=True)
    for name, stage in data["stages"].items():
        weights(stage, ("stages", name), "model")
        if "/" in stage.get("python", ""):  # a bare name is looked up on the PATH
            folder = document.origin(("stages", name, "python")).folder
            stage["python"] = str(absolute(stage["python"], folder))
        code(stage, ("stages", name), "engine")
        code(stage.get("input", {}), ("stages", name, "input"), "processor")
        arguments(stage, ("stages", name), "engine_args")
        arguments(stage.get("input", {}), ("stages", name, "input"), "processor_args")


def _wire(pipeline: Pipeline, document: Document) -> Pipeline:
    stages = {name: pipeline.stages[name] for name in wiring.flow_order(pipeline.stages, document)}
    engines = {name: wiring.checked_engine(name, stages[name], document) for name in stages}
    # The stage that writes, or else the first. A listener only if it is alone.
    main = min(stages, key=lambda n: {"text": 0, "transcript": 2}.get(stages[n].output or "", 1))
    for name, stage in stages.items():
        model, engine = stage.model, engines[name]
        if name == main:
            model = _main_model(pipeline, name, engine, document)
        if model is None and engine.model_from_source and stage.input.source is not None:
            model = stages[stage.input.source].model
        replicas = _replicas(pipeline, name, document)
        settled = {"model": model or engine.default_model, "replicas": replicas}
        stages[name] = stage.model_copy(update=settled)
    wiring.check_fields(stages, engines, document)
    model = pipeline.model and stages[main].model
    pipeline = pipeline.model_copy(update={"stages": stages, "model": model})
    return with_tasks(pipeline, document)


def _replicas(pipeline: Pipeline, name: str, document: Document) -> int:
    stage, at = pipeline.stages[name], ("stages", name, "replica_devices")
    if not stage.replica_devices:
        return stage.replicas
    if pipeline.launcher == "ray":
        raise document.error(at, "Ray gives each replica its GPUs: use `resources: {GPU: 1}`")
    if stage.devices != "auto":
        raise document.error(at, f"devices is {stage.devices!r} too. Set one of them to null")
    if stage.replicas not in (1, count := len(stage.replica_devices)):
        raise document.error(at, f"it names {count} replicas' devices, not {stage.replicas}")
    return count


def _main_model(
    pipeline: Pipeline, name: str, engine: type[Engine], document: Document
) -> str | None:
    """The top-level `model` or the stage's own, whichever a later layer wrote."""
    own = pipeline.stages[name].model
    if pipeline.model is None or pipeline.model == own:
        return own
    if "model" not in engine.settings:
        raise document.error(("model",), f"it is meant for {name}, whose engine takes no model")
    if own is None:
        return pipeline.model
    top, below = document.origin(("model",)), document.origin(("stages", name, "model"))
    if top.layer == below.layer:
        raise document.error(("model",), f"{name}.model ({below}) names another. Keep one of them")
    return pipeline.model if top.layer > below.layer else own
