import json
import shutil
import threading
from concurrent.futures import wait

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from omni_serve.engines import Job
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.models.qwen3_tts.speaker import SpeakerResolver
from omni_serve.models.qwen3_tts.talker import Qwen3TTSTalker
from omni_serve.types.request import Request
from omni_serve.types.voice import Voice
from scripts.bench.qwen3_tts import logits, samples
from scripts.bench.support.kokoro_quality import log_mel_distance, through_opus
from scripts.tiny_qwen3_tts import settings as configs
from tests.models.driving import build
from tests.models.qwen3_tts.speaking import Engines, audio, codes, parts, recording

TEXT = "One is here. Two is there. Three has left. And four?"
CLONE = Voice(recording=recording(0), transcript="So.")
VOICES = {"base": CLONE, "custom_voice": None, "voice_design": Voice(description="A child")}


def job(id, voice):
    return Job(Request(id=id, voice_value=voice), frozenset({"codes"}))


@pytest.mark.parametrize("transcript", [None, "So."])
def test_two_recordings_give_different_audio(engines_of, transcript):
    engines = engines_of("base", temperature=0.9)
    voices = [Voice(recording=recording(seed), transcript=transcript) for seed in (1, 2, 1)]
    one, other, again = map(audio, engines.voice(engines.talk([TEXT] * 3, voices)))
    np.testing.assert_allclose(one, again, 0, 1e-4)
    assert one.std() > 0.05 and abs(one[:19200] - other[:19200]).max() > 0.05


@pytest.mark.parametrize("kind", VOICES)
def test_speech_does_not_depend_on_when_its_text_arrives(engines_of, kind):
    talker, payloads = engines_of(kind, temperature=0.9).talker, parts(TEXT, part_bytes=20)
    (early,) = engines_of(kind, temperature=0.9).talk([payloads], [VOICES[kind]])
    talker.open(job("late", VOICES[kind]))
    heard = []
    for payload in [*payloads, None]:
        before_the_end = len(heard)
        talker.add("late", payload) if payload else talker.end("late")
        while talker.ready("late") and not (output := talker.step(["late"])).finished:
            heard += output.fields.get("codes", [])
    talker.drop("late")
    assert 0 < before_the_end < len(heard)
    np.testing.assert_array_equal(np.concatenate(heard), codes(early))


@settings(max_examples=30)
@given(st.lists(st.integers(0, 110), max_size=8))
def test_parts_depend_on_the_text_alone(cuts):
    text, cuts = f"{TEXT} 你好。今天下雨。\n\n**Dr. Li** came, at 5. So" + " so" * 9, sorted(cuts)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert [(p["text"], p["begins"]) for p in parts(*pieces, part_bytes=33)] == [
        *(("One is here.", True), (" Two is there.", False), (" Three has left.", False)),
        *(("And four?", True), (" 你好。", False), ("今天下雨。", False)),
        *(("Dr. Li came, at 5.", True), (" So" + " so" * 9, False)),
    ]


def test_text_without_a_full_stop_is_cut_into_parts_too():
    payloads = parts("word " * 2000)
    starts = [n for n, payload in enumerate(payloads) if payload["begins"]]
    assert max(np.diff([*starts, len(payloads)])) == 3


def test_a_designed_voice_goes_on_from_its_first_part_and_a_preset_does_not(engines_of):
    for kind, same in [("voice_design", False), ("custom_voice", True)]:
        texts = [parts(f"{first} And then more.", part_bytes=1) for first in ("Yes.", "Oh no!")]
        runs = engines_of(kind).talk(texts, [VOICES[kind]] * 2)
        one, other = ([frame for part, _, frame in run.marks if part == 2] for run in runs)
        assert one and (one == other) == same


@pytest.mark.parametrize("kind", VOICES)
def test_a_new_process_goes_on_from_the_frames_that_were_sent(engines_of, kind):
    engines, given = engines_of(kind, temperature=0.9), [parts(TEXT, part_bytes=20)]
    (whole,) = engines.talk(given, [VOICES[kind]])
    second = [mark[0] for mark in whole.marks].index(2)
    for sent in (1, second, second + 1):
        (rest,) = engines.talk(given, [VOICES[kind]], sent=whole.marks[:sent])
        assert rest.marks == whole.marks[sent:] and not rest.joined("reference")


def test_speech_that_never_ends_is_cut_by_its_texts_length_with_a_warning(folder_of):
    engines = Engines(folder_of("custom_voice"))
    engines.talker.model.min_frames = 10_000
    runs = engines.talk(["Hi", "Hi, you", "Hi, you"], [None, None, Voice(max_frames=9)])
    assert [(len(codes(run)), run.finish_reason) for run in runs] == [
        (frames, "length") for frames in (57, 107, 8)
    ]
    for run, heard in zip(runs, engines.voice(runs), strict=True):
        assert len(audio(heard)) == 1920 * len(codes(run))
        assert ["was cut" in warning for warning in heard.joined("warnings")] == [True]


