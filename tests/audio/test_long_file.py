import errno
import gc
import resource
from contextlib import contextmanager

import av
import numpy as np
import pytest

from omni_serve.audio.decode import decode_audio
from omni_serve.audio.encode import FORMATS, Encoder
from omni_serve.audio.long_file import KINDS, LongFile

RATE = 24_000
NOISE = np.random.default_rng(0).normal(0, 0.1, RATE).astype(np.float32)


@contextmanager
def files_limited_to(size):
    """Makes a write beyond `size` fail with EFBIG. Python ignores the signal that comes with it."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def write_book(path, kind, title="One"):
    file = LongFile(path, kind, RATE, {"title": title})
    try:
        for _ in range(3):
            file.begin_chapter(title)
            file.write(NOISE)
        file.finish()
    finally:
        file.close()
        file.close()


@pytest.mark.parametrize("kind", KINDS)
def test_the_codecs_delay_does_not_shift_the_audio_against_the_chapters(kind, tmp_path):
    write_book(tmp_path / "book", kind)
    heard = decode_audio((tmp_path / "book").read_bytes(), RATE, 10)
    assert np.correlate(heard[:6000], NOISE[:3000]).argmax() == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_disk_is_one_plain_error_wherever_it_fills(kind, tmp_path, capsys):
    path = tmp_path / "book"
    write_book(path, kind)
    size = path.stat().st_size
    for limit in (0, 100, size // 2, size - 100, size - 1):
        with files_limited_to(limit), pytest.raises(OSError) as raised:
            write_book(path, kind)
        assert (type(raised.value), raised.value.errno) == (OSError, errno.EFBIG)
        assert raised.value.__context__ is None, "closing raised a second error"
    gc.collect()
    assert capsys.readouterr().err == ""
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("kind", KINDS)
def test_an_unfinished_file_closes_on_a_full_disk(kind, tmp_path):
    file = LongFile(tmp_path / "book", kind, RATE, {})
    file.write(NOISE)
    with files_limited_to(0):
        file.close()


@pytest.mark.parametrize("format", FORMATS)
def test_the_encoder_reports_a_full_disk_in_the_same_way(format, tmp_path, capsys):
    with (tmp_path / "speech").open("wb", buffering=1024) as file:
        encoder = Encoder(format, RATE, file)
        with files_limited_to(100), pytest.raises(OSError) as raised:
            encoder.feed(np.tile(NOISE, 3), last=True)
        encoder.close()
    assert (type(raised.value), raised.value.errno) == (OSError, errno.EFBIG)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("kind", KINDS)
def test_a_title_that_is_not_unicode_gets_a_question_mark(kind, tmp_path):
    write_book(tmp_path / f"book.{kind}", kind, "Caf\udce9 \ud800")
    with av.open(tmp_path / f"book.{kind}") as file:
        tags = {**file.metadata, **file.streams.audio[0].metadata}
        titles = {chapter["metadata"]["title"] for chapter in file.chapters()}
    assert tags["title"] == "Caf? ?"
    assert titles == (set() if kind == "wav" else {"Caf? ?"})
