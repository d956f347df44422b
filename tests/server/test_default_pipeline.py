"""The real models behind the real server, and the examples of docs/api.md."""

import base64
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from omni_serve.audio.decode import decode_audio
from tests.listening import transcribe, word_error_rate
from tests.server.live import ROOT, serving

pytestmark = pytest.mark.models

OPENAI_VOICES = "alloy ash ballad coral echo fable onyx nova sage shimmer verse marin cedar"
EXAMPLES = re.findall(r"```(bash|python)\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)


class Weather(pydantic.BaseModel):
    city: str
    unit: Literal["celsius", "fahrenheit"]


@pytest.fixture(scope="module")
def server():
    with serving(config="default") as server:
        yield server


def speak(client, input, voice="alloy", **options):
    return client.audio.speech.create(
        model="tts-1", input=input, voice=voice, extra_body={"seed": 1}, **options
    ).content


def ask(client, text, **options):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model="m", messages=messages, seed=0, **options)


def pitch(pcm):
    """The median over the loud frames, by autocorrelation."""
    audio = np.frombuffer(pcm, "<i2").astype(np.float32)
    frames = audio[: len(audio) // 960 * 960].reshape(-1, 960)
    loud = frames[frames.std(axis=1) > audio.std()]
    lags = [
        np.correlate(frame, frame, "full")[959 + 60 : 959 + 400].argmax() + 60 for frame in loud
    ]
    return 24_000 / np.median(lags)


@pytest.mark.parametrize(("format", "speed"), [("mp3", 1), ("opus", 1.3)])
def test_every_sentence_is_heard(client, format, speed):
    text = "The red door is open. The blue door is closed. The green door is gone."
    audio = decode_audio(speak(client, text, response_format=format, speed=speed), 24_000, 60)
    assert word_error_rate(text, heard := transcribe(audio)) < 0.2, heard


def test_openais_voices_work_and_span_female_and_male(client):
    pitches = {
        voice: pitch(speak(client, "How are you all?", voice, response_format="pcm"))
        for voice in OPENAI_VOICES.split()
    }
    assert pitches["onyx"] < 155 < pitches["nova"]


@pytest.mark.parametrize("text", ["🎉", "..."])
def test_nothing_to_say_is_a_moment_of_silence(client, text):
    audio = np.frombuffer(speak(client, text, response_format="pcm"), "<i2")
    assert 0 < len(audio) <= 24_000
    assert np.abs(audio).max() < 100


def test_a_spoken_reply_says_its_transcript(client):
    aloud = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "flac"}}
    reply = ask(client, "Why is the sky blue?", temperature=0, max_tokens=20, **aloud)
    audio = reply.choices[0].message.audio
    heard = transcribe(decode_audio(base64.b64decode(audio.data), 24_000, 60))
    assert word_error_rate(audio.transcript, heard) < 0.25, heard
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (20, "length")


def test_each_request_of_a_mixed_batch_has_its_own_guide(client):
    question = "What is the weather in Paris, in celsius?"
    tools = [openai.pydantic_function_tool(Weather)]
    schema = {"name": "weather", "schema": Weather.model_json_schema()}
    with ThreadPoolExecutor(5) as pool:
        plain, structured, any_json, required, named = pool.map(
            lambda options: ask(client, question, temperature=0, **options).choices[0],
            [
                {"stop": "."},
                {"response_format": {"type": "json_schema", "json_schema": schema}},
                {"response_format": {"type": "json_object"}},
                {"tools": tools, "tool_choice": "required"},
                {
                    "tools": tools,
                    "tool_choice": {"type": "function", "function": {"name": "Weather"}},
                },
            ],
        )
    assert re.fullmatch(r"\w[^.]+", plain.message.content)
    Weather.model_validate_json(structured.message.content)
    assert isinstance(json.loads(any_json.message.content), dict)
    for choice in (required, named):
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert Weather.model_validate_json(choice.message.tool_calls[0].function.arguments).city


def test_json_that_runs_out_of_tokens_is_closed_and_says_so(client):
    story = {"type": "object", "properties": {"story": {"type": "string"}}, "required": ["story"]}
    format = {"type": "json_schema", "json_schema": {"name": "story", "schema": story}}
    reply = ask(client, "Tell a long story.", temperature=0, max_tokens=12, response_format=format)
    assert reply.choices[0].finish_reason == "length"
    assert json.loads(reply.choices[0].message.content)["story"]


def test_what_the_model_cannot_take_is_a_400(client):
    schema = {"name": "a", "schema": {"type": "colour"}}
    with pytest.raises(openai.BadRequestError, match="colour") as caught:
        ask(client, "Hi", response_format={"type": "json_schema", "json_schema": schema})
    assert caught.value.param == "response_format"
    with pytest.raises(openai.BadRequestError, match="does not take image"):
        ask(client, [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}])
    with pytest.raises(openai.BadRequestError, match="context length"):
        ask(client, "one " * 9000, stream=True)


@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_documented_examples_run(server, tmp_path, language, code):
    """An example states what it prints in a comment, or saves audio."""
    code = code.replace("http://127.0.0.1:8000", server.url)
    command = ["bash", "-ec", code] if language == "bash" else [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    promised, saved = re.findall(r"# prints: (.*?)(?: \.\.\.)?$", code, re.M), [*tmp_path.iterdir()]
    assert promised or saved
    assert all(text in done.stdout for text in promised), done.stdout
    for path in saved:
        assert decode_audio(path.read_bytes(), 24_000, 600).std() > 0.01
