import unicodedata
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.batch.plan import plan
from omni_serve.batch.prompts import Prompt
from omni_serve.batch.settings import Settings
from omni_serve.pipeline.loader import load_pipeline

SETTINGS = Settings(("audio", "text"))
HELLO = Prompt(0, {"prompt": "Hello."})


def pipeline(voices=None, **stage):
    return load_pipeline(overrides={"thinker": stage, "voices": voices or {}})


def fingerprint(prompt=HELLO, voices=None, stage=None, **settings):
    (task,) = plan([prompt], replace(SETTINGS, **settings), pipeline(voices, **stage or {}))
    return task.fingerprint


def test_a_plain_id_names_the_files():
    (task,) = plan([replace(HELLO, id="Kapitel 1_ü")], SETTINGS, pipeline())
    assert task.files[:2] == ["Kapitel 1_ü.txt", "Kapitel 1_ü.wav"]


HARD = ["../up", "/root", "a/b", "a_b", "A_B", "..", "nul", "00000", "output_0", "-rf", "語" * 300]


@given(st.lists(st.sampled_from(HARD) | st.text(min_size=1), unique=True))
def test_any_ids_get_distinct_names_inside_the_folder(ids):
    prompts = [HELLO, *(Prompt(n + 1, HELLO.body, id) for n, id in enumerate(ids))]
    names = [name for task in plan(prompts, SETTINGS, pipeline()) for name in task.files]
    assert len({unicodedata.normalize("NFD", name).casefold() for name in names}) == len(names)
    for name in names:
        assert not set(name) & set('/\\\0\n:*?"<>|')
        assert name[0] not in ".-" and len(name.encode()) < 220 and not name.startswith("nul.")


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": Prompt(0, {"prompt": "Hello!"})},
        {"prompt": replace(HELLO, seed=0)},
        {"seed": 0},
        {"voice": "v"},
        {"verbatim": True},
        {"spoken_form": False},
        {"captions": "srt"},
        {"format": "flac"},
        {"sample_rate": 16_000},
        {"speed": 1.5},
        {"prompt": replace(HELLO, speed=1.5)},
        {"modalities": ("text",)},
        {"media": [{"type": "image", "data": b"1"}]},
        {"stage": {"model": "other"}},
        {"stage": {"sampling": {"max_tokens": 3}}},
    ],
)
def test_what_changes_the_result_changes_the_fingerprint(change):
    assert fingerprint(**change) != fingerprint()


def test_what_changes_only_the_speed_does_not():
    assert (
        fingerprint(stage={"max_batch_size": 1, "replicas": 2, "devices": "cpu"}) == fingerprint()
    )
    assert fingerprint(stage={"engine_args": {"cache_share": 0.1}}) == fingerprint()


def test_the_fingerprint_follows_the_voice_behind_a_name():
    assert fingerprint(voice="a", voices={"a": "x"}) != fingerprint(voice="a", voices={"a": "y"})
    assert fingerprint(voices={"a": "x"}) == fingerprint()
