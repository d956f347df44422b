"""Code2Wav, the decoder architecture of Qwen3-Omni and Qwen3-TTS, built from streaming parts.

It lives here because two families use it and no model imports another. The functions take the
loaded modules of transformers' `Qwen3OmniMoeCode2Wav`, and share or copy their weights.
"""

from torch import Tensor, nn
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as qwen

from omni_serve.generation.codec.decoder import StreamingDecoder
from omni_serve.generation.codec.layers import (
    ChannelScale,
    Residual,
    SnakeBeta,
    StreamingConv1d,
    StreamingConvTranspose1d,
    StreamingSequential,
    transformer_layers,
)


def streaming_transformer(model: qwen.Qwen3OmniMoeCode2WavTransformerModel) -> StreamingSequential:
    return StreamingSequential(*transformer_layers(model), model.norm)


def streaming_code2wav(
    model: nn.Module, to_latents: StreamingSequential, sample_rate: int
) -> StreamingDecoder:
    """Complete a decoder with the layers of `model.upsample` and `model.decoder`.

    The families differ in what comes before those, so each brings its own `to_latents`.
    """
    builder = _UpsamplerBuilder()
    layers = []
    for transposed_conv, convnext_block in model.upsample:
        layers.append(builder.transposed_conv(transposed_conv))
        layers.append(builder.convnext_block(convnext_block))

    first_conv, *blocks, last_activation, last_conv = model.decoder
    layers.append(builder.conv(first_conv))
    for block in blocks:
        activation, transposed_conv, *units = block.block
        layers.append(_snake(activation))
        layers.append(builder.transposed_conv(transposed_conv))
        layers += [builder.residual_unit(unit) for unit in units]
    layers += [_snake(last_activation), builder.conv(last_conv), _Clip()]

    return StreamingDecoder(
        to_latents,
        StreamingSequential(*layers),
        sample_rate=sample_rate,
        frame_size=model.config.num_quantizers,
        codebook_size=model.config.codebook_size,
        trimmed_samples=builder.trimmed_steps,
    )


def _snake(snake: qwen.Qwen3OmniMoeSnakeBeta) -> SnakeBeta:
    return SnakeBeta(snake.alpha.exp(), 1 / (snake.beta.exp() + snake.no_div_by_zero))


class _Clip(nn.Module):
    """Limits samples to ±1. An infinity becomes NaN, so that an overflow cannot pass for a peak."""

    def forward(self, samples: Tensor) -> Tensor:
        return samples.clamp(-1, 1) + 0 * samples


class _UpsamplerBuilder:
    """Converts the convolutional layers, which must be given in the order in which they run."""

    def __init__(self) -> None:
        self.trimmed_steps = 0
        """How many steps the transposed convolutions so far trim from the start of the signal."""

    def conv(self, layer: qwen.Qwen3OmniMoeCausalConvNet) -> StreamingConv1d:
        return StreamingConv1d(layer.conv, silent_steps=self.trimmed_steps)

    def transposed_conv(
        self, layer: qwen.Qwen3OmniMoeCausalTransConvNet
    ) -> StreamingConvTranspose1d:
        streaming = StreamingConvTranspose1d(layer.conv, silent_steps=self.trimmed_steps)
        self.trimmed_steps = self.trimmed_steps * streaming.upsampling + layer.left_pad
        return streaming

    def convnext_block(self, block: qwen.Qwen3OmniMoeConvNeXtBlock) -> Residual:
        return Residual(
            self.conv(block.dwconv),
            block.norm,
            block.pwconv1,
            block.act,
            block.pwconv2,
            ChannelScale(block.gamma),
        )

    def residual_unit(self, unit: qwen.Qwen3OmniMoeCode2WavDecoderResidualUnit) -> Residual:
        return Residual(
            _snake(unit.act1),
            self.conv(unit.conv1),
            _snake(unit.act2),
            self.conv(unit.conv2),
        )
