"""A stage with `sleep_after_seconds` ends its process when idle, and returns for a request."""

import asyncio
import random
import re

import numpy as np
import psutil
import pytest

from omni_serve.errors import StageError, Unavailable
from tests.engines_for_tests import beeps
from tests.runtime.simulation import Simulation, assert_whole
from tests.runtime.test_memory_turns import ENGINES
from tests.runtime.test_processes import replica, running, until

STAGES = ("thinker", "talker", "vocoder")


def states(simulation):
    return [replica.state for replica in simulation.replicas]


def pass_time(simulation, seconds):
    simulation.now += seconds
    simulation.router.tick()


def memory_of(omni, stage):
    pattern = rf'omni_stage_memory_bytes{{stage="{stage}"}} (\S+)'
    return float(re.search(pattern, omni.metrics().decode())[1])


def test_idle_time_counts_from_the_last_request_and_only_for_the_stage_that_asks(words):
    simulation = Simulation(words, {"talker.sleep_after_seconds": 10})
    pass_time(simulation, 9)
    simulation.submit("a b")
    simulation.settle()
    pass_time(simulation, 9)
    assert states(simulation) == ["ready", "ready", "ready"]
    pass_time(simulation, 1)
    assert states(simulation) == ["ready", "asleep", "ready"]

    simulation.submit("text alone", outputs=("text",))
    simulation.settle()
    assert states(simulation) == ["ready", "asleep", "ready"]


def test_a_second_replica_wakes_only_when_the_first_is_busy(words):
    simulation = Simulation(words, {"vocoder.sleep_after_seconds": 1, "vocoder.replicas": 2})
    pass_time(simulation, 1)
    for _ in range(2):
        simulation.submit("a b")
        simulation.settle()
    assert states(simulation)[2:] == ["ready", "asleep"]
    simulation.submit("a b")
    simulation.submit("c d")
    assert states(simulation)[2:] == ["ready", "waking"]


def test_a_live_request_says_why_it_gave_up_on_a_slow_waker(words):
    simulation = Simulation(words, {"talker.sleep_after_seconds": 1})
    pass_time(simulation, 1)
    client = simulation.submit("a b")
    pass_time(simulation, 121)
    (error,) = client.endings
    assert isinstance(error, Unavailable)
    assert "stage 'talker' is waking from its sleep, and is not back after 120 s" in str(error)


@pytest.mark.parametrize("seed", range(10))
def test_no_request_is_lost_among_sleeps_and_deaths(words, seed):
    chance = random.Random(seed)
    overrides = {f"{stage}.sleep_after_seconds": 0.02 for stage in STAGES}
    simulation = Simulation(words, {**overrides, "talker.replicas": 2})
    seen = set()
    for number in range(300):
        if chance.random() < 0.06:
            simulation.submit(f"a{number} b c", live=chance.random() < 0.5)
        if chance.random() < 0.02:
            chance.choice(simulation.replicas).kill()
        pass_time(simulation, 0.01)
        seen.update(states(simulation))
        simulation.turn()
    simulation.settle()
    assert {"asleep", "waking"} <= seen
    for client in simulation.clients:
        assert_whole(client)
    simulation.assert_nothing_is_left()


def test_a_sleeping_stage_has_no_process_stays_healthy_and_is_no_restart(words):
    async def scenario(omni):
        await until(lambda: memory_of(omni, "talker") > 10e6)
        for _ in range(2):
            pid = replica(omni, "talker")["pid"]
            await until(lambda: replica(omni, "talker")["pid"] is None)
            await until(lambda pid=pid: not psutil.pid_exists(pid))
            assert replica(omni, "talker")["state"] == "asleep"
            assert memory_of(omni, "talker") == 0 < memory_of(omni, "vocoder")

            stream = omni.stream("a b c")
            reply = asyncio.create_task(stream.result())
            await until(lambda: replica(omni, "talker")["state"] == "waking")
            assert omni.health()["status"] == "ok"
            np.testing.assert_array_equal((await reply).audio, beeps("a b c"))
        assert replica(omni, "talker")["restarts"] == 0

    running(words, {"talker.sleep_after_seconds": 1, "supervision.max_restarts": 0}, scenario)


def test_a_stage_that_cannot_wake_fails_its_request_with_the_cause(words, tmp_path):
    async def scenario(omni):
        (tmp_path / "broken").touch()
        await until(lambda: replica(omni, "talker")["state"] == "asleep")
        with pytest.raises(StageError, match="weights are gone"):
            await omni.stream("a b").result()
        assert omni.health()["status"] == "failed"

    overrides = {
        "talker.sleep_after_seconds": 0.1,
        "talker.engine_args.fail_to_start_if": str(tmp_path / "broken"),
        "supervision.max_restarts": 0,
    }
    running(words, overrides, scenario)


def test_stages_on_a_gpu_wake_together_and_share_its_memory_as_at_the_start(words, tmp_path):
    async def scenario(omni):
        shares = [replica(omni, stage)["dtype"] for stage in STAGES]
        await until(lambda: all(replica(omni, s)["state"] == "asleep" for s in STAGES[:2]))
        await omni.stream("a b", modalities=["text"]).result()
        await until(lambda: replica(omni, "talker")["state"] == "ready")
        assert [replica(omni, stage)["dtype"] for stage in STAGES] == shares

    overrides = dict(ENGINES)
    for stage in STAGES:
        overrides[f"{stage}.env"] = {"VOCODER_LOADED": str(tmp_path / "loaded")}
    for stage in STAGES[:2]:
        overrides[f"{stage}.sleep_after_seconds"] = 1
    running(words, overrides, scenario)
