"""A causal codec decoder as a stream: any cutting of the codes gives the whole decode's samples.

Each frame is a row of the batch, so chunks of any lengths share a pass, and a pass's shapes depend
only on its number of frames. What a convolution or an attention window needs from before a frame
comes from the rows above it and, further back, from the stream's slot.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import AttentionInterface

from omni_serve.generation.torch.args import GraphsSetting
from omni_serve.generation.torch.attention import use_attention
from omni_serve.generation.torch.graphs import Graphs, bucket, buckets

_WINDOWED = "omni_codec"
_FEW_STEPS = 32
"""Up to this many steps a frame, one product is faster than torch's convolution."""
_CPU_FRAMES = 16
"""A larger pass only outgrows a CPU's caches."""


class _Rows:
    """Where each frame of the running pass belongs."""

    slot: torch.Tensor
    target: torch.Tensor
    """The slot that keeps its tails: the spare one, unless it is its stream's last row."""
    above: torch.Tensor
    """How many rows of its stream come before it."""
    position: torch.Tensor


class _History:
    """Puts before each frame the `size` steps that came before it in its stream."""

    def __init__(self, rows: _Rows, tails: torch.Tensor, lead: int) -> None:
        self.rows, self._tails, self._lead = rows, tails, lead
        self.size: int = tails.shape[1]

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        """From `[frames, steps, channels]` to `[frames, size + steps, channels]`."""
        rows, size, (frames, steps, _) = self.rows, self.size, hidden.shape
        span = torch.arange(-size, self._lead, device=hidden.device)
        in_pass = span[:size] + steps * torch.arange(frames, device=hidden.device)[:, None]
        in_chunk = span[:size] + steps * rows.above[:, None]
        before = torch.where(
            in_chunk[..., None] < 0,
            self._tails[rows.slot[:, None], in_chunk.clamp(max=-1)],
            hidden.flatten(0, 1)[in_pass.clamp(min=0)],
        )
        joined = torch.cat([before, hidden], 1)
        # A stream starts from silence, whatever its slot held.
        silent = span + steps * rows.position[:, None] < self._lead
        joined[:, : len(span)].masked_fill_(silent[..., None], 0)
        self._tails[rows.target] = joined[:, steps:]
        return joined


class _Convolution(torch.nn.Module):
    """Stands in for a causal convolution. Its tensors lie in memory with the channels last."""

    def __init__(self, conv: Any, history: Callable[[int, int], _History]) -> None:
        super().__init__()
        (kernel,), (self._dilation,), (stride,) = conv.kernel_size, conv.dilation, conv.stride
        self._groups, self._channels = conv.groups, conv.out_channels
        weight, self._bias, self._stride = conv.weight, conv.bias, stride
        if conv.transposed:
            # It is a plain convolution that gives `stride` steps at once.
            kernel //= stride
            weight = weight.unflatten(2, (kernel, stride)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)
        self._weight = torch.nn.Parameter(weight.mT.contiguous(), requires_grad=False)
        self.reach = (kernel - 1) * self._dilation
        self._history = history(self.reach, conv.in_channels) if self.reach else None

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        steps, kernel = hidden.shape[2], self._weight.shape[1]
        joined = self._history(hidden.mT) if self._history else hidden.mT
        bias = self._bias.repeat(self._stride) if self._stride > 1 else self._bias
        if self._groups == 1 and (kernel == 1 or self._stride > 1 or steps <= _FEW_STEPS):
            taps = joined.unfold(1, self.reach + 1, 1)[..., :: self._dilation].mT.contiguous()
            output = functional.linear(taps.flatten(2), self._weight.flatten(1), bias)
            return output.view(len(hidden), -1, self._channels).mT
        image, weight = (x[:, None].permute(0, 3, 1, 2) for x in (joined, self._weight))
        return functional.conv2d(
            image, weight, bias, dilation=(1, self._dilation), groups=self._groups
        )[:, :, 0]


