"""EPUB and docx."""

import re
import zipfile

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from omni_serve.errors import ConfigError
from tests.batch.documents.books import outline, pieces
from tests.batch.documents.epubs import write_epub

BOMB = '<!DOCTYPE a [<!ENTITY a0 "ha">{}]>'.format(
    "".join(f'<!ENTITY a{n + 1} "{f"&a{n};" * 10}">' for n in range(9))
)
PACKAGE = """<package xmlns="http://www.idpf.org/2007/opf">
<metadata xmlns:dc="http://purl.org/dc/elements/1.1/">
<dc:title>Salt</dc:title><dc:creator>Ann</dc:creator></metadata>
<manifest><item id="b" href="text/a.xhtml"/><item id="a" href="text/z%20%C3%A9.xhtml"/>
<item id="c" href="rights.xhtml"/><item id="x" href="extra.xhtml"/>{}</manifest>
<spine><itemref idref="c"/><itemref idref="a"/><itemref idref="x" linear="no"/><itemref idref="b"/>
</spine><guide><reference type="copyright-page" href="rights.xhtml"/></guide></package>"""
NCX = "application/x-dtbncx+xml"
ENTRIES = {"Gate": "z%20%C3%A9.xhtml", "Pass": "a.xhtml#pass"}
CONTENTS = {
    '<item id="n" href="text/contents" properties="nav"/>': '<nav epub:type="toc">{}</nav>'.format(
        "".join(f'<a href="{href}">{title}</a>' for title, href in ENTRIES.items())
    )
    + '<nav epub:type="page-list"><a href="a.xhtml">7</a></nav>',
    f'<item id="n" href="text/contents" media-type="{NCX}"/>': "<ncx>{}</ncx>".format(
        "".join(
            f'<navPoint><navLabel><text>{title}</text></navLabel><content src="{href}"/></navPoint>'
            for title, href in ENTRIES.items()
        )
    ),
}


def page(body):
    return f'<?xml version="1.0"?><html><head><title/></head><body>{body}</body></html>'


@pytest.fixture
def epub(tmp_path, read):
    def make(item="", **changes):
        files = {
            "META-INF/container.xml": '<container><rootfile full-path="O/p.opf"/></container>',
            "O/p.opf": PACKAGE.format(item),
            "O/text/contents": CONTENTS.get(item),
            "O/rights.xhtml": page("<p>All rights reserved.</p>"),
            "O/extra.xhtml": page("<p>Answers.</p>"),
            "O/text/z é.xhtml": page(
                '<h2>I</h2><p>They left<a epub:type="noteref" href="#n">1</a> at'
                '<span epub:type="pagebreak" title="7"/>&nbsp;dawn.</p>'
                '<aside epub:type="footnote" id="n"><p>A note.</p></aside>'
            ),
            "O/text/a.xhtml": page('<p>Then noon.</p><h2 id="pass">II</h2><p>Snow.</p>'),
        }
        with zipfile.ZipFile(tmp_path / "a.epub", "w") as archive:
            for name, text in (files | changes).items():
                if text is not None:
                    archive.writestr(name, text)
        return read("a.epub")

    return make


@pytest.mark.parametrize("item", [*CONTENTS, ""], ids=["nav", "ncx", "headings"])
def test_an_epub_is_read_in_the_order_of_its_spine(epub, skipped, item):
    book, (one, two) = epub(item), ENTRIES if item else ("I", "II")
    assert (book.title, book.author) == ("Salt", "Ann")
    first = [f"# {one}", "Ⅰ.", "They left at dawn.", "Then noon."]
    assert outline(book) == [*first, f"# {two}", "II.", "Snow."]
    assert {"cover, title and copyright pages (1)", "notes (1)"} < skipped()


