"""The `omni-serve` command. Each subcommand is a module here, and errors become exit statuses."""

import argparse
import gc
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from omni_serve.errors import ConfigError, InvalidRequest, OmniError
from omni_serve.runtime.imports import without_garbage_collection
from omni_serve.runtime.launch.spawn import spare_processes
from omni_serve.runtime.logs import capture_library_logs, configure_logging
from omni_serve.version import VERSION

_server_log = logging.getLogger("omni_serve.server")

_COMMANDS = {
    "say": "Read a text aloud, to the sound device or into a file.",
    "transcribe": "Turn audio or video files into text or subtitles.",
    "voices": "List the voices, with their languages.",
    "run": "Turn a file of prompts into text and audio, or a document into an audiobook.",
    "serve": "Serve the pipeline over OpenAI's HTTP routes.",
    "check": "Check a pipeline and print it, or list the YAML keys, without loading a model.",
    "download": "Fetch and prepare every model and voice, to run with no network afterwards.",
    "init": "Write a shipped pipeline's commented YAML into this folder, to edit.",
    "bench": "Measure the first audio and the stalls of any OpenAI-compatible server.",
}
_EVERYDAY_COMMANDS = ("say", "transcribe", "voices")
"""These say nothing unless something is wrong or slow."""
_COMMANDS_THAT_START_STAGES = (*_EVERYDAY_COMMANDS, "run", "serve", "download")
_EPILOG = """\
`omni-serve COMMAND --help` explains a command's flags, and `omni-serve check --keys`
explains the keys of a pipeline's YAML.

exit status:
  0         All is done. A reply that was cut at its token limit is done, with a warning,
            and so is a take in which --verify still finds a fault.
  1         Some prompts or requests failed, a recording is damaged, or the command could
            not go on, as when the disk is full or a stage is gone for good.
  2         The flags, the pipeline or an input file are wrong.
  130, 143  Ctrl-C or SIGTERM stopped the command before it had finished.
  141       The reader of standard output went away, as `head` does.
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Without `argv`, it is this process's own."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # `check > file` must not depend on the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        if argv is None:
            status = _run_as_process(sys.argv[1:])
        else:
            status = _run_command(argv)
        sys.stdout.flush()
        return status
    except OmniError as error:
        print(f"omni-serve: error: {error}", file=sys.stderr)
        if isinstance(error, ConfigError | InvalidRequest):
            return 2
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Without this redirection, Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _run_as_process(argv: list[str]) -> int:
    """Run a command that has the process to itself. A short `run` is mostly start-up and exit."""
    if argv[:1] not in (["run"], ["say"]) or "--phonemes" in argv:
        return _run_command(argv)
    # Otherwise importing NumPy starts threads that spin on the cores that the stages need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with spare_processes():
        with without_garbage_collection():
            _import_command(argv[0])
        status = _run_command(argv)
    gc.freeze()  # The collections at exit would walk every object.
    return status


def _run_command(argv: Sequence[str]) -> int:
    from omni_serve.cli import pipeline_flags

    args = _build_parser(argv).parse_args(argv)
    _configure_logging(args)
    command = _import_command(args.command)
    if args.command not in _COMMANDS_THAT_START_STAGES:
        return command.main(args)
    if hasattr(command, "choose_pipeline"):
        command.choose_pipeline(args)
    loaded = pipeline_flags.load_from(args)
    if args.command == "serve":
        _server_log.info("%s", loaded.describe_files())
    elif args.verbose or args.command not in _EVERYDAY_COMMANDS:
        print(loaded.describe_files(), file=sys.stderr, flush=True)
    try:
        return command.main(args, loaded.pipeline)
    except (ConfigError, InvalidRequest) as error:
        voice = getattr(args, "voice", None)
        if not voice or repr(voice) not in str(error):
            raise
        from omni_serve.cli.families import advice_for_voice

        advice = advice_for_voice(loaded.pipeline, voice)
        if advice is None:
            raise
        raise ConfigError(f"{error}. {advice}") from error


def _build_parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    """Build a parser with the flags of the chosen command only, so that no other is imported."""
    from omni_serve.cli import pipeline_flags

    parser = argparse.ArgumentParser(
        prog="omni-serve",
        description="Serves models that speak.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        # An abbreviated flag would stop working on the day that another begins in the same way.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name not in argv[:1]:
            continue
        _import_command(name).add_arguments(command)
        starts_stages = name in _COMMANDS_THAT_START_STAGES
        if starts_stages or name == "check":
            pipeline_flags.add_arguments(command, starts_stages)
    return parser


def _import_command(name: str) -> ModuleType:
    return importlib.import_module(f"omni_serve.cli.{name}")


def _configure_logging(args: argparse.Namespace) -> None:
    level = logging.WARNING
    if getattr(args, "verbose", False):
        level = logging.INFO
    is_server = args.command == "serve"
    configure_logging(level, timestamps=is_server)
    if is_server:
        _server_log.setLevel(logging.INFO)  # The log of requests is on without -v.
        capture_library_logs()  # The server itself downloads the models that detect turns.
