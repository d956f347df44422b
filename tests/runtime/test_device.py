"""A stage on a device that is full or broken, by simulation."""

import sys
from types import SimpleNamespace

import pytest

from omni_serve.runtime.messages import Ping
from tests.engines_for_tests import Talker
from tests.runtime.simulation import Simulation, assert_whole


class Cuda:
    """Once `broken`, it stays so until its process ends."""

    broken = False

    def is_initialized(self):
        return True

    def device_count(self):
        return 2

    def memory_reserved(self, device):
        return device << 20

    def synchronize(self, device):
        assert device == 1, "this opens a context on a GPU that the stage does not use"
        if self.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")


@pytest.fixture
def cuda(monkeypatch):
    cuda, obey = Cuda(), Talker.obey

    def use_the_device(self, word):
        cuda.broken |= word == "poison"
        cuda.synchronize(1)
        return obey(self, word)

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, Tensor=Cuda))
    monkeypatch.setattr(Talker, "obey", use_the_device)
    return cuda


def exits(sim, cuda):
    """Settle, restarting the talker whenever it exits. Returns how often that was."""
    for count in range(10):
        try:
            sim.settle()
            return count
        except SystemExit as exit:
            assert "illegal memory access" in str(exit)
            cuda.broken = False
            sim.replicas[1].report()
            sim.replicas[1].kill()
    raise AssertionError("it never stops exiting")


def test_a_stage_with_a_broken_context_exits_and_its_requests_go_on(words, cuda):
    sim = Simulation(words)
    clients = [sim.submit("a b c d e f") for _ in range(3)]
    for _ in range(3):
        sim.turn()
    cuda.broken = True
    assert exits(sim, cuda) == 1
    for client in clients:
        assert_whole(client)


def test_a_request_that_keeps_breaking_the_context_fails_alone(words, cuda):
    sim = Simulation(words)
    guilty, innocent = sim.submit("a poison"), sim.submit("a b c d e f")
    assert exits(sim, cuda) == 3
    assert "each time that it ran this request" in str(guilty.endings[0])
    assert_whole(innocent)


def test_an_error_that_leaves_the_context_whole_ends_no_process(words, cuda):
    sim = Simulation(words)
    client = sim.submit("a raise@talker")
    assert exits(sim, cuda) == 0
    assert "told to raise" in str(client.endings[0])


@pytest.mark.parametrize("waits", [True, False])
def test_a_request_that_waits_for_room_is_neither_stuck_nor_stepped(words, waits):
    sim = Simulation(words)
    talker = sim.replicas[1]
    engine = talker.engine
    engine.ready, engine.hungry, engine.waits_for_room = (lambda _, x=x: x for x in (0, 1, waits))
    client = sim.submit("a b")
    for _ in range(4):
        sim.settle()
        sim.now += sim.pipeline.supervision.step_seconds / 2
        talker.send(Ping())
    assert not talker.batches
    del engine.ready
    sim.settle()
    if waits:
        assert_whole(client)
    else:
        assert "no progress" in str(client.endings[0])
