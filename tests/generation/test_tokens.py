"""Sampling and the token budget."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.config.schema import Sampling
from omni_serve.generation.loop import share_budget
from omni_serve.generation.sampling import Sampler, uniform, uniform_at


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(settings, weights):
    sampler = Sampler(Sampling(**settings), (0,))
    draws = [sampler.choose(np.log(np.float32([1, 4, 2, 3])), at) for at in range(2000)]
    shares = np.bincount(draws, minlength=4) / len(draws)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.03)
    assert not shares[np.equal(weights, 0)].any()


@given(
    st.integers(0, 999),
    st.sampled_from([0.5, 3, 12]),
    st.sampled_from([0, 2, 40, 5000]),
    st.sampled_from([0.1, 0.9, 0.999, 1]),
)
def test_a_draw_is_that_of_a_search_of_the_whole_vocabulary(seed, spread, top_k, top_p):
    logits = np.random.default_rng(seed).normal(0, spread, 3000).astype(np.float32)
    logits[::7] = -np.inf
    order = np.argsort(-logits)[: top_k or None]
    mass = np.cumsum(np.exp(logits[order].astype(float)))
    kept = order[: np.searchsorted(mass, top_p * mass[-1]) + 1]
    sampler = Sampler(Sampling(temperature=1, top_k=top_k, top_p=top_p), (seed,))
    for at in range(8):
        lifted = logits - np.log(-np.log(uniform((seed, at), len(logits))))
        assert sampler.choose(logits.copy(), at) == kept[lifted[kept].argmax()]


def test_broken_logits_are_an_error_and_not_token_zero():
    with pytest.raises(FloatingPointError):
        Sampler(Sampling(), (0,)).choose(np.float32([np.nan, 1]), 0)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=8), st.integers(8, 99))
def test_the_budget_is_kept_and_used_and_nobody_waits(waiting, budget):
    shares = share_budget(waiting, budget)
    assert sum(shares) == min(budget, sum(waiting))
    assert all(1 <= given <= wanted for given, wanted in zip(shares, waiting, strict=True))


@given(st.integers(0, 2**63), st.sets(st.integers(0, 300), min_size=1, max_size=80))
def test_leaping_to_draws_gives_the_same_numbers_as_making_them_all(seed, indices):
    indices = np.array(sorted(indices))
    leapt = uniform_at((seed, 3), indices)
    np.testing.assert_array_equal(leapt, uniform((seed, 3), 301)[indices], strict=True)
