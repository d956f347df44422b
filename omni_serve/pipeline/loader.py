"""Loads a pipeline from its name or its file, as a checked `Pipeline` that is ready to start."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_serve.config.schema import Pipeline, Stage
from omni_serve.engines import Engine
from omni_serve.pipeline import vllm_omni, wiring
from omni_serve.pipeline.document import Document, Key
from omni_serve.pipeline.layers import LayeredDocument, absolute, locate, read_document
from omni_serve.pipeline.plugins import shipped
from omni_serve.pipeline.tasks import with_tasks
from omni_serve.pipeline.validation import validate


@dataclass(frozen=True)
class LoadedPipeline:
    """A pipeline, and the files that it was read from."""

    pipeline: Pipeline
    files: list[Path]
    """The file that was asked for, followed by those that it extends."""
    chooses_voice: bool = False
    """Whether the user's own file or `--set` gave the `voice`, and not a shipped file."""

    def describe_files(self) -> str:
        return "Read " + ", which extends ".join(map(str, self.files))


def load_pipeline(
    config: str | Path = "default",
    *,
    model: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Pipeline:
    """Return a checked pipeline: its stages in flow order, models resolved and paths absolute."""
    return load(config, model=model, overrides=overrides).pipeline


def load(
    config: str | Path,
    *,
    model: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    shipped_folder: Path | None = None,
) -> LoadedPipeline:
    """Load a pipeline like `load_pipeline`, and also return its files.

    `shipped_folder` stands in for `configs`, to load the pipeline as an earlier release did.
    """
    overrides = overrides or {}
    checkpoint = model or overrides.get("model") or overrides.get("thinker.model")

    def read(path: Path) -> Document:
        if shipped_folder and path.resolve().parent == shipped("configs"):
            path = shipped_folder / path.name
        document = read_document(path)
        if vllm_omni.is_vllm_omni_file(document):
            return vllm_omni.convert(document, path, checkpoint)
        return document

    document = LayeredDocument()
    document.add_file(locate(config, Path.cwd()), read)
    for key, value in overrides.items():
        document.add_override(key, value, f"--set {key}")
    if model is not None:
        document.add_override("model", model, "--model")
    _drop_nulls(document.data)
    validate(Pipeline, document.data, document)  # Resolving the paths relies on the keys' types.
    _resolve_paths(document)
    pipeline = validate(Pipeline, document.data, document)
    shipped_folders = (shipped("configs"), shipped_folder)
    origin = document.origin(("voice",))
    is_shipped = origin.line is not None and origin.folder.resolve() in shipped_folders
    chooses_voice = bool(pipeline.voice) and not is_shipped
    return LoadedPipeline(_complete(pipeline, document), document.files, chooses_voice)


def _drop_nulls(data: dict[str, Any]) -> None:
    """Apply `null`, which removes an inherited stage and takes a key back to its default."""
    _drop_null_keys(data, Pipeline.model_fields)
    stages = data.get("stages")
    if not isinstance(stages, dict):
        return
    _drop_null_keys(stages, list(stages))
    for stage in stages.values():
        if isinstance(stage, dict):
            _drop_null_keys(stage, Stage.model_fields)
            if isinstance(stage.get("input"), dict):
                _drop_null_keys(stage["input"], ["processor_args"])


def _drop_null_keys(section: dict[str, Any], keys: Collection[str]) -> None:
    for key in keys:
        if key in section and section[key] is None:
            del section[key]


def _resolve_paths(document: Document) -> None:
    """Make each relative path absolute, from the folder of the file or the flag that gave it."""
    data = document.data
    thinkers = (stage for stage in data["stages"].values() if stage.get("output") == "text")
    _resolve_model(document, data, ("model",), remote=any(map(_is_remote, thinkers)))
    _resolve_model(document, data, ("turn_model",))
    _resolve_voice(document, data, ("voice",))
    for name in data.get("voices", {}):
        _resolve_voice(document, data["voices"], ("voices", name))
    if data.get("voices_dir"):
        data["voices_dir"] = _path_from(document, ("voices_dir",), data["voices_dir"])

    for name, stage in data["stages"].items():
        key = ("stages", name)
        _resolve_model(document, stage, (*key, "model"), remote=_is_remote(stage))
        if "/" in stage.get("python", ""):  # A bare name is looked up on the PATH.
            stage["python"] = _path_from(document, (*key, "python"), stage["python"])
        _resolve_code(document, stage, (*key, "engine"))
        _resolve_args(document, stage.get("engine_args", {}), (*key, "engine_args"))
        stage_input = stage.get("input", {})
        _resolve_code(document, stage_input, (*key, "input", "processor"))
        processor_args = stage_input.get("processor_args", {})
        _resolve_args(document, processor_args, (*key, "input", "processor_args"))


def _path_from(document: Document, key: Key, path: str) -> str:
    return str(absolute(path, document.origin(key).folder))


def _is_explicit_path(value: str) -> bool:
    return value.startswith(("./", "../", "~/"))


def _is_remote(stage: dict[str, Any]) -> bool:
    return stage.get("engine") == "openai"


def _resolve_model(
    document: Document, section: dict[Any, Any], key: Key, *, remote: bool = False
) -> None:
    """A model is a path if it exists or is written as one. Otherwise it is a hub id.

    A remote server's model is a name there, which a local folder of that name must not capture.
    """
    value = section.get(key[-1])
    if not value:
        return
    path = _path_from(document, key, value)
    # `--model german --output-wav german` must mean the same model when it is run again.
    holds_results = os.path.exists(os.path.join(path, "manifest.jsonl"))
    if _is_explicit_path(value) or (os.path.exists(path) and not remote and not holds_results):
        section[key[-1]] = path


def _resolve_voice(document: Document, section: dict[Any, Any], key: Key) -> None:
    """A voice is a name or a file, and may follow a stage's name and a colon."""
    value = section.get(key[-1])
    if not value:
        return
    prefix = ""
    stage, _, voice = value.partition(":")
    if voice and stage in document.data["stages"]:
        prefix = f"{stage}:"
        value = voice
    path = _path_from(document, key, value)
    # A folder that happens to have a voice's name must not capture that voice.
    if os.path.isfile(path) or _is_explicit_path(value):
        section[key[-1]] = prefix + path


def _resolve_code(document: Document, section: dict[Any, Any], key: Key) -> None:
    """An engine or a processor has a path if it is given as `file.py:name`."""
    file, _, name = (section.get(key[-1]) or "").rpartition(":")
    if file.endswith(".py"):
        section[key[-1]] = f"{_path_from(document, key, file)}:{name}"


def _resolve_args(document: Document, args: dict[str, Any], key: Key) -> None:
    """An argument of an engine or a processor is a path only if it begins with `./` or `../`."""
    for name, value in args.items():
        if isinstance(value, str) and value.startswith(("./", "../")):
            args[name] = _path_from(document, (*key, name), value)


def _complete(pipeline: Pipeline, document: Document) -> Pipeline:
    """Check the stages against their engines, and fill in the models, replicas and tasks."""
    stages = {name: pipeline.stages[name] for name in wiring.flow_order(pipeline.stages, document)}
    engines = {name: wiring.checked_engine(name, stages[name], document) for name in stages}
    main_stage = _main_stage(stages)
    for name, stage in stages.items():
        engine = engines[name]
        model = stage.model
        if name == main_stage:
            model = _main_model(pipeline, name, engine, document)
        if model is None and engine.model_from_source and stage.input.source is not None:
            model = stages[stage.input.source].model
        model = model or engine.default_model
        replicas = _num_replicas(pipeline, name, document)
        stages[name] = stage.model_copy(update={"model": model, "replicas": replicas})
    wiring.check_fields(stages, engines, document)

    model = pipeline.model
    if model:  # A later layer may have overridden it in the stage.
        model = stages[main_stage].model
    pipeline = pipeline.model_copy(update={"stages": stages, "model": model})
    return with_tasks(pipeline, document)


def _main_stage(stages: Mapping[str, Stage]) -> str:
    """The stage that the top-level `model` is for: the one that gives text, or else the first.

    It is the ASR stage only if there is no other.
    """
    text_stages = [name for name, stage in stages.items() if stage.output == "text"]
    other_than_asr = [name for name, stage in stages.items() if stage.output != "transcript"]
    return [*text_stages, *other_than_asr, *stages][0]


def _main_model(
    pipeline: Pipeline, name: str, engine: type[Engine], document: Document
) -> str | None:
    """The top-level `model` or the stage's own, whichever a later layer gave."""
    stage_model = pipeline.stages[name].model
    if pipeline.model is None or pipeline.model == stage_model:
        return stage_model
    if "model" not in engine.settings:
        raise document.error(("model",), f"it is meant for {name}, whose engine takes no model")
    if stage_model is None:
        return pipeline.model
    top_origin = document.origin(("model",))
    stage_origin = document.origin(("stages", name, "model"))
    if top_origin.layer == stage_origin.layer:
        message = f"{name}.model ({stage_origin}) names another. Keep one of them"
        raise document.error(("model",), message)
    if top_origin.layer > stage_origin.layer:
        return pipeline.model
    return stage_model


def _num_replicas(pipeline: Pipeline, name: str, document: Document) -> int:
    """A stage's `replicas`, or the number that its `replica_devices` implies."""
    stage = pipeline.stages[name]
    if not stage.replica_devices:
        return stage.replicas
    key = ("stages", name, "replica_devices")
    if pipeline.launcher == "ray":
        raise document.error(key, "Ray gives each replica its GPUs: use `resources: {GPU: 1}`")
    if stage.devices != "auto":
        raise document.error(key, f"devices is {stage.devices!r} too. Set one of them to null")
    count = len(stage.replica_devices)
    if stage.replicas not in (1, count):
        raise document.error(key, f"it names {count} replicas' devices, not {stage.replicas}")
    return count
