from hypothesis import given
from hypothesis import strategies as st

from omni_serve.text.alignment import align

ALONE = {"of": "ˈʌv", "the": "ðˈə", "forty": "fˈɔːɹɾi", "dollars": "dˈɑːlɚz", "a": "ˈeɪ", "-": ""}


def test_words_are_found_though_espeak_joins_splits_and_reduces_them():
    words = [["of", "of"], ["the", "the"], ["$40", "forty dollars"], ["-", "-"], ["a", "a"]]
    groups = ["ʌvðə", "fˈɔːɹɾi", "dˈɑːlɚz,", "ɐ."]
    found = [(word, " ".join(groups)[a:b]) for word, a, b in align(words, groups, ALONE.get)]
    assert found == [("of", "ʌv"), ("the", "ðə"), ("$40", "fˈɔːɹɾi dˈɑːlɚz"), ("-", ""), ("a", "ɐ")]


@given(st.lists(st.text("abˈː,", min_size=1, max_size=4)), st.lists(st.text("abcˈː,", max_size=4)))
def test_every_word_gets_a_span_in_order(words, groups):
    spans = align([[word, word] for word in words], groups, str)
    assert [word for word, _, _ in spans] == words
    edges = [0, *(edge for _, *span in spans for edge in span), len(" ".join(groups))]
    assert edges == sorted(edges)


def test_repeated_words_each_keep_their_own_place():
    groups = ["ðɪ", "fˈɔːɹɾi", "dˈɑːlɚz"] + ["ðə", "fˈɔːɹɾi", "dˈɑːlɚz"] * 9
    spans = align([[word, word] for word in ["the", "forty", "dollars"] * 10], groups, ALONE.get)
    assert [" ".join(groups)[a:b] for _, a, b in spans] == groups
