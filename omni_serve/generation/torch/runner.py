"""Token runners over transformers' causal language models."""

import inspect
import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import Cache as TransformersCache

from omni_serve.config.schema import Stage
from omni_serve.engines.base import Setup
from omni_serve.generation.runner import UNLIMITED, Feed, Forward, TokenRunner
from omni_serve.generation.sampling import Sampler, sample_on_host
from omni_serve.generation.torch.args import GraphsSetting
from omni_serve.generation.torch.attention import PACKED, Unpackable
from omni_serve.generation.torch.kv_cache import KVCachePool, Layers, pool_size, probe_layers
from omni_serve.generation.torch.placement import use_threads
from omni_serve.generation.torch.sampling import sample_on_device
from omni_serve.generation.torch.token_graphs import TokenGraphs
from omni_serve.payload.tensors import to_numpy

log = logging.getLogger("omni_serve")

Sizing = Callable[[Layers], int]
"""Says how many positions a KV cache pool of such layers is to hold."""
HiddenStates = Sequence[torch.Tensor]
"""transformers' `hidden_states`: `[1, positions, width]` after the embedding and each layer."""

_PROBE_PROMPT = [11, 5, 17, 8, 13, 7]


def sizing(setup: Setup, share: float | None = None) -> Sizing:
    return partial(pool_size, share=share, setup=setup)


def runner_for(
    model: PreTrainedModel, size: Sizing, layers: Sequence[int] = ()
) -> "PackedRunner | SoloRunner":
    """The packed runner if it computes what this model's own code does, else the solo one."""
    own_attention = model.config._attn_implementation
    try:
        _check_config(model)
        with torch.inference_mode():
            expected = model(torch.tensor([_PROBE_PROMPT], device=model.device)).logits[0, -1]
            model.set_attn_implementation(PACKED)
            _check_packed_results(model, expected.float())
    except Unpackable as reason:
        log.warning("%s runs one request at a time: %s", type(model).__name__, reason)
        model.set_attn_implementation(own_attention)
        return SoloRunner(model, layers)
    return PackedRunner(model, size, layers)


class TorchRunner(TokenRunner):
    """What the torch runners share: sampling, threads, and the export of hidden states.

    `layers` are the hidden states to export, numbered as in transformers' `hidden_states`.
    """

    device: torch.device
    pool: KVCachePool | None = None

    def __init__(self, model: PreTrainedModel, layers: Sequence[int] = ()) -> None:
        self.model = model
        self.device = model.device
        self.dtype = model.dtype
        self.layers = layers
        config = model.config.get_text_config()
        self.vocab_size = config.vocab_size
        self.context_length = getattr(config, "max_position_embeddings", None) or UNLIMITED
        self.exporting: set[str] = set()
        """The sequences whose hidden states someone reads."""
        self.samples_on_device = model.device.type == "cuda"
        """On a CPU the host's sampler is the faster, since it seldom ranks many tokens."""

    def use_graphs(self, stage: Stage, setting: GraphsSetting) -> None:
        """From now on, run steps as graphs where `setting` says so, if this runner has any."""

    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        if states and self.layers:
            self.exporting.add(id)
        return 0

    def sample(
        self, forward: Forward, samplers: list[Sampler], positions: list[int]
    ) -> list[int | Exception]:
        logits = torch.as_tensor(forward.logits)
        if self.samples_on_device:
            return sample_on_device(logits, samplers, positions)
        with torch.inference_mode():
            return sample_on_host(logits.float().cpu().numpy(), samplers, positions)

    def drop(self, id: str) -> None:
        self.exporting.discard(id)

    def use_threads(self, threads: int) -> None:
        use_threads(threads)

    def exports(self, feeds: Sequence[Feed]) -> bool:
        """Whether a pass over these feeds must return hidden states."""
        return any(feed.id in self.exporting for feed in feeds)

    def _result(self, feeds: Sequence[Feed], logits: torch.Tensor, hidden: HiddenStates) -> Forward:
        if not self.exports(feeds):
            return Forward(logits)
        stacked = torch.stack([hidden[layer][0].cpu() for layer in self.layers], 1)
        parts = stacked.split([len(feed.tokens) for feed in feeds])
        return Forward(logits, [to_numpy(part) for part in parts])


