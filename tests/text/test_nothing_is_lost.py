"""In every language that a voice speaks, each sign, decimal mark and digit reaches the phonemes."""

import random

import pytest
from piper.phonemize_espeak import EspeakPhonemizer

from omni_serve.text import spoken_form
from omni_serve.text.cldr import cldr_for
from omni_serve.text.dialects import locale_of_dialect, parse_locale
from omni_serve.text.scripts import without_foreign_letters

# espeak's names for the languages of Piper's and Kokoro's voices.
DIALECTS = """
    ar bg ca cmn cs cy da de el en en-us es es-419 eu fa fi fr he hi hu id is it ka kk lb lv ml nb
    ne nl pl pt pt-br ro ru sk sl sq sr sv sw te tr uk ur vi
"""
SETTINGS = ["{}", "x {} x.", "({})", "{} %", "{} °C", "{} km", "{} €", "{} kWh."]


@pytest.fixture(scope="module")
def espeak():
    return EspeakPhonemizer()


def sounds_of(espeak, dialect, text):
    """Return the sounds alone, since a pause or a stress is not enough to carry a sign."""
    spoken = spoken_form(text, locale_of_dialect(dialect))
    sayable, foreign = without_foreign_letters(spoken, dialect.partition("-")[0])
    assert not foreign
    phonemes = "".join("".join(sentence) for sentence in espeak.phonemize(dialect, sayable))
    return "".join(sign for sign in phonemes if sign not in " ˈˌ.,:;-")


def digits(rng, count):
    return "".join(rng.choices("0123456789", k=count))


@pytest.mark.parametrize("dialect", DIALECTS.split())
def test_no_sign_decimal_mark_or_digit_is_lost(espeak, dialect):
    rng = random.Random(dialect)
    own_mark = cldr_for(parse_locale(dialect)[0]).decimal_mark
    for setting in SETTINGS:
        whole = rng.choice("123456789") + digits(rng, rng.randrange(7))
        decimals = digits(rng, rng.choice([0, 1, 3])) + rng.choice("123456789")
        number = whole + rng.choice([".", own_mark]) + decimals
        heard = sounds_of(espeak, dialect, setting.format(number))

        others = [f"{sign}{number}" for sign in "-−+"]
        others += [whole + decimals, f"{whole}; {decimals}"]
        for index, char in enumerate(number):
            if char.isdigit():
                other_digit = rng.choice("123456789".replace(char, ""))
                others.append(number[:index] + other_digit + number[index + 1 :])
        for other in others:
            assert sounds_of(espeak, dialect, setting.format(other)) != heard, (number, other)


@pytest.mark.parametrize("dialect", DIALECTS.split())
def test_both_minus_signs_are_said_alike(espeak, dialect):
    """espeak would drop the one, and name the other in English."""
    assert sounds_of(espeak, dialect, "x -7") == sounds_of(espeak, dialect, "x −7")


@pytest.mark.parametrize("dialect", DIALECTS.split())
def test_the_multiples_of_a_unit_are_told_apart(dialect):
    symbols = [
        "Wh",
        "kWh",
        "MWh",
        "GWh",
        "TWh",
        "kW",
        "MW",
        "mW",
        "kg",
        "mg",
        "km",
        "mm",
        "MB",
        "GB",
    ]
    said = {spoken_form(f"3 {symbol}", locale_of_dialect(dialect)) for symbol in symbols}
    assert len(said) == len(symbols)
