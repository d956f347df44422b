"""Which thinkers are sent a spoken turn before it is sure to be over."""

import asyncio
import base64
import contextlib
import json

import numpy as np
import pytest

from omni_serve.client.api import AsyncOmni
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.server.realtime import input_audio
from omni_serve.server.realtime.session import RealtimeSession
from omni_serve.server.realtime.settings import initial_settings
from omni_serve.server.service import ServerOptions, Service
from omni_serve.vad.silero import FRAME
from tests.server.live import TINY


class LoudnessVad:
    """Takes any loud frame for speech."""

    def __init__(self):
        self.pending = np.zeros(0, np.int16)

    def feed(self, samples):
        samples = np.concatenate([self.pending, samples])
        end = len(samples) // FRAME * FRAME
        self.pending = samples[end:]
        return [float(frame.max() > 1000) for frame in samples[:end].reshape(-1, FRAME)]


async def requests_in_a_pause_and_after_the_turn(omni, head_start, monkeypatch):
    prompts = []

    def stream(prompt, **options):
        prompts.append(prompt)
        return AsyncOmni.stream(omni, prompt, **options)

    async def append(level, seconds):
        pcm = np.full(int(24_000 * seconds), level, "<i2").tobytes()
        event = {"type": "input_audio_buffer.append", "audio": base64.b64encode(pcm).decode()}
        await session.handle(json.dumps(event).encode())
        for _ in range(20):  # Lets the tasks that the audio started run until they wait.
            await asyncio.sleep(0)

    monkeypatch.setattr(omni, "stream", stream)
    service = Service(omni, ServerOptions(head_start=head_start))
    with contextlib.closing(RealtimeSession(service, "sess", initial_settings(service))) as session:
        await append(5000, 0.8)
        await append(0, 0.25)
        in_a_pause = len(prompts)
        await append(0, 0.9)
        return in_a_pause, len(prompts)


@pytest.mark.parametrize(
    ("thinker", "by_default"),
    [("tests.server.engines:Parrot", 1), ("tests.server.realtime.engines:RemoteParrot", 0)],
    ids=["local", "remote"],
)
def test_a_remote_thinker_gets_an_unfinished_turn_only_if_asked(thinker, by_default, monkeypatch):
    monkeypatch.setattr(input_audio, "LiveVad", LoudnessVad)

    async def check():
        async with AsyncOmni(load_pipeline(TINY, overrides={"thinker.engine": thinker})) as omni:
            for head_start, early in [(None, by_default), (True, 1), (False, 0)]:
                seen = await requests_in_a_pause_and_after_the_turn(omni, head_start, monkeypatch)
                assert seen == (early, 1), head_start

    asyncio.run(check())
