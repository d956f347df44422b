"""Finds the shipped pipeline that has a voice, for a user who has named only the voice."""

from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError
from omni_serve.pipeline.layers import shipped_names
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.pipeline.plugins import load_engine
from omni_serve.voices.store import store_at

_CHECKPOINT_VOICES = {
    "--config qwen3-tts --model Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice": (
        "aiden dylan eric ono_anna ryan serena sohee uncle_fu vivian"
    ),
    "--config qwen3-omni": "chelsie ethan",
}
"""Voices that only a checkpoint lists, by the flags that load it. None is loaded unasked."""


def has_voice(pipeline: Pipeline, voice: str) -> bool:
    """Whether the name is one of the YAML's or the store's, or is meant for one of the engines."""
    if voice in pipeline.voices or voice.partition(":")[0] in pipeline.stages:
        return True
    if pipeline.voices_dir and store_at(pipeline.voices_dir).find(voice):
        return True
    stages = pipeline.stages.values()
    return any(load_engine(stage.engine).has_voice(stage, voice) for stage in stages)


def shipped_pipeline_with(voice: str, voices_dir: str | None = None) -> str | None:
    """The name of `default` if it has the voice, or else of the smallest pipeline that has."""
    if has_voice(load_pipeline("default", overrides={"voices_dir": voices_dir}), voice):
        return "default"
    num_stages = {}
    for name in shipped_names():
        try:
            pipeline = load_pipeline(name)
        except ConfigError:
            continue  # It needs an extra that is not installed, so it could not speak either.
        if has_voice(pipeline, voice):
            num_stages[name] = len(pipeline.stages)
    return min(num_stages, key=num_stages.__getitem__, default=None)


def advice_for_voice(pipeline: Pipeline, voice: str) -> str | None:
    """Which flags would give a voice that this pipeline lacks, if any would."""
    if has_voice(pipeline, voice):
        return None
    name = shipped_pipeline_with(voice)
    if name:
        return f"For the voice {voice}, use --config {name}"
    for flags, voices in _CHECKPOINT_VOICES.items():
        if voice.lower() in voices.split():
            return f"For the voice {voice}, use {flags}"
    return "`omni-serve voices` lists the voices"
