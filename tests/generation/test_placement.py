"""Where a stage runs and in what precision, on GPUs that are faked."""

import json
import os
import re
from unittest import mock

import pytest
import torch

from omni_serve.config.schema import Stage
from omni_serve.errors import ConfigError
from omni_serve.generation import loader
from omni_serve.generation.torch import placement
from omni_serve.generation.torch.placement import Placement
from omni_serve.loading import hub
from omni_serve.models.causal_lm.engine import CausalLM
from tests.loading.mock_hub import mock_hub
from tests.models.driving import build

AUTO = Stage(engine="x")


def fake_gpus(monkeypatch, gib=24, count=1, capability=(8, 6), available=True, cuda="13.0"):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in {
        "is_available": available,
        "device_count": count,
        "get_device_capability": capability,
        "get_device_name": "Some Card",
        "get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"],
        "mem_get_info": (gib << 30, gib << 30),
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=value))


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(line, status=0):
        path = tmp_path / "nvidia-smi"
        path.write_text(f"#!/bin/sh\necho '{line}'\nexit {status}\n")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    placement._warn_once.cache_clear()
    return install


@pytest.mark.parametrize(
    ("capability", "float16_is_safe", "dtype"),
    [((7, 5), False, "float32"), ((7, 5), True, "float16"), ((8, 0), True, "bfloat16")],
)
def test_auto_is_float16_only_where_that_is_safe(monkeypatch, capability, float16_is_safe, dtype):
    fake_gpus(monkeypatch, capability=capability)
    assert Placement.of(AUTO, float16_is_safe).dtype_name == dtype


@pytest.mark.parametrize(
    ("gpu", "answer", "cause"),
    [
        ({}, ("Some Card, 550.54.15",), "Some Card has driver 550.54.15.* needs driver 580"),
        ({"cuda": "12.8"}, ("Some Card, 470.2",), "Some Card has driver 470.2.* needs driver 525"),
        ({"cuda": None}, ("Some Card, 580.1",), "without CUDA, so it cannot use the Some Card"),
        ({}, ("Some Card, 580.1",), "cannot use the Some Card with driver 580.1"),
        ({}, ("Driver/library version mismatch", 18), "version mismatch"),
        (
            {"available": True, "capability": (6, 1)},
            ("",),
            "Some Card has compute capability 6.1.* needs 7.5",
        ),
    ],
)
def test_a_card_that_torch_cannot_use_is_named(monkeypatch, nvidia_smi, caplog, gpu, answer, cause):
    fake_gpus(monkeypatch, **{"available": False, **gpu})
    nvidia_smi(*answer)
    assert loader.runs_on_cpu(AUTO) and Placement.of(AUTO).devices == (torch.device("cpu"),)
    (warning,) = caplog.messages
    assert re.search(f"runs on the CPU, because .*{cause}", warning)
    with pytest.raises(ConfigError, match=cause):
        Placement.of(Stage(engine="x", devices="0"))


def test_a_card_that_the_user_has_hidden_draws_no_warning(monkeypatch, nvidia_smi, caplog):
    fake_gpus(monkeypatch, available=False)
    nvidia_smi("Some Card, 580.1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert loader.runs_on_cpu(AUTO) and not caplog.messages


def test_loading_asks_for_no_kernels_from_the_hub():
    model = mock.Mock(**{"from_pretrained.return_value": (mock.Mock(), {"missing_keys": []})})
    Placement((torch.device("cpu"),), torch.float32).load(model, "folder")
    assert model.from_pretrained.call_args.kwargs["use_kernels"] is False


def test_a_thinker_that_cannot_fit_is_refused_before_its_download(
    monkeypatch, nvidia_smi, tmp_path
):
    fake_gpus(monkeypatch, gib=16, capability=(7, 5))
    nvidia_smi("Some Card, 580.1")
    seven_billion = json.dumps({"model_type": "llama"}).encode()
    with mock_hub(tmp_path, monkeypatch) as server:
        server.publish({"config.json": seven_billion, "model.safetensors": b"large"})
        advice = r"25\.1 GiB in float32.* 16\.0 GiB.* fit with dtype: bfloat16.* up to 3\.7 billion"
        with pytest.raises(ConfigError, match=advice):
            build(CausalLM, "some/model", dtype="auto")
    assert not any("safetensors" in path for path in server.asked)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("Tried to allocate"), RuntimeError("CUDA error: out of memory")],
)
def test_a_full_device_is_not_blamed_on_the_files(error):
    with pytest.raises(ConfigError, match="not enough memory") as refusal, hub.reading("folder"):
        raise error
    assert "damaged" not in str(refusal.value)
