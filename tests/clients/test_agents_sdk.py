"""OpenAI's Agents SDK, set up as docs/voice-agent.md says."""

import asyncio
import re

import numpy as np
import pytest

from tests.server.live import ROOT

agents = pytest.importorskip("agents", reason="run scripts/test_clients.sh")
pytestmark = [pytest.mark.models, pytest.mark.timeout(600)]

DOCUMENTED = "http://127.0.0.1:8000"
QUESTION = "What is the weather in Paris?"
ANSWER = "What is the capital of Spain?"
"""The tool's, and the agent's last word. A server that answered it would say Madrid."""


@pytest.fixture(scope="module")
def client(server):
    import openai

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        yield client


@pytest.fixture(autouse=True)
def documented_settings(server):
    """For each test, since an async client belongs to one event loop."""
    agents.set_tracing_disabled(True)  # Whatever the page says, no trace may leave this machine.
    page = (ROOT / "docs/voice-agent.md").read_text()
    code = re.search(r"```python\n(from agents .*?)```", page, re.S)[1]
    assert DOCUMENTED in code
    exec(code.replace(DOCUMENTED, server.url), {})


@pytest.fixture(scope="module")
def question(client):
    options = {"model": "tts-1", "voice": "alloy", "response_format": "pcm"}
    speech = client.audio.speech.create(input=QUESTION, **options, extra_body={"seed": 1})
    return np.frombuffer(speech.content, np.int16)


@pytest.fixture
def weather():
    """A tool, and the cities that it was asked about."""
    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return ANSWER

    return get_weather, asked


def heard_in(samples, client):
    from agents.voice import AudioInput

    file = AudioInput(samples).to_audio_file()
    return client.audio.transcriptions.create(model="any", file=file, language="en").text


@pytest.mark.parametrize("streamed", [False, True], ids=["recording", "streamed"])
def test_a_voice_pipeline_hears_calls_a_tool_and_reads_the_result(
    client, question, weather, streamed
):
    from agents import voice

    tool, asked = weather
    agent = agents.Agent(
        name="Forecaster",
        tools=[tool],
        model_settings=agents.ModelSettings(tool_choice="required"),
        tool_use_behavior="stop_on_first_tool",
    )
    turns = []

    class Workflow(voice.VoiceWorkflowBase):
        async def run(self, transcription):
            turns.append(transcription)
            result = agents.Runner.run_streamed(agent, transcription)
            async for _ in result.stream_events():
                pass
            yield result.final_output

    async def talk():
        audio = voice.StreamedAudioInput() if streamed else voice.AudioInput(question)
        if streamed:
            for piece in (*np.array_split(question, 20), np.zeros(24_000, np.int16), None):
                await audio.add_audio(piece)
        config = voice.VoicePipelineConfig(stt_settings=voice.STTModelSettings(language="en"))
        result = await voice.VoicePipeline(workflow=Workflow(), config=config).run(audio)
        return [e.data async for e in result.stream() if e.type == "voice_stream_event_audio"]

    spoken = np.concatenate(asyncio.run(talk())).ravel()
    assert len(turns) == 1 and "weather in Paris" in turns[0]
    assert asked and "Paris" in asked[0]
    heard = heard_in(spoken, client)
    assert "capital of Spain" in heard and "Madrid" not in heard


def test_a_realtime_agent_hears_calls_a_tool_and_answers_aloud(server, question, weather):
    from agents.realtime import RealtimeAgent, RealtimeRunner
    from agents.realtime.model_inputs import RealtimeModelSendSessionUpdate

    tool, asked = weather
    config = {
        "url": f"ws://127.0.0.1:{server.port}/v1/realtime",
        "api_key": "unused",
        # The default model is too small to choose a tool by itself.
        "initial_model_settings": {"tool_choice": "required", "max_output_tokens": 40},
    }

    async def talk():
        runner = RealtimeRunner(RealtimeAgent(name="Forecaster", tools=[tool]))
        audio, history = b"", []
        async with await runner.run(model_config=config) as session:
            await session.send_audio(question.tobytes() + bytes(48_000))
            async for event in session:
                assert event.type != "error", event.error
                if event.type == "agent_start" and not asked:
                    free = {"tool_choice": "none"}
                    await session.model.send_event(RealtimeModelSendSessionUpdate(free))
                elif event.type == "audio":
                    audio += event.audio.data
                elif event.type == "history_updated":
                    history = event.history
                elif event.type == "agent_end" and audio:
                    return audio, history

    audio, history = asyncio.run(talk())
    assert asked and "Paris" in asked[0]
    assert "weather in Paris" in history[0].content[0].transcript
    assert len(audio) > 24_000
