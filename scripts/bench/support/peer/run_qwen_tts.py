"""Runs the qwen-tts package, in the environment that scripts/test_qwen_tts.sh makes.

It reads pickled calls of its functions from stdin, and writes each result to stdout.
"""

import os
import pickle
import sys
import time
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
import transformers

# Only its 25 Hz codec uses these, which no released model has.
for unused in ("sox", "torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi"):
    sys.modules[unused] = ModuleType(unused)


@lru_cache(1)
def load(folder: str) -> Any:
    from qwen_tts import Qwen3TTSModel

    return Qwen3TTSModel.from_pretrained(folder, dtype=torch.float32)


def names(folder: str) -> list[list[str]]:
    """Of the weights that it expects of the model and of its codec."""
    model = load(folder).model
    return [list(part.state_dict()) for part in (model, model.speech_tokenizer.model)]


def speak(folder: str, requests: list[dict[str, Any]], **options: Any) -> dict[str, Any]:
    """One batch through its public call. A request has that call's arguments for one text."""
    tts = load(folder)
    kind, codec = tts.model.tts_model_type, tts.model.speech_tokenizer
    given = {key: [request[key] for request in requests] for key in requests[0]}
    if kind == "base":
        # One at a time, since its encoder would hear the padding of a batch.
        voices = zip(*map(given.pop, ("ref_audio", "ref_text", "x_vector_only_mode")), strict=True)
        given["voice_clone_prompt"] = [
            tts.create_voice_clone_prompt((audio, 24000), *rest)[0] for audio, *rest in voices
        ]
    codes: list[np.ndarray] = []

    def decode(encoded: list[dict[str, Any]]) -> Any:
        codes.extend(item["audio_codes"].numpy() for item in encoded)
        return type(codec).decode(codec, encoded)

    codec.decode, start = decode, time.perf_counter()
    audio, _ = getattr(tts, f"generate_{kind.replace('base', 'voice_clone')}")(**given, **options)
    return {"codes": codes, "audio": audio, "seconds": time.perf_counter() - start}


@torch.inference_mode()
def encode(model: str, samples: np.ndarray) -> np.ndarray:
    """Its encoder's codes, with the weights of a Mimi checkpoint."""
    from qwen_tts.core.tokenizer_12hz.modeling_qwen3_tts_tokenizer_v2 import (
        Qwen3TTSTokenizerV2Encoder,
    )

    encoder = Qwen3TTSTokenizerV2Encoder.from_pretrained(model)
    return encoder.encode(torch.tensor(samples)[None, None]).audio_codes[0, :16].T.numpy()


if __name__ == "__main__":
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # It prints advice.
    transformers.logging.set_verbosity_error()
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        name, args, options = pickle.load(sys.stdin.buffer)
        pickle.dump(globals()[name](*args, **options), results)
        results.flush()
