from itertools import combinations_with_replacement, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.models.whisper.alignment import alignment_matrix, token_starts, trim_to_sound
from omni_serve.models.whisper.decoding import has_repetition, repetition_confirmed
from omni_serve.models.whisper.transcriber import PartialTranscript
from omni_serve.types.results import Segment

SENTENCE = " We should clean the floor."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SENTENCE + " we should clean the floor,", True),
        (" Well." + " Go left. Go right." * 2, True),
        (" Thank you." * 3, True),
        ("\u8c22\u8c22\u5927\u5bb6\u3002" * 3, True),
        (" Hello? Hello? I had had enough bananas.", False),
        (" Ask not what your country can do for you, ask what you can do for your country.", False),
    ],
)
def test_a_repeat_is_found_whatever_its_punctuation(text, expected):
    assert has_repetition(text) == expected


def test_a_repeat_is_confirmed_despite_a_misheard_word_but_not_by_one_turn():
    assert repetition_confirmed(SENTENCE * 2, f"{SENTENCE} We could clean the floor.")
    assert not repetition_confirmed(SENTENCE * 2, f"{SENTENCE} And then the windows.")


@pytest.mark.parametrize(("logprob", "kept"), [(-0.3, True), (-1.0, False)])
def test_a_window_may_say_again_what_the_last_one_said_only_if_it_is_sure(logprob, kept):
    texts = SENTENCE, " Then the hall."
    transcript = PartialTranscript(
        0, "en", [Segment(text, 0, 0, avg_logprob=logprob) for text in texts]
    )
    transcript.drop_echo_of(f" First, {SENTENCE}")
    assert (transcript.text, bool(transcript.warnings)) == ("".join(texts[not kept :]), not kept)


@given(st.integers(1, 4), st.integers(0, 7), st.integers(0, 1000))
def test_no_path_through_the_frames_gains_more(tokens, frames, seed):
    gains = np.random.default_rng(seed).normal(size=(tokens, frames))

    def gain(edges):
        spans = pairwise([*edges, frames])
        return sum(row[start:end].sum() for row, (start, end) in zip(gains, spans, strict=True))

    paths = [[0, *rest] for rest in combinations_with_replacement(range(frames + 1), tokens - 1)]
    assert token_starts(gains) in paths
    assert gain(token_starts(gains)) == pytest.approx(max(map(gain, paths)))


@pytest.mark.parametrize("frames", [1, 5, 40])
def test_the_alignment_is_the_mean_of_each_heads_normalised_and_filtered_weights(frames):
    scores = np.random.default_rng(frames).normal(size=(3, 6, 50)).astype(np.float32)
    weights = torch.from_numpy(scores)[:, -4:, :frames].softmax(-1)
    weights = (weights - weights.mean(1, keepdim=True)) / (weights.std(1, keepdim=True) + 1e-9)
    windows = torch.nn.functional.pad(weights, (3, 3), "replicate").unfold(-1, 7, 1)
    expected = windows.median(-1).values.mean(0)
    np.testing.assert_allclose(alignment_matrix(list(scores), 4, frames), expected, atol=1e-4)


def test_a_word_leaves_out_the_pause_before_it_and_the_end_of_the_last_word():
    assert trim_to_sound(8, 60, np.r_[0:10, 40:48, 51:70]) == (40, 60)
