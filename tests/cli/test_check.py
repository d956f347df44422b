import re
import subprocess
import sys

import pytest
import yaml

from omni_serve.cli import main
from omni_serve.config.schema import Pipeline
from omni_serve.engines import BUILT_IN
from omni_serve.engines.processor import declaration_of
from omni_serve.pipeline import plugins
from omni_serve.pipeline.layers import locate, shipped_names
from omni_serve.pipeline.reference import keys_of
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


def test_init_leaves_a_dangling_link_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "default.yaml").symlink_to(tmp_path / "unmounted/default.yaml")
    assert main(["init"]) == 2
    assert (tmp_path / "default.yaml").is_symlink()


OWN_ENGINE = '''
from pydantic import Field

from omni_serve.config.schema import Section
from tests.engines_for_tests import Writer


class Retry(Section):
    times: int = Field(2, description="How often to try.")


class Base(Section):
    url: str = ""
    """Where the model
    runs."""


class Own(Writer):
    class Args(Base):
        api_key: str = ""
        eos_token: str = "</s>"
        """What ends a reply."""
        retry: Retry | None = None
'''


@pytest.fixture
def own_engine(tmp_path):
    (tmp_path / "own.py").write_text(OWN_ENGINE)
    return ["--config", write_pipeline(tmp_path), f"--set=thinker.engine={tmp_path}/own.py:Own"]


def test_check_hides_secrets_and_says_which(own_engine, capsys):
    shown = check(
        capsys,
        *own_engine,
        "--set=thinker.env={HF_TOKEN: hunter2-a, TOKENIZERS_PARALLELISM: 'true'}",
        "--set=talker.env.HTTPS_PROXY=http://me:hunter2-b@proxy.invalid:3128",
        "--set=thinker.engine_args.url=https://model.invalid/v1?version=2&api-key=hunter2-c",
        "--set=thinker.engine_args.api_key=hunter2-d",
    )
    assert "hunter2" not in shown
    stages = yaml.safe_load(shown)["stages"]
    assert stages["thinker"]["env"] == {"TOKENIZERS_PARALLELISM": "true"}
    assert stages["talker"]["env"] == {"HTTPS_PROXY": "http://***@proxy.invalid:3128"}
    assert stages["thinker"]["engine_args"] == {
        "url": "https://model.invalid/v1?version=2&api-key=***",
        "eos_token": "</s>",
        "retry": None,
    }
    assert set(re.findall(r"^#   stages\.(\S+)$", shown, re.MULTILINE)) == {
        "thinker.env.HF_TOKEN",
        "talker.env.HTTPS_PROXY",
        "thinker.engine_args.url",
        "thinker.engine_args.api_key",
    }


@pytest.mark.parametrize("name", shipped_names())
def test_check_hides_nothing_of_a_shipped_pipeline(name, capsys):
    assert "are hidden" not in check(capsys, "--config", name)


def test_keys_lists_the_schema_and_the_arguments_of_the_chosen_engines(own_engine, capsys):
    shown = check(capsys, "--keys", *own_engine)
    for entry in [
        "\nextends (string; default null)\n    A shipped",
        "\nstages.NAME.engine (string; required)\n",
        "\nstages.NAME.input.from (string or null; default null)\n    The name of the stage",
        "\nlimits.max_requests (integer; default 512)\n",
        '\nlauncher ("local" or "ray"; default "local")\n',
        '\nstages.thinker.engine_args.url (string; default "")\n    Where the model runs.\n',
        'engine_args.eos_token (string; default "</s>")\n    What ends a reply.\n',
        "engine_args.retry.times (integer; default 2)\n    How often to try.\n",
        "split_words\n\nIt takes none.\n",
    ]:
        assert entry in shown


def test_every_key_that_we_ship_has_a_description():
    schemas = {"": Pipeline} | {f"{name}: ": plugins.load_engine(name).Args for name in BUILT_IN}
    for path in plugins.shipped("stage_processors").glob("*.py"):
        for name in re.findall(r"^def ([a-z]\w*)", path.read_text(), re.MULTILINE):
            processor = plugins.load_processor(f"stage_processors.{path.stem}:{name}")
            schemas[f"{path.stem}:{name}: "] = declaration_of(processor).args
    keys = [key for prefix, schema in schemas.items() for key in keys_of(schema, prefix)]
    assert any(key.path.endswith(": max_frames") for key in keys)
    assert [key.path for key in keys if not key.description] == []
