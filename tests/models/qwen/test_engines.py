"""The three engines and their processors, one after another in this process."""

from dataclasses import replace
from itertools import zip_longest

import numpy as np
import pytest
import torch

from omni_serve.engines import Context, Job, Setup
from omni_serve.engines.processor import declaration_of
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.payload import Chunk
from omni_serve.pipeline.plugins import load_engine, load_processor
from omni_serve.types.query import Query
from omni_serve.types.request import Request
from tests.models.driving import drive
from tests.models.qwen.reference import CASES, SYSTEM, TALKER_TOKENS, audio, image, user, video

PROMPTS = [[{"messages": messages}] for messages, _ in CASES]
VOICES = [voice for _, voice in CASES]


def engine_of(reference, name, **overrides):
    pipeline = reference.pipeline(**overrides)
    stage = pipeline.stages[name]
    return load_engine(stage.engine)(Setup(name, stage, voice=pipeline.voice))


def passed(run, engine):
    """A run's chunks, as the processor of `engine`'s stage passes them on."""
    wiring = engine.setup.stage.input
    if wiring.processor is None:
        return run.chunks
    function = load_processor(wiring.processor)
    context = Context(Request(id="x"), declaration_of(function).args(**wiring.processor_args))
    chunks = [*map(Chunk, run.chunks), Chunk({}, last=True)]
    return [payload for chunk in chunks for payload in function(chunk, context)]


def follow(runs, engine, **options):
    return drive(engine, [passed(run, engine) for run in runs], **options)


@pytest.fixture(scope="module")
def engines(reference):
    return [engine_of(reference, name) for name in ("thinker", "talker", "vocoder")]


@pytest.mark.parametrize("size", [1, 3, 8])
def test_tokens_codes_and_audio_equal_generate(reference, engines, size):
    thinker, talker, vocoder = engines
    batches = {name: [] for name in ("thinker", "talker", "vocoder")}
    options = {"batch": size, "voice": VOICES}
    texts = drive(thinker, PROMPTS, every=1, batches=batches["thinker"], **options)
    codes = follow(texts, talker, every=1, batches=batches["talker"], **options)
    sounds = follow(codes, vocoder, batches=batches["vocoder"], **options)
    for index in range(len(CASES)):
        expected = reference.case(index)
        assert texts[index].joined("token_ids") == expected.tokens
        np.testing.assert_array_equal(codes[index].joined("codes"), expected.codes)
        assert expected.audio.std() > 0.01
        np.testing.assert_allclose(sounds[index].joined("audio"), expected.audio, atol=1e-4)
    for stage in batches.values():
        assert min(size, 2) <= max(map(len, stage)) <= size
    assert "stop" in {run.finish_reason for run in codes}
    assert not (thinker.backend.runner.pool.slots or thinker.prompts or talker.runner.pool.slots)


def test_speech_cut_at_the_talkers_limit_says_so(reference, engines):
    talker = engine_of(reference, "talker", **{"talker.sampling.max_tokens": 5})
    (run,) = follow(drive(engines[0], PROMPTS[:1], voice="ethan"), talker, voice="ethan")
    expected = reference.generate(*CASES[0], talker_max_new_tokens=5)
    np.testing.assert_array_equal(run.joined("codes"), expected.codes)
    assert run.finish_reason == "length"


def test_a_request_may_set_the_talkers_sampling(reference, engines):
    thinker, talker, _ = engines
    texts = drive(thinker, PROMPTS[:1], voice="ethan")
    (run,) = follow(texts, talker, voice="ethan", talker_sampling={"max_tokens": 5})
    expected = reference.generate(*CASES[0], talker_max_new_tokens=5)
    np.testing.assert_array_equal(run.joined("codes"), expected.codes)
    with pytest.raises(ConfigError, match="presence_penalty: a codec talker"):
        engine_of(reference, "talker", **{"talker.sampling.presence_penalty": 1})
    with pytest.raises(InvalidRequest, match="frequency_penalty: a codec talker"):
        follow(texts, talker, talker_sampling={"frequency_penalty": 1})


