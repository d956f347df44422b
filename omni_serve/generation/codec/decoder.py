"""Runs a streaming codec decoder for many streams at once.

However a stream's frames are cut into chunks, and whatever shares their batch, the samples are
those of decoding the whole stream in one call.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from omni_serve.errors import PayloadError
from omni_serve.generation.codec.layers import (
    FrameBatch,
    StatefulLayer,
    StatePool,
    StreamingSequential,
)
from omni_serve.generation.torch.args import GraphsSetting
from omni_serve.generation.torch.graphs import Graphs, bucket, buckets

_MAX_CPU_FRAMES = 16
"""A forward pass of more frames than this only outgrows a CPU's caches."""


class StreamingDecoder(nn.Module):
    """A codec's decoder, which a family builds in two halves from the parts in `layers`.

    `to_latents` takes `[frames, 1, frame_size]` and holds the layers with a long memory, such as
    attention. `to_samples` does most of the work, looks back only a few frames, and returns
    `[frames, samples, 1]`. The split lets a prompt be read without making its audio.

    A frame is `frame_size` codes below `codebook_size`, or, if that is None, so many floats.

    Some models trim steps from the start of a signal. A stream makes those steps all the same, so
    that every frame has one shape. The layers after the trim are told by `silent_steps` to take
    them for zeros, and the first `trimmed_samples` samples of a stream are dropped.
    """

    def __init__(
        self,
        to_latents: StreamingSequential,
        to_samples: StreamingSequential,
        *,
        sample_rate: int,
        frame_size: int,
        codebook_size: int | None,
        trimmed_samples: int = 0,
    ) -> None:
        super().__init__()
        self.to_latents = to_latents
        self.to_samples = to_samples
        self.sample_rate = sample_rate
        self.frame_size = frame_size
        self.codebook_size = codebook_size
        self.frame_dtype = np.float32 if codebook_size is None else np.int64
        self.trimmed_samples = trimmed_samples
        self.context_frames = self._count_context_frames()
        """How many frames `to_samples` looks back: its receptive field."""

    def _count_context_frames(self) -> int:
        steps_per_frame = math.prod(layer.upsampling for layer in _stateful(self.to_latents))
        frames = 0.0
        for layer in _stateful(self.to_samples):
            frames += layer.context_steps / steps_per_frame
            steps_per_frame *= layer.upsampling
        return math.ceil(frames)

    def validate(self, frames: np.ndarray) -> np.ndarray:
        """Return `frames` in the decoder's dtype, or raise PayloadError.

        On a GPU, a code outside its table would end the process and not just the request.
        """
        if self.codebook_size is None:
            in_range = np.isfinite(frames)
            expected = "finite numbers"
        else:
            in_range = (frames >= 0) & (frames < self.codebook_size)
            expected = f"codes, each from 0 to {self.codebook_size - 1}"
        if frames.shape[1:] != (self.frame_size,) or not in_range.all():
            raise PayloadError(f"a frame must be {self.frame_size} {expected}")
        return frames.astype(self.frame_dtype, casting="same_kind")


def _stateful(network: nn.Module) -> list[StatefulLayer]:
    return [layer for layer in network.modules() if isinstance(layer, StatefulLayer)]


@dataclass(eq=False)
class CodecStream:
    """One sequence of frames that is being decoded."""

    num_frames: int = 0
    """How many of its frames have been read."""
    saved_state: Sequence[Tensor] = field(default=(), repr=False)
    """Its state on the host, while it has no slot in the pool."""


