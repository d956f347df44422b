"""Chooses a batch's next tokens on its device. Each row has its own settings, history and noise.

The noise is drawn on the host, by the host sampler's rule, so both choose alike from a seed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from omni_serve.config.schema import Sampling
from omni_serve.generation.sampling import uniform
from omni_serve.generation.torch.graphs import bucket

NOT_FINITE = -1
"""In place of a token, where the best score is not a finite number."""


def not_finite() -> FloatingPointError:
    return FloatingPointError(
        "the best token's score is not finite; if the dtype is float16, try another"
    )


@dataclass(frozen=True)
class Choice:
    """What one request brings to one choice."""

    sampling: Sampling
    key: Iterable[int]
    seen: np.ndarray
    """A flag for each token: those that the repetition penalty applies to."""
    banned: np.ndarray


class Choices(NamedTuple):
    """A batch of them, as the arguments of `choose`."""

    settings: torch.Tensor
    seen: torch.Tensor
    banned: torch.Tensor
    noise: torch.Tensor | None
    """None if every row takes its likeliest token."""
    most: int
    """No row's top-k is larger."""

    @classmethod
    def of(cls, choices: Sequence[Choice], rows: int) -> "Choices":
        """Rows beyond the choices are padding."""
        size = len(choices[0].seen)
        settings = np.ones((rows, 4), np.float32)
        seen, banned = np.zeros((2, rows, size), bool)
        noise = None
        for row, choice in enumerate(choices):
            seen[row], banned[row], sampling = choice.seen, choice.banned, choice.sampling
            settings[row, 0] = sampling.repetition_penalty
            # Lower temperatures would overflow, and could choose nothing else.
            if sampling.temperature >= 1e-5 and sampling.top_k != 1:
                # A top-p of 1 keeps even what is too unlikely to add to a rounded sum.
                top_p = 2 if sampling.top_p == 1 else sampling.top_p
                top_k = min(sampling.top_k or size, size)
                settings[row, 1:] = min(sampling.temperature, 1e30), top_k, top_p
                noise = np.full((rows, size), 0.5, np.float32) if noise is None else noise
                noise[row] = uniform(choice.key, size)
        return cls(
            torch.from_numpy(settings),
            torch.from_numpy(seen),
            torch.from_numpy(banned),
            None if noise is None else torch.from_numpy(noise),
            bucket(int(settings[:, 2].max()), size, least=64),
        )


def choose(
    logits: torch.Tensor,
    settings: torch.Tensor,
    seen: torch.Tensor,
    banned: torch.Tensor,
    noise: torch.Tensor | None,
    most: int,
    penalties: torch.Tensor | None = None,
) -> torch.Tensor:
    """Penalties, temperature, top-k and top-p, in transformers' order and with its meanings.

    `penalties` are taken off the scores: those for frequency and presence.
    """
    penalty, temperature, top_k, top_p = settings.split(1, 1)
    logits = logits.float()
    penalised = torch.where(logits < 0, logits * penalty, logits / penalty)
    scores = torch.where(seen, penalised, logits).masked_fill(banned, -torch.inf)
    if penalties is not None:
        scores = scores - penalties
    top, token = scores.max(-1, keepdim=True)
    if noise is not None:
        scores = (scores - top) / temperature
        ranked = scores.topk(most).values
        beyond = torch.arange(most, device=scores.device) >= top_k
        mass = ranked.exp().masked_fill(beyond, 0).cumsum(-1)
        last = torch.minimum((mass < top_p * mass[:, -1:]).sum(-1, keepdim=True), top_k.long() - 1)
        kept = scores.masked_fill(scores < ranked.gather(1, last), -torch.inf)
        token = torch.where(top_k > 1, gumbel_max(kept, noise), token)
    return token.masked_fill(~top.isfinite(), NOT_FINITE)[:, 0]


def gumbel_max(scores: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """A draw from each row's softmax, given uniform noise."""
    return (scores - (-noise.log()).log()).argmax(-1, keepdim=True)
