import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.errors import Overloaded
from omni_serve.runtime import scheduler
from omni_serve.runtime.cores import SlackTable, usable_cores
from omni_serve.runtime.messages import StepStats
from omni_serve.runtime.scheduler import Candidate, select_batch, share_of_cores, stream_slack
from tests.runtime.simulation import Simulation, assert_whole

slacks = st.floats(-5, 20)


@given(st.lists(st.tuples(slacks, st.booleans()), min_size=1), st.integers(1, 8))
def test_a_batch_starts_with_the_most_urgent_and_keeps_suspects_apart(pairs, size):
    ready = [Candidate(slack, n, n, alone) for n, (slack, alone) in enumerate(pairs)]
    batch = select_batch(ready, size)
    assert batch[0] == min(ready) and batch == sorted(batch) and len(batch) <= size
    assert len(batch) == 1 or not any(candidate.isolated for candidate in batch)


@given(st.lists(st.none() | slacks, min_size=1, max_size=6), st.integers(1, 16))
def test_cores_are_never_oversubscribed_or_idle_and_go_to_the_urgent(claims, cores):
    busy = [n for n, slack in enumerate(claims) if slack is not None]
    shares = {n: share_of_cores(claims, n, cores) for n in busy}
    assert sum(shares.values()) == (cores if busy else 0)
    assert all(shares[a] >= shares[b] for a in busy for b in busy if claims[a] < claims[b])


def test_a_stream_about_to_underrun_beats_a_new_stream_who_beats_the_comfortable():
    dry, new, ahead = (stream_slack(p, c, 1, 0) for p, c in [(4.9, 5), (None, 0), (1, 5)])
    assert dry < new < ahead < scheduler.BATCH_SLACK < stream_slack(1, 30, 1, 0)
    assert stream_slack(1, 5, 4, 0) == ahead / 4


def test_the_slack_table_is_seen_across_mappings():
    with SlackTable.create_file(2) as file:
        one, other = SlackTable(file.fileno(), 1), SlackTable(file.fileno(), 1)
        assert one.claim(0, 3.0) == 1
        assert (other.claim(1, 0.1), one.claim(0, 3.0)) == (1, 0)
        other.release(1)
        assert one.claim(0, 3.0) == 1


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "100000 100000"},
        {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"},
        {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"},
    ],
)
def test_a_containers_quota_limits_the_cores(files, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert usable_cores(tmp_path) == 8
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": "0::/a/b\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == 1


STEP = 0.004
"""Three such steps make 0.1 s of audio, so the one core carries 8 streams."""


def on_one_core(words, arrivals, **overrides):
    """Play out (time, words, live) arrivals on a simulated clock. Returns the admitted clients."""
    one_by_one = {f"{stage}.max_batch_size": 1 for stage in ("thinker", "talker", "vocoder")}
    sim, pending = Simulation(words, one_by_one | overrides, cores=1), sorted(arrivals)
    while pending or sim.router.requests:
        while pending and pending[0][0] <= sim.now:
            _, length, live = pending.pop(0)
            with contextlib.suppress(Overloaded):
                sim.submit("w " * length, live)
        claims = [plan[0].slack if (plan := s.schedule()) else None for s in sim.replicas]
        sim.now += STEP
        for n, replica in enumerate(sim.replicas):
            if claims[n] is not None and share_of_cores(claims, n, 1):
                replica.work()
            for message in replica.outbox:
                if isinstance(message, StepStats):
                    message.cpu_seconds = STEP
            replica.report()
        for client in sim.clients:
            client.read()
        sim.router.tick()
    for client in sim.clients:
        assert_whole(client)
    return [client.state for client in sim.clients]


def worst_wait(states):
    return max(f.first_audio_at - f.arrived_at for f in states if f.request.live)


def test_deadline_scheduling_starts_a_crowd_far_sooner_than_first_come_first_served(words):
    crowd = [(n * 0.6, 150, True) for n in range(4)]
    clocked, fifo = on_one_core(words, crowd), on_one_core(words, crowd, scheduler="fifo")
    assert worst_wait(clocked) < 0.05 and worst_wait(fifo) > 2
    assert not any(state.num_stalls for state in clocked)


def test_batch_work_does_not_delay_streams(words):
    states = on_one_core(words, [(0, 200, False)] * 3 + [(1, 60, True), (2, 60, True)])
    assert worst_wait(states) < 0.05 and not any(f.num_stalls for f in states if f.request.live)


def test_batch_work_does_not_starve():
    ready = [Candidate(2.0, 1, 1), Candidate(scheduler.BATCH_SLACK, 2, 2, live=False)]
    assert [select_batch(ready, 1, starving)[0].key for starving in (False, True)] == [1, 2]


def test_under_overload_new_streams_wait_or_are_refused_and_no_stream_stalls(words):
    states = on_one_core(words, [(n * 0.1, 40, True) for n in range(120)])
    assert 25 < len(states) < 60
    assert not any(state.num_stalls for state in states)
    assert worst_wait(states) < 12


def test_a_stage_that_is_well_ahead_gives_its_core_to_a_stream_about_to_underrun():
    assert [share_of_cores([4.0, 0.1], stage, 2) for stage in (0, 1)] == [0, 2]
    assert [share_of_cores([4.0, 1.0], stage, 2) for stage in (0, 1)] == [1, 1]


def test_a_talker_leaves_all_cores_to_the_vocoder_of_its_new_stream():
    before, after, vocoder = (stream_slack(None, covered, 1, 0.4) for covered in (0, 3, 0))
    assert scheduler.is_handover(before, after) and not scheduler.is_handover(after, after + 3)
    assert not scheduler.is_handover(before, stream_slack(None, 0.5, 1, 0.4))
    assert [share_of_cores([after, vocoder], stage, 2) for stage in (0, 1)] == [0, 2]
