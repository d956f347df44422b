"""Creates stage processes, either when they are needed or ahead of time as spares.

Importing is much of a stage's start. A command can therefore start spare processes before it has
read its pipeline, and they import while it does. For that, this module must import little itself.
"""

import os
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from omni_serve.runtime.cores import usable_cores

DEFAULT_ENVIRONMENT = {
    # Stages share the cores, so a thread that waits must sleep and not spin.
    "OMP_WAIT_POLICY": "PASSIVE",
    "GOMP_SPINCOUNT": "2000",
    "KMP_BLOCKTIME": "0",
    # These libraries would start threads of their own, outside the stage's share of the cores.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # glibc would otherwise keep a pool of freed memory for each thread.
    "MALLOC_ARENA_MAX": "2",
}
SPARE_IMPORTS = (("omni_serve.engines.reading", "omni_serve.text.english", "onnxruntime"), ())
"""What each spare imports besides the runtime. Reading aloud takes two stages, and the first is the
talker, which is the slower to load."""
SLOT_MESSAGE = struct.Struct("<II")
"""A process's first bytes from the front: its slot in the slack table, and the number of cores.
The table's descriptor travels with them."""


class StageCommand(NamedTuple):
    """All that is fixed once a process has started. Stages with equal commands can swap them."""

    python: str
    paths: list[str]
    environment: dict[str, str]


class Child(NamedTuple):
    """A stage process that has not yet been told which stage it is."""

    command: StageCommand
    process: subprocess.Popen[bytes]
    socket: socket.socket
    parent_pipe: int
    """Nothing is written to this pipe. The process kills itself when this end closes."""

    def discard(self) -> None:
        self.process.kill()
        self.process.wait()
        self.socket.close()
        os.close(self.parent_pipe)


_spares: list[Child] = []


def import_paths(python: str | None) -> list[str]:
    """Where a stage looks for a user's modules. `python` is the stage's own, if it has one."""
    paths = sys.path
    if python:  # Another Python keeps to its own libraries, and gets the script's folder.
        paths = sys.path[:1]
    return [*map(os.path.abspath, paths), os.getcwd()]


def stage_command(
    cores: int, python: str | None, env: Mapping[str, str], extra_paths: Sequence[str]
) -> StageCommand:
    """The command of a stage that has its own `python`, if any, and its own variables `env`."""
    environment = {**DEFAULT_ENVIRONMENT, "OMP_NUM_THREADS": str(cores), **os.environ, **env}
    root = Path(__file__).parents[3]
    if (root / "pyproject.toml").is_file():  # This is a clone, which may not be installed.
        python_path = [str(root)]
        if environment.get("PYTHONPATH"):
            python_path.append(environment["PYTHONPATH"])
        environment["PYTHONPATH"] = os.pathsep.join(python_path)
    paths = dict.fromkeys([*import_paths(python), *extra_paths])
    return StageCommand(python or sys.executable, list(paths), environment)


def spawn(command: StageCommand, name: str) -> Child:
    """Return a spare process that was started with the same command, or else a new one."""
    for spare in _spares:
        if spare.command == command:
            _spares.remove(spare)
            return spare
    return _start(command, name)


@contextmanager
def spare_processes() -> Iterator[None]:
    """Start processes for `spawn` to hand to stages that set no `python`, `env` or `threads`."""
    cores = usable_cores()
    command = stage_command(cores, python=None, env={}, extra_paths=())
    try:
        if cores > 1:  # On one core, nothing would overlap.
            for modules in SPARE_IMPORTS:
                _spares.append(_start(command, "stage", modules))
        yield
    finally:
        discard_spares()


def discard_spares() -> None:
    """End the spare processes that no stage has taken."""
    while _spares:
        _spares.pop().discard()


def _start(command: StageCommand, name: str, modules: Sequence[str] = ()) -> Child:
    front_socket, stage_socket = socket.socketpair()
    pipe_reader, pipe_writer = os.pipe()
    arguments = [
        command.python,
        "-P",  # A file in the current folder must not hide a library.
        "-m",
        "omni_serve.runtime.stage",
        f"--socket={stage_socket.fileno()}",
        f"--parent-pipe={pipe_reader}",
    ]
    arguments += [f"--path={path}" for path in command.paths]
    arguments += [f"--preload={module}" for module in modules]
    arguments += ["--", name]
    try:
        process = subprocess.Popen(
            arguments,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=2,  # The front's standard output may be someone's data.
            pass_fds=(stage_socket.fileno(), pipe_reader),
            start_new_session=True,  # Ctrl-C is for the front process to handle.
        )
    except Exception:
        front_socket.close()
        os.close(pipe_writer)
        raise
    finally:
        stage_socket.close()
        os.close(pipe_reader)
    return Child(command, process, front_socket, pipe_writer)
