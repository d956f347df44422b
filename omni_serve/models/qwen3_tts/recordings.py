"""What a Base model takes from a recording to clone it: an x-vector, and the speech's codes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import MimiModel
from transformers.audio_utils import mel_filter_bank
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.logging import disable_progress_bar

from omni_serve.errors import ConfigError
from omni_serve.generation.frames.background_cache import BackgroundCache
from omni_serve.loading import hub
from omni_serve.models.qwen3_tts import networks
from omni_serve.models.qwen3_tts.checkpoint import TTSCheckpoint, tensors
from omni_serve.models.qwen3_tts.speaker import RecordingFeatures
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.types.voice import Voice

MAX_CACHED = 512
"""How many x-vectors and sets of codes are kept. The largest takes 100 kB."""
_FFT_SIZE = 1024
_HOP_LENGTH = 256
_MEL_BANDS = 128
_MIMI_DECODER_PREFIXES = ("decoder", "upsample")
"""Mimi's decoder is never run, though older versions of transformers build it all the same."""


class RecordingEncoders:
    """The speaker encoder and the codec's encoder. They run in float32, whatever the talker's."""

    def __init__(self, checkpoint: TTSCheckpoint) -> None:
        self._device = checkpoint.placement.devices[0]
        self._speaker_encoder = checkpoint.load(
            lambda: networks.speaker_encoder(checkpoint.config["speaker_encoder_config"]),
            checkpoint.talker_files(),
            "speaker_encoder.",
            torch.float32,
        )
        with hub.reading(checkpoint.model):
            codec_config = checkpoint.codec_config
            self._num_quantizers = codec_config["encoder_valid_num_quantizers"]
            weights = tensors(checkpoint.codec_files(), "encoder.")
            self._mimi = load_mimi(codec_config["encoder_config"], weights).to(self._device)
        filters = mel_filter_bank(
            num_frequency_bins=_FFT_SIZE // 2 + 1,
            num_mel_filters=_MEL_BANDS,
            min_frequency=0,
            max_frequency=SAMPLE_RATE / 2,
            sampling_rate=SAMPLE_RATE,
            norm="slaney",
            mel_scale="slaney",
        )
        self._mel_filters = torch.tensor(filters, dtype=torch.float32)

    @torch.inference_mode()
    def x_vector(self, samples: np.ndarray) -> np.ndarray:
        """Return the embedding of the recording's speaker."""
        padded = torch.tensor(np.pad(samples, (_FFT_SIZE - _HOP_LENGTH) // 2, "reflect"))
        window = torch.hann_window(_FFT_SIZE)
        spectrum = torch.stft(
            padded, _FFT_SIZE, _HOP_LENGTH, window=window, center=False, return_complex=True
        )
        magnitudes = (spectrum.real**2 + spectrum.imag**2 + 1e-9).sqrt()
        log_mel = (magnitudes.T @ self._mel_filters).clamp(min=1e-5).log()
        return self._speaker_encoder(log_mel[None].to(self._device))[0].cpu().numpy()

    def codes(self, samples: np.ndarray) -> np.ndarray:
        return encode(self._mimi, samples, self._num_quantizers)


def load_mimi(config: dict[str, Any], weights: dict[str, torch.Tensor]) -> MimiModel:
    """Build Mimi's encoder, and refuse weights that are not exactly the ones that it has."""
    disable_progress_bar()
    mimi = MimiModel.from_pretrained(
        None,
        config=networks.encoder_config(config),
        state_dict=weights,
        dtype=torch.float32,
        use_kernels=False,
    )
    # transformers' own report of unexpected weights leaves out all those of Mimi's encoder.
    stored_form = revert_weight_conversion(mimi, mimi.state_dict())
    needed = {name for name in stored_form if not name.startswith(_MIMI_DECODER_PREFIXES)}
    given = {name for name in weights if not name.startswith(_MIMI_DECODER_PREFIXES)}
    missing = needed - given
    if missing:
        raise ConfigError(
            f"the codec's encoder lacks {len(missing)} weights, such as {min(missing)}"
        )
    unused = given - needed
    if unused:
        raise ConfigError(
            f"the codec's encoder has {len(unused)} weights that its configuration has no place "
            f"for, such as {min(unused)}"
        )
    return mimi


@torch.inference_mode()
def encode(mimi: MimiModel, samples: np.ndarray, num_quantizers: int) -> np.ndarray:
    """Return the codes of `samples`, as `[frames, quantizers]`."""
    values = torch.tensor(samples, device=mimi.device)[None, None]
    return mimi.encode(values, num_quantizers=num_quantizers).audio_codes[0].T.cpu().numpy()


class RecordingCache:
    """Encodes recordings on a thread beside the talker's steps, and caches by their content."""

    def __init__(self, encoders: RecordingEncoders, wake: Callable[[], None]) -> None:
        self.encoders = encoders
        self._cache: BackgroundCache[np.ndarray] = BackgroundCache(MAX_CACHED, wake)

    def acquire(self, voice: Voice, with_codes: bool) -> RecordingFeatures:
        """Start on the x-vector, and perhaps the codes. `release` them at the request's end."""
        encoders = {"x_vector": self.encoders.x_vector}
        if with_codes:
            encoders["codes"] = self.encoders.codes
        digest = voice.digest
        futures = {}
        for name, encoder in encoders.items():
            futures[name] = self._cache.acquire((digest, name), partial(encoder, voice.samples))
        return RecordingFeatures(**futures)

    def release(self, features: RecordingFeatures) -> None:
        for future in features.futures:
            self._cache.release(future)
