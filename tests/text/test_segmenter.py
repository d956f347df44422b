from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.text.segmenter import MAX_CHARS, Segmenter

FRAGMENTS = [
    *["Dr.", "No.", "etc.", "U.S.", "The", "word", "Kim", "2.5", "1.", "3,", "a.b@c.org", "it,"],
    *[
        " ",
        " ",
        " ",
        " ",
        "\n",
        "\n\n",
        "\r\n",
        ".",
        "...",
        "?",
        "!",
        '"',
        ")",
        ",",
        ":",
        " - ",
        "—",
    ],
    *["```", "```py\n", "~~~", "`", "# ", "| ", "**", "。", "，", "今天", "🎉", "https://"],
    *["<think>", "</think>", " tag", "<", "<!--", "-->", "[1]", "[", "²", "$$", "$x", "a-", "no."],
    *["so on " * 30, "x" * 170, " " * 60, "." * 60, "`" * 50],
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=40).map("".join)


def segments(parts, **options):
    segmenter = Segmenter(**options)
    return [segment for part in parts for segment in segmenter.feed(part)] + segmenter.close()


def sentences(text, **options):
    """Fed a character at a time."""
    return [segment.text.strip() for segment in segments(text, **options) if segment.text.strip()]


@settings(max_examples=400)
@given(
    texts,
    st.lists(st.integers(0, 400)),
    st.sampled_from(["en", "de", "fr"]),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([0, 120]),
    st.booleans(),
)
def test_cuts_depend_on_the_text_alone_and_lose_nothing(text, cuts, language, words, chars, every):
    options = {"language": language, "first_clause_words": words, "every_clause": every}
    options["first_sentence_chars"] = chars
    whole = segments([text], **options)
    parts = [text[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
    assert segments(parts, **options) == whole
    assert segments(text, **options) == whole
    assert "".join(segment.text for segment in whole) == text


@pytest.mark.parametrize(
    "expected",
    [
        "Dr. Kim ran 2.5 km.|Then rested.",
        "I said no.|Then I left.",
        "See No. 5 and Fig. 2, e.g. The Raven.|Done.",
        "J. K. Rowling met J. A. Smith of the U.S. Army.|He left the U.S.|She stayed.",
        "Write to a.b@example.org.|Or see example.org/a.html?b=1 now!|Why?",
        "We meet at 3 p.m. Monday.|Or at 4 p.m.|We will see.",
        "He lives on Elm Dr.|It is near St. Louis.",
        "Pears, plums, etc. are fruit, as are figs etc.|Leeks are not.",
        '"Really?" she asked.|"Yes."|**Good.**|Well... maybe.',
        "1. Buy milk.|It is cheap.",
        "यह घर है।|वह पेड़ है।",
        "كيف حالك؟|أنا بخير.",
    ],
)
def test_sentences_end_only_where_they_do(expected):
    assert sentences(expected.replace("|", " ")) == expected.split("|")


def test_chinese_needs_no_spaces():
    assert sentences("今天下雨。明天晴天！") == ["今天下雨。", "明天晴天！"]


def test_german_ordinals_and_abbreviations_end_no_sentence():
    first = "Am 3. März kam z. B. Hr. Weiß bzw. Dr. Roth."
    assert sentences(first + " Es regnete.", language="de") == [first, "Es regnete."]


def test_a_sentence_leaves_with_the_space_after_it():
    segmenter = Segmenter()
    assert segmenter.feed("It is 3.") == []
    assert segmenter.feed("5 metres.") == []
    assert [segment.text for segment in segmenter.feed(" ")] == ["It is 3.5 metres."]


def test_lines_end_segments_unless_the_text_is_merely_wrapped():
    wrapped = (
        "It was a long way from the small house by the river to the heart of\nLondon and\nback."
    )
    assert sentences(f"# Plan\nmilk\n- eggs\n\n{wrapped}") == ["# Plan", "milk", "- eggs", wrapped]


@pytest.mark.parametrize("text", ["purple lantern " * 150, "字" * 1000, "a, b " * 300, "-" * 1000])
def test_an_endless_sentence_is_split_between_words(text):
    found = sentences(text)
    assert max(map(len, found)) <= MAX_CHARS + 48
    if " " in text:
        assert " ".join(found).split() == text.split()


def test_what_is_held_stays_small_so_that_time_is_linear():
    segmenter = Segmenter()
    for text in ["word ", " ", ".", "\n", "x", "```\n"]:
        for _ in range(1_501):
            segmenter.feed(text)
            assert len(segmenter._text) < 2 * MAX_CHARS


@pytest.mark.parametrize(
    "expected",
    [
        "Well, the sky is blue,|as you know, by day.|At night, it is not, sadly.",
        "Here is the plan:|eat, sleep.",
        "It was on March 3, 2026,|at noon.",
        "It costs about 1,200 or 10 - 15 more -|a lot.",
    ],
)
def test_only_the_first_segment_may_end_at_a_clause(expected):
    assert sentences(expected.replace("|", " "), first_clause_words=3) == expected.split("|")


def test_a_space_that_does_not_break_ends_no_sentence_after_a_title():
    assert sentences("Mr.\u00a0Fox left.\u00a0So.") == ["Mr.\u00a0Fox left.", "So."]
