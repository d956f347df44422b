"""Downloads from a hub on this machine, which has one tiny checkpoint."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from omni_serve import Omni
from omni_serve.errors import ConfigError
from omni_serve.loading.checkpoint import checkpoint_folder
from tests.loading.mock_hub import mock_hub

MODEL = "some/model"
EXTRAS = ["spk_dict.pt", "chat_template.json", "preprocessor_config.json"]
NEEDED = ["config.json", "tokenizer_config.json", "model.safetensors", *EXTRAS]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as server:
        server.publish(dict.fromkeys([*NEEDED, "pytorch_model.bin"], b"{}"))
        yield server


@pytest.mark.parametrize("missing", EXTRAS)
def test_a_cache_that_another_program_filled_in_part_is_completed(hub, missing):
    for name in set(NEEDED) - {missing}:
        hf_hub_download(MODEL, name)
    assert {path.name for path in Path(checkpoint_folder(MODEL)).iterdir()} == set(NEEDED)


def test_a_whole_cache_needs_no_network_and_a_gap_in_it_is_named(hub, monkeypatch):
    folder = checkpoint_folder(MODEL)
    hub.asked.clear()
    assert (checkpoint_folder(MODEL), hub.asked) == (folder, [])
    Path(folder, "spk_dict.pt").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"spk_dict\.pt"):
        checkpoint_folder(MODEL)


def test_offline_a_cache_without_a_listing_is_taken_as_it_is(hub, monkeypatch):
    folders = {Path(hf_hub_download(MODEL, name)).parent for name in NEEDED}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert {Path(checkpoint_folder(MODEL))} == folders


def test_a_checkpoint_without_a_talker_is_refused_before_its_weights_come(hub):
    config = {"model_type": "qwen3_omni_moe", "enable_audio_output": False}
    hub.files["config.json"] = json.dumps(config).encode()
    with pytest.raises(ConfigError, match="has no talker"), Omni("qwen3-omni", MODEL):
        pass
    assert {Path(path).name for path in hub.asked if MODEL in path} == {"config.json"}


def test_a_failed_listing_is_no_finished_download(hub):
    hub.lists = False
    with pytest.raises(ConfigError, match=r"the list of the files of some/model.*403"):
        checkpoint_folder(MODEL)


def test_a_repository_without_safetensors_is_refused(hub):
    del hub.files["model.safetensors"]
    with pytest.raises(ConfigError, match=r"has no model\.safetensors.*into a folder"):
        checkpoint_folder(MODEL)


def test_a_pinned_checkpoint_is_whole_and_of_that_commit(hub):
    pinned = hub.main
    hub.publish({"model.safetensors": b"later"})
    folder = Path(checkpoint_folder(f"{MODEL}@{pinned}"))
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == dict.fromkeys(
        NEEDED, b"{}"
    )
