import json
import re
import zipfile

import av
import numpy as np
import pytest
import soundfile

from omni_serve.audio.level import normalise_loudness
from omni_serve.audio.long_file import KINDS
from omni_serve.cli import main
from tests.batch.tones import files_no_larger_than
from tests.engines_for_tests import write_pipeline

BOOK = "---\ntitle: Salé\nauthor: Ann\n---\n# One\n\nsoft\n\n***\n\nloud\n\n# Twö\n\nsoft\n"
STARTS = [0, 1.6, 4.4, 8.0, 9.6]
"""Each paragraph lasts a second. Then comes 0.6 s, with 1.2 more for a scene or 2 for a chapter."""


@pytest.fixture
def run(workspace):
    (workspace.path / "book.md").write_text(BOOK)
    return lambda flags: main(["run", "--output-wav", "work", *flags.split()])


def heard(path):
    """When each tone starts, its level in dB, and the file's tags and chapters."""
    with av.open(path) as file:
        track = file.streams.audio[0]
        tags, marks = {**file.metadata, **track.metadata}, file.chapters()
        audio = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(track)])
        rate = track.rate
    audio = audio / (32768 if audio.dtype.kind == "i" else 1)
    loud = np.flatnonzero(np.abs(audio) > 0.05)
    starts = loud[np.diff(loud, prepend=-rate) > rate / 10]
    levels = [10 * np.log10(np.mean(audio[at : at + rate] ** 2)) for at in starts]
    chapters = {m["metadata"]["title"]: float(m["start"] * m["time_base"]) for m in marks}
    return starts / rate, levels, tags, chapters


@pytest.mark.parametrize("kind", KINDS)
def test_a_book_is_one_even_file_with_its_chapters_and_pauses(run, tmp_path, kind):
    assert run(f"--document book.md --join book.{kind}") == 0
    starts, levels, tags, chapters = heard(f"book.{kind}")
    np.testing.assert_allclose(starts, STARTS, atol=0.005)
    np.testing.assert_allclose(levels, -21, atol=0.7)
    assert (tags["title"], tags["artist"]) == ("Salé", "Ann")
    assert chapters == ({} if kind == "wav" else {"One": 0, "Twö": 8})
    assert {path.name for path in tmp_path.iterdir()} == {"book.md", f"book.{kind}", "work"}


@pytest.mark.parametrize(
    "flags",
    ["flac --sample-rate 8000", "mp3 --sample-rate 44100", "opus --sample-rate 16000", "opus"],
)
def test_any_format_of_results_is_joined_in_time(run, flags):
    assert run(f"--document book.md --join work/book.m4b --format {flags}") == 0
    np.testing.assert_allclose(heard("work/book.m4b")[0], STARTS, atol=0.02)


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_there_is_one_caption_file(run, tmp_path, kind):
    assert run(f"--document book.md --join book.wav --captions {kind}") == 0
    text = (tmp_path / f"book.{kind}").read_text()
    cues = re.findall(r"00:00:(\S+) --> 00:00:(\S+)\n(.*)\n\n", text)
    assert [cue[2] for cue in cues] == ["One.", "soft.", "loud.", "Twö.", "soft."]
    times = [[float(time.replace(",", ".")) for time in cue[:2]] for cue in cues]
    np.testing.assert_allclose(times, np.add.outer(STARTS, [0.25, 0.75]))
    assert text.count("WEBVTT") == (kind == "vtt")
    assert re.findall(r"^\d+$", text, re.MULTILINE) == list("12345" if kind == "srt" else "")


def test_prompts_are_joined_with_the_pipelines_pause(run, tmp_path, caplog):
    pause = "--set talker.input.processor_args.paragraph_pause=1"
    assert run(f"--txt-prompts book.md --num-prompts 3 --verbatim --join a.flac {pause}") == 0
    np.testing.assert_allclose(heard("a.flac")[0], [0, 2, 4], atol=0.005)
    assert "--document" in caplog.text


def test_evening_neither_clips_nor_raises_silence():
    audio = 0.01 * np.sin(np.arange(48_000, dtype=np.float32))
    audio[100] = 1
    assert np.abs(normalise_loudness(audio, 24_000)).max() < 0.8
    assert not normalise_loudness(np.zeros(24_000, np.float32), 24_000).any()
    assert len(normalise_loudness(np.zeros(0, np.float32), 24_000)) == 0


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--document book.md --join a.ogg", "must end in .m4b, .mp3"),
        ("--document book.md --join no/a.m4b", "there is no folder no"),
        ("--document book.md --join old.mp3", "old.mp3 exists"),
        ("--document book.md --join old.wav --captions srt", "old.srt exists"),
        ("--document book.md --join a.opus --sample-rate 44100", "--sample-rate for opus"),
        ("--document book.md --join a.m4b --format aac", "cannot read --format aac"),
        ("--document book.md --modalities text", "--document needs audio"),
        ("--txt-prompts book.md --join work/output_0.wav --overwrite", "in use"),
        ("--txt-prompts a.epub", "--document"),
        ("--txt-prompts a.docx", "--document"),
    ],
)
def test_mistakes_are_refused_before_any_work(run, tmp_path, capsys, workspace, flags, says):
    for name in ("old.mp3", "old.srt", "a.epub", "a.docx"):
        zipfile.ZipFile(name, "w").close()
    assert run(flags) == 2
    assert says in capsys.readouterr().err
    assert workspace.made == [] and not list(tmp_path.glob("work/*"))


