"""The commands in deploy/, read from those files and run outside a container, on test engines."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib

import httpx
import pytest
import yaml

from omni_serve.cli import main
from omni_serve.config.schema import Supervision
from omni_serve.pipeline.layers import shipped_names
from tests.server.live import ROOT, TINY, serving
from tests.test_install import FILES, SOURCES

DOCKERFILE, IGNORED, COMPOSE, UNIT = (
    (ROOT / "deploy" / name).read_text()
    for name in ("Dockerfile", "Dockerfile.dockerignore", "compose.yaml", "omni-serve.service")
)
SERVICES = yaml.safe_load(COMPOSE)["services"]
HOME_ASSISTANT = yaml.safe_load((ROOT / "deploy/compose.home-assistant.yaml").read_text())


def docker(instruction):
    return json.loads(re.search(rf"^{instruction} .*?(\[.*)", DOCKERFILE, re.M)[1])


def unit(key):
    return shlex.split(re.search(rf"^{key}=(.*)", UNIT, re.M)[1])


def distinct(*commands):
    return [pytest.param(c, id=" ".join(c)) for c in dict.fromkeys(map(tuple, commands))]


@pytest.mark.parametrize(
    "command", distinct(SERVICES["download"]["command"], unit("ExecStartPre")[1:])
)
def test_the_download_commands_succeed(command, capsys):
    assert main([*command, "--config", TINY]) == 0
    assert "ready: voice high" in capsys.readouterr().out


SERVE_COMMANDS = distinct(
    docker("CMD"),
    SERVICES["omni-serve"]["command"],
    HOME_ASSISTANT["services"]["omni-serve"]["command"],
    unit("ExecStart")[1:],
)


@pytest.mark.parametrize("command", SERVE_COMMANDS)
def test_no_server_starts_without_a_key(command, capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("OMNI_SERVE_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    assert main([*command, "--config", TINY]) == 2
    assert "there is no API key: set OMNI_SERVE_API_KEY" in capsys.readouterr().err


def test_home_assistants_port_is_added_and_published_on_one_chosen_address():
    service = HOME_ASSISTANT["services"]["omni-serve"]
    wyoming = ["--wyoming-host", "0.0.0.0", "--wyoming-port", "10200"]
    assert service["command"] == SERVICES["omni-serve"]["command"] + wyoming
    (published,) = service["ports"]
    assert re.fullmatch(r"\$\{WYOMING_ADDRESS:\?[^}]+\}:10200:10200", published)


@pytest.mark.parametrize("command", SERVE_COMMANDS)
def test_the_servers_speak_pass_the_health_check_and_stop_cleanly(command, tmp_path):
    verb, *flags = (str(tmp_path / word) if word == "voices" else word for word in command)
    here = ["--config", TINY, "--host", "127.0.0.1", "--port", "0"]
    if "--wyoming-port" in flags:
        here += ["--wyoming-host", "127.0.0.1", "--wyoming-port", "0"]
    env = SERVICES["omni-serve"]["environment"] | {"OMNI_SERVE_API_KEY": "made-up"}
    assert verb == "serve"
    with serving(*flags, *here, env=env) as server:
        _, *probe, url = docker("HEALTHCHECK")
        url = url.replace(flags[flags.index("--port") + 1], str(server.port))
        subprocess.run([sys.executable, *probe, url], check=True)
        key = {"authorization": "Bearer made-up"}
        reply = httpx.post(f"{server.url}/v1/audio/speech", json={"input": "Hi"}, headers=key)
        assert reply.status_code == 200 and reply.content
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_what_the_files_name_exists():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extras in re.findall(r"/src\[(.*)\]", DOCKERFILE):
        assert set(extras.split(",")) <= project["optional-dependencies"].keys()
    assert {docker("ENTRYPOINT")[0], os.path.basename(unit("ExecStart")[0])} == {
        *project["scripts"]
    }
    assert set(re.findall(r"^!(.*)", IGNORED, re.M)) == {*FILES, *SOURCES}
    (torch,) = set(re.findall(r"torch==[\d.]+", DOCKERFILE))
    assert torch in (ROOT / "scripts/setup.sh").read_text()
    (config,) = set(re.findall(r"--config,? (\w+)", COMPOSE + UNIT))
    assert config in shipped_names()


def test_a_stop_waits_for_running_requests():
    graces = SERVICES["omni-serve"]["stop_grace_period"].rstrip("s"), *unit("TimeoutStopSec")
    assert min(map(float, graces)) > Supervision().drain_seconds
