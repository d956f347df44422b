"""The flags that choose a pipeline, which most commands share."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from omni_serve.config.schema import Limits, Pipeline
from omni_serve.errors import ConfigError
from omni_serve.pipeline.document import Origin, parse
from omni_serve.pipeline.layers import shipped_names
from omni_serve.pipeline.loader import LoadedPipeline, load

_OWN_INPUT_LIMITS = {
    "max_text_chars": 100_000_000,
    "max_transcription_bytes": 1 << 40,
    "slow_client_seconds": 365 * 86_400.0,
}


def add_arguments(parser: argparse.ArgumentParser, starts_stages: bool) -> None:
    group = parser.add_argument_group("pipeline")
    file_flags = group.add_mutually_exclusive_group()
    file_flags.add_argument(
        "--config",
        metavar="NAME|PATH",
        help="Use this .yaml or .yml file, or this shipped pipeline: "
        f"{', '.join(shipped_names())}. The default is `default`, and for `transcribe` "
        "it is `voice`.",
    )
    file_flags.add_argument(
        "--stage-configs-path",
        type=Path,
        metavar="PATH",
        help="Use this YAML file, in either of vLLM-Omni's formats or ours, in place of --config.",
    )
    group.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="Change one key of the pipeline, such as thinker.sampling.max_tokens=48. The value is "
        "YAML, and a stage's keys need no `stages.` before them. Repeat the flag for more keys; "
        "`omni-serve check --keys` lists them all.",
    )
    group.add_argument(
        "--model",
        metavar="ID|DIR",
        help="Load this Hugging Face id or folder in the stage that writes text, or else in the "
        "first stage. Stages that share that stage's checkpoint follow it. For `transcribe`, it is "
        "the ASR model.",
    )
    group.add_argument(
        "--voices-dir",
        metavar="DIR",
        help="Offer the stored voices in this folder. A server then also accepts uploads into it.",
    )
    if starts_stages:
        group.add_argument(
            "-v",
            "--verbose",
            action="store_true",
            help="Log each stage's batches, and the messages of exceptions, which may quote what "
            "users wrote.",
        )
        group.add_argument(
            "--trace",
            type=Path,
            metavar="FILE",
            help="Write a timeline of every step and request, which Perfetto opens. It replaces an "
            "earlier trace in FILE, and refuses to replace any other file.",
        )


def load_from(args: argparse.Namespace, shipped_folder: Path | None = None) -> LoadedPipeline:
    """Load the pipeline that the flags choose. For `shipped_folder`, see `loader.load`."""
    # `my_module:Engine` may be in the current folder. That goes last, where it can hide nothing.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    config = args.stage_configs_path or args.config
    if config is None:
        config = "default"
    overrides = parse_overrides(args.set)
    if args.voices_dir is not None:
        overrides["voices_dir"] = args.voices_dir
    return load(config, model=args.model, overrides=overrides, shipped_folder=shipped_folder)


def without_client_limits(pipeline: Pipeline) -> Pipeline:
    """Lift the default limits that guard a server from its clients, for a command's own input."""
    lifted = {
        name: value
        for name, value in _OWN_INPUT_LIMITS.items()
        if getattr(pipeline.limits, name) == Limits.model_fields[name].default
    }
    return pipeline.model_copy(update={"limits": pipeline.limits.model_copy(update=lifted)})


def parse_overrides(items: list[str]) -> dict[str, Any]:
    """Parse the values of `--set` into overrides, in the order in which they apply."""
    overrides: dict[str, Any] = {}
    for item in items:
        key, equals, text = item.partition("=")
        key = key.strip()
        if not key or not equals:
            raise ConfigError(f"--set takes KEY=VALUE, not {item!r}")
        overrides.pop(key, None)  # A repeated key takes the later place.
        overrides[key] = parse(text, Origin(f"--set {key}", Path.cwd())).data
    return overrides
