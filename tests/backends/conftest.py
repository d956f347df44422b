"""Real vLLM, Ray and llama-server. scripts/test_backends.sh sets them up and runs these."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _set_up():
    if not os.environ.get("OMNI_SERVE_BACKENDS"):
        pytest.skip("run scripts/test_backends.sh")
