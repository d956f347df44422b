"""What a folder lists for `audiofolder`, and what --resume makes again. No stage runs here."""

import json
import os
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from omni_serve import AsyncOmni
from omni_serve.audio.decode import decode_audio
from omni_serve.batch import own_code
from omni_serve.batch.folder import Folder
from omni_serve.batch.plan import plan
from omni_serve.batch.prompts import Prompt, read_prompts
from omni_serve.batch.settings import FORMATS, Settings
from omni_serve.batch.spoken import as_spoken
from omni_serve.pipeline.layers import shipped_names
from omni_serve.pipeline.loader import load, load_pipeline
from omni_serve.types.results import Result
from omni_serve.voices.request import VoiceRequest

READING = Settings(("audio", "text"), verbatim=True)
DEFAULT = load_pipeline()


def saying(**pronunciations):
    return load_pipeline(overrides={"talker.input.processor_args.pronunciations": pronunciations})


def fill(path, prompts, pipeline=DEFAULT, settings=READING, replies=None, earlier=lambda: None):
    """Resume, and return the prompts that had to be made."""
    prompts = [Prompt(n, {"prompt": p}) if isinstance(p, str) else p for n, p in enumerate(prompts)]
    tasks = plan(prompts, settings, pipeline, earlier)
    with closing(Folder(path, tasks, settings, "resume")) as folder:
        todo = [task for task in tasks if not folder.has(task)]
        folder.begin()
        for task in todo:
            text = (replies or {}).get(task.prompt.content, task.prompt.content)
            audio = np.full(24_000, 0.1, np.float32)
            folder.save(task, Result(text, "", [], [], audio, [], [], "stop", 1, "v", 0), text)
    return [task.prompt.content for task in todo]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def as_earlier(path, fingerprints=None):
    """Make its manifest one that knows neither pronunciations nor a user's code."""
    later = {"spoken_text", "pronunciations", "bytes", "speed"}
    records = [{k: r[k] for k in r.keys() - later} for r in lines(path / "manifest.jsonl")]
    for record, fingerprint in zip(records, fingerprints or (), strict=False):
        record["fingerprint"] = fingerprint
    (path / "manifest.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_written_kept_and_made_again_when_cut(tmp_path, format):
    settings, file = replace(READING, format=format, sample_rate=16_000), f"output_0.{format}"
    fill(tmp_path, ["a"], settings=settings)
    assert 1 <= len(decode_audio((tmp_path / file).read_bytes(), 24_000, 9)) / 24_000 < 1.2
    assert fill(tmp_path, ["a"], settings=settings) == []
    os.truncate(tmp_path / file, (tmp_path / file).stat().st_size - 1)
    assert fill(tmp_path, ["a"], settings=settings) == ["a"]
    assert fill(tmp_path, ["a"]) == ["a"]
    assert [path.name for path in tmp_path.glob("output_*")] == ["output_0.wav"]


def test_each_column_has_one_type_and_a_name_of_its_own(tmp_path):
    columns = {
        "mixed": [1, "a", True],
        "numbers": [1, 2.5, float("nan")],
        "huge": [1, 2**70, None],
        "tags": [["a"], [], None],
        "nested": [{"a": 1}, [1], None],
        "audio": "abc",
        "audio_": "def",
        "old_file_name": "ghi",
    }
    own = [{key: values[n] for key, values in columns.items()} for n in range(3)]
    fill(tmp_path, [Prompt(n, {"prompt": "a"}, columns=own[n]) for n in range(3)])
    rows = lines(tmp_path / "metadata.jsonl")
    assert {key: [row[key] for row in rows] for key in list(rows[0])[8:]} == {
        "mixed": ["1", "a", "true"],
        "numbers": [1.0, 2.5, None],
        "huge": ["1", str(2**70), None],
        "tags": [["a"], [], None],
        "nested": ['{"a": 1}', "[1]", None],
        "audio_": list("abc"),
        "audio__": list("def"),
        "old_file_name_": list("ghi"),
    }


def test_a_change_of_an_own_column_changes_only_the_lists(tmp_path):
    fill(tmp_path, [Prompt(0, {"prompt": "a"}, columns={"x": 1})])
    assert fill(tmp_path, [Prompt(0, {"prompt": "a"}, columns={"y": 2})]) == []
    (row,) = lines(tmp_path / "metadata.jsonl")
    assert row["y"] == 2 and "x" not in row


def test_names_that_would_be_taken_for_splits_get_a_folder_of_links(tmp_path):
    prompts = [Prompt(n, {"prompt": id}, id) for n, id in enumerate(["contest", "test_1"])]
    fill(tmp_path, prompts)
    links = tmp_path / "audiofolder-train"
    files = [links / row["file_name"] for row in lines(links / "metadata.jsonl")]
    assert [file.resolve() for file in files] == [tmp_path / "contest.wav", tmp_path / "test_1.wav"]
    fill(tmp_path, prompts[:1])
    assert not links.exists()


def test_a_users_own_list_is_left_alone(tmp_path, caplog):
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "a.wav"}\n')
    fill(tmp_path, ["a"])
    assert lines(tmp_path / "metadata.jsonl") == [{"file_name": "a.wav"}]
    assert "left as it is" in caplog.text


