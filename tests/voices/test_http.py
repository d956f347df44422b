"""Cloned and stored voices, from OpenAI's SDK and as vLLM-Omni's documents call them."""

import base64
import json
import os
import subprocess

import httpx
import openai
import pytest

from tests.server.live import serving
from tests.voices.recordings import CLONING, pitch, tone, uri

VOICES = "/v1/audio/voices"
KEY = {"authorization": "Bearer sesame"}
PAGE = "http://page.example"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "voices"


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--voices-dir", str(folder), "--api-key", "sesame", "--cors-origin", PAGE]
    with serving(*flags, "--set", "vocoder.replicas=2", config=CLONING) as server:
        yield server


@pytest.fixture
def http(server, folder):
    with httpx.Client(base_url=server.url, headers=KEY, timeout=60) as http:
        yield http
    for path in folder.glob("*"):
        path.unlink()


@pytest.fixture
def client(server, http):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0) as client:
        yield client


def speak(http, **fields):
    return http.post("/v1/audio/speech", json={"input": "Hi", "response_format": "pcm", **fields})


def told(reply):
    return json.loads(json.loads(reply.raise_for_status().headers["x-omni-warnings"])[0])


def upload(http, name="me", data=None, headers=None, **fields):
    files = {"audio_sample": ("me.wav", tone() if data is None else data, "audio/wav")}
    form = {"name": name, "consent": "yes", **fields}
    return http.post(VOICES, data=form, files=files, headers=headers)


def refusal(reply):
    assert reply.status_code == 400, reply.text
    return f"{reply.json()['error']['param']} | {reply.json()['error']['message']}"


def test_a_model_without_a_voice_is_measured_and_says_how_to_give_one(server, http):
    assert "not warmed up" not in server.log
    assert http.get(VOICES).json() == {"voices": [], "uploaded_voices": []}
    for fields in ({}, {"voice": "alloy"}, {"voice": "alloy", "instructions": "Be calm."}):
        assert "ref_audio" in refusal(speak(http, **fields))
    chat = {"messages": [{"role": "user", "content": "Text needs no voice."}]}
    assert http.post("/v1/chat/completions", json=chat).status_code == 200


@pytest.mark.parametrize(
    ("format", "rate", "layout"),
    [
        ("wav", 8_000, "mono"),
        ("ipod", 44_100, "stereo"),
        ("mp3", 22_050, "stereo"),
        ("webm", 48_000, "mono"),
        ("flac", 48_000, "stereo"),
    ],
)
def test_recordings_are_cloned_as_people_make_them(http, format, rate, layout):
    reply = speak(http, voice="alloy", ref_audio=uri(tone(350, 2, format, rate, layout)))
    assert pitch(reply.raise_for_status().content) == 350


def test_each_field_reaches_the_engine(http):
    fields = {"ref_text": " Hello. ", "language": "German", "task_type": "Base"}
    fields |= {"x_vector_only_mode": True, "non_streaming_mode": False, "max_new_tokens": 9}
    assert told(speak(http, ref_audio=uri(tone()), instructions="A mere hint.", **fields)) == {
        "transcript": "Hello.",
        "x_vector_only": True,
        "language": "German",
        "whole_text": False,
        "max_frames": 9,
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"language": "Klingon"},
        {"task_type": "CustomVoice"},
        {"task_type": "VoiceDesign"},
        {"initial_codec_chunk_frames": 2},
        {"max_new_tokens": 0},
        {"ref_text": "a" * 5000},
        {"ref_audio": "/me.wav"},
        {"ref_audio": "file:///me.wav"},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, fields):
    reply = speak(http, **{"ref_audio": uri(tone()), **fields})
    assert refusal(reply).startswith(f"{next(iter(fields))} |")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tone(level=0), "silent"),
        (lambda: tone(seconds=0.9), "under a second"),
        (lambda: tone(seconds=61, rate=8_000), "longer than 60 seconds"),
        (lambda: b"This is a letter. " * 99, "cannot decode"),
        (lambda: bytes(3_000_001), "limits.max_voice_bytes"),
        (lambda: b"", "empty"),
    ],
)
def test_a_bad_recording_is_refused_and_not_stored(http, folder, make, cause):
    data = make()
    for param, reply in {
        "ref_audio": speak(http, ref_audio=uri(data)),
        "audio_sample": upload(http, data=data),
    }.items():
        assert refusal(reply).startswith(param) and cause in refusal(reply)
    assert not list(folder.glob("*.voice"))


