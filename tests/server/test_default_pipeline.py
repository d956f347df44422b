"""The real models behind the real server."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from omni_serve.audio.decode import decode_audio
from tests.listening import transcribe, word_error_rate
from tests.server.live import serving
from tests.server.realtime import client as realtime
from tests.server.test_speech_socket import of, open_socket, say, send

pytestmark = pytest.mark.models

OPENAI_VOICES = "alloy ash ballad coral echo fable onyx nova sage shimmer verse marin cedar"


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


DIRECTED = (
    'Good day to you. [pause:2s] <voice name="ONYX">It is <sub alias="very late">v.l.</sub>, my '
    'friend. Go home <break time="500ms"/> now.</voice> Good night to you.'
)


def post(http, text, **fields):
    body = {"input": text, "seed": 1, "response_format": "pcm", **fields}
    return http.post("/v1/audio/speech", json=body)


def assert_directed(pcm):
    """A woman, two seconds of silence, a man with a pause in his second sentence, the woman."""
    quiet = [m.span() for m in re.finditer(b"\0{20000,}", pcm)]
    assert [round((b - a) / 48_000, 1) for a, b in quiet] == pytest.approx([2.3, 0.5], abs=0.11)
    (first, man), (end, _) = ([at // 2 * 2 for at in span] for span in quiet)
    assert min(pitch(pcm[:first]), pitch(pcm[-48_000:])) > 160 > pitch(pcm[man:end])


def test_direction_is_heard_and_words_are_timed_as_written(http):
    assert_directed(post(http, DIRECTED, allow_voice_tags=True).content)
    reply = post(http, DIRECTED, allow_voice_tags=True, stream_format="sse", word_timings=True)
    events = [json.loads(line[6:]) for line in reply.text.splitlines() if line]
    words = [word for event in events for word in event.get("words", ())]
    shown = "Good day to you. It is v.l., my friend. Go home now. Good night to you."
    assert [word["word"] for word in words] == shown.split()
    assert 2.2 < words[4]["start"] - words[3]["end"] < 2.7
    assert events[-1]["warnings"] == []


def test_ipa_is_heard_from_the_text_and_from_a_requests_pronunciations(http):
    text = "I saw an [ant](/ˈɛləfənt/), and I gave it a pear."
    pcm = post(http, text, pronunciations={"pear": "/bəˈnænə/"}).content
    heard = transcribe(np.frombuffer(pcm, "<i2") / 32768).lower()
    assert "an elephant" in heard and "a banana" in heard


def test_voice_tags_need_allowing_and_name_only_what_is_on_offer(http):
    reply = post(http, "[voice:onyx]How are you all?")
    assert pitch(reply.content) > 160 and "allow_voice_tags" in reply.headers["x-omni-warnings"]
    for name in ("en_GB-cori-high", "./mine.onnx", "onyx+alloy"):
        error = post(http, f"Hi. [voice:{name}] Hi.", allow_voice_tags=True).json()["error"]
        assert error["param"] == "input" and "unknown voice" in error["message"]


@pytest.mark.parametrize("given", [["a"], {"a": 1}, {" ": "b"}, {"a": "b" * 101}])
def test_bad_pronunciations_are_refused(http, given):
    assert post(http, "Hi.", pronunciations=given).json()["error"]["param"] == "pronunciations"


def test_direction_lasts_across_the_sockets_segments(server):
    with open_socket(server) as socket:
        config = {"split_granularity": "sentence", "stream_audio": True, "seed": 1}
        send(socket, "session.config", allow_voice_tags=True, **config)
        messages = say(socket, *re.findall(".{1,7}", DIRECTED))
    assert_directed(b"".join(message for message in messages if isinstance(message, bytes)))
    shown = [start["sentence_text"] for start in of(messages, "audio.start")]
    assert shown[1:4] == ["It is v.l., my friend.", "Go home", "now."]


def test_a_realtime_session_may_allow_tags(server):
    with realtime.session(server, "tts") as client:
        client.update(allow_voice_tags=True, pronunciations={"day": "morning"})
        assert client.update(pronunciations={})["pronunciations"] == {}
        assert_directed(realtime.audio(client.ask(DIRECTED)))


def test_a_spoken_reply_and_a_batchs_items_take_the_requests_pronunciations(http):
    unsayable = {"pronunciations": dict.fromkeys(["the", "a", "is", "you", "I"], "/ə☃/")}
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    spoken = {"modalities": ["text", "audio"], "seed": 0, "max_tokens": 12}
    reply = http.post("/v1/chat/completions", json={"messages": messages, **spoken, **unsayable})
    assert "lacks the sounds '☃'" in reply.json()["warnings"][0]
    items = [{"input": "It is."}, {"input": "It is.", "pronunciations": {}}]
    results = http.post("/v1/audio/speech/batch", json={"items": items, **unsayable}).json()
    assert [len(result["warnings"]) for result in results["results"]] == [1, 0]
