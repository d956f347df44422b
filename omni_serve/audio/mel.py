"""Whisper's mel spectrogram of audio at 16 kHz, for which transformers would have to load torch."""

from functools import cache

import numpy as np

RATE = 16_000
FFT_SIZE = 400
HOP_LENGTH = 160
_HANN_WINDOW = np.hanning(FFT_SIZE + 1)[:-1].astype(np.float32)


def power_spectrogram(samples: np.ndarray) -> np.ndarray:
    """Returns [frames, frequencies], with a frame for each whole hop."""
    padded = np.pad(samples, FFT_SIZE // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, FFT_SIZE)[::HOP_LENGTH][:-1]
    # NumPy works in float32 only if it has to scale the result, and that takes half as long.
    spectra = np.fft.rfft(frames * _HANN_WINDOW, norm="ortho")
    return np.abs(spectra) ** 2 * FFT_SIZE


@cache
def mel_filters(num_bands: int) -> np.ndarray:
    """Returns Slaney's filters, [bands, frequencies]. They are linear up to 1 kHz, or mel 15."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / log_step, num_bands + 2)
    edges_hz = 1000 * np.where(mels < 15, mels / 15, np.exp(log_step * (mels - 15)))
    bins_hz = np.fft.rfftfreq(FFT_SIZE, 1 / RATE)
    filters = []
    for band in range(num_bands):
        low, centre, high = edges_hz[band : band + 3]
        filters.append(np.interp(bins_hz, [low, centre, high], [0, 2 / (high - low), 0]))
    return np.array(filters, np.float32)
