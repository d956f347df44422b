"""The flags that choose a pipeline, shared by `run`, `serve`, `download` and `check`."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from omni_serve.errors import ConfigError
from omni_serve.pipeline.document import Origin, parse
from omni_serve.pipeline.layers import shipped_names
from omni_serve.pipeline.loader import Loaded, load


def add_arguments(parser: argparse.ArgumentParser, starts: bool) -> None:
    group = parser.add_argument_group("pipeline")
    which = group.add_mutually_exclusive_group()
    which.add_argument(
        "--config",
        metavar="NAME|PATH",
        help=f"a .yaml file, or one of: {', '.join(shipped_names())}",
    )
    which.add_argument(
        "--stage-configs-path",
        type=Path,
        metavar="PATH",
        help="a YAML file in either of vLLM-Omni's formats, or in ours",
    )
    group.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change one key, such as thinker.sampling.max_tokens=48; the value is YAML",
    )
    group.add_argument(
        "--model", help="a hub id or a folder: the checkpoint, or a cascade's thinker"
    )
    group.add_argument(
        "--voices-dir", metavar="DIR", help="the folder of stored voices, which allows uploads"
    )
    if starts:
        group.add_argument("-v", "--verbose", action="store_true", help="log every stage's batches")
        group.add_argument(
            "--trace", type=Path, metavar="FILE", help="write a timeline that Perfetto opens"
        )


def load_from(args: argparse.Namespace, shipped_folder: Path | None = None) -> Loaded:
    # `my_module:Engine` may live in the current folder. It goes last, where it can hide nothing.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    config = args.stage_configs_path or ("default" if args.config is None else args.config)
    overrides = parse_overrides(args.set)
    if args.voices_dir is not None:
        overrides["voices_dir"] = args.voices_dir
    return load(config, model=args.model, overrides=overrides, shipped_folder=shipped_folder)


def parse_overrides(items: list[str]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for item in items:
        key, equals, text = item.partition("=")
        if not (key := key.strip()) or not equals:
            raise ConfigError(f"--set takes KEY=VALUE, not {item!r}")
        overrides.pop(key, None)  # a repeated key takes the later place
        overrides[key] = parse(text, Origin(f"--set {key}", Path.cwd())).data
    return overrides


def provenance(loaded: Loaded) -> str:
    return "Read " + ", which extends ".join(map(str, loaded.files))
