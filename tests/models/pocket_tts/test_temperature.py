"""An unset temperature is the model's own, which is not the same as the schema's default of 1."""

import yaml

from omni_serve.batch.recipe import _stage_settings
from omni_serve.cli import main
from omni_serve.pipeline.loader import load_pipeline

KEY = "talker.sampling.temperature"


def test_a_saved_copy_of_the_pipeline_sets_it_only_if_the_user_did(capsys):
    def saved_sampling(*flags):
        assert main(["check", "--config", "pocket-tts", *flags]) == 0
        return yaml.safe_load(capsys.readouterr().out)["stages"]["talker"]["sampling"]

    assert "temperature" not in saved_sampling()
    assert saved_sampling(f"--set={KEY}=1")["temperature"] == 1


def test_a_result_records_whether_it_was_set():
    def recorded(overrides):
        talker = load_pipeline("pocket-tts", overrides=overrides).stages["talker"]
        return dict(_stage_settings(talker))["sampling.temperature"].value

    assert recorded({}) is None
    assert recorded({KEY: 1}) == 1