class PackedRunner(TorchRunner):
    """Packs all sequences' tokens into one row. Each must have its room in `pool` beforehand."""

    pool: KVCachePool

    def __init__(self, model: PreTrainedModel, size: Sizing, layers: Sequence[int] = ()) -> None:
        super().__init__(model, layers)
        zero = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        examples = probe_layers(lambda: model(input_ids=zero, position_ids=zero, use_cache=False))
        if len(examples) < model.config.get_text_config().num_hidden_layers:
            raise Unpackable("some of its layers are not plain attention")
        self.pool = KVCachePool(examples, size(examples))
        self.block_store = self.pool
        self.chunking_changes_results = examples[0][0].itemsize < 4
        self.graphs: TokenGraphs | None = None

    def use_graphs(self, stage: Stage, setting: GraphsSetting) -> None:
        self.graphs = TokenGraphs(self, stage, setting)

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> Forward:
        if self.graphs and self.graphs.fit(feeds):
            return self.graphs.forward(feeds)
        counts = [len(feed.tokens) for feed in feeds]
        ends = zip(feeds, accumulate(counts), strict=True)
        rows = torch.tensor([end - 1 for feed, end in ends if feed.sample], dtype=torch.long)
        with self.pool.pack([feed.id for feed in feeds], counts) as self.last_pack:
            logits, hidden = self.run(feeds, rows)
        return self._result(feeds, logits, hidden)

    def run(self, feeds: Sequence[Feed], rows: torch.Tensor) -> tuple[torch.Tensor, HiddenStates]:
        """Return the logits of the packed row's `rows`, and the hidden states of all of it."""
        tokens = [token for feed in feeds for token in feed.tokens]
        position_ids = self.position_ids(feeds).to(self.device)
        token_ids = torch.tensor([tokens], device=self.device)
        return self.run_tokens(token_ids, position_ids, rows, self.exports(feeds))

    def run_tokens(
        self,
        tokens: torch.Tensor,
        position_ids: torch.Tensor,
        keep: torch.Tensor | int,
        states: bool,
    ) -> tuple[torch.Tensor, HiddenStates]:
        """The part of `run` that a graph can hold. `keep` is transformers' `logits_to_keep`."""
        output = self.model(
            input_ids=tokens,
            position_ids=position_ids,
            use_cache=False,
            logits_to_keep=keep,
            output_hidden_states=states,
        )
        return output.logits[0], output.hidden_states

    def position_ids(self, feeds: Sequence[Feed]) -> torch.Tensor:
        """The model's `position_ids` for the packed row, which is their last axis, on the host."""
        positions = [position for feed in feeds for position in range(feed.start, feed.end)]
        return torch.tensor([positions], dtype=torch.long)

    def is_plain_text(self, feed: Feed) -> bool:
        """Whether `run_tokens` computes this feed as `run` does."""
        return True


class SoloRunner(TorchRunner):
    """For models with recurrent state or unusual attention: each sequence has the model's cache."""

    batches = False

    def __init__(self, model: PreTrainedModel, layers: Sequence[int] = ()) -> None:
        super().__init__(model, layers)
        parameters = inspect.signature(model.forward).parameters
        names = ("cache", "past_key_values", "cache_params", "state")
        self._cache_name = next((name for name in names if name in parameters), "cache")
        self._options = last_logits_only(model)
        self.caches: dict[str, TransformersCache | None] = {}
        self._tokens: dict[str, list[int]] = {}

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> Forward:
        (feed,) = feeds
        tokens = self._tokens.setdefault(feed.id, [])
        tokens += feed.tokens
        options = dict(self._options)
        # A model that hands back no cache reads the whole sequence again.
        if self.caches.get(feed.id) is not None:
            tokens = feed.tokens
            options[self._cache_name] = self.caches[feed.id]
        output = self.model(
            input_ids=torch.tensor([tokens], device=self.device),
            use_cache=True,
            output_hidden_states=self.exports(feeds),
            **options,
        )
        self.caches[feed.id] = getattr(output, self._cache_name, None)
        hidden = [states[:, -len(feed.tokens) :] for states in output.hidden_states or ()]
        return self._result(feeds, output.logits[:, -1], hidden)

    def drop(self, id: str) -> None:
        self.caches.pop(id, None)
        self._tokens.pop(id, None)
        super().drop(id)


def last_logits_only(model: PreTrainedModel) -> dict[str, object]:
    """The options that spare a model the logits of all but its last position, if it has any."""
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        return {"logits_to_keep": 1}
    return {}


def _check_config(model: PreTrainedModel) -> None:
    """Raise Unpackable if the model's configuration rules out packing."""
    config = model.config.get_text_config()
    parameters = set(inspect.signature(model.forward).parameters)
    if not model.is_backend_compatible() or not {"position_ids", "logits_to_keep"} <= parameters:
        raise Unpackable("its attention cannot be replaced")
    kinds = set(getattr(config, "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention"}:
        raise Unpackable("some of its layers are not plain attention")
    for module in model.modules():
        rope = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope or "longrope" in rope:
            raise Unpackable("its position encoding depends on the longest request in a batch")


def _check_packed_results(model: PreTrainedModel, expected: torch.Tensor) -> None:
    """Feed a prompt in two chunks beside another, and compare with the model's own answer."""
    prompt = _PROBE_PROMPT
    runner = PackedRunner(model, lambda _: 4 * len(prompt))
    for id in "ab":
        runner.pool.open(id, len(prompt), live=True)
        runner.pool.reserve(id, len(prompt))
    runner.forward([Feed("a", 0, [3, 9], True), Feed("b", 0, prompt[:4], False)])
    logits = runner.forward([Feed("a", 2, [4], False), Feed("b", 4, prompt[4:], True)]).logits[0]
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    slides = getattr(config, "sliding_window", None) and "sliding_attention" in kinds
    if slides and not runner.last_pack.windowed:
        raise Unpackable("its sliding window is only in its masks")
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.2
    if torch.dist(logits, expected) > tolerance * expected.norm():
        raise Unpackable("it gives other results in a batch")
