import pytest

from omni_serve.batch.documents.book import read_book
from tests.batch.documents.epubs import write_epub


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_book(tmp_path / name, **options)

    return read


@pytest.fixture
def skipped(caplog):
    return lambda: {message.partition("not read: ")[2] for message in caplog.messages}


@pytest.fixture
def read_epub(tmp_path):
    def read_epub(pages, spoken_form=True, **parts):
        if isinstance(pages, str):
            pages = {"one.xhtml": pages}
        write_epub(tmp_path / "book.epub", pages, **parts)
        return read_book(tmp_path / "book.epub", spoken_form=spoken_form)

    return read_epub
