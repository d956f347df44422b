"""Calls peer/run_qwen_tts.py, which needs an environment of its own."""

import os
import pickle
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
PYTHON = Path(os.environ.get("QWEN_TTS_PYTHON") or _HERE.parents[2] / ".venv-qwen-tts/bin/python")


@contextmanager
def qwen_tts() -> Iterator[Callable[..., Any]]:
    """A function that takes the name of one of that file's, and its arguments."""
    command = [PYTHON, _HERE / "peer/run_qwen_tts.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(name: str, *args: Any, **options: Any) -> Any:
            assert process.stdin and process.stdout
            pickle.dump((name, args, options), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield call
