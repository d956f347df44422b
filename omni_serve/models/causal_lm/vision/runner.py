"""Reads prompts with images, then leaves their replies to an ordinary runner.

Families differ in how a picture enters: positions on three axes, experts of its own, features added
at several layers, attention in both directions. So the model's own code reads such a prompt, in one
pass, and the keys and values that it leaves are handed to the batch.
"""

import inspect
from collections.abc import Sequence
from dataclasses import replace

import torch
from transformers import BatchFeature, Cache, DynamicCache, PreTrainedModel

from omni_serve.generation.runner import Feed, Forward, TokenRunner
from omni_serve.generation.sampling import Sampler
from omni_serve.generation.torch.attention import PACKED
from omni_serve.generation.torch.runner import Sizing, SoloRunner, last_logits_only, runner_for


class ImageRunner(TokenRunner):
    """Wraps the torch runner of an image-text model."""

    def __init__(self, model: PreTrainedModel, size: Sizing) -> None:
        self._model = model
        self._own_attention = model.config._attn_implementation
        takes_cache = "cache" in inspect.signature(model.forward).parameters
        self._cache_name = "cache" if takes_cache else "past_key_values"
        self._text_runner = runner_for(model, size)
        self.device = self._text_runner.device
        self.dtype = self._text_runner.dtype
        self.use_graphs = self._text_runner.use_graphs
        self.pool = self._text_runner.pool
        self.block_store = self._text_runner.block_store
        self.vocab_size = self._text_runner.vocab_size
        self.context_length = self._text_runner.context_length
        self.batches = self._text_runner.batches
        self.chunking_changes_results = self._text_runner.chunking_changes_results
        self.inputs: dict[str, BatchFeature] = {}
        """The processor's output for a request with images, to be set before `open`."""
        self._rope_deltas: dict[str, torch.Tensor | None] = {}
        """With three axes, a picture has fewer positions than tokens. This is the difference."""

    @torch.inference_mode()
    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        self._text_runner.open(id, prompt, capacity, states)
        inputs = self.inputs.pop(id, None)
        if inputs is None:
            return 0
        cache = self._prefill(inputs)
        num_read = inputs["input_ids"].shape[1] - 1
        self._rope_deltas[id] = getattr(self._model.base_model, "rope_deltas", None)
        if isinstance(self._text_runner, SoloRunner):
            self._text_runner.caches[id] = cache
        else:
            slot = self._text_runner.pool.advance(id, num_read)
            for index, layer in enumerate(cache.layers):
                slot.extend(index, layer.keys, layer.values, None)
        return num_read

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        if not self.batches:
            self._set_rope_deltas(self._rope_deltas.get(feeds[0].id))
            return self._text_runner.forward(feeds)
        return self._text_runner.forward([self._shifted(feed) for feed in feeds])

    def sample(
        self, forward: Forward, samplers: list[Sampler], positions: list[int]
    ) -> list[int | Exception]:
        return self._text_runner.sample(forward, samplers, positions)

    def drop(self, id: str) -> None:
        self.inputs.pop(id, None)
        self._rope_deltas.pop(id, None)
        self._text_runner.drop(id)

    def use_threads(self, threads: int) -> None:
        self._text_runner.use_threads(threads)

    def _prefill(self, inputs: BatchFeature) -> Cache:
        """Read all but the last token, which the loop feeds to get the first logits."""
        model = self._model
        arguments = {**inputs, **last_logits_only(model)}
        for name, value in inputs.items():
            if not isinstance(value, torch.Tensor):
                continue
            if value.is_floating_point():
                value = value.to(model.dtype)
            elif value.shape == inputs["input_ids"].shape:
                value = value[:, :-1]
            arguments[name] = value.to(model.device)
        self._set_rope_deltas(None)
        if self.batches:
            # Without a config it keeps every position, also in layers with a sliding window.
            arguments[self._cache_name] = DynamicCache()
            model.set_attn_implementation(self._own_attention)
        try:
            return getattr(model(**arguments, use_cache=True), self._cache_name)
        finally:
            if self.batches:
                model.set_attn_implementation(PACKED)

    def _set_rope_deltas(self, deltas: torch.Tensor | None) -> None:
        """transformers keeps them on the model, from whichever prompt came last."""
        if hasattr(self._model.base_model, "rope_deltas"):
            self._model.base_model.rope_deltas = deltas

    def _shifted(self, feed: Feed) -> Feed:
        deltas = self._rope_deltas.get(feed.id)
        if deltas is None:
            return feed
        return replace(feed, start=feed.start + int(deltas))