class CodecRunner:
    """Gives streams their slots, and runs their chunks in batches, eagerly or as CUDA graphs.

    One call takes at most `num_slots` streams. Any number may be open between calls.
    """

    def __init__(
        self, decoder: StreamingDecoder, num_slots: int, max_frames: int, graphs: GraphsSetting
    ) -> None:
        self.decoder = decoder
        self.pool = StatePool(decoder, num_slots)
        self.slots: OrderedDict[CodecStream, int] = OrderedDict()
        """The streams that have a slot, the least recently used first."""
        self._device = next(decoder.parameters()).device
        self._graphs = Graphs(self._device, graphs)
        self._max_frames = max_frames
        if self._device.type == "cpu" and not self._graphs.enabled:
            self._max_frames = min(max_frames, _MAX_CPU_FRAMES)

    def warm_up(self) -> None:
        """Read the weights from disk and capture the graphs, so that no request waits for that."""
        for size in reversed(buckets(self._max_frames)):
            self._graphs.capture(self.forward, *map(torch.from_numpy, self._padding(size)))
        self._graphs.run(self.forward, *map(torch.from_numpy, self._padding(1)))

    @torch.inference_mode()
    def decode(
        self, streams: Sequence[CodecStream], chunks: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Return each stream's next samples, given its next `[frames, frame_size]` chunk."""
        addresses = self._address(streams, chunks)
        frames = np.concatenate(chunks)
        passes = []
        for start in range(0, len(frames), self._max_frames):
            rows = slice(start, start + self._max_frames)
            passes.append(self._run_pass(addresses[rows], frames[rows]))
        audio = np.concatenate(passes)

        decoded = []
        start = 0
        for stream, chunk in zip(streams, chunks, strict=True):
            samples = audio[start : start + len(chunk)].ravel()
            if stream.num_frames == 0:
                samples = samples[self.decoder.trimmed_samples :]
            decoded.append(samples)
            stream.num_frames += len(chunk)
            start += len(chunk)
        return decoded

    @torch.inference_mode()
    def prefill(self, stream: CodecStream, chunk: np.ndarray) -> None:
        """Read a chunk without making its samples, which is a small part of the work.

        The stream's samples are right again after `decoder.context_frames` more decoded frames.
        """
        addresses = torch.from_numpy(self._address([stream], [chunk])).to(self._device)
        frames = torch.tensor(chunk, device=self._device)
        self.decoder.to_latents(frames[:, None], self._batch(addresses))
        # A compiled layer would spread a NaN or a huge leftover beyond its receptive field.
        self.pool.clear(self.slots[stream], self.decoder.to_samples)
        stream.num_frames += len(chunk)

    def fork(self, stream: CodecStream) -> CodecStream:
        """Return a new stream that goes on from where `stream` is now. It holds no slot yet."""
        if stream in self.slots:
            return CodecStream(stream.num_frames, self.pool.save(self.slots[stream]))
        return CodecStream(stream.num_frames, stream.saved_state)

    def release(self, stream: CodecStream) -> None:
        self.slots.pop(stream, None)

    def forward(self, addresses: Tensor, frames: Tensor) -> Tensor:
        """One pass, which a CUDA graph can capture. It returns `[frames, samples]`.

        `addresses` has a row for each frame: its stream's slot, and its position in the stream.
        """
        batch = self._batch(addresses)
        latents = self.decoder.to_latents(frames[:, None], batch)
        return self.decoder.to_samples(latents, batch)[:, :, 0].float()

    def _batch(self, addresses: Tensor) -> FrameBatch:
        return FrameBatch(self.pool, slots=addresses[:, 0], positions=addresses[:, 1])

    def _run_pass(self, addresses: np.ndarray, frames: np.ndarray) -> np.ndarray:
        count = len(frames)
        size = bucket(count, self._max_frames) if self._graphs.enabled else count
        padded_addresses, padded_frames = self._padding(size)
        padded_addresses[:count] = addresses
        padded_frames[:count] = frames
        audio = self._graphs.run(
            self.forward, torch.from_numpy(padded_addresses), torch.from_numpy(padded_frames)
        )
        return audio[:count].cpu().numpy()

    def _padding(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The addresses and frames of a pass whose rows belong to no stream."""
        addresses = np.zeros((size, 2), np.int64)
        addresses[:, 0] = self.pool.scratch_slot
        frames = np.zeros((size, self.decoder.frame_size), self.decoder.frame_dtype)
        return addresses, frames

    def _address(self, streams: Sequence[CodecStream], chunks: Sequence[np.ndarray]) -> np.ndarray:
        """Give each stream a slot, and return the slot and the position of every frame."""
        # This call's streams are all marked as used first, so that none of them is evicted.
        for stream in streams:
            if stream in self.slots:
                self.slots.move_to_end(stream)
        addresses = []
        for stream, chunk in zip(streams, chunks, strict=True):
            if stream not in self.slots:
                self._allocate_slot(stream)
            slot = self.slots[stream]
            addresses += [(slot, stream.num_frames + index) for index in range(len(chunk))]
        return np.array(addresses, np.int64)

    def _allocate_slot(self, stream: CodecStream) -> None:
        """If no slot is free, the least recently used stream moves to the host, so none waits."""
        if len(self.slots) == self.pool.num_slots:
            evicted, slot = self.slots.popitem(last=False)
            evicted.saved_state = self.pool.save(slot)
        else:
            slot = min(set(range(self.pool.num_slots)) - set(self.slots.values()))
        self.slots[stream] = slot
        if stream.num_frames:
            self.pool.restore(slot, stream.saved_state)
        stream.saved_state = ()
