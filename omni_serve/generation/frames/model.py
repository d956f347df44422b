"""What a family of frame talkers supplies: its prompt, and how frames and hidden states relate."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import numpy as np
import torch

from omni_serve.config.schema import Sampling
from omni_serve.generation.frames.backbone import Int8Backbone, KVPrefix, TorchBackbone
from omni_serve.generation.frames.utterance import PromptT, TextItem, Utterance
from omni_serve.generation.runner import DEFAULT_BUDGET
from omni_serve.generation.sampling import Sampler, not_finite
from omni_serve.generation.sequence import Sequence
from omni_serve.generation.torch.graphs import StepInput
from omni_serve.payload.tensors import to_torch


@dataclass(frozen=True)
class EmbeddedPrompt:
    embeddings: torch.Tensor
    """`[positions, width]`. The last of them gives the first frame."""
    position_ids: np.ndarray | None = None
    """`[axes, some]`: the ids of its first positions. The rest count on from there, or from 0."""
    prefix: KVPrefix | None = None
    """Positions that come before the embeddings, and that are copied and not computed."""

    @property
    def length(self) -> int:
        if self.prefix is None:
            return len(self.embeddings)
        return self.prefix.length + len(self.embeddings)


class FrameSequence(Sequence):
    """A sequence whose prompt is embeddings and whose outputs are frames.

    Each position after the prompt is made of the frame before it and the next item of text.
    """

    def __init__(
        self,
        id: str,
        sampler: Sampler,
        prompt: EmbeddedPrompt,
        next_text: Callable[[], TextItem],
        max_frames: int,
        live: bool,
    ) -> None:
        super().__init__(id, sampler, prompt.length, prompt.length + max_frames, live)
        self.prefix = prompt.prefix
        self.prefill: torch.Tensor | None = prompt.embeddings
        """The embeddings of all positions after the prefix, until the first step that samples."""
        self.next_text = next_text
        self.max_frames = max_frames
        self.frames: list[np.ndarray] = []
        self._known_ids = prompt.position_ids

    def append(self, frame: np.ndarray) -> None:
        self.frames.append(frame)
        self.length += 1

    def embeddings(self, start: int, end: int) -> torch.Tensor:
        """The part of `prefill` that stands at these positions."""
        assert self.prefill is not None
        first = self.length - len(self.prefill)
        return self.prefill[start - first : end - first]

    def position_ids(self, start: int, count: int) -> np.ndarray:
        """`[count, axes]`, or `[count, 1]` where all axes simply count from 0."""
        wanted = np.arange(start, start + count)
        if self._known_ids is None:
            return wanted[:, None]
        known = np.minimum(wanted, self._known_ids.shape[1] - 1)
        return (self._known_ids[:, known] + (wanted - known)).T

    def offload(self) -> None:
        if self.prefill is not None:
            self.prefill = self.prefill.cpu()


class FrameModel(ABC, Generic[PromptT]):
    """The networks of a talker around its backbone. A frame is a 1-D array of any fixed kind.

    `embed` and `sample` may be captured in a CUDA graph. So they must not read a tensor's value on
    the host, copy one to the device, or draw random numbers.
    """

    frame_seconds: float
    blank_frame: np.ndarray
    """Any valid frame, which fills the rows that pad a batch. It fixes frames' shape and type."""
    blank_text: np.ndarray = np.zeros((), np.int64)
    """Any valid item of text, in the shape and type that `embed` is to get."""
    speaks_last_frame = False
    """Whether the frame that reaches the limit is spoken, as the family's reference decides."""
    budget = DEFAULT_BUDGET
    """The most positions in one step, unless the stage sets `max_batch_tokens`."""
    fixed_shapes = False
    """The runner sets it for graphs. Then `sampling_inputs` may vary only in tensors' values."""

    def __init__(self, backbone: TorchBackbone | Int8Backbone) -> None:
        self.backbone = backbone
        self.device = backbone.device
        self.dtype = backbone.dtype

    @abstractmethod
    def prompt(self, utterance: Utterance[PromptT]) -> EmbeddedPrompt:
        """Embed the prompt, taking from `utterance.text` the items that the prompt holds."""

    @abstractmethod
    def embed(self, frames: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        """Make each row's next input, `[rows, width]`, of its last frame and next item of text."""

    @abstractmethod
    def sampling_inputs(self, sequences: list[FrameSequence], rows: int) -> list[StepInput]:
        """Gather on the host what `sample` needs, such as noise. Further rows are padding."""

    @abstractmethod
    def sample(self, states: torch.Tensor, *inputs: StepInput) -> torch.Tensor:
        """Make each row's frame of its hidden state and of `sampling_inputs`, now on the device."""

    @abstractmethod
    def has_ended(self, utterance: Utterance[PromptT], frames: list[np.ndarray]) -> bool:
        """Whether the last of an utterance's frames so far ends it. That frame is not spoken."""

    def new_sampler(self, sampling: Sampling, key: tuple[int, ...]) -> Sampler:
        return Sampler(sampling, key)

    def record(self, frame: np.ndarray, sampler: Sampler) -> None:
        """Check a new frame, and add to the sampler's history what its penalties count."""
        if not np.isfinite(frame).all():
            raise not_finite()

    def use_threads(self, threads: int) -> None:
        self.backbone.use_threads(threads)

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        """Bring an array of floats to the model's device and precision."""
        return to_torch(array, self.device).to(self.dtype)
