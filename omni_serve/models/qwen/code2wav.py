"""Qwen3-Omni's code2wav as a stream: any cutting of the codes gives the whole decode's samples.

The model is causal, so each request carries its attention cache and the last inputs of every
convolution. A batch is the requests' chunks laid end to end, whatever their lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from omni_serve.backends.torch.attention import KeyValues, packed, use_attention


@dataclass
class Stream:
    frames: int = 0
    cache: KeyValues = field(default_factory=lambda: KeyValues(256))
    tails: dict[torch.nn.Module, torch.Tensor] = field(default_factory=dict)


@dataclass
class _Batch:
    streams: Sequence[Stream] = ()
    lengths: list[int] = field(default_factory=list)
    """How many steps each stream has at the layer that is running."""


class _Streaming(torch.nn.Module):
    """Stands in for a causal convolution, plain or transposed."""

    def __init__(self, causal: Any, batch: _Batch) -> None:
        super().__init__()
        self.conv, self._batch = causal.conv, batch
        (kernel,), (self._stride,) = self.conv.kernel_size, self.conv.stride
        if self.conv.transposed:
            self._tail = kernel // self._stride - 1
        else:
            self._tail = (kernel - 1) * self.conv.dilation[0]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        batch = self._batch
        if not self._tail:
            batch.lengths = [length * self._stride for length in batch.lengths]
            return self._convolve(hidden)
        # A plain convolution starts from silence. A transposed one starts from nothing, and the
        # model drops its first outputs: that is where the missing 555 samples go.
        start = hidden.new_zeros(*hidden.shape[:2], 0 if self.conv.transposed else self._tail)
        pieces = []
        for stream, own in zip(batch.streams, hidden.split(batch.lengths, -1), strict=True):
            pieces += [stream.tails.get(self, start), own]
        joined = torch.cat(pieces, -1)
        sizes = [tail.shape[-1] + own for tail, own in zip(pieces[::2], batch.lengths, strict=True)]
        output = self._convolve(joined)
        batch.lengths = [(size - self._tail) * self._stride for size in sizes]
        outputs = []
        for stream, size, end in zip(batch.streams, sizes, accumulate(sizes), strict=True):
            stream.tails[self] = joined[..., end - self._tail : end].clone()
            first = (end - size) * self._stride
            outputs.append(output[..., first : first + (size - self._tail) * self._stride])
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def _convolve(self, hidden: torch.Tensor) -> torch.Tensor:
        """Only the outputs whose inputs are all there."""
        conv = self.conv
        if not conv.transposed:
            return conv(hidden)
        # For the few steps of a chunk, one product is up to ten times faster than torch's kernel.
        spread = hidden[0].T @ conv.weight.flatten(1)
        spread = spread.view(len(spread), conv.out_channels, -1, self._stride)
        taps = (
            spread[self._tail - tap : len(spread) - tap, :, tap] for tap in range(self._tail + 1)
        )
        return sum(taps, conv.bias[:, None]).transpose(0, 1).reshape(1, conv.out_channels, -1)


class Code2Wav:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._batch = _Batch()
        use_attention(model.pre_transformer)
        for name, module in list(model.named_modules()):
            if type(module).__name__.endswith(("CausalConvNet", "CausalTransConvNet")):
                model.set_submodule(name, _Streaming(module, self._batch))

    @torch.inference_mode()
    def decode(self, streams: Sequence[Stream], chunks: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each stream's next samples, from its next `[frames, quantizers]` codes."""
        model, counts = self._model, [len(chunk) for chunk in chunks]
        positions: list[int] = []
        for stream, count in zip(streams, counts, strict=True):
            positions += range(stream.frames, stream.frames + count)
            stream.frames += count
        codes = torch.from_numpy(np.concatenate(chunks)).to(model.device).T[None]
        with packed([stream.cache for stream in streams], counts):
            hidden = model.pre_transformer(
                inputs_embeds=model.code_embedding(codes + model.code_offset).mean(1),
                position_ids=torch.tensor([positions], device=model.device),
                use_cache=False,
            ).last_hidden_state.transpose(1, 2)
        self._batch.streams, self._batch.lengths = streams, counts
        for block in [*(block for blocks in model.upsample for block in blocks), *model.decoder]:
            hidden = block(hidden)
        self._batch.streams = ()
        audio = hidden[0, 0].clamp(-1, 1).float().cpu()
        return [own.numpy() for own in audio.split(self._batch.lengths)]
