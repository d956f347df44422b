"""examples/call.py in a real browser, on the pipeline `assistant` with a scripted remote model."""

import contextlib
import os
import subprocess
import sys
from socket import create_server

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from tests import speaking
from tests.models.kokoro.voice_files import fetch_voices
from tests.models.remote.upstream import says, upstream
from tests.server.live import ROOT, serving

pytestmark = pytest.mark.models

API_KEY = "a-key-that-the-page-never-sees"


def free_port():
    with create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@contextlib.contextmanager
def example_app(port, server):
    env = os.environ | {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": API_KEY}
    command = [sys.executable, ROOT / "examples/call.py", "--port", str(port)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as app:
        try:
            assert app.stdout.readline().startswith(b"Open")
            yield
        finally:
            app.terminate()


def test_a_page_of_another_origin_holds_a_call_with_a_secret_alone(browsers, tmp_path):
    question = np.concatenate([speaking.silence(2), speaking.speak("Do you sell bread?")])
    microphone = tmp_path / "microphone.wav"
    soundfile.write(microphone, question, speaking.RATE)
    port = free_port()
    origin = f"http://127.0.0.1:{port}"

    with upstream() as remote:
        remote.script += [says("Yes, every morning.")] * 9
        flags = ["--api-key", API_KEY, "--cors-origin", origin, "--model", "their:model"]
        flags += [f"--set=thinker.engine_args.base_url={remote.url}", "--set=turn_model=false"]
        flags += [f"--set=talker.engine_args.voices={fetch_voices(tmp_path)}"]
        with serving(*flags, config="assistant") as server, example_app(port, server):
            tab = browsers.visit(origin, microphone=microphone)
            with tab.page.context:
                with tab.page.expect_response("**/secret") as minted:
                    tab.button("Call").click()
                assert API_KEY not in minted.value.text() + tab.page.content()
                lines = tab.page.locator("ol")
                expect(lines).to_contain_text("Yes, every morning.", timeout=120_000)
                expect(lines).to_contain_text("bread")
                tab.wait_until_played(0.5)

    assert not tab.faults and not tab.events("error")
    system, user = remote.bodies[-1]["messages"]
    assert system["content"] == "You answer the phone at a bakery." and "bread" in user["content"]
    assert remote.bodies[-1]["model"] == "their:model"
