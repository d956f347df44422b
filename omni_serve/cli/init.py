"""`omni-serve init`: a shipped pipeline, copied here with its comments."""

import argparse
from pathlib import Path

from omni_serve.errors import ConfigError
from omni_serve.files import atomic_write, explain_write_errors
from omni_serve.pipeline.layers import locate, shipped_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", default="default", choices=shipped_names())


def main(args: argparse.Namespace) -> int:
    source = locate(args.name, Path.cwd())
    target = Path(source.name)
    if target.exists():
        raise ConfigError(f"{target} is already here. Move it away to get a fresh copy")
    with explain_write_errors(target), atomic_write(target) as file:
        file.write(source.read_bytes())
    print(f"Read {source}\nWrote {target}. Edit it, then: omni-serve check --config {target}")
    return 0
