"""Every dependency has a wheel for Apple's processors and for ARM Linux, so none is compiled."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.arm.machines import ROOT, needs_arm

pytestmark = needs_arm


@pytest.mark.parametrize("python_version", ["3.11", "3.14"])
@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "aarch64-manylinux_2_36"])
def test_the_dependencies_and_extras_resolve(platform, python_version):
    command = [Path(os.environ["ARM_ROOT"], "tools/bin/uv"), "pip", "compile", "pyproject.toml"]
    command += ["--system-certs", "--only-binary=:all:"]
    command += [f"--python-platform={platform}", f"--python-version={python_version}"]
    for extra in ("dev", "documents", "ray", "snac", "vision", "wyoming"):
        command.append(f"--extra={extra}")
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}  # PyAV has no wheel for 13.
    resolved = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert "onnxruntime==" in resolved
