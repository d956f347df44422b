"""Other people's clients against the pipeline `voice`. scripts/test_clients.sh runs these."""

import pytest

from tests.server.live import serving


@pytest.fixture(scope="session")
def server():
    with serving("--set", "thinker.sampling.temperature=0", config="voice") as server:
        yield server
