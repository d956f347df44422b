"""The runtime makes the pauses for engines that know nothing of them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.engines import ChunkEngine, processor
from omni_serve.payload import per_request
from omni_serve.runtime.stage.worker import WINDOW_BYTES
from tests.engines_for_tests import Beeper, beeps, write_pipeline
from tests.runtime.simulation import Simulation

HERE = "tests.runtime.test_pauses"
CASCADE = {"talker.input.processor": "stage_processors.cascade:thinker2talker"}
TEXT = "[pause:0.5s] One two. [pause:2.5s] Three [pause:0.1s] four. Five six. [pause:1s]"


def silence(seconds):
    return np.zeros(round(seconds * 24_000), np.float32)


EXPECTED = np.concatenate(
    [
        *(silence(0.5), beeps("One two."), silence(2.5), beeps("Three"), silence(0.1)),
        *(beeps("four. Five six."), silence(1)),
    ]
)


class ReplayedTalker(ChunkEngine):
    inputs = ("text",)
    outputs = {"word": per_request(), "greeting": per_request("first")}

    def process(self, payload, task):
        assert payload["text"]
        for word in payload["text"].split():
            yield {"word": word, "greeting": None if task.state else "hello"}
            task.state["greeted"] = True


class MarkedTalker(ReplayedTalker):
    resume = "marks"


class ReplayedBeeper(Beeper):
    """`Beeper` resumes from its checkpoints, which a stage with a processor does not have."""

    resume = "replay"


@processor(needs=["word"], gives=["word"], sees_pauses=True)
def in_threes(chunk, context):
    held = context.state.setdefault("held", [])
    if chunk.payload:
        held.append(chunk["word"])
    if len(held) == 3 or chunk.last or chunk.pause:
        yield from ({"word": word} for word in held)
        held.clear()


@processor(needs=["word"], gives=["word"])
def unaware(chunk, context):
    if not chunk.last or chunk.payload:
        yield {"word": chunk["word"]}


@pytest.mark.parametrize("talker", ["ReplayedTalker", "MarkedTalker"])
@pytest.mark.parametrize("grouping", [None, f"{HERE}:in_threes", f"{HERE}:unaware"])
def test_a_pause_is_heard_once_and_in_its_place_whatever_crashes(tmp_path, talker, grouping):
    path = write_pipeline(tmp_path)
    overrides = {**CASCADE, "talker.engine": f"{HERE}:{talker}"}
    if grouping:
        overrides["vocoder.input.processor"] = grouping
        overrides["vocoder.engine"] = f"{HERE}:ReplayedBeeper"

    @settings(max_examples=12, deadline=None, derandomize=True)
    @given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 2)), max_size=3))
    def check(crashes):
        simulation = Simulation(path, overrides)
        client = simulation.submit(TEXT)
        for turns, replica in crashes:
            for _ in range(turns):
                simulation.turn()
            simulation.replicas[replica].kill()
        simulation.settle()
        assert client.endings == ["stop"]
        np.testing.assert_array_equal(client.audio, EXPECTED)

    check()


def test_a_long_pause_waits_for_a_client_that_does_not_read(tmp_path):
    overrides = {**CASCADE, "talker.engine": f"{HERE}:MarkedTalker"}
    simulation = Simulation(write_pipeline(tmp_path), overrides)
    client = simulation.submit("One. [pause:60s] Two.", outputs=["audio"])
    simulation.settle(readers=[])
    assert sum(payload["audio"].nbytes for _, payload in client.unread) < 1.2 * WINDOW_BYTES
    simulation.settle()
    assert len(client.audio) == len(beeps("One. Two.")) + 60 * 24_000
