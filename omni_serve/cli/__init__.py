"""The `omni-serve` command. Errors become exit statuses here."""

import argparse
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from omni_serve.cli import pipeline_flags
from omni_serve.errors import ConfigError, InvalidRequest, OmniError

_COMMANDS = {
    "run": "turn a file of prompts into text and audio, or a document into an audiobook",
    "serve": "serve the pipeline over OpenAI's HTTP routes",
    "check": "check a pipeline and print what it amounts to, without loading a model",
    "download": "fetch and prepare every model and voice, to run with no network afterwards",
    "init": "write a shipped pipeline's commented YAML here, to edit",
    "bench": "measure first audio and stalls of any OpenAI-compatible server",
}
_STARTING = ("run", "serve", "download")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # `check > file` must not depend on the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        status = _dispatch(argv)
        sys.stdout.flush()
        return status
    except OmniError as error:
        print(f"omni-serve: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError | InvalidRequest) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # `| head`; without the redirection Python complains again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _dispatch(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="omni-serve", description="Serves models that speak.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('omni-serve')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        # An abbreviated flag would stop working the day that another begins the same way.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:  # only the chosen command pays for its imports
            module = importlib.import_module(f"omni_serve.cli.{name}")
            module.add_arguments(command)
            if name in (*_STARTING, "check"):
                pipeline_flags.add_arguments(command, starts=name in _STARTING)
    args = parser.parse_args(argv)

    time = "%(asctime)s " if args.command == "serve" else ""
    logging.basicConfig(format=f"{time}%(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
    verbose = getattr(args, "verbose", False)
    logging.getLogger("omni_serve").setLevel(logging.INFO if verbose else logging.WARNING)
    if args.command not in _STARTING:
        return module.main(args)
    loaded = pipeline_flags.load_from(args)
    print(pipeline_flags.provenance(loaded), file=sys.stderr, flush=True)
    return module.main(args, loaded.pipeline)
