"""The short-time spectrum of Kokoro's source signal."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from omni_serve.kernels.convolution import padded, share
from omni_serve.loading.onnx.builder import Builder, floats
from omni_serve.loading.onnx.session import open_session

WINDOW, HOP = 20, 5
BINS = WINDOW // 2 + 1


class Spectrum:
    """The generator reads the phase even of bins that hold nothing but rounding errors. So only
    ONNX Runtime's own transform, slow as it is, gives the audio of the original graph."""

    def __init__(self, window: np.ndarray) -> None:
        b = Builder()
        made = b.op("STFT", "x", b.scalar(np.int64(WINDOW)), b.weight(window))
        self._session = open_session(b.assemble([floats("x")], [floats(made)]))

    def __call__(self, source: np.ndarray, threads: int) -> np.ndarray:
        """A row for each hop: the bins' sizes, then their phases."""
        windows = sliding_window_view(np.pad(source, WINDOW // 2, "reflect"), WINDOW)[::HOP]
        # Where the voice rests, the source is flat, and each window is like the last.
        new = np.r_[True, (windows[1:] != windows[:-1]).any(axis=1)]
        windows = windows[new]
        rows = np.zeros((len(windows), padded(2 * BINS)), np.float32)

        def transform(start: int) -> None:
            part = slice(start, start + 512)
            (made,) = self._session.run(None, {"x": windows[part].reshape(1, -1, 1)})
            real, imaginary = made[0].transpose(2, 0, 1)
            rows[part, :BINS] = np.sqrt(real**2 + imaginary**2)
            phase = np.abs(np.arctan2(imaginary, real))
            rows[part, BINS : 2 * BINS] = np.where(imaginary > 0, phase, -phase)

        share(transform, range(0, len(windows), 512), threads)
        return rows[np.cumsum(new) - 1]
