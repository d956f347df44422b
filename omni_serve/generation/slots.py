"""The order in which a language model writes a codec's tokens: a frame's slots, over and over."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class SlotLayout:
    """Says which ids may come next. Slot k's code c is `first_code_id + k * codebook_size + c`."""

    first_code_id: int
    codebook_size: int
    num_slots: int
    end_ids: Sequence[int]
    """They may come between two frames. None of them is a code."""

    @property
    def code_ids(self) -> range:
        return range(self.first_code_id, self.first_code_id + self.num_slots * self.codebook_size)

    def ids_of_slot(self, slot: int) -> range:
        return self.code_ids[slot * self.codebook_size :][: self.codebook_size]

    def mask(self, logits: "np.ndarray | torch.Tensor", num_generated: int) -> None:
        """Set to minus infinity the logits of all that may not follow so many tokens."""
        slot = num_generated % self.num_slots
        codes = self.ids_of_slot(slot)
        end_ids = list(self.end_ids)
        end_logits = logits[end_ids]
        logits[: codes.start] = -np.inf
        logits[codes.stop :] = -np.inf
        # A model that could end before its first frame would now and then say nothing.
        if slot == 0 and num_generated > 0:
            logits[end_ids] = end_logits
