"""Every paragraph of the body is said, whatever its file, class or surroundings are called."""

import random
import re

import pytest

from tests.batch.documents.books import texts

NAMES = [
    "cover",
    "title",
    "toc",
    "contents",
    "copyright",
    "colophon",
    "imprint",
    "titlepage",
    "menu",
    "comment",
    "sidebar",
    "footer",
    "header",
    "related",
    "share",
    "ad",
    "banner",
    "search",
    "extra",
    "remark",
    "chapter",
    "hidden",
    "note",
]
MENU = '<ul class="menu"><li><a href="/">Home</a></li><li><a href="/shop">Shop</a></li></ul>'


class GeneratedBook:
    """Chapters whose every word is unique, so that the words read can be compared in order."""

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.words = []

    def line(self, fewest, most):
        first = len(self.words)
        for number in range(first, first + self.draw.randint(fewest, most)):
            self.words.append("zq" + "".join("bcdfghjklm"[int(digit)] for digit in str(number)))
        return " ".join(self.words[first:]).capitalize()

    def block(self):
        draw = self.draw
        name = draw.choice(NAMES)
        shapes = [
            lambda: f"<p>{self.line(3, 90)}.</p>",
            lambda: f"<p>“{self.line(1, 2)}!”</p>",
            lambda: f'<p class="{name}">{self.line(9, 30)}.</p>',
            lambda: f"<p><font size=2>{self.line(5, 30)}.",
            lambda: f"<blockquote><p>{self.line(3, 9)}</p></blockquote>",
            lambda: f"<ul><li>{self.line(1, 3)}</li><li>{self.line(1, 3)}</li></ul>",
            lambda: f"<table><tr><td>{self.line(1, 3)}</td><td>{self.line(1, 3)}</td></tr></table>",
            lambda: f'<div class="stanza"><p>{self.line(3, 6)}</p><p>{self.line(3, 6)}.</p></div>',
            lambda: (
                f'<p>{self.line(4, 9)} <a href="http://example.org/">{self.line(1, 4)}</a>.</p>'
            ),
            lambda: f'<h3 class="{name}">{self.line(1, 3)}</h3>',
        ]
        return draw.choice(shapes)()

    def chapter(self):
        heading = f'<h2 class="{self.draw.choice(NAMES)}">{self.line(1, 3)}</h2>'
        heading = self.draw.choice([heading, f'<div class="titlepage">{heading}</div>'])
        opening = f"<p>{self.line(6, 40)}.</p>"
        return (
            heading + opening + "".join(self.block() for _ in range(self.draw.choice([0, 2, 12])))
        )


def words_of(book):
    return re.findall(r"\w+", " ".join(texts(book)).lower())


@pytest.mark.parametrize("seed", range(40))
def test_an_epub_loses_no_word_to_the_names_of_its_files_and_classes(read_epub, seed):
    book = GeneratedBook(seed)
    pages = {f"{n}_{book.draw.choice(NAMES)}.xhtml": book.chapter() for n in range(6)}
    assert words_of(read_epub(pages)) == book.words


@pytest.mark.parametrize("menu", ["", MENU], ids=["alone", "on a site"])
@pytest.mark.parametrize("seed", range(40))
def test_a_book_in_one_html_file_stays_whole(read, seed, menu):
    book = GeneratedBook(seed)
    tag = book.draw.choice(["div", "section", "article", "span"])
    wrapper = book.draw.choice(["{}", f'<{tag} class="chapter" id="{{name}}">{{}}</{tag}>'])
    parts = [wrapper.format(book.chapter(), name=book.draw.choice(NAMES)) for _ in range(6)]
    assert words_of(read("a.html", f"<title>Salt</title>{menu}{''.join(parts)}")) == book.words


STORY = "<h2>One</h2><p>The boats were out.</p>"
SAID = ["One.", "The boats were out."]


