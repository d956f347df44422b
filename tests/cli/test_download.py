"""Downloads from a hub on this machine."""

import numpy as np
import pytest
import yaml

from omni_serve import Omni
from omni_serve.cli import main
from omni_serve.engines import Abilities, ChunkEngine
from omni_serve.loading import hub
from omni_serve.payload import per_request
from tests.loading.mock_hub import mock_hub


class Fetcher(ChunkEngine):
    """An outside engine that knows nothing of `download`. Its samples are its voice's file."""

    inputs = ("text",)
    outputs = {"audio": per_request(), "sample_rate": per_request()}

    def load(self):
        hub.fetch("some/model", self.setup.name)
        self.abilities = Abilities(voices=(f"{self.setup.name}-own",), open_voices=True)

    def load_voice(self, name):
        return float(hub.fetch("some/model", name).read_text())

    def process(self, payload, task):
        return {"audio": np.full(2400, task.voice, np.float32), "sample_rate": 24_000}


@pytest.fixture
def config(tmp_path):
    stage = {"engine": "tests.cli.test_download:Fetcher", "output": "audio"}
    pipeline = {
        "stages": {"a": stage, "b": stage},
        "tasks": {"speak": ["a", "b"]},
        "voices": {"guest": "b:guest"},
    }
    (tmp_path / "two.yaml").write_text(yaml.safe_dump(pipeline))
    return str(tmp_path / "two.yaml")


def test_what_is_missing_is_named_and_a_whole_download_needs_no_hub(
    config, tmp_path, monkeypatch, capsys
):
    with mock_hub(tmp_path / "cache", monkeypatch) as upstream:
        upstream.publish({"a": b"0"})
        assert main(["download", "--config", config]) == 1
        problems = capsys.readouterr().err
        assert "cannot get b of some/model" in problems and "voice a-own: cannot get" in problems

        upstream.publish({"b": b"0", "a-own": b"0.125", "b-own": b"0.25", "guest": b"0.5"})
        assert main(["download", "--config", config]) == 0
        upstream.asked.clear()
        with Omni(config) as omni:
            for voice, sample in {"a-own": 0.125, "b-own": 0.25, "guest": 0.5}.items():
                (result,) = omni.generate("Hi", verbatim=True, voice=voice)
                assert result.audio[0] == sample
        assert upstream.asked == []
