"""What a codec talker is to say from one prompt, while its text is still arriving."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from omni_serve.config.schema import Sampling


@dataclass
class Utterance:
    """A whole reply, or one part of a long text. An item of text is a vector or a token id."""

    prompt: Any
    """Whatever the family's `FrameModel.prompt` needs."""
    eos: np.ndarray | int
    """The item that follows the text. An utterance that never gets any text is left out."""
    pad: np.ndarray | int
    """The item of every frame after that."""
    needs: float = 1
    """How many items the prompt waits for, unless the text ends first. Infinity: all of them."""
    sampling: Sampling | None = None
    """None: the stage's."""
    max_frames: int | None = None
    """A limit below `sampling.max_tokens`. It may be set or changed at any time."""
    text: deque[np.ndarray | int] = field(default_factory=deque)
    closed: bool = False
    begun: bool = False
    number: int = 0
    """Its place among the request's utterances, from 1."""
    frames: int = 0
    """How many it has had."""

    def close(self) -> None:
        if not self.closed and (self.text or self.begun):
            self.text.append(self.eos)
        self.closed = True

    def next_text(self) -> np.ndarray | int:
        return self.text.popleft() if self.text else self.pad
