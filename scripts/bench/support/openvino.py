"""Prepares OpenVINO GenAI, a peer that runs in an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

PRECISIONS = ("auto", "f32")
"""With int8 weights, its own choice is bfloat16 where the CPU has that, which may be the slower."""


def environment() -> dict[str, str]:
    """The variables for a peer's process. OpenVINO's tools send no usage statistics in CI."""
    return os.environ | {"CI": "true"}


def export(venv: Path, model: str) -> Path:
    """Return the folder of `model` with int8 weights, which is kept in OpenVINO's environment."""
    folder = venv / "models" / model
    if not folder.is_dir():
        partial = folder.with_name(f"{folder.name}.partial")
        command = [str(venv / "bin" / "optimum-cli"), "export", "openvino", "--model", model]
        command += ["--weight-format", "int8", str(partial)]
        subprocess.run(command, env=environment(), stdout=sys.stderr, check=True)
        partial.rename(folder)
    return folder
