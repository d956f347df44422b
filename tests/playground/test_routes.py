"""What the server gives the page. These need no browser."""

import httpx
import pytest

from tests.server.live import serving

KEY = {"authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private") / "parrot"
    folder.mkdir()
    voices = "voices={alloy: null, onyx: high, own: /private/own.onnx}"
    flags = ["--api-key", "sesame", "--set", f"thinker.model={folder}", "--set", voices]
    with serving(*flags) as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as http:
        yield http


def test_the_page_needs_no_key_and_may_load_only_its_own_files(http):
    page = http.get("/")
    assert page.status_code == 200 and page.headers["content-type"].startswith("text/html")
    rules = dict(rule.split(" ", 1) for rule in page.headers["content-security-policy"].split("; "))
    assert rules["default-src"] == "'none'"
    assert set(rules.values()) == {"'none'", "'self'", "'script'"}


@pytest.mark.parametrize("name", ["absent.js", "..%2F__init__.py", "%00"])
def test_no_other_file_is_served(http, name):
    assert http.get(f"/playground/static/{name}").status_code == 404


@pytest.mark.parametrize("path", ["/playground/state", "/playground/timeline?id=x"])
def test_what_the_pipeline_does_is_behind_the_key(http, path):
    assert http.get(path).status_code == 401
    assert http.get(path, headers=KEY).status_code == 200


def test_each_voice_is_offered_once_and_no_folder_is_named(http):
    state = http.get("/playground/state", headers=KEY)
    assert state.json()["pipeline"]["voices"] == ["low", "high", "own"]
    assert state.json()["pipeline"]["stages"][0]["model"] == "parrot"
    assert "private" not in state.text


def test_a_request_shows_as_times_and_sizes_and_never_as_text(http, server):
    body = {"messages": [{"role": "user", "content": "my secret"}], "modalities": ["text", "audio"]}
    id = http.post("/v1/chat/completions", json=body, headers=KEY).headers["x-request-id"]
    timeline = http.get("/playground/timeline", params={"id": id}, headers=KEY)
    state = http.get("/playground/state", headers=KEY)
    assert [lane["name"] for lane in timeline.json()["stages"]] == ["thinker", "vocoder"]
    assert 0 < timeline.json()["first_audio"] <= timeline.json()["seconds"]
    assert max(state.json()["live"]["vocoder"]["batches"]) == 1
    assert "secret" not in timeline.text + state.text and id not in state.text
    assert http.get("/playground/timeline", params={"id": id[:-1]}, headers=KEY).json() is None
    assert "/playground/state" not in server.log, "polls would drown the log"
