"""Spare stage processes, which a command starts before it has read its pipeline."""

import asyncio
import subprocess
import sys

import psutil
import pytest

from omni_serve import AsyncOmni
from omni_serve.runtime.launch import spawn


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    for module in ("spawn", "local"):
        monkeypatch.setattr(f"omni_serve.runtime.launch.{module}.usable_cores", lambda: 2)


def children():
    return {child.pid for child in psutil.Process().children()}


def test_only_a_stage_with_the_usual_command_takes_a_spare_and_the_others_end(words):
    overrides = {"thinker.env": {"COLOUR": "red"}, "talker.threads": 1}
    before = children()

    async def scenario(spares):
        async with AsyncOmni(words, overrides=overrides) as omni:
            pids = {stage["name"]: stage["replicas"][0]["pid"] for stage in omni.health()["stages"]}
            assert len(spares) == 2
            assert [name for name in pids if pids[name] in spares] == ["vocoder"]
            assert children() - before == set(pids.values())
            assert psutil.Process(pids["thinker"]).environ()["COLOUR"] == "red"
            assert len((await omni.stream("a b").result()).audio)

    with spawn.spare_processes():
        asyncio.run(scenario(spares=children() - before))
    assert children() == before


def test_a_command_that_fails_early_leaves_no_process_or_descriptor():
    before = children(), psutil.Process().num_fds()
    with pytest.raises(KeyError), spawn.spare_processes():
        raise KeyError
    assert (children(), psutil.Process().num_fds()) == before


def test_spares_end_with_a_front_that_is_killed():
    script = """if True:
        import sys
        from omni_serve.runtime.launch import spawn
        spawn.usable_cores = lambda: 2
        with spawn.spare_processes():
            print("numpy" in sys.modules or "pydantic" in sys.modules, flush=True)
            sys.stdin.read()"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], stdin=pipe, stdout=pipe) as front:
        assert front.stdout.readline() == b"False\n"
        spares = psutil.Process(front.pid).children()
        front.kill()
    _, alive = psutil.wait_procs(spares, timeout=5)
    assert spares and all(spare.status() == "zombie" for spare in alive)


def test_run_hands_its_spares_to_the_stages_and_imports_only_what_it_needs(tmp_path):
    (tmp_path / "prompts.txt").write_text("One sentence.")
    script = """if True:
        import sys
        from omni_serve.cli import main
        from omni_serve.runtime.launch import local, spawn
        spawn.usable_cores = local.usable_cores = lambda: 2
        names, start = [], spawn._start
        spawn._start = lambda *arguments: names.append(arguments[1]) or start(*arguments)
        assert main() == 0
        assert names == ["stage", "stage"], names
        slow = {"av", "filelock", "llvmlite", "onnxruntime", "omni_serve.text.english"}
        assert not slow & set(sys.modules), slow & set(sys.modules)"""
    flags = ["--verbatim", f"--txt-prompts={tmp_path}/prompts.txt", f"--output-wav={tmp_path}/out"]
    subprocess.run([sys.executable, "-c", script, "run", *flags], check=True)
