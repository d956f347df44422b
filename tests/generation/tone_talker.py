"""An outside talker for the tests of `TokenEngine`.

It makes tones, not speech: its model is a text model, and `decode` stands where a codec would.
"""

import numpy as np

from omni_serve import TokenEngine
from omni_serve.payload import per_request

RATE = 24_000


def decode(token: int) -> np.ndarray:
    """80 ms of sound, at a pitch of the token's own."""
    pitch = 220 * 2 ** (token % 360 / 120)
    return (0.3 * np.hanning(1920) * np.sin(2 * np.pi * pitch * np.arange(1920) / RATE)).astype("f")


class Talker(TokenEngine):
    """It runs the stage's `model`: in int8 on a CPU, as graphs on a GPU, or on vLLM if asked."""

    inputs = ("text",)
    outputs = {"audio": per_request(), "sample_rate": per_request()}

    def prompt(self, payload, request):
        # Whatever looks like a control token in the text stays text.
        return self.tokenizer.encode(payload["text"], split_special_tokens=True)

    def chunk(self, payload, tokens, last):
        silent = tokens[-1] in self.end_tokens
        audio = np.zeros(0, np.float32) if silent else decode(tokens[-1])
        return {"audio": audio, "sample_rate": RATE}
