"""Downloads from a hub on this machine, which has one tiny checkpoint."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from omni_serve import Omni
from omni_serve.backends.checkpoint import checkpoint_folder
from omni_serve.errors import ConfigError

MODEL, COMMIT = "some/model", "a" * 40
EXTRAS = ["spk_dict.pt", "chat_template.json", "preprocessor_config.json"]
NEEDED = ["config.json", "tokenizer_config.json", "model.safetensors", *EXTRAS]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        self.server.asked.append(path)
        listing = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
        body = json.dumps(listing).encode() if "/tree/" in path else files.get(Path(path).name)
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(path.rpartition("/")[2].encode()).hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET" and body:
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked = dict.fromkeys([*NEEDED, "pytorch_model.bin"], b"{}"), []
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("missing", EXTRAS)
def test_a_cache_that_another_program_filled_in_part_is_completed(hub, missing):
    for name in set(NEEDED) - {missing}:
        hf_hub_download(MODEL, name)
    assert {path.name for path in Path(checkpoint_folder(MODEL)).iterdir()} == set(NEEDED)


def test_a_whole_cache_needs_no_network_and_a_gap_in_it_is_named(hub, monkeypatch):
    folder = checkpoint_folder(MODEL)
    hub.asked.clear()
    assert (checkpoint_folder(MODEL), hub.asked) == (folder, [])
    Path(folder, "spk_dict.pt").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"spk_dict\.pt"):
        checkpoint_folder(MODEL)


def test_offline_a_cache_without_a_listing_is_taken_as_it_is(hub, monkeypatch):
    folders = {Path(hf_hub_download(MODEL, name)).parent for name in NEEDED}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert {Path(checkpoint_folder(MODEL))} == folders


def test_a_checkpoint_without_a_talker_is_refused_before_its_weights_come(hub):
    config = {"model_type": "qwen3_omni_moe", "enable_audio_output": False}
    hub.files["config.json"] = json.dumps(config).encode()
    with pytest.raises(ConfigError, match="has no talker"), Omni("qwen3-omni", MODEL):
        pass
    assert {Path(path).name for path in hub.asked if MODEL in path} == {"config.json"}
