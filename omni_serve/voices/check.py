"""Finds the voices of a pipeline's YAML that cannot exist, with no download."""

import logging
import os
from collections.abc import Sequence

from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError
from omni_serve.pipeline.plugins import load_engine
from omni_serve.pipeline.routes import Branch
from omni_serve.voices.registry import VoiceRegistry, spelt_as
from omni_serve.voices.request import File, VoiceRequest

log = logging.getLogger("omni_serve")


def leave_out_impossible(
    voices: VoiceRegistry, pipeline: Pipeline, branches: Sequence[Branch]
) -> None:
    """Only `branches` will run. Once the engines have loaded, another call can tell more."""
    if flaw := _flaw(None, voices, pipeline, branches):
        raise ConfigError(f"voice: {flaw}")
    flawed: dict[str, list[str]] = {}
    for name, target in pipeline.voices.items():
        if name not in voices.left_out and (flaw := _flaw(name, voices, pipeline, branches)):
            flawed.setdefault(flaw, []).append(name)
            voices.left_out.add(name)
            if target and target not in pipeline.voices:
                voices.left_out.add(target)
    for flaw, names in flawed.items():
        log.warning("voices: %s left out: %s", ", ".join(names), flaw)


def _flaw(
    name: str | None, voices: VoiceRegistry, pipeline: Pipeline, branches: Sequence[Branch]
) -> str | None:
    choice = voices.resolve(VoiceRequest(name=name))
    able = [branch for branch in branches if choice.branch in (None, branch)]
    if able and isinstance(file := choice.source, File) and not os.path.isfile(file.path):
        return f"the voice's file {file.path} does not exist"
    if choice.kind or not choice.name:
        return None
    refusals = [_refusal(choice.name, branch, voices, pipeline) for branch in able]
    return "; ".join(map(str, refusals)) if all(refusals) else None


def _refusal(voice: str, branch: Branch, voices: VoiceRegistry, pipeline: Pipeline) -> str | None:
    if voices.is_outside(branch):  # it may know voices that it never declared
        return None
    able = voices.abilities(branch)
    if able.voices and not able.open_voices and spelt_as(voice, able.voices) not in able.voices:
        return f"unknown voice {voice!r}; the model has {', '.join(able.voices)}"
    if pipeline.launcher == "ray":  # the files may be on other machines
        return None
    try:
        for stage in (pipeline.stages[name] for name in branch.stages):
            load_engine(stage.engine).check_voice(stage, voice)
    except ConfigError as error:
        return str(error)
    return None
