"""Streams a vocoder's blocks, each of which is a plain function of a window of rows.

A block pads a window as it would pad the sentence, which spoils the rows near the window's edges.
Each window therefore has margins of context, whose output is cut off, and what is left joins up to
the whole. All signals are [time, channels], except that the last block gives plain samples.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import numpy as np

from omni_serve.loading.onnx.session import open_session

Reader = Callable[[int, int, int], np.ndarray]
"""Returns a signal's rows from a start to a stop, using so many threads. No start goes back."""


class Block(ABC):
    """Consecutive layers of a vocoder. It is pickled into the disk cache before `prepare`."""

    upsampling = 1
    """The output rows for each input row."""
    margin: int
    """On how many input rows to each side the output depends."""
    min_window = 0
    """The fewest input rows that are worth a window, beside its margins, after the first."""

    def prepare(self, speaker_input: Mapping[str, np.ndarray]) -> None:  # noqa: B027
        """Get ready to speak as the speaker that this input of the voice's graph chooses."""

    @abstractmethod
    def __call__(self, x: np.ndarray, threads: int) -> np.ndarray:
        """Return the output for a window."""


class ExportedVocoder(Block):
    """A flow and a decoder of unknown shape, which ONNX Runtime runs a whole sentence at a time."""

    margin = 2**31

    def __init__(self, model: bytes, samples_per_frame: int) -> None:
        self._model = model
        self.upsampling = samples_per_frame

    def prepare(self, speaker_input: Mapping[str, np.ndarray]) -> None:
        self._session = open_session(self._model)
        self._speaker_input = speaker_input

    def __call__(self, x: np.ndarray, threads: int) -> np.ndarray:
        (audio,) = self._session.run(None, {"latents": x.T[None], **self._speaker_input})
        # A decoder whose upsamplings are not padded evenly gives a few samples more or fewer.
        num_samples = len(x) * self.upsampling
        samples = audio.ravel()[:num_samples]
        return np.pad(samples, (0, num_samples - len(samples)))


class BlockStream:
    """One block's output for one sentence, computed as it is read."""

    def __init__(self, block: Block, read_input: Reader, input_length: int) -> None:
        self._block = block
        self._read_input = read_input
        self._input_length = input_length
        self._inputs_done = 0
        self._rows = np.zeros(0, np.float32)
        """The latest output rows, which end where the inputs that are done end."""

    def read(self, start: int, stop: int, threads: int) -> np.ndarray:
        """This is a `Reader`. It must skip no row."""
        upsampling = self._block.upsampling
        num_computed = self._inputs_done * upsampling
        rows = self._rows[len(self._rows) - (num_computed - start) :]
        if stop > num_computed:
            new_rows = self._compute(math.ceil(stop / upsampling), threads)
            rows = np.concatenate([rows, new_rows]) if len(rows) else new_rows
        self._rows = rows
        return rows[: stop - start]

    def _compute(self, stop: int, threads: int) -> np.ndarray:
        """Return the output of the next input rows, at least up to `stop`."""
        block = self._block
        start = self._inputs_done
        if start:
            stop = max(stop, start + block.min_window)
        window_start = max(0, start - block.margin)
        window_stop = min(stop + block.margin, self._input_length)
        if window_stop == self._input_length:  # The sentence's own end spoils nothing.
            stop = window_stop
        output = block(self._read_input(window_start, window_stop, threads), threads)
        self._inputs_done = stop
        first_row = (start - window_start) * block.upsampling
        return output[first_row : first_row + (stop - start) * block.upsampling]
