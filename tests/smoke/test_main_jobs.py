"""Each main job, once, with real weights and only through the command and HTTP.

scripts/test_newest.sh runs these against an installed package, on the newest Python and the newest
releases of the dependencies.
"""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import av
import httpx
import numpy as np
import pytest
import soundfile
from websockets.sync.client import connect

from tests.server.live import PYTHON, ROOT, serving

pytestmark = pytest.mark.models

SENTENCE = "The quick brown fox jumps over the lazy dog."
BOOK = "# Fox\n\nThe quick brown fox jumps over the lazy dog.\n\n# Rain\n\nIt rained all day.\n"


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


def run(flags, cwd):
    call(Path(PYTHON).with_name("omni-serve"), "run", "--seed", "1", *flags.split(), cwd=cwd)


def words(text):
    return re.findall(r"[a-z]+", text.lower())


@pytest.fixture(scope="module")
def client():
    # The server starts in the clone, whose package must not hide the installed one.
    with (
        serving(
            "--set=thinker.sampling.temperature=0", config="voice", env={"PYTHONSAFEPATH": "1"}
        ) as server,
        httpx.Client(base_url=server.url, timeout=300, trust_env=False) as client,
    ):
        yield client
    assert server.process.returncode == 0


def speak(client, format):
    body = {"model": "tts-1", "voice": "alloy", "input": SENTENCE, "seed": 1}
    reply = client.post("/v1/audio/speech", json=body | {"response_format": format})
    assert reply.status_code == 200, reply.text
    return reply.content


def hear(client, audio):
    reply = client.post(
        "/v1/audio/transcriptions", data={"model": "whisper-1"}, files={"file": ("audio", audio)}
    )
    assert reply.status_code == 200, reply.text
    return words(reply.json()["text"])


@pytest.mark.parametrize("format", ["wav", "mp3", "opus", "flac", "aac"])
def test_the_server_hears_what_it_speaks(client, format):
    assert hear(client, speak(client, format)) == words(SENTENCE)


def test_the_server_answers_aloud(client):
    body = {
        "model": "gpt-4o-audio-preview",
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "modalities": ["text", "audio"],
        "audio": {"voice": "alloy", "format": "wav"},
        "max_tokens": 16,
        "seed": 1,
    }
    reply = client.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    audio = reply.json()["choices"][0]["message"]["audio"]
    assert "paris" in words(audio["transcript"])
    assert "paris" in hear(client, base64.b64decode(audio["data"]))


def test_a_realtime_session_detects_and_transcribes_a_turn(client):
    url = client.base_url.copy_with(scheme="ws", path="/v1/realtime")
    settings = {"audio": {"input": {"transcription": {"model": "whisper-1"}}}}
    turn = base64.b64encode(speak(client, "pcm") + bytes(96_000)).decode()
    with connect(str(url), proxy=None) as socket:
        socket.send(
            json.dumps({"type": "session.update", "session": {"type": "realtime"} | settings})
        )
        socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": turn}))
        while True:
            event = json.loads(socket.recv(timeout=300))
            assert event["type"] != "error", event
            if event["type"] == "conversation.item.input_audio_transcription.completed":
                break
    assert words(event["transcript"]) == words(SENTENCE)


def test_a_document_is_joined_into_an_audiobook(client, tmp_path):
    (tmp_path / "book.md").write_text(BOOK)
    run("--document book.md --join book.m4b --output-wav work", cwd=tmp_path)
    with av.open(tmp_path / "book.m4b") as book:
        assert [chapter["metadata"]["title"] for chapter in book.chapters()] == ["Fox", "Rain"]
    heard = " ".join(hear(client, (tmp_path / "book.m4b").read_bytes()))
    assert "over the lazy dog" in heard and "all day" in heard


def test_a_voice_is_cloned_from_a_recording(client, tmp_path):
    """The checkpoint has random weights, so it makes noise, but each recording gives another."""
    call(sys.executable, ROOT / "scripts/tiny_checkpoint.py", "qwen3-tts", "tiny", cwd=tmp_path)
    (tmp_path / "speech.mp3").write_bytes(speak(client, "mp3"))
    soundfile.write(tmp_path / "tone.flac", 0.3 * np.sin(np.arange(48_000) / 5), 24_000)
    prompts = [
        {"text": "Hello there.", "voice": f"./{name}", "seed": 1}
        for name in ("speech.mp3", "tone.flac")
    ]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    flags = "--config qwen3-tts --model tiny --set talker.sampling.max_tokens=12"
    run(f"{flags} --txt-prompts prompts.jsonl --output-wav out", cwd=tmp_path)
    first, second = (soundfile.read(tmp_path / f"out/output_{n}.wav")[0] for n in range(2))
    assert first.any() and second.any()
    assert not np.array_equal(first, second)
