"""Plays audio on the default sound device, while more of it is still being made."""

import os
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager

import miniaudio
import numpy as np

from omni_serve.errors import OmniError
from omni_serve.types.request import SAMPLE_RATE

_PERIOD_SECONDS = 0.05
_NUM_PERIODS = 3
_BYTES_PER_SAMPLE = 4
_MAX_QUEUED_BYTES = 2 * SAMPLE_RATE * _BYTES_PER_SAMPLE
_STALL_SECONDS = 5.0
_BACKENDS = [miniaudio.Backend[name] for name in ("COREAUDIO", "PULSEAUDIO", "ALSA")]
"""Left to itself, miniaudio would fall back on a backend that plays to nowhere."""


class NoSoundDevice(OmniError):
    """There is no sound device, or it has stopped."""


@contextmanager
def _without_standard_error() -> Iterator[None]:
    """ALSA prints dozens of lines about each device that it does not find."""
    original = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


class SoundDevice:
    """Takes mono float32 at 24 kHz. The device's own thread draws it from a short queue."""

    def __init__(self) -> None:
        self._queued = bytearray()
        self._drawn = threading.Condition()
        self._started = False
        try:
            with _without_standard_error():
                self._device = miniaudio.PlaybackDevice(
                    miniaudio.SampleFormat.FLOAT32,
                    nchannels=1,
                    sample_rate=SAMPLE_RATE,
                    buffersize_msec=round(1000 * _PERIOD_SECONDS),
                    callback_periods=_NUM_PERIODS,
                    backends=_BACKENDS,
                    app_name="omni-serve",
                )
        except miniaudio.MiniaudioError as error:
            raise NoSoundDevice("there is no sound device to play on") from error

    def play(self, samples: np.ndarray) -> None:
        """Queue the next samples, and wait while the queue is long."""
        with self._drawn:
            self._queued += np.clip(samples, -1, 1).astype(np.float32).tobytes()
        if not self._started:
            self._started = True
            source = self._draw()
            next(source)
            try:
                self._device.start(source)
            except miniaudio.MiniaudioError as error:
                raise NoSoundDevice("the sound device does not start") from error
        self._wait_until_queued(_MAX_QUEUED_BYTES)

    def finish(self) -> None:
        """Wait until all has been heard."""
        self._wait_until_queued(0)
        time.sleep((_NUM_PERIODS + 1) * _PERIOD_SECONDS)  # The device holds this much itself.

    def close(self) -> None:
        self._device.close()

    def _wait_until_queued(self, max_bytes: int) -> None:
        with self._drawn:
            while len(self._queued) > max_bytes:
                if not self._drawn.wait(_STALL_SECONDS):
                    raise NoSoundDevice("the sound device has stopped playing")

    def _draw(self) -> Generator[bytes, int, None]:
        """Is sent a number of samples, and yields them. Silence stands in for any that are late."""
        num_samples = yield b""
        while True:
            size = num_samples * _BYTES_PER_SAMPLE
            with self._drawn:
                data = bytes(self._queued[:size])
                del self._queued[:size]
                self._drawn.notify()
            num_samples = yield data.ljust(size, b"\0")
