import base64
import io
import json
import wave

import httpx
import numpy as np
import openai
import pytest
import soundfile

from omni_serve.audio.decode import decode_audio

FIVE = "one two three four five"  # One second.
PATH = "/v1/audio/speech"


def speak(client, input=FIVE, voice="alloy", **options):
    return client.audio.speech.create(model="tts-1", input=input, voice=voice, **options)


def samples(pcm):
    return np.frombuffer(pcm, "<i2") / 32767


def pitch(audio, rate=24_000):
    return round(np.abs(np.fft.rfft(audio)).argmax() * rate / len(audio), -1)


def events(response):
    return [json.loads(line.removeprefix("data: ")) for line in response.text.split("\n\n")[:-1]]


@pytest.mark.parametrize(
    ("format", "media_type", "magic"),
    [
        (openai.omit, "audio/mpeg", b"\xff\xf3"),
        ("opus", "audio/ogg", b"OggS"),
        ("aac", "audio/aac", b"\xff\xf1"),
        ("flac", "audio/flac", b"fLaC"),
        ("wav", "audio/wav", b"RIFF"),
    ],
)
def test_every_format_holds_all_the_audio_as_bytes_and_as_events(client, format, media_type, magic):
    reply = speak(client, response_format=format)
    assert reply.response.headers["content-type"] == media_type
    *deltas, _ = events(speak(client, response_format=format, stream_format="sse").response)
    for data in (reply.content, b"".join(base64.b64decode(delta["audio"]) for delta in deltas)):
        assert data.startswith(magic)
        audio = decode_audio(data, 24_000, 10)
        assert 1 <= len(audio) / 24_000 < 1.1
        assert pitch(audio) == 220


def test_a_second_of_pcm_is_48000_bytes(client):
    assert len(speak(client, response_format="pcm").content) == 48_000


def test_saved_files_know_their_length(client):
    with wave.open(io.BytesIO(speak(client, response_format="wav").content)) as reader:
        assert (reader.getnframes(), reader.getframerate()) == (24_000, 24_000)
    assert soundfile.info(io.BytesIO(speak(client, response_format="flac").content)).duration == 1


@pytest.mark.parametrize("ask", [{"stream": True}, {"stream_format": "audio"}])
def test_a_streamed_wav_has_one_open_ended_header(client, ask):
    data = speak(client, response_format="wav", extra_body=ask).content
    assert data[40:44] == b"\xff" * 4
    assert data[44:] == speak(client, response_format="pcm").content


def test_audio_comes_before_the_input_is_done(client):
    with client.audio.speech.with_streaming_response.create(
        model="gpt-4o-mini-tts", voice="alloy", input="now " + "sleep@vocoder " * 9000
    ) as response:
        assert next(response.iter_bytes())


def test_speed_and_sample_rate_keep_the_pitch(client):
    reply = speak(client, response_format="pcm", speed=2, extra_body={"sample_rate": 8000})
    assert len(samples(reply.content)) == 4000
    assert pitch(samples(reply.content), 8000) == 220


def test_spoken_form_and_seed_reach_the_pipeline(client):
    reply = speak(client, response_format="pcm", extra_body={"spoken_form": False, "seed": 9})
    assert samples(reply.content).max() == pytest.approx(0.1, abs=0.01)
    assert reply.response.headers["x-omni-seed"] == "9"


def test_every_listed_voice_works(client, http):
    heard = {
        voice["id"]: pitch(
            samples(speak(client, "a", {"id": voice["id"]}, response_format="pcm").content)
        )
        for voice in http.get("/v1/audio/voices").json()["voices"]
    }
    assert heard == {"alloy": 220, "low": 220, "onyx": 440, "high": 440}


@pytest.mark.parametrize("voice", ["nobody", "voices/mine.onnx"])
def test_a_voice_that_is_not_offered_is_refused_with_the_list(client, voice):
    with pytest.raises(openai.BadRequestError, match="alloy, onyx") as caught:
        speak(client, voice=voice)
    assert caught.value.param == "voice"


def test_events_end_with_usage_and_time_words_at_the_speed_asked(client):
    reply = speak(
        client, "one two", speed=2, stream_format="sse", extra_body={"word_timings": True}
    )
    assert reply.response.headers["content-type"] == "text/event-stream"
    *deltas, done = events(reply.response)
    assert {delta["type"] for delta in deltas} == {"speech.audio.delta"}
    assert [word for delta in deltas for word in delta.get("words", [])] == [
        {"word": "one", "start": 0, "end": 0.1},
        {"word": "two", "start": 0.1, "end": 0.2},
    ]
    assert done["type"] == "speech.audio.done"
    assert done["usage"] == {"input_tokens": 7, "output_tokens": 4, "total_tokens": 11}
    assert "words" not in speak(client, stream_format="sse").text


def test_warnings_reach_the_client_and_not_the_log(client, server):
    headers = speak(client, "a 雨", response_format="wav").response.headers
    assert json.loads(headers["x-omni-warnings"]) == ["cannot say 雨"]
    done = events(speak(client, "a 雨", stream_format="sse").response)[-1]
    assert done["warnings"] == ["cannot say 雨"]
    assert headers["x-request-id"] in server.log
    assert "雨" not in server.log


def test_long_input_is_spoken_to_its_end(client):
    text = ("x" * 199 + " ") * 600
    assert len(speak(client, text, response_format="wav").content) == 44 + 600 * 9600


@pytest.mark.parametrize("format", ["mp3", "wav"])
def test_a_failure_before_any_audio_has_its_status_and_names_the_stage(client, format):
    with pytest.raises(openai.InternalServerError, match="vocoder"):
        speak(client, "raise@vocoder", response_format=format)


@pytest.mark.parametrize("stream_format", ["audio", "sse"])
def test_a_failure_in_mid_stream_breaks_the_connection(http, stream_format):
    body = {"input": "one sleep@vocoder raise@vocoder", "stream_format": stream_format}
    received = b""
    with pytest.raises(httpx.RemoteProtocolError), http.stream("POST", PATH, json=body) as response:
        for piece in response.iter_bytes():
            received += piece
    assert response.status_code == 200
    assert (b'"type":"error"' in received) == (stream_format == "sse")


@pytest.mark.parametrize(("volume", "peak"), [(0.5, 0.25), (10, 1)])
def test_volume_multiplier_scales_and_clips(client, volume, peak):
    reply = speak(client, response_format="pcm", extra_body={"volume_multiplier": volume})
    assert np.abs(samples(reply.content)).max() == pytest.approx(peak, abs=0.01)


def test_kokoro_fastapis_fields_get_a_warning_from_another_model(client):
    extra = {"lang_code": "a", "normalization_options": {"normalize": False}}
    warnings = json.loads(speak(client, extra_body=extra).response.headers["x-omni-warnings"])
    assert {warning.split()[0] for warning in warnings} == set(extra)
    with pytest.raises(openai.BadRequestError, match="'low' cannot be part of a blend"):
        speak(client, voice="low+high")