def test_drm_is_named_but_a_scrambled_font_is_none(epub):
    def locked(name):
        return {"META-INF/encryption.xml": f'<e><CipherReference URI="{name}"/></e>'}

    assert epub(**locked("O/font.otf")).title == "Salt"
    with pytest.raises(ConfigError, match="Adobe's DRM"):
        epub(**locked("O/text/z%20%C3%A9.xhtml"), **{"META-INF/rights.xml": ""})


def test_a_damaged_epub_is_refused(epub, monkeypatch):
    with pytest.raises(ConfigError, match=r"it has no O/text/a\.xhtml"):
        epub(**{"O/text/a.xhtml": None})
    with pytest.raises(ConfigError, match=r"damaged: O/p\.opf"):
        epub(**{"O/p.opf": BOMB + PACKAGE.format("").replace("Salt", "&a9;")})
    assert outline(epub(**{"O/text/a.xhtml": f"{BOMB}<p>&a9;</p>"}))[-1] == "&a9;"
    monkeypatch.setattr("omni_serve.batch.documents.epub.MAX_MARKUP_BYTES", 900)
    with pytest.raises(ConfigError, match="more than the limit"):
        epub()


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def test_a_docx_is_read_with_its_changes_accepted(tmp_path, read, skipped):
    document = docx.Document()

    def add(xml):
        (element,) = parse_xml(f"<w:body {nsdecls('w')}>{xml}</w:body>")
        document.element.body.sectPr.addprevious(element)

    document.core_properties.author = "Ann"
    document.sections[0].header.paragraphs[0].text = "Draft 3"
    document.styles.add_style("toc 1", 1)
    document.styles.add_style("Mine", 1).base_style = document.styles["Heading 1"]
    document.add_paragraph("Salt", "Title")
    document.add_paragraph("Gate\t1", "toc 1")
    document.add_heading("Gate")
    add(f'<w:p><w:pPr><w:framePr w:dropCap="drop"/></w:pPr>{run("T")}</w:p>')
    add(
        f"<w:p>{run('hey left')}<w:r><w:footnoteReference/></w:r>"
        f"<w:del><w:r><w:delText> never</w:delText></w:r></w:del><w:ins>{run(' at dawn')}</w:ins>"
        f"<w:moveFrom>{run(' moved')}</w:moveFrom>{run(' hidden', '<w:vanish/>')}"
        f"<w:r><w:instrText>PAGE</w:instrText></w:r>{run('.')}</w:p>"
    )
    document.add_paragraph("#")
    verse = document.add_paragraph("Salt,\nsalt.")
    document.add_comment(verse.runs, "Cut this")
    document.add_paragraph("Pass", "Mine")
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ("Ann", "7"), strict=True):
        cell.text = text
    document.save(tmp_path / "a.docx")

    book = read("a.docx")
    assert (book.title, book.author) == ("Salt", "Ann")
    assert outline(book) == [
        *("# Gate", "Gate.", "They left at dawn.", "---", "Salt,\nsalt."),
        *("# Pass", "Pass.", "Ann, 7."),
    ]
    ones = ("headers and footers", "lines of contents", "notes", "hidden passages", "comments")
    ones += ("lines of title and copyright pages",)
    assert skipped() == {"deleted passages (2)", *(f"{kind} (1)" for kind in ones)}


@pytest.mark.parametrize(
    "rule",
    [
        '<w:r><w:pict><v:rect xmlns:v="v" xmlns:o="o" o:hr="t"/></w:pict></w:r>',
        "<w:pPr><w:pBdr><w:bottom/></w:pBdr></w:pPr>",
    ],
)
def test_a_rule_in_a_docx_begins_a_scene(tmp_path, read, rule):
    document = docx.Document()
    first, _ = map(document.add_paragraph, ["One.", "Two."])
    first._p.addnext(parse_xml(f"<w:p {nsdecls('w')}>{rule}</w:p>"))
    document.save(tmp_path / "a.docx")
    assert outline(read("a.docx")) == ["One.", "---", "Two."]


