import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.text import spoken_form
from omni_serve.text.frontend import MAX_SPOKEN_CHARS, TextFrontend

LINES = Path(__file__).with_name("spoken_forms.txt").read_text(encoding="utf-8").splitlines()
CASES = [line.replace("\\n", "\n").split(" => ") for line in LINES[1:] if " => " in line]
FRAGMENTS = [
    *[
        "0",
        "1",
        "12",
        "00",
        "1999",
        "9" * 30,
        "٣",
        "½",
        "²",
        "$",
        "€",
        "%",
        "°",
        "km",
        "m",
        "s",
        "st",
    ],
    *[
        ".",
        ",",
        ":",
        "/",
        "-",
        " ",
        " ",
        "\n",
        "'",
        '"',
        "^",
        "+",
        "x",
        "e",
        "v",
        "pm",
        "May",
        "IV",
    ],
    *["Dr", "No.", "@", ".com", "http://", "*", "_", "[", "](", ")", "|", "#", "```", "🎉", "ſec."],
    *["<think>", "</think>", "<b>", "<!--", "\\(", "\\)", "\\frac", "{", "}", "]", "Ⅳ", "①", "000"],
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=25).map("".join)


def words(text):
    return re.findall(r"[\w']+", text.lower())


def read(text, **options):
    return list(TextFrontend(**options).read(text, last=True))


@pytest.mark.parametrize(("written", "said"), CASES)
def test_text_is_read_as_a_person_would(written, said):
    spoken = spoken_form(written)
    assert words(spoken) == words(said)
    assert not re.search(r"[^\w\s.,:;!?'\"()-]", spoken)


@settings(max_examples=600)
@given(texts)
def test_any_text_is_read_and_no_digit_is_left(text):
    assert not re.search(r"\d", spoken_form(text))


def test_an_abbreviation_keeps_its_full_stop_only_at_the_end():
    assert spoken_form("Dr. Kim ran 5 km. He lives on Elm St.") == (
        "Doctor Kim ran five kilometers. He lives on Elm Street."
    )


def test_headings_and_items_end_like_sentences():
    assert spoken_form("# Plan\n- milk\n- eggs") == "Plan. milk. eggs."


def test_a_language_without_rules_is_only_cleaned_up():
    assert spoken_form("**Dr. Weiß** zahlt 1.200,50 € 🎉", "und") == "Dr. Weiß zahlt 1.200,50 €"


def test_pronunciations_match_whole_words_and_come_before_the_rules():
    said = {"SQL": "sequel", "nginx": "engine x", "C++ 20": "see twenty"}
    assert spoken_form("SQL, sql, SQLite, Nginx, C++ 20", pronunciations=said) == (
        "sequel, sql, SQLite, engine x, see twenty"
    )


def test_each_written_word_knows_its_spoken_form():
    (piece,) = read("**Dr.** Lee paid $40, on March 3.")
    assert piece.words == [
        ("Dr.", "Doctor"),
        ("Lee", "Lee"),
        ("paid", "paid"),
        ("$40,", "forty dollars,"),
        ("on", "on"),
        ("March", "March"),
        ("3.", "third."),
    ]


def test_text_that_grows_when_spelt_out_is_split_again():
    pieces = read("777,777,777 " * 20 + "7" * 200)
    assert max(len(piece.text) for piece in pieces) <= MAX_SPOKEN_CHARS
    assert sum(words(piece.text).count("seven") for piece in pieces) == 20 * 6 + 200


def test_an_ellipsis_becomes_a_pause_that_espeak_makes():
    assert spoken_form("Wait... no…well...") == "Wait, no, well."


def test_terminal_colours_are_not_read_and_accents_are_composed():
    assert spoken_form("A \x1b[1;32mgreen\x1b[0m cafe\u0301.") == "A green caf\u00e9."


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("GIVE IT TO US NOW.", "Give it to us Now."),
        ("STOP IT! He shouted, GET US OUT.", "Stop it! He shouted, Get us Out."),
        ("IT IS THE US NAVY, NOT THE BBC.", "It is the US Navy, not the BBC."),
        ("The US IT team knows HTML, CSS and NASA.", "The US IT team knows HTML, CSS and NASA."),
    ],
)
def test_words_in_capitals_are_not_taken_for_initialisms(written, said):
    assert spoken_form(written) == said


@pytest.mark.parametrize(
    ("text", "skipped"),
    [
        ("It fell.[4] So.", "footnote"),
        ("It fell.⁴", "footnote"),
        ("It fell[^a].", "footnote"),
        ("<think>Well. No.</think>Yes.", "<think>"),
        ("Yes <!-- no --> indeed.", "comment"),
        ("![](cat.png)", "image"),
        ('<img src="cat.png">', "image"),
        ("[cat]: https://example.org/cat", "link"),
        ("Good 🎉", "emoji"),
        (r"So $\unheardof{x}$.", "formula"),
        ("```\nx\n```", "code"),
    ],
)
def test_what_is_skipped_gets_a_warning(text, skipped):
    warnings = []
    read(text, warn=warnings.append)
    assert len(warnings) == 1
    assert skipped in warnings[0]


def test_markup_alone_gets_no_warning():
    warnings = []
    read("# A\n**Bold** [link](a.md), <i>x²</i>, $x + 1$ and row[1].", warn=warnings.append)
    assert warnings == []


def test_a_formula_is_captioned_in_plain_notation_and_not_cut_at_a_clause():
    first, second = read(r"We know that $\frac{x}{2} - y$ holds, you see.", first_clause_words=3)
    assert first.words[3:6] == [("x/2", "x over two"), ("-", "minus"), ("y", "y")]
    assert second.text == "you see."


def test_a_sentence_ends_after_its_citation_marks():
    assert [piece.text for piece in read("It fell.[1][2] It rose.³ So.")] == [
        "It fell.",
        "It rose.",
        "So.",
    ]


def test_other_languages_get_formulas_and_styled_letters_in_plain_form():
    assert spoken_form(r"𝐀𝐥𝐬𝐨 gilt $x \leq \frac{1}{2}$.[3]", "und") == "Also gilt x ≤ 1/2."
    assert spoken_form(r"Also gilt $x \leq 2$.", "de") == "Also gilt x kleiner gleich zwei."


def test_a_round_year_does_not_run_into_the_price_after_it():
    assert spoken_form("In 1990 $5 was a lot.") == "In nineteen ninety, five dollars was a lot."


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("Custa $4 ou R$ 5.", "Custa quatro dólares ou cinco reais."),
        ("Custa $4 (R$ 5).", "Custa quatro dólares (cinco reais)."),
        ("Entre $4 e 5$.", "Entre quatro dólares e cinco dólares."),
        ("Vale $4 + R$ ou $2 x$.", "Vale quatro mais R ou dois x."),
    ],
)
def test_two_prices_in_any_language_are_no_formula(written, spoken):
    assert spoken_form(written, "pt") == spoken
