"""What needs no vLLM. The engine itself is tested in tests/backends."""

import pytest

from omni_serve.errors import ConfigError
from omni_serve.generation.vllm.launch import set_visible_devices
from omni_serve.pipeline.loader import load_pipeline


@pytest.mark.parametrize(
    ("devices", "before", "after", "named"),
    [
        ("auto", None, None, []),
        ("auto", "2,3", "2,3", []),
        ("1", None, "1", [1]),
        ("cuda:1, 0,1", None, "1,0", [1, 0]),
        ("1,2", "4,GPU-ab,7", "GPU-ab,7", [1, 2]),
    ],
)
def test_vllm_sees_only_the_stages_devices(devices, before, after, named):
    environment = {} if before is None else {"CUDA_VISIBLE_DEVICES": before}
    assert set_visible_devices(devices, environment) == named
    assert environment.get("CUDA_VISIBLE_DEVICES") == after


@pytest.mark.parametrize(("devices", "visible"), [("1", "3"), ("0", ""), ("mps", "0")])
def test_a_device_that_is_not_there_is_refused(devices, visible):
    with pytest.raises(ConfigError, match="devices"):
        set_visible_devices(devices, {"CUDA_VISIBLE_DEVICES": visible})


def test_an_argument_that_the_stage_decides_is_refused_before_the_start():
    with pytest.raises(ConfigError, match="max_batch_size"):
        load_pipeline("qwen3-omni-vllm", overrides={"thinker.engine_args.max_num_seqs": 4})
