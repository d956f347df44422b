"""Input that comes as it is written: on a simulated clock, and then with processes."""

import asyncio
import itertools
import random
import threading

import numpy as np
import pytest

from omni_serve import AsyncOmni, Omni
from omni_serve.client.streaming_input import TEXT_CHUNK_CHARS
from omni_serve.errors import InvalidRequest, Overloaded
from omni_serve.payload import codec
from omni_serve.types.request import Request
from tests.engines_for_tests import beeps, write_pipeline
from tests.runtime.simulation import RecordingClient
from tests.runtime.test_fairness import HERE, read_aloud, simulate, turn, until


class Writer(RecordingClient):
    def __init__(self, sim, live=True):
        super().__init__(sim, "")
        request = Request(id=f"r{len(sim.clients)}", live=live, verbatim=True)
        route = sim.routes.route(["audio"], "talker")
        self.state = sim.router.submit(request, route, [], self, lambda chunks: None)
        sim.clients.append(self)

    def write(self, text, last=False):
        self.router.write(self.state, [codec.encode({"text": text})], last)


def wait(sim, seconds):
    end = sim.now + seconds
    until(sim, lambda: sim.now >= end)


def heavy(words):
    sim = simulate(words, {"vocoder.engine": f"{HERE}:Heavy"})
    sim.router.admission.warming_up = True
    trial = read_aloud(sim, ["w"])
    until(sim, lambda: trial.endings)
    sim.router.admission.warming_up, sim.clients = False, []
    return sim


@pytest.mark.parametrize("seed", range(25))
def test_cuts_pauses_and_crashes_change_no_sample(words, seed):
    sim, draw = simulate(words, {}), random.Random(seed)
    texts = [" ".join(f"w{draw.randrange(99)}" for _ in range(12)) for _ in range(3)]
    left = {Writer(sim, live=draw.random() < 0.7): text for text in texts}
    while left:
        writer, size = draw.choice(list(left)), draw.randint(0, 9)
        piece, left[writer] = left[writer][:size], left[writer][size:]
        writer.write(piece, last=not left[writer] and not left.pop(writer))
        for _ in range(draw.choice([0, 0, 1, 3, 20])):
            turn(sim)
        if draw.random() < 0.15:
            replica = draw.choice(sim.replicas)
            replica.kill()
            replica.start()
        if draw.random() < 0.1:
            wait(sim, 3)
            assert all(other.state.is_drained for other in left)
    sim.settle()
    for writer, text in zip(sim.clients, texts, strict=True):
        assert writer.endings == ["stop"]
        np.testing.assert_array_equal(writer.audio, beeps(text))
    sim.assert_nothing_is_left()


def test_a_writers_delay_is_no_stall_no_wait_and_no_start_up_time(words):
    sim = simulate(words, {})
    writer = Writer(sim)
    for piece in ["on", "e ", "two ", "three"]:
        wait(sim, 20)
        assert not sim.router.admission.branches["vocoder"].streams
        assert not any(replica.schedule() for replica in sim.replicas)
        writer.write(piece, last=piece == "three")
    until(sim, lambda: writer.endings)
    sample = sim.router.monitor.registry.get_sample_value
    assert writer.endings == ["stop"] and sample("omni_request_stalls_sum") == 0
    assert sample("omni_request_first_audio_seconds_sum") < 0.1
    assert sim.router.admission.branches["vocoder"].first_audio_seconds.value < 0.1


def test_the_servers_own_delay_after_a_pause_is_a_stall(words):
    sim = simulate(words, {})
    writer = Writer(sim)
    writer.write("one ")
    wait(sim, 5)
    writer.write("two", last=True)
    sim.now += 5
    until(sim, lambda: writer.endings)
    assert writer.state.num_stalls == 1


@pytest.mark.parametrize("live", [True, False])
def test_a_pause_is_bounded_from_the_end_of_what_was_said(words, live):
    sim = simulate(words, {"limits.slow_client_seconds": 5})
    writer = Writer(sim, live)
    writer.write("w " * 100)
    assert until(sim, lambda: writer.endings) == pytest.approx(15, abs=0.3)
    assert "slow_client_seconds" in str(writer.endings[0])
    sim.settle()
    sim.assert_nothing_is_left()


def test_idle_writers_fill_no_branch_and_their_return_stalls_no_one(words):
    sim, writers = heavy(words), []
    for _ in range(8):
        writers.append(Writer(sim))
        writers[-1].write("w ")
        until(sim, lambda: writers[-1].state.is_paused(sim.now))
    wait(sim, 16)
    stream = read_aloud(sim, ["w w w"])
    assert stream.state.started_at == sim.now
    wait(sim, 3)
    for writer in writers:
        writer.write("w", last=True)
    until(sim, lambda: not sim.router.requests)
    assert all(client.endings == ["stop"] for client in sim.clients)
    assert stream.state.num_stalls == 0


def test_a_writers_first_text_is_refused_by_a_full_branch(words):
    sim = heavy(words)
    for _ in range(2):
        read_aloud(sim, ["w " * 5000])
    writer = Writer(sim)
    writer.write("w ")
    assert isinstance(writer.endings[0], Overloaded)


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    path = write_pipeline(tmp_path_factory.mktemp("writing"))
    with Omni(path, overrides={"limits.max_text_chars": 50_000}) as omni:
        yield omni


def test_speech_comes_before_the_text_ends(omni):
    heard = threading.Event()

    def pieces():
        yield from ["on", "", "e tw"]
        assert heard.wait(60)
        yield "o"

    deltas = []
    with omni.stream(pieces(), verbatim=True) as stream:
        for delta in stream:
            deltas.append(delta)
            if delta.audio is not None:
                heard.set()
    assert stream.finish_reason == "stop" and "".join(d.text for d in deltas) == "one two"
    audio = np.concatenate([delta.audio for delta in deltas if delta.audio is not None])
    np.testing.assert_array_equal(audio, beeps("one two"))
    np.testing.assert_array_equal(audio, omni.stream("one two", verbatim=True).result().audio)


def test_an_unread_stream_stops_pulling_and_a_cancelled_one_closes_its_input(omni):
    pulled, closed = itertools.count(), asyncio.Event()

    async def endless():
        try:
            while True:
                next(pulled)
                yield "word " * 20
        finally:
            closed.set()

    async def main(omni: AsyncOmni):
        async with omni.stream(endless(), verbatim=True) as stream:
            while stream._state.audio_seconds < 10:
                await asyncio.sleep(0.02)
            await asyncio.sleep(0.3)
        assert closed.is_set() and stream.finish_reason == "cancelled"

    omni._wait(main(omni._omni))
    assert next(pulled) * 100 < 5 * TEXT_CHUNK_CHARS


def test_an_iterable_that_raises_fails_its_request_with_that_cause(omni):
    def pieces():
        yield "one "
        raise ConnectionError("the model hung up")

    with pytest.raises(InvalidRequest, match="the model hung up") as caught:
        omni.stream(pieces(), verbatim=True).result()
    assert isinstance(caught.value.__cause__, ConnectionError)


@pytest.mark.parametrize(
    ("pieces", "verbatim", "cause"),
    [
        ([], True, "blank"),
        ([" ", "\n"], True, "blank"),
        (["a", b"b"], True, "not bytes"),
        (["\ud83c"], True, "surrogate"),
        (["a" * 30_000] * 2, True, "max_text_chars"),
        (["a"], False, "verbatim"),
    ],
)
def test_bad_pieces_are_refused_with_the_cause(omni, pieces, verbatim, cause):
    with pytest.raises(InvalidRequest, match=cause):
        omni.stream(pieces, verbatim=verbatim).result()
