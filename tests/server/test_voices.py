"""On a pipeline that neither clones nor stores. tests/voices has those that do."""

import pytest

from tests.voices.recordings import tone, uri


def test_an_upload_is_refused_with_the_way_to_allow_it(http):
    form = {"data": {"name": "me", "consent": "yes"}, "files": {"audio_sample": tone()}}
    for reply in (http.post("/v1/audio/voices", **form), http.delete("/v1/audio/voices/me")):
        assert reply.status_code == 400 and "--voices-dir" in reply.text
    assert http.get("/v1/audio/voices").json().keys() == {"voices"}


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("ref_audio", uri(tone()), "cannot clone"),
        ("ref_text", "Hello.", "goes with a recording"),
        ("x_vector_only_mode", True, "goes with a recording"),
        ("task_type", "Base", "needs ref_audio"),
        ("task_type", "VoiceDesign", "takes no description"),
        ("language", "German", "the voice sets it"),
        ("max_new_tokens", 5, "no such setting"),
        ("non_streaming_mode", True, "no such setting"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_field_that_the_model_lacks_is_refused_by_name(http, name, value, cause):
    error = http.post("/v1/audio/speech", json={"input": "Hi", name: value}).json()["error"]
    assert error["param"] == name and cause in error["message"]


def test_neutral_values_and_openais_instructions_pass(http):
    neutral = {"task_type": "CustomVoice", "language": "Auto", "x_vector_only_mode": False}
    body = {"input": "Hi", "instructions": "Be calm. " * 999, **neutral}
    assert http.post("/v1/audio/speech", json=body).status_code == 200