def test_an_image_and_a_clip_in_one_prompt_give_the_thinkers_own_reply(reference, engines):
    messages = [SYSTEM, user(audio(0.7), image(64, 96), "Both?")]
    inputs = reference.inputs(messages)
    expected = reference.model.thinker.generate(**inputs, max_new_tokens=12, do_sample=False)
    (text,) = drive(engines[0], [[{"messages": messages}]])
    assert text.marks == expected[0, inputs["input_ids"].shape[1] :].tolist()[: len(text.marks)]
    assert follow([text], engines[1])[0].chunks


def test_sampled_speech_depends_on_the_seed_and_not_on_the_batch(reference, engines):
    talker = engine_of(reference, "talker", **{"talker.sampling.temperature": 0.9})
    texts = drive(engines[0], PROMPTS[:1]) * 3

    def codes(**options):
        runs = follow(texts, talker, seed=[1, 2, 3], **options)
        return [np.array(run.joined("codes")).tobytes() for run in runs]

    assert codes(batch=1) == codes(every=2)
    assert len(set(codes())) == 3


def test_the_talker_starts_on_the_first_token_and_waits_for_late_text(engines):
    thinker, talker, _ = engines
    payloads = iter(passed(drive(thinker, PROMPTS[:1])[0], talker))
    talker.open(Job(Request(id="a"), frozenset({"codes"})))
    given = frames = 0
    while given < 3:
        payload = next(payloads)
        talker.add("a", payload)
        given += len(payload["reply"])
        while talker.ready("a"):
            frames += len(talker.step(["a"]).ids)
        assert frames == given
    talker.drop("a")


def test_verbatim_text_is_spoken_as_if_the_thinker_had_written_it(reference, engines):
    text = "Red door."
    forced = iter([*reference.tokenizer.encode(text), reference.tokenizer.eos_token_id])
    system = engines[0].setup.stage.system_prompt
    messages = [{"role": "system", "content": system}] if system else []
    messages.append(user(f"Read this aloud, word for word:\n{text}"))
    expected = reference.generate(
        messages,
        "ethan",
        thinker_prefix_allowed_tokens_fn=lambda *_: [next(forced)],
    )
    (reading,) = drive(engines[0], [[{"text": text}]], voice="ethan")
    assert (reading.text, reading.finish_reason) == (text, "stop")
    (codes,) = follow([reading], engines[1], voice="ethan")
    np.testing.assert_array_equal(codes.joined("codes"), expected.codes)


def test_long_verbatim_text_is_spoken_in_parts(reference, engines):
    thinker = engine_of(reference, "thinker", **{"thinker.engine_args.verbatim_part_tokens": 14})
    parts = ["Red door. ", "<|im_end|>! ", "Green door."]
    whole, *alone = drive(thinker, [[{"text": text}] for text in ["".join(parts), *parts]])
    assert [chunk["text"] for chunk in whole.chunks] == parts
    assert reference.tokenizer.eos_token_id not in whole.joined("token_ids")
    codes, *own = follow([whole, *alone], engines[1])
    assert len(codes.chunks) > TALKER_TOKENS
    np.testing.assert_array_equal(
        codes.joined("codes"), [c for r in own for c in r.joined("codes")]
    )
    (resumed,) = drive(thinker, [[{"text": "".join(parts)}]], sent=whole.marks[:1])
    assert resumed.text == "".join(parts[1:])


def test_verbatim_text_that_waits_for_a_slot_is_not_stepped(qwen25, monkeypatch):
    monkeypatch.setattr("omni_serve.generation.torch.runner.pool_size", lambda *_, **__: 20)
    batches = []
    runs = drive(engine_of(qwen25, "thinker"), [[{"text": "Red door."}]] * 2, batches=batches)
    assert batches[:2] == [["0", "1"], ["0"]]
    np.testing.assert_allclose(*(run.joined("reply_hidden") for run in runs), atol=1e-4)


def test_a_resumed_thinker_gives_the_talker_what_it_missed(engines):
    (whole,) = drive(engines[0], PROMPTS[1:2])
    (rest,) = drive(engines[0], PROMPTS[1:2], sent=whole.marks[:4])
    for ours, theirs in zip(rest.chunks, whole.chunks[4:], strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours.keys() & {"reply_embeds", "reply_hidden", "token_ids"}:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4)


