"""./omni-serve and scripts/setup.sh need only a POSIX shell, two of its tools and Python."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.specifiers import SpecifierSet

from tests.server.live import ROOT

# It claims to be 3.$MINOR_VERSION, and makes a .venv whose programs print their arguments.
PYTHON = f"""#!{sys.executable} -S
import os, pathlib, sys
if sys.argv[1] == "-c":
    sys.version_info = (3, int(os.environ["MINOR_VERSION"]), 0)
    exec(sys.argv[2])
os.makedirs(".venv/bin")
for name in ("python", "pip", "omni-serve"):
    program = pathlib.Path(".venv/bin", name)
    program.write_text(f'#!/bin/sh\\necho {{name}} "$#" "$@"\\n')
    program.chmod(0o755)
"""


@pytest.fixture
def clone(tmp_path):
    clone = tmp_path / "My Projects/omni-serve"
    (clone / "scripts").mkdir(parents=True)
    for name in ("omni-serve", "scripts/setup.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, clone / name)
    os.utime(clone / "pyproject.toml", (0, 0))
    return clone


@pytest.fixture
def launch(clone, tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("dirname", "touch"):
        (tools / name).symlink_to(shutil.which(name))
    (tools / "python3").write_text(PYTHON)
    (tools / "python3").chmod(0o755)

    def launch(*arguments, minor_version=11):
        environment = {"PATH": str(tools), "MINOR_VERSION": str(minor_version)}
        command = [clone / "omni-serve", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return launch


def test_the_first_call_installs_and_later_ones_only_run(launch):
    first = launch("say", "Good morning.")
    assert first.stdout.endswith("omni-serve 2 say Good morning.\n")
    assert "install -e .[dev]" in first.stderr
    second = launch()
    assert (second.stdout, second.stderr) == ("omni-serve 0\n", "")


@pytest.mark.parametrize("minor_version", range(9, 17))
def test_a_python_that_is_not_allowed_is_named_before_it_makes_a_venv(launch, clone, minor_version):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    is_allowed = f"3.{minor_version}" in SpecifierSet(project["requires-python"])
    done = launch(minor_version=minor_version)
    assert (done.returncode == 0) == (clone / ".venv").exists() == is_allowed
    assert ("PYTHON=python3" in done.stderr) != is_allowed


def test_a_venv_is_updated_without_the_systems_python(launch, clone):
    launch()
    (clone / ".venv/installed").unlink()
    update = launch(minor_version=9)
    assert update.returncode == 0 and "install -e .[dev]" in update.stderr
