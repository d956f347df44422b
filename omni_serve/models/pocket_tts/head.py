"""The flow head, which makes a frame's latent of the backbone's state and of noise."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_serve.models.pocket_tts.config import FlowHeadConfig, HeadType
from omni_serve.models.pocket_tts.weights import LayerReader, linear_of

_PREFIX = "flow_lm.flow_net"
_NORM_EPS = 1e-6
_TIME_FREQUENCIES = 128
_EULER_STEPS = 16
_STEP_TIMES: dict[HeadType, list[tuple[float, ...]]] = {
    "lsd": [(0, 1)],
    "flow_matching": [(step / _EULER_STEPS,) for step in range(_EULER_STEPS)],
    "drifting": [()],
    "pointwise": [()],
}
"""For each kind of head, the times on which each of its steps is conditioned."""


class FlowHead(nn.Module):
    """An MLP whose norms are shifted and scaled by its condition, as in a diffusion transformer."""

    time_embeddings: Tensor
    """`[steps, width]`. The times are fixed, so their network runs only while loading."""

    def __init__(
        self, reader: LayerReader, config: FlowHeadConfig, state_size: int, latent_size: int
    ) -> None:
        super().__init__()
        width = config.dim
        self._width = width
        self._gives_velocity = config.type != "drifting"
        self.noise_proj = reader.linear(f"{_PREFIX}.input_proj", latent_size, width)
        self.state_proj = reader.linear(f"{_PREFIX}.cond_embed", state_size, width)
        self.out_proj = reader.linear(f"{_PREFIX}.final_layer.linear", width, latent_size)

        self.norms = nn.ModuleList()
        self.mlps = nn.ModuleList()
        modulations = []
        for index in range(config.depth):
            block = f"{_PREFIX}.res_blocks.{index}"
            self.norms.append(reader.layer_norm(f"{block}.in_ln", width, _NORM_EPS))
            first = reader.linear(f"{block}.mlp.0", width, width)
            second = reader.linear(f"{block}.mlp.2", width, width)
            self.mlps.append(nn.Sequential(first, nn.SiLU(), second))
            modulations.append(reader.linear(f"{block}.adaLN_modulation.1", width, 3 * width))
        last = f"{_PREFIX}.final_layer.adaLN_modulation.1"
        modulations.append(reader.linear(last, width, 2 * width))
        # All modulations have the same input, so they are one product.
        self.modulation = linear_of(
            torch.cat([layer.weight for layer in modulations]),
            torch.cat([layer.bias for layer in modulations]),
        )

        step_times = torch.tensor(_STEP_TIMES[config.type], dtype=torch.float32)
        num_steps, num_times = step_times.shape
        embeddings = torch.zeros(num_steps, width)
        for index, times in enumerate(step_times.T):
            name = f"{_PREFIX}.time_embed.{index}"
            embeddings += _embed_times(reader, name, width, times) / num_times
        self.register_buffer("time_embeddings", embeddings)

    def forward(self, states: Tensor, noise: Tensor) -> Tensor:
        condition = self.state_proj(states)
        if not self._gives_velocity:
            return self._network(noise, condition)
        latents = noise
        for time_embedding in self.time_embeddings:
            velocity = self._network(latents, condition + time_embedding)
            latents = latents + velocity / len(self.time_embeddings)
        return latents

    def _network(self, latents: Tensor, condition: Tensor) -> Tensor:
        *by_block, last = self.modulation(functional.silu(condition)).split(3 * self._width, 1)
        hidden = self.noise_proj(latents)
        for norm, mlp, modulation in zip(self.norms, self.mlps, by_block, strict=True):
            shift, scale, gate = modulation.chunk(3, 1)
            hidden = hidden + gate * mlp(norm(hidden) * (1 + scale) + shift)
        shift, scale = last.chunk(2, 1)
        normed = functional.layer_norm(hidden, (self._width,), eps=_NORM_EPS)
        return self.out_proj(normed * (1 + scale) + shift)


def _embed_times(reader: LayerReader, name: str, width: int, times: Tensor) -> Tensor:
    angles = times[:, None] * reader.tensor(f"{name}.freqs", _TIME_FREQUENCIES)
    first = reader.linear(f"{name}.mlp.0", 2 * _TIME_FREQUENCIES, width)
    second = reader.linear(f"{name}.mlp.2", width, width)
    hidden = second(functional.silu(first(torch.cat([angles.cos(), angles.sin()], 1))))
    # This norm divides by the unbiased variance, and yet leaves the mean in.
    gains = reader.tensor(f"{name}.mlp.3.alpha", width)
    return gains * hidden * (hidden.var(1, keepdim=True) + 1e-5).rsqrt()
