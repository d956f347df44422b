"""Sampling for a whole batch on its device. Each row has its own settings, history and noise.

The noise is drawn on the host by the host sampler's rule, so both choose alike from a seed. Nothing
here reads a tensor's value on the host, so a CUDA graph can hold it.
"""

from typing import NamedTuple

import numpy as np
import torch

from omni_serve.generation.sampling import Sampler, not_finite, uniform
from omni_serve.generation.torch.graphs import on_device

NOT_FINITE = -1
"""Stands in place of a token where the best score is not a finite number."""
_MAX_TEMPERATURE = 1e30
"""A higher one might not fit in float32."""
_KEEP_ALL = 2.0
"""Replaces a top-p of 1, which must keep even tokens too unlikely to change a rounded sum."""


class SamplingBatch(NamedTuple):
    """The samplers of one step as tensors, with a row for each."""

    settings: torch.Tensor
    """`[rows, 4]`: repetition penalty, temperature, top-k and top-p."""
    seen: torch.Tensor
    """`[rows, vocabulary]`: the tokens that the repetition penalty applies to."""
    banned: torch.Tensor
    count_penalties: torch.Tensor | None
    """What the frequency and presence penalties take off each score. None if no row has any."""
    noise: torch.Tensor | None
    """Uniform noise for each token. It may be None if every row is greedy."""
    max_top_k: int

    @classmethod
    def of(
        cls,
        samplers: list[Sampler],
        positions: list[int],
        banned: np.ndarray,
        fixed_shapes: bool = False,
    ) -> "SamplingBatch":
        """`banned` is `[rows, vocabulary]`. Its rows beyond the samplers are padding.

        With `fixed_shapes`, no temperature or top-k changes the work, so one graph serves them all.
        """
        rows, vocab_size = banned.shape
        settings = np.ones((rows, 4), np.float32)
        seen = np.zeros(banned.shape, bool)
        count_penalties = None
        noise = None
        if fixed_shapes or not all(sampler.greedy for sampler in samplers):
            noise = np.full(banned.shape, 0.5, np.float32)
        for row, (sampler, position) in enumerate(zip(samplers, positions, strict=True)):
            sampling = sampler.sampling
            if sampling.repetition_penalty != 1:
                settings[row, 0] = sampling.repetition_penalty
                seen[row, sampler.seen_ids] = True
            if sampling.counts_tokens:
                if count_penalties is None:
                    count_penalties = np.zeros(banned.shape, np.float32)
                tokens, amounts = sampler.count_penalties()
                count_penalties[row, tokens] = amounts
            if noise is not None and not sampler.greedy:
                settings[row, 1] = min(sampling.temperature, _MAX_TEMPERATURE)
                settings[row, 2] = min(sampling.top_k or vocab_size, vocab_size)
                settings[row, 3] = _KEEP_ALL if sampling.top_p == 1 else sampling.top_p
                noise[row] = uniform((*sampler.key, position), vocab_size)
        max_top_k = vocab_size
        if not fixed_shapes:
            max_top_k = int(settings[:, 2].max())
        return cls(
            torch.from_numpy(settings),
            torch.from_numpy(seen),
            torch.from_numpy(banned),
            optional_tensor(count_penalties),
            optional_tensor(noise),
            max_top_k,
        )


def optional_tensor(array: np.ndarray | None) -> torch.Tensor | None:
    return None if array is None else torch.from_numpy(array)


@torch.inference_mode()
def sample_on_device(
    logits: torch.Tensor, samplers: list[Sampler], positions: list[int]
) -> list[int | Exception]:
    """Choose a token from each row of logits. A row that fails gives its error instead."""
    banned = np.zeros(tuple(logits.shape), bool)
    errors: dict[int, Exception] = {}
    for row, sampler in enumerate(samplers):
        if sampler.mask is None:
            continue
        scores = np.zeros(logits.shape[1], np.float32)
        try:
            sampler.mask(scores)
        except Exception as error:
            errors[row] = error
        banned[row] = scores < 0
    batch = SamplingBatch.of(samplers, positions, banned)
    tokens = sample_batch(logits, SamplingBatch._make(on_device(batch, logits.device))).tolist()
    for row, token in enumerate(tokens):
        if token == NOT_FINITE:
            errors.setdefault(row, not_finite())
    return [errors.get(row, token) for row, token in enumerate(tokens)]


def sample_batch(logits: torch.Tensor, batch: SamplingBatch) -> torch.Tensor:
    """Choose each row's token, or `NOT_FINITE`, and leave the result on the device."""
    penalty, temperature, top_k, top_p = batch.settings.split(1, 1)
    logits = logits.float()
    penalized = torch.where(logits < 0, logits * penalty, logits / penalty)
    scores = torch.where(batch.seen, penalized, logits).masked_fill(batch.banned, -torch.inf)
    if batch.count_penalties is not None:
        scores = scores - batch.count_penalties
    best_score, token = scores.max(-1, keepdim=True)
    if batch.noise is not None:
        scores = (scores - best_score) / temperature
        drawn = draw(scores, gumbel(batch.noise), batch.max_top_k, top_k, top_p)
        token = torch.where(top_k > 1, drawn, token)
    return token.masked_fill(~best_score.isfinite(), NOT_FINITE)[:, 0]


def gumbel(uniform_noise: torch.Tensor) -> torch.Tensor:
    return -(-uniform_noise.log()).log()


def draw(
    scores: torch.Tensor,
    gumbel_noise: torch.Tensor,
    max_top_k: int,
    top_k: torch.Tensor | None = None,
    top_p: torch.Tensor | float | None = None,
) -> torch.Tensor:
    """Draw `[rows, 1]` tokens from the softmax of what top-k and top-p keep of `scores`.

    Every row keeps at most its `max_top_k` best. `top_k` lowers that for each row, and applies only
    together with `top_p`.
    """
    ranked = scores.topk(max_top_k).values
    if top_p is None:
        lowest_kept = ranked[:, -1:]
    else:
        weights = (ranked - ranked[:, :1]).exp()
        if top_k is not None:
            beyond = torch.arange(max_top_k, device=scores.device) >= top_k
            weights = weights.masked_fill(beyond, 0)
        mass = weights.cumsum(-1)
        last = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
        if top_k is not None:
            last = torch.minimum(last, top_k.long() - 1)
        lowest_kept = ranked.gather(1, last)
    kept = scores.masked_fill(scores < lowest_kept, -torch.inf)
    return (kept + gumbel_noise).argmax(-1, keepdim=True)
