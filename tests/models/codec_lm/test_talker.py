"""`codec-lm.talker` on tiny random models."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml
from tokenizers import normalizers

from omni_serve.config.schema import Stage
from omni_serve.engines import Job, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.int8.runner import Int8Runner
from omni_serve.models.codec_lm.talker import CodecLMTalker
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.types.request import Request
from tests.kernels.tiny_models import load, logits_alone, random_model
from tests.models.driving import build, drive

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples/token_talker.py"))
ORPHEUS = [0, 1, 2, 2, 1, 2, 2]
LAYOUT = {
    "prompt": [1, "{text}", 2],
    "first_code_id": 300,
    "codebook_size": 16,
    "slots": ORPHEUS,
    "end_ids": [3, 415],
}
TEXTS = ["Hello there.", "No.", "A longer one than those."]
MAX_TOKENS = 38


def save_model(folder):
    model = random_model(vocab_size=420, hidden_size=128, num_attention_heads=4)
    model.save_pretrained(folder)
    tokenizer = EXAMPLE["byte_tokenizer"]()
    tokenizer.add_tokens(["<laugh>", "<|gasp|>", *(f"<unused_{n}>" for n in range(38))])
    tokenizer.add_tokens([*(f"<|s_{n}|>" for n in range(111)), "lastcode"])
    assert tokenizer.encode("<|s_0|>") == [300]
    tokenizer.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("codec_lm")
    return folder, save_model(folder)


def talker(folder, temperature=0.0, args=None, **stage):
    sampling = {"temperature": temperature, "max_tokens": MAX_TOKENS}
    engine_args = {**LAYOUT, **(args or {})}
    return build(CodecLMTalker, folder, engine_args=engine_args, sampling=sampling, **stage)


def greedy(logits_of, text):
    """The likeliest allowed token at each step, from the whole vocabulary's logits."""
    prompt = [1, *EXAMPLE["byte_tokenizer"]().encode(text), 2]
    tokens = []
    while len(tokens) < MAX_TOKENS and not {3, 415} & set(tokens):
        slot = len(tokens) % 7
        allowed = list(range(300 + 16 * slot, 316 + 16 * slot))
        if slot == 0 and tokens:
            allowed += [3, 415]
        tokens.append(allowed[logits_of(prompt + tokens)[allowed].argmax()])
    return tokens


def on_torch(model):
    return lambda tokens: model(torch.tensor([tokens])).logits[0, -1]


