"""A regression may break one variant of a family and leave the other, so each is compared."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from omni_serve.errors import InvalidRequest
from omni_serve.loading.checkpoint import checkpoint_folder
from omni_serve.models.causal_lm.engine import CausalLM
from omni_serve.models.causal_lm.vision.reader import load_processor
from omni_serve.types.query import Query
from tests.models import families
from tests.models.driving import build, drive

GREEDY = {"temperature": 0.0, "max_tokens": 10}
TEXTS = ["Hi", "Tell me about the weather on the hills today.", "Why?", "Count to three, please."]


def picture(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height // 14, width // 14, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((width, height)).save(file, "PNG")
    return file.getvalue()


def ask(*parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "data": part}
        for part in parts
    ]
    return {"messages": [{"role": "user", "content": content}]}


SEEING = [
    ask(picture(112, 84), "What is this?"),
    ask("Only words here."),
    ask("Compare ", picture(56, 140, 1), " with ", picture(84, 84, 2)),
    ask(picture(112, 84, 3), "What is this?"),
    ask("Hi"),
]


def generate(model, folder, prompt):
    """transformers' own reply, alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(
        prompt["messages"], tokenize=False, add_generation_prompt=True
    )
    parts = prompt["messages"][0]["content"]
    if images := [Image.open(io.BytesIO(part["data"])) for part in parts if "data" in part]:
        processor = load_processor(folder, model.config, tokenizer)
        inputs = processor(text=[text], images=[images], return_tensors="pt")
    else:
        inputs = tokenizer([text], return_tensors="pt", return_token_type_ids=False)
    reply = model.generate(**inputs, max_new_tokens=GREEDY["max_tokens"], do_sample=False)
    return reply[0, inputs["input_ids"].shape[1] :].tolist()


def replies(engine, prompts, **options):
    runs = drive(engine, [[prompt] for prompt in prompts], sampling=GREEDY, **options)
    return [run.joined("token_ids") for run in runs]


def check_mixed_batch(model, folder, prompts, batched=True):
    """Requests join one by one, so that parts of prompts and replies share their passes."""
    engine, batches = build(CausalLM, folder, max_batch_tokens=16), []
    expected = [generate(model, folder, prompt) for prompt in prompts]
    assert len(set(map(tuple, expected))) == len(prompts), "the replies ignore their prompts"
    assert replies(engine, prompts, every=2, batches=batches) == expected
    assert (max(map(len, batches)) >= 3) == batched
    return engine


@pytest.fixture(scope="module")
def ernie(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ernie")
    return families.write(families.ERNIE, folder), folder


@pytest.mark.parametrize("family", families.FAMILIES)
def test_text_in_a_mixed_batch_equals_generate(family, tmp_path):
    engine = check_mixed_batch(families.write(family, tmp_path), tmp_path, list(map(ask, TEXTS)))
    assert ("image" in engine.abilities.prompts) == (family == families.ERNIE)


@pytest.mark.parametrize("shared", [2, 0])
def test_ernie_with_and_without_images_equals_generate(shared, tmp_path):
    model = families.write(families.ERNIE, tmp_path, moe_num_shared_experts=shared)
    check_mixed_batch(model, tmp_path, SEEING)


@pytest.mark.parametrize("experts", ["shared_experts", "vision_moe.experts", "text_moe.experts"])
def test_each_kind_of_expert_shapes_the_reply(experts, ernie):
    """Otherwise the comparisons above could not notice one being skipped."""
    engine = build(CausalLM, ernie[1], engine_args={"prefix_cache_gib": 0})
    before = replies(engine, SEEING)
    for name, weight in engine.backend.runner._model.named_parameters():
        if experts in name:
            weight.zero_()
    changed = [old != new for old, new in zip(before, replies(engine, SEEING), strict=True)]
    in_text = experts != "vision_moe.experts"
    assert changed == [True, in_text, True, True, in_text]


def test_steps_of_fixed_shapes_go_on_from_a_picture_that_has_fewer_positions_than_tokens(ernie):
    engine = build(CausalLM, ernie[1], max_batch_tokens=16, engine_args={"graphs": True})
    assert replies(engine, SEEING, every=2) == [generate(*ernie, prompt) for prompt in SEEING]


def test_prompts_with_images_wait_for_a_small_pool_or_go_outside_it(ernie, monkeypatch):
    expected = replies(build(CausalLM, ernie[1]), SEEING)
    monkeypatch.setattr("omni_serve.generation.torch.runner.pool_size", lambda *_, **__: 20)
    batches = []
    assert replies(build(CausalLM, ernie[1]), SEEING, batches=batches) == expected
    assert len(batches[1]) < len(SEEING)


def test_only_prompts_without_images_use_the_prefix_cache(ernie):
    """The two prompts with images have the same tokens."""
    engine = build(CausalLM, ernie[1])
    seeing = [SEEING[0], SEEING[3]]
    assert replies(engine, seeing, batch=1) == [generate(*ernie, prompt) for prompt in seeing]
    assert not engine.backend.prefix_cache.num_bytes
    reading = [ask(TEXTS[1]), ask(TEXTS[1] + " And tomorrow?")]
    assert replies(engine, reading, batch=1) == [generate(*ernie, prompt) for prompt in reading]
    assert engine.backend.prefix_cache.num_bytes


def test_a_reply_to_an_image_resumes_where_it_broke_off(ernie):
    engine = build(CausalLM, ernie[1])
    (whole,) = replies(engine, SEEING[:1])
    assert replies(engine, SEEING[:1], sent=whole[:4]) == [whole[4:]]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (ask(b"not a picture"), "cannot decode the image"),
        (ask(*[picture(168, 168)] * 15), "maximum context length"),
    ],
)
def test_a_bad_image_is_refused_and_harms_no_later_request(prompt, cause, ernie):
    engine = build(CausalLM, ernie[1])
    with pytest.raises(InvalidRequest, match=cause):
        replies(engine, [prompt])
    engine.drop("0")
    assert replies(engine, SEEING[:1]) == [generate(*ernie, SEEING[0])]