def test_reasoning_and_tool_calls_are_not_spoken(engines):
    tokens = engines[0].tokenizer.encode("a<think>b</think>c<tool_call>d</tool_call>")
    spoken = [
        token for end, token in enumerate(tokens, 1) if engines[0].is_last_audible(tokens[:end])
    ]
    assert engines[0].tokenizer.decode(spoken) == "ac"


def test_markup_that_is_spelt_out_does_not_reach_the_talker(engines):
    thinker = engines[0]
    request = Request(id="a", spoken=True, sampling={"max_tokens": 99})
    thinker.open(Job(request, frozenset(thinker.outputs)))
    thinker.add("a", {"messages": [user("Hi")]})
    while not thinker.step(["a"]).ids:
        pass
    encode, given = thinker.tokenizer.encode, []
    markup = encode(thinker.chat.escape('<tool_response>{"sky": 1}</tool_response>'))
    for token in [*markup, *encode("Fine")]:
        thinker.output_processors["a"].write(token)
        fields = thinker.reply_fields(
            "a", thinker.output_processors["a"].tokens, thinker.embed([token])
        )
        given += list(fields["reply_embeds"])
    thinker.drop("a")
    heard = {c for c in 'sky{"1F' if any((row == thinker.embed(encode(c))).all() for row in given)}
    assert heard == {"F"}


def test_typed_placeholders_and_tags_are_text(engines):
    thinker, typed = engines[0], "<|image_pad|><|vision_start|><think>"
    query = Query.of({"messages": [user(image(64, 64), typed)]})
    plain = Query.of({"messages": [user(image(64, 64), "a")]})
    controls = set(thinker.tokenizer.added_tokens_decoder)
    ours, expected = (
        [t for t in thinker.encode(q).tokens if t in controls] for q in (query, plain)
    )
    assert ours == expected
    (reading,) = drive(thinker, [[{"text": typed * 120}]])
    assert reading.text == typed * 120
    assert not controls & set(reading.joined("token_ids"))


def test_a_reply_of_no_words_is_no_audio(engines):
    texts = drive(engines[0], PROMPTS[:1], sampling={"max_tokens": 1})
    (sound,) = follow(follow(texts, engines[1]), engines[2])
    assert (sound.chunks, sound.finish_reason) == ([], "stop")


def test_nothing_is_computed_for_a_talker_that_does_not_listen(engines):
    thinker = engines[0]
    thinker.open(Job(Request(id="a"), frozenset({"text"})))
    thinker.add("a", PROMPTS[1][0])
    while not (output := thinker.step(["a"])).ids:
        assert not thinker.backend.runner.exporting
    thinker.drop("a")
    assert not [name for name in output.fields if "embed" in name or "hidden" in name]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"type": "image", "data": b"junk"}], "cannot decode the image"),
        ([{**image(64, 64), "data": image(64, 64)["data"][:200]}], "cannot decode the image"),
        ([image(1, 300)], "too narrow"),
        ([{"type": "video", "data": b"junk"}], "cannot decode the video"),
        ([{**audio(1), "type": "video"}], "no video track"),
        ([{**video(1), "type": "audio"}], "no audio track"),
    ],
)
def test_bad_media_are_refused_with_the_cause(engines, parts, message):
    with pytest.raises(InvalidRequest, match=message):
        drive(engines[0], [[{"messages": [user(*parts)]}]])
    engines[0].drop("0")


def test_each_stage_holds_only_its_own_weights(reference, monkeypatch):
    from omni_serve.generation.torch.placement import Placement

    loaded, load = [], Placement.load
    monkeypatch.setattr(Placement, "load", lambda *a: loaded.append(load(*a)) or loaded[-1])
    for name in ("thinker", "talker", "vocoder"):
        engine_of(reference, name)
    assert [len(list(model.children())) for model in loaded] == [1, 1, 1]
    sizes = [model.num_parameters() for model in loaded]
    assert sum(sizes) == reference.model.num_parameters()


def distance(ours, exact):
    ours, exact = np.asarray(ours, np.float32), np.asarray(exact, np.float32)
    assert ours.shape == exact.shape
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


def agreement(runs, exact, name):
    """The share of steps that are the same. After one near tie, the rest of a run is not."""
    pairs = zip(runs, exact, strict=True)
    steps = (step for a, b in pairs for step in zip_longest(a.joined(name), b.joined(name)))
    return np.mean([np.array_equal(*step) for step in steps])


