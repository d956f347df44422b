import numpy as np
import pytest

from omni_serve.config.schema import Stage
from omni_serve.errors import ConfigError
from omni_serve.models.kokoro.talker import KokoroTalker
from omni_serve.models.kokoro.vocoder import KokoroVocoder
from omni_serve.models.kokoro.voices import KokoroVoices, dialect


@pytest.fixture
def voices(tmp_path):
    for name, value in {"af_one": 1, "bm_four": 4, "zf_nine": 9}.items():
        np.full((510, 256), value, "<f4").tofile(tmp_path / f"{name}.bin")
    np.full((510, 256), np.nan, "<f4").tofile(tmp_path / "af_nan.bin")
    (tmp_path / "af_cut.bin").write_bytes(b"1234")
    return KokoroVoices("unused/model", str(tmp_path))


@pytest.mark.parametrize(
    ("voice", "value"), [("af_one", 1), ("af_one+bm_four", 2.5), ("af_one(2) + bm_four(1.0)", 2)]
)
def test_a_blend_is_the_weighted_mean(voices, voice, value):
    assert np.array_equal(voices.styles(voice), np.full((510, 256), value))


@pytest.mark.parametrize(
    ("voice", "cause"),
    [
        ("af_two", "unknown voice 'af_two'.*af_one"),
        ("af_one+", "nor a blend"),
        ("af_one(0)", "nor a blend"),
        ("../af_one", "nor a blend"),
        ("af_cut", "cannot load .*af_cut.bin"),
        ("af_nan", "cannot load .*af_nan.bin.*not finite"),
    ],
)
def test_a_bad_voice_is_refused_with_its_cause(voices, voice, cause):
    with pytest.raises(ConfigError, match=cause):
        voices.styles(voice)


def test_a_voice_brings_its_language_and_is_listed_only_if_we_can_speak_it(voices):
    assert [dialect(v) for v in ("af_one", "ef_dora+af_one", "mine")] == ["en-us", "es", "en-us"]
    assert "zf_nine" not in voices.names
    with pytest.raises(ConfigError, match="phonemizer"):
        dialect("zf_nine")


@pytest.mark.parametrize("half", [KokoroTalker, KokoroVocoder])
def test_its_voices_are_told_by_their_names_or_files(half, tmp_path):
    (tmp_path / "voices").mkdir()
    (tmp_path / "voices/mine.bin").touch()
    hub = Stage(engine="x")
    assert all(half.has_voice(hub, v) for v in ("af_heart", "af_bella(2) + af_sky", "af_typo"))
    assert not any(half.has_voice(hub, v) for v in ("mine", "af_ZA-one-low", "af_x.onnx", ""))
    assert half.has_voice(Stage(engine="x", model=str(tmp_path)), "mine(2)+af_sky")
    assert KokoroTalker.has_voice(
        Stage(engine="x", engine_args={"voices": f"{tmp_path}/voices"}), "mine"
    )


def test_each_half_names_the_local_files_that_it_loads_for_a_voice(tmp_path):
    names = ["onnx/model.onnx", "tokenizer.json", "voices/af_heart.bin", "voices/af_sky.bin"]
    graph, tokenizer, heart, sky = paths = [tmp_path / name for name in names]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    local = Stage(engine="x", model=str(tmp_path))
    assert KokoroTalker.voice_files(local, None) == [graph, tokenizer, heart]
    assert KokoroTalker.voice_files(local, "af_sky(2) + af_heart") == [graph, tokenizer, sky, heart]
    assert KokoroVocoder.voice_files(local, "af_sky") == [graph]
    for unknown in ("af_nobody", "../af_sky+", "x" * 5000, "\0"):
        assert KokoroTalker.voice_files(local, unknown) == [graph, tokenizer]

    assert KokoroTalker.voice_files(Stage(engine="x"), "af_sky") == []
    voices_only = Stage(engine="x", engine_args={"voices": str(sky.parent)})
    assert KokoroTalker.voice_files(voices_only, "af_sky") == [sky]


def test_advice_names_the_stage():
    with pytest.raises(ConfigError, match=r"kokoro_talker\.engine_args\.voices"):
        KokoroVoices("/no/such/folder", None, "kokoro_talker").styles("af_heart")
