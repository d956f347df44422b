"""An outside talker that chooses vLLM."""

import runpy
from pathlib import Path

import numpy as np
import transformers

from tests.backends.vllm_stages import on_cpu, serving
from tests.models.causal_lm.test_causal_lm import generate, save

TALKERS = Path(__file__).parents[1] / "generation"


def test_an_outside_talker_on_vllm_equals_generate(tmp_path):
    model = save(tmp_path, "llama", hidden_size=128, head_dim=32, initializer_range=0.1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    decode = runpy.run_path(str(TALKERS / "tone_talker.py"))["decode"]
    overrides = {
        "thinker": None,
        "talker.input.from": None,
        "talker.model": str(tmp_path),
        "talker.sampling": {"temperature": 0.0, "max_tokens": 8},
        "talker.engine_args.backend": "vllm",
    }
    for key, value in on_cpu().items():
        key = key.replace("thinker.", "talker.").replace("engine_args.", "engine_args.vllm.")
        overrides[key] = value
    texts = [["Hello there."], ["Is it far?", "It is near."]]

    with serving(TALKERS / "tone_talker.yaml", None, overrides) as served:
        results = served.ask_all([" ".join(sentences) for sentences in texts], verbatim=True)
    for sentences, result in zip(texts, results, strict=True):
        tokens = [t for one in sentences for t in generate(model, tokenizer.encode(one), 8)]
        expected = np.concatenate([decode(token) for token in tokens if token != 256])
        np.testing.assert_array_equal(result.audio, expected)
