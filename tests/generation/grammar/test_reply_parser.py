import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.generation.grammar.reply_parser import ReplyParser


def parse(pieces, tools=True, in_reasoning=False, structured=False, spoken=False):
    parser = ReplyParser(tools, in_reasoning, structured, spoken)
    parts = [parser.feed(piece) for piece in pieces] + [parser.feed("", last=True)]
    return (
        "".join(part.text for part in parts),
        "".join(part.reasoning for part in parts),
        [call for part in parts for call in part.tool_calls],
    )


def call(arguments):
    return f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>"


RESULT = '<tool_response>{"c": 18}</tool_response>'
TAGS = "<tool_response></tool_response>"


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
        (call({}), {"tools": False, "spoken": True}, ("", call({}).replace("\n", "", 1), [])),
        (RESULT + "\nIt is warm.", {}, ("It is warm.", RESULT, [])),
        (RESULT[:-5], {"tools": False, "spoken": True}, ("", RESULT[:-5], [])),
        ("<tool_response>\nWarm.</tool_response>", {}, ("Warm.", TAGS, [])),
        ("So:<tool_response>warm</tool_response>.", {}, ("So: warm.", TAGS, [])),
        ("Yes.</think></tool_call>", {}, ("Yes.", "</think></tool_call>", [])),
        ("Yes.<tool_resp", {}, ("Yes.", "<tool_resp", [])),
        ("<tool_call>oops</tool_call>", {}, ("", "oops", [])),
        ('<think>a</think>["<think>"]', {"structured": True}, ('["<think>"]', "a", [])),
    ],
)
def test_parts_are_told_apart_whole_and_a_character_at_a_time(reply, options, expected):
    assert parse([reply], **options) == expected
    assert parse(reply, **options) == expected


def test_plain_text_is_not_held_back():
    assert ReplyParser(True, False).feed("a < b, so").text == "a < b, so"


def test_stray_markup_is_reported_once():
    parser = ReplyParser(False, False, spoken=True)
    assert sum(len(parser.feed(piece).warnings) for piece in RESULT * 2) == 1


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<", "</t", " ", "\n", "a", '"']


@settings(max_examples=500)
@given(
    st.lists(
        st.sampled_from([*FRAGMENTS, "<tool_response>", "</tool_response>", "{", call({"a": 1})])
    ).map("".join),
    st.lists(st.integers(0, 120)),
    st.tuples(*[st.booleans()] * 4),
)
def test_cuts_do_not_matter(reply, cuts, options):
    edges = [0, *sorted(cuts), None]
    pieces = [reply[start:end] for start, end in itertools.pairwise(edges)]
    assert parse(pieces, *options) == parse([reply], *options) == parse(reply, *options)