def test_a_missing_transcript_is_made_once_for_the_same_content(http):
    one, other = tone(410), tone(420)
    first = told(speak(http, ref_audio=uri(one)))["transcript"]
    assert told(speak(http, ref_audio=uri(other), x_vector_only_mode=True)).keys() == {
        "x_vector_only"
    }
    assert upload(http, data=one).json()["voice"]["ref_text"] == first
    second = told(speak(http, ref_audio=uri(other)))["transcript"]
    assert int(second.split()[1]) == int(first.split()[1]) + 1


def test_openais_sdk_stores_speaks_and_deletes(client, http):
    sample = ("me.mp3", tone(330, format="mp3"), "audio/mpeg")
    voice = client.audio.voices.create(name="Zoë B", consent="cons_1", audio_sample=sample)
    openai.types.audio.Voice.model_validate(voice.to_dict())
    assert http.get(VOICES).json()["voices"] == [
        {"id": voice.id, "name": "Zoë B", "language": None}
    ]
    speech = client.audio.speech.create(
        model="any", input="Hi", voice={"id": voice.id}, response_format="pcm"
    )
    assert pitch(speech.content) == 330
    chat = client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "Hi"}],
        modalities=["text", "audio"],
        audio={"voice": "zoë b", "format": "pcm16"},
    )
    assert pitch(base64.b64decode(chat.choices[0].message.audio.data)) == 330
    assert client.audio.voices.delete(voice.id).deleted
    assert "unknown voice" in refusal(speak(http, voice=voice.id))
    with pytest.raises(openai.NotFoundError):
        client.audio.voices.delete(voice.id)
    with pytest.raises(openai.BadRequestError, match="takes no description"):
        client.audio.voices.create(name="x", type="prompt", prompt="Deep and slow.")


def test_realtime_speaks_with_a_stored_voice_until_it_is_deleted(client, http):
    upload(http, data=tone(370)).raise_for_status()
    with client.realtime.connect(model="any") as socket:

        def respond():
            content = [{"type": "input_text", "text": "Hi"}]
            item = {"type": "message", "role": "user", "content": content}
            socket.response.create(response={"input": [item]})
            for event in socket:
                yield event
                if event.type in ("response.done", "error"):
                    return

        socket.session.update(session={"type": "realtime", "audio": {"output": {"voice": "me"}}})
        deltas = [e.delta for e in respond() if e.type == "response.output_audio.delta"]
        assert pitch(b"".join(map(base64.b64decode, deltas))) == 370
        http.delete(f"{VOICES}/me").raise_for_status()
        assert "unknown voice 'me'" in list(respond())[-1].to_json()


def test_curl_stores_a_voice_as_vllm_omni_documents(server, http, tmp_path):
    (tmp_path / "me.m4a").write_bytes(data := tone(310, 2, "ipod", 44_100))
    upload(http).raise_for_status()  # to be replaced
    fields = ["name=me", "consent=yes", "audio_sample=@me.m4a", "ref_text=Grüß dich…"]
    fields.append("overwrite=true")
    command = ["curl", "-s", "--noproxy", "*", server.url + VOICES, "--oauth2-bearer", "sesame"]
    output = subprocess.check_output([*command, *(f"-F{one}" for one in fields)], cwd=tmp_path)
    reply = json.loads(output)
    assert reply["success"] and http.get(VOICES).json()["uploaded_voices"] == [reply["voice"]]
    assert (
        reply["voice"].items() >= {"name": "me", "consent": "yes", "file_size": len(data)}.items()
    )
    speech = speak(http, voice="me")
    assert (pitch(speech.content), told(speech)) == (310, {"transcript": "Grüß dich…"})
    assert [http.delete(f"{VOICES}/me").json()["success"] for _ in range(2)] == [True, False]


def test_names_and_numbers_are_bounded(http, folder):
    for name in ("../me", "a/b", "me.wav", "x.onnx", "vocoder:me", ".", " me", "a\0", "a" * 65):
        assert refusal(upload(http, name)).startswith("name |")
    assert refusal(upload(http, consent="")).startswith("consent |")
    for number in range(6):
        upload(http, f"v{number}").raise_for_status()
    assert "limits.max_voices" in refusal(upload(http, "more"))
    assert upload(http, "V0", overwrite="true").status_code == 200
    assert http.delete(f"{VOICES}/..%2Fvoices").status_code == 404
    assert [path.name for path in folder.parent.iterdir()] == ["voices"]


