"""The real listener before the parrot, which shows what a thinker would be given."""

import base64
import io
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
import httpx
import numpy as np
import openai
import pytest

from tests.server.live import eventually, serving
from tests.speaking import MAN, RATE, french, silence, speak, wav, words

SAID = "There is a small house behind the mountain."
models = pytest.mark.models


@pytest.fixture(scope="module")
def voice():
    with serving("--api-key", "k", config=str(Path(__file__).with_name("voice.yaml"))) as server:
        yield server


@pytest.fixture(scope="module")
def sdk(voice):
    with openai.OpenAI(base_url=f"{voice.url}/v1", api_key="k", max_retries=0) as sdk:
        yield sdk


def transcribe(sdk, data=None, **options):
    file = ("speech", wav(speak(SAID)) if data is None else data)
    return sdk.audio.transcriptions.create(file=file, model="whisper-1", **options)


def part(audio):
    data = base64.b64encode(wav(audio)).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def converted(format, codec, rate, layout):
    file = io.BytesIO()
    with av.open(io.BytesIO(wav(speak(SAID)))) as source, av.open(file, "w", format) as target:
        track = target.add_stream(codec, rate, layout=layout)
        for frame in [*source.decode(audio=0), None]:
            target.mux(track.encode(frame))
    return file.getvalue()


@models
def test_each_format_has_the_words(sdk):
    assert transcribe(sdk).text == SAID
    assert transcribe(sdk, response_format="text", temperature=0.1) == f"{SAID}\n"
    padded = wav(np.concatenate([silence(2), speak(SAID)]))
    options = {"response_format": "verbose_json", "timestamp_granularities": ["segment"]}
    verbose = transcribe(sdk, padded, **options)
    type(verbose).model_validate(verbose.model_dump())
    (segment,) = verbose.segments
    assert (verbose.language, verbose.text, segment.text) == ("english", SAID, f" {SAID}")
    assert verbose.duration == pytest.approx(2 + len(speak(SAID)) / RATE, abs=0.001)
    assert (segment.start, segment.end) == pytest.approx((2, verbose.duration), abs=0.4)
    cue = f"00:00:{segment.start:06.3f} --> 00:00:{segment.end:06.3f}\n"
    srt, vtt = (transcribe(sdk, padded, response_format=kind) for kind in ("srt", "vtt"))
    lines = "There is a small house behind the\nmountain.\n\n"
    assert (srt, vtt) == (f"1\n{cue.replace('.', ',')}{lines}", f"WEBVTT\n\n{cue}{lines}")
    delta, done = transcribe(sdk, stream=True, language="en-GB")
    assert (delta.delta, done.type, done.text) == (SAID, "transcript.text.done", SAID)


@models
def test_words_come_with_their_times(sdk):
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    verbose = transcribe(sdk, wav(np.concatenate([silence(2), speak(SAID)])), **options)
    type(verbose).model_validate(verbose.model_dump())
    assert [word.word for word in verbose.words] == SAID.split()
    times = [time for word in verbose.words for time in (word.start, word.end)]
    assert times == sorted(times)
    assert (times[0], times[-1]) == pytest.approx((2, verbose.duration), abs=0.4)


@models
def test_speech_is_translated_into_english(sdk):
    file = ("speech", wav(french()))
    translate = partial(sdk.audio.translations.create, file=file, model="whisper-1")
    verbose = translate(response_format="verbose_json")
    type(verbose).model_validate(verbose.model_dump())
    assert verbose.language == "english" and {"family", "house"} <= set(words(verbose.text))
    assert translate().text == verbose.text
    assert translate(response_format="vtt").startswith("WEBVTT\n\n00:00:00.")
    with pytest.raises(openai.BadRequestError, match="words of a translation"):
        form = {"timestamp_granularities": ["word"]}
        translate(response_format="verbose_json", extra_body=form)


@models
@pytest.mark.parametrize(
    "kind",
    [
        ("mp3", "mp3", 44_100, "stereo"),
        ("mp4", "aac", 22_050, "mono"),
        ("webm", "libopus", 48_000, "stereo"),
        ("flac", "flac", 96_000, "5.1"),
        ("wav", "pcm_mulaw", 8_000, "mono"),
    ],
    ids=lambda kind: kind[0],
)
def test_containers_at_any_rate_are_heard(sdk, kind):
    assert words(transcribe(sdk, converted(*kind)).text) == words(SAID)


