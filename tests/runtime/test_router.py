import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from omni_serve.errors import Overloaded, StageError, Unavailable
from omni_serve.runtime.stage import worker
from tests.engines_for_tests import beeps
from tests.runtime.simulation import Simulation, assert_whole

FAULTS = [f"{o}@{s}" for o in ("raise", "crash") for s in ("thinker", "talker", "vocoder")]


def test_every_request_ends_exactly_once_whatever_happens(words, monkeypatch):
    monkeypatch.setattr(worker, "WINDOW_CHUNKS", 3)
    replicas, clients = st.integers(0, 3), st.integers(0, 20)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.sim = Simulation(words, {"talker.replicas": 2, "thinker.max_batch_size": 3}, 1)
            self.cancelled, self.kills = set(), 0

        @rule(
            length=st.integers(1, 8),
            fault=st.none() | st.sampled_from([*FAULTS, "raise@processor"]),
            live=st.booleans(),
        )
        def arrive(self, length, fault, live):
            text = [f"w{len(self.sim.clients)}.{n}" for n in range(length)]
            text.insert(length // 2, fault or "fine")
            if len(self.sim.router.admission.waiting) < 5:
                self.sim.submit(" ".join(text), live)

        @rule(at=replicas)
        def work(self, at):
            self.sim.replicas[at].work()

        @rule(at=replicas, most=st.integers(1, 9))
        def report(self, at, most):
            self.sim.replicas[at].report(most)

        @rule(turns=st.integers(1, 4))
        def run(self, turns):
            for _ in range(turns):
                self.sim.turn(readers=[])

        @rule(at=replicas)
        def kill(self, at):
            self.kills += 1
            self.sim.replicas[at].kill()

        @rule(at=replicas)
        def restart(self, at):
            self.sim.replicas[at].start()

        @rule(who=clients, cancel=st.booleans())
        def read_or_cancel(self, who, cancel):
            for client in self.sim.clients[who : who + 1]:
                client.read()
                if cancel and not client.endings:
                    self.cancelled.add(client)
                    self.sim.router.end(client.state)

        @invariant()
        def what_was_heard_is_the_start_of_the_right_reply(self):
            for client in self.sim.clients:
                assert len(client.endings) <= 1
                assert (client.prompt + " ").startswith(client.text)
                assert np.array_equal(client.audio, beeps(client.prompt)[: len(client.audio)])

        def teardown(self):
            self.sim.settle()
            self.sim.assert_nothing_is_left()
            for client in self.sim.clients:
                if client in self.cancelled:
                    assert client.endings == [None]
                elif "@" in client.prompt:
                    assert [type(ending) for ending in client.endings] == [StageError]
                elif client.endings != ["stop"]:
                    # Only a kill just as it was under suspicion can cost an innocent request.
                    assert self.kills and "each time that it ran" in str(client.endings[0])
                else:
                    assert_whole(client)

    run_state_machine_as_test(Machine, settings=settings(max_examples=100, stateful_step_count=60))


@pytest.mark.parametrize("fault", [*FAULTS, "raise@processor"])
def test_a_poisoned_request_fails_alone_naming_the_stage(words, fault):
    sim = Simulation(words)
    before, poisoned, after = map(sim.submit, ("a b c d e", f"f g {fault} h", "i j k l m n"))
    sim.settle()
    assert_whole(before)
    assert_whole(after)
    stage = fault.partition("@")[2].replace("processor", "talker")
    assert f"stage '{stage}'" in str(poisoned.endings[0])


def test_many_crashing_requests_do_not_take_an_innocent_one_along(words):
    sim = Simulation(words)
    for _ in range(7):
        sim.submit("crash@thinker", live=False)
    innocent = sim.submit("a b c", live=False)
    sim.settle()
    assert_whole(innocent)


def test_requests_join_and_leave_a_running_batch(words):
    sim = Simulation(words, {"thinker.max_batch_size": 3})
    sim.submit("a b c d", live=False)
    sim.turn()
    for prompt in ("e", "f g h", "i j"):
        sim.submit(prompt, live=False)
    sim.settle()
    batches = [" ".join(sorted(batch)) for batch in sim.replicas[0].batches]
    assert batches == ["r0", "r0 r1 r2", "r0 r2 r3", "r0 r2 r3"]


def test_speech_starts_while_the_thinker_is_still_writing(words):
    sim = Simulation(words)
    client = sim.submit("a b c d e f")
    sim.turn()
    assert len(client.audio) and client.text == "a "


def test_a_client_who_never_reads_holds_little_and_holds_up_no_one(words):
    sim = Simulation(words)
    idle, reader = sim.submit("x " * 5000, outputs=["audio"]), sim.submit("y " * 600)
    sim.settle(readers=[reader])
    assert_whole(reader)
    assert sum(payload["audio"].nbytes for _, payload in idle.unread) < 1.1 * worker.WINDOW_BYTES
    assert idle.state.subrequests[0].num_sent < 1000
    assert len(idle.state.subrequests[2].inputs) <= worker.WINDOW_CHUNKS
    sim.now += 61
    sim.router.tick()
    sim.settle()
    assert "slow_client_seconds" in str(idle.endings[0])
    sim.assert_nothing_is_left()


def test_a_cancel_frees_every_stage_before_its_next_step(words):
    sim = Simulation(words)
    client = sim.submit("x " * 100)
    sim.turn()
    sim.router.end(client.state)
    assert not any(replica.work() for replica in sim.replicas)
    sim.assert_nothing_is_left()


def test_text_alone_does_no_audio_work(words):
    sim = Simulation(words)
    client = sim.submit("a b", outputs=["text"])
    sim.settle()
    assert client.text == "a b " and not sim.replicas[1].batches


def test_an_engine_that_cannot_resume_fails_only_what_it_had_begun_to_send(words):
    engine = "tests.engines_for_tests:ForgetfulWriter"
    sim = Simulation(words, {"thinker.engine": engine})
    begun = sim.submit("a b c")
    sim.turn()
    unseen = sim.submit("d e f")
    sim.replicas[0].kill()
    assert "stage 'thinker' was killed" in str(begun.endings[0])
    sim.settle()
    assert_whole(unseen)


def test_a_replay_that_differs_fails_instead_of_splicing(words):
    sim = Simulation(words)
    client = sim.submit("drift@talker b c d")
    sim.turn()
    sim.replicas[1].kill()
    sim.settle()
    assert "replay differs" in str(client.endings[0])


def test_a_stage_that_is_given_up_fails_its_requests_and_refuses_new_ones(words):
    sim = Simulation(words)
    client = sim.submit("a b c")
    sim.replicas[2].kill(for_good=True)
    assert "stage 'vocoder'" in str(client.endings[0])
    with pytest.raises(Unavailable, match="vocoder"):
        sim.submit("d")
    sim.submit("text still works", outputs=["text"])


def test_a_request_goes_to_the_least_loaded_replica_and_stays(words):
    sim = Simulation(words, {"vocoder.replicas": 2})
    for _ in range(4):
        sim.submit("a b c")
    sim.settle()
    served = [{id for batch in replica.batches for id in batch} for replica in sim.replicas[2:]]
    assert served == [{"r0", "r2"}, {"r1", "r3"}]


def test_the_hard_bound_refuses_at_once(words):
    sim = Simulation(words, {"limits.max_requests": 2})
    sim.submit("a", live=False)
    sim.submit("b", live=False)
    with pytest.raises(Overloaded, match=r"limits\.max_requests"):
        sim.submit("c", live=False)
    sim.settle()
    sim.submit("c")


def test_a_stream_does_not_wait_for_ever_for_a_restart(words):
    sim = Simulation(words)
    stream, batch = sim.submit("a b"), sim.submit("c d", live=False)
    sim.replicas[1].kill()
    sim.now += 121
    sim.router.tick()
    assert "'talker' was killed, and is not back after 120 s" in str(stream.endings[0])
    sim.settle()
    assert_whole(batch)


def test_a_long_queue_of_streams_is_failed_to_the_last_when_a_stage_is_given_up(words):
    sim = Simulation(words, {"limits.max_wait_seconds": 3600}, cores=1)
    clients = [sim.submit("a") for _ in range(sim.pipeline.limits.max_requests)]
    sim.replicas[2].kill(for_good=True)
    assert all([type(ending) for ending in client.endings] == [StageError] for client in clients)
    sim.settle()
    sim.assert_nothing_is_left()
