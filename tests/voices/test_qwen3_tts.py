"""From an upload to the real engines, on tiny random weights."""

import json

import httpx

from scripts.tiny_qwen3_tts import write
from tests.server.live import serving
from tests.voices.recordings import tone, uri


def test_a_stored_recording_speaks_as_in_a_request_and_cut_speech_has_one_warning(tmp_path):
    write(tmp_path / "model", "base")
    flags = ["--model", str(tmp_path / "model"), "--voices-dir", str(tmp_path / "voices")]
    with (
        serving(*flags, config="qwen3-tts") as server,
        httpx.Client(base_url=f"{server.url}/v1/audio", timeout=120) as http,
    ):

        def said(**voice):
            body = {"input": "Good morning to all of you, and welcome.", "seed": 1, **voice}
            return http.post("speech", json=body | {"response_format": "pcm"}).raise_for_status()

        me = tone(300, 1.5, "ipod", 44_100, "stereo")
        form = {"name": "me", "consent": "yes", "ref_text": "Hello."}
        http.post("voices", data=form, files={"audio_sample": me}).raise_for_status()
        stored = said(voice="me").content
        assert any(stored) and stored == said(ref_audio=uri(me), ref_text="Hello.").content
        assert stored != said(ref_audio=uri(tone(700, 1.5)), ref_text="Hello.").content
        assert "not warmed up" not in server.log
        assert "no default voice yet" in server.log
        assert "talker runs on cpu in int8" in server.log
        english = said(voice="me", language="en").content
        assert english != stored and english == said(voice="me", language="English").content

        cut = said(voice="me", max_new_tokens=2, stream_format="sse")
        done = json.loads(cut.text.split("\n\n")[-2].removeprefix("data: "))
        assert done["finish_reason"] == "length"
        assert done["warnings"] == ["the speech was cut at the model's token limit"]
