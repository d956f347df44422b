import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.text import spoken_form
from omni_serve.text.dialects import locale_of_dialect, parse_locale
from omni_serve.text.frontend import TextFrontend
from omni_serve.text.locales.conventions import conventions_for, languages_with_a_file

MAIN_LANGUAGES = ["es", "fr", "de", "it", "pt", "nl", "hi"]
FRAGMENTS = """
    0 1 2 05 12 21 31 100 000 1984 2024 ٣ ५ ½ ² ⁻ ₂ Ⅳ IV I XIX xiv
    . . , , : / - – − + ' ( ) ^ x % ° € $ ₹ º e er ª h km m kWh min Mio M
    der am el le siglo Mai mars ene Uhr tel z. B. EE. UU. Dr. Die डॉ. बजे İ ſ
"""
fragments = st.sampled_from([*FRAGMENTS.split(), *" " * 12, "\n", "9" * 30])
texts = st.lists(fragments, max_size=14).map("".join)


def load_cases():
    cases = []
    for line in Path(__file__).with_name("languages.txt").read_text(encoding="utf-8").splitlines():
        if re.fullmatch(r"\[[\w-]+\]", line):
            language = line[1:-1]
        elif line and not line.startswith("#"):
            cases.append((language, *line.split(" => ")))
    return cases


def read(text, language, **options):
    return list(TextFrontend(language, **options).read(text, last=True))


@pytest.mark.parametrize(("language", "written", "said"), load_cases())
def test_text_is_read_as_a_person_would(language, written, said):
    assert spoken_form(written, language) == said


@pytest.mark.parametrize(("language", "written", "said"), load_cases())
def test_a_stream_is_read_as_the_whole_text(language, written, said):
    frontend = TextFrontend(language)
    pieces = [piece for char in written for piece in frontend.read(char)]
    pieces += frontend.read("", last=True)
    assert pieces == read(written, language)


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(texts, st.sampled_from(MAIN_LANGUAGES))
def test_any_text_is_spelt_out_and_keeps_its_written_words(text, language):
    pieces = read(text, language)
    assert not any(re.search(r"\d", piece.text) for piece in pieces)
    captioned = "".join(written for piece in pieces for written, _ in piece.words)
    plain = "".join(written for piece in read(text, "und") for written, _ in piece.words)
    assert re.findall(r"\d", captioned) == re.findall(r"\d", plain)


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        (
            "de",
            ["Nimm z. B. Äpfel, Birnen usw.", "Dann kam der 100. Gast am 3. Mai.", "Er ist 30."],
        ),
        ("de", ["Es kostet ca. 3 Mio. Euro in der Hauptstr. 5.", "Er wurde 3.", "Das reicht."]),
        ("es", ["El Sr. Gil vive en EE. UU. desde 2020.", "Ama EE. UU.", "Lee la pág. 5."]),
        ("fr", ["M. Petit cite J. Verne, p. 12, etc.", "Il a un plan B.", "Elle aussi."]),
        ("it", ["Il dott. Neri paga ca. € 5.", "Poi esce."]),
        ("nl", ["Dhr. Smit kent o.a. Jan.", "Hij komt."]),
        ("hi", ["डॉ. ए. पी. जे. कलाम आए।", "वे बोले।"]),
    ],
)
def test_abbreviations_and_ordinals_end_a_sentence_only_where_it_ends(language, sentences):
    pieces = read(" ".join(sentences), language)
    assert [" ".join(written for written, _ in piece.words) for piece in pieces] == sentences


def test_each_written_word_knows_its_spoken_form():
    (piece,) = read("Am 3. Mai kamen 25 000 Gäste für -5 €.", "de")
    assert piece.words == [
        ("Am", "Am"),
        ("3.", "dritten"),
        ("Mai", "Mai"),
        ("kamen", "kamen"),
        ("25", "fünfundzwanzigtausend"),
        ("000", ""),
        ("Gäste", "Gäste"),
        ("für", "für"),
        ("-5", "minus fünf"),
        ("€.", "Euro."),
    ]


@pytest.mark.parametrize(
    ("tag", "said"),
    [
        ('<say-as interpret-as="ordinal">3</say-as>', "troisième"),
        (
            '<say-as interpret-as="date" format="mdy">5/1/2020</say-as>',
            "premier mai deux mille vingt",
        ),
        ('<say-as interpret-as="digits">120</say-as>', "un deux zéro"),
    ],
)
def test_say_as_is_obeyed_in_other_languages(tag, said):
    assert spoken_form(tag, "fr") == said


def test_a_talker_that_reads_digits_keeps_those_that_the_rules_cannot_inflect():
    assert read("около 5 км", "ru", reads_digits=True)[0].text == "около 5 км"
    assert read("5 km", "fr", reads_digits=True)[0].text == "cinq kilomètres"


@pytest.mark.parametrize("language", sorted(languages_with_a_file()))
def test_every_pattern_in_a_languages_file_is_valid(language):
    conventions = conventions_for(language)
    for name in ("cardinals", "ordinals", "romans", "halves", "days", "years", "times"):
        for reading in getattr(conventions, name):
            re.compile("|".join([reading.before, reading.after, reading.written, reading.suffix]))
    assert "<" not in spoken_form("1 5/3/2024 14:30 -2,5 % 3 € 7 km/h", language)


def test_a_locale_may_be_written_in_many_ways():
    assert parse_locale("pt_br") == ("pt", "BR")
    assert parse_locale("zh-Hans-CN") == ("zh", "CN")
    assert parse_locale("nb") == ("no", "")
    dialects = ["en", "en-us", "en-gb-x-rp", "es-419", "de"]
    assert list(map(locale_of_dialect, dialects)) == ["en-GB", "en-US", "en-GB", "es-419", "de"]
