"""What a frame talker is to say from one prompt, while the text is still arriving."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

TextItem = np.ndarray | int
"""The text that goes with one position: a token id, or a vector from the thinker."""
PromptT = TypeVar("PromptT")


@dataclass
class Utterance(Generic[PromptT]):
    """A whole reply, or one part of a long text. It becomes one sequence."""

    prompt: PromptT
    """Whatever the family's `FrameModel.prompt` needs besides the text."""
    eos: TextItem
    """The item that follows the text."""
    pad: TextItem
    """The item of every frame after `eos`."""
    prompt_items: float = 1
    """How many items the prompt waits for, unless the text ends first. Infinity: all of them."""
    max_frames: int | None = None
    """A limit below `sampling.max_tokens`. It may be set or changed at any time."""
    text: deque[TextItem] = field(default_factory=deque)
    """The items that have arrived and that the model has not read yet."""
    closed: bool = False
    begun: bool = False
    number: int = 0
    """Its place among the request's utterances, from 1."""

    def close(self) -> None:
        """End the text. An utterance that never had any stays empty, and is left out."""
        if not self.closed and (self.text or self.begun):
            self.text.append(self.eos)
        self.closed = True

    def next_text(self) -> TextItem:
        if self.text:
            return self.text.popleft()
        return self.pad
