"""The record that the playground draws: true to the steps, and bounded."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.runtime.observe import activity as limits
from omni_serve.runtime.observe.activity import Activity
from omni_serve.runtime.request_state import RequestState
from omni_serve.types.request import Request


def state(id, at=100.0):
    return RequestState(Request(id=id), None, 1, at)


def test_a_spoken_turn_starts_with_the_transcription_that_counted():
    activity = Activity(["listener", "thinker"])
    for id, at in [("item_a-1", 99.0), ("item_a-2", 100.0), ("item_b-1", 100.1)]:
        heard = state(id, at)
        activity.record_step("listener", 1, [heard], at, at + 0.25)
        activity.record_end(heard, "done", at + 0.25)
    reply = state("resp", 100.5)
    activity.record_step("thinker", 3, [reply], 100.5, 100.75)
    reply.record_audio(1.0, 101.0)
    lane = {"steps": 1, "seconds": 0.25}
    assert activity.timeline("resp", "item_a", 102.0) == {
        "outcome": "running",
        "seconds": 2.0,
        "first_audio": 1.0,
        "stages": [
            {"name": "listener", "spans": [[0.0, 0.25]], "batch": 1, **lane},
            {"name": "thinker", "spans": [[0.5, 0.75]], "batch": 3, **lane},
        ],
    }
    activity.record_end(reply, "cancelled", 102.5)
    alone = activity.timeline("resp", None, 200.0)
    assert (alone["outcome"], alone["seconds"], alone["first_audio"]) == ("cancelled", 2.0, 0.5)
    assert [lane["name"] for lane in alone["stages"]] == ["thinker"]


@given(st.lists(st.tuples(st.floats(0, 5), st.floats(0, 1)), min_size=1, max_size=8))
def test_a_long_request_keeps_few_spans_that_cover_all_its_steps(pattern):
    activity, request, steps, now = Activity(["talker"]), state("long", 0.0), [], 0.0
    for pause, seconds in pattern * 50:
        steps.append((now + pause, now := now + pause + seconds))
        activity.record_step("talker", 1, [request], *steps[-1])
    (lane,) = activity.timeline("long", None, now)["stages"]
    assert len(lane["spans"]) <= limits.MAX_SPANS and lane["steps"] == len(steps)
    assert lane["seconds"] == pytest.approx(sum(end - start for start, end in steps), abs=1e-3)
    for start, end in steps:
        assert any(a - 1e-4 <= start and end <= b + 1e-4 for a, b in lane["spans"])


def test_only_the_latest_requests_are_kept():
    activity = Activity(["talker"])
    for number in range(limits.MAX_ENDED + 1):
        request = state(f"r{number}")
        activity.record_step("talker", 1, [request], 100.0, 101.0)
        activity.record_end(request, "done", 101.0)
    assert activity.timeline("r0", None, 102.0) is None
    assert activity.timeline("r1", None, 102.0)["outcome"] == "done"


def test_batch_sizes_are_each_ticks_largest_and_age_out():
    activity = Activity(["talker"])
    for end, size in [(100.1, 2), (100.2, 5), (100.3, 1), (101.1, 3)]:
        activity.record_step("talker", size, [], end - 0.05, end)
    assert activity.batches("talker", 101.6) == [0] * (limits.NUM_BUCKETS - 4) + [5, 0, 3, 0]
    assert activity.batches("talker", 140.0) == [0] * limits.NUM_BUCKETS
