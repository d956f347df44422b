import json

import pytest

from omni_serve.cli import main
from omni_serve.errors import ConfigError
from omni_serve.pipeline.loader import load_pipeline

THINKER = """\
stage_args:
  - stage_id: 0
    runtime: {devices: "0,1", max_batch_size: 3}
    engine_args:
      model_stage: thinker
      model_arch: Qwen2_5OmniForConditionalGeneration
      worker_cls: not_installed.Worker
      max_num_batched_tokens: 999
    final_output: true
    final_output_type: text
    default_sampling_params: {temperature: 0.25, top_k: -1, seed: 5, detokenize: True}
"""
STAGE_ARGS = f"""{THINKER}\
  - stage_id: 1
    runtime: {{devices: 1, max_batch_size: 2}}
    engine_args: {{model_stage: talker, worker_cls: not_installed.Worker, dtype: half}}
    engine_input_source: [0]
    custom_process_input_func: not_installed.thinker2talker
  - stage_id: 2
    engine_args: {{model_stage: code2wav, max_num_batched_tokens: 1000000}}
    engine_input_source: [1]
    final_output: true
    final_output_type: audio
    default_sampling_params: {{temperature: 0}}
"""
DEPLOY = """\
async_chunk: true
stages:
  - stage_id: 1
    max_num_seqs: 12
    devices: "2"
    input_connectors: {from_stage_0: shared}
    default_sampling_params: {temperature: 0.5, max_tokens: 77}
"""


def write(folder, text, name="theirs.yaml"):
    (folder / name).write_text(text)
    return folder / name


def checkpoint(folder, model_type):
    write(folder, json.dumps({"model_type": model_type}), "config.json")
    return str(folder)


def test_stage_args_carry_over_onto_our_engines(tmp_path, caplog):
    thinker, talker, vocoder = load_pipeline(write(tmp_path, STAGE_ARGS)).stages.values()
    ours = load_pipeline("qwen2.5-omni").stages
    assert (thinker.engine, talker.input) == (ours["thinker"].engine, ours["talker"].input)
    assert (thinker.devices, thinker.max_batch_size, thinker.max_batch_tokens) == ("0,1", 3, 999)
    sampling = thinker.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed) == (0.25, 0, 1, 5)
    assert (talker.devices, talker.max_batch_size, talker.dtype) == ("1", 2, "float16")
    assert vocoder == ours["vocoder"]
    (warning,) = caplog.messages
    for key in ("worker_cls", "detokenize", "custom_process_input_func", "vocoder's default_samp"):
        assert warning.count(key) == 1


def test_a_file_with_only_a_thinker_gives_only_text(tmp_path):
    assert list(load_pipeline(write(tmp_path, THINKER)).stages) == ["thinker"]


@pytest.mark.parametrize(
    ("model_type", "family"), [("qwen3_omni_moe", "qwen3-omni"), ("qwen2_5_omni", "qwen2.5-omni")]
)
def test_a_deploy_file_takes_its_family_from_the_checkpoint(tmp_path, model_type, family):
    model = checkpoint(tmp_path, model_type)
    stages = load_pipeline(write(tmp_path, DEPLOY, "qwen3_omni.yaml"), model=model).stages
    assert [(s.engine, s.model) for s in stages.values()] == [
        (f"{family}.{name}", model) for name in ("thinker", "talker", "vocoder")
    ]
    talker = stages["talker"]
    assert (talker.max_batch_size, talker.devices, talker.sampling.max_tokens) == (12, "2", 77)


def test_a_base_config_is_merged_by_stage_and_flags_still_win(tmp_path):
    write(tmp_path, DEPLOY, "base.yaml")
    text = "base_config: base.yaml\npipeline: qwen3_omni_moe\ndtype: float32\n"
    path = write(tmp_path, text + "stages: [{stage_id: 1, max_num_seqs: 4}]")
    stages = load_pipeline(path, overrides={"talker.devices": "cpu"}).stages
    talker = stages["talker"]
    assert (talker.max_batch_size, talker.devices, talker.sampling.temperature) == (4, "cpu", 0.5)
    assert {stage.dtype for stage in stages.values()} == {"float32"}


def test_check_prints_it_in_our_format(tmp_path, capsys):
    theirs = write(tmp_path, STAGE_ARGS)
    assert main(["check", "--stage-configs-path", str(theirs)]) == 0
    saved = write(tmp_path, capsys.readouterr().out, "ours.yaml")
    stage, again = (load_pipeline(path).stages["thinker"] for path in (theirs, saved))
    assert again.model_dump(exclude={"engine_args"}) == stage.model_dump(exclude={"engine_args"})


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (DEPLOY, "Add --model"),
        (STAGE_ARGS.replace("Qwen2_5Omni", "Other"), ":6: .*not for Other"),
        (STAGE_ARGS.replace("size: 3", "size: many"), ":3: thinker.max_batch_size"),
        (STAGE_ARGS.replace("source: [0]", "source: [7]"), ":15: talker needs one source"),
        (STAGE_ARGS.replace("stage_id: 1", "stage_id: 0"), ":12: .*of its own"),
        (STAGE_ARGS.replace("code2wav", "dit"), ":18: the stage 'dit'"),
        (STAGE_ARGS.replace("code2wav", "talker"), "two stages are the talker"),
        ("base_config: theirs.yaml", "leads back here"),
    ],
)
def test_a_mistake_is_refused_at_its_line_in_their_file(tmp_path, text, says):
    with pytest.raises(ConfigError, match=says):
        load_pipeline(write(tmp_path, text))


def test_a_second_model_among_the_stages_is_reported(tmp_path, caplog):
    text = STAGE_ARGS.replace("model_stage: thinker", "model_stage: thinker\n      model: a/one")
    path = write(tmp_path, text.replace("dtype: half", "model: b/two"))
    assert {stage.model for stage in load_pipeline(path).stages.values()} == {"a/one"}
    assert "model b/two is not used" in caplog.text