def test_a_typed_placeholder_beside_an_image_is_text(ernie):
    engine, typed = build(CausalLM, ernie[1]), "<|IMAGE_PLACEHOLDER|>"
    prompts = (Query.of(ask(picture(56, 56), text)) for text in (typed, "a"))
    ours, plain = (engine.encode(query).tokens for query in prompts)
    token = engine.tokenizer.convert_tokens_to_ids(typed)
    assert ours.count(token) == plain.count(token) > 0
    assert typed in engine.tokenizer.decode([each for each in ours if each != token])


def test_a_stage_that_exports_states_says_that_it_takes_no_images(ernie, caplog):
    engine = build(CausalLM, ernie[1], engine_args={"hidden_states": [-1]})
    assert "image" not in engine.abilities.prompts
    assert "takes no images here" in caplog.text


def test_a_template_that_reads_only_parts_still_gets_the_text(tmp_path):
    families.write("qwen3", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    engine = build(CausalLM, tmp_path, system_prompt="Be brief. ")
    assert engine.chat.render(Query.of(ask("Hello"))) == "Be brief. Hello"


def _qwen(family, **text):
    def write(folder, tokenizer):
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
        vision = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
        vision |= {"out_hidden_size": 128, "patch_size": 14, "deepstack_visual_indexes": [0]}
        transformers.Qwen2VLImageProcessorPil().save_pretrained(folder)
        return transformers.AutoConfig.for_model(
            family,
            text_config={
                **families.DECODER,
                "rope_parameters": {**rope, "partial_rotary_factor": 1.0},
                **text,
            },
            vision_config={**vision, "initializer_range": 0.1},
            image_token_id=tokenizer.image_token_id,
            video_token_id=tokenizer.video_token_id,
            vision_start_token_id=tokenizer.image_start_token_id,
            vision_end_token_id=tokenizer.image_end_token_id,
        )

    return write


def _gemma3(folder, tokenizer):
    names = {"boi_token": "<|IMAGE_START|>", "eoi_token": "<|IMAGE_END|>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, extra_special_tokens={**names, "image_token": "<|IMAGE_PLACEHOLDER|>"}
    )
    tokenizer.chat_template = families.TEMPLATE.replace("<|IMAGE_PLACEHOLDER|><|IMAGE_END|>", "")
    tokenizer.save_pretrained(folder)
    transformers.Gemma3ImageProcessorPil(size={"height": 56, "width": 56}).save_pretrained(folder)
    (folder / "processor_config.json").write_text('{"image_seq_length": 16}')
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    layers = ["sliding_attention", "full_attention"]
    return transformers.Gemma3Config(
        text_config={**families.DECODER, "sliding_window": 24, "layer_types": layers},
        vision_config={**vision, "intermediate_size": 32, "image_size": 56, "patch_size": 14},
        mm_tokens_per_image=16,
        image_token_index=tokenizer.image_token_id,
        tie_word_embeddings=False,
        initializer_range=0.1,
    )


@pytest.mark.parametrize(
    ("config_of", "batched"),
    [
        pytest.param(_qwen("qwen3_vl"), True, id="features at several layers"),
        pytest.param(_gemma3, True, id="attention in both directions, and a window"),
        pytest.param(
            _qwen("qwen3_5", layer_types=["linear_attention", "full_attention"]),
            False,
            id="recurrent layers",
        ),
    ],
)
def test_other_ways_to_take_images_equal_generate(config_of, batched, tmp_path):
    config = config_of(tmp_path, families.write_tokenizer(tmp_path))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma's starts at zero, which would blind it
            torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(tmp_path)
    check_mixed_batch(model, tmp_path, SEEING, batched)


@pytest.mark.models
def test_a_released_model_sees_the_picture(tmp_path):
    for file in Path(checkpoint_folder("HuggingFaceTB/SmolVLM-256M-Instruct")).iterdir():
        (tmp_path / file.name).symlink_to(file)
    # One tile instead of seventeen, to keep the test short.
    path = tmp_path / "preprocessor_config.json"
    settings = {**json.loads(path.read_bytes()), "do_image_splitting": False}
    path.unlink()
    path.write_text(json.dumps(settings))
    prompts = [ask("What is the capital of France?")]
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), "PNG")
        prompts.append(ask(file.getvalue(), "What colour is this? Answer in one word."))
    runs = drive(build(CausalLM, tmp_path), [[prompt] for prompt in prompts], sampling=GREEDY)
    for run, word in zip(runs, ("paris", "red", "blue"), strict=True):
        assert word in run.text.lower()