def test_a_damaged_docx_is_refused(tmp_path, read):
    docx.Document().save(tmp_path / "good.docx")
    with zipfile.ZipFile(tmp_path / "good.docx") as good:
        files = {name: good.read(name) for name in good.namelist()}
    bomb = (
        f"{BOMB}<w:document {nsdecls('w')}><w:body><w:p>{run('&a9;')}</w:p></w:body></w:document>"
    )
    for parts in ({"other": ""}, *(files | {"word/document.xml": x} for x in (bomb, "<a/>", "<"))):
        with zipfile.ZipFile(tmp_path / "a.docx", "w") as archive:
            for name, data in parts.items():
                archive.writestr(name, data)
        with pytest.raises(ConfigError, match="damaged"):
            read("a.docx")


STORY = {"one.xhtml": "<p>The kettle boiled.</p>"}


def test_a_missing_front_page_gets_a_warning(read_epub, caplog):
    assert outline(read_epub({"cover.xhtml": None, **STORY})) == ["The kettle boiled."]
    assert "cover.xhtml is missing" in caplog.text


@pytest.mark.parametrize("stored", ["été", "e\u0301te\u0301", "ÉTÉ"])
def test_a_zip_may_lack_its_utf8_flag_and_spell_names_as_a_file_system_did(tmp_path, read, stored):
    path = tmp_path / "a.epub"
    stand_in = "x" * len(stored.encode())
    write_epub(path, {"été.xhtml": None}, files={f"{stand_in}.xhtml": "<p>It was hot.</p>"})
    path.write_bytes(path.read_bytes().replace(f"{stand_in}.".encode(), f"{stored}.".encode()))
    assert outline(read("a.epub")) == ["It was hot."]


@pytest.mark.parametrize(
    ("metadata", "properties"), [('<meta name="cover" content="c"/>', ""), ("", "cover-image")]
)
def test_an_epub_gives_its_cover(read_epub, metadata, properties):
    item = f'<item id="c" href="c.png" media-type="image/png" properties="{properties}"/>'
    assert read_epub(STORY, metadata=metadata, items=item, files={"c.png": b"png"}).cover == b"png"
    assert read_epub(STORY, metadata=metadata, items=item).cover is None


def test_an_epubs_own_ipa_is_used(read_epub):
    body = '<p ssml:alphabet="{}">To <span ssml:ph="ˈbɪstə">Bicester</span>.</p>'
    (paragraph,) = read_epub(body.format("ipa")).paragraphs
    assert pieces(paragraph)[0].phonemes == [["To"], ["", "ˈbɪstə", "."]]
    assert outline(read_epub(body.format("ipa"), spoken_form=False)) == ["To Bicester."]
    book = read_epub(body.format("x-sampa"))
    assert outline(book) == ["To Bicester."]
    assert "not IPA" in next(iter(book.skipped))


def test_a_page_of_svg_is_read_and_a_map_is_not(read_epub):
    page = "<svg><text>The fox <tspan>ran</tspan><tspan dy='9'>home.</tspan></text></svg>"
    assert outline(read_epub(page)) == ["The fox ran home."]
    with pytest.raises(ConfigError, match="words in SVG pictures"):
        read_epub("<svg><text>North Sea</text></svg>")


def test_a_docx_in_the_strict_format_is_read(tmp_path, read):
    document = docx.Document()
    document.add_heading("Gate")
    document.add_paragraph("They left.")
    document.save(tmp_path / "usual.docx")
    usual = zipfile.ZipFile(tmp_path / "usual.docx")
    with usual, zipfile.ZipFile(tmp_path / "a.docx", "w") as strict:
        for name in usual.namelist():
            pattern = rb"schemas.openxmlformats.org/(wordprocessingml|officeDocument)/2006"
            strict.writestr(name, re.sub(pattern, rb"purl.oclc.org/ooxml/\1", usual.read(name)))
    assert outline(read("a.docx")) == ["# Gate", "Gate.", "They left."]
