"""A web page's article, and the text that a style sheet hides."""

import pytest

from tests.batch.documents.books import chapters, texts

PARAGRAPHS = [
    "The council closed the bridge on Monday, after a barge had struck the second of its piers.",
    "“No.”",
    "Repairs will take a month, the engineers say, and until then a ferry will cross every hour.",
]
ARTICLE = "<h1>Bridge shut</h1>" + "".join(f"<p>{text}</p>" for text in PARAGRAPHS)
BEFORE = (
    '<div class="cookie-bar"><p>This site stores cookies on your device.</p></div>'
    '<div><a href="/">Home</a> <a href="/sport">Sport</a></div>'
)
AFTER = (
    '<div id="comments"><h3>Two replies</h3><p>I never liked that bridge very much.</p></div>'
    '<div><h3>More stories</h3><ul><li><a href="/leeks">Ten ways to cook leeks</a></li></ul></div>'
)


@pytest.mark.parametrize("tag", ["article", "main", "div"])
def test_only_the_article_is_read(read, tag):
    book = read(
        "a.html", f"<title>Bridge shut | News</title>{BEFORE}<{tag}>{ARTICLE}</{tag}>{AFTER}"
    )
    assert texts(book) == ["Bridge shut.", *PARAGRAPHS]
    assert book.skipped == {"menus and sidebars": 4}


def test_what_stands_outside_main_needs_no_name(read):
    page = f"{BEFORE}<main>{ARTICLE}</main><div><p>We have served the town for years.</p></div>"
    assert texts(read("a.html", page)) == ["Bridge shut.", *PARAGRAPHS]


def test_the_article_keeps_its_headline_links_and_boxes(read):
    middle = (
        '<ul><li><a href="/report">The report</a></li></ul>'
        '<aside><p>The bridge was built by <a href="/lee">Ann Lee</a> and her two sons.</p></aside>'
        '<div class="share"><a href="/mail">Mail this</a></div>'
    )
    body = ARTICLE.replace("</h1>", "</h1><p>By Bo Chen</p>").replace("<p>“No.”</p>", middle)
    assert texts(read("a.html", f"{BEFORE}<article>{body}</article>")) == [
        *("Bridge shut.", "By Bo Chen.", PARAGRAPHS[0], "The report."),
        *("The bridge was built by Ann Lee and her two sons.", PARAGRAPHS[2]),
    ]


@pytest.mark.parametrize("sign", ["#", "¶", "§", "🔗"])
def test_a_headings_permalink_is_not_read(read, sign):
    page = "".join(
        f'<h2>{name} <a href="#x">{sign}</a></h2><p>Do it.</p>' for name in ("Mix", "Bake")
    )
    assert chapters(read("a.html", page)) == ["Mix", "Bake"]


@pytest.mark.parametrize(
    ("css", "is_hidden"),
    [
        (".k {display: none}", True),
        ("div > p#m {DISPLAY : none !important} #m#m {display: block}", True),
        ("/* } */ h1:unknown, [lang|=en] {visibility: hidden}", True),
        ("@media screen {p.k {display: none}}", True),
        ("/* .k {display: none} */", False),
        (".k {display: none} div .k {display: block}", False),
        ("@media print {.k {display: none}}", False),
        ("@media (max-width: 9em) {.k {display: none}}", False),
        (".k {display: none} @media (min-width: 9em) {.k {display: block}}", False),
        (".k::before, .k span, .k:hover {display: none}", False),
        ("body {display: none}", False),
    ],
)
def test_the_cascade_decides_what_is_hidden(read, read_epub, css, is_hidden):
    body = '<div><p>One.</p><p class="k" id="m" lang="en">Two.</p><p>Three.</p></div>'
    said = ["One.", "Three."] if is_hidden else ["One.", "Two.", "Three."]
    assert texts(read("a.html", f"<style>{css}</style>{body}")) == said
    assert texts(read_epub(body, css='@import "b.css";', files={"b.css": css})) == said


def test_a_sheet_that_the_page_does_not_use_hides_nothing(read_epub):
    item = '<item id="s" href="b.css" media-type="text/css"/>'
    assert texts(read_epub("<p>One.</p>", items=item, files={"b.css": "p {display: none}"})) == [
        "One."
    ]


def test_chapters_that_a_script_would_show_are_read(read):
    page = "".join(f"<div><h2>{n}</h2><p>It rained all day.</p></div>" for n in "AB")
    said = texts(read("a.html", "<style>div {display: none}</style>" + page))
    assert said == ["A.", "It rained all day.", "B.", "It rained all day."]


def test_a_selector_that_looks_at_every_sibling_is_no_burden(read):
    page = "<style>h1 ~ p {float: left}</style>" + "<p>So.</p>" * 1_500
    assert len(texts(read("a.html", page))) == 1_500


@pytest.mark.parametrize(
    "menu",
    ['<a href="/">Home</a> | <a href="/a">Sport</a>', '<p class="navbar"><a href="/">Home</a></p>'],
)
def test_a_menu_needs_no_list(read, menu):
    assert texts(read("a.html", menu + ARTICLE)) == ["Bridge shut.", *PARAGRAPHS]


def test_a_books_header_and_boxes_are_read(read):
    page = "<header><p>All is salt in the end.</p></header><div>{0}</div><aside>{0}</aside>"
    assert len(texts(read("a.html", page.format("<p>It rained all day.</p>")))) == 3


def test_the_sites_name_is_no_headline(read):
    header = "<title>News</title><header><h1>News</h1><p>We tell it as it is.</p></header>"
    page = f"{header}{BEFORE}<article>{ARTICLE}</article>"
    assert texts(read("a.html", page)) == ["Bridge shut.", *PARAGRAPHS]
