"""No request makes another wait, and no one is let in who would stall. On a simulated clock."""

import asyncio
import contextlib
import random

import numpy as np
import pytest

from omni_serve import AsyncOmni
from omni_serve.engines import ChunkEngine, processor
from omni_serve.errors import Overloaded
from omni_serve.payload import codec, per_request, shared
from omni_serve.runtime import scheduler
from omni_serve.runtime.messages import StepStats
from omni_serve.types.request import Request
from tests.engines_for_tests import Beeper, Writer, split_words
from tests.runtime.simulation import RecordingClient, Simulation, assert_whole
from tests.runtime.test_branches import write_branches

HERE = "tests.runtime.test_fairness"
COST = 0.3
running = []


def spend(seconds):
    running[-1].now += seconds


class Heavy(ChunkEngine):
    """Like Kokoro: one request a step, in chunks that grow, the first of them the dearest."""

    inputs = ("word",)
    outputs = {"audio": per_request(), "sample_rate": shared()}

    def process(self, payload, task):
        for seconds in (0.8, 1.2, 1.8, 2.7, 4.0, 1.5, 4.0):
            spend(COST * seconds + 0.4 * (seconds < 2 and seconds != 1.2))
            yield {"audio": np.zeros(round(seconds * 100), np.float32), "sample_rate": 100}


class Prefilling(Writer):
    """Each `long` is a slice of a prompt, which takes time and gives nothing."""

    def step(self, ids):
        long = [id for id in ids if self.words[id] and self.words[id][0] == "long"]
        for id in long:
            self.words[id].popleft()
        spend(0.01 + 0.05 * bool(long))
        return super().step([id for id in ids if id not in long])


class Pondering(Writer):
    """Like a reasoning model, it writes nothing within a few tokens."""

    def add(self, id, payload):
        assert id.startswith("warm-up-")


class Polling(Beeper):
    """It takes input at any time, is always ready, and says nothing until it has all."""

    def hungry(self, id):
        return True

    def ready(self, id):
        return True

    def step(self, ids):
        spend(0.1)
        return super().step([id for id in ids if id in self.ended])


@processor(needs=["text"], gives=["word"])
def slow_on_dots(chunk, context):
    if chunk.payload.get("text", "").startswith("."):
        spend(0.02)
    else:
        yield from split_words(chunk, context)


def simulate(words, overrides, cores=1):
    running[:] = [Simulation(words, overrides, cores)]
    return running[0]


def turn(sim):
    """On one core, the most urgent stage takes a step."""
    plans = [(plan[0].slack, -n) for n, s in enumerate(sim.replicas) if (plan := s.schedule())]
    if plans:
        sim.replicas[-min(plans)[1]].work()
    sim.now += 0.001 if plans else 0.02
    for replica in sim.replicas:
        for message in replica.outbox:
            if isinstance(message, StepStats):
                message.cpu_seconds = message.seconds
        replica.report()
    for client in sim.clients:
        client.read()
    sim.router.tick()


def until(sim, done):
    start = sim.now
    while not done():
        turn(sim)
        assert sim.now - start < 1000
    return sim.now - start


def read_aloud(sim, pieces, live=True):
    client = RecordingClient(sim, " ".join(pieces))
    request = Request(id=f"r{len(sim.clients)}", live=live, verbatim=True)
    payloads = [codec.encode({"text": piece}) for piece in pieces]
    route = sim.routes.route(["audio"], "talker")
    client.state = sim.router.submit(request, route, payloads, client)
    sim.clients.append(client)
    return client


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rate", [0.15, 0.7, 3])
def test_long_steps_stall_no_one_and_leave_the_machine_busy(words, rate, seed):
    sim, draw = simulate(words, {"vocoder.engine": f"{HERE}:Heavy"}), random.Random(seed)
    sim.router.admission.warming_up = True
    trial = sim.submit("w")
    until(sim, lambda: trial.endings)
    sim.router.admission.warming_up, sim.clients = False, []
    assert sim.router.admission.capacity("vocoder") == 2
    start = arrival = sim.now
    while (arrival := arrival + draw.expovariate(rate)) < start + 90:
        until(sim, lambda arrival=arrival: sim.now >= arrival)
        with contextlib.suppress(Overloaded):
            sim.submit("w")
    until(sim, lambda: not sim.router.requests)
    served = [client.state for client in sim.clients if client.endings == ["stop"]]
    late = [client.endings[0] for client in sim.clients if client.endings != ["stop"]]
    assert not any(state.num_stalls for state in served)
    assert max(state.first_audio_at - state.arrived_at for state in served) <= 10
    assert all(isinstance(error, Overloaded) for error in late) and len(late) <= len(served)
    assert rate < 0.7 or len(served) * (16 * COST + 1.2) > 0.85 * (sim.now - start)


def test_a_wait_that_was_misjudged_ends_in_a_refusal_in_time(words):
    sim = simulate(words, {})
    clients = [sim.submit("w") for _ in range(12)]
    assert sim.router.admission.waiting
    sim.now += 9.6
    sim.router.tick()
    assert "max_wait_seconds" in str(clients[-1].endings[0]) and not clients[0].endings


@pytest.mark.parametrize("flooded", [0, 1])
def test_a_flooded_branch_leaves_another_its_share_of_the_cores(tmp_path, flooded):
    sim = simulate(write_branches(tmp_path), {"limits.max_wait_seconds": 3600}, cores=4)
    for _ in range(100):
        sim.submit("w", branch=sim.routes.branches[flooded])
    assert len(sim.router.admission.waiting) > 50
    assert sim.submit("w", branch=sim.routes.branches[not flooded]).state.started_at is not None


