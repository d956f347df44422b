"""Chooses a request's next token, from its own logits, settings and seed alone."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from omni_serve.config.schema import Sampling
from omni_serve.errors import InvalidRequest

_FLOORS = (-5.0, -9.0, -14.0, -25.0)
"""How far below the best score to look, in turn: a sort of the whole vocabulary is slow, and
seldom needed. No draw lifts a token from below the last."""


def override(sampling: Sampling, overrides: Mapping[str, Any]) -> Sampling:
    try:
        return Sampling.model_validate({**sampling.model_dump(), **overrides})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise InvalidRequest(f"sampling.{name}: {problem['msg']}", name) from None


def uniform(key: Iterable[int], shape: int | tuple[int, ...]) -> np.ndarray:
    """Numbers in (0, 1) that depend on `key` alone, so that a resumed request draws them again."""
    draws = np.random.default_rng(list(key)).random(shape, np.float32)
    return np.maximum(draws, np.float32(1e-10), out=draws)


def uniform_at(key: Iterable[int], indices: np.ndarray) -> np.ndarray:
    """`uniform(key, ...)[indices]`, for rising indices. Between a few, it leaps."""
    if len(indices) > 64:
        return uniform(key, indices[-1] + 1)[indices]
    generator, position, bits = np.random.PCG64(list(key)), 0, []
    for index in indices.tolist():
        generator.advance(index // 2 - position)  # each output is two numbers, the low half first
        bits.append((generator.random_raw() >> (40 if index % 2 else 8)) & 0xFFFFFF)
        position = index // 2 + 1
    return np.maximum(np.array(bits, np.float32) / 2**24, np.float32(1e-10))


class Sampler:
    """Penalties, temperature, top-k and top-p, in transformers' order and with its meanings."""

    def __init__(
        self,
        sampling: Sampling,
        key: tuple[int, ...],
        seen: Iterable[int] = (),
        written: Iterable[int] = (),
    ) -> None:
        """`written` are those of `seen` that belong to the reply."""
        self.sampling = sampling
        self.key = key
        self.seen = set(seen)
        self._counts = Counter(written)

    def saw(self, token: int) -> None:
        self.seen.add(token)
        self._counts[token] += 1

    def penalties(self) -> tuple[np.ndarray, np.ndarray]:
        """The reply's tokens, and what frequency and presence take off the score of each."""
        counts = np.fromiter(self._counts.values(), np.float32)
        amounts = counts * self.sampling.frequency_penalty + self.sampling.presence_penalty
        return np.fromiter(self._counts, np.intp), amounts

    def choose(self, logits: np.ndarray, position: int) -> int:
        """`logits` is changed."""
        sampling = self.sampling
        if sampling.repetition_penalty != 1 and self.seen:
            seen = np.fromiter(self.seen, np.intp)
            scores, penalty = logits[seen], sampling.repetition_penalty
            logits[seen] = np.where(scores < 0, scores * penalty, scores / penalty)
        if sampling.counts_tokens:
            written, amounts = self.penalties()
            logits[written] -= amounts
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise FloatingPointError(
                f"the best token's score is {logits[best]}; if the dtype is float16, try another"
            )
        # Lower temperatures would overflow, and could choose nothing else.
        if sampling.temperature < 1e-5 or sampling.top_k == 1:
            return best
        scores = logits
        scores -= logits[best]
        scores /= np.float32(sampling.temperature)
        kept = _candidates(scores, sampling.top_k, sampling.top_p)
        if len(kept) == 1:
            return best
        # Gumbel-max: rounding changes the choice only when two tokens all but tie. With one draw
        # against the cumulative distribution, it would at the edge of every unlikely token.
        noise = uniform_at((*self.key, position), kept)
        return int(kept[np.argmax(scores[kept] - np.log(-np.log(noise)))])


def _candidates(scores: np.ndarray, top_k: int, top_p: float) -> np.ndarray:
    """The tokens that may be chosen, in order of id. The best score is 0."""
    if not top_k and top_p == 1:
        return np.flatnonzero(scores >= _FLOORS[-1])
    whole = 0.0 if top_k else float(np.exp(np.maximum(scores, np.float32(-60))).sum())
    for floor in _FLOORS:
        near = np.flatnonzero(scores >= floor)
        if len(near) < top_k and floor != _FLOORS[-1]:
            continue
        top = np.sort(scores[near])[::-1][: top_k or None]
        mass = np.cumsum(np.exp(top), dtype=np.float64)
        wanted = top_p * (whole or mass[-1])
        if mass[-1] >= wanted:
            break
    last = len(top) if top_p == 1 else int(np.searchsorted(mass, wanted))
    return near[scores[near] >= top[min(last, len(top) - 1)]]
