"""The expected symbols are those that misaki 0.9.4 gives for each word."""

import pytest

from omni_serve.models.kokoro.phonemes import KokoroPhonemizer


@pytest.fixture(scope="module")
def phonemizer():
    return KokoroPhonemizer(vocabulary={})


@pytest.mark.parametrize(
    ("dialect", "word", "symbols"),
    [
        ("en-us", "battery", "bˈæTəɹi"),
        ("en-us", "garage", "ɡəɹˈɑʒ"),
        ("en-us", "alone", "əlˈOn"),
        ("en-us", "before", "bəfˈɔɹ"),
        ("en-us", "apple", "ˈæpᵊl"),
        ("en", "garden", "ɡˈɑːdᵊn"),
        ("es", "mucha", "mˈuʧa"),
        ("es", "aire", "ˈIɾe"),
        ("es", "causa", "kˈWsa"),
        ("es", "robots", "roβˈots"),
        ("fr", "budget", "byʤˈɛ"),
        ("it", "ragazza", "raɡˈaʦːa"),
        ("it", "zero", "ʣˈɛro"),
        ("it", "stesso", "stˈeSo"),
        ("it", "causa", "kˈaʊza"),
        ("pt-br", "dia", "ʤˈiæ"),
        ("pt-br", "leite", "lˈAʧy"),
        ("pt-br", "pouco", "pˈowkʊ"),
    ],
)
def test_a_word_gets_the_symbols_that_the_model_was_trained_on(phonemizer, dialect, word, symbols):
    assert phonemizer.phonemize(dialect, word) == symbols


def test_no_r_is_doubled_within_a_word_or_before_the_next(phonemizer):
    symbols = phonemizer.phonemize("en-us", "After a while her general and my mother arrived.")
    assert "ɹɹ" not in symbols
    assert " ɐ " in symbols
