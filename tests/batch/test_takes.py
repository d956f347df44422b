"""Which takes `--verify` and `--redo` make and keep, and what `--dry-run` foresees."""

import io
import json

import pytest

from omni_serve.batch.takes import MAX_TAKES
from omni_serve.cli import main
from omni_serve.errors import StageError


def seeds(workspace):
    return [record["seed"] for record in workspace.manifest()]


def test_a_faulty_take_is_made_again_and_a_resume_keeps_its_seed(workspace):
    workspace.missing_words = {"b": [3, 0]}
    assert workspace.resume(["a", "b"], "--verify", "--seed=7") == ["a", "b", "b"]
    sound, remade = workspace.manifest()
    assert sound["seed"] == 7 and sound["verification"] == {"takes": 1, "faults": []}
    assert remade["seed"] != 7 and remade["verification"] == {"takes": 2, "faults": []}

    files = workspace.files()
    for flags in (["--verify", "--seed=7"], ["--seed=7"], []):
        assert workspace.resume(["a", "b"], *flags) == workspace.verified == []
    assert workspace.files() == files
    assert workspace.resume(["a", "b"], "--seed=7", "--speed=2") == ["a", "b"]
    assert seeds(workspace) == [7, remade["seed"]]
    assert workspace.resume(["a", "b"], "--seed=7", "--speed=2") == []
    assert workspace.resume(["a", "b"], "--seed=8", "--speed=2") == ["a", "b"]
    assert seeds(workspace) == [8, 8]


def test_the_best_of_a_bounded_number_is_kept_and_listed_with_its_time(workspace, capsys):
    workspace.samples = 40 * 24_000
    workspace.missing_words = {"c": [5, 3, 4, 3, 0]}
    flags = ["--verify", "--join=all.wav", "--seed=1"]
    assert workspace.resume(list("abc"), *flags).count("c") == MAX_TAKES
    listed = 'all.wav at 01:21: "word word word" is missing\n    in output_2: c\n'
    assert listed in capsys.readouterr().out
    best = workspace.files()["output_2.wav"]

    assert workspace.resume(list("abc"), *flags) == []
    assert listed in capsys.readouterr().out
    workspace.missing_words = {"c": [5, 0]}  # The same seeds again, up to the second take.
    assert workspace.run(list("abc"), "--overwrite", *flags) == 0
    assert workspace.files()["output_2.wav"] == best


def test_takes_made_without_verify_are_verified_and_not_made_again(workspace):
    workspace.resume(list("abc"), "--format=flac")
    before = workspace.files()
    (workspace.out / "00002.txt").write_text("My own notes, which no new take may replace.")
    workspace.missing_words = {"b": [3, 0], "c": [3, 0]}
    assert workspace.resume(list("abc"), "--format=flac", "--verify") == ["b"]
    after = workspace.files()
    same = [before[f"output_{n}.flac"] == after[f"output_{n}.flac"] for n in range(3)]
    assert same == [True, False, True]
    assert workspace.manifest()[2]["verification"]["faults"]


def test_a_stop_or_a_failure_while_verifying_loses_no_take(workspace):
    workspace.missing_words = {"a": [3, None]}
    assert workspace.run(["a"], "--verify") == 130
    first_take = workspace.files()["output_0.wav"]
    workspace.missing_words = {"a": [StageError("told to fail")]}
    assert workspace.run(["a"], "--verify", "--resume") == 1
    workspace.missing_words = {"a": [3]}
    workspace.failing = {"a"}
    assert workspace.resume(["a"], "--verify") == ["a"] * (MAX_TAKES - 1)
    assert workspace.files()["output_0.wav"] == first_take


def test_a_voice_that_draws_no_noise_is_tried_only_once_more(workspace, caplog):
    workspace.draws_noise = False
    workspace.missing_words = {"a": [3]}
    assert workspace.resume(["a"], "--verify") == ["a", "a"]
    workspace.resume(["a"], "--redo=a")
    assert "sounds the same with any seed" in caplog.text


