"""Decodes and checks the recording of a voice that is to be cloned."""

import numpy as np

from omni_serve.errors import InvalidRequest
from omni_serve.types.request import SAMPLE_RATE

MIN_SECONDS = 1
MAX_SECONDS = 60
_SILENCE_RMS = 10 ** (-60 / 20)
_WINDOW = SAMPLE_RATE // 20
_MIN_AUDIBLE_WINDOWS = 4
"""A recording with fewer audible windows than this holds a click at most, and no voice."""


def decode_reference(data: bytes, param: str) -> bytes:
    """Returns a recording as mono little-endian float32 at 24 kHz. Errors name the field `param`.

    Decoding blocks, so an event loop should call this in a thread.
    """
    try:
        return _decode_and_check(data).astype("<f4").tobytes()
    except InvalidRequest as error:
        raise InvalidRequest(f"{param}: {error}", param) from None


def _decode_and_check(data: bytes) -> np.ndarray:
    from omni_serve.audio.decode import decode_pieces  # It imports PyAV, which is slow.

    pieces = []
    num_samples = 0
    # The decoder's limit is set higher than ours, because its message names another setting.
    for piece in decode_pieces(data, SAMPLE_RATE, 2 * MAX_SECONDS):
        pieces.append(piece)
        num_samples += len(piece)
        if num_samples > MAX_SECONDS * SAMPLE_RATE:
            raise InvalidRequest(f"the recording is longer than {MAX_SECONDS} seconds; cut it")
    seconds = num_samples / SAMPLE_RATE
    if seconds < MIN_SECONDS:
        raise InvalidRequest(f"the recording is under a second ({seconds:.2f} s); give 3 to 15")

    samples = np.concatenate(pieces)
    windows = samples[: num_samples // _WINDOW * _WINDOW].reshape(-1, _WINDOW)
    if np.count_nonzero(windows.std(axis=1) > _SILENCE_RMS) < _MIN_AUDIBLE_WINDOWS:
        raise InvalidRequest("the recording is silent; check the microphone")
    return samples / max(1.0, np.abs(samples).max())
