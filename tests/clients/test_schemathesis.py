"""Requests generated from the server's own OpenAPI description never get a 5xx."""

import collections

import pytest
from hypothesis import HealthCheck, given, settings

schemathesis = pytest.importorskip("schemathesis", reason="run scripts/test_clients.sh")
pytestmark = pytest.mark.models

WORK = ["/v1/audio/speech", "/v1/chat/completions"]
LISTS = ["/v1/models", "/v1/models/{name}", "/v1/audio/models", "/v1/audio/voices"]
# Nearly every random value of these is refused, and the request would never reach a model.
NARROW = {
    *("voice", "sample_rate", "word_timings", "audio", "n", "store", "logprobs", "top_logprobs"),
    *("logit_bias", "tool_choice", "lang_code", "sampling_params_list"),
}
QUESTION = {"role": "user", "content": "Why?"}


@pytest.fixture(scope="module")
def schema(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def is_text(message):
    return isinstance(message.get("content"), str)


def fuzz(operation, mode, examples, without=frozenset()):
    statuses = collections.Counter()

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=schemathesis.GenerationMode(mode)))
    def call(case):
        if isinstance(case.body, dict):
            case.body = {key: value for key, value in case.body.items() if key not in without}
            if "messages" in case.body:
                case.body["max_completion_tokens"] = 4
            if "messages" in case.body and without:
                case.body["messages"] = [*filter(is_text, case.body["messages"]), QUESTION]
        response = case.call(timeout=300)
        assert response.status_code < 500, response.text
        statuses[response.status_code] += 1

    call()
    print(dict(statuses))
    return statuses


@pytest.mark.parametrize("path", WORK)
@pytest.mark.parametrize("mode", ["positive", "negative"])
def test_random_bodies(schema, path, mode):
    assert fuzz(schema[path]["POST"], mode, 60)[400]


@pytest.mark.parametrize("path", WORK)
def test_random_bodies_that_reach_the_models(schema, path):
    assert fuzz(schema[path]["POST"], "positive", 40, NARROW)[200] >= 10


@pytest.mark.parametrize("path", [*LISTS, "/health", "/metrics"])
def test_random_reads(schema, path):
    assert fuzz(schema[path]["GET"], "positive", 20)[200]
