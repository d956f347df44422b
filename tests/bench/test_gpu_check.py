import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np

from omni_serve.errors import ConfigError
from scripts import gpu_check


def test_every_check_passes_at_a_tiny_size_on_the_cpu(tmp_path):
    flags = ["--device", "cpu", "--tiny", "--json", tmp_path / "report.json"]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, gpu_check.__file__, *flags], env=offline, check=True)
    tables = json.loads((tmp_path / "report.json").read_text())["tables"]
    assert len(tables) == 2 * len(gpu_check.FAMILIES)
    for count, checks, figures in zip((5, 3), tables[::2], tables[1::2], strict=True):
        assert [row["cells"][1] for row in checks["rows"]] == ["passed"] * count
        assert "4 listening: stalls" in [row["cells"][0] for row in figures["rows"]]
    assert tables[-1]["rows"][-1]["cells"][0] == "10 requests a second: p95 first audio"


def test_a_failed_check_sets_the_exit_status(monkeypatch, capsys):
    def write(*_):
        raise ConfigError("no room")

    family = replace(gpu_check.FAMILIES["qwen3-omni"], write=write)
    monkeypatch.setitem(gpu_check.FAMILIES, "qwen3-omni", family)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert gpu_check.main(["--device", "cpu", "--family", "qwen3-omni"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_audio_that_differs_is_cut_short_or_is_silent_is_not_alike():
    sound = np.random.default_rng(0).normal(0, 0.1, 100)
    assert gpu_check.alike([sound + 1e-5], [sound]) == 1
    for wrong in (sound + 1e-3, sound[:-1], sound * np.nan):
        assert gpu_check.alike([wrong], [sound]) == 0
    assert gpu_check.alike([sound * 0], [sound * 0]) == 0
