"""The package on a simulated macOS: Linux, less the calls and folders that macOS lacks."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from omni_serve.kernels import processor
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.kernels.llama.config import DecoderConfig
from omni_serve.kernels.llama.kernel import LlamaKernel
from omni_serve.kernels.llama.weights import DecoderLayout
from tests.server.live import ROOT, serving

AS_MACOS = {"PYTHONPATH": f"{Path(__file__).parent}{os.pathsep}{ROOT}"}


def test_a_server_speaks_restarts_a_stage_and_leaves_none_behind():
    body = {"model": "tts-1", "voice": "alloy", "input": "Good morning.", "response_format": "pcm"}
    with (
        serving(env=AS_MACOS) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
    ):
        front = psutil.Process(server.process.pid)
        audio = client.post("/v1/audio/speech", json=body).raise_for_status().content
        for stage in front.children():
            stage.kill()
        assert audio and client.post("/v1/audio/speech", json=body).content == audio
        assert client.get("/metrics").is_success

        stages = front.children()
        front.kill()
        _, alive = psutil.wait_procs(stages, timeout=5)
        assert stages and all(stage.status() == "zombie" for stage in alive)
        assert "Traceback" not in server.log


def test_cores_memory_and_the_device_are_found_without_torch():
    code = """
import os, sys, psutil
from omni_serve.config.schema import Stage
from omni_serve.generation.loader import runs_on_cpu
from omni_serve.loading.cgroups import usable_memory
from omni_serve.runtime.cores import usable_cores
assert not hasattr(os, "sched_getaffinity") and not os.path.exists("/proc/self/cgroup")
assert usable_cores() == os.cpu_count()
assert usable_memory() == psutil.virtual_memory().total
assert runs_on_cpu(Stage(engine="x")) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | AS_MACOS, check=True)


@pytest.mark.parametrize("triple", ["arm64-apple-darwin24.0.0", "aarch64-apple-darwin24.0.0"])
def test_apples_processors_get_dot_products_without_asking_linux(triple, monkeypatch):
    monkeypatch.setattr(processor.llvm, "get_process_triple", lambda: triple)
    monkeypatch.delattr(processor, "_linux_reports_dot_product")
    assert Int8Target.host().dot_product == "dotprod"


def test_the_decoder_compiles_for_apples_processors():
    cpu = Int8Target("arm64-apple-darwin24.0.0", "apple-m1", ("+dotprod",))
    layout = DecoderLayout(DecoderConfig(96, 128, 2, 6, 2, 16, 256, 5e5, 1e-5), 1, 200, 0)
    mach_o_signature = b"\xcf\xfa\xed\xfe"
    assert cpu.compile(LlamaKernel(layout, cpu).source()).startswith(mach_o_signature)
