"""Times the pocket-tts package, in a process of a pool. `load` is the pool's initializer."""

import logging
import time
import warnings
from pathlib import Path
from threading import Event
from typing import NamedTuple

import torch
from pocket_tts import TTSModel

_loaded: list[tuple[TTSModel, dict]] = []


class Timing(NamedTuple):
    first_audio_seconds: float
    audio_seconds: float


def load(config: Path, quantize: bool, threads: int) -> None:
    logging.disable(logging.WARNING)  # With these weights, every piece runs to its limit.
    warnings.filterwarnings("ignore", module="torch.ao")  # Its quantisation is deprecated.
    model = TTSModel.load_model(config=config, quantize=quantize)
    torch.set_num_threads(threads)
    voice = model.get_state_for_audio_prompt(config.parent / "embeddings/alba.safetensors")
    _loaded.append((model, voice))
    model.generate_audio(voice, "Hi.")


def speak(text: str, max_frames: int | None = None) -> Timing:
    """With `max_frames`, the rest is not made, so that it cannot slow the next call."""
    ((model, voice),) = _loaded
    stop = Event()
    arrivals = []
    num_samples = 0
    start = time.perf_counter()
    for samples in model.generate_audio_stream(voice, text, stop=stop):
        arrivals.append(time.perf_counter() - start)
        num_samples += len(samples)
        if max_frames and len(arrivals) >= max_frames:
            stop.set()
    return Timing(arrivals[0], num_samples / model.sample_rate)
