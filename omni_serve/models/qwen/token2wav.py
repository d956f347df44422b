"""Qwen2.5-Omni's token2wav, on any window of the codes and with noise from the request's seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import RungeKutta4ODESolver

# transformers' defaults.
_STEPS, _GUIDANCE = 10, 0.5


@dataclass(frozen=True)
class Window:
    codes: list[int]
    start: int
    """The index of its first code in the stream: a multiple of `Token2Wav.block`."""
    seed: int
    speaker: dict[str, Any]


class Token2Wav:
    def __init__(self, model: Any) -> None:
        self._dit, self._gan = model.code2wav_dit_model, model.code2wav_bigvgan_model
        self._config = config = self._dit.config
        self.block: int = config.block_size // config.repeats
        """Codes in one block of the model's attention."""
        self.behind = self.block * len(config.look_backward_layers)
        self.ahead = self.block * len(config.look_ahead_layers)
        self.samples_per_code: int = config.repeats * prod(self._gan.config.upsample_rates)

    def noise(self, seed: int, start: int, count: int) -> np.ndarray:
        """Where the solver starts for `count` codes. Windows that overlap start from the same."""
        shape = self._config.block_size, self._config.mel_dim
        blocks = [
            np.random.default_rng([seed, first]).standard_normal(shape, np.float32)
            for first in range(start, start + count, self.block)
        ]
        return np.concatenate(blocks)[: count * self._config.repeats]

    @torch.inference_mode()
    def decode(self, windows: Sequence[Window]) -> np.ndarray:
        """`[windows, samples]`. The windows have one length, and so have their reference mels."""
        device = self._dit.device
        codes = torch.tensor([window.codes for window in windows], device=device)
        draws = [self.noise(window.seed, window.start, len(window.codes)) for window in windows]
        noise = torch.from_numpy(np.stack(draws)).to(device)
        voice, reference = (
            torch.cat([window.speaker[name] for window in windows]).to(device, torch.float32)
            for name in ("cond", "ref_mel")
        )

        def slope(time: torch.Tensor, mel: torch.Tensor) -> torch.Tensor:
            guided, unguided = self._dit(
                hidden_states=mel,
                condition_vector=reference,
                speaker_embedding=voice[:, None].expand(-1, mel.shape[1], -1),
                quantized_code=codes,
                time_step=time.repeat(2 * len(mel)),
            ).chunk(2)
            return guided + (guided - unguided) * _GUIDANCE

        times = torch.linspace(0, 1, _STEPS, device=device)
        times -= torch.cos(torch.pi / 2 * times) - 1 + times
        mel = RungeKutta4ODESolver(slope, noise).integrate(times)[-1]
        return self._gan(mel.transpose(1, 2)).reshape(len(windows), -1).numpy()
