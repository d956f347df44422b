"""Against the qwen-tts package. scripts/test_qwen_tts.sh sets it up and runs these.

To make the two comparable:

- Our `temperature: 0` is its `do_sample=False, subtalker_dosample=False`. At any other temperature
  the code predictor samples as generation_config.json says.
- It reads the whole text first unless the model is a Base, so set `non_streaming_mode` alike.
- It speaks any text in one part and as written, so raise `part_bytes` and turn `spoken_form` off.
- Beyond 300 frames it decodes in pieces, which is approximate. Use its decoder's `forward`.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from omni_serve.models.qwen3_tts.recordings import encode, load_mimi
from omni_serve.types.voice import Voice
from scripts.bench.support.qwen_tts import qwen_tts
from tests.models.qwen3_tts.speaking import audio, codes, recording

pytestmark = pytest.mark.skipif(
    not os.environ.get("QWEN_TTS_PYTHON"), reason="run scripts/test_qwen_tts.sh"
)

KINDS = ["base", "custom_voice", "voice_design"]
TEXTS = [
    *("Hi.", "Good day to you. It rains, again!", "你好。今天下雨。", "Ask the assistant"),
    *("A", "Très bien, merci.", "No. Yes. No.", "One more, to fill the batch up."),
]
LANGUAGES = ["Auto", "English", "Chinese", "auto", "german", "French", "Auto", "Chinese"]
PRESETS = ["Vivian", "ryan", "dylan", "eric", "eric", "serena", "aiden", "uncle_fu"]
STYLES = ["", "Slowly.", "", "A deep, warm voice", "", "Whisper", "", "高兴地说"]
CLONES = [
    # In context, with text that ends before the recording's frames, with them, and after them.
    *((1.5, "Yes.", False), (1.1, "So it is.", False), (1.3, "Unused", True), (2.0, None, True)),
    *((1.0, "A transcript longer than its frames", False), (3.0, "Oui.", False)),
    *((1.2, "Ah.", False), (1.0, None, True)),
]


@pytest.fixture(scope="module")
def peer():
    with qwen_tts() as call:
        yield call


def cases(kind, whole):
    """Each request as we take it and as qwen-tts does."""
    for n, (text, language) in enumerate(zip(TEXTS, LANGUAGES, strict=True)):
        ours, theirs = {"language": language, "whole_text": whole}, {"language": language}
        if kind == "base":
            seconds, transcript, only = CLONES[n]
            ours |= {"recording": recording(n, seconds), "transcript": transcript}
            ours["x_vector_only"] = theirs["x_vector_only_mode"] = only
            theirs |= {"ref_audio": Voice(**ours).samples.copy(), "ref_text": transcript}
        else:
            style = STYLES[n] or ("A child" if kind == "voice_design" else "")
            ours["description"] = theirs["instruct"] = style
            theirs |= {"speaker": PRESETS[n]} if kind == "custom_voice" else {}
        yield Voice(**ours), theirs | {"text": text}


@pytest.mark.parametrize("whole", [False, True], ids=["streaming", "whole"])
@pytest.mark.parametrize("kind", KINDS)
def test_greedy_codes_and_audio_are_those_of_qwen_tts(peer, folder_of, engines_of, kind, whole):
    voices, requests = zip(*cases(kind, whole), strict=True)
    greedy = {"do_sample": False, "subtalker_dosample": False, "max_new_tokens": 200}
    expected = peer("speak", str(folder_of(kind)), requests, non_streaming_mode=whole, **greedy)
    assert sum(map(len, expected["audio"])) > 8 * 5 * 1920
    for batch, graphs in [(1, False), (3, False), (8, False), (8, True)]:
        engines, batches = engines_of(kind, graphs=graphs), []
        runs = engines.talk(TEXTS, voices, voice=PRESETS, batch=batch, batches=batches)
        assert max(map(len, batches)) == batch
        spoken = engines.voice(runs, batch=batch)
        for run, heard, frames, samples in zip(
            runs, spoken, expected["codes"], expected["audio"], strict=True
        ):
            assert run.finish_reason == "stop"
            np.testing.assert_array_equal([*run.joined("reference"), *codes(run)], frames)
            # It finds the end of the recording's own audio by a ratio, which can round down.
            assert 0 <= len(samples) - len(audio(heard)) <= 1 and samples.std() > 0.02
            np.testing.assert_allclose(audio(heard), samples[-len(audio(heard)) :], 0, 1e-4)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_tiny_checkpoint_has_exactly_the_weights_that_qwen_tts_expects(peer, folder_of, kind):
    files = [folder_of(kind) / part / "model.safetensors" for part in ("", "speech_tokenizer")]
    expected = peer("names", str(folder_of(kind)))
    assert [sorted(load_file(file)) for file in files] == [sorted(names) for names in expected]


@pytest.mark.models
def test_the_encoder_gives_the_codes_of_qwen_tts_on_mimis_real_weights(peer):
    """The recording is longer than the encoder's attention window, of ten seconds."""
    folder = Path(snapshot_download("kyutai/mimi", allow_patterns=["*.json", "*.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    samples = Voice(recording=recording(0, 12.03)).samples.copy()
    ours = encode(load_mimi(config, load_file(folder / "model.safetensors")), samples, 16)
    assert ours.shape == (151, 16) and len(np.unique(ours)) > 200
    np.testing.assert_array_equal(ours, peer("encode", str(folder), samples))
