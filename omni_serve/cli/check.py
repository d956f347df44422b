"""`omni-serve check`: the effective configuration, as YAML that can be saved and used."""

import argparse
from typing import Any

from omni_serve.cli.pipeline_flags import load_from, provenance
from omni_serve.config.schema import Pipeline, Stage
from omni_serve.engines.processor import declaration_of
from omni_serve.pipeline.document import dump
from omni_serve.pipeline.plugins import load_engine, load_processor
from omni_serve.pipeline.routes import Routes
from omni_serve.pipeline.wiring import SETTINGS
from omni_serve.voices.registry import VoiceRegistry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has only the flags that choose a pipeline."""


def main(args: argparse.Namespace) -> int:
    loaded = load_from(args)
    pipeline = loaded.pipeline
    for line in [*provenance(loaded).splitlines(), "", *_graph(pipeline), *_branches(pipeline), ""]:
        print(f"# {line}".rstrip())
    print(dump(_effective(pipeline)), end="")
    return 0


def _graph(pipeline: Pipeline) -> list[str]:
    lines, tasks = [], pipeline.tasks
    for name, stage in pipeline.stages.items():
        entries = {"(prompt)": [tasks.chat], "(audio)": [tasks.transcribe], "(text)": tasks.speak}
        sources = [kind for kind, names in entries.items() if name in (names or ())]
        line = f"{' or '.join(filter(None, [*sources, stage.input.source]))} -> {name}"
        if stage.output:
            line += f" -> ({stage.output})"
        fields = ", ".join(load_engine(stage.engine).declare(stage))
        lines.append((line, fields))
    width = max(36, *(len(line) for line, _ in lines))
    return [f"  {line:<{width}} gives {fields}" for line, fields in lines]


def _branches(pipeline: Pipeline) -> list[str]:
    branches = Routes(pipeline).branches
    voices, lines = VoiceRegistry(pipeline, branches), [""]
    voices.drop_impossible(branches)
    for branch in branches:
        engines = (load_engine(pipeline.stages[name].engine) for name in branch.stages)
        names = [*voices.names, *(name for engine in engines for name in engine.abilities.voices)]
        own = [name for name in dict.fromkeys(names) if voices.locate(name)[0] == branch]
        named = ", ".join(name for name in own if name != f"{branch.name}:")
        default = " (the default)" * (voices.locate(None)[0] == branch)
        lines += [
            f"  branch {' -> '.join(branch.stages)}{default}",
            f"    voices: {named or 'its own'}",
        ]
    return lines if len(branches) > 1 else []


def _effective(pipeline: Pipeline) -> dict[str, Any]:
    # The top-level model has gone into its stage.
    data = pipeline.model_dump(exclude={"model", "stages"}, exclude_none=True)
    stages = {name: _stage(stage, pipeline) for name, stage in pipeline.stages.items()}
    return {"stages": stages} | {key: value for key, value in data.items() if value != {}}


def _stage(stage: Stage, pipeline: Pipeline) -> dict[str, Any]:
    engine = load_engine(stage.engine)
    unused = set(SETTINGS) - engine.settings
    source = pipeline.stages.get(stage.input.source or "")
    if engine.model_from_source and source is not None and source.model == stage.model:
        unused.add("model")  # so that --model still reaches this stage in the saved file
    data = stage.model_dump(by_alias=True, exclude=unused, exclude_none=True)
    data["engine_args"] = engine.Args.model_validate(stage.engine_args).model_dump(by_alias=True)
    if stage.input.processor is not None:
        schema = declaration_of(load_processor(stage.input.processor)).args
        args = schema.model_validate(stage.input.processor_args)
        data["input"]["processor_args"] = args.model_dump(by_alias=True)
    data["input"] = {key: value for key, value in data["input"].items() if value != {}}
    return {key: value for key, value in data.items() if value != {}}