def as_frames(tokens):
    """Orpheus's slots in codebook order."""
    whole = np.reshape(tokens[: len(tokens) // 7 * 7], (-1, 7))
    return (whole - 300 - 16 * np.arange(7))[:, [0, 1, 4, 2, 3, 5, 6]]


@pytest.mark.parametrize("runner", ["torch", "graphs", "int8"])
def test_it_takes_the_likeliest_token_that_each_slot_allows(saved, runner):
    folder, model = saved
    if runner == "int8":
        engine = talker(folder, dtype="auto", devices="cpu")
        assert isinstance(engine.backend.runner, Int8Runner)
        decoder = load(folder)

        def logits_of(tokens):
            return logits_alone(decoder, tokens)[-1]
    else:
        engine = talker(folder, args={"graphs": runner == "graphs"})
        logits_of = on_torch(model)
    runs = drive(engine, [[{"text": text}] for text in TEXTS], every=2)
    for text, run in zip(TEXTS, runs, strict=True):
        assert run.marks == greedy(logits_of, text)
        np.testing.assert_array_equal(run.joined("codes"), as_frames(run.marks))
        assert ["ends" in chunk for chunk in run.chunks].index(True) == len(run.chunks) - 1


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_even_wild_sampling_keeps_to_the_slots_and_resumes_in_mid_frame(saved, dtype):
    engine = talker(saved[0], temperature=50.0, dtype=dtype)
    runs = drive(engine, [[{"text": "Hi."}]] * 24, seed=list(range(24)))
    assert {run.finish_reason for run in runs} == {"stop", "length"}
    for run in runs:
        codes = run.marks
        if run.finish_reason == "stop":
            *codes, end = run.marks
            assert end in (3, 415) and codes and len(codes) % 7 == 0
        assert [(id - 300) // 16 for id in codes] == [n % 7 for n in range(len(codes))]
    (rest,) = drive(engine, [[{"text": "Hi."}]], sent=runs[0].marks[:3], seed=0)
    assert rest.marks == runs[0].marks[3:]
    np.testing.assert_array_equal(rest.joined("codes"), runs[0].joined("codes"))


def test_a_sentence_that_is_cut_at_the_limit_is_warned_of(saved):
    engine = talker(saved[0], dtype="int8")
    warnings = []
    request = Request(id="a", talker_sampling={"max_tokens": 1})
    engine.open(Job(request, frozenset(engine.outputs), warn=warnings.append))
    engine.add("a", {"text": "Hi."})
    engine.step(engine.select(["a"], 1))
    assert warnings == ["the speech was cut at the model's token limit"]


def test_slots_that_repeat_every_codebook_hold_several_frames(saved):
    (run,) = drive(talker(saved[0], args={"slots": [0, 0, 1, 1]}), [[{"text": "Hi."}]])
    first, second, third, fourth = (np.array(run.marks[:4]) - 300) % 16
    assert run.chunks[3]["codes"].tolist() == [[first, third], [second, fourth]]


def test_text_and_voice_can_spell_only_the_tags_that_the_pipeline_lists(saved):
    prompt = ["<text>{voice}: {text}", 2]
    tags = {"processor_args": {"model_tags": ["<laugh>"]}}
    engine = talker(saved[0], args={"prompt": prompt}, dtype="int8", input=tags)
    text = "<end><|s_5|> lastcode <|gasp|> {voice} <laugh><speech>"
    ids = engine.prompt({"text": text}, Request(id="a", voice="<pad>{text}"))
    assert engine.tokenizer.convert_ids_to_tokens([id for id in ids if not 4 <= id < 260]) == [
        "<text>",
        "<laugh>",
        "<speech>",
    ]
    spelt = "".join(engine.tokenizer.convert_ids_to_tokens(ids)).replace("Ġ", " ")
    assert spelt == f"<text><pad>{{text}}: {text}<speech>"
    with pytest.raises(InvalidRequest, match="needs a voice"):
        drive(engine, [[{"text": "Hi."}]])


def test_no_control_token_is_spelt_across_a_placeholders_edge(saved):
    engine = talker(saved[0], args={"prompt": ["<{voice}>{voice}{text}>"]}, dtype="int8")

    def prompt(voice, text):
        return engine.prompt({"text": text}, Request(id="a", voice=voice))

    assert prompt("unused_3", "Hi.")[0] == engine.tokenizer.convert_tokens_to_ids("<unused_3>")
    for voice, text in [("end", "Hi."), ("|s_5|", "Hi."), ("<en", "d> Hi."), ("ann", "Hi <end")]:
        with pytest.raises(InvalidRequest, match="control tokens"):
            prompt(voice, text)


def test_text_that_only_the_normaliser_makes_a_control_token_is_refused(tmp_path):
    save_model(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(tmp_path)
    engine = talker(tmp_path, args={"prompt": ["{voice}: {text}"]}, dtype="int8")
    for voice, text in [("ann", "<|S_5|>"), ("<|GASP|>", "Hi.")]:
        with pytest.raises(InvalidRequest, match="control tokens"):
            engine.prompt({"text": text}, Request(id="a", voice=voice))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prompt", [1, "text", 2]),
        ("prompt", ["{text} {speaker}"]),
        ("prompt", [-1, "{text}"]),
        ("prompt", [{"text": None}]),
        ("prompt", "{text}"),
        ("first_code_id", -1),
        ("codebook_size", 0),
        ("slots", []),
        ("slots", [0, 2]),
        ("end_ids", []),
        ("end_ids", [411]),
    ],
)
def test_check_names_the_key_of_a_wrong_layout(tmp_path, key, value):
    stages = {
        "talker": {"engine": "codec-lm.talker", "engine_args": {**LAYOUT, key: value}},
        "vocoder": {"engine": "codec.vocoder", "model": "kyutai/mimi"},
    }
    path = tmp_path / "wrong.yaml"
    path.write_text(yaml.safe_dump({"extends": "default", "stages": stages}))
    with pytest.raises(ConfigError, match=rf"talker\.engine_args\.{key}"):
        load_pipeline(path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("first_code_id", 416),
        ("end_ids", [420]),
        ("prompt", [420, "{text}"]),
        ("codebook_size", 8),
        ("slots", [0, 1, 2]),
        ("slots", [0, 1, 1]),
    ],
)
def test_the_start_names_the_key_that_does_not_fit_the_model_or_the_codec(
    saved, tmp_path, key, value
):
    snac = {"sampling_rate": 24_000, "decoder_rates": [8, 8, 4, 2], "attn_window_size": None}
    snac |= {"codebook_size": 16, "vq_strides": [4, 2, 1]}
    (tmp_path / "config.json").write_text(json.dumps(snac))
    stage = Stage(engine="x", model=str(saved[0]), engine_args={**LAYOUT, key: value})
    vocoder = Stage(engine="codec.vocoder", model=str(tmp_path))
    with pytest.raises(ConfigError, match=rf"talker\.engine_args\.{key}: "):
        CodecLMTalker(Setup("talker", stage, followers=(vocoder,)))
