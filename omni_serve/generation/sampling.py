"""Sampling: a sequence's next token follows from its own logits, settings and seed alone.

`Sampler` holds one sequence's settings and history. `sample_on_host` chooses with NumPy, and
`torch.sampling.sample_on_device` takes the same arguments and chooses the same tokens on a GPU.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from pydantic import ValidationError

from omni_serve.config.schema import Sampling
from omni_serve.errors import InvalidRequest

_SCORE_FLOORS = (-5.0, -9.0, -14.0, -25.0)
"""How far below the best score to look for candidates, in turn. Sorting the whole vocabulary is
slow and seldom needed, and no noise lifts a token from below the last floor."""
_MIN_TEMPERATURE = 1e-5
"""A lower temperature would overflow, and could choose nothing but the best token."""
_MIN_UNIFORM = np.float32(1e-10)


def override(sampling: Sampling, overrides: Mapping[str, object]) -> Sampling:
    """Apply a request's own settings to a stage's. Raises InvalidRequest for a bad one."""
    try:
        return Sampling.model_validate({**sampling.model_dump(), **overrides})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise InvalidRequest(f"sampling.{name}: {problem['msg']}", name) from None


def uniform(key: Iterable[int], shape: int | tuple[int, ...]) -> np.ndarray:
    """Numbers in (0, 1) that depend on `key` alone, so that a resumed request draws them again."""
    draws = np.random.default_rng(list(key)).random(shape, np.float32)
    return np.maximum(draws, _MIN_UNIFORM, out=draws)


def uniform_at(key: Iterable[int], indices: np.ndarray) -> np.ndarray:
    """`uniform(key, ...)[indices]` for rising indices, without making the numbers between a few."""
    if len(indices) > 64:
        return uniform(key, indices[-1] + 1)[indices]
    generator = np.random.PCG64(list(key))
    position = 0
    mantissas = []
    for index in indices.tolist():
        # Each 64-bit output makes two numbers of 24 bits, the first from its low half.
        output, half = divmod(index, 2)
        generator.advance(output - position)
        mantissas.append((generator.random_raw() >> (8 + 32 * half)) & 0xFFFFFF)
        position = output + 1
    return np.maximum(np.array(mantissas, np.float32) / 2**24, _MIN_UNIFORM)


def not_finite() -> FloatingPointError:
    """The error of a sequence whose model gave NaN or infinity."""
    return FloatingPointError(
        "the model's output is not finite; if the dtype is float16, try another"
    )


class Sampler:
    """One sequence's sampling settings, seed and history.

    Penalties, temperature, top-k and top-p apply in transformers' order and with its meanings.
    """

    def __init__(
        self,
        sampling: Sampling,
        key: tuple[int, ...],
        prompt: Iterable[int] = (),
        outputs: Iterable[int] = (),
    ) -> None:
        self.sampling = sampling
        self.key = key
        """The noise at each position is seeded by this key followed by the position."""
        self.mask: Callable[[np.ndarray], None] | None = None
        """Sets the logits of forbidden tokens to minus infinity, before each choice."""
        self._output_counts = Counter(outputs)
        self._seen = {*prompt, *self._output_counts}
        self.seen_ids = np.fromiter(self._seen, np.intp)
        """The tokens that the repetition penalty applies to: the prompt's and the outputs'."""

    @property
    def greedy(self) -> bool:
        return self.sampling.temperature < _MIN_TEMPERATURE or self.sampling.top_k == 1

    def record(self, token: int) -> None:
        """Add an output to the history that the penalties read."""
        self._output_counts[token] += 1
        if token not in self._seen:
            self._seen.add(token)
            self.seen_ids = np.append(self.seen_ids, token)

    def count_penalties(self) -> tuple[np.ndarray, np.ndarray]:
        """The output tokens, and what the frequency and presence penalties take off each."""
        counts = np.fromiter(self._output_counts.values(), np.float32)
        amounts = counts * self.sampling.frequency_penalty + self.sampling.presence_penalty
        return np.fromiter(self._output_counts, np.intp), amounts

    def choose(self, logits: np.ndarray, position: int) -> int:
        """Choose the token at `position` on the host. `logits` is overwritten."""
        if self.mask is not None:
            self.mask(logits)
        self._penalize(logits)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise not_finite()
        if self.greedy:
            return best
        scores = logits
        scores -= logits[best]
        scores /= np.float32(self.sampling.temperature)
        kept = _candidates(scores, self.sampling.top_k, self.sampling.top_p)
        if len(kept) == 1:
            return best
        # Gumbel-max: rounding changes the choice only when two tokens all but tie. With one draw
        # against the cumulative distribution, it would at the edge of every unlikely token.
        noise = uniform_at((*self.key, position), kept)
        return int(kept[np.argmax(scores[kept] - np.log(-np.log(noise)))])

    def _penalize(self, logits: np.ndarray) -> None:
        penalty = self.sampling.repetition_penalty
        if penalty != 1:
            seen = logits[self.seen_ids]
            logits[self.seen_ids] = np.where(seen < 0, seen * penalty, seen / penalty)
        if self.sampling.counts_tokens:
            tokens, amounts = self.count_penalties()
            logits[tokens] -= amounts


def sample_on_host(
    logits: Iterable[np.ndarray], samplers: list[Sampler], positions: list[int]
) -> list[int | Exception]:
    """Choose a token from each row of logits. A row that fails gives its error instead."""
    tokens: list[int | Exception] = []
    for row, sampler, position in zip(logits, samplers, positions, strict=True):
        try:
            tokens.append(sampler.choose(row, position))
        except Exception as error:
            tokens.append(error)
    return tokens


def _candidates(scores: np.ndarray, top_k: int, top_p: float) -> np.ndarray:
    """The tokens that top-k and top-p keep, in order of id. The best of `scores` must be 0."""
    if not top_k and top_p == 1:
        return np.flatnonzero(scores >= _SCORE_FLOORS[-1])
    vocabulary_mass = 0.0
    if not top_k:
        vocabulary_mass = float(np.exp(np.maximum(scores, np.float32(-60))).sum())
    for floor in _SCORE_FLOORS:
        near = np.flatnonzero(scores >= floor)
        if len(near) < top_k and floor != _SCORE_FLOORS[-1]:
            continue
        ranked = np.sort(scores[near])[::-1][: top_k or None]
        mass = np.cumsum(np.exp(ranked), dtype=np.float64)
        wanted_mass = top_p * (vocabulary_mass or mass[-1])
        if mass[-1] >= wanted_mass:
            break
    last = len(ranked) - 1
    if top_p < 1:
        last = min(last, int(np.searchsorted(mass, wanted_mass)))
    return near[scores[near] >= ranked[last]]
