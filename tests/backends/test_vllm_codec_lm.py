"""`codec-lm.talker` on vLLM."""

import numpy as np
import yaml

from tests.backends.vllm_stages import on_cpu, serving
from tests.models.codec_lm import test_talker as talker
from tests.models.codec_lm.test_vocoder import save_codec


def test_vllm_takes_the_likeliest_token_that_each_slot_allows(tmp_path):
    model = talker.save_model(tmp_path / "model")
    decode = save_codec(tmp_path, "snac")
    stages = {
        "talker": {
            "engine": "codec-lm.talker",
            "model": "./model",
            "engine_args": {**talker.LAYOUT, "backend": "vllm"},
            "sampling": {"temperature": 0.0, "max_tokens": talker.MAX_TOKENS},
        },
        "vocoder": {
            "engine": "codec.vocoder",
            "model": str(tmp_path),
            "input": {"from": "talker"},
            "output": "audio",
        },
    }
    path = tmp_path / "codec.yaml"
    path.write_text(yaml.safe_dump({"stages": stages}))
    overrides = {}
    for key, value in on_cpu().items():
        key = key.replace("thinker.", "talker.").replace("engine_args.", "engine_args.vllm.")
        overrides[key] = value

    with serving(path, None, overrides) as served:
        results = served.ask_all(talker.TEXTS, verbatim=True)
    for text, result in zip(talker.TEXTS, results, strict=True):
        frames = talker.as_frames(talker.greedy(talker.on_torch(model), text))
        np.testing.assert_allclose(result.audio, decode(frames), atol=1e-5)
