import random
import textwrap

import pytest

from omni_serve.batch.documents import book, document
from omni_serve.batch.documents.plain import heading_level, looks_like_document
from omni_serve.errors import ConfigError
from tests.batch.documents.books import outline

GUTENBERG = """\
The Project Gutenberg eBook of The Salt Road

Title: The Salt Road

Author: Ann Lee

*** START OF THE PROJECT GUTENBERG EBOOK THE SALT ROAD ***

Produced by Some Volunteers

Contents

 CHAPTER I. The Gate

 CHAPTER II. The Pass


CHAPTER I.
The Gate

The carts left before dawn, and _nobody_ in the town saw them go by.[1]
Mara counted them twice from the wall, as her mother had done, and half-
heartedly waved. [Pg 12] Then she left.

[Illustration: THE CARTS [after a sketch],

at dawn]

[1] A note on the carts.

       *       *       *       *       *

    Salt for the winter,
    Salt for the sea.
    None for the miller

CHAPTER II. The Pass

Part two of the road was steep, and the mules did not like it at all, so
they stopped.

*** END OF THE PROJECT GUTENBERG EBOOK THE SALT ROAD ***

The licence.
"""


def test_a_gutenberg_text_is_read_as_its_book(read, skipped):
    found = read("salt.txt", GUTENBERG.replace("\n", "\r\n"))
    assert (found.title, found.author) == ("The Salt Road", "Ann Lee")
    assert outline(found) == [
        "# CHAPTER I. The Gate",
        "CHAPTER I.\nThe Gate.",
        "The carts left before dawn, and nobody in the town saw them go by. Mara counted them "
        "twice from the wall, as her mother had done, and half-heartedly waved. Then she left.",
        "---",
        "Salt for the winter,\nSalt for the sea.\nNone for the miller.",
        "# CHAPTER II. The Pass",
        "CHAPTER II. The Pass.",
        "Part two of the road was steep, and the mules did not like it at all, so they stopped.",
    ]
    assert skipped() == {
        "Project Gutenberg's notices (7)",
        "lines of contents (3)",
        "pictures (1)",
        "page numbers (1)",
        "footnote marks (1)",
        "notes (1)",
    }


@pytest.mark.parametrize("seed", range(10))
def test_every_layout_of_prose_gives_the_same_paragraphs(read, seed):
    draw = random.Random(seed)
    words = ["the", "salt", "road", "Mara", "climbed", "slowly,", "under", "a", "mountain", "I"]

    def sentence():
        return " ".join(["Then", *draw.choices(words, k=draw.randint(2, 20)), "ended."])

    texts = [" ".join(sentence() for _ in range(draw.randint(1, 6))) for _ in range(30)]
    width = draw.randint(50, 100)
    for layout in (
        "\n".join(texts),
        "\n".join(f"\t{text}" for text in texts),
        "\n\n".join(texts),
        "\n \n".join(textwrap.fill(text, width) for text in texts),
    ):
        assert outline(read("a.txt", layout)) == texts


def test_an_indent_or_a_short_line_ends_a_wrapped_paragraph(read):
    texts = ["So " + "on and " * count + "on." for count in (30, 18, 41, 22)]
    lines = (textwrap.fill(text, 70, initial_indent="   ") for text in texts)
    assert outline(read("a.txt", "\n".join(lines))) == texts
    assert outline(read("a.txt", "\n".join(textwrap.fill(t, 60) for t in texts[::2]))) == texts[::2]


def test_a_paragraph_a_line_keeps_its_chapters_and_scenes(read):
    text = "Chapter 1\n“Go.”\n“No.”\n***\nShe went.\nChapter 2\nIt rained."
    expected = "# Chapter 1|Chapter 1.|“Go.”|“No.”|---|She went.|# Chapter 2|Chapter 2.|It rained."
    assert outline(read("a.txt", text)) == expected.split("|")


def test_running_heads_go_and_a_sentence_crosses_its_page(read, skipped):
    lines = [
        "It was a long way up to the pass, and",
        "a longer way down to the salt pans by",
        "sea.",
    ]
    text = "\f".join(f"THE SALT ROAD\n\n{line}\n\n{n}\n" for n, line in enumerate(lines, 9))
    assert outline(read("a.txt", text)) == [" ".join(lines)]
    assert skipped() == {"headers and footers (6)"}


def test_headings_are_told_from_sentences():
    for text in ("CHAPTER XIV", "Chapter Twenty-One: Home", "Epilogue", "第三章", "Kapitel 2"):
        assert heading_level(text) == 2, text
    assert heading_level("Book the First--Salt") == 1
    for text in ("Chapter one was dull.", "Part of it", "Book a room.", "Introduction of salt"):
        assert not heading_level(text), text


def test_only_documents_look_like_them():
    assert looks_like_document(GUTENBERG) and looks_like_document("# Title\n\nText.")
    for prompts in (
        "Why is the sky blue on a clear day?\nwhat is the tallest mountain on earth?",
        "tell me about the history of the salt trade\nname three rivers that flow north\nwhy",
        "Tell me about the history of the salt trade\nName three rivers that flow north.",
    ):
        assert not looks_like_document(prompts)


def test_limits_and_other_formats_are_named(read, monkeypatch):
    monkeypatch.setattr(book, "MAX_TEXT_BYTES", 1 << 20)
    monkeypatch.setattr(document, "MAX_BLOCKS", 3)
    for name, content, options, cause in [
        ("a.txt", "a" * 2_000_000, {}, "limit of 1 MiB"),
        ("a.txt", "a.\n\n" * 4, {}, "limit of 3 paragraphs"),
        ("a.txt", " \n* * *\n", {}, "no text"),
        ("a.md", "", {}, "no text"),
        ("a.html", "", {}, "no text"),
        ("a.txt", b"\x81\x00", {}, "--encoding"),
        ("a.pdf", "%PDF", {}, "Save .*a.pdf as one of them"),
        ("a.epub", "text", {}, "not what its name says"),
        ("a.epub", "text", {"encoding": "cp1251"}, "Leave --encoding out"),
        ("missing.txt", None, {}, "cannot read"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            read(name, content, **options)
    assert outline(read("a.txt", "Привет.".encode("cp1251"), encoding="cp1251")) == ["Привет."]


def test_a_typed_title_page_and_contents_with_pages_are_not_read(read, skipped):
    front = ["SALT", "by Ann Lee", "Copyright 2020 Ann Lee", "For my mother", "Contents"]
    front += ["The Gate ..... 1", "The Pass ..... 9", "Chapter 1", "They left at dawn."]
    said = outline(read("a.txt", "\n\n".join(front)))
    assert said == ["# a", "For my mother.", "# Chapter 1", "Chapter 1.", "They left at dawn."]
    assert "lines of title and copyright pages (3)" in skipped()


def test_a_story_that_opens_with_by_keeps_its_first_line(read):
    lines = ["By Monday Ann had gone.", "Nobody followed."]
    assert outline(read("a.txt", "\n\n".join(lines))) == lines


@pytest.mark.parametrize("name", ["a.md", "a.html"])
def test_a_terminals_colour_codes_are_not_read(read, name):
    text = "All \x1b[1;32mtests\x1b[0m have passed."
    assert outline(read(name, text)) == ["All tests have passed."]
