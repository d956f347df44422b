"""What an operator sees of a server: its version, its metrics and its stages' log lines."""

import re
import socket
import warnings

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omni_serve.version import VERSION
from tests.engines_for_tests import Talker, write_pipeline
from tests.server.live import eventually, serving

KEY = {"authorization": "Bearer sesame"}


class NoisyTalker(Talker):
    def __init__(self, setup):
        from huggingface_hub.utils import logging as hub_logging
        from huggingface_hub.utils import tqdm as hub_tqdm
        from tqdm import tqdm

        super().__init__(setup)
        list(tqdm(range(3), desc="a bar"))
        list(hub_tqdm(range(3), desc="a bar", disable=False))
        hub_logging.get_logger("huggingface_hub.noise").warning("the hub's line")
        warnings.warn("a warning of Python's", stacklevel=1)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    config = write_pipeline(tmp_path_factory.mktemp("words"))
    flags = ["--api-key=sesame", "--wyoming-port=0", f"--set=talker.engine={__name__}:NoisyTalker"]
    with serving(*flags, config=str(config)) as server:
        yield server


def test_the_version_is_in_health_the_metrics_and_the_log(watched):
    assert httpx.get(f"{watched.url}/health").json()["version"] == VERSION
    assert watched.metric(f'omni_build_info{{version="{VERSION}"}}') == 1
    assert f"INFO omni-serve {VERSION} is starting" in watched.log


def test_stages_log_once_in_the_fronts_format_and_draw_no_bar(watched):
    start = r"(?m)^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d{4} "
    assert re.search(start + "INFO serving on", watched.log)
    assert re.search(start + "WARNING the hub's line", watched.log)
    assert re.search(start + "WARNING .*a warning of Python's", watched.log)
    assert watched.log.count("the hub's line") == 1
    assert "a bar" not in watched.log
    assert [line for line in watched.log.splitlines() if not re.match(start, line)] == []


def test_responses_are_counted_by_status_under_no_path_of_a_clients(watched):
    speech = f"{watched.url}/v1/audio/speech"
    for headers in ({}, {}, KEY):
        httpx.post(speech, json={"input": ""}, headers=headers)
    httpx.get(f"{watched.url}/xyzzy")
    with pytest.raises(InvalidStatus):
        connect(f"ws://127.0.0.1:{watched.port}/v1/realtime")

    def count(route, status):
        return watched.metric(f'omni_http_responses_total{{route="{route}",status="{status}"}}')

    assert count("/v1/audio/speech", 401) == 2
    assert count("/v1/audio/speech", 400) == 1
    assert count("(unknown path)", 404) == 1
    assert count("/v1/realtime", 401) == 1


def test_open_sessions_are_counted_by_protocol(watched):
    def counts():
        protocols = ("realtime", "speech", "wyoming")
        return [watched.metric(f'omni_sessions_open{{protocol="{name}"}}') for name in protocols]

    base = f"ws://127.0.0.1:{watched.port}/v1"
    wyoming_port = int(re.search(r"Wyoming on tcp://\S+:(\d+)", watched.log)[1])
    with (
        connect(f"{base}/realtime", additional_headers=KEY),
        connect(f"{base}/realtime", additional_headers=KEY),
        connect(f"{base}/audio/speech/stream", additional_headers=KEY),
        socket.create_connection(("127.0.0.1", wyoming_port)),
    ):
        eventually(lambda: counts() == [2, 1, 1])
    eventually(lambda: counts() == [0, 0, 0])
