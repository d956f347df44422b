import re
import sys

import pytest

from omni_serve.errors import ConfigError
from tests.batch.documents.books import outline, spoken, texts

MARKDOWN = """\
---
title: "Salt: A Tale"
author: [Ann Lee, Bo Chen]
note: not: YAML
---

# One {#one}

It was *late*,[^1] and [the shop](/docs/)
had shut in 1932.[7] Take `items[1]`. <!-- mend this -->

~~~

> Roses are red,\\
> Violets are blue

## Stock

3. Salt

4. Tea

| Name | Age |
|---|---|
| Ann | 7 |

```py
print(1)
```

# Two

    Indented prose.

[^1]: A note.

    With more.
"""


def test_markdown(read, skipped):
    book = read("a.md", MARKDOWN)
    assert (book.title, book.author) == ("Salt: A Tale", "Ann Lee, Bo Chen")
    assert outline(book) == [
        *("# One", "One.", "It was late, and the shop had shut in 1932. Take items[1]."),
        *("---", "Roses are red,\nViolets are blue."),
        *("---", "Stock.", "3. Salt.", "4. Tea.", "Name, Age.", "Ann, 7."),
        *("# Two", "Two.", "Indented prose."),
    ]
    kinds = ("front matter", "comments", "notes", "code blocks")
    assert skipped() == {"footnote marks (2)", *(f"{kind} (1)" for kind in kinds)}


@pytest.mark.parametrize(
    ("headings", "title", "chapters"),
    [
        ("# T|## A|### a|### b|## B", "T", ["T", "A", "B"]),
        ("# Part I|## A|## B|# Part II|## C", "a", ["Part I", "A", "B", "Part II", "C"]),
        ("Opening.|## A|## B", "a", ["a", "A", "B"]),
        ("# T|## By Ann|## Chapter 1|## Chapter 2", "T", ["T", "Chapter 1", "Chapter 2"]),
        ("---|A rule is no front matter.|---", "a", []),
    ],
)
def test_chapters_are_the_highest_headings_that_repeat(read, headings, title, chapters):
    book = read("a.md", headings.replace("|", "\n\nText.\n\n"))
    assert (book.title, [p.chapter for p in book.paragraphs if p.chapter]) == (title, chapters)
    assert sum(p.text == "Text." for p in book.paragraphs) == headings.count("|")


PAGE = """<!DOCTYPE html><meta charset=koi8-r><title>Соль</title><meta name=author content=Ann>
<script>let a = "<p>no"</script><style>p {}</style>
<body class=toc><header>Site</header><nav><a href=/>Home</a></nav>
<p><a href=#one>One</a><p hidden>Hidden
<article><header><h1 id=one>Соль</h1></header>
<p><span class=dropcap>T</span>he moun&shy;tain<sup><a href=#n1>1</a></sup> is
10<sup>3</sup> m<span class=pagenum>[12]</span> high, they say.<sup>2</sup>
<p><img alt=A>nd see <a href=#one>1</a> on the 4<sup>th</sup><del> or 5th</del>.
<pre>A line,
  another

A stanza</pre>
<table><tr><td><p>Ann<td><td>7</table>
<p><a id=n1 href=#back>1</a> The note.</article>
<aside>Advert</aside><footer>Copyright</footer>"""


def test_html(read, skipped):
    book = read("a.html", PAGE.encode("koi8-r"))
    assert (book.title, book.author) == ("Соль", "Ann")
    assert outline(book) == [
        *("# Соль", "Соль.", "The mountain is 10³ m high, they say.", "And see 1 on the 4th."),
        *("A line,\nanother.", "A stanza.", "Ann, 7."),
    ]
    ones = ("lines of contents", "hidden passages", "page numbers", "deleted passages", "notes")
    twos = ("headers and footers", "menus and sidebars", "footnote marks")
    assert skipped() == {*(f"{kind} (1)" for kind in ones), *(f"{kind} (2)" for kind in twos)}
    assert outline(read("a.html", PAGE)) == outline(book)  # saved again, as UTF-8


