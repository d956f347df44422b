"""Stages that share a GPU size their KV caches in turn, once all have loaded."""

import asyncio
import logging
import os
import signal

import pytest

from omni_serve import AsyncOmni
from omni_serve.errors import StageError
from omni_serve.runtime.launch.local import LocalLauncher
from tests.engines_for_tests import Beeper, Talker, Writer
from tests.runtime.test_processes import replica, until


def take_turn(engine, costs):
    """The answer, and whether the vocoder had loaded by then, reach the test as the dtype."""
    shared = engine.setup.share_gpus(costs)
    engine.dtype = f"{shared} {os.path.exists(os.environ['VOCODER_LOADED'])}"


class PooledWriter(Writer):
    def __init__(self, setup):
        super().__init__(setup)
        take_turn(self, {"a": 100, "b": 50})


class PooledTalker(Talker):
    device = "cuda:1"

    def __init__(self, setup):
        super().__init__(setup)
        take_turn(self, {"b": 7})


class LateBeeper(Beeper):
    def __init__(self, setup):
        super().__init__(setup)
        open(os.environ["VOCODER_LOADED"], "w").close()


ENGINES = {
    f"{stage}.engine": f"tests.runtime.test_memory_turns:{engine.__name__}"
    for stage, engine in {
        "thinker": PooledWriter,
        "talker": PooledTalker,
        "vocoder": LateBeeper,
    }.items()
}


@pytest.fixture(autouse=True)
def one_stage_loads_at_a_time(monkeypatch, tmp_path):
    monkeypatch.setenv("VOCODER_LOADED", str(tmp_path / "loaded"))
    init = LocalLauncher.__init__

    def with_one_core(self, num_slots):
        init(self, num_slots)
        self.cores = 1

    monkeypatch.setattr(LocalLauncher, "__init__", with_one_core)


def test_each_learns_the_costs_of_those_after_it_and_health_and_log_say_where_it_runs(
    words, caplog
):
    async def main():
        async with AsyncOmni(words, overrides=ENGINES) as omni:
            assert replica(omni, "thinker")["dtype"] == "{'a': 100, 'b': 57} True"
            assert replica(omni, "talker")["dtype"] == "{'b': 7} True"
            assert replica(omni, "talker")["device"] == "cuda:1"
            assert replica(omni, "vocoder")["device"] == "cpu"

            os.kill(replica(omni, "thinker")["pid"], signal.SIGKILL)
            await until(lambda: replica(omni, "thinker")["dtype"] == "{'a': 100, 'b': 50} True")
            assert (await omni.stream("a b").result()).text == "a b "

    with caplog.at_level(logging.INFO, "omni_serve"):
        asyncio.run(main())
    assert "on cuda:1, in {'b': 7} True" in caplog.text


def test_a_stage_that_cannot_load_ends_the_start_while_others_wait_for_it(words, tmp_path):
    failing = {**ENGINES, "vocoder.engine_args.fail_to_start_if": str(tmp_path)}
    with pytest.raises(StageError, match="the weights are gone"):
        asyncio.run(AsyncOmni(words, overrides=failing).start())
