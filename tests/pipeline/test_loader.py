import shutil
from pathlib import Path

import pytest

from omni_serve.errors import ConfigError
from omni_serve.pipeline.layers import shipped_names
from omni_serve.pipeline.loader import load, load_pipeline

BASE = """\
stages:
  vocoder:
    engine: tiny.py:Singer
    input: {from: talker}
    output: audio
  thinker:
    engine: tiny.py:Writer
    max_batch_size: 8
    sampling: {temperature: 0.5, stop: [a, b]}
    output: text
  talker:
    engine: tiny.py:Reader
    input:
      from: thinker
      processor: tiny.py:cut
"""


@pytest.fixture
def base(tmp_path):
    shutil.copy(Path(__file__).with_name("tiny.py"), tmp_path)
    (tmp_path / "base.yaml").write_text(BASE)
    return tmp_path / "base.yaml"


def child(base, text):
    path = base.parent / "below" / "child.yaml"
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"extends: ../base.yaml\n{text}\n")
    return path


@pytest.mark.parametrize("name", shipped_names())
def test_every_shipped_pipeline_loads(name):
    assert "audio" in {stage.output for stage in load_pipeline(name).stages.values()}


def test_stages_come_in_flow_order_with_models_resolved(base):
    models = [(name, stage.model) for name, stage in load_pipeline(base).stages.items()]
    assert models == [("thinker", "tiny/writer"), ("talker", "tiny/writer"), ("vocoder", None)]


def test_extends_merges_mappings_and_replaces_lists(base):
    path = child(base, "stages: {thinker: {sampling: {stop: [c], top_p: 1e-3}}}")
    loaded = load(path)
    sampling = loaded.pipeline.stages["thinker"].sampling
    assert (sampling.temperature, sampling.stop, sampling.top_p) == (0.5, ["c"], 0.001)
    assert loaded.files == [path, base]


def test_the_flag_beats_the_file(base):
    pipeline = load_pipeline(base, overrides={"thinker.max_batch_size": 2, "voice": "ann"})
    assert (pipeline.stages["thinker"].max_batch_size, pipeline.voice) == (2, "ann")


def test_null_removes_but_a_blank_keeps(base):
    text = (
        "stages:\n  talker: null\n  vocoder: null\n  thinker:\n    sampling:\n    max_batch_size: ~"
    )
    stages = load_pipeline(child(base, text)).stages
    assert list(stages) == ["thinker"]
    assert stages["thinker"].sampling.temperature == 0.5


def test_the_later_layer_names_the_model(base):
    def thinker(text, **options):
        return load_pipeline(child(base, text), **options).stages["thinker"].model

    assert thinker("stages: {thinker: {model: a/own}}", model="a/flag") == "a/flag"
    assert thinker("model: a/top", overrides={"thinker.model": "a/set"}) == "a/set"
    with pytest.raises(ConfigError, match="Keep one"):
        thinker("model: a/top\nstages: {thinker: {model: a/own}}")


def test_paths_are_relative_to_the_file_that_names_them(base):
    path = child(base, "model: weights\nvoices: {a: a.onnx, b: b.onnx, c: weights, d: null}")
    (path.parent / "weights").mkdir()
    (path.parent / "a.onnx").touch()
    pipeline = load_pipeline(path)
    assert pipeline.stages["talker"].model == str(path.parent / "weights")
    assert pipeline.stages["talker"].input.processor == f"{base.parent / 'tiny.py'}:cut"
    a = str(path.parent / "a.onnx")
    assert pipeline.voices == {"a": a, "b": "b.onnx", "c": "weights", "d": None}


def test_a_local_folder_does_not_capture_the_name_of_a_remote_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "qwen3").mkdir()
    for how in ({"model": "qwen3"}, {"overrides": {"thinker.model": "qwen3"}}):
        assert load_pipeline("remote", **how).stages["thinker"].model == "qwen3"
        assert load_pipeline("default", **how).stages["thinker"].model == str(tmp_path / "qwen3")