@pytest.mark.parametrize(
    ("name", "content", "kept"),
    [
        ("a.md", "Set the <title> first.\n\nThen go.", ["Set the <title> first.", "Then go."]),
        ("a.md", "<script>\n\nThen go.", ["<script>", "Then go."]),
        ("a.md", "[Ann]: Yes.\n\n[Bo]: No.", ["[Ann]: Yes.", "[Bo]: No."]),
        ("a.md", "---\nPlace: Paris\n\nIt rained.\n\n---\n", ["Place: Paris.", "It rained."]),
        ("a.txt", "---\ntitle: Salt\n---\n\nIt rained.", ["It rained."]),
        ("a.txt", "He thought: [Picture a sea.]", ["He thought: [Picture a sea.]"]),
        ("a.html", "<html><body><p>One.</body></html><p>Two.", ["One.", "Two."]),
        ("a.html", "<p>Add 1<sup>1</sup>/<sub>2</sub> cups.", ["Add 1 1/2 cups."]),
        ("a.html", "<p>It is 10<sup>-3</sup> m.", ["It is 10⁻³ m."]),
        ("a.html", "<p>Cafe\u0301", ["Café."]),
    ],
)
def test_what_only_looks_like_markup_loses_no_text(read, name, content, kept):
    texts = [paragraph.text for paragraph in read(name, content).paragraphs]
    assert texts == kept


@pytest.mark.parametrize("name", ["a.md", "a.txt", "a.html"])
@pytest.mark.parametrize("opening", ["```", "~~~~~", "<!--", "<think>", "- ```", "<think>Hm."])
def test_a_block_that_is_never_closed_hides_nothing(read, name, opening):
    book = read(name, f"One.\n\n{opening}\nTwo.\n\nThree.\n")
    assert re.search("One.*Two.*Three", " ".join(spoken(book)))


@pytest.mark.parametrize("name", ["a.md", "a.txt"])
def test_tildes_under_titles_are_no_fences(read, name):
    book = read(name, "Salt\n~~~~~\nOne.\n\nPepper\n~~~~~\n\nTwo.\n")
    assert spoken(book) == ["Salt.", "One.", "Pepper.", "Two."]


def test_closed_blocks_stay_skipped(read):
    text = "Run:\n~~~\nx = 1\n~~~\n\n````\n```\ny\n````\n\n<think>Hm.</think>So. <!--\nno\n-->"
    assert spoken(read("a.md", text)) == ["Run:", "So."]


@pytest.mark.parametrize("opening", ["<div>", "<p><font size=2>", "<li><b>", "<blockquote><i>"])
def test_tags_that_are_never_closed_lose_nothing(read, opening):
    lines = [f"Line {number} is here." for number in range(3_000)]
    assert outline(read("a.html", "".join(opening + line for line in lines))) == lines


def test_an_unclosed_font_does_not_carry_its_paragraph_on(read):
    page = "<p class=caption><font>A mill<p>It burned.<br>" + "<font>Yes. " * 300
    assert outline(read("a.html", page)) == ["It burned.\n" + "Yes. " * 299 + "Yes."]


def test_html_that_is_too_deep_is_refused_and_not_cut_short(read):
    with pytest.raises(ConfigError, match="limit of 50000 tags left open"):
        read("a.html", "<p>Start.</p>" + "<div>" * 50_001 + "End.")


def test_a_missing_library_names_the_extra_and_text_needs_none(read, monkeypatch):
    for name in ("epub", "html", "markdown", "word"):
        monkeypatch.delitem(sys.modules, f"omni_serve.batch.documents.{name}", raising=False)
        monkeypatch.delattr(f"omni_serve.batch.documents.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "lxml", None)
    with pytest.raises(ConfigError, match=r"needs lxml.*\[documents\]"):
        read("a.md", "Text.")
    assert outline(read("a.txt", "Text.")) == ["Text."]


def test_a_page_from_a_word_processor_is_read_without_its_furniture(read):
    page = (
        "<style>.up {vertical-align: super}</style><div title='header'><p>Draft 3</p></div>"
        "<p>They left at dawn.<span class='up'>1</span> It was 9 m<span class='up'>2</span>.</p>"
        "<p class='caption'>The carts</p>"
    )
    assert outline(read("a.html", page)) == ["They left at dawn. It was 9 m²."]


def test_pandocs_attributes_are_not_read(read):
    assert outline(read("a.md", "See [the gate](a.html){.big}.")) == ["See the gate."]


@pytest.mark.parametrize(
    ("epigraph", "said"),
    [
        ('<p class="book-epigraph">Salt of the Earth</p>', ["Salt of the Earth."]),
        ("<p>All is salt</p><p>— Bo Chen</p>", ["All is salt.", "— Bo Chen."]),
    ],
)
def test_an_epigraph_on_the_title_page_needs_no_type(read_epub, epigraph, said):
    page = f'<section epub:type="titlepage"><h1>Salt</h1><p>Ann Lee</p>{epigraph}</section>'
    assert texts(read_epub(page + "<p>It rained.</p>")) == [*said, "It rained."]
