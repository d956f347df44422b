import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.backends.decoding.reply import ReplyParser


def parse(pieces, tools=True, in_reasoning=False, structured=False):
    parser = ReplyParser(tools, in_reasoning, structured)
    parts = [parser.feed(piece) for piece in pieces] + [parser.feed("", last=True)]
    return (
        "".join(part.text for part in parts),
        "".join(part.reasoning for part in parts),
        [call for part in parts for call in part.tool_calls],
    )


def call(arguments):
    return f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        ("<think>\nHm.</think>\n\nYes.", {}, ("Yes.", "Hm.", [])),
        ("Hm.</think>Yes.", {"in_reasoning": True}, ("Yes.", "Hm.", [])),
        ("One<think>hm</think> two", {}, ("One two", "hm", [])),
        ("<think>cut </thi", {}, ("", "cut </thi", [])),
        ("1 < 2 <thin", {}, ("1 < 2 <thin", "", [])),
        ("On it." + call({"a": 1}), {}, ("On it.", "", [{"name": "f", "arguments": '{"a": 1}'}])),
        (call({}) + "\n" + call({}), {}, ("", "", [{"name": "f", "arguments": "{}"}] * 2)),
        (call({}), {"tools": False}, (call({}), "", [])),
        (
            call({"a": "</tool_call>"}),
            {},
            ("", "", [{"name": "f", "arguments": '{"a": "</tool_call>"}'}]),
        ),
        (call({"a": "xyz"})[:-18], {}, ("", "", [{"name": "f", "arguments": '{"a": "x'}])),
        ("<tool_call>oops</tool_call>", {}, ("", "oops", [])),
        ('<think>a</think>["<think>"]', {"structured": True}, ('["<think>"]', "a", [])),
    ],
)
def test_parts_are_told_apart_whole_and_a_character_at_a_time(reply, options, expected):
    assert parse([reply], **options) == expected
    assert parse(reply, **options) == expected


def test_plain_text_is_not_held_back():
    assert ReplyParser(True, False).feed("a < b, so").text == "a < b, so"


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<", "</t", " ", "\n", "a", '"']


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from([*FRAGMENTS, call({"a": 1})])).map("".join),
    st.lists(st.integers(0, 120)),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_cuts_do_not_matter(reply, cuts, options):
    edges = [0, *sorted(cuts), None]
    pieces = [reply[start:end] for start, end in itertools.pairwise(edges)]
    assert parse(pieces, *options) == parse([reply], *options) == parse(reply, *options)