@pytest.mark.parametrize(
    ("name", "page", "said"),
    [
        ("title.xhtml", "<h1>Salt</h1><p>A Novel</p><p>by Ann Lee</p>", []),
        ("978_copyright.xhtml", "<p>Copyright © 2020. Nobody may copy this book.</p>", []),
        ("toc.xhtml", '<h2>Inside</h2><p><a href="one.xhtml">One</a></p>', []),
        ("a.xhtml", '<div class="legalnotice"><p>We accept no blame at all.</p></div>', []),
        ("a.xhtml", '<div class="titlepage"><h1>Salt</h1><h2>Ann Lee</h2></div>', []),
        ("title.xhtml", "<h1>Salt</h1><blockquote>All is tide</blockquote>", ["All is tide."]),
        (
            "cover.xhtml",
            "<h1>Salt</h1><p>It was a wet day.</p><p>No</p>",
            ["It was a wet day.", "No."],
        ),
        (
            "copyright.xhtml",
            "<h1>The Law</h1><p>The sign © came with the Copyright Act of 1909.</p>",
            ["The Law.", "The sign © came with the Copyright Act of 1909."],
        ),
        (
            "contents.xhtml",
            "<h1>Contents</h1><p>It held a key.</p>",
            ["Contents.", "It held a key."],
        ),
        ("under_cover.xhtml", "<h1>Under Cover</h1>", ["Under Cover."]),
        (
            "a.xhtml",
            '<div epub:type="titlepage"><h1>Salt</h1><p class="epigraph">Wait</p><p>Ely</p></div>',
            ["Wait."],
        ),
        (
            "a.xhtml",
            '<div class="chapter"><div class="titlepage"><h1>Salt</h1></div></div>',
            ["Salt."],
        ),
    ],
)
def test_a_front_page_must_look_the_part_and_keeps_its_epigraph(read_epub, name, page, said):
    assert texts(read_epub({name: page, "one.xhtml": STORY})) == said + SAID


def test_a_guide_that_calls_the_first_chapter_its_cover_loses_nothing(read_epub):
    guide = '<reference type="cover" href="one.xhtml"/>'
    assert texts(read_epub(STORY, guide=guide)) == SAID


@pytest.mark.parametrize(
    "sentence", ["It is set in {}[Style]</a>.", "Then see {}[3]</a>.", "It holds {}(2)</a> too."]
)
def test_a_bracketed_link_that_the_sentence_needs_is_no_note(read_epub, sentence):
    page = "<p>" + sentence.format('<a href="#x">') + '</p><p id="x">The rule.</p>'
    assert texts(read_epub(page)) == [sentence.format("").replace("</a>", ""), "The rule."]


def test_a_heading_that_links_back_to_the_contents_is_read(read_epub):
    pages = {"a.xhtml": STORY, "b.xhtml": '<p><a href="a.xhtml">The Ford</a></p><p>It rose.</p>'}
    assert texts(read_epub(pages)) == [*SAID, "The Ford.", "It rose."]


@pytest.mark.parametrize("note", ["<p>1. A note.</p>", "<p><sup>1</sup> A note.</p>", "<ol><li>A"])
@pytest.mark.parametrize("mark", ["<sup>1</sup>", "¹"])
def test_a_numbered_paragraph_is_a_note_only_with_a_heading_and_a_mark(read_epub, mark, note):
    marked = f"<p>The mill closed.{mark}</p>"
    assert texts(read_epub(f"{marked}<h3>Notes</h3>{note}")) == ["The mill closed."]
    assert len(texts(read_epub(f"{marked}<h3>Steps</h3>{note}"))) == 3
    assert len(texts(read_epub(f"<p>The mill closed.</p><h3>Notes</h3>{note}"))) == 3
    kept = texts(read_epub(f"{marked}<h3>Notes</h3><p>2. Stir it.</p>{note}"))
    assert kept == ["The mill closed.", "Notes.", "2. Stir it."]


def test_each_volume_of_a_gutenberg_file_is_read(read):
    volume = "*** START OF THE PROJECT GUTENBERG X|{}|*** END OF THE PROJECT GUTENBERG X|Law|"
    text = "Language: German|" + volume.format("Eins.") + volume.format("Zwei.")
    book = read("a.txt", text.replace("|", "\n\n"))
    assert (texts(book), book.language) == (["Eins.", "Zwei."], "de")
