"""Drop caps, broken lines, verse and hyphens."""

import random
import textwrap

import pytest

from tests.batch.documents.books import texts


@pytest.mark.parametrize(
    ("page", "said"),
    [
        ('<div><img alt="M"/></div><p>orning came.</p>', "Morning came."),
        ('<div><img alt="“M"/></div><p>ORNING came.”</p>', "“MORNING came.”"),
        ('<div><img alt="M"/></div><p>Morning came.</p>', "Morning came."),
        ('<p><img alt="M"/>Morning came.</p>', "Morning came."),
        ('<p><span class="dropcap">M</span>\norning came.</p>', "Morning came."),
        ('<p><span class="dropcap">A</span> long day.</p>', "A long day."),
        ("<p>T</p><p>he day came.</p>", "The day came."),
        ("<p>I</p><p>t was day.</p>", "It was day."),
        ("<p>I</p><p>was up.</p>", "I was up."),
        ("<p>A</p><p>fter dark.</p>", "After dark."),
    ],
)
def test_a_drop_cap_joins_its_word(read_epub, page, said):
    assert texts(read_epub(page)) == [said]


@pytest.mark.parametrize(
    "page",
    [
        "<p>V</p><p>The day came.</p>",
        "<p>B</p><p>barges, 12</p>",
        "<ul><li>Take a pound of flour and a pinch of salt</li><li>then stir it well.</li></ul>",
        "<p>Take a pound of flour and a pinch of salt:</p><p>then stir it well.</p>",
        "<p>a pound of flour and a small pinch of salt</p><p>two eggs</p>",
        "<h2>How to make bread with flour and salt</h2><p>eBay sells both.</p>",
        "<p>Ann Lee, The Old Mill House, Ford Lane</p><p>It began to rain.</p>",
        '<div class="poem"><p>The tide<br/>goes out</p><p>The tide<br/>comes in</p></div>',
    ],
)
def test_what_is_not_broken_stays_apart(read_epub, page):
    assert len(texts(read_epub(page))) == 2


@pytest.mark.parametrize("seed", range(10))
def test_lines_that_became_paragraphs_are_sentences_again(read, read_epub, seed):
    draw = random.Random(seed)
    words = ["the", "salt", "road", "climbed", "slowly,", "under", "a", "mountain"]
    sentences = [
        f"Then {' '.join(draw.choices(words, k=draw.randint(2, 60)))} end." for _ in "abcde"
    ]
    lines = [line for sentence in sentences for line in textwrap.wrap(sentence, 60)]
    assert texts(read_epub("".join(f"<p>{line}</p>" for line in lines))) == sentences
    assert texts(read("a.txt", "\n\n".join(lines))) == sentences


LINES = ["The tide goes out and leaves", "A ribbon of brown weed along", "The edges of the bay."]


@pytest.mark.parametrize(
    ("stanza", "line"),
    [
        ('<div class="linegroup">{}</div>', "<div>{}</div>"),
        ('<div epub:type="z3998:verse">{}</div>', '<p><span class="r">15</span>{}</p>'),
        ("{}", '<p class="verse">{}<span class="lnum">5</span></p>'),
        ("<blockquote>{}</blockquote>", "<p>{}</p>"),
        ("<p>{}</p>", '<span class="b">{}</span>'),
        ("<p>{}</p>", '<span class="b">{}</span><br/>'),
    ],
)
def test_a_stanza_is_one_paragraph_of_lines(read_epub, stanza, line):
    css = ".r {float: right} .b {display: block} .b + br {display: none}"
    book = read_epub(stanza.format("".join(map(line.format, LINES))), css=css)
    assert texts(book) == ["\n".join(LINES)]
    assert "hidden passages" not in book.skipped


def test_a_number_in_the_margin_of_prose_is_read(read_epub):
    assert texts(read_epub('<p>Eggs <span style="float: right">10</span></p>')) == ["Eggs 10."]


@pytest.mark.parametrize(
    ("broken", "mended"),
    [
        ("neces-\nsary", "necessary"),
        ("well-\nknown", "well-known"),
        ("pre-\nand post-war", "pre- and post-war"),
        ("sea-\nwall by sea-wall", "sea-wall by sea-wall"),
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.html"])
@pytest.mark.parametrize("as_blocks", [False, True])
def test_a_hyphen_at_a_lines_end_is_the_typesetters(read, name, broken, mended, as_blocks):
    sentence = "The council met on a wet morning and agreed on the {} work."
    text = sentence.format(broken)
    if as_blocks:
        text = text.replace("\n", "<p>" if name == "a.html" else "\n\n")
    assert texts(read(name, f"<p>{text}" if name == "a.html" else text)) == [
        sentence.format(mended)
    ]
