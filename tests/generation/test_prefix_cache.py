import numpy as np

from omni_serve.generation.int8.prefix_cache import PrefixCache
from omni_serve.kernels.int8.kv_cache import BlockKVCache


def cache_of(length, value=0.0):
    """It takes 8 bytes for each 16 positions."""
    return BlockKVCache(np.full((1, 4, 2), value, np.float32), length)


def test_the_least_recently_used_prompt_is_evicted():
    prefixes = PrefixCache(max_bytes=16)
    prefixes.add([1, 2], cache_of(2))
    prefixes.add([3, 4], cache_of(2))
    assert prefixes.find([1, 9])[0] == 1
    prefixes.add([5, 6], cache_of(2))
    assert prefixes.find([3, 4]) == (0, None)
    assert prefixes.find([1, 2, 3])[0] == 2


def test_the_longest_match_wins_and_a_prompt_too_large_evicts_nothing():
    prefixes = PrefixCache(max_bytes=16)
    prefixes.add([1, 2, 3], cache_of(3, value=1))
    prefixes.add([1, 2, 4], cache_of(3, value=2))
    prefixes.add([7] * 40, cache_of(40))
    length, snapshot = prefixes.find([1, 2, 3, 5])
    assert length == 3 and (snapshot == 1).all()
