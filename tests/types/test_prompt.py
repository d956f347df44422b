import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.types.prompt import CHAT_OPTIONS, CONTENT, first_payload

LONG = "x" * 1001
TOOL = {"type": "function", "function": {"name": "f"}}


def first(fields, takes=(*CONTENT, *CHAT_OPTIONS, "image")):
    return first_payload(fields, takes, Limits(max_text_chars=1000))


def turn(**keys):
    return {"messages": [{"role": "user", "content": "Hi", **keys}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({**turn(), "tools": [{"function": {"name": "f", "description": LONG}}]}, "tools"),
        ({**turn(), "tools": [{"name": "f", "parameters": {LONG: {}}}]}, "tools"),
        ({**turn(), "json_schema": {"enum": [1] * 1001}}, "json_schema"),
        ({**turn(), "chat_template_kwargs": {"a": LONG}}, "chat_template_kwargs"),
        ({**turn(content="x" * 600), "json_schema": {"title": "x" * 600}}, "messages"),
        (turn(tool_calls=[{"function": {"name": "f", "arguments": {"a": LONG}}}]), "messages"),
        (turn(reasoning_content=LONG), "messages"),
        (turn(name=LONG), "messages"),
        (turn(role=LONG), "messages"),
        (turn(content=[{"type": "text", "text": "Hi", "note": LONG}]), "messages"),
        (turn(content=[{"type": "text", "text": ""}] * 1001), "messages"),
        ({"prompt_token_ids": [1] * 1001}, "prompt_token_ids"),
    ],
)
@pytest.mark.parametrize("takes", [(), (*CONTENT, *CHAT_OPTIONS)], ids=["outside", "built in"])
def test_all_text_counts_against_one_limit(fields, param, takes):
    with pytest.raises(InvalidRequest, match=r"limits\.max_text_chars") as caught:
        first(fields, takes)
    assert caught.value.param == param


@pytest.mark.parametrize(
    "fields",
    [
        turn(content="x" * 1000),
        turn(content=({"type": np.str_("text"), "text": np.str_("Hi"), "cache": True},), mood=3),
        turn(content=[{"type": "image", "data": b"x" * 5000}]),
        turn(tool_calls=({"name": "f", "arguments": "{}"},)),
        {"messages": ({"role": "assistant", "content": None}, *turn()["messages"])},
        {**turn(), "tools": (TOOL, {"type": "web_search"}), "tool_choice": "none"},
        {**turn(), "tools": [TOOL], "tool_choice": TOOL, "skip_special_tokens": 0},
        {"prompt_token_ids": (1,) * 1000},
    ],
)
def test_a_stage_receives_what_the_caller_wrote(fields):
    assert first(copy.deepcopy(fields))[0] == fields


def test_token_ids_may_be_an_array_and_undeclared_options_any_shape():
    assert first({"prompt_token_ids": np.arange(2)})[0] == {"prompt_token_ids": [0, 1]}
    odd = {**turn(), "tools": ["f"], "json_schema": "{}"}
    assert first(odd, takes=())[0] == odd


@pytest.mark.parametrize(
    ("fields", "says", "param"),
    [
        (turn(role=None), r"messages\[0\]\.role: Expected `str`", "messages"),
        (turn(content=[1] * 490_000), r"messages\[0\]\.content\[0\]: Expected", "messages"),
        (turn(content=[{"type": "text"}]), r"content\[0\]: a text part needs", "messages"),
        (turn(content=[{"type": "image", "data": "AA=="}]), "Expected `bytes`", "messages"),
        (turn(content=[{"type": "image"}]), "has no data", "messages"),
        ({"prompt_token_ids": [1, True]}, r"prompt_token_ids\[1\]", "prompt_token_ids"),
        ({**turn(), "tools": ["f"]}, r"tools\[0\]: Expected `object`", "tools"),
        ({**turn(), "json_schema": "{}"}, "json_schema: Expected", "json_schema"),
        ({**turn(), "tool_choice": "required"}, "needs tools", "tool_choice"),
        ({**turn(), "tools": [TOOL], "tool_choice": {"name": "g"}}, "named 'g'", "tool_choice"),
    ],
)
def test_a_wrong_shape_is_refused_by_its_path(fields, says, param):
    with pytest.raises(InvalidRequest, match=says) as caught:
        first(fields)
    assert caught.value.param == param


WORDS = st.sampled_from(["role", "content", "type", "text", "function", "name", "tool_calls", ""])
JUNK = st.recursive(
    st.none() | st.integers(0, 1) | WORDS,
    lambda value: st.lists(value, max_size=2) | st.dictionaries(WORDS, value, max_size=3),
    max_leaves=8,
)


@given(
    st.sampled_from(["messages", *CHAT_OPTIONS]), st.sampled_from(["content", "tool_calls"]), JUNK
)
def test_any_value_is_taken_or_refused_cleanly(key, inner, junk):
    for fields in ({**turn(), key: junk}, turn(**{inner: junk})):
        try:
            first(fields)
        except InvalidRequest as error:
            assert error.param in fields
