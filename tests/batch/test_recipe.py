"""Which changes make `--resume` make a result again, and what a manifest records for that."""

import json
import shutil
from pathlib import Path

import pytest

from omni_serve.batch import own_code
from omni_serve.cli import main
from omni_serve.pipeline.layers import shipped_names
from omni_serve.pipeline.loader import load_pipeline


def saying(**pronunciations):
    return f"--set=talker.input.processor_args.pronunciations={json.dumps(pronunciations)}"


@pytest.mark.parametrize(
    "flags",
    [
        "--seed=0",
        "--voice=echo",
        "--verbatim",
        "--no-spoken-form",
        "--format=flac",
        "--sample-rate=16000",
        "--speed=1.5",
        "--language=German",
        "--instructions=Sad.",
        "--model=other/model",
        "--set=thinker.sampling.max_tokens=3",
        "--set=thinker.sampling.top_k=3",
        "--set=thinker.system_prompt=null",
        "--set=thinker.env={A:1}",
        "--set=talker.input.processor_args.sentence_pause=1",
        "--config=kokoro",
    ],
)
def test_a_flag_that_changes_the_result_remakes_it(workspace, flags):
    workspace.resume(["a"], "--chat")
    before = workspace.manifest()[0]["fingerprint"]
    assert workspace.resume(["a"], "--chat", flags.replace(":", ": ")) == ["a"]
    assert workspace.manifest()[0]["fingerprint"] != before
    assert workspace.resume(["a"], "--chat", flags.replace(":", ": ")) == []


@pytest.mark.parametrize(
    "change",
    [{"prompt": "b"}, {"seed": 0}, {"speed": 1.5}, {"voice": "echo"}, {"json_schema": {}}],
)
def test_a_prompts_own_change_remakes_only_that_prompt(workspace, change):
    prompts = [{"id": "one", "prompt": "a"}, {"id": "two", "prompt": "c"}]
    workspace.resume(prompts, "--chat")
    prompts[0] |= change
    assert workspace.resume(prompts, "--chat") == [prompts[0]["prompt"]]


def test_other_media_remake_a_result(workspace, monkeypatch):
    monkeypatch.setattr("tests.batch.tones.ToneClient.prompts", {"image"})
    monkeypatch.setattr("omni_serve.batch.runner.with_media", lambda body, media: body)
    for content, made in [("1", ["a"]), ("1", []), ("2", ["a"])]:
        (workspace.path / "a.png").write_text(content)
        assert workspace.resume(["a"], "--chat", "--image-path=a.png") == made


@pytest.mark.parametrize(
    "flags",
    [
        "--set=thinker={max_batch_size: 1, replicas: 2, devices: cpu}",
        "--set=thinker.engine_args.cache_share=0.1",
        "--set=talker.input.processor_args.sentence_pause=0.25",
        "--set=voices.mine=en_GB-cori-high",
        "--voice=coral",
    ],
)
def test_what_changes_only_speed_or_names_remakes_nothing(workspace, flags):
    workspace.resume(["a"], "--chat")
    assert workspace.resume(["a"], "--chat", flags) == []


def test_a_result_follows_the_voice_behind_a_name_also_in_a_tag(workspace):
    prompts = [{"prompt": "a", "voice": "mine"}, "b [voice:Mine] c", "d"]
    workspace.resume(prompts, "--set=voices.mine=en_GB-cori-high")
    assert workspace.resume(prompts, "--set=voices.mine=en_US-john-medium") == ["a", prompts[1]]


def test_an_openai_name_follows_the_voices_that_may_stand_in_for_its_preset(workspace):
    flags = ["--config=qwen3-tts", "--voices-dir=voices", "--set=voice=./me.wav"]
    prompts = [{"prompt": name, "voice": name} for name in ("ash", "nova", "ann")]
    (workspace.path / "voices").mkdir()
    (workspace.path / "voices/ann.wav").write_text("Ann")
    for file, content, made in [
        ("me.wav", "one", ["ash", "nova", "ann"]),
        ("me.wav", "one", []),
        ("me.wav", "two", ["ash", "nova"]),
        ("voices/nova.wav", "one", ["nova"]),
        ("voices/nova.wav", "longer", ["nova"]),
    ]:
        (workspace.path / file).write_text(content)
        assert workspace.resume(prompts, *flags) == made


def test_an_openai_name_does_not_follow_a_default_that_is_a_preset(workspace):
    prompts = [{"prompt": "a", "voice": "ash"}]
    workspace.resume(prompts, "--config=qwen3-tts", "--set=voice=vivian")
    assert workspace.resume(prompts, "--config=qwen3-tts", "--set=voice=aiden") == []


def test_raising_a_limit_remakes_only_what_it_had_cut(workspace):
    workspace.cut = {"long"}
    workspace.resume(["short", "long"], "--chat", "--set=thinker.sampling.max_tokens=8")
    assert (
        workspace.resume(["short", "long"], "--chat", "--set=thinker.sampling.max_tokens=8") == []
    )
    assert workspace.resume(["short", "long"], "--chat") == ["long"]


def test_a_setting_that_a_later_release_adds_remakes_nothing_at_its_default(workspace):
    workspace.resume(["a"], "--chat")
    (record,) = workspace.manifest()
    assert record["recipe"]["stages"]["thinker"].pop("sampling.top_k") == 0
    record["recipe"]["stages"]["thinker"]["sampling.dropped_since"] = 1
    (workspace.out / "manifest.jsonl").write_text(json.dumps(record) + "\n")
    assert workspace.resume(["a"], "--chat") == []
    assert workspace.resume(["a"], "--chat", "--set=thinker.sampling.top_k=3") == ["a"]


