"""What a Base model takes from a recording: the speaker's x-vector, and the speech's codes."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers
from cachetools import LRUCache
from transformers.audio_utils import mel_filter_bank

from omni_serve.errors import ConfigError
from omni_serve.generation.torch.placement import use_threads
from omni_serve.loading import hub
from omni_serve.models.qwen3_tts import networks
from omni_serve.models.qwen3_tts.checkpoint import Checkpoint, tensors
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.types.voice import Voice

MAX_KEPT = 512
"""How many x-vectors and sets of codes are kept. The largest takes 100 kB."""
_FFT, _HOP, _BANDS = 1024, 256, 128


class Encoders:
    """They run in float32, whatever the talker's precision."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._device, codec = checkpoint.placement.devices[0], checkpoint.codec_config
        self._speaker = checkpoint.load(
            lambda: networks.speaker_encoder(checkpoint.config["speaker_encoder_config"]),
            *(checkpoint.talker_files(), "speaker_encoder.", torch.float32),
        )
        with hub.reading(checkpoint.model):
            self._quantizers = codec["encoder_valid_num_quantizers"]
            weights = tensors(checkpoint.codec_files(), "encoder.")
            self._mimi = load_mimi(codec["encoder_config"], weights).to(self._device)
        bands = mel_filter_bank(
            _FFT // 2 + 1, _BANDS, 0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney"
        )
        self._bands = torch.tensor(bands, dtype=torch.float32)

    @torch.inference_mode()
    def x_vector(self, samples: np.ndarray) -> np.ndarray:
        padded = torch.tensor(np.pad(samples, (_FFT - _HOP) // 2, "reflect"))
        window = torch.hann_window(_FFT)
        spectrum = torch.stft(padded, _FFT, _HOP, window=window, center=False, return_complex=True)
        magnitudes = (spectrum.real**2 + spectrum.imag**2 + 1e-9).sqrt()
        mels = (magnitudes.T @ self._bands).clamp(min=1e-5).log()
        return self._speaker(mels[None].to(self._device))[0].cpu().numpy()

    def codes(self, samples: np.ndarray) -> np.ndarray:
        return encode(self._mimi, samples, self._quantizers)


def load_mimi(config: dict[str, Any], weights: dict[str, torch.Tensor]) -> Any:
    transformers.logging.disable_progress_bar()
    mimi, report = transformers.MimiModel.from_pretrained(
        None,
        config=networks.encoder_config(config),
        state_dict=weights,
        dtype=torch.float32,
        output_loading_info=True,
    )
    unused = "decoder", "upsample"  # which older versions of transformers build all the same
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise ConfigError(f"the codec's encoder lacks {len(missing)} weights, such as {missing[0]}")
    return mimi


@torch.inference_mode()
def encode(mimi: Any, samples: np.ndarray, quantizers: int) -> np.ndarray:
    """`[frames, quantizers]`."""
    values = torch.tensor(samples, device=mimi.device)[None, None]
    return mimi.encode(values, num_quantizers=quantizers).audio_codes[0].T.cpu().numpy()


class Recordings:
    """Derives each thing once for a recording's content, on a thread beside the talker's steps."""

    def __init__(self, encoders: Encoders, wake: Callable[[], None]) -> None:
        self.encoders, self._wake = encoders, wake
        self._thread = ThreadPoolExecutor(1, "recordings", use_threads, (1,))
        self._kept: LRUCache[tuple[bytes, str], Future[np.ndarray]] = LRUCache(MAX_KEPT)
        self._users: Counter[Future[np.ndarray]] = Counter()

    def derive(self, voice: Voice, with_codes: bool) -> list[Future[np.ndarray]]:
        """The x-vector, and perhaps the codes. Give them to `release` at the request's end."""
        futures, digest = [], voice.digest
        for work in (self.encoders.x_vector, self.encoders.codes)[: 1 + with_codes]:
            future = self._kept.get(key := (digest, work.__name__))
            if future is None or future.cancelled() or (future.done() and future.exception()):
                future = self._kept[key] = self._thread.submit(work, voice.samples)
                future.add_done_callback(lambda _: self._wake())
            futures.append(future)
        self._users.update(futures)
        return futures

    def release(self, futures: list[Future[np.ndarray]]) -> None:
        """Work that has not begun, and that no one waits for any more, is not done."""
        self._users -= Counter(futures)
        for future in futures:
            if future not in self._users:
                future.cancel()
