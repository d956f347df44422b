import threading
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.config.schema import Stage
from omni_serve.engines import Abilities, ChunkEngine, Job, Setup, chunk
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.payload import per_request
from omni_serve.types.request import Request
from tests.models.driving import drive


class Speller(ChunkEngine):
    """Each letter is a chunk, with the count of letters so far. A dash is a step without one."""

    outputs = {"text": per_request()}
    resume = "marks"

    def process(self, payload, task):
        for at, letter in enumerate(payload["text"], 1):
            if letter == "!":
                raise InvalidRequest("no shouting")
            count = task.state["count"] = task.state.get("count", 0) + 1
            made = None if letter == "-" else {"text": f"{letter}{count}", "seconds": 0.5}
            if letter == "." and at == len(payload["text"]):
                return made
            yield made


class Counter(Speller):
    def finish(self, task):
        yield {"text": "="}
        yield {"text": f"{task.state.get('count', 0)} in {task.index}"}


def build(kind, threads=1, voice=None, **stage):
    return kind(Setup("stage", Stage(engine="x", **stage), threads, voice))


def texts(*words):
    return [{"text": word} for word in words]


def begin(engine, id, text, **request):
    engine.open(Job(Request(id=id, **request), frozenset(engine.outputs)))
    engine.add(id, {"text": text})


def test_state_lasts_for_a_request_and_a_failure_is_one_requests_alone():
    inputs = [texts("a-b", "c."), texts("x!"), []]
    good, bad, empty = drive(build(Counter), inputs)
    assert (good.text, good.finish_reason) == ("a1b3c4.5=5 in 2", "stop")
    assert (bad.text, str(bad.error)) == ("x1", "no shouting")
    assert empty.text == "=0 in 0"


def test_a_returned_chunk_ends_its_input_and_the_request_in_the_same_step():
    engine = build(Speller)
    begin(engine, "a", "a.")
    engine.end("a")
    first, last = engine.step(["a"]), engine.step(["a"])
    assert (first.fields, first.seconds) == ({"text": ["a1"]}, {"a": 0.5})
    assert not first.finished and not first.resting
    assert last.finished == {"a": "stop"} and last.resting == {"a"}


def test_a_chunk_that_is_no_dict_is_named():
    class Wrong(ChunkEngine):
        def process(self, payload, task):
            return [payload]

    assert "dict of fields, not list" in str(drive(build(Wrong), [texts("a")])[0].error)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.sampled_from([Speller, Counter]),
    st.sampled_from([None, "some:processor"]),
    st.lists(st.text("ab-.", max_size=3), max_size=4),
    st.sets(st.integers(0, 25)),
)
def test_crashes_after_any_steps_change_nothing(kind, processor, words, crashes):
    """As in the router and the worker, a rest drops the inputs unless there is a processor."""
    engine = build(kind, input={"processor": processor})
    (whole,) = drive(engine, [texts(*words)])
    kept, marks, heard, output = texts(*words), [], "", None
    for step in range(200):
        if step == 0 or step in crashes:
            engine.drop("a")
            engine.open(Job(Request(id="a"), frozenset(), marks))
            waiting = list(kept)
        while waiting and engine.hungry("a"):
            engine.add("a", waiting.pop(0))
        if not waiting:
            engine.end("a")
        output = engine.step(["a"])
        if output.resting and not processor:
            kept, marks = list(waiting), []
        if output.ids:
            heard, marks = heard + output.fields["text"][0], [*marks, output.marks["a"]]
        if output.finished:
            break
    assert output.finished and heard == whole.text


def test_an_input_that_comes_out_shorter_after_a_crash_costs_the_next_nothing():
    (run,) = drive(build(Speller), [texts("a", "bc")], sent=[(0, 0, 3, {})])
    assert run.text == "b2c3"


def test_a_dropped_request_closes_its_generator():
    class Tidy(ChunkEngine):
        def process(self, payload, task):
            try:
                yield
            finally:
                self.closed = True

    engine = build(Tidy)
    begin(engine, "a", "")
    engine.step(["a"])
    engine.drop("a")
    assert engine.closed


class Choir(ChunkEngine):
    outputs = {"text": per_request()}
    default_voice = "alto"

    def load(self):
        self.loaded, self.allowed, self.woken = [], threading.Event(), threading.Semaphore(0)
        self.setup = replace(self.setup, wake=self.woken.release)

    def load_voice(self, name):
        self.loaded.append(name)
        if name == "slow":
            self.allowed.wait()
        if name == "nobody":
            raise ConfigError("there is nobody")
        return name.upper()

    def process(self, payload, task):
        return {"text": task.voice}

    def sing(self, voice):
        begin(self, "a", "", voice=voice)
        while not self.ready("a"):
            self.woken.acquire()
        output = self.step(["a"])
        return output.failed.get("a") or output.fields["text"][0]


def test_a_voice_that_is_loading_holds_up_no_other_request():
    engine = build(Choir, voice="bass")
    begin(engine, "waits", "", voice="slow")
    assert engine.sing(None) == "BASS" and engine.sing("tenor") == "TENOR"
    assert not engine.ready("waits")
    engine.allowed.set()
    assert engine.sing("slow") == "SLOW" and engine.ready("waits")


def test_voices_are_kept_within_a_bound_and_a_failed_one_is_tried_again(monkeypatch):
    monkeypatch.setattr(chunk, "MAX_VOICES", 3)
    engine = build(Choir)
    for voice in ("a", "b", "a", "c", "a", "b", None):
        engine.sing(voice)
    assert engine.loaded == ["alto", "a", "b", "c", "b"]
    for _ in range(2):
        error = engine.sing("nobody")
        assert isinstance(error, InvalidRequest) and error.param == "voice"
    assert engine.loaded.count("nobody") == 2


@pytest.mark.parametrize("cores", [2, 4])
def test_parallel_requests_run_at_once_and_share_the_cores(cores):
    class Pair(ChunkEngine):
        parallel, both = True, threading.Barrier(2, timeout=60)

        def process(self, payload, task):
            self.both.wait()
            return {"threads": task.threads}

    engine = build(Pair, cores)
    for id in "ab":
        begin(engine, id, "")
    assert engine.step(engine.select(["a", "b"], cores)).fields == {"threads": [cores // 2] * 2}
    assert build(Speller, cores).select(["a", "b"], cores) == ["a"]


def test_the_default_voice_is_offered_first_since_a_request_without_one_gets_the_first():
    class Duo(Speller):
        abilities = Abilities(voices=("ann", "bob"))
        default_voice = "bob"

    assert build(Duo).abilities.voices == ("bob", "ann")
    assert build(Duo, voice="carl").abilities.voices == ("ann", "bob")
