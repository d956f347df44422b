"""The operator's secrets reach no client, and a trace replaces none of the operator's files."""

import asyncio
import json
import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve import AsyncOmni
from omni_serve.errors import ConfigError, Unavailable
from omni_serve.runtime.observe.trace import Trace
from omni_serve.runtime.redaction import hide_secrets
from tests.engines_for_tests import Talker
from tests.runtime.simulation import Simulation
from tests.runtime.test_processes import replica, until

KEY = "sk-0123456789"


class LosesItsServer(Talker):
    """It starts once. After that its error quotes its key and an internal address."""

    def __init__(self, setup):
        marker = os.environ["STARTED_MARKER"]
        if os.path.exists(marker):
            raise ConfigError(f"http://inner.invalid/v1 refused {os.environ['MODEL_KEY']}")
        open(marker, "x").close()
        super().__init__(setup)


@pytest.mark.parametrize("inherited", [False, True])
def test_an_engines_error_reaches_the_client_without_keys_or_urls(words, monkeypatch, inherited):
    def fail(self, word):
        raise OSError(f"401 for url 'http://inner.invalid:9/v1?x=1' with {KEY}")

    monkeypatch.setattr(Talker, "obey", fail)
    overrides = {}
    if inherited:
        monkeypatch.setenv("MODEL_KEY", KEY)
    else:
        overrides["talker.env.MODEL_KEY"] = KEY
    sim = Simulation(words, overrides)
    client = sim.submit("a")
    sim.settle()
    assert str(client.endings[0]) == "stage 'talker' failed: OSError: 401 for url '<URL>' with ***"


def test_health_says_why_a_stage_failed_without_keys_or_urls(words, tmp_path):
    overrides = {
        "talker.engine": "tests.runtime.test_redaction:LosesItsServer",
        "talker.env": {"MODEL_KEY": KEY, "STARTED_MARKER": str(tmp_path / "started")},
        "supervision.max_restarts": 1,
    }

    async def main():
        async with AsyncOmni(words, overrides=overrides) as omni:
            os.kill(replica(omni, "talker")["pid"], signal.SIGKILL)
            await until(lambda: omni.health()["status"] == "failed")
            assert "<URL> refused ***" in replica(omni, "talker")["error"]
            with pytest.raises(Unavailable, match=r"<URL> refused \*\*\*"):
                omni.stream("a")

    asyncio.run(main())


@given(st.text("abcXYZ019%:@!-_.", min_size=1), st.sampled_from(["", "/v1", ":80/a@b?n=1"]))
def test_a_url_loses_its_password_and_nothing_else(password, rest):
    text = f"see https://me:{password}@model.invalid{rest} now"
    assert hide_secrets(text) == f"see https://***@model.invalid{rest} now"


def test_a_trace_replaces_an_earlier_trace_but_no_other_file(tmp_path):
    path = tmp_path / "trace.json"
    path.touch()
    for _ in range(2):
        Trace(path).close()
        assert len(json.loads(path.read_text())) == 1
    path.write_text('[{"prompt": "mine"}]')
    with pytest.raises(ConfigError, match="not an earlier trace"):
        Trace(path)
    assert path.read_text() == '[{"prompt": "mine"}]'
