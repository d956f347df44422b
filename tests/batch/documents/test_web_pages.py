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


STEPS = "<h2>Method</h2><ul><li><input type=checkbox> Two eggs<li>Some <a href=/salt>salt</a></ul>"
SEQUEL = "<h2>Later</h2><p>It opened in May, as <a href=/plan>the plan</a> had said.</p>"
SAID_STEPS = ["Method.", "Two eggs.", "Some salt."]
SAID_SEQUEL = ["Later.", "It opened in May, as the plan had said."]


@pytest.mark.parametrize(("part", "said"), [(STEPS, SAID_STEPS), (SEQUEL, SAID_SEQUEL)])
@pytest.mark.parametrize(
    "layout",
    [
        "<main><article>{article}</article><section>{part}</section></main>",
        "<main><div>{article}</div><div class=card>{part}</div></main>",
        "<div><div>{article}</div></div><div class=card>{part}</div>",
        "<article>{article}</article><article>{part}</article>",
        "<main><div>{article}</div><div class=section id=related-work>{part}</div></main>",
    ],
)
def test_a_short_part_after_the_longest_is_read(read, layout, part, said):
    page = BEFORE + layout.format(article=ARTICLE + f"<p>{PARAGRAPHS[2]}</p>" * 9, part=part)
    assert texts(read("a.html", page + AFTER))[-len(said) :] == said


def test_teasers_beside_the_article_are_not_read(read):
    teaser = "<div><h3><a href=/leeks>Leeks</a></h3><p>There are ten ways to cook them.</p></div>"
    page = f"{BEFORE}<main><article>{ARTICLE}</article><section>{teaser * 2}</section></main>"
    assert texts(read("a.html", page)) == ["Bridge shut.", *PARAGRAPHS]


def test_a_table_of_linked_names_is_read(read):
    rows = "<tr><td><a href=/a>Ashford</a><td>12<tr><td><a href=/b>Brill</a><td>9"
    page = f"{BEFORE}<article>{ARTICLE}<table>{rows}</table></article>"
    assert texts(read("a.html", page))[-2:] == ["Ashford, 12.", "Brill, 9."]


def test_an_article_may_be_made_of_widgets(read):
    parts = [ARTICLE, "<h2>Later</h2>", "<p>It opened in May as planned.</p>"]
    page = BEFORE + "".join(f"<div class=widget>{part}</div>" for part in parts)
    said = ["Bridge shut.", *PARAGRAPHS, "Later.", "It opened in May as planned."]
    assert texts(read("a.html", page)) == said


def test_a_question_and_its_folded_answer_are_read(read):
    question = "<button aria-expanded=false aria-controls=a>Is it safe?</button>"
    page = f"{ARTICLE}{question}<div id=a hidden><p>It is safe for walkers.</p></div>"
    assert texts(read("a.html", page))[-2:] == ["Is it safe?", "It is safe for walkers."]


def test_a_notice_with_a_button_needs_no_links(read):
    notice = "<div class=cookies><p>This site stores some cookies.</p><button>OK</button></div>"
    assert texts(read("a.html", notice + ARTICLE)) == ["Bridge shut.", *PARAGRAPHS]
