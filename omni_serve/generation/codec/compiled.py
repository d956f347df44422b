"""Moves a streaming decoder's convolutions and linear layers to the compiled kernel, on a CPU.

The kernel takes fewer products than the plain sum does, in int16 where that is faster, and includes
the activation before a convolution and the residual after it. The layers keep the same state as
those that they replace. Unlike those, they read their `FrameBatch` on the host.
"""

from contextvars import ContextVar
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_serve.generation.codec.layers import (
    CausalConv,
    FrameBatch,
    Residual,
    SnakeBeta,
    StatefulLayer,
    StreamChunk,
    StreamingModule,
    StreamingSequential,
    WindowedAttention,
)
from omni_serve.generation.torch.placement import use_threads
from omni_serve.kernels.convolution import Convolution, pad_channels, padded_channels
from omni_serve.kernels.convolution_kernel import MAX_DILATION
from omni_serve.kernels.tiles import Direct, Fourier

_MAX_TAPS = 8
_MAX_CHANNELS_FOR_LONG_TILES = 192
"""Wider layers have few steps a frame, and long tiles would double the weights that they read."""
_kernel_threads = ContextVar("kernel_threads", default=1)


def use_kernel_threads(threads: int) -> None:
    """Give a step's cores to the kernel, whose results do not depend on how many there are.

    torch's do, and a step's cores depend on the load. So the layers that stay on torch get one.
    """
    _kernel_threads.set(threads)
    use_threads(1)


def compile_layers(network: StreamingSequential, exact: bool = False) -> None:
    """Change a float32 network in place. Layers that do not suit the kernel stay on torch.

    If `exact`, the products stay in float32.
    """
    network.layers = nn.ModuleList(_compile_sequence(list(network.layers), exact))
    compile_linears(network, exact)
    for module in network.modules():
        if isinstance(module, WindowedAttention):
            module.attend = partial(_attend_by_stream, module)  # type: ignore[method-assign]


def compile_linears(network: nn.Module, exact: bool) -> None:
    """Change any float32 network's linear layers in place.

    If `exact`, the products stay in float32, and a row's result is the same in any batch.
    """
    for module in network.modules():
        if isinstance(module, nn.Linear):
            convolution = _convolution(module.weight[:, :, None], module.bias, exact=exact)
            module.forward = partial(_linear, convolution, module.out_features)


class CompiledConv(StatefulLayer):
    """A `CausalConv` together with the activation before it. Its state is not yet activated."""

    def __init__(
        self, conv: CausalConv, activation: SnakeBeta | nn.ELU | None, exact: bool
    ) -> None:
        super().__init__(conv.context_steps, conv.context_channels, conv.silent_steps)
        self.upsampling = conv.upsampling
        self.out_channels = len(conv.weight)
        self._convolution = _convolution(
            conv.weight.mT, conv.bias, conv.dilation, activation, exact
        )

    def forward(self, hidden: Tensor, batch: FrameBatch, residual: Tensor | None = None) -> Tensor:
        frames, steps, _ = hidden.shape
        threads = _kernel_threads.get()
        outputs = []
        # Each stream has a call of its own, so that no tile mixes the rounding errors of two.
        for chunk in batch.chunks:
            signal = _with_context(self, hidden, batch, chunk)
            plus = []
            if residual is not None:
                plus.append(_as_rows(residual[chunk.rows]))
            outputs.append(self._convolution.apply(signal, threads, plus=plus))

        output = outputs[0] if len(outputs) == 1 else np.concatenate(outputs)
        unpadded = torch.from_numpy(output[:, : self.out_channels])
        return unpadded.reshape(frames, steps * self.upsampling, -1)


class CompiledResidual(StreamingModule):
    """A `Residual` that ends in a `CompiledConv`, which adds the input as it writes its output."""

    def __init__(self, layers: list[nn.Module], last: CompiledConv) -> None:
        super().__init__()
        self.body = StreamingSequential(*layers)
        self.last = last

    def forward(self, hidden: Tensor, batch: FrameBatch) -> Tensor:
        return self.last(self.body(hidden, batch), batch, residual=hidden)


