import pytest

from omni_serve.backends import hub
from omni_serve.errors import ConfigError


def test_a_missing_folder_or_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"there is no folder .*nowhere"):
        hub.fetch(str(tmp_path / "nowhere"), "config.json")
    with pytest.raises(ConfigError, match=r"has no config\.json"):
        hub.fetch(str(tmp_path), "config.json")


def test_a_failed_download_says_what_to_do(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"cannot get a\.json of some/model.*name a folder"):
        hub.fetch("some/model", "a.json")
