import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from omni_serve.errors import ConfigError
from omni_serve.vad.smart_turn import SmartTurn, features


@pytest.mark.parametrize(("seconds", "level"), [(0.3, 3000), (11, 30), (1, 0)])
def test_features_are_whispers_of_the_last_eight_seconds_padded_in_front(seconds, level):
    time = np.arange(int(16_000 * seconds)) / 16_000
    noise = np.random.default_rng(0).normal(0, 0.1, len(time))
    samples = (level * (np.sin(2000 * time**2) + noise)).astype("<i2")
    audio = np.concatenate([np.zeros(128_000), samples / 32768])[-128_000:]
    extract = WhisperFeatureExtractor(chunk_length=8)
    (expected,) = extract(audio, sampling_rate=16_000, do_normalize=True).input_features
    np.testing.assert_allclose(features(samples), expected, atol=1e-3)


def test_a_missing_or_damaged_model_is_named(tmp_path):
    (tmp_path / "bad.onnx").write_text("<html>")
    for name, cause in {
        "": "has no smart-turn",
        "x.onnx": "no file",
        "bad.onnx": "damaged",
    }.items():
        with pytest.raises(ConfigError, match=cause):
            SmartTurn(str(tmp_path / name))