def test_streams_of_a_branch_that_is_restarting_take_no_cores_from_another(tmp_path):
    sim = simulate(write_branches(tmp_path), {"limits.max_wait_seconds": 3600}, cores=1)
    high, low = sim.routes.branches
    for branch in [low] * 10 + [high] * 2:
        waiting = sim.submit("w", branch=branch)
    assert waiting.state.started_at is None
    sim.replicas[-1].kill()
    sim.router.tick()
    assert waiting.state.started_at is not None


@pytest.mark.parametrize(("cores", "at_once"), [(None, 3), (8, 3), (2, 2)])
def test_long_steps_do_not_keep_a_new_stream_from_an_idle_replica(words, cores, at_once):
    sim = simulate(words, {"vocoder.replicas": 3}, cores)
    sim.router.admission.record_step("vocoder", 1.0)
    assert sum(sim.submit("w").state.started_at is not None for _ in range(4)) == at_once


def test_a_short_limit_on_waiting_still_lets_a_quick_queue_form(words):
    sim = simulate(words, {"limits.max_wait_seconds": 0.5})
    for _ in range(20):
        client = sim.submit("w")
        until(sim, lambda client=client: client.endings)
    burst = [sim.submit("w") for _ in range(sim.router.admission.capacity("vocoder") + 2)]
    assert sim.router.admission.waiting
    sim.settle()
    for client in burst:
        assert_whole(client)


def test_an_engine_that_is_always_ready_still_gets_its_input(words):
    sim = simulate(words, {"vocoder.engine": f"{HERE}:Polling"})
    client = sim.submit("a b c d e f g h")
    for _ in range(100):
        sim.turn()
    assert_whole(client)


def test_one_odd_request_does_not_shrink_the_capacity_for_all(words):
    sim = simulate(words, {"thinker.engine": f"{HERE}:Prefilling"})
    loads = []
    for prompt in ["w " * 50] * 3 + ["long " * 2000 + "w"]:
        client = sim.submit(prompt)
        until(sim, lambda client=client: client.endings)
        loads.append(sim.router.admission.costs.load({"thinker": 1})["thinker"])
    assert loads[0] == pytest.approx(0.1, rel=0.3) and loads[3] < 1.1 * loads[2]


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize("opening", [[], ["hello "]])
def test_pages_with_nothing_to_say_delay_no_stream(words, opening, live):
    sim = simulate(words, {"talker.input.processor": f"{HERE}:slow_on_dots"})
    empty = read_aloud(sim, [*opening, *["."] * 200, "end"], live)
    until(sim, lambda: sim.now > 0.2)
    stream = read_aloud(sim, ["a b c d e f g h"])
    assert until(sim, lambda: len(stream.audio)) < 0.05
    until(sim, lambda: empty.endings)
    assert empty.endings == stream.endings == ["stop"] and not stream.state.num_stalls


@pytest.mark.parametrize("outputs", [["text"], ["text", "audio"]])
def test_a_stream_goes_before_a_long_prompt(words, outputs):
    sim = simulate(words, {"thinker.engine": f"{HERE}:Prefilling"})
    long = sim.submit("long " * 200 + "done", outputs=outputs)
    until(sim, lambda: sim.now > 2 * scheduler.STEP_BUDGET_SECONDS)
    stream = sim.submit("w " * 40)
    assert until(sim, lambda: len(stream.audio)) < 0.03
    until(sim, lambda: long.endings and stream.endings)
    assert_whole(stream)
    assert long.text == "done " and not stream.state.num_stalls


def test_a_short_reply_gets_its_turn_among_endless_ones(words):
    sim = simulate(words, {"thinker.engine": f"{HERE}:Prefilling"})
    for _ in range(40):
        sim.submit("w " * 2000, outputs=["text"])
    until(sim, lambda: sim.now > 3)
    short, stream = sim.submit("a b c d e", outputs=["text"]), sim.submit("f g")
    assert until(sim, lambda: len(stream.audio)) < 0.03
    assert until(sim, lambda: short.endings) < 0.2


def test_a_thousand_kills_lose_nothing(words):
    sim, draw = Simulation(words, {"talker.replicas": 2}), random.Random(0)
    for _ in range(1000):
        while len(sim.router.requests) < 4:
            text = " ".join(f"w{draw.random()}" for _ in range(draw.randint(1, 12)))
            sim.submit(text, live=draw.random() < 0.5)
        for replica in draw.sample(sim.replicas, 2):
            replica.work()
            replica.report(draw.randint(0, 5))
        draw.choice(sim.replicas).kill()
        for _ in range(draw.randint(3, 5)):
            sim.turn()
    sim.settle()
    for client in sim.clients:
        assert_whole(client)
    sim.assert_nothing_is_left()


@pytest.mark.parametrize("thinker", ["Writer", "Pondering"])
def test_warming_up_measures_a_stage_and_leaves_no_mark(words, thinker):
    async def capacity(**overrides):
        overrides = {f"vocoder.{key}": value for key, value in overrides.items()}
        overrides["thinker.engine"] = f"{HERE}:{thinker}"
        async with AsyncOmni(words, overrides=overrides) as omni:
            lines = omni.metrics().decode().splitlines()
        assert not any(line.startswith("omni_requests_total") for line in lines)
        return next(float(x.split()[1]) for x in lines if x.startswith("omni_listener_capacity"))

    # A step of 50 ms or more makes 100 ms of audio.
    assert asyncio.run(capacity(max_batch_size=1, engine_args={"delay": 0.05})) == 1
