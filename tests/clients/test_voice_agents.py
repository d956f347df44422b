import asyncio
import json
import subprocess

import pytest

from tests.server.live import PYTHON, ROOT

pytest.importorskip("pipecat", reason="run scripts/test_clients.sh")
pytestmark = pytest.mark.models

TEXT = "The red door is open, and the garden is full of yellow flowers."
QUESTION = "What is the capital of France?"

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


def test_pipecats_realtime_tts_is_understood(server):
    from pipecat.frames.frames import ErrorFrame, TTSAudioRawFrame, TTSSpeakFrame
    from pipecat.services.openai import tts as services
    from pipecat.tests.utils import run_test

    if not hasattr(services, "OpenAIRealtimeTTSService"):
        pytest.skip("needs pipecat-ai 1.19; tests/server/realtime replays that version's events")
    service = services.OpenAIRealtimeTTSService

    async def speak():
        url = f"ws://127.0.0.1:{server.port}/v1/realtime"
        tts = service(base_url=url, api_key="unused")
        halves = [TTSSpeakFrame(half) for half in TEXT.split(", ")]
        return await run_test(tts, frames_to_send=halves, start_timeout=60)

    down, up = asyncio.run(speak())
    assert not [frame for frame in up if isinstance(frame, ErrorFrame)]
    assert_intelligible(b"".join(f.audio for f in down if isinstance(f, TTSAudioRawFrame)))


def test_pipecats_realtime_model_answers_aloud(server):
    from pipecat.frames.frames import ErrorFrame, LLMContextFrame, TTSAudioRawFrame, TTSTextFrame
    from pipecat.processors.aggregators.llm_context import LLMContext
    from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
    from pipecat.tests.utils import SleepFrame, run_test

    async def ask():
        url = f"ws://127.0.0.1:{server.port}/v1/realtime"
        model = OpenAIRealtimeLLMService(base_url=url, api_key="unused")
        context = LLMContext([{"role": "user", "content": QUESTION}])
        frames = [LLMContextFrame(context), SleepFrame(10)]
        return await run_test(model, frames_to_send=frames, start_timeout=60)

    down, up = asyncio.run(ask())
    assert not [frame for frame in up if isinstance(frame, ErrorFrame)]
    assert "Paris" in "".join(frame.text for frame in down if isinstance(frame, TTSTextFrame))
    assert sum(len(frame.audio) for frame in down if isinstance(frame, TTSAudioRawFrame)) > 24_000


def test_livekits_realtime_model_answers_aloud(server):
    import aiohttp
    from livekit.agents.llm import ChatContext
    from livekit.plugins.openai.realtime import RealtimeModel

    async def ask():
        async with aiohttp.ClientSession() as http:
            model = RealtimeModel(base_url=f"{server.url}/v1", api_key="unused", http_session=http)
            session, errors, context = model.session(), [], ChatContext()
            session.on("error", errors.append)
            context.add_message(role="user", content=QUESTION)
            await session.update_chat_ctx(context)
            message = await anext(aiter((await session.generate_reply()).message_stream))
            text = "".join([piece async for piece in message.text_stream])
            seconds = sum([frame.duration async for frame in message.audio_stream])
            await session.aclose()
            return errors, text, seconds

    errors, text, seconds = asyncio.run(ask())
    assert not errors and "Paris" in text and seconds > 0.5


def test_livekit_shows_a_turn_as_it_is_spoken_and_ends_it_by_meaning(server):
    import aiohttp
    import openai
    from livekit import rtc
    from livekit.plugins.openai.realtime import RealtimeModel

    text = TEXT.replace(",", "")  # The clause before a pause would be a finished turn.
    options = {"model": "tts-1", "voice": "alloy", "response_format": "pcm"}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        pcm = client.audio.speech.create(input=text, **options, extra_body={"seed": 1}).content

    async def talk():
        async with aiohttp.ClientSession() as http:
            model = RealtimeModel(base_url=f"{server.url}/v1", api_key="unused", http_session=http)
            session, errors, heard, at = model.session(), [], [], 0
            session.on("error", errors.append)
            session.on("input_audio_transcription_completed", heard.append)
            while not (errors or any(one.is_final for one in heard)):
                piece = pcm[at : (at := at + 4800)].ljust(4800, b"\0")
                session.push_audio(rtc.AudioFrame(piece, 24_000, 1, 2400))
                await asyncio.sleep(0.1)
            await session.aclose()
            return errors, heard

    errors, heard = asyncio.run(talk())
    assert not errors and len({one.item_id for one in heard}) == 1
    assert all(one.transcript.startswith("The") for one in heard)
    assert "yellow flowers" in heard[-2].transcript and "red door" in heard[-1].transcript
    assert "by silence alone" not in server.log
