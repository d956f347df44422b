"""Checks that the stages fit together, from their declarations alone: no model is loaded."""

import re
from collections.abc import Collection, Iterable

from omni_serve.config.schema import Stage
from omni_serve.engines import BUILT_IN, Engine
from omni_serve.engines.processor import declaration_of
from omni_serve.errors import ConfigError
from omni_serve.pipeline.document import Document, Key, nearest
from omni_serve.pipeline.plugins import load_engine, load_processor
from omni_serve.pipeline.validation import validate

SETTINGS = (
    *("model", "devices", "dtype", "sampling", "max_batch_tokens"),
    *("system_prompt", "chat_template_kwargs"),
)
"""The keys that mean something only to the engines that list them in `settings`."""

_OUTPUT_FIELDS = {"text": ("text",), "audio": ("audio", "sample_rate"), "transcript": ("segments",)}


def flow_order(stages: dict[str, Stage], document: Document) -> list[str]:
    """The stages' names, each after its source. Refuses a graph that cannot work."""
    for name, stage in stages.items():
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name):
            raise document.error(("stages", name), "a stage's name takes letters, digits, _ and -")
        source = stage.input.source
        if source is not None and source not in stages:
            hint = nearest(source, (other for other in stages if other != name))
            raise document.error(_from(name), f"there is no stage {source!r}. {hint}")

    paths = {name: _path_to(name, stages, document) for name in stages}
    places = {name: place for place, name in enumerate(stages)}
    order = sorted(stages, key=lambda name: [places[step] for step in paths[name]])
    outputs: dict[str, str] = {}
    for name in order:
        kind = stages[name].output
        if kind == "transcript" and stages[name].input.source is not None:
            raise document.error(_from(name), "a listener hears the request, not another stage")
        if kind in ("text", "transcript") and outputs.setdefault(kind, name) != name:
            message = f"only one stage may give {kind}, and {outputs[kind]} does"
            raise document.error(("stages", name, "output"), message)
    useful = {step for name in order if stages[name].output for step in paths[name]}
    for name in reversed(order):
        if name not in useful:
            message = "leads to no output. Give it `output: text` or `output: audio`, or remove it"
            raise document.error(("stages", name), message)
    return order


def _from(name: str) -> Key:
    return ("stages", name, "input", "from")


def _path_to(name: str, stages: dict[str, Stage], document: Document) -> list[str]:
    path = [name]
    while (source := stages[path[0]].input.source) is not None:
        if source in path:
            cycle = [source, *path[: path.index(source) + 1]]
            last = max(cycle, key=lambda step: document.origin(_from(step)).layer)
            raise document.error(_from(last), f"the stages form a cycle: {' -> '.join(cycle)}")
        path.insert(0, source)
    return path


def checked_engine(name: str, stage: Stage, document: Document) -> type[Engine]:
    """The stage's engine, if it honours everything that the stage sets."""
    at: Key = ("stages", name)
    if ":" not in stage.engine and stage.engine not in BUILT_IN:
        hint = f"{nearest(stage.engine, BUILT_IN)} Your own is module:Class or file.py:Class"
        raise document.error((*at, "engine"), f"{stage.engine!r} is not built in. {hint}")
    try:
        engine = load_engine(stage.engine)
    except ConfigError as error:
        raise document.error((*at, "engine"), str(error)) from error
    for key in SETTINGS:
        if key not in engine.settings and getattr(stage, key) != Stage.model_fields[key].default:
            message = f"the engine {stage.engine} does not use it. Remove it, or set it to null"
            raise document.error((*at, key), message)
    if stage.replica_devices and "devices" not in engine.settings:
        raise document.error((*at, "replica_devices"), f"the engine {stage.engine} takes no device")
    if stage.dtype != "auto" and stage.dtype not in engine.dtypes:
        message = f"the engine {stage.engine} runs in {', '.join(engine.dtypes)}, not {stage.dtype}"
        raise document.error((*at, "dtype"), message)
    validate(engine.Args, stage.engine_args, document, (*at, "engine_args"))
    return engine


def check_fields(
    stages: dict[str, Stage], engines: dict[str, type[Engine]], document: Document
) -> None:
    """Refuses a stage that reads a field which can never reach it. `stages` is in flow order."""
    declared: dict[str | None, Collection[str]] = {None: ("text",)}
    for name, stage in stages.items():
        at: Key = ("stages", name)
        try:
            declared[name] = engines[name].declare(stage)
        except ConfigError as error:
            raise document.error(at, str(error)) from error
        if stage.output is not None:
            needs = _OUTPUT_FIELDS[stage.output]
            _require(document, (*at, "output"), needs, declared[name], f"the engine {stage.engine}")
        source = stage.input.source
        if source is not None and stages[source].output == "transcript":
            _require(document, _from(name), ["messages"], declared[source], f"the stage {source}")
        _check_input(name, stage, engines[name], declared[source], document)


def _check_input(
    name: str, stage: Stage, engine: type[Engine], offered: Collection[str], document: Document
) -> None:
    at: Key = ("stages", name, "input")
    source = "the request" if stage.input.source is None else f"the stage {stage.input.source}"
    if stage.input.processor is None:
        if stage.input.processor_args:
            raise document.error((*at, "processor_args"), "there is no processor to take them")
        if stage.input.source is not None:
            _require(document, _from(name), engine.inputs, offered, source)
        return
    try:
        declaration = declaration_of(load_processor(stage.input.processor))
    except ConfigError as error:
        raise document.error((*at, "processor"), str(error)) from error
    _require(document, (*at, "processor"), declaration.needs or (), offered, source)
    if declaration.gives is not None:
        _require(
            document, ("stages", name, "engine"), engine.inputs, declaration.gives, "its processor"
        )
    validate(declaration.args, stage.input.processor_args, document, (*at, "processor_args"))


def _require(
    document: Document, at: Key, needs: Iterable[str], offered: Collection[str], giver: str
) -> None:
    for field in needs:
        if field not in offered:
            message = f"needs the field {field!r}, which {giver} does not declare"
            raise document.error(at, f"{message}. {nearest(field, offered)}")
