"""Other people's clients against the pipeline `voice`. scripts/test_clients.sh runs these."""

from importlib.resources import files

import pytest

from tests.server.live import serving


@pytest.fixture(scope="session")
def server():
    turn_model = files("pipecat") / "audio/turn/smart_turn/data"  # Its makers ship it there too.
    flags = ["--set=thinker.sampling.temperature=0", f"--set=turn_model={turn_model}"]
    with serving(*flags, config="voice") as server:
        yield server
