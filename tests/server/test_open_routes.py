"""What a server that has a key shows to clients who lack it."""

import httpx
import numpy as np

from omni_serve.audio.encode import wav
from tests.server.live import ROOT, serving

KEY = {"authorization": "Bearer sesame"}
NAME = "annabel"


def test_no_route_shows_a_stored_voices_name_without_the_key(tmp_path):
    flags = ["--api-key", "sesame", "--voices-dir", str(tmp_path)]
    tone = (8000 * np.sin(np.arange(96_000) / 10)).astype("<i2").tobytes()
    with (
        serving(*flags, config=str(ROOT / "tests/server/cloning.yaml")) as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
    ):
        form = {"name": NAME, "consent": "yes", "ref_text": "A tone."}
        files = {"audio_sample": wav(tone, 24_000)}
        http.post("/v1/audio/voices", data=form, files=files, headers=KEY).raise_for_status()
        speech = {"input": "one", "voice": NAME}
        http.post("/v1/audio/speech", json=speech, headers=KEY).raise_for_status()
        assert NAME in http.get("/v1/audio/voices", headers=KEY).text

        paths = http.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        routes += [("get", path) for path in ("/", "/openapi.json", "/playground/state")]
        for method, path in routes:
            response = http.request(method, path, json={"input": "one", "voice": "unknown"})
            assert NAME not in response.text, path
            assert method == "get" or response.status_code == 401, path
