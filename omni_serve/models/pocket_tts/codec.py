"""Pocket TTS's codec, built from streaming parts: a SEANet and a transformer in each direction."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_serve.generation.codec.decoder import StreamingDecoder
from omni_serve.generation.codec.layers import (
    CausalConv,
    ChannelScale,
    FrameBatch,
    Residual,
    StatePool,
    StreamingConvTranspose1d,
    StreamingModule,
    StreamingSequential,
    WindowedAttention,
)
from omni_serve.models.pocket_tts.config import CodecConfig, CodecTransformerConfig, SEANetConfig
from omni_serve.models.pocket_tts.weights import LayerReader, linear_of, split_in_proj

_NORM_EPS = 1e-5
_FADE_SECONDS = 0.005
_ENCODER_PASS_FRAMES = 16
"""A recording is encoded so many frames at a time. All at once, it could take a gigabyte."""


def load_decoder(config: CodecConfig, reader: LayerReader) -> StreamingDecoder:
    """The decoder takes latents as the talker makes them, and fades each stream in."""
    seanet = config.decoder_seanet or config.seanet
    transformer = config.decoder_transformer or config.transformer
    latent_size = config.quantizer.dimension
    stride = config.steps_per_frame
    mean = reader.tensor("flow_lm.emb_mean", latent_size)
    deviation = reader.tensor("flow_lm.emb_std", latent_size)
    # A projection and then a depthwise upsampling are one dense upsampling, which is far faster.
    projection = reader.tensor(
        "mimi.quantizer.output_proj.weight", seanet.dimension, latent_size, 1
    )
    taps = reader.tensor("mimi.upsample.convtr.convtr.weight", seanet.dimension, 1, 2 * stride)
    to_latents = StreamingSequential(
        _Denormalize(mean, deviation),
        _upsampling((projection * taps).transpose(0, 1), None),
        *_transformer(reader, "mimi.decoder_transformer", transformer),
    )
    to_samples = StreamingSequential(
        *_SEANetReader(reader, "mimi.decoder", seanet).decoder(),
        _FadeIn(round(_FADE_SECONDS * config.sample_rate)),
    )
    reader.refuse_others("mimi.decoder", "mimi.quantizer", "mimi.upsample")
    return StreamingDecoder(
        to_latents,
        to_samples,
        sample_rate=config.sample_rate,
        frame_size=latent_size,
        codebook_size=None,
    )


def has_blank_encoder(reader: LayerReader) -> bool:
    """Whether the weights that cloning needs have been zeroed or left out."""
    weights = reader.weights
    for name in ("mimi.encoder.model.0.conv.weight", "flow_lm.speaker_proj_weight"):
        if name not in weights or not weights.floats(name).any():
            return True
    return False


class RecordingEncoder(nn.Module):
    """Turns a recording into one latent a frame. It runs in float32."""

    def __init__(self, config: CodecConfig, reader: LayerReader) -> None:
        super().__init__()
        self._frame_samples = config.frame_samples
        self._stride = config.steps_per_frame
        self.network = StreamingSequential(
            *_SEANetReader(reader, "mimi.encoder", config.seanet).encoder(),
            *_transformer(reader, "mimi.encoder_transformer", config.transformer),
        )
        shape = (config.voice_size, config.seanet.dimension, 2 * self._stride)
        weight = reader.tensor("mimi.downsample.conv.conv.weight", *shape)
        self.downsampling = nn.Parameter(weight, requires_grad=False)
        reader.refuse_others("mimi.encoder", "mimi.downsample")

    def forward(self, samples: np.ndarray) -> Tensor:
        device = self.downsampling.device
        padded = np.pad(samples, (0, -len(samples) % self._frame_samples))
        frames = torch.tensor(padded, device=device).view(-1, self._frame_samples, 1)
        pool = StatePool(self.network, num_slots=1)
        passes = []
        for positions in torch.arange(len(frames), device=device).split(_ENCODER_PASS_FRAMES):
            batch = FrameBatch(pool, torch.zeros_like(positions), positions)
            passes.append(self.network(frames[positions], batch))
        steps = torch.cat(passes).flatten(0, 1).T
        # Unlike all the other layers, the last is padded with copies of its first step.
        steps = functional.pad(steps, (self._stride, 0), "replicate")
        return functional.conv1d(steps, self.downsampling, stride=self._stride).T


class _Denormalize(nn.Module):
    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.mean = nn.Parameter(mean, requires_grad=False)
        self.deviation = nn.Parameter(deviation, requires_grad=False)

    def forward(self, latents: Tensor) -> Tensor:
        return (latents * self.deviation + self.mean).to(self.mean.dtype)


class _FadeIn(StreamingModule):
    """Ramps up a stream's first samples, which would otherwise begin with a click."""

    def __init__(self, num_samples: int) -> None:
        super().__init__()
        self.ramp = nn.Parameter(torch.linspace(0, 1, num_samples)[:, None], requires_grad=False)

    def forward(self, samples: Tensor, batch: FrameBatch) -> Tensor:
        is_first = batch.positions[:, None, None] == 0
        samples[:, : len(self.ramp)] *= torch.where(is_first, self.ramp, 1)
        return samples


