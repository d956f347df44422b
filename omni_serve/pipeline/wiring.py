"""Checks that the stages fit together, from their declarations alone: no model is loaded."""

import re
from collections.abc import Collection, Iterable, Mapping

from omni_serve.config.schema import Stage
from omni_serve.engines import BUILT_IN, Engine
from omni_serve.engines.processor import declaration_of
from omni_serve.errors import ConfigError
from omni_serve.pipeline.document import Document, Key, suggest
from omni_serve.pipeline.plugins import load_engine, load_processor
from omni_serve.pipeline.validation import validate

SETTINGS = (
    "model",
    "devices",
    "dtype",
    "sampling",
    "max_batch_tokens",
    "system_prompt",
    "chat_template_kwargs",
)
"""The keys of a stage that mean something only to the engines that list them in `settings`."""

_REQUIRED_FIELDS = {
    "text": ("text",),
    "audio": ("audio", "sample_rate"),
    "transcript": ("segments",),
}
"""The fields that an engine must declare for each kind of `output`."""
_STAGE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")


def flow_order(stages: Mapping[str, Stage], document: Document) -> list[str]:
    """Return the stages' names, each after its source, or refuse a graph that cannot work."""
    for name, stage in stages.items():
        if not _STAGE_NAME.fullmatch(name):
            raise document.error(("stages", name), "a stage's name takes letters, digits, _ and -")
        source = stage.input.source
        if source is not None and source not in stages:
            hint = suggest(source, [other for other in stages if other != name])
            raise document.error(_source_key(name), f"there is no stage {source!r}. {hint}")

    # Sorting by path keeps each branch together, and otherwise keeps the order of the file.
    paths = {name: _path_to(name, stages, document) for name in stages}
    position = {name: index for index, name in enumerate(stages)}
    order = sorted(stages, key=lambda name: [position[step] for step in paths[name]])
    _check_outputs({name: stages[name] for name in order}, paths, document)
    return order


def _source_key(name: str) -> Key:
    return ("stages", name, "input", "from")


def _path_to(name: str, stages: Mapping[str, Stage], document: Document) -> list[str]:
    """Like `Pipeline.path_to`, for a graph that may still have a cycle."""
    path = [name]
    source = stages[name].input.source
    while source is not None:
        if source in path:
            cycle = [source, *path[: path.index(source) + 1]]
            # The link that was written last is the likeliest mistake.
            newest = max(cycle, key=lambda step: document.origin(_source_key(step)).layer)
            message = f"the stages form a cycle: {' -> '.join(cycle)}"
            raise document.error(_source_key(newest), message)
        path.insert(0, source)
        source = stages[source].input.source
    return path


def _check_outputs(
    stages: Mapping[str, Stage], paths: Mapping[str, list[str]], document: Document
) -> None:
    giver_of: dict[str, str] = {}
    useful: set[str] = set()
    for name, stage in stages.items():
        if stage.output is None:
            continue
        if stage.output == "transcript" and stage.input.source is not None:
            message = "a listener hears the request, not another stage"
            raise document.error(_source_key(name), message)
        if stage.output != "audio" and stage.output in giver_of:
            message = f"only one stage may give {stage.output}, and {giver_of[stage.output]} does"
            raise document.error(("stages", name, "output"), message)
        giver_of[stage.output] = name
        useful.update(paths[name])
    for name in reversed(list(stages)):  # The last stage of a dead end is the one to mend.
        if name not in useful:
            message = "leads to no output. Give it `output: text` or `output: audio`, or remove it"
            raise document.error(("stages", name), message)


def checked_engine(name: str, stage: Stage, document: Document) -> type[Engine]:
    """Return a stage's engine, or refuse the stage if the engine would ignore any of its keys."""
    key: Key = ("stages", name)
    if ":" not in stage.engine and stage.engine not in BUILT_IN:
        hint = f"{suggest(stage.engine, BUILT_IN)} Your own is module:Class or file.py:Class"
        raise document.error((*key, "engine"), f"{stage.engine!r} is not built in. {hint}")
    try:
        engine = load_engine(stage.engine)
    except ConfigError as error:
        raise document.error((*key, "engine"), str(error)) from error

    for setting in SETTINGS:
        is_set = getattr(stage, setting) != Stage.model_fields[setting].default
        if is_set and setting not in engine.settings:
            message = f"the engine {stage.engine} does not use it. Remove it, or set it to null"
            raise document.error((*key, setting), message)
    if stage.replica_devices and "devices" not in engine.settings:
        message = f"the engine {stage.engine} takes no device"
        raise document.error((*key, "replica_devices"), message)
    if stage.dtype != "auto" and stage.dtype not in engine.dtypes:
        message = f"the engine {stage.engine} runs in {', '.join(engine.dtypes)}, not {stage.dtype}"
        raise document.error((*key, "dtype"), message)
    validate(engine.Args, stage.engine_args, document, (*key, "engine_args"))
    return engine


def check_fields(
    stages: Mapping[str, Stage], engines: Mapping[str, type[Engine]], document: Document
) -> None:
    """Refuse a stage that reads a field which can never reach it. `stages` is in flow order."""
    fields_of: dict[str | None, Collection[str]] = {None: ("text",)}  # None is the request itself.
    for name, stage in stages.items():
        key: Key = ("stages", name)
        try:
            fields_of[name] = engines[name].declare(stage)
        except ConfigError as error:
            raise document.error(key, str(error)) from error
        if stage.output is not None:
            required = _REQUIRED_FIELDS[stage.output]
            giver = f"the engine {stage.engine}"
            _require(document, (*key, "output"), required, fields_of[name], giver)
        source = stage.input.source
        if source is not None and stages[source].output == "transcript":
            giver = f"the stage {source}"
            _require(document, _source_key(name), ["messages"], fields_of[source], giver)
        _check_input(name, stage, engines[name], fields_of[source], document)


def _check_input(
    name: str, stage: Stage, engine: type[Engine], offered: Collection[str], document: Document
) -> None:
    """Check the chain from the fields that a stage is `offered`, through its processor, to it."""
    key: Key = ("stages", name, "input")
    source = "the request"
    if stage.input.source is not None:
        source = f"the stage {stage.input.source}"
    if stage.input.processor is None:
        if stage.input.processor_args:
            raise document.error((*key, "processor_args"), "there is no processor to take them")
        if stage.input.source is not None:
            _require(document, _source_key(name), engine.inputs, offered, source)
        return

    try:
        declaration = declaration_of(load_processor(stage.input.processor))
    except ConfigError as error:
        raise document.error((*key, "processor"), str(error)) from error
    _require(document, (*key, "processor"), declaration.needs or (), offered, source)
    if declaration.gives is not None:
        engine_key = ("stages", name, "engine")
        _require(document, engine_key, engine.inputs, declaration.gives, "its processor")
    validate(declaration.args, stage.input.processor_args, document, (*key, "processor_args"))


def _require(
    document: Document, key: Key, needed: Iterable[str], offered: Collection[str], giver: str
) -> None:
    for field in needed:
        if field not in offered:
            message = f"needs the field {field!r}, which {giver} does not declare"
            raise document.error(key, f"{message}. {suggest(field, offered)}")
