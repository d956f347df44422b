"""`omni-serve init`: copies a shipped pipeline, with its comments, into the current folder."""

import argparse
import os
from pathlib import Path

from omni_serve.errors import ConfigError
from omni_serve.files import atomic_write, explain_write_errors
from omni_serve.pipeline.layers import locate, shipped_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = shipped_names()
    parser.add_argument(
        "name",
        nargs="?",
        default="default",
        choices=names,
        metavar="NAME",
        help=f"The pipeline to write to NAME.yaml, which must not exist yet: {', '.join(names)}. "
        "The default is `default`.",
    )


def main(args: argparse.Namespace) -> int:
    source = locate(args.name, Path.cwd())
    target = Path(source.name)
    if os.path.lexists(target):  # A link is the user's too, even if what it points to is missing.
        raise ConfigError(f"{target} is already here. Move it away to get a fresh copy")
    with explain_write_errors(target), atomic_write(target) as file:
        file.write(source.read_bytes())
    print(f"Read {source}")
    print(f"Wrote {target}. Edit it, then: omni-serve check --config {target}")
    return 0