def test_resume_makes_only_what_changed_and_a_failure_leaves_the_old_book(tmp_path, capsys):
    def run(*paragraphs):
        (tmp_path / "book.txt").write_text("\n\n".join(paragraphs))
        paths = {"--config": write_pipeline(tmp_path), "--document": tmp_path / "book.txt"}
        paths |= {"--output-wav": tmp_path / "work", "--join": tmp_path / "book.wav"}
        status = main(["run", "--resume", *(f"{flag}={path}" for flag, path in paths.items())])
        return status, *capsys.readouterr()

    assert "4 done" in run("Yes.", "Old words.", "Yes.", "Moves.")[1]
    before = (tmp_path / "book.wav").read_bytes()
    assert soundfile.info(tmp_path / "book.wav").duration == pytest.approx(0.5 + 4 * 0.6)

    edited = ["Moves.", "Yes.", "New words.", "Yes.", "Yes."]
    status, out, err = run(*edited, "raise@processor now.")
    assert status == 1 and "2 done, 3 kept, 1 failed" in out and "was not written" in err
    assert (tmp_path / "book.wav").read_bytes() == before and not list(tmp_path.glob(".*"))

    assert "0 done, 5 kept" in run(*edited)[1]
    lines = (tmp_path / "work/manifest.jsonl").read_text().splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == edited
    assert soundfile.info(tmp_path / "book.wav").duration == pytest.approx(0.6 + 5 * 0.6)


def test_a_preview_never_replaces_the_whole_book(run, tmp_path, capsys):
    assert run("--document book.md --join book.wav --num-prompts 1") == 0
    assert run("--document book.md --join book.wav --num-prompts 2 --resume") == 0
    assert len(heard("book.wav")[0]) == 2
    assert run("--document book.md --join book.wav --captions srt --resume") == 0
    whole = {name: (tmp_path / name).read_bytes() for name in ("book.wav", "book.srt")}
    for flag in ("--resume", "--overwrite"):
        assert run(f"--document book.md --join book.wav --num-prompts 1 --speed 2 {flag}") == 0
        assert "this part goes to book.preview.wav" in capsys.readouterr().err
        assert len(heard("book.preview.wav")[0]) == 1
        assert {name: (tmp_path / name).read_bytes() for name in whole} == whole


def test_a_preview_in_another_format_leaves_the_captions_of_the_whole(run, tmp_path):
    assert run("--document book.md --join book.flac --captions srt") == 0
    whole = (tmp_path / "book.srt").read_text()
    assert run("--document book.md --join book.wav --num-prompts 1 --resume") == 0
    assert (tmp_path / "book.srt").read_text() == whole


def test_a_file_that_takes_the_books_name_during_the_run_stays(run, tmp_path, workspace):
    class Replies(dict):
        def get(self, text, default):
            (tmp_path / "book.wav").write_text("mine")
            return default

    workspace.replies = Replies()
    assert run("--document book.md --join book.wav") == 2
    assert (tmp_path / "book.wav").read_text() == "mine"


def test_the_books_captions_follow_it_even_without_the_flag(run, tmp_path):
    assert run("--document book.md --join book.wav --captions srt") == 0
    assert run("--document book.md --join book.wav --captions vtt --resume") == 0
    (tmp_path / "book.md").write_text(BOOK.replace("loud", "louder"))
    assert run("--document book.md --join book.wav --resume") == 0
    assert "louder." in (tmp_path / "book.srt").read_text()
    assert "louder." in (tmp_path / "book.vtt").read_text()


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
@pytest.mark.parametrize("name", ["book.wav", "book.srt"])
def test_a_joined_file_that_is_not_ours_is_never_replaced(run, tmp_path, capsys, flag, name):
    assert run("--document book.md --join book.wav --captions srt") == 0
    (tmp_path / name).write_text("mine")
    assert run(f"--document book.md --join book.wav --captions srt {flag}") == 2
    assert f"{name} exists, and is not as a run" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_disk_is_named_and_leaves_the_old_book_and_no_other_file(run, tmp_path, capfd, kind):
    assert run(f"--document book.md --join book.{kind}") == 0
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with files_no_larger_than((tmp_path / f"book.{kind}").stat().st_size // 2):
        assert run(f"--document book.md --join book.{kind} --resume") == 1
    said = capfd.readouterr().err
    assert (
        f"cannot write book.{kind}: File too large. Free some" in said and "Traceback" not in said
    )
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