def _with_context(
    layer: StatefulLayer, hidden: Tensor, batch: FrameBatch, chunk: StreamChunk
) -> np.ndarray:
    """Like `layer.with_context`, but for one stream's chunk as a whole, as `[time, channels]`."""
    signal = _as_rows(hidden[chunk.rows])
    if not layer.context_steps:
        return signal
    state = batch.pool.buffers[layer].numpy()[chunk.slot]
    signal = np.concatenate([state, signal])
    num_silent = layer.context_steps + layer.silent_steps - hidden.shape[1] * chunk.position
    signal[: max(0, num_silent)] = 0
    state[:] = signal[-layer.context_steps :]
    return signal


def _attend_by_stream(
    layer: WindowedAttention, query: Tensor, keys_and_values: Tensor, batch: FrameBatch
) -> Tensor:
    """Like `layer.attend`, but a stream's frames share their window, and so need no copy of it."""
    frames, steps, _, head_dim = query.shape
    outputs = []
    for chunk in batch.chunks:
        cached = torch.from_numpy(_with_context(layer, keys_and_values, batch, chunk))
        keys, values = cached.unflatten(1, (-1, head_dim)).transpose(0, 1)[None].chunk(2, 1)
        queries = query[chunk.rows].flatten(0, 1).transpose(0, 1)[None]
        mask = torch.ones(queries.shape[2], len(cached), dtype=torch.bool)
        mask = mask.triu().tril(layer.context_steps)
        num_before_stream = max(0, layer.context_steps - steps * chunk.position)
        mask[:, :num_before_stream] = False
        output = functional.scaled_dot_product_attention(
            queries, keys, values, mask, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs).reshape(frames, steps, -1)


def _compile_sequence(layers: list[nn.Module], exact: bool) -> list[nn.Module]:
    compiled: list[nn.Module] = []
    for layer in layers:
        if isinstance(layer, CausalConv) and _suits_kernel(layer):
            activation = None
            if compiled and _can_be_fused(compiled[-1]):
                activation = compiled.pop()
            compiled.append(CompiledConv(layer, activation, exact))
        elif isinstance(layer, Residual):
            compiled.append(_compile_residual(layer, exact))
        else:
            compiled.append(layer)
    return compiled


def _compile_residual(residual: Residual, exact: bool) -> nn.Module:
    *body, last = _compile_sequence(list(residual.layers), exact)
    if isinstance(last, CompiledConv) and _fills_panels(last.out_channels):
        return CompiledResidual(body, last)
    return Residual(*body, last)


def _can_be_fused(layer: nn.Module) -> bool:
    return isinstance(layer, SnakeBeta) or (isinstance(layer, nn.ELU) and layer.alpha == 1)


def _suits_kernel(conv: CausalConv) -> bool:
    is_small = conv.kernel_size <= _MAX_TAPS and conv.dilation <= MAX_DILATION
    return is_small and conv.groups == 1 and _fills_panels(conv.context_channels)


def _fills_panels(channels: int) -> bool:
    return channels == padded_channels(channels)


def _convolution(
    weight: Tensor,
    bias: Tensor | None,
    dilation: int = 1,
    activation: SnakeBeta | nn.ELU | None = None,
    exact: bool = False,
) -> Convolution:
    """`weight` is `[out_channels, in_channels, taps]`."""
    out_channels, in_channels, taps = weight.shape
    if bias is None:
        bias = torch.zeros(out_channels)
    alpha = None
    beta = None
    if isinstance(activation, SnakeBeta):
        alpha = activation.frequency.numpy()
        beta = 1 / activation.scale.numpy()
    return Convolution(
        weight.numpy(),
        bias.numpy(),
        _tiling(taps, in_channels),
        dilation=dilation,
        alpha=alpha,
        beta=beta,
        exact=exact,
        elu=isinstance(activation, nn.ELU),
    )


def _tiling(taps: int, channels: int) -> Direct | Fourier:
    if taps <= 3:
        return Direct(taps)
    if channels <= _MAX_CHANNELS_FOR_LONG_TILES:
        return Fourier(32, taps)
    return Fourier(16, taps)


def _linear(convolution: Convolution, out_features: int, hidden: Tensor) -> Tensor:
    rows = _as_rows(hidden)
    if not _fills_panels(rows.shape[1]):
        rows = pad_channels(rows)
    output = convolution.apply(rows, _kernel_threads.get())
    return torch.from_numpy(output[:, :out_features]).unflatten(0, hidden.shape[:-1])


def _as_rows(hidden: Tensor) -> np.ndarray:
    """Return `[..., channels]` as the kernel's contiguous `[time, channels]`."""
    return hidden.flatten(0, -2).contiguous().numpy()
