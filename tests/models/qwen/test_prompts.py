"""What of a prompt reaches the talker, and settings that are refused."""

import numpy as np
import pytest

from omni_serve.errors import ConfigError
from omni_serve.models.qwen import media
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.types.query import Query
from tests.models.driving import drive
from tests.models.qwen.reference import CASES, image, user, video
from tests.models.qwen.test_engines import engine_of, passed


def talkers_reply(qwen3, prompt, **overrides):
    """The thinker, its run, and the rows that the talker gets as the reply."""
    thinker = engine_of(qwen3, "thinker", **overrides)
    (run,) = drive(thinker, [[prompt]])
    payloads = passed(run, engine_of(qwen3, "talker"))
    return thinker, run, np.concatenate([payload["reply"] for payload in payloads])


@pytest.mark.parametrize("prompt", [{"messages": CASES[1][0]}, {"text": "Red door."}])
def test_the_empty_tags_of_a_template_that_skips_reasoning_are_not_spoken(qwen3, prompt):
    skipping = {"thinker.chat_template_kwargs": {"enable_thinking": False}}
    thinker, run, reply = talkers_reply(qwen3, prompt, **skipping)
    assert thinker.chat.render(Query.of({"messages": CASES[0][0]})).endswith("</think>\n\n")
    tokens = run.joined("token_ids")[: None if "text" in prompt else -1]
    assert tokens
    np.testing.assert_array_equal(reply, thinker.embed(tokens))


@pytest.mark.parametrize(("begun", "heard"), [("<think>\nHm", ""), ("<think>a</think>\nSo", "So")])
def test_reasoning_that_the_prompt_holds_or_leaves_open_is_not_spoken(qwen3, begun, heard):
    encode = qwen3.tokenizer.encode
    ids = encode(f"<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n{begun}")
    thinker, run, reply = talkers_reply(qwen3, {"prompt_token_ids": ids})
    written = run.joined("token_ids")[:-1]
    assert written
    np.testing.assert_array_equal(reply, thinker.embed(encode(heard) + written if heard else []))


def test_a_part_sets_its_own_fps_and_max_pixels(qwen3):
    def seen(part, thinker):
        (run,) = drive(thinker, [[{"messages": [user(part, "What?")]}]])
        return run.chunks[0]["prompt_tokens"], run.marks

    usual, clip, picture = engine_of(qwen3, "thinker"), video(25, rate=10), image(256, 256)
    slow = engine_of(qwen3, "thinker", **{"thinker.engine_args.video_fps": 0.5})
    assert seen(clip | {"fps": 0.5}, usual) == seen(clip, slow) != seen(clip, usual)
    assert seen(picture | {"max_pixels": 1024}, usual)[0] < seen(picture, usual)[0]


def test_a_video_encoded_in_pieces_gives_the_same_reply(reference, monkeypatch):
    monkeypatch.setattr(media, "_MAX_PATCHES_PER_PASS", 1)
    thinker, passes = engine_of(reference, "thinker"), []
    (encoder,) = (
        m for name, m in thinker._encoders.thinker.named_modules() if name.endswith("visual")
    )
    encoder.register_forward_hook(lambda *_: passes.append(1))
    (run,) = drive(thinker, [[{"messages": CASES[4][0]}]])
    assert (run.joined("token_ids"), len(passes)) == (reference.case(4).tokens, 3)


@pytest.mark.parametrize("name", ["qwen3-omni", "qwen3-omni-vllm", "qwen2.5-omni"])
def test_the_thinker_has_its_makers_prompt_for_speech(name):
    assert load_pipeline(name).stages["thinker"].system_prompt.startswith("You are Qwen")


@pytest.mark.parametrize(
    ("name", "graphs", "message"),
    [("qwen2.5-omni", True, "not causal"), ("qwen3-omni", "always", "'auto', True or False")],
)
def test_graphs_that_cannot_be_had_are_refused(name, graphs, message):
    with pytest.raises(ConfigError, match=message):
        load_pipeline(name, overrides={"vocoder.engine_args.graphs": graphs})