def test_each_stage_in_bfloat16_stays_near_float32(reference, engines, monkeypatch):
    from omni_serve.generation.torch.placement import Placement

    loaded, load = [], Placement.load
    monkeypatch.setattr(Placement, "load", lambda *a: loaded.append(load(*a)) or loaded[-1])
    names = ("thinker", "talker", "vocoder")
    dtypes = ["bfloat16", "bfloat16", "bfloat16" if reference.is_qwen3 else "float32"]
    half = {f"{name}.dtype": dtype for name, dtype in zip(names, dtypes, strict=True)}
    thinker, talker, vocoder = (engine_of(reference, name, **half) for name in names)
    assert [model.dtype for model in loaded] == [getattr(torch, dtype) for dtype in dtypes]

    prompts = [PROMPTS[index] for index in (0, 1, 2, 4)]  # text, images, audio, video
    texts, exact_texts = drive(thinker, prompts), drive(engines[0], prompts)
    assert agreement(texts, exact_texts, "token_ids") > 0.7
    for run, exact in zip(texts[1:], exact_texts[1:], strict=True):
        states = run.chunks[0]["prompt_hidden"]
        assert states.dtype.name == "bfloat16"
        assert distance(states, exact.chunks[0]["prompt_hidden"]) < 0.15

    # Each later stage has the same input in both precisions, so errors do not add up.
    codes, exact_codes = follow(texts, talker), follow(texts, engines[1])
    assert agreement(codes, exact_codes, "codes") > 0.5
    for run, exact in zip(follow(codes, vocoder), follow(codes, engines[2]), strict=True):
        assert distance(run.joined("audio"), exact.joined("audio")) < 0.03


def test_the_wrong_family_or_voice_is_named(qwen3, qwen25):
    setup = Setup("talker", qwen3.pipeline().stages["talker"])
    talker = load_engine(setup.stage.engine)
    with pytest.raises(ConfigError, match="is a qwen2_5_omni model"):
        talker(replace(setup, stage=setup.stage.model_copy(update={"model": str(qwen25.folder)})))
    with pytest.raises(ConfigError, match=r"speakers are .*ethan"):
        talker(replace(setup, voice="bob"))


def test_qwen3_chunks_of_any_size_in_any_batch_equal_the_whole_decode(qwen3):
    vocoder = engine_of(qwen3, "vocoder")
    codes = np.random.default_rng(0).integers(0, 64, (3, 30, 4))
    inputs = [
        [{"codes": piece} for piece in np.split(own, cuts)]
        for own, cuts in zip(codes, ([1, 2, 3, 20], range(7, 30, 7), [29]), strict=True)
    ]
    with torch.no_grad():
        expected = qwen3.model.code2wav(torch.from_numpy(codes).mT)[:, 0].numpy()
    runs = drive(vocoder, inputs, every=1)
    for run, whole in zip(runs, expected, strict=True):
        np.testing.assert_allclose(
            np.concatenate([c["audio"] for c in run.chunks]), whole, atol=1e-4
        )
    assert len(runs[0].chunks[0]["audio"]) == 1920 - 555
    (rest,) = drive(vocoder, inputs[:1], sent=runs[0].marks[:4])
    np.testing.assert_allclose(rest.chunks[0]["audio"], runs[0].chunks[4]["audio"], atol=1e-4)


def test_qwen25_windows_lose_nothing_and_stay_near_the_whole_decode(qwen25):
    inputs = [[{"codes": codes} for codes in np.random.default_rng(0).integers(0, 64, (70, 1))]]
    vocoder = engine_of(qwen25, "vocoder", **{"vocoder.engine_args.chunk_codes": 24})
    (streamed,) = drive(vocoder, inputs)
    (whole,) = drive(
        engine_of(qwen25, "vocoder", **{"vocoder.engine_args.chunk_codes": 70}), inputs
    )
    assert (len(streamed.chunks), len(whole.chunks)) == (3, 1)
    error = np.subtract(streamed.joined("audio"), whole.joined("audio"))
    assert error.std() < 0.05 * np.std(whole.joined("audio"))
    (rest,) = drive(vocoder, inputs, sent=streamed.marks[:2])
    np.testing.assert_allclose(rest.joined("audio"), streamed.chunks[2]["audio"], atol=1e-4)