class _JoinSteps(nn.Module):
    """Makes one step of each `count`, with their channels side by side."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, hidden: Tensor) -> Tensor:
        frames, steps, _ = hidden.shape
        return hidden.reshape(frames, steps // self.count, -1)


@dataclass(frozen=True)
class _Rotary:
    """A `RotaryEmbedding` whose angles are in float32, whatever the layers' precision."""

    head_dim: int
    max_period: float

    def __call__(self, like: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        exponents = torch.arange(0, self.head_dim, 2, device=positions.device) / self.head_dim
        angles = positions[..., None] * self.max_period ** -exponents.repeat(2)
        return angles.cos().to(like.dtype), angles.sin().to(like.dtype)


def _transformer(reader: LayerReader, name: str, config: CodecTransformerConfig) -> list[nn.Module]:
    width = config.d_model
    head_dim = width // config.num_heads
    (output_size,) = config.output_dimensions
    rotary = _Rotary(head_dim, config.max_period)
    projection_rows = split_in_proj(config.num_heads, config.num_heads, head_dim)
    layers: list[nn.Module] = []
    if config.input_dimension != width:
        layers.append(reader.linear(f"{name}.input_proj", config.input_dimension, width, False))
    for index in range(config.num_layers):
        layer = f"{name}.transformer.layers.{index}"
        in_proj = reader.tensor(f"{layer}.self_attn.in_proj.weight", 3 * width, width)
        attention = WindowedAttention(
            **{name: linear_of(in_proj[rows]) for name, rows in projection_rows.items()},
            o_proj=reader.linear(f"{layer}.self_attn.out_proj", width, width, bias=False),
            head_dim=head_dim,
            window=config.context,
            rotary=rotary,
        )
        attention_block = Residual(
            reader.layer_norm(f"{layer}.norm1", width, _NORM_EPS),
            attention,
            ChannelScale(reader.tensor(f"{layer}.layer_scale_1.scale", width)),
        )
        mlp_block = Residual(
            reader.layer_norm(f"{layer}.norm2", width, _NORM_EPS),
            reader.linear(f"{layer}.linear1", width, config.dim_feedforward, bias=False),
            nn.GELU(approximate="tanh"),
            reader.linear(f"{layer}.linear2", config.dim_feedforward, width, bias=False),
            ChannelScale(reader.tensor(f"{layer}.layer_scale_2.scale", width)),
        )
        layers += [attention_block, mlp_block]
    if output_size != width:
        layers.append(reader.linear(f"{name}.output_projs.0", width, output_size, bias=False))
    return layers


def _upsampling(weight: Tensor, bias: Tensor | None) -> StreamingConvTranspose1d:
    """A transposed convolution whose kernel is twice its stride."""
    inputs, outputs, kernel_size = weight.shape
    conv = nn.ConvTranspose1d(inputs, outputs, kernel_size, kernel_size // 2, 0, 0, 1, False)
    conv.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        conv.bias = nn.Parameter(bias, requires_grad=False)
    return StreamingConvTranspose1d(conv)


class _SEANetReader:
    """Reads one SEANet, whose tensors are named by their layers' places in its list."""

    def __init__(self, reader: LayerReader, name: str, config: SEANetConfig) -> None:
        self._reader = reader
        self._name = name
        self._config = config
        self._num_read = 0

    def decoder(self) -> list[nn.Module]:
        config = self._config
        channels = config.n_filters * 2 ** len(config.ratios)
        layers = [self._conv(self._next_name(), config.dimension, channels, config.kernel_size)]
        for stride in config.ratios:
            layers.append(self._elu())
            name = f"{self._next_name()}.convtr"
            weight = self._reader.tensor(f"{name}.weight", channels, channels // 2, 2 * stride)
            channels //= 2
            layers.append(_upsampling(weight, self._reader.tensor(f"{name}.bias", channels)))
            layers += self._residual_blocks(channels)
        layers.append(self._elu())
        layers.append(self._conv(self._next_name(), channels, 1, config.last_kernel_size))
        return layers

    def encoder(self) -> list[nn.Module]:
        config = self._config
        channels = config.n_filters
        layers = [self._conv(self._next_name(), 1, channels, config.kernel_size)]
        for stride in reversed(config.ratios):
            layers += self._residual_blocks(channels)
            layers.append(self._elu())
            layers += self._downsampling(channels, stride)
            channels *= 2
        layers.append(self._elu())
        name = self._next_name()
        layers.append(self._conv(name, channels, config.dimension, config.last_kernel_size))
        return layers

    def _next_name(self) -> str:
        self._num_read += 1
        return f"{self._name}.model.{self._num_read - 1}"

    def _elu(self) -> nn.Module:
        self._next_name()  # It has no tensors, but has a place in the list.
        return nn.ELU()

    def _conv(
        self, name: str, inputs: int, outputs: int, kernel_size: int, dilation: int = 1
    ) -> nn.Module:
        weight = self._reader.tensor(f"{name}.conv.weight", outputs, inputs, kernel_size)
        bias = self._reader.tensor(f"{name}.conv.bias", outputs)
        return CausalConv(weight, bias, dilation, groups=1, silent_steps=0)

    def _downsampling(self, channels: int, stride: int) -> list[nn.Module]:
        """A kernel of two strides is a kernel of two taps over steps that have been joined."""
        name = f"{self._next_name()}.conv"
        weight = self._reader.tensor(f"{name}.weight", 2 * channels, channels, 2 * stride)
        bias = self._reader.tensor(f"{name}.bias", 2 * channels)
        # [output, input, tap, phase] becomes [output, (phase, input), tap].
        weight = weight.unflatten(2, (2, stride)).permute(0, 3, 1, 2).flatten(1, 2)
        return [_JoinSteps(stride), CausalConv(weight, bias, 1, groups=1, silent_steps=0)]

    def _residual_blocks(self, channels: int) -> list[nn.Module]:
        config = self._config
        inner = channels // config.compress
        blocks: list[nn.Module] = []
        for index in range(config.n_residual_layers):
            name = f"{self._next_name()}.block"
            dilation = config.dilation_base**index
            first = self._conv(f"{name}.1", channels, inner, config.residual_kernel_size, dilation)
            second = self._conv(f"{name}.3", inner, channels, kernel_size=1)
            blocks.append(Residual(nn.ELU(), first, nn.ELU(), second))
        return blocks
