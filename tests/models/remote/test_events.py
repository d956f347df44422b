import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.models.remote.client import read_events
from omni_serve.models.remote.errors import AttemptFailed
from omni_serve.models.remote.events import MAX_HELD_BYTES, CompletionReader
from omni_serve.types.query import Query
from tests.models.remote.upstream import delta


def read(*events):
    completion = CompletionReader(Query())
    chunks = [completion.feed(json.dumps(event)) for event in events]
    last, reason = completion.finish()
    return [chunk for chunk in [*chunks, last] if chunk], reason


def events_in(pieces):
    async def body():
        for piece in pieces:
            yield piece

    async def collect():
        return [event async for event in read_events(body())]

    return asyncio.run(collect())


def call(index=None, id=None, **function):
    return delta(tool_calls=[{"index": index, "id": id, "function": function}])


@settings(deadline=None, derandomize=True)
@given(
    st.lists(st.text("aé \u2028\x85\n:")),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.integers(0, 200)),
)
def test_events_are_the_same_however_the_bytes_are_cut(texts, end, cuts):
    events = [json.dumps(text, ensure_ascii=False) for text in texts]
    wire = "".join(f": ping{end}data: [{end}data:{event}]{end}{end}" for event in events).encode()
    edges = [0, *sorted(cuts), None]
    pieces = [wire[edges[i] : edges[i + 1]] for i in range(len(cuts) + 1)]
    assert [json.loads(event)[0] for event in events_in(pieces)] == texts


def test_an_endless_event_or_call_is_refused():
    with pytest.raises(AttemptFailed, match="an event of more than"):
        events_in([b"data: " + b"x" * MAX_HELD_BYTES])
    line = b"data: " + b"x" * (MAX_HELD_BYTES // 4) + b"\n"
    with pytest.raises(AttemptFailed, match="an event of more than"):
        events_in([line] * 5)
    assert len(events_in([line, b"\n"] * 5)) == 5
    with pytest.raises(AttemptFailed, match="tool calls of more than"):
        read(*[call(0, arguments="x" * (MAX_HELD_BYTES // 2))] * 2)


@pytest.mark.parametrize(
    "events",
    [
        [
            *(call(0, "x", name="f"), call(1, "y", name="g"), call(0, arguments='{"a"')),
            call(0, arguments=":1}"),
        ],
        [call(0, "x", name="f", arguments='{"a":1}'), call(0, "y", name="g", arguments="{}")],
        [call(None, "x", name="f", arguments={"a": 1}), call(None, "y", name="g")],
    ],
    ids=["interleaved", "one index", "no index"],
)
def test_tool_calls_come_out_whole(events):
    (chunk,), reason = read(*events, delta("stop"))
    assert reason == "tool_calls"
    assert chunk["tool_calls"] == [
        {"name": "f", "arguments": '{"a":1}'},
        {"name": "g", "arguments": "{}"},
    ]


@pytest.mark.parametrize(
    "thought",
    [
        [delta(reasoning_content="Hmm.")],
        [delta(reasoning="Hmm.")],
        [delta(content="<th"), delta(content="ink>Hmm.</think>\n")],
    ],
)
def test_reasoning_is_never_in_the_spoken_text(thought):
    chunks, _ = read(*thought, delta("stop", content="Yes."))
    assert "".join(chunk["text"] for chunk in chunks) == "Yes."
    assert "".join(chunk["reasoning"] or "" for chunk in chunks) == "Hmm."


def test_a_filtered_reply_says_so():
    chunks, reason = read(delta(content="Well"), delta("content_filter"))
    assert reason == "stop" and "content filter" in chunks[-1]["warnings"][0]
