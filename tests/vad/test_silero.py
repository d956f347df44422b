from pathlib import Path

import numpy as np

from omni_serve.audio.decode import decode_audio
from omni_serve.loading.onnx.session import open_session
from omni_serve.vad import silero

SPEECH = Path(__file__).parents[1] / "french.ogg"


def test_the_rewritten_graph_gives_the_probabilities_of_the_released_one(monkeypatch):
    samples = np.pad(decode_audio(SPEECH.read_bytes(), silero.RATE, 60), silero.RATE) * 32768
    rewritten = silero.Vad().feed(samples)
    released = open_session(str(silero.model_path()))
    monkeypatch.setattr(silero, "model", lambda: released)
    assert min(rewritten) < 0.1 and max(rewritten) > 0.9
    np.testing.assert_allclose(rewritten, silero.Vad().feed(samples), atol=1e-4)
