import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from omni_serve.errors import ConfigError
from scripts import gpu_check
from scripts.gpu import released, talkers
from scripts.gpu.talkers import alike

NUM_CHECKS = {"qwen3-tts": 4, "thinker": 3, "whisper": 4, "qwen3-omni": 4}


@pytest.fixture
def main(monkeypatch):
    """The script sets these for its whole process."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    return lambda *flags: gpu_check.main(["--device", "cpu", "--tiny", *map(str, flags)])


def test_every_check_passes_at_a_tiny_size_on_the_cpu(tmp_path):
    flags = ["--device", "cpu", "--tiny", "--json", tmp_path / "report.json"]
    flags += [f"--only={name}" for name in NUM_CHECKS]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, gpu_check.__file__, *flags], env=offline, check=True)
    tables = json.loads((tmp_path / "report.json").read_text())["tables"]
    for count, checks in zip(NUM_CHECKS.values(), tables[::2], strict=True):
        assert [row["cells"][1] for row in checks["rows"]] == ["passed"] * count
    tts, _, _, omni = ({r["cells"][0]: r["cells"][2] for r in t["rows"]} for t in tables[1::2])
    assert "4 listening: stalls" in tts and "4 listening: stalls" in omni
    assert tts["10 requests a second: p95 first audio"].startswith("under 25 ms")
    assert omni["A question: first audio"] == "under 250 ms"


def test_a_failed_check_sets_the_exit_status_and_stops_no_other(main, monkeypatch, capsys):
    for name, error in {
        "qwen3-omni": ConfigError("no room"),
        "qwen3-tts": KeyError("gone"),
    }.items():

        def write(*_, error=error):
            raise error

        monkeypatch.setitem(talkers.FAMILIES, name, replace(talkers.FAMILIES[name], write=write))
    assert main("--only", "qwen3-omni", "--only", "qwen3-tts") == 1
    printed = capsys.readouterr().out
    assert "no room" in printed and "gone" in printed
    assert "FAILED: qwen3-omni, qwen3-tts" in printed


@pytest.mark.models
def test_whisper_passes_real_speech_and_fails_noise(main, tmp_path, monkeypatch, capsys):
    score = released._score

    def score_noise_too(trial, title, judge, clips):
        score(trial, title, judge, clips[:2])
        text, clip = clips[0]
        score(trial, "Noise", judge, [(text, np.random.default_rng(0).permutation(clip))])

    monkeypatch.setattr(released, "_score", score_noise_too)
    config = tmp_path / "piper.yaml"
    config.write_text("extends: default\nstages: {thinker: null, talker: {input: {from: null}}}")
    assert main("--config", config, "--whisper", "openai/whisper-base", "--output", tmp_path) == 1
    printed = capsys.readouterr().out
    assert "| Whisper hears the sentences | passed |" in printed
    assert printed.count("| FAILED |") == 1 and "| Noise | FAILED |" in printed
    assert len(list(tmp_path.glob("*.wav"))) == 4


def test_audio_that_differs_is_cut_short_or_is_silent_is_not_alike():
    sound = np.random.default_rng(0).normal(0, 0.1, 100)
    assert alike([sound + 1e-5], [sound]) == 1
    for wrong in (sound + 1e-3, sound[:-1], sound * np.nan):
        assert alike([wrong], [sound]) == 0
    assert alike([sound * 0], [sound * 0]) == 0


def test_a_device_is_spelt_as_both_torch_and_a_stage_take_it():
    names = [gpu_check.device_name(text) for text in ("cuda", "1", "cuda:2", "cpu")]
    assert names == ["cuda:0", "cuda:1", "cuda:2", "cpu"]
