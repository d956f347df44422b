"""What a run does to the results that a folder already holds, and to files that are not ours."""

import json
import os
import wave
from contextlib import closing

import numpy as np
import pytest

from omni_serve.audio.decode import decode_audio
from omni_serve.batch.settings import FORMATS
from omni_serve.batch.store import ResultStore
from tests.batch.tones import files_no_larger_than, read_lines

LISTS = {"manifest.jsonl", "metadata.jsonl"}


def with_ids(texts):
    return [{"id": text, "prompt": text} for text in texts]


def audio(workspace):
    return {name: data for name, data in workspace.files().items() if name.endswith(".wav")}


def test_the_manifest_has_one_line_a_prompt_in_order(workspace):
    workspace.resume(["a", "b\u2028c", "d"], "--captions=srt")
    listed = [(record["index"], record["prompt"]) for record in workspace.manifest()]
    assert listed == [(0, "a"), (1, "b\u2028c"), (2, "d")]
    assert "00:00:00,250 --> " in (workspace.out / "output_0.srt").read_text()


def test_an_idle_resume_neither_writes_nor_goes_through_the_data_set(workspace, monkeypatch):
    prompts = [{"prompt": "a", "serial": 10**30 + 1}, "b"]
    assert workspace.run(prompts, file="odd\udcff.jsonl") == 0
    files = workspace.files()
    with monkeypatch.context() as patch:
        patch.delattr("omni_serve.batch.metadata._lines")
        patch.delattr(ResultStore, "rewrite")
        assert workspace.run(prompts, "--resume", file="odd\udcff.jsonl") == 0
    assert workspace.files() == files
    assert workspace.resume(prompts[::-1]) == []
    assert workspace.manifest()[1]["columns"] == {"serial": 10**30 + 1}


def test_loud_samples_are_clipped_not_wrapped(workspace):
    workspace.resume(["too loud"])
    with wave.open(str(workspace.out / "output_0.wav")) as wav:
        samples = np.frombuffer(wav.readframes(2400), "<i2").astype(int)
    assert samples.max() == 32767 and np.abs(np.diff(samples)).max() < 6000


def test_resume_redoes_what_changed_or_is_missing_cut_or_torn(workspace):
    workspace.resume(list("abcde"))
    (workspace.out / "00002.txt").unlink()
    (workspace.out / "output_3.wav").write_bytes(b"RIFF")
    path = workspace.out / "manifest.jsonl"
    path.write_bytes(path.read_bytes()[:-20])
    assert workspace.resume(list("aBcde")) == list("Bcde")
    assert [record["prompt"] for record in workspace.manifest()] == list("aBcde")


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_written_kept_and_made_again_when_cut(workspace, format):
    flags = [f"--format={format}", "--sample-rate=16000"]
    file = workspace.out / f"output_0.{format}"
    workspace.resume(["a"], *flags)
    assert 1 <= len(decode_audio(file.read_bytes(), 24_000, 9)) / 24_000 < 1.2
    assert workspace.resume(["a"], *flags) == []
    os.truncate(file, file.stat().st_size - 1)
    assert workspace.resume(["a"], *flags) == ["a"]
    assert workspace.resume(["a"]) == ["a"]
    assert [path.name for path in workspace.out.glob("output_*")] == ["output_0.wav"]


def test_a_result_with_an_id_survives_a_move_in_the_file(workspace):
    workspace.resume(with_ids("ab"))
    assert workspace.resume(with_ids("nba")) == ["n"]
    listed = [(record["index"], record["wav"]) for record in workspace.manifest()]
    assert listed == [(0, "n.wav"), (1, "b.wav"), (2, "a.wav")]


def test_a_numbered_result_follows_its_prompt_to_a_new_number(workspace):
    workspace.resume(list("abc"))
    a, b, c = (audio(workspace)[f"output_{n}.wav"] for n in range(3))
    assert workspace.resume(list("ncab")) == ["n"]
    assert [audio(workspace)[f"output_{n}.wav"] for n in (1, 2, 3)] == [c, a, b]
    assert len(audio(workspace)) == 4 and not (workspace.out / "retired").exists()


@pytest.mark.parametrize("flag", ["--speed=2", "--voice=echo", "--format=flac"])
@pytest.mark.parametrize("mode", ["--resume", "--overwrite", "--prune"])
def test_a_preview_leaves_the_other_results_alone(workspace, flag, mode):
    workspace.resume(list("abc"), "--captions=srt")
    before = workspace.files(), workspace.manifest()
    assert workspace.run(list("abc"), mode, "--num-prompts=1", flag) == 0
    assert workspace.made == ["a"]
    others = {n: data for n, data in before[0].items() if n[-5] in "12"}
    assert len(others) == 6 and workspace.files().items() >= others.items()
    assert workspace.manifest()[1:] == before[1][1:]