def test_changes_need_the_key_and_an_allowed_page(server, http):
    upload(http, ref_text="private").raise_for_status()
    for headers, status in [({"authorization": ""}, 401), ({"origin": "http://b.example"}, 403)]:
        assert upload(http, "other", headers=headers).status_code == status
        assert http.delete(f"{VOICES}/me", headers=headers).status_code == status
    asking = {"origin": PAGE, "access-control-request-method": "DELETE"}
    assert http.options(f"{VOICES}/me", headers=asking).status_code == 200
    assert http.delete(f"{VOICES}/me", headers={"origin": PAGE}).status_code == 200


def test_a_file_put_in_the_folder_is_a_voice_that_clients_cannot_change(http, folder):
    folder.mkdir(exist_ok=True)
    (folder / "Ann.flac").write_bytes(tone(390, format="flac"))
    assert pitch(speak(http, voice="ann").content) == 390
    assert "operator" in refusal(upload(http, "ann"))
    assert "operator" in refusal(http.delete(f"{VOICES}/ann"))


def test_a_taken_name_is_replaced_only_with_overwrite(client, http):
    upload(http, "ann", tone(330)).raise_for_status()
    for fields in ({}, {"overwrite": "false"}):
        reply = upload(http, "ANN", tone(550), **fields)
        assert reply.status_code == 409
        assert "'ann' is stored already" in reply.text and "overwrite" in reply.text
    with pytest.raises(openai.ConflictError):
        client.audio.voices.create(name="Ann", consent="yes", audio_sample=("a.wav", tone(550)))
    assert refusal(upload(http, "ANN", tone(550), overwrite="perhaps")).startswith("overwrite |")
    assert "silent" in refusal(upload(http, "ANN", tone(level=0), overwrite="true"))
    assert pitch(speak(http, voice="ann").content) == 330

    upload(http, "ANN", tone(550), overwrite="true").raise_for_status()
    assert http.get(VOICES).json()["voices"] == [{"id": "ANN", "name": "ANN", "language": None}]
    assert pitch(speak(http, voice="ann").content) == 550


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer wrong"}])
def test_no_route_tells_a_stored_name_without_the_key(server, http, folder, headers):
    upload(http, "Uploaded person").raise_for_status()
    (folder / "Copied person.wav").write_bytes(tone())
    for name in ("Uploaded person", "Copied person"):
        speak(http, voice=name).raise_for_status()
        assert name in http.get(VOICES).text

    routes = http.get("/openapi.json").json()["paths"]
    calls = [(method, path) for path, methods in routes.items() for method in methods]
    calls += [("get", path) for path in ("/", "/openapi.json", "/playground/state")]
    for method, path in calls:
        body = {"input": "Hi", "voice": "nobody"}
        reply = httpx.request(method, server.url + path, json=body, headers=headers)
        assert "Uploaded person" not in reply.text and "Copied person" not in reply.text, path
    assert httpx.get(server.url + VOICES, headers=headers).json() == {"voices": []}
    for name in ("Uploaded person", "nobody"):
        assert httpx.delete(f"{server.url}{VOICES}/{name}", headers=headers).status_code == 401


def test_odd_entries_in_the_folder_harm_no_other_voice(http, folder):
    upload(http, data=tone(330)).raise_for_status()
    (folder / "loop.wav").symlink_to("loop.wav")
    os.mkfifo(folder / "pipe.voice")
    (folder / "graph.onnx").write_text("no graph")
    assert pitch(speak(http, voice="me").content) == 330
    assert pitch(speak(http, ref_audio=uri(tone(350))).content) == 350
    assert "unknown voice" in refusal(speak(http, voice="loop"))
    upload(http, "other").raise_for_status()


def test_of_files_with_one_name_the_usable_one_speaks_and_two_usable_are_refused(http, folder):
    folder.mkdir(exist_ok=True)
    (folder / "ann.bin").write_bytes(bytes(1024))
    (folder / "ann.aif").write_bytes(tone(390))
    assert pitch(speak(http, voice="ann").content) == 390

    (folder / "Ann.wav").write_bytes(tone(550))
    assert http.get(VOICES).json()["voices"] == []
    assert "the files Ann.wav and ann.aif are each" in refusal(speak(http, voice="ann"))
