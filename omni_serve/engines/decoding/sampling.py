"""Chooses a request's next token, from its own logits, settings and seed alone."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from omni_serve.config.schema import Sampling
from omni_serve.errors import InvalidRequest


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


class Sampler:
    """Penalty, temperature, top-k and top-p, in transformers' order and with its meanings."""

    def __init__(self, sampling: Sampling, key: tuple[int, ...], seen: Iterable[int] = ()) -> None:
        self._sampling = sampling
        self._key = key
        self._seen = set(seen)

    def saw(self, token: int) -> None:
        self._seen.add(token)

    def choose(self, logits: np.ndarray, position: int) -> int:
        """`logits` is changed."""
        sampling = self._sampling
        if sampling.repetition_penalty != 1 and self._seen:
            seen = np.fromiter(self._seen, np.intp)
            scores, penalty = logits[seen], sampling.repetition_penalty
            logits[seen] = np.where(scores < 0, scores * penalty, scores / penalty)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise FloatingPointError(
                f"the best token's score is {logits[best]}; if the dtype is float16, try another"
            )
        # Lower temperatures would overflow, and could choose nothing else.
        if sampling.temperature < 1e-5 or sampling.top_k == 1:
            return best
        scores = (logits - logits[best]) / np.float32(sampling.temperature)
        kept = np.flatnonzero(scores >= _cutoff(scores, sampling.top_k, sampling.top_p))
        # Gumbel-max: rounding changes the choice only when two tokens all but tie. With one draw
        # against the cumulative distribution, it would at the edge of every unlikely token.
        noise = uniform((*self._key, position), len(scores))[kept]
        return int(kept[np.argmax(scores[kept] - np.log(-np.log(noise)))])


def _cutoff(scores: np.ndarray, top_k: int, top_p: float) -> float:
    """The lowest score that may be chosen, where the best is 0."""
    # No draw lifts a token from further down, and leaving those out makes the sort short.
    floor = -25.0
    if not top_k and top_p == 1:
        return floor
    top = np.sort(scores[scores >= floor])[::-1][: top_k or None]
    if top_p == 1:
        return top[-1]
    mass = np.cumsum(np.exp(top), dtype=np.float64)
    return top[np.searchsorted(mass, top_p * mass[-1])]
