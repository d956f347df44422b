"""`omni-serve check`: prints a pipeline's effective configuration, or the reference of its keys."""

import argparse

from omni_serve.cli.pipeline_flags import load_from
from omni_serve.pipeline.reference import key_reference
from omni_serve.runtime.observe.describe import describe_pipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Check a pipeline without loading a model, and print it with every default filled in, as "
        "YAML that can be saved and given to --config. Secrets are left out."
    )
    parser.add_argument(
        "--keys",
        action="store_true",
        help="Print every YAML key with its type, default and meaning instead, including the "
        "engine_args and processor_args of the chosen pipeline's stages.",
    )


def main(args: argparse.Namespace) -> int:
    loaded = load_from(args)
    if args.keys:
        print(key_reference(loaded.pipeline), end="")
    else:
        print(describe_pipeline(loaded), end="")
    return 0
