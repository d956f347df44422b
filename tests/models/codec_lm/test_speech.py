"""Real speech: a small Llama learns two sentences as Mimi's codes, and Whisper hears it served."""

import runpy
from pathlib import Path

import httpx
import numpy as np
import pytest
import soxr
import torch
import transformers

from tests import speaking
from tests.listening import transcribe, word_error_rate
from tests.server.live import serving

pytestmark = pytest.mark.models

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples/token_talker.py"))
FIRST, SECOND = EXAMPLE["SENTENCES"]
PIPELINE = """
extends: default
voice: null
voices: null
stages:
  talker:
    engine: codec-lm.talker
    model: ./my-speech-lm
    engine_args:
      prompt: [1, "{text}", 2]
      first_code_id: 300
      codebook_size: 2048
      slots: [0, 1, 2, 3, 4, 5, 6, 7]
      end_ids: [3]
    sampling: {max_tokens: 2048}
  vocoder:
    engine: codec.vocoder
    model: kyutai/mimi
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A function that posts a speech request, and Mimi's own decoding of each sentence."""
    folder = tmp_path_factory.mktemp("speech")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    mimi = transformers.MimiModel.from_pretrained("kyutai/mimi")
    codes = {}
    decoded = {}
    for sentence in (FIRST, SECOND):
        recording = soxr.resample(speaking.speak(sentence), speaking.RATE, 24_000)
        codes[sentence] = EXAMPLE["encode"](mimi, recording)
        with torch.no_grad():
            decoded[sentence] = mimi.decode(codes[sentence].T[None]).audio_values.flatten().numpy()
    EXAMPLE["train"](codes, folder / "my-speech-lm")
    torch.set_num_threads(threads)
    (folder / "speech.yaml").write_text(PIPELINE)

    # The requests only read aloud, so the thinker need neither load nor warm up.
    no_thinker = ["--set=thinker=null", "--set=talker.input.from=null"]
    with serving(*no_thinker, config=str(folder / "speech.yaml")) as server:

        def post(text, **talker_sampling):
            body = {"input": text, "response_format": "pcm", "talker_sampling": talker_sampling}
            return httpx.post(f"{server.url}/v1/audio/speech", json=body, timeout=120)

        yield post, decoded


def samples(response):
    assert response.status_code == 200, response.text
    return np.frombuffer(response.content, "<i2") / 32767


def test_it_says_both_sentences_with_a_pause_between_them(served):
    post, decoded = served
    audio = samples(post(f"{SECOND} [pause:2s] {FIRST}", temperature=0))
    expected = np.concatenate([decoded[SECOND], np.zeros(48_000), decoded[FIRST]])
    np.testing.assert_allclose(audio, expected, atol=2e-4)
    assert word_error_rate(f"{SECOND} {FIRST}", transcribe(audio)) < 0.1


def test_a_speech_request_sets_the_talkers_sampling(served):
    post, decoded = served
    cut = samples(post(FIRST, temperature=0, max_tokens=44))
    np.testing.assert_allclose(cut, decoded[FIRST][: 5 * 1920], atol=2e-4)
    for wrong in ({"temperature": -1}, {"warmth": 1}, {"stop": "x"}):
        response = post(FIRST, **wrong)
        assert response.status_code == 400 and next(iter(wrong)) in response.text
