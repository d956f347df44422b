"""A language model's steps as CUDA graphs: one reads the prompts, and another gives the logits."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import PreTrainedModel

from omni_serve.config.schema import Stage
from omni_serve.generation.runner import Feed, Forward
from omni_serve.generation.torch.args import GraphsSetting
from omni_serve.generation.torch.decode_graphs import DecodeGraphs
from omni_serve.generation.torch.graphs import StepInput
from omni_serve.generation.torch.kv_cache import KVCachePool
from omni_serve.generation.torch.prefill_graphs import PrefillGraphs
from omni_serve.payload.tensors import to_numpy


class GraphableRunner(Protocol):
    """What the graphs need of a `PackedRunner`."""

    model: PreTrainedModel
    pool: KVCachePool
    layers: Sequence[int]
    budget: int

    def run_tokens(
        self, tokens: torch.Tensor, position_ids: torch.Tensor, keep: int, states: bool
    ) -> tuple[torch.Tensor, Sequence[torch.Tensor]]: ...

    def position_ids(self, feeds: Sequence[Feed]) -> torch.Tensor: ...

    def is_plain_text(self, feed: Feed) -> bool: ...

    def exports(self, feeds: Sequence[Feed]) -> bool: ...


class _StepResult(NamedTuple):
    logits: torch.Tensor
    states: torch.Tensor | None
    """`[positions, layers, width]`, if the runner exports any layers."""


class TokenGraphs:
    """The token after which a sequence samples goes to the decode graph, and others to prefill."""

    def __init__(self, runner: GraphableRunner, stage: Stage, setting: GraphsSetting) -> None:
        self._runner = runner
        padding = partial(self._inputs, [])
        # The prefill needs no logits, but the fewest that a model will give is one position's.
        decode_step = partial(self._step, keep=0)
        prefill_step = partial(self._step, keep=1)
        self.decode = DecodeGraphs(decode_step, runner.model, runner.pool, stage, setting)
        self.decode.capture(padding)
        budget = stage.max_batch_tokens or runner.budget
        self.prefill = PrefillGraphs(prefill_step, self.decode, budget)
        self.prefill.capture(padding)

    def fit(self, feeds: Sequence[Feed]) -> bool:
        """Whether the graphs can compute all of a step."""
        for feed in feeds:
            if not self.decode.fits(feed.id, len(feed.tokens)):
                return False
            if not self._runner.is_plain_text(feed):
                return False
        prompts, _ = _split(feeds)
        return not prompts or self.prefill.fits(*_ids_and_counts(prompts))

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        prompts, last_tokens = _split(feeds)
        states: dict[str, list[np.ndarray]] = {}
        if self._runner.exports(feeds):
            states = {feed.id: [] for feed in feeds}
        logits = torch.empty(0)
        if prompts:
            ids, counts = _ids_and_counts(prompts)
            inputs = self._inputs(prompts, self.prefill.padded_tokens(sum(counts)))
            _collect_states(prompts, self.prefill.run(ids, counts, inputs), states)
        if last_tokens:
            inputs = self._inputs(last_tokens, self.decode.padded_rows(len(last_tokens)))
            result = self.decode.run([feed.id for feed in last_tokens], inputs)
            _collect_states(last_tokens, result, states)
            logits = result.logits[: len(last_tokens)]
        return Forward(logits, [np.concatenate(pieces) for pieces in states.values()] or None)

    def _inputs(self, feeds: Sequence[Feed], size: int) -> list[StepInput]:
        """The token ids and position ids of a packed row, filled up with zeros to `size`."""
        tokens = [token for feed in feeds for token in feed.tokens]
        missing = size - len(tokens)
        position_ids = pad(self._runner.position_ids(feeds), (0, missing))
        return [torch.tensor([tokens + [0] * missing]), position_ids]

    def _step(self, tokens: torch.Tensor, position_ids: torch.Tensor, keep: int) -> _StepResult:
        layers = self._runner.layers
        logits, hidden = self._runner.run_tokens(tokens, position_ids, keep, bool(layers))
        if not layers:
            return _StepResult(logits, None)
        return _StepResult(logits, torch.stack([hidden[layer][0] for layer in layers], 1))


def _split(feeds: Sequence[Feed]) -> tuple[list[Feed], list[Feed]]:
    """Divide the feeds into the tokens that need no logits, and the single tokens that do."""
    prompts = []
    last_tokens = []
    for feed in feeds:
        if not feed.sample:
            prompts.append(feed)
            continue
        if len(feed.tokens) > 1:
            prompts.append(Feed(feed.id, feed.start, feed.tokens[:-1], sample=False))
        last_tokens.append(Feed(feed.id, feed.end - 1, feed.tokens[-1:], sample=True))
    return prompts, last_tokens


def _ids_and_counts(feeds: Sequence[Feed]) -> tuple[list[str], list[int]]:
    return [feed.id for feed in feeds], [len(feed.tokens) for feed in feeds]


def _collect_states(
    feeds: Sequence[Feed], result: _StepResult, states: dict[str, list[np.ndarray]]
) -> None:
    """Copy the feeds' hidden states to the host, if they are wanted, before the next graph runs."""
    if not states or result.states is None:
        return
    counts = [len(feed.tokens) for feed in feeds]
    on_host = result.states[: sum(counts)].to("cpu", copy=True)
    for feed, piece in zip(feeds, on_host.split(counts), strict=True):
        states[feed.id].append(to_numpy(piece))
