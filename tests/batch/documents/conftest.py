import pytest

from omni_serve.batch.documents.book import read_book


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
