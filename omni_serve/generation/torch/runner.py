"""Runners over transformers' causal language models."""

import inspect
import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from omni_serve.config.schema import Stage
from omni_serve.generation.runner import DEFAULT_BUDGET, Feed, Forward
from omni_serve.generation.torch.attention import PACKED, Unpackable
from omni_serve.generation.torch.kv_cache import KVCachePool, Layers, examples_of, pool_size
from omni_serve.generation.torch.placement import use_threads
from omni_serve.payload.tensors import to_numpy

log = logging.getLogger("omni_serve")

Sizing = Callable[[Layers], int]
"""How many positions a pool of such layers is to hold."""


def sizing(stage: Stage, share: float | None = None) -> Sizing:
    return partial(pool_size, share=share, batch=stage.max_batch_size)


def runner_for(model: Any, size: Sizing, layers: Sequence[int] = ()) -> "PackedRunner | SoloRunner":
    """The packed runner if it computes what this model's own code does, else the solo one."""
    own_attention = model.config._attn_implementation
    try:
        _check_config(model)
        with torch.inference_mode():
            expected = model(torch.tensor([_PROBE], device=model.device)).logits[0, -1]
            model.set_attn_implementation(PACKED)
            _probe(model, expected.float())
    except Unpackable as reason:
        log.warning("%s runs one request at a time: %s", type(model).__name__, reason)
        model.set_attn_implementation(own_attention)
        return SoloRunner(model, layers)
    return PackedRunner(model, size, layers)


class TorchRunner:
    """`layers` are the hidden states to export, numbered as in transformers' `hidden_states`."""

    budget = DEFAULT_BUDGET
    pool: KVCachePool | None = None

    def __init__(self, model: Any, layers: Sequence[int] = ()) -> None:
        self.model = model
        self.device = model.device
        self.layers = layers
        config = model.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        self.context_length: int = getattr(config, "max_position_embeddings", None) or 2**31
        self.exporting: set[str] = set()

    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        if states and self.layers:
            self.exporting.add(id)
        return 0

    def drop(self, id: str) -> None:
        self.exporting.discard(id)

    def use_threads(self, threads: int) -> None:
        use_threads(threads)

    def exports(self, feeds: Sequence[Feed]) -> bool:
        return any(feed.id in self.exporting for feed in feeds)

    def result(self, feeds: Sequence[Feed], logits: torch.Tensor, hidden: Any) -> Forward:
        states = None
        if self.exports(feeds):
            stacked = torch.stack([hidden[layer][0].cpu() for layer in self.layers], 1)
            states = [to_numpy(part) for part in stacked.split([len(f.tokens) for f in feeds])]
        return Forward(logits, states)


class PackedRunner(TorchRunner):
    """A request must have its room in `pool` before it is fed."""

    batches = True
    pool: KVCachePool

    def __init__(self, model: Any, size: Sizing, layers: Sequence[int] = ()) -> None:
        super().__init__(model, layers)
        zero = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        examples = examples_of(lambda: model(input_ids=zero, position_ids=zero, use_cache=False))
        if len(examples) < model.config.get_text_config().num_hidden_layers:
            raise Unpackable("some of its layers are not plain attention")
        self.pool = KVCachePool(examples, size(examples))

    def drop(self, id: str) -> None:
        self.pool.drop(id)
        super().drop(id)

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> Forward:
        counts = [len(feed.tokens) for feed in feeds]
        ends = zip(feeds, accumulate(counts), strict=True)
        rows = torch.tensor([end - 1 for feed, end in ends if feed.sample], dtype=torch.long)
        with self.pool.pack([feed.id for feed in feeds], counts) as self.last_pack:
            return self.result(feeds, *self.run(feeds, rows))

    def run(self, feeds: Sequence[Feed], rows: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """The logits of the packed row's `rows`, and the hidden states of all of it."""
        tokens = [token for feed in feeds for token in feed.tokens]
        positions = [position for feed in feeds for position in range(feed.start, feed.end)]
        output = self.model(
            input_ids=torch.tensor([tokens], device=self.device),
            position_ids=torch.tensor([positions], device=self.device),
            use_cache=False,
            logits_to_keep=rows,
            output_hidden_states=self.exports(feeds),
        )
        return output.logits[0], output.hidden_states


class SoloRunner(TorchRunner):
    """For models with recurrent state or unusual attention: each request has the model's cache."""

    batches = False

    def __init__(self, model: Any, layers: Sequence[int] = ()) -> None:
        super().__init__(model, layers)
        takes = inspect.signature(model.forward).parameters
        names = ("cache", "past_key_values", "cache_params", "state")
        self._cache_name = next((name for name in names if name in takes), "cache")
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        self.caches: dict[str, Any] = {}
        self._seen: dict[str, list[int]] = {}

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> Forward:
        (feed,) = feeds
        seen = self._seen.setdefault(feed.id, [])
        seen += feed.tokens
        cache = self.caches.get(feed.id)
        # A model that hands back no cache reads the whole sequence again.
        output = self.model(
            input_ids=torch.tensor([seen if cache is None else feed.tokens], device=self.device),
            use_cache=True,
            output_hidden_states=self.exports(feeds),
            **({} if cache is None else {self._cache_name: cache}),
            **self._options,
        )
        self.caches[feed.id] = getattr(output, self._cache_name, None)
        hidden = [states[:, -len(feed.tokens) :] for states in output.hidden_states or ()]
        return self.result(feeds, output.logits[:, -1], hidden)

    def drop(self, id: str) -> None:
        self.caches.pop(id, None)
        self._seen.pop(id, None)
        super().drop(id)


_PROBE = [11, 5, 17, 8, 13, 7]


def _check_config(model: Any) -> None:
    config = model.config.get_text_config()
    takes = inspect.signature(model.forward).parameters
    if not model.is_backend_compatible() or not {"position_ids", "logits_to_keep"} <= set(takes):
        raise Unpackable("its attention cannot be replaced")
    kinds = set(getattr(config, "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention"}:
        raise Unpackable("some of its layers are not plain attention")
    for module in model.modules():
        rope = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope or "longrope" in rope:
            raise Unpackable("its position encoding depends on the longest request in a batch")


def _probe(model: Any, expected: torch.Tensor) -> None:
    """Feed a prompt in two chunks beside another, and compare with the model's own answer."""
    runner = PackedRunner(model, lambda _: 4 * len(_PROBE))
    for id in "ab":
        runner.pool.open(id, len(_PROBE), live=True)
        runner.pool.reserve(id, len(_PROBE))
    runner.forward([Feed("a", 0, [3, 9], True), Feed("b", 0, _PROBE[:4], False)])
    logits = runner.forward([Feed("a", 2, [4], False), Feed("b", 4, _PROBE[4:], True)]).logits[0]
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    slides = getattr(config, "sliding_window", None) and "sliding_attention" in kinds
    if slides and not runner.last_pack.windowed:
        raise Unpackable("its sliding window is only in its masks")
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.2
    if torch.dist(logits, expected) > tolerance * expected.norm():
        raise Unpackable("it gives other results in a batch")
