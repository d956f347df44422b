import asyncio
import json
import subprocess

import pytest

from tests.server.live import PYTHON, ROOT

pytest.importorskip("pipecat", reason="run scripts/test_clients.sh")
pytestmark = pytest.mark.models

TEXT = "The red door is open, and the garden is full of yellow flowers."

# Whisper needs torch, which only the server's environment has.
JUDGE = """
import json, sys, numpy
from tests.listening import transcribe, word_error_rate
heard = transcribe(numpy.frombuffer(sys.stdin.buffer.read(), "<i2") / 32768)
print(json.dumps([heard, word_error_rate(sys.argv[1], heard)]))
"""


def assert_intelligible(pcm):
    command = [PYTHON, "-c", JUDGE, TEXT]
    done = subprocess.run(command, input=pcm, stdout=subprocess.PIPE, cwd=ROOT, check=True)
    heard, error_rate = json.loads(done.stdout)
    assert error_rate < 0.2, heard


def test_pipecat_is_understood(server):
    from pipecat.frames.frames import TTSAudioRawFrame, TTSSpeakFrame
    from pipecat.services.openai.tts import OpenAITTSService
    from pipecat.tests.utils import run_test

    async def speak():
        tts = OpenAITTSService(base_url=f"{server.url}/v1", api_key="unused")
        frames, _ = await run_test(tts, frames_to_send=[TTSSpeakFrame(TEXT)], start_timeout=60)
        return [frame for frame in frames if isinstance(frame, TTSAudioRawFrame)]

    frames = asyncio.run(speak())
    assert {frame.sample_rate for frame in frames} == {24_000}
    assert_intelligible(b"".join(frame.audio for frame in frames))


@pytest.mark.parametrize("model", ["gpt-4o-mini-tts", "tts-1"], ids=["events", "bytes"])
def test_livekit_is_understood(server, model):
    from livekit.plugins import openai

    async def speak():
        async with (
            openai.TTS(model=model, base_url=f"{server.url}/v1", api_key="unused") as tts,
            tts.synthesize(TEXT) as stream,
        ):
            return await stream.collect()

    frame = asyncio.run(speak())
    assert frame.sample_rate == 24_000
    assert_intelligible(bytes(frame.data))
