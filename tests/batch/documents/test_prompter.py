import html
import random

import pytest

from omni_serve.batch.documents.prompter import MAX_PARAGRAPH_CHARS
from omni_serve.text import spoken_form
from tests.batch.documents.books import outline

DIRECTED = (
    'Say [Worcester](/wˈʊstər/), [pause:1.5s] then <break time="1s"/> <sub alias="World">W</sub> '
    '<say-as interpret-as="characters">SQL</say-as> <phoneme ph="ˈrɛd">read</phoneme>.'
)


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.html"])
def test_direction_reaches_the_talker(read, name):
    assert outline(read(name, DIRECTED)) == [DIRECTED]


def test_a_voice_lasts_across_paragraphs_and_is_no_part_of_a_title(read):
    text = (
        "# [voice:af_sky] One|Hi.|[voice:ash]|A. [voice:nova] B.|"
        '<voice name="x">C.|D.</voice>|# Two|`[voice:a]`, \\[voice:b] and [a link](/docs/).'
    )
    assert outline(read("a.md", text.replace("|", "\n\n"))) == [
        *("# One", "[voice:af_sky] One.", "[voice:af_sky]Hi.", "[voice:ash]A. [voice:nova] B."),
        '[voice:nova]<voice name="x">C.',
        '[voice:nova]<voice name="x">D.</voice>',
        *("# Two", "[voice:nova]Two.", r"[voice:nova]\[voice:a], \[voice:b] and a link."),
    ]


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.html"])
def test_ssml_may_enclose_a_document(read, name):
    text = "<speak>\n\nOne.\n\nTwo.\n\n</speak>"
    book = read(name, text.replace("One.", "<p>One.</p>") if name == "a.html" else text)
    assert [spoken_form(text) for text in outline(book)] == ["One.", "Two."]
    assert outline(book)[1].startswith("<speak>")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("She wrote [sic](twice) there.", "twice"),
        ("[Mara]: www.example.org", "Mara"),
        ("``` is a fence. So it goes.", "So it goes"),
        ("~~~ and on\nand on.", "and on"),
        ("Type <!-- a secret --> here.", "a secret"),
        ("Write &amp; for it.", "amp"),
    ],
)
def test_text_is_not_taken_for_markdown_again(read, text, kept):
    page = html.escape(text).replace("\n", "<br>")
    assert kept in spoken_form(*outline(read("a.html", page)))
    assert outline(read("a.html", page, spoken_form=False))[0].rstrip(".") == text.rstrip(".")


@pytest.mark.parametrize("seed", range(5))
def test_a_long_paragraph_is_cut_between_sentences_and_outside_tags(read, seed):
    sentences = ["It went on and on.", '<sub alias="No. One">it</sub> did!', "“Did it?”"]
    text = " ".join(random.Random(seed).choices(sentences, k=1_000))
    parts = outline(read("a.txt", text))
    assert " ".join(parts) == text
    assert all(len(p) <= MAX_PARAGRAPH_CHARS and p.endswith(tuple(sentences)) for p in parts)
    assert [len(part) for part in outline(read("a.txt", "a" * 6_000))] == [5_000, 1_001]


def test_a_lone_numeral_is_a_number_only_in_a_heading(read):
    paragraphs = read("a.md", "# I\n\nI.\n\n# V. The Gate").paragraphs
    assert [spoken_form(p.text).lower() for p in paragraphs] == ["one.", "i.", "five. the gate."]