@pytest.mark.parametrize("mode", ["--resume", "--overwrite"])
def test_old_results_stay_until_their_successors_are_whole(workspace, mode):
    workspace.resume(list("abc"))
    before = audio(workspace)
    workspace.failing = set("abc")
    assert workspace.run(list("abc"), mode, "--speed=2") == 1
    assert audio(workspace) == before
    assert [record["remake_error"] for record in workspace.manifest()] == ["told to fail"] * 3
    assert len(read_lines(workspace.out / "metadata.jsonl")) == 3
    workspace.failing = set()
    workspace.interrupt_at = "c"
    assert workspace.run(list("abc"), mode, "--speed=2") == 130
    assert audio(workspace)["output_2.wav"] == before["output_2.wav"]


@pytest.mark.parametrize("prompts", [list, with_ids])
def test_a_prompt_that_leaves_the_file_keeps_its_audio_until_a_prune(workspace, capsys, prompts):
    workspace.resume(prompts("abc"))
    before = audio(workspace)
    assert workspace.resume(prompts("ac")) == []
    assert sorted(audio(workspace).values()) == sorted(before.values())
    assert [row["text"] for row in read_lines(workspace.out / "metadata.jsonl")] == ["a", "c"]
    assert [record["prompt"] for record in workspace.manifest()] == ["a", "c"]
    assert workspace.resume(prompts("abc")) == []
    assert audio(workspace) == before

    assert workspace.run(prompts("a"), "--prune") == 0
    out, err = capsys.readouterr()
    assert "2 results of prompts that are not in the file will be removed" in err
    assert "0 done, 1 kept, 2 removed" in out
    assert workspace.files().keys() == {*workspace.manifest()[0]["files"], *LISTS}


@pytest.mark.parametrize("ids", [False, True])
def test_a_resume_with_another_file_is_refused_unless_it_prunes(workspace, capsys, ids):
    def numbered(texts):
        return [{"prompt": text, "id": n if ids else None} for n, text in enumerate(texts)]

    workspace.resume(numbered("abc"))
    before = workspace.files()
    assert workspace.run(numbered("xy"), "--resume", file="other.jsonl") == 2
    assert "none of these" in capsys.readouterr().err and workspace.files() == before
    assert workspace.run(numbered("xy"), "--resume", "--prune", file="other.jsonl") == 0
    assert [record["prompt"] for record in workspace.manifest()] == ["x", "y"]
    assert len(audio(workspace)) == 2


def test_a_file_of_the_same_name_in_another_folder_is_another_file(workspace):
    (workspace.path / "de").mkdir()
    workspace.resume([{"id": 1, "prompt": "Yes"}])
    before = workspace.files()
    assert workspace.run([{"id": 1, "prompt": "Ja"}], "--resume", file="de/prompts.jsonl") == 2
    assert workspace.files() == before


def test_lines_that_repeat_a_text_in_other_voices_each_keep_their_own_result(workspace):
    def num_made(voices, *flags):
        return len(workspace.resume([{"prompt": "a", "voice": v} for v in voices.split()], *flags))

    num_made("one two three")
    one, two, three = (audio(workspace)[f"output_{n}.wav"] for n in range(3))
    assert num_made("three two") == 0
    assert [audio(workspace)[f"output_{n}.wav"] for n in range(2)] == [three, two]
    seeds = [record["seed"] for record in workspace.manifest()]
    assert num_made("new three two", "--speed=2") == 3
    assert num_made("new three edited", "--speed=2") == 1
    assert [record["seed"] for record in workspace.manifest()[1:]] == seeds
    assert len(audio(workspace)) == 4
    assert num_made("one") == 0 and audio(workspace)["output_0.wav"] == one


def test_a_failed_remake_is_forgotten_once_the_old_take_is_wanted_again(workspace):
    workspace.resume(["a"])
    before = workspace.files()
    workspace.failing = {"a"}
    assert workspace.run(["a"], "--resume", "--speed=2") == 1
    assert workspace.resume(["a"]) == [] and workspace.files() == before


def test_the_only_prompt_of_a_file_may_be_edited_if_it_has_an_id(workspace):
    workspace.resume([{"id": "a", "prompt": "old"}])
    assert workspace.resume([{"id": "a", "prompt": "new"}]) == ["new"]


def test_a_remade_take_keeps_its_seed_unless_another_is_asked_for(workspace):
    def seed_after(*flags):
        assert workspace.run(["a"], *flags) == 0
        return workspace.manifest()[0]["seed"]

    first = seed_after()
    assert seed_after("--resume", "--speed=2") == first
    assert seed_after("--resume", "--seed=5") == 5
    assert seed_after("--resume") == 5 and workspace.made == []
    assert seed_after("--overwrite") not in (5, first)


