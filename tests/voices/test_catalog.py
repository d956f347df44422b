import json

import pytest
from huggingface_hub import constants

from omni_serve import AsyncOmni
from omni_serve.types.catalog import split_language_tag
from omni_serve.voices.catalog import list_voices, voice_for_language


@pytest.fixture(autouse=True)
def offline_with_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


def listed(config, download=False, **overrides):
    registry = AsyncOmni(config, overrides=overrides).voice_registry
    return {voice.id: voice for voice in list_voices(registry, download)}


def test_without_the_hub_the_known_voices_are_listed_with_a_warning(caplog):
    voices = listed("default", download=True)
    assert len(voices) > 150
    assert voices["es_MX-ald-medium"].language == "es"
    assert voices["en_GB-vctk-medium"].num_speakers == 109
    assert (voices["onyx"].alias_of, voices["onyx"].region) == ("en_US-john-medium", "US")
    assert "only known ones" in caplog.text


def test_the_hubs_own_list_wins(tmp_path):
    storage = tmp_path / "hub" / "models--rhasspy--piper-voices"
    (storage / "snapshots/abc").mkdir(parents=True)
    (storage / "refs").mkdir()
    (storage / "refs/main").write_text("abc")
    index = {"fo_FO-new-medium": {"num_speakers": 3}}
    (storage / "snapshots/abc/voices.json").write_text(json.dumps(index))
    voices = listed("default", download=True)
    assert (voices["fo_FO-new-medium"].language, voices["fo_FO-new-medium"].region) == ("fo", "FO")
    assert "es_MX-ald-medium" not in voices


def test_a_folder_lists_the_voices_that_it_holds(tmp_path):
    for path in ("mine", "de/de_DE/x/low/de_DE-x-low"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{path}.onnx").touch()
        (tmp_path / f"{path}.onnx.json").write_text('{"espeak": {"voice": "fr-fr"}}')
    (tmp_path / "half.onnx").touch()
    voices = listed("default", voice="mine", voices=None, **{"talker.model": str(tmp_path)})
    assert {name: voice.language for name, voice in voices.items()} == {
        "mine": "fr",
        "de_DE-x-low": "de",
    }


@pytest.mark.parametrize(
    ("config", "tag", "voice"),
    [
        ("default", "de", "de_DE-thorsten-medium"),
        ("default", "de-AT", "de_DE-thorsten-medium"),
        ("default", "es_MX", "es_MX-ald-medium"),
        ("default", "zh-Hans", "zh_CN-huayan-medium"),
        ("default", "ja", None),
        ("kokoro", "en-GB", "bf_alice"),
        ("kokoro", "de", None),
        ("full", "fr", "fr_FR-siwis-medium"),
    ],
)
def test_a_voice_is_found_for_a_language(config, tag, voice):
    assert voice_for_language(AsyncOmni(config).voice_registry, tag) == voice


@pytest.mark.parametrize(
    ("tag", "parts"),
    [
        ("DE", ("de", None)),
        ("pt_br.UTF-8", ("pt", "BR")),
        ("nb-NO", ("no", "NO")),
        ("", ("", None)),
    ],
)
def test_language_tags_are_read_as_people_write_them(tag, parts):
    assert split_language_tag(tag) == parts
