"""G.711, the codec of telephones, which stores one byte a sample at 8 kHz."""

import io
from typing import Literal

import numpy as np
import soundfile

RATE = 8_000
Law = Literal["ULAW", "ALAW"]


def compress(pcm: bytes, law: Law) -> bytes:
    """Encodes 16-bit samples as G.711."""
    file = io.BytesIO()
    # libsndfile gives the lowest sample the wrong sign.
    samples = np.maximum(np.frombuffer(pcm, "<i2"), -32767)
    soundfile.write(file, samples, RATE, law, format="RAW")
    return file.getvalue()


def expand(data: bytes, law: Law) -> np.ndarray:
    """Decodes G.711 to 16-bit samples."""
    file = io.BytesIO(data)
    samples, _ = soundfile.read(
        file, dtype="int16", samplerate=RATE, channels=1, format="RAW", subtype=law
    )
    return samples