def test_redo_takes_an_id_or_else_text_and_gives_a_new_take_each_time(workspace):
    prompts = [{"id": "1", "prompt": "It’s  Late."}, "Room 1.", "It's late again."]
    workspace.resume(prompts, "--seed=7")
    takes = {workspace.files()["1.wav"]}
    for _ in range(2):
        assert workspace.run(prompts, "--seed=7", "--redo=1") == 0
        assert workspace.made == ["It’s  Late."]
        takes.add(workspace.files()["1.wav"])
    assert len(takes) == 3
    assert workspace.resume(prompts, "--seed=7") == []
    assert workspace.resume(prompts, "--redo=it's late") == ["It’s  Late.", "It's late again."]
    assert workspace.resume(prompts, "--redo=output_1", "--redo=again") == prompts[1:]

    files = workspace.files()
    workspace.failing = {"Room 1."}
    assert workspace.run(prompts, "--redo=Room") == 1
    assert workspace.files()["output_1.wav"] == files["output_1.wav"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--redo=nowhere"], "no prompt of this run has that id or that text"),
        (["--redo= "], "no prompt of this run has that id or that text"),
        (["--redo=a", "--overwrite"], "Leave it or --redo out"),
        (["--verify", "--chat", "--modalities=text"], "--verify needs audio"),
        (["--output-wav=hello.WAV"], "omni-serve say -o hello.WAV"),
    ],
)
def test_what_cannot_be_meant_is_refused(workspace, capsys, flags, message):
    assert workspace.run(["a"], *flags) == 2
    assert message in capsys.readouterr().err
    assert workspace.made == [] and not (workspace.path / "hello.WAV").exists()


def test_an_existing_folder_with_an_audio_suffix_is_still_used(workspace):
    (workspace.path / "old.wav").mkdir()
    assert workspace.run(["a"], "--output-wav=old.wav") == 0


def test_a_dry_run_foresees_the_resume_and_writes_nothing(workspace, capsys):
    book = workspace.path / "book.md"
    book.write_text("# Road\n\n## Leaving\n\nOne.\n\n```\ncode\n```\n\n## Arriving\n\nTwo.\n\nSix.")
    flags = ["run", "--document=book.md", "--output-wav=out", "--join=book.mp3"]
    assert main([*flags, "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "2. Leaving (2 paragraphs)\n  3. Arriving (3 paragraphs)\nLeft out:\n  code" in printed
    assert "Would make 6 and keep 0" in printed
    assert list(workspace.path.iterdir()) == [book] and workspace.made == []

    assert main(flags) == 0
    book.write_text(book.read_text().replace("Two", "Three"))
    (workspace.out / ".left.omni-serve-partial").touch()
    files = workspace.files()
    workspace.made = []
    capsys.readouterr()
    assert main([*flags, "--dry-run", "--redo=Six"]) == 0
    *_, new, again, total = capsys.readouterr().out.splitlines()
    assert new.split()[::2] == ["new", "Three."] and again.split()[::2] == ["again", "Six."]
    assert total.startswith("Would make 2 and keep 4")
    assert workspace.files() == files and workspace.made == []
    assert main([*flags, f"--redo={again.split()[1]}"]) == 0
    assert workspace.made == ["Three.", "Six."]


@pytest.mark.parametrize(
    "data",
    [
        "Één\r\n\r\nTwee\r\n".encode("utf-16"),
        '{"text": "Één"}\n{"text": "Twee"}'.encode(),
        'id,text\r\na,"Één"\r\nb,Twee'.encode("utf-8-sig"),
        "Prompt;speed\nÉén;1,5\nTwee;".encode(),
        json.dumps([{"prompt": "Één"}, {"prompt": "Twee"}], indent=1).encode(),
    ],
)
def test_prompts_come_from_standard_input(workspace, monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert main(["run", "--txt-prompts", "-", "--verbatim"]) == 0
    assert workspace.made == ["Één", "Twee"]


def test_piped_sentences_with_commas_are_no_table(workspace, monkeypatch):
    lines = ["Call, text, or write.", "Sound, text, and pictures"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
    assert main(["run", "--txt-prompts", "-", "--verbatim"]) == 0
    assert workspace.made == lines


def test_standard_input_has_a_limit(workspace, monkeypatch, capsys):
    monkeypatch.setattr("omni_serve.batch.prompts._MAX_PIPED_BYTES", 10)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"yes\n" * 3)))
    assert main(["run", "--txt-prompts", "-", "--verbatim"]) == 2
    assert "standard input has more than" in capsys.readouterr().err