@pytest.mark.parametrize(
    ("voice", "rewrites", "spoken"),
    [(None, True, "sequel two"), ("de_DE-thorsten-low", True, "sequel 2"), (None, False, "SQL 2")],
)
def test_the_words_as_spoken_follow_the_voices_language(voice, rewrites, spoken):
    settings, omni = replace(READING, spoken_form=rewrites), AsyncOmni(saying(SQL="sequel"))
    assert as_spoken("SQL 2", VoiceRequest(name=voice), {}, settings, omni) == spoken


def test_a_prompts_own_pronunciations_are_spoken_and_direction_is_not(tmp_path):
    (tmp_path / "p.tsv").write_text('text\tpronunciations\nSQL [pause:1s] it\t{"SQL": "squeal"}')
    (prompt,), omni = read_prompts(tmp_path / "p.tsv"), AsyncOmni(saying(SQL="sequel"))
    spoken = as_spoken(prompt.content, VoiceRequest(), prompt.body["pronunciations"], READING, omni)
    assert spoken == "squeal it"


def test_a_pronunciation_remakes_only_what_holds_it(tmp_path):
    texts = ["Use **SQL**.", "SQLite, or [this](http://a.b/SQL).", "In New  York.", "Nginx"]
    fill(tmp_path, texts)
    assert fill(tmp_path, texts, saying(SQL="sequel")) == texts[:1]
    more = {"New York": "the city", "nginx": "engine x"}
    assert fill(tmp_path, texts, saying(SQL="sequel", **more)) == texts[2:]
    assert fill(tmp_path, texts, saying(SQL="/ˈsiːkwəl/", **more)) == texts[:1]
    assert fill(tmp_path, texts, saying(**more)) == texts[:1]
    assert fill(tmp_path, texts) == texts[2:]


def test_of_a_thinker_it_is_the_reply_that_holds_it(tmp_path):
    job = {"settings": replace(READING, verbatim=False), "replies": {"SQL?": "No.", "Hm?": "SQL."}}
    fill(tmp_path, ["SQL?", "Hm?"], **job)
    assert fill(tmp_path, ["SQL?", "Hm?"], saying(SQL="sequel"), **job) == ["Hm?"]


@pytest.mark.parametrize(
    "fingerprints",
    [["c435b6d2eff9a0f3", "685380a4f69683df"], ["2-8aa4618c3386aac2", "2-ae2538cf4f62e405"]],
    ids=["1", "2"],
)
def test_an_earlier_releases_results_are_kept_and_then_judged_exactly(tmp_path, fingerprints):
    """They are of `pronunciations: {SQL: sequel}`."""

    def resume(**said):
        overrides = {"talker.input.processor_args.pronunciations": said}
        earlier = lambda: load("default", overrides=overrides, format_1=True).pipeline  # noqa: E731
        return fill(tmp_path, ["SQL", "Nginx"], saying(**said), earlier=earlier)

    fill(tmp_path, ["SQL", "Nginx"])
    as_earlier(tmp_path, fingerprints)
    assert resume(SQL="sequel") == []
    assert resume(SQL="sequel", nginx="engine x") == ["Nginx"]


def test_a_first_pronunciation_spares_a_released_folders_other_results(tmp_path):
    released = Path(__file__).parents[1] / "released"
    folder = shutil.copytree(released / "results", tmp_path / "results")
    overrides = {"talker.input.processor_args.pronunciations": {"hi": "hello"}}
    earlier = lambda: load("default", overrides=overrides, format_1=True).pipeline  # noqa: E731
    prompts, settings = read_prompts(released / "prompts.jsonl"), replace(READING, captions="srt")
    assert fill(folder, prompts, saying(hi="hello"), settings, earlier=earlier) == ["Hi."]


def test_the_pipeline_is_loaded_again_only_for_a_result_of_format_1(tmp_path):
    fill(tmp_path, ["a", "b"])
    as_earlier(tmp_path)
    assert fill(tmp_path, ["a", "c"], earlier=pytest.fail) == ["c"]


@pytest.mark.parametrize("where", ["mine/own_reader.py", "mine.own_reader"])
def test_a_change_to_ones_own_code_remakes_what_it_made(tmp_path, monkeypatch, where):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (code := tmp_path / "mine").mkdir()
    for name in ("helper", "unrelated"):
        (code / f"{name}.py").write_text("GAIN = 1")
    source = "from stage_processors.cascade import thinker2talker as read\n"
    (code / "own_reader.py").write_text(f"{source}def later():\n    from mine import helper\n")
    pipeline = load_pipeline(overrides={"talker.input.processor": f"{where}:read"})
    silent = replace(READING, verbatim=False, modalities=("text",))

    def remade_after_changing(name):
        with (code / f"{name}.py").open("a") as file:
            file.write("\nMORE = 1")
        made = (
            fill(tmp_path / "out", ["a"], pipeline),
            fill(tmp_path / "text", ["b"], pipeline, silent),
        )
        return [*made[0], *made[1]]

    assert remade_after_changing("unrelated") == ["a", "b"]
    assert remade_after_changing("unrelated") == []
    assert remade_after_changing("own_reader") == ["a"]
    assert remade_after_changing("helper") == ["a"]


def test_an_upgrade_of_our_own_code_remakes_nothing():
    stages = [stage for name in shipped_names() for stage in load_pipeline(name).stages.values()]
    assert own_code.digests(stages) == []
