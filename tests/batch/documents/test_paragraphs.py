import html
import random

import pytest

from omni_serve.batch.documents.paragraphs import MAX_PARAGRAPH_CHARS
from omni_serve.batch.migration import released_texts
from tests.batch.documents.books import outline, pieces, spoken

DIRECTED = (
    'Say [Worcester](/wˈʊstər/), [pause:1.5s] then <break time="1s"/> <sub alias="World">W</sub> '
    '<say-as interpret-as="characters">SQL</say-as> <phoneme ph="ˈrɛd">read</phoneme>.'
)


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.html"])
def test_direction_reaches_the_talker(read, name):
    book = read(name, DIRECTED)
    assert outline(book) == released_texts(book) == [DIRECTED]
    assert spoken(book) == ["Say Worcester, then World S Q L read."]
    assert pieces(book.paragraphs[0])[0].phonemes == [["Say"], ["", "wˈʊstər", ","]]


def test_a_voice_lasts_across_paragraphs_and_is_no_part_of_a_title(read):
    text = (
        "# [voice:af_sky] One|Hi.|[voice:ash]|A. [voice:nova] B.|"
        '<voice name="x">C.|D.</voice>|# Two|`[voice:a]`, \\[voice:b] and [a link](/docs/).'
    )
    book = read("a.md", text.replace("|", "\n\n"))
    assert [p.chapter for p in book.paragraphs if p.chapter] == ["One", "Two"]
    assert [(piece.voice, piece.text) for p in book.paragraphs for piece in pieces(p)] == [
        *(("af_sky", "One."), ("af_sky", "Hi."), ("ash", "A."), ("nova", "B.")),
        *(("x", "C."), ("x", "D."), ("nova", "Two."), ("nova", "voice:a, voice:b and a link.")),
    ]
    assert released_texts(book) == [
        *("[voice:af_sky] One.", "[voice:af_sky]Hi.", "[voice:ash]A. [voice:nova] B."),
        '[voice:nova]<voice name="x">C.',
        '[voice:nova]<voice name="x">D.</voice>',
        *("[voice:nova]Two.", r"[voice:nova]\[voice:a], \[voice:b] and a link."),
    ]


def test_a_paragraph_is_kept_as_written_and_its_format_2_prompt_is_escaped(read):
    book = read("a.txt", "> 2 * 3 is <b>six</b> [sic](twice).")
    assert outline(book) == ["> 2 * 3 is <b>six</b> [sic](twice)."]
    assert released_texts(book) == [r"\> 2 \* 3 is \<b>six\</b> [sic] (twice)."]


def test_each_paragraph_has_the_whole_allowance_of_pauses(read):
    book = read("a.txt", "Wait. [pause:60s]\n\n" * 12)
    assert not any(paragraph.parsed.warnings for paragraph in book.paragraphs)


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.html"])
def test_ssml_may_enclose_a_document(read, name):
    text = "<speak>\n\nOne.\n\nTwo.\n\n</speak>"
    book = read(name, text.replace("One.", "<p>One.</p>") if name == "a.html" else text)
    assert spoken(book) == ["One.", "Two."]
    assert book.paragraphs[1].parsed.context == {"ssml": True}
    assert released_texts(book)[1].startswith("<speak>")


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
    assert kept in spoken(read("a.html", page))[0]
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
    book = read("a.md", "# I\n\nI.\n\n# V. The Gate")
    assert [text.lower() for text in spoken(book)] == ["one.", "i.", "five. the gate."]
