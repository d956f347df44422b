"""What a step may return, and how a slip is named."""

import numpy as np
import pytest

from omni_serve.errors import PayloadError
from omni_serve.payload import per_request
from tests.engines_for_tests import Writer
from tests.runtime.simulation import Simulation, assert_whole


class Loose(Writer):
    """Its tokens are tensors, as from `argmax`, and None stands for "not yet"."""

    outputs = {"text": per_request(), "token_ids": per_request()}

    def step(self, ids):
        output = super().step(ids)
        output.fields["token_ids"] = [[np.array(7)] for _ in output.ids]
        output.finished = {id: output.finished.get(id) for id in output.ids or ids}
        output.failed = dict.fromkeys(ids)
        return output


def test_loose_types_that_have_a_meaning_are_taken(words):
    simulation = Simulation(words, {"thinker.engine": f"{__name__}:Loose"})
    client = simulation.submit("a b c")
    simulation.settle()
    assert_whole(client)


@pytest.mark.parametrize(
    ("name", "value"),
    [("seconds", [0.1]), ("finished", {"r0"}), ("failed", {"r0": "no"}), ("ids", "r0")],
)
def test_a_wrong_type_fails_the_request_with_the_name_of_its_field(words, name, value):
    simulation = Simulation(words)
    engine = simulation.replicas[1].engine
    step = engine.step

    def slip(ids):
        output = step(ids)
        setattr(output, name, value)
        return output

    engine.step = slip
    client = simulation.submit("a b")
    simulation.settle()
    (error,) = client.endings
    assert isinstance(error, PayloadError) and f"Output.{name} must be" in str(error)