def _snake(frequency: torch.Tensor, scale: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """The model's activation, with one new tensor where its own code makes five."""
    wave = (hidden * frequency).sin_().square_()
    return torch.addcmul(hidden, wave, scale, out=wave)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    scaling: float,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    frames, heads, _steps, size = key.shape
    history = module.history
    seen = history(torch.cat([key, value], 1).view(frames, 1, -1))
    keys, values = seen.view(frames, -1, 2 * heads, size).transpose(1, 2).chunk(2, 1)
    age = torch.arange(history.size, -1, -1, device=key.device)
    mask = age <= history.rows.position[:, None, None, None]
    # Heads that share keys become rows of one product.
    grouped = query.reshape(frames, heads, -1, size)
    output = functional.scaled_dot_product_attention(grouped, keys, values, mask, scale=scaling)
    return output.reshape(frames, 1, -1, size), None


AttentionInterface.register(_WINDOWED, _attention)


@dataclass(eq=False)
class Stream:
    frames: int = 0
    tails: Sequence[torch.Tensor] = field(default=(), repr=False)
    """Its state on the host, while it has no slot."""


class CodecDecoder:
    """Takes over a model that is built like transformers' Qwen3OmniMoeCode2Wav.

    `latents(codes, positions)` runs all that comes before `model.upsample` and `model.decoder`,
    from `[frames, quantizers, 1]` and `[frames, 1]` to `[frames, channels, 1]`.
    """

    def __init__(
        self,
        model: Any,
        latents: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        slots: int,
        most_frames: int,
        graphs: GraphsSetting,
    ) -> None:
        self._model, self._latents, self._most = model, latents, most_frames
        self.graphs = Graphs(model.device, graphs)
        if model.device.type == "cpu" and not self.graphs.fixed:
            self._most = min(most_frames, _CPU_FRAMES)
        self._rows, self._spare = _Rows(), slots
        self._tails: list[torch.Tensor] = []
        self._slots: dict[Stream, int] = {}
        """The stream that has rested longest comes first."""
        self._lead = 0
        """Steps that the model's transposed convolutions have cut from a stream's start so far.
        Here they are made, so that all frames have one shape, but count as silence."""
        use_attention(model, _WINDOWED)
        steps, reach = 1, 0.0
        for name, module in list(model.named_modules()):
            if type(module).__name__.endswith(("CausalConvNet", "CausalTransConvNet")):
                model.set_submodule(name, conv := _Convolution(module.conv, self._history))
                reach += conv.reach / steps
                if module.conv.transposed:
                    steps *= module.conv.stride[0]
                    self._lead = self._lead * module.conv.stride[0] + module.left_pad
            elif type(module).__name__.endswith("SnakeBeta"):
                scale = 1 / (module.beta.exp() + module.no_div_by_zero)
                module.forward = partial(_snake, module.alpha.exp()[:, None], scale[:, None])
            elif hasattr(module, "k_proj"):
                width = 2 * module.k_proj.out_features
                module.history = self._history(module.sliding_window - 1, width)
        self.reach = math.ceil(reach)
        """How many frames the convolutions, all together, look back."""

    def _history(self, size: int, channels: int) -> _History:
        # Left empty, a CPU's memory is committed only for the slots that get used.
        shape, model = (self._spare + 1, size, channels), self._model
        self._tails.append(torch.empty(shape, dtype=model.dtype, device=model.device))
        return _History(self._rows, self._tails[-1], self._lead)

    def warm_up(self) -> None:
        """Read the weights from disk and capture the graphs, which no listener should wait for."""
        for size in reversed(buckets(self._most)) if self.graphs.capturing else [1]:
            self.graphs.run(self.step, torch.from_numpy(self._padding(size)))

    @torch.inference_mode()
    def decode(self, streams: Sequence[Stream], chunks: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each stream's next samples, from its next `[frames, quantizers]` codes."""
        frames, counts = self._table(streams, chunks), [len(chunk) for chunk in chunks]
        passes = np.split(frames, range(self._most, len(frames), self._most))
        audio = np.concatenate([self._run(rows) for rows in passes])
        samples = []
        for stream, own in zip(streams, np.split(audio, np.cumsum(counts)[:-1]), strict=True):
            samples.append(own.ravel()[0 if stream.frames else self._lead :])
            stream.frames += len(own)
        return samples

    @torch.inference_mode()
    def skim(self, stream: Stream, chunk: np.ndarray) -> None:
        """Go on without making samples, for a small part of the work.

        The stream is right again once `reach` more frames have been decoded.
        """
        self._begin(torch.from_numpy(self._table([stream], [chunk])).to(self._model.device))
        stream.frames += len(chunk)

    def _table(self, streams: Sequence[Stream], chunks: Sequence[np.ndarray]) -> np.ndarray:
        self._seat(streams)
        counts = [len(chunk) for chunk in chunks]
        slots = np.repeat([self._slots[stream] for stream in streams], counts)
        positions = [s.frames + np.arange(n) for s, n in zip(streams, counts, strict=True)]
        return np.column_stack([slots, np.concatenate(positions), np.concatenate(chunks)])

    def copy(self, stream: Stream) -> Stream:
        """A stream that goes on from where this one is now, and holds no slot yet."""
        if stream not in self._slots:
            return Stream(stream.frames, stream.tails)
        slot = self._slots[stream]
        return Stream(stream.frames, [tails[slot].to("cpu", copy=True) for tails in self._tails])

    def release(self, stream: Stream) -> None:
        self._slots.pop(stream, None)

    def step(self, table: torch.Tensor) -> torch.Tensor:
        """`[frames, samples]`, from a row for each frame: its slot, its position and its codes."""
        model, hidden = self._model, self._begin(table)
        for block in [*(block for blocks in model.upsample for block in blocks), *model.decoder]:
            hidden = block(hidden)
        return hidden[:, 0].clamp(-1, 1).float()

    def _begin(self, table: torch.Tensor) -> torch.Tensor:
        rows = self._rows
        rows.slot, rows.position = table[:, 0], table[:, 1]
        same = rows.slot[:, None] == rows.slot
        rows.above = same.tril(-1).sum(1)
        rows.target = rows.slot.masked_fill(same.triu(1).any(1), self._spare)
        return self._latents(table[:, 2:, None], rows.position[:, None])

    def _run(self, rows: np.ndarray) -> np.ndarray:
        table = self._padding(bucket(len(rows), self._most) if self.graphs.fixed else len(rows))
        table[: len(rows)] = rows
        return self.graphs.run(self.step, torch.from_numpy(table))[: len(rows)].cpu().numpy()

    def _padding(self, size: int) -> np.ndarray:
        table = np.zeros((size, 2 + self._model.config.num_quantizers), np.int64)
        table[:, 0] = self._spare
        return table

    def _seat(self, streams: Sequence[Stream]) -> None:
        """With no slot free, the stream that has rested longest moves to the host: none waits."""
        self._slots.update({s: self._slots.pop(s) for s in streams if s in self._slots})
        for stream in streams:
            if stream in self._slots:
                continue
            if len(self._slots) == self._spare:
                resting = next(iter(self._slots))
                resting.tails = self.copy(resting).tails
                self.release(resting)
            slot = self._slots[stream] = min(set(range(self._spare)) - set(self._slots.values()))
            if stream.frames:
                for tails, own in zip(self._tails, stream.tails, strict=True):
                    tails[slot] = own
            stream.tails = ()
