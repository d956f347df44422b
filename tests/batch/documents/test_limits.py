"""A document past a limit is refused before it is parsed."""

import docx
import pytest

from omni_serve.batch.documents import document, html_tree, markdown, plain, word
from omni_serve.errors import ConfigError
from tests.batch.documents.books import texts


@pytest.fixture
def write_docx(tmp_path):
    def write_docx(num_paragraphs, num_rows=0):
        file = docx.Document()
        for _ in range(num_paragraphs):
            file.add_paragraph("So.")
            file.add_paragraph()
        for row in file.add_table(num_rows, 3).rows:
            for cell in row.cells:
                cell.text = "So."
        file.save(tmp_path / "a.docx")

    return write_docx


def test_paragraphs_are_counted_without_parsing(read, read_epub, write_docx, monkeypatch):
    monkeypatch.setattr(document, "MAX_BLOCKS", 4)
    write_docx(2, num_rows=2)
    assert len(texts(read("a.docx"))) == 4
    assert len(texts(read("a.html", "<div><p> <b>So.</b></p><p></p></div>" * 4))) == 4
    assert len(texts(read("a.md", "So.\n\n" * 4))) == 4

    monkeypatch.delattr(word, "_DocxConverter")
    monkeypatch.delattr(html_tree, "_PageBuilder")
    monkeypatch.delattr(markdown, "MarkdownIt")
    monkeypatch.delattr(plain, "wrap_width")
    write_docx(3, num_rows=2)
    for name, content in [
        ("a.docx", None),
        ("a.html", "<p>So." * 5),
        ("a.html", "So.<br><br>" * 7),
        ("a.md", "- So.\n" * 6),
        ("a.txt", "So.\n\n" * 6),
    ]:
        with pytest.raises(ConfigError, match="limit of 4 paragraphs"):
            read(name, content)
    with pytest.raises(ConfigError, match="limit of 4 paragraphs"):
        read_epub({f"{number}.xhtml": "<p>So.</p>" for number in range(5)})


def test_markup_and_lines_have_limits_too(read, write_docx, monkeypatch):
    monkeypatch.setattr(html_tree, "MAX_HTML_TAGS", 5)
    monkeypatch.setattr(word, "MAX_XML_TAGS", 5)
    monkeypatch.setattr(markdown, "MAX_LINES", 5)
    monkeypatch.setattr(plain, "MAX_LINES", 5)
    write_docx(1)
    for name, content in [
        ("a.docx", None),
        ("a.html", "<b>a</b>" * 3),
        ("a.md", "*a* " * 3),
        ("a.txt", "a\n" * 6),
    ]:
        with pytest.raises(ConfigError, match=r"limit of 5 (tags|lines)"):
            read(name, content)


def test_a_huge_paragraph_of_markdown_is_parsed_in_parts_and_stays_whole(read):
    said = " ".join(texts(read("a.md", "It was *very* wet. " * 2_000)))
    assert said == ("It was very wet. " * 2_000).strip()
