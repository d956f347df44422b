"""The picture in a joined file."""

import io
from dataclasses import replace

import av
import pytest
from PIL import Image

from omni_serve.audio.decode import decode_audio
from omni_serve.batch.documents.book import read_book
from omni_serve.cli import main


def picture(format, colour="red"):
    file = io.BytesIO()
    Image.new("RGB", (33, 50), colour).save(file, format, lossless=True)
    return file.getvalue()


def cover_of(path):
    with av.open(path) as container:
        if not container.streams.video:
            return None
        (stream,) = container.streams.video
        assert av.stream.Disposition.attached_pic in stream.disposition
        return bytes(next(container.demux(stream)))


@pytest.mark.parametrize("kind", ["m4b", "mp3", "opus", "flac"])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_joined_file_holds_the_cover_unchanged(workspace, kind, format):
    (workspace.path / "art").write_bytes(picture(format))
    workspace.resume(["a", "b"], f"--join=all.{kind}", "--cover=art")
    joined = workspace.path / f"all.{kind}"
    assert cover_of(joined) == picture(format)
    assert 3.1 < len(decode_audio(joined.read_bytes(), 24_000, 9)) / 24_000 < 3.3


def test_the_book_has_its_own_cover_unless_another_is_given(workspace, monkeypatch, caplog):
    def join(cover, *flags):
        book = replace(read_book(workspace.path / "book.md"), cover=cover)
        monkeypatch.setattr("omni_serve.cli.run.read_book", lambda *args: book)
        assert main(["run", "--document=book.md", "--join=book.m4b", "--resume", *flags]) == 0
        with av.open("book.m4b") as container:
            assert [chapter["metadata"]["title"] for chapter in container.chapters()] == ["A", "B"]
        return cover_of("book.m4b")

    (workspace.path / "book.md").write_text("# A\n\nOne.\n\n# B\n\nTwo.")
    (workspace.path / "art.png").write_bytes(picture("PNG", "blue"))
    for format in ("GIF", "WEBP"):
        converted = Image.open(io.BytesIO(join(picture(format))))
        assert (converted.format, converted.getpixel((0, 0))) == ("PNG", (255, 0, 0))
    assert join(picture("PNG"), "--cover=art.png") == picture("PNG", "blue")
    assert join(b"<svg/>") is None and "cover is left out" in caplog.text


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (picture("PNG"), [], "needs --join"),
        (picture("PNG"), ["--join=all.wav"], "a .wav file holds none"),
        (picture("PNG")[:40], ["--join=all.m4b"], "damaged"),
        (b"%PDF", ["--join=all.m4b"], "no JPEG, PNG"),
        (b"", ["--join=all.m4b", "--cover=absent.png"], "cannot read absent.png"),
    ],
)
def test_a_cover_that_cannot_be_used_is_refused_first(workspace, capsys, data, flags, message):
    (workspace.path / "art").write_bytes(data)
    assert workspace.run(["a"], "--cover=art", *flags) == 2
    assert message in capsys.readouterr().err and not workspace.out.exists()
