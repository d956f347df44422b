"""The token runner that computes a Llama-like model on the int8 kernels."""

from collections.abc import Sequence

from omni_serve.generation.int8.prefix_cache import PrefixCache
from omni_serve.generation.runner import Feed, Forward, TokenRunner
from omni_serve.kernels.int8.kv_cache import BlockKVCache
from omni_serve.kernels.llama.decoder import DecoderInput, Int8Decoder


class Int8Runner(TokenRunner):
    """Each sequence has a KV cache of its own, which starts from the longest cached prefix."""

    device = "cpu"
    budget = 96
    """The default `max_batch_tokens`. On a CPU, more would hold up the replies under way."""

    def __init__(self, decoder: Int8Decoder) -> None:
        self.vocab_size = decoder.vocab_size
        self.context_length = decoder.config.max_positions
        self._decoder = decoder
        self._caches: dict[str, BlockKVCache] = {}
        self._unread_prompts: dict[str, list[int]] = {}
        """The prompts that go into the prefix cache once they have been read."""
        self._prefixes = PrefixCache()
        self._threads = 1

    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        # The last token is always fed, because its logits are needed.
        length, snapshot = self._prefixes.find(prompt[:-1])
        self._caches[id] = self._decoder.new_cache(len(prompt), snapshot, length)
        self._unread_prompts[id] = list(prompt)
        return length

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        batch = [
            DecoderInput(self._caches[feed.id], feed.tokens, num_outputs=int(feed.sample))
            for feed in feeds
        ]
        logits = self._decoder.forward(batch, threads=self._threads).logits
        assert logits is not None
        for feed in feeds:
            prompt = self._unread_prompts.get(feed.id)
            if prompt is not None and feed.end >= len(prompt):
                self._prefixes.add(prompt, self._caches[feed.id])
                del self._unread_prompts[feed.id]
        return Forward(logits)

    def drop(self, id: str) -> None:
        self._caches.pop(id, None)
        self._unread_prompts.pop(id, None)

    def use_threads(self, threads: int) -> None:
        self._threads = threads