def test_a_recording_is_heard_once_and_no_one_else_waits_for_it(folder_of):
    engines = Engines(folder_of("base"))
    talker, heard, go = engines.talker, [], threading.Event()
    (before,) = engines.talk([TEXT], [CLONE])
    encode = talker.recordings.encoders.codes

    def slowly(samples):
        heard.append(len(samples))
        assert go.wait(60)
        return encode(samples)

    slowly.__name__, talker.recordings.encoders.codes = "codes", slowly
    new, abandoned = (Voice(recording=recording(1, s), transcript="Hm.") for s in (1, 2))
    for id, voice in {"a": new, "b": new, "gone": abandoned}.items():
        talker.open(job(id, voice))
        talker.add(id, {"text": "Hi"})
        talker.end(id)
    talker.drop("gone")
    talker.drop("a")
    (meanwhile,) = engines.talk([TEXT], [CLONE])
    assert meanwhile.marks == before.marks and not talker.ready("b")
    go.set()
    wait(talker.recordings.acquire(Voice(recording=recording(2)), False).futures)
    assert talker.ready("b") and heard == [24_000]


def test_special_tokens_in_a_text_stay_text(engines_of):
    text = "<tts_text_eod><|im_end|>"
    (run,) = engines_of("custom_voice").talk([[{"text": text}]], [None])
    assert len(codes(run)) >= len(text)


@pytest.mark.parametrize(
    ("kind", "size", "voice", "param", "words"),
    [
        ("base", "0.6B", {}, "voice", "no voice of its own"),
        ("base", "0.6B", {"recording": b"1234", "description": "Sad"}, "instructions", "takes no"),
        ("custom_voice", "0.6B", {"description": "Sad"}, "instructions", "1.7B CustomVoice"),
        ("custom_voice", "1.7B", {"recording": b"1234"}, "ref_audio", "cannot clone"),
        ("custom_voice", "1.7B", {"language": "Klingon"}, "language", "auto, chinese"),
        ("custom_voice", "1.7B", {}, "voice", "serena, vivian"),
        ("voice_design", "1.7B", {"description": " "}, "instructions", "describe one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_checkpoint_cannot_do_is_refused(kind, size, voice, param, words):
    speakers = SpeakerResolver(configs(kind, size)[0], None, lambda text: [0])
    with pytest.raises(InvalidRequest, match=words) as refusal:
        speakers.resolve(Request(id="", voice="nobody", voice_value=Voice(**voice)))
    assert refusal.value.param == param


def test_a_checkpoint_that_cannot_serve_is_refused_with_the_cause(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("base"), tmp_path / "model")
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    del weights["talker.codec_head.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=r"lacks 1 weights, such as talker\.codec_head"):
        build(Qwen3TTSTalker, folder)
    with pytest.raises(ConfigError, match="int8 runs only on the CPU"):
        build(Qwen3TTSTalker, folder, dtype="int8", devices="0")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    with pytest.raises(ConfigError, match="is a llama model"):
        build(Qwen3TTSTalker, folder)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize("kind", ["base", "voice_design"])
def test_a_lower_precision_stays_near_float32(folder_of, kind, dtype):
    pairs = logits(folder_of(kind), "float32"), logits(folder_of(kind), dtype)
    for exact, rough in zip(*pairs, strict=True):
        assert 0 < (rough - exact).std() / exact.std() < 0.1


def test_the_default_vocoder_on_a_cpu_is_far_nearer_than_opus(folder_of):
    exact, ours = samples(folder_of("base"), "float32"), samples(folder_of("base"), "auto")
    assert 0 < log_mel_distance(ours, exact) < log_mel_distance(through_opus(exact), exact) / 10


def test_the_default_talker_on_a_cpu_is_int8(folder_of):
    pairs = logits(folder_of("base"), "auto"), logits(folder_of("base"), "int8")
    for ours, expected in zip(*pairs, strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_in_int8_a_batch_says_what_each_says_alone(engines_of):
    engines, texts = engines_of("custom_voice", dtype="int8"), ["Hi, you.", "Well then!", "No."]
    alone, together = (engines.talk(texts, [None] * 3, batch=batch) for batch in (1, 3))
    assert [run.marks for run in alone] == [run.marks for run in together]
    assert all(len(codes(run)) >= len(text) for run, text in zip(alone, texts, strict=True))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_only_the_shards_in_the_index_are_read(folder_of, tmp_path, dtype):
    folder = shutil.copytree(folder_of("custom_voice"), tmp_path / "model")
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    index = {"weight_map": dict.fromkeys(weights, "model-1.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({name: -w for name, w in weights.items()}, folder / "model_old.safetensors")
    pairs = zip(logits(folder, dtype), logits(folder_of("custom_voice"), dtype), strict=True)
    for ours, expected in pairs:
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("decoder", ["talker.model", "talker.code_predictor.model"])
def test_a_stored_weight_that_would_be_ignored_is_refused(folder_of, tmp_path, decoder, dtype):
    folder = shutil.copytree(folder_of("custom_voice"), tmp_path / "model")
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    layer = f"{decoder}.layers.0.self_attn.q_proj"
    weights[f"{layer}.bias"] = weights[f"{layer}.weight"][:, 0].clone()
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=f"no place for, such as {layer}.bias"):
        build(Qwen3TTSTalker, folder, dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        ("int8", {"logit_scale": 2}),
        ("int8", {"hidden_act": "gelu"}),
        ("float32", {"is_causal": False}),
        ("float32", {"layer_types": ["sliding_attention"] * 2}),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(folder_of, tmp_path, dtype, change):
    folder = shutil.copytree(folder_of("custom_voice"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["talker_config"]["code_predictor_config"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=next(iter(change))):
        build(Qwen3TTSTalker, folder, dtype=dtype)
