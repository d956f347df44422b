import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.models.whisper.decoding import looped_tokens
from omni_serve.models.whisper.pauses import MAX_WINDOW, RATE, window_length

NOISE = np.random.default_rng(0).normal(0, 0.1, 31 * RATE).astype(np.float32)


@given(st.integers(18 * RATE, 27 * RATE), st.integers(18 * RATE, 27 * RATE))
def test_a_window_ends_in_a_pause_and_not_in_the_gap_before_a_consonant(pause, gap):
    audio = NOISE.copy()
    audio[pause : pause + RATE // 4] *= 0.01
    audio[gap : gap + RATE // 20] = 0
    assert pause < window_length(audio) < pause + RATE // 4


@given(st.integers(1, len(NOISE)))
def test_a_window_takes_all_that_fits_and_never_more(length):
    taken = window_length(NOISE[:length])
    assert taken == length if length <= MAX_WINDOW else MAX_WINDOW // 2 < taken <= MAX_WINDOW


@given(st.integers(0, 9), st.integers(1, 30))
def test_a_loop_is_cut_back_to_its_first_turn_but_saying_it_thrice_is_no_loop(lead, period):
    tokens = [*range(100, 100 + lead)]
    while not (surplus := looped_tokens(tokens)):
        tokens.append((len(tokens) - lead) % period)
        assert len(tokens) < 224
    assert len(tokens) > lead + 3 * period
    assert tokens[:-surplus] == [*range(100, 100 + lead), *range(period)]
