"""The parts from which a streaming codec decoder is built.

All layers take and return `[frames, steps, channels]`. Each codec frame is one row of the batch,
and `steps` is how many time steps the frame has become by that layer. Chunks of any lengths, from
any streams, therefore share one forward pass, whose shapes depend only on the number of frames.
That is what lets a pass be captured as a CUDA graph.

The layers hold only weights. What they need to remember of a stream is in the stream's slot of a
`StatePool`, which a pass reaches through its `FrameBatch`.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

RotaryEmbedding = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""As in transformers: from a tensor of the wanted dtype, and positions, to cosines and sines."""

_MAX_MATMUL_STEPS = 32
"""Up to this many steps a frame, one matrix product is faster than torch's convolution."""


class StatePool:
    """The state of up to `num_slots` streams: for each layer, its most recent input steps."""

    def __init__(self, network: nn.Module, num_slots: int) -> None:
        self.num_slots = num_slots
        self.scratch_slot = num_slots
        """An extra slot, for the rows whose state nobody will read."""
        self.buffers: dict[StatefulLayer, Tensor] = {}
        weight = next(network.parameters())
        for layer in network.modules():
            if isinstance(layer, StatefulLayer) and layer.context_steps:
                # The buffers are left empty, so a CPU commits memory only for the slots in use.
                shape = (num_slots + 1, layer.context_steps, layer.context_channels)
                self.buffers[layer] = weight.new_empty(shape)

    def save(self, slot: int) -> list[Tensor]:
        """Copy one slot's state to the host."""
        return [buffer[slot].to("cpu", copy=True) for buffer in self.buffers.values()]

    def restore(self, slot: int, state: Sequence[Tensor]) -> None:
        for buffer, saved in zip(self.buffers.values(), state, strict=True):
            buffer[slot] = saved

    def clear(self, slot: int, network: nn.Module) -> None:
        """Fill one slot with zeros, in the layers of `network`."""
        for layer in network.modules():
            if layer in self.buffers:
                self.buffers[layer][slot] = 0


class StreamChunk(NamedTuple):
    """One stream's share of a forward pass."""

    rows: slice
    slot: int
    position: int
    """The index in the stream of the chunk's first frame."""


