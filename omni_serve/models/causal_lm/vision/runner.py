"""Runs prompts with images, then leaves their replies to an ordinary runner.

Families differ in how a picture enters: positions on three axes, experts of its own, features added
at several layers, attention in both directions. So the model's own code reads such a prompt, in one
pass, and the keys and values that it leaves are handed to the batch.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import DynamicCache

from omni_serve.generation.runner import Feed, Forward
from omni_serve.generation.torch.attention import PACKED
from omni_serve.generation.torch.runner import Sizing, runner_for


class ImageRunner:
    def __init__(self, model: Any, size: Sizing) -> None:
        self._model = model
        self._own_attention = model.config._attn_implementation
        takes = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in takes else "past_key_values"
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        self._inner: Any = runner_for(model, size)
        self.device, self.pool = self._inner.device, self._inner.pool
        self.vocab_size: int = self._inner.vocab_size
        self.context_length: int = self._inner.context_length
        self.batches: bool = self._inner.batches
        self.budget: int = self._inner.budget
        self.inputs: dict[str, Mapping[str, Any]] = {}
        """The processor's output for a request with images, to be set before `open`."""
        self._offsets: dict[str, torch.Tensor | None] = {}
        """With three axes, a picture has fewer positions than tokens. This is the difference."""

    @torch.inference_mode()
    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        self._inner.open(id, prompt, capacity, states)
        if (inputs := self.inputs.pop(id, None)) is None:
            return 0
        cache = self._read(inputs)
        self._offsets[id] = getattr(self._model.base_model, "rope_deltas", None)
        if self.pool is not None:
            slot = self.pool.advance(id, inputs["input_ids"].shape[1] - 1)
            for index, layer in enumerate(cache.layers):
                slot.extend(index, layer.keys, layer.values, None)
        else:
            self._inner.caches[id] = cache
        return inputs["input_ids"].shape[1] - 1

    def _read(self, inputs: Mapping[str, Any]) -> Any:
        """The cache after all but the last token, which the loop feeds to get its first logits."""
        model, shape = self._model, inputs["input_ids"].shape
        arguments = dict(inputs)
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor):
                per_token = value.shape == shape and not value.is_floating_point()
                dtype = model.dtype if value.is_floating_point() else value.dtype
                arguments[name] = (value[:, :-1] if per_token else value).to(model.device, dtype)
        self._set_offset(None)
        if self.batches:
            # Without a config it keeps every position, also in layers with a sliding window.
            arguments[self._cache_name] = DynamicCache()
            model.set_attn_implementation(self._own_attention)
        try:
            return getattr(model(**arguments, **self._options, use_cache=True), self._cache_name)
        finally:
            if self.batches:
                model.set_attn_implementation(PACKED)

    def _set_offset(self, offset: torch.Tensor | None) -> None:
        """transformers keeps it on the model, from whichever prompt came last."""
        if hasattr(self._model.base_model, "rope_deltas"):
            self._model.base_model.rope_deltas = offset

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        if not self.batches:
            self._set_offset(self._offsets.get(feeds[0].id))
            return self._inner.forward(feeds)
        return self._inner.forward([self._shifted(feed) for feed in feeds])

    def _shifted(self, feed: Feed) -> Feed:
        offset = self._offsets.get(feed.id)
        return feed if offset is None else replace(feed, start=feed.start + int(offset))

    def drop(self, id: str) -> None:
        self.inputs.pop(id, None)
        self._offsets.pop(id, None)
        self._inner.drop(id)

    def use_threads(self, threads: int) -> None:
        self._inner.use_threads(threads)
