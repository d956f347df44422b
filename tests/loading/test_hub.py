import pytest
from huggingface_hub import hf_hub_download

from omni_serve.errors import ConfigError
from omni_serve.loading import hub
from tests.loading.mock_hub import mock_hub

MODEL = "some/model"


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as server:
        server.publish({"old": b"1", "other": b"1"})
        yield server


def test_a_missing_folder_or_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"there is no folder .*nowhere"):
        hub.fetch(str(tmp_path / "nowhere"), "config.json")
    with pytest.raises(ConfigError, match=r"has no config\.json"):
        hub.fetch(str(tmp_path), "config.json")


def test_a_failed_download_says_what_to_do(upstream):
    with pytest.raises(ConfigError, match=r"cannot get a\.json of some/model.*404.*name a folder"):
        hub.fetch(MODEL, "a.json")


def test_offline_the_error_names_the_setting_and_not_the_network(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"a\.json of some/model.*HF_HUB_OFFLINE") as caught:
        hub.fetch(MODEL, "a.json")
    assert "network" not in str(caught.value)


def test_a_hub_that_never_answers_is_asked_once_and_logged(upstream, monkeypatch, caplog):
    monkeypatch.setattr(hub, "ANSWER_SECONDS", 0.3)
    upstream.answers.clear()
    with pytest.raises(ConfigError, match=r"old of some/model.*does not answer.*Timeout"):
        hub.fetch(MODEL, "old")
    assert len(upstream.asked) <= 1 and "the hub does not answer" in caplog.text


def test_a_file_of_a_later_commit_hides_no_earlier_one(upstream):
    old = hub.fetch(MODEL, "old")
    upstream.publish({"new": b"2", "old": b"2"})
    new = hub.fetch(MODEL, "new")
    assert hf_hub_download(MODEL, "old", local_files_only=True) == str(old)
    hf_hub_download(MODEL, "other")  # another program moves the ref
    upstream.asked.clear()
    assert (hub.fetch(MODEL, "old"), hub.fetch(MODEL, "new"), upstream.asked) == (old, new, [])


def test_a_pin_holds_for_files_that_are_fetched_later(upstream):
    first = upstream.main
    hub.fetch(f"{MODEL}@moving", "old")
    upstream.publish({"other": b"2"})
    for pin, content in [(upstream.main, b"2"), (first, b"1"), ("moving", b"1")]:
        assert hub.fetch(f"{MODEL}@{pin}", "other").read_bytes() == content


def test_taking_a_pin_away_gives_the_latest(upstream):
    hub.fetch(f"{MODEL}@{upstream.main}", "old")
    upstream.publish({"old": b"2"})
    assert hub.fetch(MODEL, "old").read_bytes() == b"2"
