"""The package as users get it: installed outside the checkout, beside folders of their own."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ["omni_serve", "configs", "stage_processors"]
FILES = ["pyproject.toml", "setup.py", "README.md", "LICENSE"]

THEIR_PROCESSOR = """
from omni_serve.engines import processor

@processor(needs=["text"])
def loud(chunk, context):
    yield chunk.payload
"""


def call(*command, cwd):
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def pip(*arguments, cwd):
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
    call(sys.executable, "-m", "pip", *arguments, *offline, cwd=cwd)


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """An environment with omni-serve of its own, which borrows this one's other packages."""
    home = tmp_path_factory.mktemp(request.param)
    source, env = home / "source", home / "env"
    for folder in SOURCES:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in FILES:
        shutil.copy(ROOT / name, source)
    venv.create(env, symlinks=True)
    (packages,) = env.glob("lib/python*/site-packages")
    # A folder named in a .pth file brings its packages, but not its own editable installs.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if request.param == "wheel":
        pip("wheel", source, "--wheel-dir", home, cwd=home)
        (what,) = home.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Sources"]):
            call(*git, *step, cwd=source)
        what = f"git+{source.as_uri()}"
    pip("--python", env / "bin/python", "install", "--ignore-installed", what, cwd=home)
    shutil.rmtree(source)
    return env


@pytest.fixture
def project(tmp_path):
    """A user's folder, with packages that have the same names as ours."""
    for folder in ("configs", "stage_processors"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "__init__.py").touch()
    (tmp_path / "configs/default.yaml").write_text("theirs: true\n")
    (tmp_path / "stage_processors/cascade.py").write_text("raise SystemExit('theirs')\n")
    (tmp_path / "stage_processors/mine.py").write_text(THEIR_PROCESSOR)
    return tmp_path


def test_shipped_and_own_processors_are_both_found(installed, project):
    command = installed / "bin/omni-serve"
    assert f"# Read {installed.resolve()}" in call(command, "check", cwd=project)
    own = ["--set", "talker.input.processor=stage_processors.mine:loud"]
    own += ["--set", "talker.input.processor_args=null"]
    assert "mine:loud" in call(command, "check", *own, cwd=project)


def test_the_playground_is_installed_whole(installed):
    static = "omni_serve/server/playground/static"
    (theirs,) = installed.glob(f"lib/python*/site-packages/{static}")
    files = {path.name: path.read_bytes() for path in (ROOT / static).iterdir()}
    assert "index.html" in files
    assert {path.name: path.read_bytes() for path in theirs.iterdir()} == files


@pytest.mark.models
def test_the_main_job_runs(installed, project):
    (project / "prompts.txt").write_text("Why is the sky blue?\n")
    flags = ["--txt-prompts", "prompts.txt", "--output-wav", "out", "--seed", "1"]
    flags += ["--set", "thinker.sampling.max_tokens=12"]
    # `python -m` puts the user's folder first on the path, which is the harder case.
    said = call(installed / "bin/python", "-m", "omni_serve", "run", *flags, cwd=project)
    assert f"Read {installed.resolve()}" in said
    record = json.loads((project / "out/manifest.jsonl").read_text())
    assert record["text"].strip() and record["seconds"] > 1
    assert (project / "out/output_0.wav").stat().st_size > 48_000
