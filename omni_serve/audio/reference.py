"""A recording of someone's voice, as a model that clones takes it."""

import numpy as np

from omni_serve.audio.decode import decode_pieces
from omni_serve.errors import InvalidRequest
from omni_serve.types.request import SAMPLE_RATE

MIN_SECONDS, MAX_SECONDS = 1, 60
_SILENCE = 10 ** (-60 / 20)
_WINDOW = SAMPLE_RATE // 20
_AUDIBLE_WINDOWS = 4
"""A click is no voice."""


def decode_reference(data: bytes, param: str) -> bytes:
    """For `Voice.recording`. It blocks."""
    try:
        return _checked(data).astype("<f4").tobytes()
    except InvalidRequest as error:
        raise InvalidRequest(f"{param}: {error}", param) from None


def _checked(data: bytes) -> np.ndarray:
    pieces = []
    # The decoder's own limit, whose message names another setting, is never the first reached.
    for piece in decode_pieces(data, SAMPLE_RATE, 2 * MAX_SECONDS):
        pieces.append(piece)
        if sum(map(len, pieces)) > MAX_SECONDS * SAMPLE_RATE:
            raise InvalidRequest(f"the recording is longer than {MAX_SECONDS} seconds; cut it")
    samples = np.concatenate(pieces)
    if (seconds := len(samples) / SAMPLE_RATE) < MIN_SECONDS:
        raise InvalidRequest(f"the recording is under a second ({seconds:.2f} s); give 3 to 15")
    windows = samples[: len(samples) // _WINDOW * _WINDOW].reshape(-1, _WINDOW)
    if np.count_nonzero(windows.std(axis=1) > _SILENCE) < _AUDIBLE_WINDOWS:
        raise InvalidRequest("the recording is silent; check the microphone")
    return samples / max(1.0, np.abs(samples).max())
