"""Runs Python on this x86 machine, or on one of the ARM machines of scripts/test_arm.sh."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

ROOT = Path(__file__).parents[2]
WITH_DOT_PRODUCTS = "cortex-a76"
WITHOUT_DOT_PRODUCTS = "cortex-a72"
ARM_CPUS = [WITH_DOT_PRODUCTS, WITHOUT_DOT_PRODUCTS]

needs_arm = pytest.mark.skipif("ARM_ROOT" not in os.environ, reason="run scripts/test_arm.sh")


def run_python(cpu, *arguments):
    """Returns what Python prints. `cpu` is "x86" or one of ARM_CPUS."""
    python = sys.executable
    environment = dict(os.environ)
    if cpu != "x86":
        python = Path(os.environ["ARM_ROOT"], cpu, "usr/bin/python")
        # ARM prepares the models for itself, from the files that x86 has fetched.
        environment["XDG_CACHE_HOME"] = str(Path(os.environ["ARM_ROOT"], "cache"))
        environment["HF_HUB_CACHE"] = HF_HUB_CACHE
        environment["HF_HUB_OFFLINE"] = "1"
    return subprocess.check_output([python, *arguments], cwd=ROOT, env=environment, text=True)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