def test_taking_the_last_stage_away_remakes_what_it_had_shaped(workspace):
    workspace.resume(["a"], f"--config={Path(__file__).parents[2] / 'examples/radio.yaml'}")
    assert workspace.resume(["a"]) == ["a"]


def test_taking_away_an_argument_that_is_passed_on_remakes_its_results(workspace):
    flags = ["--chat", "--config=vllm"]
    workspace.resume(["a"], *flags, "--set=thinker.engine_args.quantization=fp8")
    assert workspace.resume(["a"], *flags) == ["a"]
    assert workspace.resume(["a"], *flags) == []


def test_a_model_that_is_one_file_counts_whatever_its_suffix(workspace):
    for content, made in [("one", ["a"]), ("one", []), ("two", ["a"])]:
        (workspace.path / "model.nemo").write_text(content)
        assert workspace.resume(["a"], "--chat", "--model=./model.nemo") == made


def test_the_manifest_shows_no_secret_address_or_folder(workspace):
    (workspace.path / "me.onnx").touch()
    args = "{base_url: 'http://me:hush@127.0.0.1:1/v1', extra_body: {api_key: hush}}"
    flags = [f"--set=thinker.engine_args={args}", "--set=thinker.env={HF: hush}", "--model=m"]
    workspace.resume(["a"], "--chat", "--config=remote", "--set=voice=./me.onnx", *flags)
    recipe = json.dumps(workspace.manifest()[0]["recipe"])
    assert '"sampling.temperature": 0.7' in recipe and "me.onnx" in recipe
    assert not [word for word in ("hush", "127.0.0.1", str(workspace.path)) if word in recipe]


def test_local_weights_count_by_their_content(workspace):
    model = workspace.path / "model"
    model.mkdir()
    (model / "model.safetensors").write_text("one")
    assert workspace.resume(["a"], "--chat", "--model=./model") == ["a"]
    (model / "README.md").write_text("Notes.")
    shutil.copytree(model, workspace.path / "copy/model", copy_function=shutil.copy)
    assert workspace.resume(["a"], "--chat", "--model=./copy/model") == []
    (model / "model.safetensors").write_text("two")
    assert workspace.resume(["a"], "--chat", "--model=./model") == ["a"]


@pytest.mark.parametrize("flags", [["--voice=./voices/me.onnx"], ["--voice=me"]])
def test_only_the_voices_own_files_count_in_a_folder_of_voices(workspace, flags):
    flags = [*flags, "--set=talker.model=./voices"]
    (workspace.path / "voices").mkdir()
    for name, made in [("me.onnx", 1), ("me.onnx.json", 1), ("you.onnx", 0), ("me.onnx", 1)]:
        with (workspace.path / "voices" / name).open("a") as file:
            file.write("more")
        assert len(workspace.resume(["a"], *flags)) == made


def test_a_pronunciation_remakes_only_what_holds_it(workspace):
    texts = ["Use **SQL**.", "SQLite, or [this](http://a.b/SQL).", "In New  York.", "Nginx"]
    workspace.resume(texts)
    assert workspace.resume(texts, saying(SQL="sequel")) == texts[:1]
    assert workspace.manifest()[0]["pronunciations"] == {"talker": {"SQL": "sequel"}}
    more = {"New York": "the city", "nginx": "engine x"}
    assert workspace.resume(texts, saying(SQL="sequel", **more)) == texts[2:]
    assert workspace.resume(texts, saying(SQL="/ˈsiːkwəl/", **more)) == texts[:1]
    assert workspace.resume(texts, saying(**more)) == texts[:1]
    assert workspace.resume(texts) == texts[2:]


def test_of_a_thinker_it_is_the_reply_that_holds_a_pronunciation(workspace):
    workspace.replies = {"SQL?": "No.", "Hm?": "SQL."}
    workspace.resume(["SQL?", "Hm?"], "--chat")
    assert workspace.resume(["SQL?", "Hm?"], "--chat", saying(SQL="sequel")) == ["Hm?"]


@pytest.mark.parametrize("where", ["mine/own_reader.py", "mine.own_reader"])
def test_a_change_to_ones_own_code_remakes_what_it_made(workspace, monkeypatch, where):
    monkeypatch.syspath_prepend(workspace.path)
    code = workspace.path / "mine"
    code.mkdir()
    for name in ("helper", "unrelated"):
        (code / f"{name}.py").write_text("GAIN = 1")
    source = "from stage_processors.cascade import thinker2talker as read\n"
    (code / "own_reader.py").write_text(f"{source}def later():\n    from mine import helper\n")
    own = f"--set=talker.input.processor={where}:read"

    def remade_after_changing(name):
        with (code / f"{name}.py").open("a") as file:
            file.write("\nMORE = 1")
        text_only = ["--chat", "--modalities=text", "--output-wav=text"]
        return [*workspace.resume(["a"], own), *workspace.resume(["b"], own, *text_only)]

    assert remade_after_changing("unrelated") == ["a", "b"]
    assert remade_after_changing("unrelated") == []
    assert remade_after_changing("own_reader") == ["a"]
    assert remade_after_changing("helper") == ["a"]


def test_an_upgrade_of_our_own_code_remakes_nothing():
    stages = [stage for name in shipped_names() for stage in load_pipeline(name).stages.values()]
    assert own_code.digests(stages) == []


def test_a_paragraph_is_remade_when_the_voice_that_it_inherits_changes(workspace):
    for voice, num_made in [("echo", 3), ("echo", 0), ("nova", 2)]:
        (workspace.path / "book.txt").write_text(f"One.\n\n[voice:{voice}] Two.\n\nThree.")
        workspace.made = []
        assert main(["run", "--document=book.txt", "--resume"]) == 0
        assert len(workspace.made) == num_made
