"""A result says what was spoken, and which pronunciations applied."""

import pytest

from omni_serve.types.results import SpokenPiece
from tests.engines_for_tests import split_words, write_pipeline
from tests.runtime.simulation import Simulation, assert_whole


def reporting(chunk, context):
    for payload in split_words(chunk, context):
        context.spoken.append(SpokenPiece(payload["word"]))
        yield payload


@pytest.mark.parametrize("turns", [3, 6, 9])
def test_a_restart_does_not_double_what_was_spoken(tmp_path, turns):
    overrides = {"talker.input.processor": f"{__name__}:reporting"}
    simulation = Simulation(write_pipeline(tmp_path), overrides)
    client = simulation.submit("one two three four five six seven eight nine ten")
    for _ in range(turns):
        simulation.turn()
    assert client.state.spoken and not client.endings
    simulation.replicas[1].kill()
    simulation.settle()
    assert_whole(client)
    assert [piece.text for piece in client.state.spoken["talker"]] == client.text.split()
