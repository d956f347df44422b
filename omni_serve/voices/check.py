"""Finds the voices of a pipeline's YAML that cannot exist, with no download."""

from collections.abc import Sequence

from omni_serve.config.schema import Pipeline
from omni_serve.pipeline.routes import Branch
from omni_serve.voices.registry import VoiceRegistry


def leave_out_impossible(
    voices: VoiceRegistry, pipeline: Pipeline, branches: Sequence[Branch]
) -> None:
    voices.drop_impossible(branches)
