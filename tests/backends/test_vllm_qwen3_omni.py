"""vLLM as the thinker of a tiny Qwen3-Omni, against transformers' generate()."""

from pathlib import Path

import numpy as np
import pytest

from omni_serve.errors import InvalidRequest
from scripts.tiny_qwen_omni import qwen3_settings, random_qwen3, write_qwen3
from tests.backends.vllm_stages import on_cpu, serving
from tests.models.qwen.reference import (
    CASES,
    PICTURE_TOKENS,
    TALKER_TOKENS,
    TEXT_TOKENS,
    Reference,
    audio,
    image,
    user,
    video,
)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    settings, folder = qwen3_settings(), tmp_path_factory.mktemp("qwen3")
    # What vLLM's CPU build needs, and keys that it reads from the released checkpoint.
    text = settings["thinker_config"]["text_config"]
    text.update(head_dim=32, tie_word_embeddings=False)
    text["rope_parameters"].update(mrope_section=[6, 5, 5], mrope_interleaved=True)
    settings["thinker_config"]["vision_config"].update(image_size=64, apply_vit_abs_pos_embed=True)
    write_qwen3(folder, random_qwen3(settings))
    return Reference("qwen3-omni", folder)


@pytest.fixture(scope="module")
def served(reference):
    overrides = {
        **on_cpu(max_model_len=512, max_picture_tokens=PICTURE_TOKENS, skip_mm_profiling=True),
        # The worker has a process of its own, as with several GPUs.
        "thinker.env.VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "thinker.system_prompt": None,
        "thinker.max_batch_size": 8,
        # Prompts are read in pieces, so media positions are spread over several steps.
        "thinker.max_batch_tokens": 23,
        "thinker.sampling": {"temperature": 0.0, "max_tokens": TEXT_TOKENS},
        "talker.sampling": {"temperature": 0.0, "max_tokens": TALKER_TOKENS},
        **{f"{stage}.devices": "cpu" for stage in ("talker", "vocoder")},
        **{f"{stage}.dtype": "float32" for stage in ("talker", "vocoder")},
    }
    with serving("qwen3-omni-vllm", str(reference.folder), overrides) as served:
        yield served


def prompt(index):
    messages, voice = CASES[index]
    return {"messages": messages, "voice": voice}


def check(result, expected):
    assert result.token_ids == expected.tokens
    assert expected.audio.std() > 0.01
    np.testing.assert_allclose(result.audio, expected.audio, atol=1e-4)


@pytest.mark.parametrize("index", range(len(CASES)))
def test_audio_equals_that_of_transformers(reference, served, index):
    check(served.ask(prompt(index)), reference.case(index))


def test_a_mixed_batch_equals_transformers(reference, served):
    for index, result in enumerate(served.ask_all(map(prompt, range(len(CASES))))):
        check(result, reference.case(index))


def test_a_picture_in_the_prefix_cache_still_gives_its_states(reference, served):
    messages = [user(image(64, 96), "Enough text to fill one of the cache's blocks. " * 4)]
    expected = reference.generate(messages, "ethan")
    assert served.ask({"messages": messages}, modalities=["text"]).token_ids == expected.tokens
    check(served.ask({"messages": messages}, voice="ethan"), expected)


@pytest.mark.parametrize("order", ["ai", "av", "ia", "aa", "aiv"])
def test_media_of_any_kinds_may_follow_each_other_directly(reference, served, order):
    media = {"a": audio(1.0), "i": image(64, 96), "v": video(2)}
    messages = [user(*(media[kind] for kind in order), "All?")]
    inputs = reference.inputs(messages)
    expected = reference.model.thinker.generate(**inputs, max_new_tokens=12, do_sample=False)
    result = served.ask({"messages": messages})
    reply = expected[0, inputs["input_ids"].shape[1] :].tolist()
    assert result.token_ids == reply[: len(result.token_ids)]
    assert result.audio.std() > 0.01
    assert served.thinker["restarts"] == 0


def test_verbatim_text_is_spoken(served):
    result = served.ask("Red door.", verbatim=True)
    assert result.text == "Red door." and result.audio.std() > 0.01


def test_a_damaged_image_fails_only_its_request(reference, served):
    with pytest.raises(InvalidRequest, match="cannot decode the image"):
        served.ask({"messages": [user({"type": "image", "data": b"not a picture"})]})
    check(served.ask(prompt(1)), reference.case(1))
    assert served.thinker["restarts"] == 0


def test_a_placeholder_in_the_text_is_text(served):
    assert served.ask({"messages": [user("<|image_pad|>", image(64, 64))]}).token_ids


def test_no_shared_memory_can_outlive_the_stage(served):
    mapped = {area.path for child in served.children() for area in child.memory_maps()}
    queues = [path for path in mapped if path.startswith("/dev/shm/psm_")]
    assert queues and not any(Path(path).exists() for path in queues)
