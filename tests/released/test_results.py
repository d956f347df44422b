"""Results folders of formats 1 and 2 are migrated with nothing remade.

Format 1 is in `results` and `fingerprints.json`, and format 2 in `format-2`. The releases of those
formats wrote them. Never regenerate them.
"""

import json
import shutil
from pathlib import Path

import pytest
import soundfile

from omni_serve.cli import main
from tests.batch.conftest import workspace  # noqa: F401
from tests.batch.tones import read_lines

HERE = Path(__file__).parent
FIXTURES = {1: HERE, 2: HERE / "format-2"}
FINGERPRINTS = [
    pytest.param(format, flags, fingerprints, id=f"{format} {flags}")
    for format, folder in FIXTURES.items()
    for flags, fingerprints in json.loads((folder / "fingerprints.json").read_text()).items()
]
SEQUEL = "--set=talker.input.processor_args.pronunciations={SQL: sequel}"


@pytest.fixture
def space(workspace):  # noqa: F811
    return workspace


def resume(space, *flags, source=("--txt-prompts", str(HERE / "prompts.jsonl"))):
    """Returns the prompts that had to be made."""
    space.made = []
    assert main(["run", *source, "--output-wav=out", "--resume", *flags]) == 0
    return space.made


def untouched(folder):
    files = (path for path in folder.iterdir() if path.name != "manifest.jsonl")
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def rewrite_manifest(space, changes):
    records = [record | change for record, change in zip(space.manifest(), changes, strict=True)]
    (space.out / "manifest.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))


@pytest.mark.parametrize("format", FIXTURES)
def test_a_folder_is_migrated_once_and_keeps_its_files_and_keys(space, format, monkeypatch):
    shutil.copytree(FIXTURES[format] / "results", space.out)
    files = untouched(space.out)
    old_records = space.manifest()
    assert resume(space, "--verbatim", "--captions=srt") == []
    assert untouched(space.out) == files
    for old, new in zip(old_records, space.manifest(), strict=True):
        assert new.items() >= (old | {"fingerprint": new["fingerprint"], "format": 3}).items()
        assert new["recipe"]["stages"]["talker"]["engine"] == "piper.talker"

    monkeypatch.setattr("omni_serve.batch.migration._Release", None)
    assert resume(space, "--verbatim") == []
    assert resume(space, "--verbatim", "--speed=2") == ["Hi.", "No."]
    assert [r["seed"] for r in space.manifest()] == [r["seed"] for r in old_records]


@pytest.mark.parametrize("format", FIXTURES)
@pytest.mark.parametrize("flag", ["--speed=2", "--language=German", "--instructions=Sad."])
def test_a_preview_does_not_cost_the_other_results_their_migration(space, format, flag):
    shutil.copytree(FIXTURES[format] / "results", space.out)
    assert resume(space, "--verbatim", "--num-prompts=1", flag) == ["Hi."]
    assert resume(space, "--verbatim", "--captions=srt") == ["Hi."]


@pytest.mark.parametrize("format", FIXTURES)
def test_an_audio_file_that_was_cut_is_made_again(space, format):
    shutil.copytree(FIXTURES[format] / "results", space.out)
    (space.out / "b.wav").write_bytes((space.out / "b.wav").read_bytes()[:9000])
    assert resume(space, "--verbatim", "--captions=srt") == ["No."]


@pytest.mark.parametrize("format", FIXTURES)
def test_an_audio_file_that_an_editor_shortened_is_the_users(space, format):
    shutil.copytree(FIXTURES[format] / "results", space.out)
    audio, rate = soundfile.read(space.out / "b.wav")
    soundfile.write(space.out / "b.wav", audio[:4000], rate)
    assert resume(space, "--verbatim", "--captions=srt") == []
    assert soundfile.info(space.out / "b.wav").frames == 4000


@pytest.mark.parametrize("seconds", [0.1, 60])
def test_a_users_recording_is_not_taken_for_the_book_of_an_older_folder(space, seconds):
    shutil.copytree(HERE / "format-2/results", space.out)
    soundfile.write("mine.wav", [0.0] * int(8000 * seconds), 8000)
    flags = [f"--txt-prompts={HERE / 'prompts.jsonl'}", "--verbatim", "--join=mine.wav"]
    assert main(["run", "--output-wav=out", "--resume", *flags]) == 2
    assert soundfile.info("mine.wav").duration == seconds


@pytest.mark.parametrize(("format", "flags", "fingerprints"), FINGERPRINTS)
def test_the_fingerprints_of_every_shipped_pipeline_are_known(space, format, flags, fingerprints):
    shutil.copytree(FIXTURES[format] / "results", space.out)
    changes = [{"fingerprint": fingerprint} for fingerprint in fingerprints]
    for change, record in zip(changes, space.manifest(), strict=True):
        change["files"] = [name for name in record["files"] if not name.endswith(".srt")]
    if "--seed 5" in flags:
        changes[0]["seed"] = 5
    rewrite_manifest(space, changes)
    assert resume(space, *flags.split()) == []


@pytest.mark.parametrize("format", FIXTURES)
def test_only_a_reply_that_the_old_default_limit_cut_is_made_again(space, format):
    shutil.copytree(FIXTURES[format] / "results", space.out)
    first, second = json.loads((FIXTURES[format] / "fingerprints.json").read_text())[
        "--config default"
    ]
    changes = [
        {"fingerprint": first, "files": ["00000.txt", "output_0.wav"], "finish_reason": "length"},
        {"fingerprint": second, "files": ["b.txt", "b.wav"]},
    ]
    rewrite_manifest(space, changes)
    assert resume(space) == ["Hi."]


@pytest.mark.parametrize("format", FIXTURES)
def test_a_first_pronunciation_spares_the_other_results(space, format):
    shutil.copytree(FIXTURES[format] / "results", space.out)
    saying = "--set=talker.input.processor_args.pronunciations={hi: hello}"
    assert resume(space, "--verbatim", "--captions=srt", saying) == ["Hi."]


@pytest.mark.parametrize(
    "fingerprints",
    [["c435b6d2eff9a0f3", "685380a4f69683df"], ["2-8aa4618c3386aac2", "2-ae2538cf4f62e405"]],
    ids=["1", "2"],
)
def test_results_that_hashed_a_whole_table_are_kept_and_then_judged_exactly(space, fingerprints):
    shutil.copytree(HERE / "results", space.out)
    texts = ["SQL", "Nginx"]
    (space.out / "b.txt").rename(space.out / "00001.txt")
    (space.out / "b.wav").rename(space.out / "output_1.wav")
    changes = [
        {"id": None, "prompt": text, "text": text, "fingerprint": fingerprints[n]}
        | {"wav": f"output_{n}.wav", "files": [f"0000{n}.txt", f"output_{n}.wav"]}
        for n, text in enumerate(texts)
    ]
    rewrite_manifest(space, changes)
    assert space.resume(texts, SEQUEL) == []
    assert space.resume(texts, SEQUEL.replace("}", ", nginx: engine x}")) == ["Nginx"]


@pytest.mark.parametrize("preview_first", [False, True])
def test_a_book_keeps_its_paragraphs_and_its_joined_file(space, preview_first):
    shutil.copytree(HERE / "format-2/book", space.out)
    joined = Path(shutil.copy(HERE / "format-2/book.opus", space.path))
    takes = sorted(path.read_bytes() for path in space.out.glob("*.opus"))
    (space.path / "book.srt").write_text("my own captions")
    flags = [SEQUEL, "--format=opus", "--join=book.opus"]
    source = ("--document", str(HERE / "format-2/book.md"))
    if preview_first:
        assert resume(space, *flags, "--num-prompts=1", source=source) == []
        assert joined.read_bytes() == (HERE / "format-2/book.opus").read_bytes()
    assert resume(space, *flags, source=source) == []
    assert sorted(path.read_bytes() for path in space.out.glob("*.opus")) == takes
    assert (space.path / "book.srt").read_text() == "my own captions"
    rows = read_lines(space.out / "metadata.jsonl")
    assert [row["text"] for row in rows] == ["One.", "A 2*3.", "[voice:echo] Oh.", "SQL."]
    assert {row["file_name"] for row in rows} == {path.name for path in space.out.glob("*.opus")}
    assert resume(space, *flags, source=source) == []
