"""Partial transcripts: which words go out, and what they cost. No model and no clock."""

from random import Random

from hypothesis import given
from hypothesis import strategies as st

from omni_serve.server.realtime.transcription import WINDOW_MS, LocalAgreement


def deltas(*guesses):
    agreement = LocalAgreement(0)
    return [*map(agreement.add_hypothesis, guesses[:-1]), agreement.final_delta(guesses[-1])]


def test_a_word_goes_out_when_two_guesses_agree_and_its_marks_with_the_next():
    assert deltas(
        "Well.", "Well, what is the cap.", "Well what is the capital.", "Well, what is the capital?"
    ) == ["", "Well", " what is the", " capital?"]


def test_a_guess_that_respells_what_was_sent_repeats_and_skips_nothing():
    guesses = ["I like ice cream a", "I like ice cream a lot", "I like icecream a lot in"]
    assert deltas(*guesses, "I do like ice-cream a lot in June.") == [
        *("", "I like ice cream a", " lot", " in June.")
    ]


def test_a_language_without_spaces_goes_out_by_the_character():
    assert deltas("今天天", "今天天气很", "今天天气很好。") == ["", "今天天", "气很好。"]


def test_a_turn_that_was_noise_after_all_adds_nothing():
    assert deltas("Thanks.", "Thanks.", "") == ["", "Thanks", ""]
    assert deltas("", "...", "Yes.") == ["", "", "Yes."]


@given(st.integers(1, 120), st.sampled_from([20, 700, 5000]))
def test_deltas_add_up_to_a_long_turn_at_a_cost_in_proportion(count, busy_ms):
    """A word takes 400 ms, and one that the window cuts is misheard."""
    random = Random(count)
    words = [f"w{random.randrange(30)}{random.choice(['', '', ','])}" for _ in range(count)]
    agreement, sent, cost = LocalAgreement(0), "", 0
    for now in range(0, 400 * count, busy_ms):
        if span := agreement.next_window(now):
            start, end = span
            assert end <= now and end - start <= WINDOW_MS
            heard = words[-(-start // 400) : end // 400]
            cut = [[f"x{ms}"] if ms % 400 else [] for ms in span]
            sent += agreement.add_hypothesis(" ".join([*cut[0], *heard, *cut[1]]))
            cost += end - start
    assert sent + agreement.final_delta(" ".join(words)) == " ".join(words)
    assert cost <= 6 * 400 * count
    assert busy_ms > 1000 or len(sent.split()) >= count - 8
