"""Explains why torch cannot use an NVIDIA card that the machine has."""

import os
import shutil
import subprocess

import torch

_OLDEST_DRIVERS = {12: 525, 13: 580}
"""By CUDA's major version, the oldest NVIDIA driver that runs it."""
_ANSWER_SECONDS = 20


def why_unusable(index: int) -> str | None:
    """Name the card and what it needs. None if torch can use it, or if there is no card."""
    if torch.cuda.is_available():
        return _why_too_old(index)
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not shutil.which("nvidia-smi"):
        return None

    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
    except subprocess.TimeoutExpired:
        return "NVIDIA's driver is installed, but nvidia-smi does not answer"
    first_line = (answer.stdout or answer.stderr).strip().partition("\n")[0]
    if answer.returncode:
        return f"NVIDIA's driver does not work. nvidia-smi says: {first_line}"

    card, _, driver = first_line.rpartition(", ")
    cuda = torch.version.cuda
    if cuda is None:
        return (
            f"torch {torch.__version__} was built without CUDA, so it cannot use the {card}. "
            "Install a CUDA build of torch"
        )
    needed = _OLDEST_DRIVERS.get(int(cuda.partition(".")[0]), 0)
    branch = driver.partition(".")[0]
    if branch.isdecimal() and int(branch) < needed:
        return (
            f"the {card} has driver {driver}, and torch's CUDA {cuda} needs driver {needed} or "
            "newer. Update the driver, or install a build of torch for an older CUDA"
        )
    return (
        f"torch's CUDA {cuda} cannot use the {card} with driver {driver}. Check "
        "CUDA_VISIBLE_DEVICES, and that this user may open /dev/nvidia*"
    )


def _why_too_old(index: int) -> str | None:
    """torch calls a card available even if it has no kernels for it."""
    if torch.version.cuda is None or index >= torch.cuda.device_count():
        return None
    built_for = [int(name.split("_")[1].rstrip("af")) for name in torch.cuda.get_arch_list()]
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor >= min(built_for, default=0):
        return None
    return (
        f"the {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, and this "
        f"build of torch needs {min(built_for) / 10} or more. Install a build for an older CUDA"
    )
