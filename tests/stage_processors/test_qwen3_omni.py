import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.engines import Context
from omni_serve.errors import InvalidRequest, PayloadError
from omni_serve.payload import Chunk
from omni_serve.types.request import Request
from stage_processors.qwen3_omni import Chunking, talker2code2wav, thinker2talker


def first_chunk(**changes):
    """A system turn of two tokens, a user turn of three with one of media, and a header."""
    return Chunk(
        {
            "prompt_embeds": np.arange(8.0)[:, None],
            "prompt_hidden": np.array([[-3.0]]),
            "prompt_positions": np.tile(np.arange(8.0), (3, 1)),
            "media_mask": np.arange(8) == 3,
            "user_mask": np.isin(np.arange(8), [2, 3, 4]),
            "header_start": 5,
            "reply_embeds": np.array([[8.0]]),
            **{f"tts_{name}_embed": np.zeros(1) for name in ("bos", "eos", "pad")},
            **changes,
        }
    )


def test_the_talker_gets_the_user_turns_with_hidden_states_for_media():
    (payload,) = thinker2talker(first_chunk(), Context(Request(id="a")))
    assert payload["prompt"].ravel().tolist() == [2, -3, 4]
    assert payload["positions"].tolist() == [[0, 1, 2]] * 3
    assert (payload["header"].ravel().tolist(), payload["reply"].tolist()) == ([5, 6, 7], [[8]])


def test_a_missing_tts_embedding_is_named():
    with pytest.raises(PayloadError, match="tts_bos_embed"):
        list(thinker2talker(first_chunk(tts_bos_embed=None), Context(Request(id="a"))))


def test_a_prompt_without_an_assistant_turn_cannot_be_spoken():
    with pytest.raises(InvalidRequest, match="assistant turn"):
        list(thinker2talker(first_chunk(header_start=-1), Context(Request(id="a"))))


def regrouped(counts, live):
    context = Context(Request(id="a", live=live), Chunking())
    pieces = np.split(np.arange(sum(counts))[:, None], np.cumsum(counts)[:-1])
    chunks = [*(Chunk({"codes": piece}) for piece in pieces), Chunk({}, last=True)]
    return [p["codes"].ravel().tolist() for c in chunks for p in talker2code2wav(c, context)]


@given(st.lists(st.integers(0, 30), min_size=1, max_size=9), st.booleans())
def test_no_frame_is_lost_and_the_cuts_do_not_depend_on_arrival(counts, live):
    groups = regrouped(counts, live)
    assert [frame for group in groups for frame in group] == list(range(sum(counts)))
    assert groups == regrouped([sum(counts)], live)


def test_a_listener_gets_one_frame_first_and_a_batch_full_chunks():
    assert [len(group) for group in regrouped([100], True)] == [
        1,
        1,
        1,
        1,
        2,
        3,
        4,
        6,
        9,
        14,
        21,
        25,
        12,
    ]
    assert [len(group) for group in regrouped([60], False)] == [25, 25, 10]
