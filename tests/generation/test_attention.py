import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.generation.torch.attention import GrowingKVCache, attend


@settings(max_examples=50)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=8),
    st.none() | st.integers(1, 6),
    st.integers(1, 40),
)
def test_attention_in_pieces_equals_attention_at_once(counts, window, capacity):
    torch.manual_seed(0)
    total = sum(counts)
    query, key, value = torch.randn(1, 4, total, 8), *torch.randn(2, 1, 2, total, 8)
    distance = torch.arange(total)[:, None] - torch.arange(total)
    visible = (distance >= 0) & (distance < (window or total))
    scores = (query @ key.repeat_interleave(2, 1).mT * 0.3).masked_fill(~visible, -torch.inf)
    expected = scores.softmax(-1) @ value.repeat_interleave(2, 1)

    cache = GrowingKVCache(capacity)
    pieces = zip(*(states.split(counts, 2) for states in (query, key, value)), strict=True)
    outputs = [attend(q, *cache.extend(0, k, v, window), 0.3, window) for q, k, v in pieces]
    torch.testing.assert_close(torch.cat(outputs, 2), expected)
