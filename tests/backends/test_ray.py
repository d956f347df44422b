"""Real Ray: a cluster of our own, and two nodes in separate network namespaces."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.engines_for_tests import write_pipeline

ROOT = Path(__file__).parents[2]
RAY = str(Path(sys.executable).with_name("ray"))
HEAD, WORKER = "10.213.0.1", "10.213.0.2"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def scenario(name, *arguments):
    return sys.executable, "-m", "tests.backends.ray_scenarios", name, *map(str, arguments)


def test_a_local_cluster_restarts_stages_and_ends_with_the_front(tmp_path):
    command = scenario("crash_and_hang", write_pipeline(tmp_path))
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as front:
        try:
            assert json.loads(front.stdout.readline()) == {"whole": True, "restarts": 2}
            processes = psutil.Process(front.pid).children(recursive=True)
        finally:
            front.kill()
    _, alive = psutil.wait_procs(processes, timeout=5)
    assert [p.cmdline() for p in alive if p.status() != "zombie"] == []


class Cluster:
    def __init__(self, hidden):
        self.head, self.worker = (f"omni-{os.getpid()}-{node}" for node in "ab")
        self.hidden, self.temp = hidden, tempfile.mkdtemp(prefix="ray")
        self.env = os.environ | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "PYTHONPATH": str(ROOT),
        }

    def start(self):
        for space in (self.head, self.worker):
            run("ip", "netns", "add", space)
        run(*f"ip -n {self.head} link add wire type veth peer wire netns {self.worker}".split())
        for space, address in ((self.head, HEAD), (self.worker, WORKER)):
            for step in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
                run("ip", "-n", space, *step.split())
        start = f"{RAY} start --num-cpus=2 --object-store-memory=100000000 --node-ip-address="
        head = f"{start}{HEAD} --head --include-dashboard=false --temp-dir={self.temp}"
        self.run(self.head, *head.split(), '--resources={"seat": 1, "near": 1}')
        worker = f"""{start}{WORKER} --address={HEAD}:6379 --resources='{{"seat": 1, "far": 9}}'"""
        hide = f"mount -t tmpfs none {self.hidden}"  # the second node lacks the front's files
        self.run(self.worker, "unshare", "-m", "sh", "-c", f"{hide} && {worker}")

    def run(self, space, *command):
        return run("ip", "netns", "exec", space, *command, env=self.env)

    def stop(self):
        for space in (self.head, self.worker):
            pids = subprocess.run(["ip", "netns", "pids", space], capture_output=True).stdout
            for process in psutil.process_iter():
                if str(process.pid).encode() in pids.split():
                    process.send_signal(signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", space])
        shutil.rmtree(self.temp, ignore_errors=True)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    cluster = Cluster(tmp_path_factory.mktemp("front-only"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.mark.models
def test_two_nodes_give_the_same_audio_as_the_local_launcher(cluster, tmp_path):
    shutil.copy(ROOT / "stage_processors/cascade.py", cluster.hidden / "mine.py")
    config = cluster.hidden / "pipeline.yaml"
    config.write_text(
        """extends: default
stages:
  thinker: {dtype: float32, sampling: {max_tokens: 16}, resources: {near: 1}}
  talker: {input: {processor: "mine.py:thinker2talker"}, resources: {far: 1}}
  vocoder: {resources: {far: 1}}
"""
    )
    (tmp_path / "prompts.txt").write_text("Why is the sky blue?\nName a fruit.\n")
    command = [sys.executable, "-m", "omni_serve", "run", "--config", config, "--seed", "1"]
    command += ["--txt-prompts", tmp_path / "prompts.txt", "--output-wav"]
    run(*command, tmp_path / "local")
    on_ray = ["--set", "launcher=ray", "--set", f"ray_address={HEAD}:6379"]
    cluster.run(cluster.head, *command, tmp_path / "ray", *on_ray)
    for name in ("output_0.wav", "output_1.wav"):
        local = (tmp_path / "local" / name).read_bytes()
        assert len(local) > 20_000 and (tmp_path / "ray" / name).read_bytes() == local


def test_a_lost_node_fails_only_its_own_requests(cluster, tmp_path):
    command = scenario("lose_a_node", write_pipeline(tmp_path), f"{HEAD}:6379", cluster.worker)
    endings = json.loads(cluster.run(cluster.head, *command).splitlines()[-1])
    assert endings.pop() == "whole"  # the one sent afterwards
    assert endings.count("whole") == 2
    assert sum("stage 'thinker'" in ending for ending in endings) == 2
