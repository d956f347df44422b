"""The Ray launcher's own rules, with a stand-in for Ray. tests/backends runs the real one."""

import asyncio
import sys
import threading
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

from omni_serve.config.schema import Pipeline, Stage
from omni_serve.errors import ConfigError
from omni_serve.runtime.launch import cluster


def test_an_address_that_never_answers_holds_neither_start_nor_close(monkeypatch):
    answered, left = threading.Event(), threading.Event()
    ray = SimpleNamespace(
        __spec__=ModuleSpec("ray", None),
        is_initialized=lambda: False,
        init=lambda *_, **__: answered.wait(60),
        shutdown=left.set,
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.05)
    launcher = cluster.RayLauncher(Pipeline(stages={"a": Stage(engine="x")}, ray_address="far:1"))

    async def attempt():
        with pytest.raises(ConfigError, match="far:1 did not answer"):
            await launcher.open()
        await launcher.close()

    asyncio.run(attempt())
    assert not left.is_set()
    answered.set()
    assert left.wait(30), "a connection that comes late is given back"


@pytest.mark.parametrize(
    ("settings", "visible"),
    [
        ({}, ""),
        ({"resources": {"GPU": 0.5}}, None),
        ({"devices": "1"}, None),
        ({"env": {"CUDA_VISIBLE_DEVICES": "2"}}, "2"),
    ],
)
def test_auto_finds_no_gpu_that_was_not_reserved(settings, visible):
    stage = cluster.on_this_node(Stage(engine="x", **settings), {})
    assert stage.env.get("CUDA_VISIBLE_DEVICES") == visible


def test_keys_reach_a_node_that_has_none_of_its_own(monkeypatch):
    for name in ("HF_TOKEN", "THEIR_KEY", "OTHER_KEY"):
        monkeypatch.setenv(name, "the front's")
    stage = Stage(engine="openai", devices="cpu", engine_args={"api_key_env": "THEIR_KEY"})
    keys = cluster.keys_for(stage)
    assert keys.keys() == {"HF_TOKEN", "THEIR_KEY"}
    monkeypatch.delenv("THEIR_KEY")
    assert cluster.on_this_node(stage, keys).env == {"THEIR_KEY": "the front's"}
