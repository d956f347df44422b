from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.bench import workload
from omni_serve.bench.playback import Player


def sound(seconds, level=5000):
    return np.full(round(seconds * 24_000), level, "<i2").tobytes()


def play(*arrivals):
    player = Player()
    for now, pcm in arrivals:
        player.receive(now, pcm)
    player.end(arrivals[-1][0] + 0.01)
    return player


@pytest.mark.parametrize(
    ("arrivals", "first_audio"),
    [
        ([(0.3, sound(1))], 0.3),
        ([(0.3, sound(1, -32768))], 0.3),
        ([(0.01, sound(0.02)), (0.5, sound(1))], 0.5),
        ([(0.1, sound(0.4, 20) + sound(1))], 0.5),
        ([(0.1, sound(0.2, 0)), (2.0, sound(1))], 2.0),
        ([(0.2, sound(0.05))], 0.21),
    ],
)
def test_neither_a_token_byte_nor_leading_silence_counts_as_first_audio(arrivals, first_audio):
    player = play(*arrivals)
    assert player.first_audio == pytest.approx(first_audio)
    assert player.gaps == []


def test_silence_has_no_first_audio():
    assert play((0.1, sound(1, 0))).first_audio is None


def test_a_stall_is_a_gap_above_100_ms_and_delays_what_follows():
    player = play((0, sound(1)), (1.05, sound(1)), (2.35, sound(1)), (3.3, sound(1)))
    assert player.gaps == pytest.approx([0.05, 0.3])
    assert player.stalls == 1


@given(st.lists(st.integers(0, 19_200), max_size=6))
def test_where_the_bytes_are_cut_changes_nothing(cuts):
    pcm, edges = sound(0.15, 0) + sound(0.25), [0, *sorted(cuts), 19_200]
    player = play(*((1.0, pcm[a:b]) for a, b in pairwise(edges)))
    assert (player.first_audio, player.seconds) == pytest.approx((1.15, 0.4))
    assert player.gaps == []


def test_arrivals_are_seeded_and_keep_their_window_and_rate():
    crowd = workload.crowd(8, 4, seed=1)
    assert len(crowd) == 8 and crowd == sorted(crowd) and crowd[-1] <= 4
    assert crowd == workload.crowd(8, 4, seed=1) != workload.crowd(8, 4, seed=2)
    gaps = np.diff(workload.poisson(5, 1000, seed=1))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.2, 0.2), rel=0.05)
