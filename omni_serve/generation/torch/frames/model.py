"""A codec talker's networks. A family adds its prompt and its rule for the next input."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from omni_serve.generation.torch.attention import use_attention
from omni_serve.generation.torch.frames.predictor import CodePredictor
from omni_serve.generation.torch.frames.utterance import Utterance
from omni_serve.generation.torch.sampling import choose
from omni_serve.payload.tensors import to_torch


@dataclass(frozen=True)
class Prompt:
    inputs: torch.Tensor
    """`[positions, width]`. The last of them gives the first frame."""
    positions: np.ndarray | None = None
    """`[axes, some]`: the ids of its first positions. The rest count on from there, or from 0."""


class FrameModel(ABC):
    """`backbone` is a transformers decoder. `head` and `table` serve a frame's first code."""

    frame_seconds: float
    eos_ids: Collection[int]
    codes: int
    """The ids from here up are control tokens, of which only `eos_ids` are ever chosen."""
    blank_text: np.ndarray
    """Any valid item of text, in the shape and NumPy type that `next_inputs` is to get."""
    seen_ids: Sequence[int] = ()
    """What the repetition penalty counts as seen from the start."""
    min_frames = 0
    """There is no end before so many."""
    speaks_last_token = False
    """Whether, in the reference, the token that reaches the limit still becomes a frame."""
    axes = 0
    """How many axes the backbone's position ids have. 0: they are `[batch, positions]`."""

    def __init__(
        self, backbone: Any, head: Any, table: Any, predictor: CodePredictor | None = None
    ) -> None:
        use_attention(backbone)
        self.backbone, self.head, self.predictor = backbone, head, predictor
        self.tables = [table, *(predictor.tables if predictor else ())]
        self.device, self.dtype = backbone.device, backbone.dtype
        self.width: int = backbone.config.hidden_size
        self.vocab_size: int = backbone.config.vocab_size
        self.context_length: int = backbone.config.max_position_embeddings

    @abstractmethod
    def prompt(self, utterance: Utterance) -> Prompt:
        """Take from `utterance.text` what the prompt holds. Each frame then takes one more item."""

    @abstractmethod
    def next_inputs(self, frames: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        """A row's input, from the sum of its last frame's embeddings and its next item of text.

        This is part of the captured step: it may neither read a value on the host nor copy one in.
        """

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return to_torch(array, self.device).to(self.dtype)

    def codec_embeds(self, tokens: Sequence[int]) -> torch.Tensor:
        return self.tables[0](torch.tensor(tokens, device=self.device)).to(self.device)

    def frame_embeds(self, codes: torch.Tensor) -> torch.Tensor:
        """The sum of each frame's embeddings, from `[frames, codes]`."""
        pairs = zip(self.tables, codes.unbind(1), strict=True)
        return torch.stack([table(own).to(self.device) for table, own in pairs], 1).sum(1)

    def follow(self, codes: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        text = text.to(self.dtype) if text.is_floating_point() else text
        return self.next_inputs(self.frame_embeds(codes), text).to(self.device)

    def states(self, inputs: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """One packed row through the backbone. `positions` is `[inputs, axes or 1]`."""
        ids = positions.T[:, None] if self.axes else positions.T
        output = self.backbone(inputs_embeds=inputs[None], position_ids=ids, use_cache=False)
        return output.last_hidden_state[0].to(self.device)

    def frames(
        self, states: torch.Tensor, greedy: torch.Tensor, noise: torch.Tensor | None, *choices: Any
    ) -> torch.Tensor:
        """`[rows, codes]`. `greedy` and `noise` are the predictor's, and the rest is `Choices`."""
        first = choose(self.head(states).to(self.device), *choices)
        if self.predictor is None:
            return first[:, None]
        embeds = self.tables[0](first.clamp(min=0)).to(self.device)
        return torch.cat([first[:, None], self.predictor(states, embeds, greedy, noise)], 1)

    @contextmanager
    def experts_on_device(self) -> Iterator[None]:
        """Makes any experts use a kernel that does not ask the host which of them were chosen."""
        config = self.backbone.config
        own, config._experts_implementation = config._experts_implementation, self.experts_kernel()
        try:
            yield
        finally:
            config._experts_implementation = own

    def experts_kernel(self) -> str:
        """torch's grouped product is one kernel only on these GPUs. The other copies weights."""
        native = self.device.type == "cuda" and self.dtype == torch.bfloat16 and torch.version.cuda
        native = native and torch.cuda.get_device_capability(self.device)[0] in (9, 10)
        return "grouped_mm" if native else "batched_mm"
