"""Real speech, made by Piper: turn detection, interruption, and the real models behind them."""

import base64
import functools
import json
import re
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import httpx
import numpy as np
import openai
import psutil
import pytest
import soxr

from omni_serve.audio import g711
from omni_serve.cli import main
from omni_serve.vad import smart_turn
from omni_serve.vad.silero import LiveVad, Vad
from tests.loading.mock_hub import mock_hub
from tests.server.live import eventually, serving
from tests.server.realtime.client import audio, check, joined, message, of, session

pytestmark = pytest.mark.models

STORY, FRANCE = "Tell me a long story about a dragon.", "What is the capital of France?"
HEARD = "conversation.item.input_audio_transcription.completed"


def silence(seconds):
    return bytes(2 * int(24_000 * seconds))


def words(text):
    return re.findall(r"[a-z]+", text.lower())


@pytest.fixture(scope="module")
def turn_model(tmp_path_factory):
    """The makers' Pipecat wheel has the same file as their model repository."""
    folder = tmp_path_factory.mktemp("smart-turn")
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "pipecat-ai==1.15.0"]
    subprocess.run(pip, cwd=folder, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        model = wheel.read(f"pipecat/audio/turn/smart_turn/data/{smart_turn.FILE}")
    (folder / smart_turn.FILE).write_bytes(model)
    return folder


@pytest.fixture(scope="module")
def voice(turn_model):
    # The seed is the voice's too, so the listener judges the same audio every time.
    flags = ["--set=thinker.sampling.temperature=0", "--set=thinker.sampling.seed=1"]
    with serving(*flags, f"--set=turn_model={turn_model}", config="voice") as server:
        yield server


@pytest.fixture(scope="module")
def sdk(voice):
    urls = {"base_url": f"{voice.url}/v1", "websocket_base_url": f"ws://127.0.0.1:{voice.port}/v1"}
    with openai.OpenAI(**urls, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def speech(sdk):
    @functools.cache
    def speech(text):
        options = {"response_format": "pcm", "extra_body": {"seed": 1}}
        pcm = sdk.audio.speech.create(model="tts-1", voice="alloy", input=text, **options).content
        samples = np.frombuffer(pcm, "<i2")
        return samples[: np.flatnonzero(np.abs(samples) > 500)[-1]].tobytes()

    return speech


def test_the_sdk_holds_a_spoken_conversation_and_interrupts(voice, sdk, speech):
    with sdk.realtime.connect(model="gpt-realtime") as connection:
        events = []

        def say(text):
            pcm = silence(0.3) + speech(text) + silence(0.8)
            for at in range(0, len(pcm), 1920):
                piece = base64.b64encode(pcm[at : at + 1920]).decode()
                connection.input_audio_buffer.append(audio=piece)

        def until(type):
            while True:
                event = connection.recv()
                events.append(check(event.to_dict()))
                assert event.type != "error", event
                if event.type == type:
                    return event

        connection.session.update(session={"type": "realtime", "instructions": "Answer in full."})
        speech(FRANCE)
        say(STORY)
        assert words(until(HEARD).transcript) == words(STORY)
        while len(audio(events)) < 48_000:
            story = until("response.output_audio.delta")
        time.sleep(1)  # The user listens.
        say(FRANCE)
        until("input_audio_buffer.speech_started")
        cut = until("conversation.item.truncated")
        first, events = events, []
        assert words(until(HEARD).transcript) == words(FRANCE)
        assert until("response.done").response.status == "completed"
        connection.conversation.item.retrieve(item_id=story.item_id)
        kept = until("conversation.item.retrieved").item.content[0].transcript

    # A fast machine has made the whole story by then. Either way it is over, and cut.
    assert len(of(first, "response.done")) == 1
    assert all(event.get("response_id") != story.response_id for event in events)
    assert cut.item_id == story.item_id and cut.audio_end_ms >= 990
    timed = [word for event in first for word in event.get("words", ())]
    played = [w["word"] for w in timed if (w["start"] + w["end"]) * 500 < cut.audio_end_ms]
    assert played and words(kept) == words(" ".join(played)) and len(kept) < len(joined(first))
    assert "paris" in words(joined(events))
    assert voice.metric("omni_requests_in_flight") == 0

    pcm = np.frombuffer(audio(events), "<i2")[: 24_000 * 8]
    with session(voice) as client:
        part = {"type": "input_audio", "audio": base64.b64encode(pcm.tobytes()).decode()}
        client.add({"type": "message", "role": "user", "content": [part]})
        assert "paris" in words(client.until(HEARD)[-1]["transcript"])
    mapped = [region.path for region in psutil.Process(voice.process.pid).memory_maps()]
    assert not any("libtorch" in path for path in mapped)


def test_a_telephone_call_is_heard_and_a_turn_without_words_gets_no_answer(voice, speech):
    pcm = silence(0.5) + speech(STORY) + silence(0.8)
    samples = soxr.resample(np.frombuffer(pcm, "<i2"), 24_000, 8_000)
    with session(voice) as client:
        client.append(silence(1))
        client.send("input_audio_buffer.commit")
        events = client.respond()
        assert of(events, HEARD)[0]["transcript"] == "" and events[-1]["response"]["output"] == []
        client.update(max_output_tokens=3, audio={"input": {"format": {"type": "audio/pcmu"}}})
        client.append(g711.compress(samples.tobytes(), "ULAW"), 160)
        events = client.until("response.done")
    assert words(of(events, HEARD)[0]["transcript"]) == words(STORY)
    response = events[-1]["response"]
    assert (response["status"], response["usage"]["output_tokens"]) == ("incomplete", 3)


def test_semantic_vad_ends_a_question_soon_and_waits_in_the_middle_of_a_sentence(voice, speech):
    unfinished = speech(STORY)[: len(speech(STORY)) * 3 // 8 * 2]  # "...a long story about"
    semantic = {"type": "semantic_vad", "eagerness": "auto", "create_response": False}
    with session(voice) as client:
        shown = client.update(audio={"input": {"turn_detection": semantic}})["audio"]["input"]
        assert shown["turn_detection"].items() >= semantic.items()
        client.append(spoken := silence(0.3) + unfinished + silence(0.6) + speech(FRANCE))
        client.append(silence(1))
        events = client.until(HEARD)
    (stopped,) = of(events, "input_audio_buffer.speech_stopped")
    assert 250 < stopped["audio_end_ms"] - len(spoken) / 48 < 480
    assert words(events[-1]["transcript"])[-6:] == words(FRANCE)


@pytest.mark.parametrize("detection", [{"silence_duration_ms": 60_000}, None])
def test_words_come_while_a_turn_is_spoken_if_transcription_is_asked_for(voice, speech, detection):
    delta, pcm = HEARD.replace("completed", "delta"), speech(STORY)
    hearing = {"transcription": {"language": "en"}, "turn_detection": detection}
    with session(voice) as client:
        client.update(audio={"input": hearing})
        client.append(pcm)
        early = []

        def captioned():
            client.append(silence(0.02))
            early.extend(client.sync())
            return joined(early, delta)

        eventually(captioned)
        client.send("input_audio_buffer.commit")
        events = early + client.until(HEARD)
    assert words(joined(early, delta))[0] == words(STORY)[0]
    assert words(joined(events, delta)) == words(events[-1]["transcript"]) == words(STORY)
    assert {event["item_id"] for event in events if "item_id" in event} == {events[-1]["item_id"]}


def test_a_faint_voice_is_found_long_after_the_last_and_noise_is_not(speech):
    voice = soxr.resample(np.frombuffer(speech(FRANCE), "<i2"), 24_000, 16_000) / 1000
    noise = np.random.default_rng(0).normal(0, 1, 160_000)
    for level in (1, 30, 1000):
        assert max(LiveVad().feed(level * noise)) < 0.5
    buzz = sum(np.sin(np.arange(96_000) * np.pi * 0.015 * k + k * k) / k for k in range(1, 12))
    assert max(LiveVad().feed(1000 * buzz)[30:]) < 0.5
    stream = np.concatenate([noise, voice + noise[: len(voice)]])
    found, vad = LiveVad().feed(stream), LiveVad()
    assert np.mean(np.array(found[-len(voice) // 512 :]) > 0.5) > 0.7
    pieces = [speech for piece in np.array_split(stream, 97) for speech in vad.feed(piece)]
    assert pieces == pytest.approx(found, abs=1e-3)


def test_starting_afresh_loses_no_faint_word_that_follows_a_turn(speech):
    voice = soxr.resample(np.frombuffer(speech(FRANCE), "<i2"), 24_000, 16_000)
    muffled = np.convolve(voice[-12_000:], np.ones(32) / 200)
    stream = np.concatenate([voice, np.zeros(24_000), muffled, np.zeros(8_000)])
    plain, live = (np.array(vad().feed(stream))[-40:] for vad in (Vad, LiveVad))
    assert plain.max() > 0.5 and (live > plain - 1e-3).all()


def test_download_fetches_the_turn_model(turn_model, tmp_path, monkeypatch):
    ear = "{engine: 'tests.server.realtime.engines:Ear', output: transcript}"
    (path := tmp_path / "ear.yaml").write_text(f"{{turn_model: some/model, stages: {{a: {ear}}}}}")
    with mock_hub(tmp_path / "cache", monkeypatch) as upstream:
        upstream.publish({smart_turn.FILE: (turn_model / smart_turn.FILE).read_bytes()})
        assert main(["download", "--config", str(path)]) == 0
        upstream.asked.clear()
        smart_turn.SmartTurn("some/model")
        assert upstream.asked == []


def test_the_events_of_pipecats_realtime_tts_get_intelligible_audio(voice):
    """As Pipecat 1.19 sends them by default, with only the start of its instructions."""
    sent = json.loads(Path(__file__).with_name("pipecat_tts.json").read_text())
    with session(voice, "gpt-realtime-2.1-mini") as client:
        for event in sent:
            client.send(**event)
        events = [event for _ in sent[1:] for event in client.until("response.done")]
        for asked, created in zip(sent[1:], of(events, "response.created"), strict=True):
            assert created["response"]["metadata"] == asked["response"]["metadata"]
            pcm = audio([e for e in events if e.get("response_id") == created["response"]["id"]])
            part = {"type": "input_audio", "audio": base64.b64encode(pcm).decode()}
            client.add({"type": "message", "role": "user", "content": [part]})
            text = asked["response"]["input"][0]["content"][0]["text"]
            assert words(client.until(HEARD)[-1]["transcript"]) == words(text)


# From here on the speech is real and the pipeline is the parrot, which hears for itself.


def ended(server):
    lines = httpx.get(f"{server.url}/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("omni_requests_total"))


def test_turns_are_found_where_the_speech_is_and_noise_is_none(server, speech):
    noise = np.random.default_rng(0).normal(0, 2000, 48_000).astype("<i2").tobytes()
    length = len(speech(FRANCE)) / 48
    with session(server) as client:
        client.update(audio={"input": {"turn_detection": {"create_response": False}}})
        client.append(noise + (silence(1) + speech(FRANCE)) * 2 + silence(1), 10**7)
        events = client.sync()
    starts = [e["audio_start_ms"] for e in of(events, "input_audio_buffer.speech_started")]
    stops = [e["audio_end_ms"] for e in of(events, "input_audio_buffer.speech_stopped")]
    assert starts == pytest.approx([3000 - 300, 4000 + length - 300], abs=150)
    assert stops == pytest.approx([3000 + length + 500, 4000 + 2 * length + 500], abs=200)
    assert len(of(events, "input_audio_buffer.committed")) == 2
    assert not of(events, "response.created")


def test_speech_stops_a_running_reply_but_not_one_outside_the_conversation(server, speech):
    server.wait_for_requests(0)
    with session(server) as client:
        client.add("sleep@vocoder " * 500)
        client.send("response.create")
        reply = client.until("response.output_audio.delta")[-1]
        client.send("response.create", response={"conversation": "none"})
        client.append(speech(FRANCE)[:24_000])
        events = client.until("conversation.item.truncated")
        (done,) = [event["response"] for event in of(events, "response.done")]
        assert (done["id"], done["status_details"]["reason"]) == (
            *(reply["response_id"], "turn_detected"),
        )
        assert server.metric("omni_requests_in_flight") == 1


def test_speech_cuts_a_reply_that_is_complete_but_still_playing(server, speech):
    text = " ".join(f"w{n}" for n in range(300))
    with session(server) as client:
        id = client.ask(text)[-1]["response"]["output"][0]["id"]
        time.sleep(0.5)
        client.append(speech(FRANCE)[:24_000])
        _, cut = client.sync()
        kept = client.retrieve(id)["content"][0]["transcript"].split()
    assert cut["item_id"] == id and 500 <= cut["audio_end_ms"] < 60_000
    assert kept == text.split()[: len(kept)] and abs(len(kept) - cut["audio_end_ms"] / 200) <= 0.5


def test_a_reply_that_may_not_be_interrupted_is_followed_by_the_answer(server, speech):
    with session(server) as client:
        client.update(audio={"input": {"turn_detection": {"interrupt_response": False}}})
        client.add(message("sleep@vocoder " * 500))
        client.send("response.create")
        client.append(speech(FRANCE) + silence(0.8))
        events = client.sync()
        assert of(events, "input_audio_buffer.committed") and not of(events, "response.done")
        client.send("response.cancel")
        client.until("response.done")
        client.receive("response.created")


@pytest.mark.parametrize("then", ["silence", "speech", "an item"])
def test_a_reply_starts_unseen_in_a_pause_and_is_used_only_if_nothing_changed(server, speech, then):
    def running():
        client.send("no such event")
        seen = client.until("error")[:-1]
        return seen, server.metric("omni_requests_in_flight")

    server.wait_for_requests(0)
    with session(server) as client:
        client.update(audio={"input": {"turn_detection": {"silence_duration_ms": 1000}}})
        client.append(speech(FRANCE) + silence(0.5))
        (started,), count = running()
        assert started["type"] == "input_audio_buffer.speech_started" and count == 1
        before = ended(server)
        if then == "speech":
            client.append(speech(FRANCE)[:24_000])
            assert running() == ([], 0)
            return
        if then == "an item":
            client.add("Newer")
        client.append(silence(0.8))
        start = ""
        while len(start) < 40:
            start += joined(client.until("response.output_audio_transcript.delta"))
        assert ("Newer" in start, ended(server) - before) == (then == "an item",) * 2