def test_an_argument_is_a_path_only_if_it_says_so(base):
    def vocabulary(value):
        path = child(base, f"stages: {{thinker: {{engine_args: {{vocabulary: {value}}}}}}}")
        return load_pipeline(path).stages["thinker"].engine_args["vocabulary"]

    assert vocabulary("../tiny.py") == str(base.parent / "tiny.py")
    assert vocabulary("child.yaml") == "child.yaml"


def test_a_speech_only_pipeline_feeds_its_processor_the_text(base):
    overrides = {"thinker": None, "talker.input.from": None}
    assert load_pipeline(base, model="a/b", overrides=overrides).stages["talker"].model == "a/b"


def test_declared_fields_follow_the_configuration(base):
    base.write_text(BASE.replace(":cut", ":project"))
    pipeline = load_pipeline(base, overrides={"thinker.engine_args.hidden": True})
    assert pipeline.stages["talker"].input.processor.endswith(":project")


@pytest.mark.parametrize(
    ("old", "new", "line", "says"),
    [
        ("max_batch_size", "max_batchsize", 8, "Did you mean 'max_batch_size'?"),
        ("max_batch_size", "max_tokens", 8, "belongs under 'sampling'"),
        ("temperature", "replicas", 9, "belongs beside 'sampling'"),
        ("temperature", "temprature", 9, "Did you mean 'temperature'?"),
        ("    output: text", "    max_batch_size: 2", 10, "duplicate key 'max_batch_size'"),
        ("size: 8", "size: eight", 8, "should be a valid integer, not 'eight'"),
        ("size: 8", "size: 0", 8, "greater than or equal to 1"),
        ("output: text", "output: txt", 10, "Did you mean 'text'?"),
        ("from: thinker", "from: thinkr", 14, "Did you mean 'thinker'?"),
        ("from: thinker", "form: thinker", 14, "Did you mean 'from'?"),
        ("from: thinker", "from: vocoder", 4, "cycle: vocoder -> talker -> vocoder"),
        ("from: thinker", "from: null", 11, "only one stage gets the prompt"),
        ("output: audio", "output: text", 5, "only one stage may give text"),
        ("output: audio", "replicas: 1", 2, "leads to no output"),
        ("from: talker", "from: thinker", 11, "leads to no output"),
        (":Singer", ":Writer", 5, "needs the field 'audio'"),
        (":cut", ":project", 15, "'hidden_states', which the stage thinker does not declare"),
        (":cut", ":misname", 12, "Did you mean 'texts'?"),
        (":cut", ":cutt", 15, "has no 'cutt'"),
        (":cut", ":cut\n      processor_args: {longst: 1}", 16, "Did you mean 'longest'?"),
        ("max_batch_size: 8", "engine_args: {hiden: true}", 8, "Did you mean 'hidden'?"),
        ("max_batch_size: 8", "max_batch_tokens: 8", 8, "does not use it"),
        (":Reader", ":Reader\n    dtype: int8", 13, "runs in auto, float32, not int8"),
        ("tiny.py:Writer", "transformer", 7, "Did you mean 'transformers'?"),
        ("    output: text", "\toutput: text", 10, "indented with spaces"),
        ("stages:", "extends: base.yaml\nstages:", 1, "cycle"),
        ("stages:", "extends: defualt\nstages:", 1, "Did you mean 'default'?"),
    ],
)
def test_a_mistake_is_refused_with_file_line_and_spelling(base, old, new, line, says):
    base.write_text(BASE.replace(old, new))
    with pytest.raises(ConfigError) as caught:
        load_pipeline(base)
    assert str(caught.value).startswith(f"{base}:{line}: ")
    assert says in str(caught.value)


@pytest.mark.parametrize(
    ("key", "says"), [("thinkr.replicas", "'thinker'"), ("thinker.replica", "'replicas'")]
)
def test_a_mistaken_override_names_the_flag(base, key, says):
    with pytest.raises(ConfigError, match=f"^--set {key}: .*Did you mean {says}"):
        load_pipeline(base, overrides={key: 1})