class FrameBatch:
    """Says which stream each row of one forward pass belongs to.

    A stream's rows must be adjacent and in order. `slots` and `positions` have one value a row:
    the stream's slot in the pool, and the index of the frame in the stream.
    """

    def __init__(self, pool: StatePool, slots: Tensor, positions: Tensor) -> None:
        self.pool = pool
        self.slots = slots
        self.positions = positions
        same_stream = slots[:, None] == slots
        self.chunk_positions = same_stream.tril(-1).sum(1)
        """How many rows of the same stream come before each row."""
        has_later_row = same_stream.triu(1).any(1)
        self.write_slots = slots.masked_fill(has_later_row, pool.scratch_slot)
        """Where each row leaves its state. Only a stream's last row writes to the stream's slot."""
        self._rotations: dict[RotaryEmbedding, tuple[Tensor, Tensor]] = {}

    @cached_property
    def chunks(self) -> list[StreamChunk]:
        """The rows by stream. This reads values on the host, so a CUDA graph cannot hold it."""
        chunks = []
        start = 0
        for slot, rows in groupby(self.slots.tolist()):
            end = start + len(list(rows))
            chunks.append(StreamChunk(slice(start, end), slot, int(self.positions[start])))
            start = end
        return chunks

    def rotation(self, rotary: RotaryEmbedding, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines for `hidden`, computed once for all layers that share `rotary`."""
        if rotary not in self._rotations:
            steps = hidden.shape[1]
            offsets = torch.arange(steps, device=hidden.device)
            self._rotations[rotary] = rotary(hidden, steps * self.positions[:, None] + offsets)
        return self._rotations[rotary]


class StreamingModule(nn.Module):
    """A module that is called with the `FrameBatch` as well as its input."""


class StreamingSequential(StreamingModule):
    """Runs layers in order. A plain torch module among them must treat each step by itself."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, hidden: Tensor, batch: FrameBatch) -> Tensor:
        for layer in self.layers:
            arguments = (batch,) if isinstance(layer, StreamingModule) else ()
            hidden = layer(hidden, *arguments)
        return hidden


class Residual(StreamingSequential):
    """Runs layers in order, and adds their input to their output."""

    def forward(self, hidden: Tensor, batch: FrameBatch) -> Tensor:
        return hidden + super().forward(hidden, batch)


class CodebookEmbedding(nn.Module):
    """Adds up the embeddings of a frame's codes, or with `average` takes their mean."""

    def __init__(self, tables: Tensor, average: bool = False) -> None:
        """`tables` is `[codebooks, codebook_size, channels]`."""
        super().__init__()
        num_codebooks, codebook_size, _ = tables.shape
        self.weight = nn.Parameter(tables.flatten(0, 1), requires_grad=False)
        self.offsets = torch.arange(num_codebooks, device=tables.device) * codebook_size
        self.average = average

    def forward(self, codes: Tensor) -> Tensor:
        embeddings = nn.functional.embedding(codes + self.offsets, self.weight)
        if self.average:
            return embeddings.mean(2)
        return embeddings.sum(2)


class ChannelScale(nn.Module):
    """Multiplies each channel by a number of its own."""

    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.scale = nn.Parameter(scale, requires_grad=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.scale * hidden


class SnakeBeta(nn.Module):
    """The activation `x + scale * sin(frequency * x) ** 2`, with both numbers for each channel."""

    def __init__(self, frequency: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.frequency = frequency
        self.scale = scale

    def forward(self, hidden: Tensor) -> Tensor:
        wave = (hidden * self.frequency).sin_().square_()
        return torch.addcmul(hidden, wave, self.scale, out=wave)


class StatefulLayer(StreamingModule):
    """A causal layer that looks back `context_steps` steps, of `context_channels` channels each.

    A stream is preceded by zeros. Its first `silent_steps` steps count as zeros too, which is how
    to stream a model that trims steps from the start of a signal: see `StreamingDecoder`.
    """

    upsampling = 1
    """How many steps the layer returns for each step that it is given."""

    def __init__(self, context_steps: int, context_channels: int, silent_steps: int = 0) -> None:
        super().__init__()
        self.context_steps = context_steps
        self.context_channels = context_channels
        self.silent_steps = silent_steps

    def with_context(self, hidden: Tensor, batch: FrameBatch) -> Tensor:
        """Put before each frame the steps that precede it, and update the streams' state.

        The result is `[frames, context_steps + steps, channels]`.
        """
        if not self.context_steps:
            return hidden
        state = batch.pool.buffers[self]
        frames, steps, _ = hidden.shape
        offsets = torch.arange(-self.context_steps, self.silent_steps, device=hidden.device)
        context_offsets = offsets[: self.context_steps]

        # A context step is in an earlier row of this pass, or else in the stream's slot.
        rows = torch.arange(frames, device=hidden.device)
        index_in_pass = context_offsets + steps * rows[:, None]
        index_in_chunk = context_offsets + steps * batch.chunk_positions[:, None]
        from_pass = hidden.flatten(0, 1)[index_in_pass.clamp(min=0)]
        from_slot = state[batch.slots[:, None], index_in_chunk.clamp(max=-1)]
        context = torch.where(index_in_chunk[..., None] < 0, from_slot, from_pass)
        joined = torch.cat([context, hidden], 1)

        # Masking by position means that a slot need not be cleared for a new stream.
        is_silent = offsets + steps * batch.positions[:, None] < self.silent_steps
        joined[:, : len(offsets)].masked_fill_(is_silent[..., None], 0)

        state[batch.write_slots] = joined[:, steps:]
        return joined


class CausalConv(StatefulLayer):
    """A causal convolution with a stride of one. `weight` is laid out as `nn.Conv1d`'s is."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dilation: int, groups: int, silent_steps: int
    ) -> None:
        _, group_channels, kernel_size = weight.shape
        super().__init__((kernel_size - 1) * dilation, groups * group_channels, silent_steps)
        self.kernel_size = kernel_size
        self.dilation = dilation
        self.groups = groups
        # With the channels last, as in the input, neither way of convolving has to copy it.
        self.weight = nn.Parameter(weight.mT.contiguous(), requires_grad=False)
        self.register_buffer("bias", bias)

    def forward(self, hidden: Tensor, batch: FrameBatch) -> Tensor:
        joined = self.with_context(hidden, batch)
        has_few_steps = hidden.shape[1] <= _MAX_MATMUL_STEPS
        matmul_is_faster = has_few_steps or self.kernel_size == 1 or self.upsampling > 1
        if self.groups == 1 and matmul_is_faster:
            windows = joined.unfold(1, self.context_steps + 1, 1)
            taps = windows[..., :: self.dilation].mT.contiguous()
            return functional.linear(taps.flatten(2), self.weight.flatten(1), self.bias)

        # Only torch's two-dimensional convolution has kernels for the channels-last layout.
        image = joined[:, None].permute(0, 3, 1, 2)
        weight = self.weight[:, None].permute(0, 3, 1, 2)
        output = functional.conv2d(
            image, weight, self.bias, dilation=(1, self.dilation), groups=self.groups
        )
        return output[:, :, 0].mT


class StreamingConv1d(CausalConv):
    """Streams `conv` as a causal convolution: one whose input is padded with zeros on the left."""

    def __init__(self, conv: nn.Conv1d, silent_steps: int = 0) -> None:
        if conv.stride != (1,) or conv.padding != (0,):
            raise ValueError(f"cannot stream a convolution with a stride or padding: {conv}")
        super().__init__(conv.weight, conv.bias, conv.dilation[0], conv.groups, silent_steps)


class StreamingConvTranspose1d(CausalConv):
    """Streams `conv` as a causal transposed convolution: one whose output is trimmed on the right.

    It runs as a plain convolution whose output channels are the `stride` new steps side by side.
    So its state is its last input, like any other layer's, and no partial sums are kept.
    """

    def __init__(self, conv: nn.ConvTranspose1d, silent_steps: int = 0) -> None:
        (stride,) = conv.stride
        (kernel_size,) = conv.kernel_size
        is_padded = conv.padding != (0,) or conv.output_padding != (0,)
        if is_padded or conv.dilation != (1,) or kernel_size % stride:
            raise ValueError(
                "cannot stream a transposed convolution with padding, a dilation, or a kernel "
                f"that is no multiple of its stride: {conv}"
            )
        # [group, input, output, tap, phase] becomes [(group, phase, output), input, tap].
        weight = conv.weight.unflatten(2, (-1, stride)).unflatten(0, (conv.groups, -1))
        weight = weight.flip(3).permute(0, 4, 2, 1, 3).flatten(0, 2)
        bias = conv.bias
        if bias is not None:
            bias = bias.view(conv.groups, -1).repeat(1, stride).flatten()
        super().__init__(weight, bias, 1, conv.groups, silent_steps)
        self.upsampling = stride

    def forward(self, hidden: Tensor, batch: FrameBatch) -> Tensor:
        frames, steps, _ = hidden.shape
        output = super().forward(hidden, batch)
        phases = output.unflatten(2, (self.groups, self.upsampling, -1)).transpose(2, 3)
        return phases.reshape(frames, steps * self.upsampling, -1)


class WindowedAttention(StatefulLayer):
    """Causal self-attention over the last `window` steps, the current one included.

    Its state is the keys and values of those steps. It rotates the two halves of each head, as
    transformers does. For a model that rotates adjacent pairs, reorder the rows of `q_proj` and
    `k_proj` so that each head has its even rows first.
    """

    def __init__(
        self,
        q_proj: nn.Linear,
        k_proj: nn.Linear,
        v_proj: nn.Linear,
        o_proj: nn.Linear,
        head_dim: int,
        window: int,
        rotary: RotaryEmbedding,
    ) -> None:
        super().__init__(window - 1, k_proj.out_features + v_proj.out_features)
        self.q_proj = q_proj
        self.k_proj = k_proj
        self.v_proj = v_proj
        self.o_proj = o_proj
        self.head_dim = head_dim
        self.rotary = rotary

    def forward(self, hidden: Tensor, batch: FrameBatch) -> Tensor:
        frames, steps, _ = hidden.shape
        by_head = (frames, steps, -1, self.head_dim)
        cos, sin = batch.rotation(self.rotary, hidden)
        query = _rotate(self.q_proj(hidden).view(by_head), cos, sin)
        key = _rotate(self.k_proj(hidden).view(by_head), cos, sin)
        value = self.v_proj(hidden).view(by_head)
        return self.o_proj(self.attend(query, torch.cat([key, value], 2).flatten(2), batch))

    def attend(self, query: Tensor, keys_and_values: Tensor, batch: FrameBatch) -> Tensor:
        """From `[frames, steps, heads, head_dim]` queries, return the heads' outputs in a row."""
        frames, steps, num_heads, _ = query.shape
        cached = self.with_context(keys_and_values, batch)
        keys, values = cached.unflatten(2, (-1, self.head_dim)).transpose(1, 2).chunk(2, 1)

        # The query heads that share a key head become rows of one product.
        num_kv_heads = keys.shape[1]
        queries = query.transpose(1, 2).reshape(frames, num_kv_heads, -1, self.head_dim)
        mask = self._mask(batch.positions, steps).repeat(1, 1, num_heads // num_kv_heads, 1)
        output = functional.scaled_dot_product_attention(queries, keys, values, mask)
        output = output.reshape(frames, num_heads, steps, self.head_dim)
        return output.transpose(1, 2).flatten(2)

    def _mask(self, positions: Tensor, steps: int) -> Tensor:
        """Which keys each query sees, as `[frames, 1, steps, context_steps + steps]`."""
        key_offsets = torch.arange(-self.context_steps, steps, device=positions.device)
        in_stream = key_offsets >= -steps * positions[:, None, None, None]
        return in_stream.expand(-1, -1, steps, -1).triu().tril(self.context_steps)


def transformer_layers(model: nn.Module) -> list[nn.Module]:
    """Stream the layers of transformers' `MimiTransformerModel`, or of a model built like it."""
    layers: list[nn.Module] = []
    for layer in model.layers:
        original = layer.self_attn
        attention = WindowedAttention(
            original.q_proj,
            original.k_proj,
            original.v_proj,
            original.o_proj,
            head_dim=original.head_dim,
            window=original.sliding_window,
            rotary=model.rotary_emb,
        )
        layers.append(Residual(layer.input_layernorm, attention, layer.self_attn_layer_scale))
        layers.append(Residual(layer.post_attention_layernorm, layer.mlp, layer.mlp_layer_scale))
    return layers


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to `[frames, steps, heads, head_dim]`."""
    first, second = heads.chunk(2, -1)
    return heads * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]
