"""Describes a pipeline for `omni-serve check`: its graph, its voices, and every effective key."""

import re
from typing import Any

from omni_serve.config.schema import Pipeline, Stage
from omni_serve.engines.processor import declaration_of
from omni_serve.pipeline.document import dump
from omni_serve.pipeline.loader import LoadedPipeline
from omni_serve.pipeline.plugins import load_engine, load_processor
from omni_serve.pipeline.routes import Routes
from omni_serve.pipeline.wiring import SETTINGS
from omni_serve.runtime.redaction import hide_secrets, is_secret_variable
from omni_serve.voices.registry import VoiceRegistry

_GRAPH_COLUMN_WIDTH = 36
_SECRET_ARGUMENT = re.compile(
    r"token|(.*_)?(api_?key|secret|secret_key|password|authorization|(access|api|auth|hf)_token)",
    re.IGNORECASE,
)
"""This is narrower than the rule for variables, since an `eos_token` is no secret."""


def describe_pipeline(loaded: LoadedPipeline) -> str:
    """Return YAML that can be saved and used as a pipeline, under a summary in comments.

    People paste it into bug reports and commit it, so secrets are left out, and a comment says so.
    """
    pipeline = loaded.pipeline
    keys = _effective_keys(pipeline)
    hidden = _remove_secret_variables(keys, pipeline) + _remove_secret_values(keys)

    comments = [*loaded.describe_files().splitlines(), "", *_graph_lines(pipeline), ""]
    branch_lines = _branch_lines(pipeline)
    if branch_lines:
        comments += [*branch_lines, ""]
    if hidden:
        comments.append("These secrets are hidden. To use a saved copy, supply them again:")
        comments += [f"  {path}" for path in hidden]
        comments.append("")
    header = "".join(f"# {line}".rstrip() + "\n" for line in comments)
    return header + dump(keys)


def _graph_lines(pipeline: Pipeline) -> list[str]:
    """A line for each stage: what feeds it, what it returns, and the fields that it gives."""
    tasks = pipeline.tasks
    rows = []
    for name, stage in pipeline.stages.items():
        sources = []
        if name == tasks.chat:
            sources.append("(prompt)")
        if name == tasks.transcribe:
            sources.append("(audio)")
        if name in (tasks.speak or ()):
            sources.append("(text)")
        if stage.input.source:
            sources.append(stage.input.source)
        edges = f"{' or '.join(sources)} -> {name}"
        if stage.output:
            edges += f" -> ({stage.output})"
        rows.append((edges, ", ".join(load_engine(stage.engine).declare(stage))))
    width = max(_GRAPH_COLUMN_WIDTH, *(len(edges) for edges, _ in rows))
    return [f"  {edges:<{width}} gives {fields}" for edges, fields in rows]


def _branch_lines(pipeline: Pipeline) -> list[str]:
    """Check the voices, and list those of each branch if there are several branches."""
    branches = Routes(pipeline).branches
    registry = VoiceRegistry(pipeline, branches)
    registry.drop_unusable_voices(branches)
    if len(branches) < 2:
        return []

    lines = []
    for branch in branches:
        names = list(registry.names)
        for stage in branch.stages:
            names += load_engine(pipeline.stages[stage].engine).abilities.voices
        own_names = []
        for name in dict.fromkeys(names):
            if name != f"{branch.name}:" and registry.locate(name)[0] == branch:
                own_names.append(name)
        title = f"  branch {' -> '.join(branch.stages)}"
        if registry.locate(None)[0] == branch:
            title += " (the default)"
        lines.append(title)
        lines.append(f"    voices: {', '.join(own_names) or 'its own'}")
    return lines


def _effective_keys(pipeline: Pipeline) -> dict[str, Any]:
    stages = {name: _stage_keys(stage, pipeline) for name, stage in pipeline.stages.items()}
    # The top-level `model` has gone into its stage.
    top_level = pipeline.model_dump(exclude={"model", "stages"}, exclude_none=True)
    return {"stages": stages} | _without_empty_mappings(top_level)


def _stage_keys(stage: Stage, pipeline: Pipeline) -> dict[str, Any]:
    """The keys that a stage's engine honours, with the defaults of all its arguments."""
    engine = load_engine(stage.engine)
    left_out = set(SETTINGS) - engine.settings
    source = pipeline.stages.get(stage.input.source or "")
    if engine.model_from_source and source is not None and source.model == stage.model:
        left_out.add("model")  # In a saved copy, `--model` must still reach this stage.
    keys = stage.model_dump(by_alias=True, exclude=left_out, exclude_none=True)
    for key in engine.sampling_from_model - stage.sampling.model_fields_set:
        del keys["sampling"][key]  # The schema's default would replace the model's in a saved copy.
    keys["engine_args"] = engine.Args.model_validate(stage.engine_args).model_dump(by_alias=True)
    if stage.input.processor is not None:
        schema = declaration_of(load_processor(stage.input.processor)).args
        args = schema.model_validate(stage.input.processor_args)
        keys["input"]["processor_args"] = args.model_dump(by_alias=True)
    keys["input"] = _without_empty_mappings(keys["input"])
    return _without_empty_mappings(keys)


def _without_empty_mappings(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value != {}}


def _remove_secret_variables(keys: dict[str, Any], pipeline: Pipeline) -> list[str]:
    """Remove secrets from each stage's `env`, so that a saved copy inherits the exported ones."""
    paths = []
    for name, stage in pipeline.stages.items():
        for variable, value in stage.env.items():
            if value and is_secret_variable(variable, stage):
                del keys["stages"][name]["env"][variable]
                paths.append(f"stages.{name}.env.{variable}")
    return paths


def _remove_secret_values(section: dict[str, Any], prefix: str = "") -> list[str]:
    """Remove arguments that are named as secrets and mask URLs' credentials. Return their paths."""
    paths = []
    for key, value in list(section.items()):
        path = f"{prefix}{key}"
        if isinstance(value, dict):
            # The keys of `pronunciations` are the user's words, and "password" may be one of them.
            if key != "pronunciations":
                paths += _remove_secret_values(value, f"{path}.")
        elif not isinstance(value, str) or not value:
            continue
        elif "_args." in prefix and _SECRET_ARGUMENT.fullmatch(str(key)):
            del section[key]
            paths.append(path)
        elif hide_secrets(value) != value:
            section[key] = hide_secrets(value)
            paths.append(path)
    return paths
