import json
import resource
import wave
from contextlib import closing, contextmanager

import numpy as np
import pytest

from omni_serve.batch.folder import Folder
from omni_serve.batch.plan import plan
from omni_serve.batch.prompts import Prompt
from omni_serve.batch.settings import Settings
from omni_serve.errors import ConfigError, OmniError
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.types.results import Result, Word

SETTINGS = Settings(("audio", "text"), captions="srt")
PIPELINE = load_pipeline()


def result(samples=2400, level=0.5):
    audio = np.full(samples, level, np.float32)
    return Result("Yes.", "", [], [], audio, [Word("Yes.", 0, 0.1)], [], "stop", 1, "v", 0)


def tasks_for(*texts, ids=False):
    prompts = [Prompt(n, {"prompt": t}, t if ids else None) for n, t in enumerate(texts)]
    return plan(prompts, SETTINGS, PIPELINE)


def fill(path, tasks, mode=None):
    """Make what is missing, last first, and return those prompts."""
    with closing(Folder(path, tasks, SETTINGS, mode)) as folder:
        todo = [task for task in tasks if not folder.has(task)]
        folder.begin()
        for task in reversed(todo):
            folder.save(task, result())
    return [task.prompt.content for task in todo]


def manifest(path):
    return [json.loads(line) for line in (path / "manifest.jsonl").read_text().splitlines()]


def names(path):
    return sorted(file.name for file in path.iterdir())


def test_the_manifest_has_one_line_a_prompt_in_order(tmp_path):
    fill(tmp_path, tasks_for("a", "b\u2028c", "d"))
    assert [(r["index"], r["prompt"]) for r in manifest(tmp_path)] == [
        (0, "a"),
        (1, "b\u2028c"),
        (2, "d"),
    ]
    assert "00:00:00,000 --> " in (tmp_path / "output_0.srt").read_text()


def test_loud_samples_are_clipped_not_wrapped(tmp_path):
    (task,) = tasks = tasks_for("a")
    with closing(Folder(tmp_path, tasks, SETTINGS, None)) as folder:
        folder.save(task, result(level=1.5))
    with wave.open(str(tmp_path / "output_0.wav")) as wav:
        assert set(np.frombuffer(wav.readframes(2400), "<i2")) == {32767}


def test_resume_redoes_what_changed_or_is_missing_cut_or_torn(tmp_path):
    fill(tmp_path, tasks_for(*"abcde"))
    (tmp_path / "00002.txt").unlink()
    (tmp_path / "output_3.wav").write_bytes(b"RIFF")
    path = tmp_path / "manifest.jsonl"
    path.write_bytes(path.read_bytes()[:-20])
    assert fill(tmp_path, tasks_for(*"aBcde"), "resume") == list("Bcde")
    assert [record["prompt"] for record in manifest(tmp_path)] == list("aBcde")


def test_a_result_with_an_id_survives_a_move_in_the_file(tmp_path):
    fill(tmp_path, tasks_for("a", "b", ids=True))
    assert fill(tmp_path, tasks_for("new", "b", "a", ids=True), "resume") == ["new"]
    assert [(r["index"], r["wav"]) for r in manifest(tmp_path)] == [
        (0, "new.wav"),
        (1, "b.wav"),
        (2, "a.wav"),
    ]


def test_overwrite_removes_old_results_and_nothing_else(tmp_path):
    out = tmp_path / "out"
    fill(out, tasks_for("a", "b"))
    (out / "notes.txt").touch()
    (tmp_path / "outside").touch()
    with (out / "manifest.jsonl").open("a") as file:
        file.write('{"files": ["../outside"]}\n')
    assert fill(out, tasks_for("a"), "overwrite") == ["a"]
    assert names(out) == [
        "00000.txt",
        "manifest.jsonl",
        "metadata.jsonl",
        "notes.txt",
        "output_0.srt",
        "output_0.wav",
    ]
    assert (tmp_path / "outside").exists()


def test_a_run_that_makes_nothing_loses_nothing(tmp_path):
    fill(tmp_path, tasks_for("a"))
    before = names(tmp_path), manifest(tmp_path)
    Folder(tmp_path, tasks_for("b"), SETTINGS, "overwrite").close()
    assert (names(tmp_path), manifest(tmp_path)) == before


@pytest.mark.parametrize("name", ["manifest.jsonl", "output_9.wav", "a.txt"])
def test_a_folder_with_results_needs_a_flag(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(ConfigError, match=r"--resume.*--overwrite"):
        fill(tmp_path, tasks_for("a", ids=True))


def test_two_runs_cannot_share_a_folder(tmp_path):
    with closing(Folder(tmp_path, [], SETTINGS, None)), pytest.raises(ConfigError, match="another"):
        Folder(tmp_path, [], SETTINGS, "resume")


@contextmanager
def files_no_larger_than(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("samples", "file"), [(2400, "output_1.wav"), (1, "manifest.jsonl")])
def test_running_out_of_space_leaves_no_half_written_file(tmp_path, samples, file):
    tasks = tasks_for("a", "b")
    fill(tmp_path, tasks[:1])
    before = names(tmp_path), manifest(tmp_path)
    with closing(Folder(tmp_path, tasks, SETTINGS, "resume")) as folder:
        limit = files_no_larger_than((tmp_path / "manifest.jsonl").stat().st_size + 50)
        with pytest.raises(OmniError, match=f"{file}: .*Free some space"), limit:
            folder.save(tasks[1], result(samples))
    assert (names(tmp_path), manifest(tmp_path)) == before
