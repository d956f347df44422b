import subprocess
import sys

import pytest
import yaml

from omni_serve.cli import main
from omni_serve.pipeline.layers import locate, shipped_names
from tests.engines_for_tests import write_pipeline


def check(capsys, *flags):
    assert main(["check", *map(str, flags)]) == 0
    return capsys.readouterr().out


def test_check_shows_the_file_the_graph_and_the_winning_flag(tmp_path, capsys):
    path = write_pipeline(tmp_path)
    shown = check(capsys, "--config", path, "--set", "thinker.max_batch_size=2")
    assert f"# Read {path}\n" in shown and "talker -> vocoder -> (audio)" in shown
    assert yaml.safe_load(shown)["stages"]["thinker"]["max_batch_size"] == 2


@pytest.mark.parametrize("name", shipped_names())
def test_what_check_prints_can_be_saved_and_used(name, tmp_path, capsys):
    shown = check(capsys, "--config", name)
    (tmp_path / "saved.yaml").write_text(shown)
    again = check(capsys, "--config", tmp_path / "saved.yaml")
    assert again.splitlines()[1:] == shown.splitlines()[1:]


def test_checking_the_shipped_pipelines_imports_no_torch():
    code = (
        "import sys; from omni_serve.cli import main\n"
        "for name in sys.argv[1:]: assert main(['check', '--config', name]) == 0\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, *shipped_names()], check=True)


def test_init_copies_the_commented_file_and_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["init"]) == 0
    copy = tmp_path / "default.yaml"
    assert copy.read_text() == locate("default", tmp_path).read_text()
    copy.write_text("edited")
    assert main(["init", "default"]) == 2
    assert copy.read_text() == "edited"


@pytest.mark.parametrize(
    ("config", "voice"),
    [
        ("default", "./absent.onnx"),
        ("default", "./absent.wav"),
        ("default", "af_heart"),
        ("kokoro", "en_US-john-medium"),
        ("kokoro", "af_bella+af_typo"),
        ("full", "nobody"),
    ],
)
def test_an_impossible_voice_is_left_out_and_refused_as_the_default(config, voice, capsys, caplog):
    check(capsys, "--config", config)
    assert not caplog.text
    assert (
        "odd"
        not in check(capsys, "--config", config, "--set", f"voices.odd={voice}").split("stages:")[0]
    )
    named = voice.removeprefix("./").rpartition("+")[2]
    assert "odd left out" in caplog.text and named in caplog.text
    assert main(["check", "--config", config, "--set", f"voice={voice}"]) == 2
    assert named in capsys.readouterr().err


def test_an_outside_engine_loses_no_voice(tmp_path, capsys, caplog):
    check(capsys, "--config", write_pipeline(tmp_path), "--set=voice=a", "--set=voices.b=./c.onnx")
    assert not caplog.text
