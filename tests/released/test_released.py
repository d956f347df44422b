"""What the first release offered and stored still works.

The files beside this one were copied from that release or written by it. Never regenerate them.
"""

import importlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from omni_serve import Omni
from omni_serve.cli import main
from tests.engines_for_tests import beeps, write_pipeline

HERE = Path(__file__).parent
PIPELINES = sorted(path.stem for path in (HERE / "pipelines").iterdir())
IMPORTS = {
    "omni_serve": "Omni AsyncOmni text",
    "omni_serve.config.schema": "Section Count",
    "omni_serve.engines": "Abilities Context Engine Job Output Setup processor",
    "omni_serve.errors": "OmniError ConfigError InvalidRequest StageError PayloadError "
    "Overloaded Unavailable",
    "omni_serve.payload": "Chunk Payload per_request per_token shared",
    "omni_serve.payload.tensors": "to_torch",
    "omni_serve.text": "spoken_form",
    "omni_serve.text.captions": "captions",
}


def checked(capsys, *flags):
    assert main(["check", *map(str, flags)]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def within(old, new):
    """`new`, less the keys that `old` does not have."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return {key: within(old[key], new[key]) for key in old if key in new}


@pytest.mark.parametrize("folder", ["pipelines", "checked"])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_saved_pipeline_means_what_it_meant(name, folder, capsys):
    then = yaml.safe_load((HERE / f"checked/{name}.yaml").read_text())
    saved = yaml.safe_load((HERE / folder / f"{name}.yaml").read_text())
    thinker = then["stages"]["thinker"]
    if "extends" in saved and thinker["sampling"]["max_tokens"] == 256:
        thinker["sampling"]["max_tokens"] = 4096  # The shipped limit, which it inherits, rose.
    assert within(then, checked(capsys, "--config", HERE / folder / f"{name}.yaml")) == then


@pytest.mark.parametrize("name", PIPELINES)
def test_a_shipped_pipeline_keeps_its_name_stages_and_voices(name, capsys):
    then = yaml.safe_load((HERE / f"checked/{name}.yaml").read_text())
    now = checked(capsys, "--config", name)
    assert list(now["stages"]) == list(then["stages"])
    assert now["voices"].items() >= then["voices"].items()


@pytest.mark.parametrize("module", IMPORTS)
def test_documented_names_are_where_they_were(module):
    found = importlib.import_module(module)
    assert [name for name in IMPORTS[module].split() if not hasattr(found, name)] == []


@pytest.mark.parametrize(
    ("command", "flags"), json.loads((HERE / "flags.json").read_text()).items()
)
def test_every_flag_is_still_taken(command, flags, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    listed = re.findall(r"^  (-\S.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    assert set(flags) <= set(re.split(r"[ ,]+", " ".join(listed)))


def test_an_engine_and_a_processor_written_for_it_still_run(tmp_path):
    radio = (HERE / "radio.yaml").read_text().replace("0.02", "0.0")
    (tmp_path / "radio.yaml").write_text(radio.replace("default", str(write_pipeline(tmp_path))))
    shutil.copy(HERE / "radio.py", tmp_path)
    with Omni(tmp_path / "radio.yaml") as omni:
        for verbatim in (False, True):
            (result,) = omni.generate(["here is the news"], verbatim=verbatim)
            expected = np.clip(3 * beeps("here is the news"), -0.5, 0.5)
            np.testing.assert_allclose(result.audio, expected, atol=1e-6)