def test_captions_come_and_stay_without_a_new_take(workspace):
    workspace.resume(["a"])
    before = audio(workspace)
    for flags in (["--captions=srt"], [], ["--captions=vtt"], ["--chat", "--verbatim"]):
        assert workspace.resume(["a"], *flags) == []
    assert audio(workspace) == before
    assert "00:00:00,250 --> 00:00:00,750\na\n" in (workspace.out / "output_0.srt").read_text()
    assert workspace.resume(["a"], "--speed=2") == ["a"]
    assert {"output_0.srt", "output_0.vtt"} <= workspace.files().keys()


def test_asking_for_text_alone_keeps_the_audio(workspace):
    workspace.resume(["a"], "--chat")
    assert workspace.resume(["a"], "--chat", "--modalities=text") == []
    assert "output_0.wav" in audio(workspace)


def test_overwrite_removes_old_results_and_nothing_else(workspace, capsys):
    workspace.resume(list("ab"))
    (workspace.out / "notes.txt").touch()
    (workspace.out / "00001.txt").write_text("my corrections")
    assert workspace.run(["a"], "--overwrite") == 0
    said = capsys.readouterr().err
    assert "1 result will be replaced" in said and "1 result of prompts that are not in" in said
    assert workspace.files().keys() == {
        "00000.txt",
        "output_0.wav",
        "00001.txt",
        "notes.txt",
        *LISTS,
    }


def test_a_run_that_makes_nothing_loses_nothing(workspace):
    workspace.resume(["a"])
    before = workspace.files()
    workspace.interrupt_at = "b"
    assert workspace.run(["b"], "--overwrite") == 130
    assert workspace.files() == before


def test_a_folder_with_results_needs_a_flag(workspace, capsys):
    workspace.resume(["a"])
    assert workspace.run(["a"]) == 2
    assert "Add --resume to keep" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--resume"], ["--overwrite"], ["--prune"]])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("intro.wav", "mine"),
        ("intro.txt", "mine"),
        ("manifest.jsonl", '{"audio_filepath": "mine.wav"}\n'),
        ("manifest.jsonl", "mine"),
        ("manifest.retired.jsonl", "mine\n"),
    ],
)
def test_a_users_own_file_stops_the_run_and_stays(workspace, capsys, flags, name, content):
    workspace.out.mkdir()
    (workspace.out / name).write_text(content)
    assert workspace.run(with_ids(["intro"]), *flags) == 2
    said = capsys.readouterr().err
    assert name in said and "--resume" not in said and "--overwrite" not in said
    assert workspace.files() == {name: content.encode()} and workspace.made == []


@pytest.mark.parametrize("name", ["a.wav", "a.txt", "a.srt"])
def test_an_edited_result_is_kept_and_never_replaced(workspace, capsys, name):
    workspace.resume(with_ids("a"), "--captions=srt")
    edited = b"edited " + (workspace.out / name).read_bytes()[:-9]
    (workspace.out / name).write_bytes(edited)
    assert workspace.resume(with_ids("a"), "--captions=srt") == []
    assert workspace.run(with_ids("a"), "--resume", "--speed=2") == 2
    assert f"{name}, which has been edited" in capsys.readouterr().err
    assert workspace.files()[name] == edited


def test_a_manifest_cannot_name_a_file_outside_its_folder(workspace):
    workspace.resume(["a"])
    (record,) = workspace.manifest()
    (workspace.path / "outside").write_bytes(workspace.files()["output_0.wav"])
    record["files"] = ["../outside"]
    record["checksums"] = {"../outside": record["checksums"]["output_0.wav"]}
    (workspace.out / "manifest.jsonl").write_text(json.dumps(record) + "\n")
    assert workspace.run(["b"], "--overwrite") == 2
    assert (workspace.path / "outside").exists()


def test_two_runs_cannot_share_a_folder(workspace, capsys):
    with closing(ResultStore(workspace.out)):
        assert workspace.run(["a"], "--resume") == 2
    assert "another run" in capsys.readouterr().err


@pytest.mark.parametrize(("samples", "file"), [(24_000, "output_1.wav"), (1, "manifest.jsonl")])
def test_running_out_of_space_leaves_no_half_written_file(workspace, capsys, samples, file):
    workspace.resume(["a"])
    before = workspace.files()
    workspace.samples = samples
    with files_no_larger_than(len(before["manifest.jsonl"]) + 50):
        assert workspace.run(["a", "b"], "--resume") == 1
    assert f"{file}: File too large. Free some space" in capsys.readouterr().err
    assert workspace.files() == before