@models
@pytest.mark.parametrize(
    ("options", "param", "cause"),
    [
        ({"data": b""}, "file", "empty"),
        ({"data": b"not audio"}, "file", "cannot decode"),
        ({"data": bytes(3_000_001)}, "file", "max_media_bytes"),
        ({"data": wav(silence(61))}, "file", "max_media_seconds"),
        ({"language": "klingon"}, "language", "no language 'klingon'"),
        ({"temperature": 1.5}, "temperature", "less than or equal to 1"),
        ({"response_format": "diarized_json"}, "response_format", "verbose_json"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "verbose_json"),
        ({"timestamp_granularities": ["segment"]}, "timestamp_granularities", "verbose_json"),
        ({"stream": True, "response_format": "srt"}, "stream", "json or text"),
        ({"extra_body": {"hotword": "Paris"}}, "hotword", "does not support"),
        ({"language": "en", "languages": ["de"]}, "languages", "not both"),
        ({"languages": ["de", "elvish"]}, "languages", "elvish"),
        ({"languages": ["de"] * 101}, "languages", "100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(sdk, options, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        transcribe(sdk, **options)
    assert refusal.value.param == param


@models
def test_the_key_the_origin_and_the_form_are_checked(voice):
    url, key = f"{voice.url}/v1/audio/transcriptions", {"authorization": "Bearer k"}
    files = {"file": wav(silence(1))}

    def status(headers=key, **body):
        return httpx.post(url, headers=headers, **body).status_code

    assert status({}, files=files) == 401
    assert status(key | {"origin": "http://other.test"}, files=files) == 403
    assert status(key | {"origin": voice.url}, files=files) == 200
    assert status(files={"file": bytes(5_000_000)}) == 413
    assert status(json={"file": "a.wav"}) == status(files={"model": (None, "x")}) == 400
    assert status(files={"file": (None, "a.wav")}) == status(files={"prompt[]": b"\xff"}) == 400
    twice = httpx.post(url, headers=key, files=[*files.items(), ("file[]", (None, "x"))])
    assert twice.json()["error"]["message"] == "the form has 'file' twice"
    broken = key | {"content-type": "multipart/form-data; boundary=x"}
    assert status(broken, content=b"rubbish") == 400


@models
def test_the_thinker_gets_the_whole_prompt_with_text_for_its_audio(sdk):
    tools = [{"type": "function", "function": {"name": "trains"}}]
    look = {"type": "text", "text": "Listen:"}
    messages = [
        {"role": "user", "content": [look, part(speak(SAID)), part(silence(1))]},
        {"role": "assistant", "content": "Noted."},
        {"role": "user", "content": "inspect"},
    ]
    options = {"tools": tools, "response_format": {"type": "json_object"}, "temperature": 0.5}
    reply = sdk.chat.completions.create(model="any", messages=messages, **options)
    seen = json.loads(reply.choices[0].message.content)
    assert seen.pop("request")["sampling"] == {"temperature": 0.5}
    assert seen == {
        "messages": [{"role": "user", "content": f"Listen:\n{SAID}"}, *messages[1:]],
        "tools": tools,
        "json_schema": {"type": "object"},
    }


@models
def test_speech_is_answered_in_speech_and_silence_with_a_warning(sdk):
    def ask(audio):
        messages = [{"role": "user", "content": [part(audio)]}]
        options = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
        return sdk.chat.completions.create(model="any", messages=messages, **options)

    audio = ask(speak(SAID)).choices[0].message.audio
    assert audio.transcript == SAID and len(base64.b64decode(audio.data)) == 8 * 2 * 4800
    assert ask(silence(1)).warnings == ["the listener heard no speech in the audio"]


@models
def test_hanging_up_stops_an_upload(voice, sdk):
    def cancelled():
        return httpx.get(f"{voice.url}/metrics").text.count('outcome="cancelled"} 1')

    assert not cancelled()
    audio = np.concatenate([speak(SAID), silence(28), *[speak(SAID, MAN)] * 9])
    with transcribe(sdk, wav(audio), stream=True) as events:
        assert next(events).delta == SAID
    eventually(cancelled)


@models
def test_an_upload_survives_a_restart_and_text_survives_the_listener(voice, sdk):
    def listener():
        stages = httpx.get(f"{voice.url}/health").json()["stages"]
        return stages[0]["replicas"][0]

    audio = np.concatenate(
        [speak(SAID), silence(28), *[speak("We walked home.", MAN), silence(4)] * 4]
    )
    events = transcribe(sdk, wav(audio), stream=True)
    assert next(events).delta == SAID
    os.kill(listener()["pid"], signal.SIGKILL)
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, events)
        eventually(lambda: listener()["state"] != "ready")
        reply = sdk.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "Hi"}]
        )
        assert reply.choices[0].message.content == "Hi" and listener()["state"] != "ready"
        assert words(rest.result()[-1].text) == words(SAID + " We walked home." * 4)


def test_a_pipeline_without_a_listener_says_so(client):
    with pytest.raises(openai.BadRequestError, match="no listener"):
        transcribe(client, wav(silence(1)))


@models
def test_detection_chooses_among_the_languages_given(sdk):
    def detected(**options):
        short = wav(speak("No."))
        return transcribe(sdk, short, response_format="verbose_json", **options).language

    assert detected(languages=["de", "fr"]) in ("german", "french")
    assert detected(languages=["de"]) == "german"
    assert transcribe(sdk, language="auto").text == SAID
    assert transcribe(sdk, languages=["de", "en"]).text == SAID


@models
def test_hints_are_taken_with_a_warning(sdk):
    def warned(**options):
        reply = transcribe(sdk.with_raw_response, wav(silence(1)), **options)
        warnings = json.loads(reply.headers.get("x-omni-warnings", "[]"))
        return {warning.split()[0] for warning in warnings if "no effect" in warning}

    hints = {
        "keywords": ["a", "b"],
        "include": ["logprobs"],
        "chunking_strategy": {"type": "server_vad", "threshold": 0.3},
    }
    others = {"hotwords": "a", "vad_filter": True}
    assert warned(**hints, extra_body=others) == {*hints, *others}
    assert warned(chunking_strategy="auto") == set()
