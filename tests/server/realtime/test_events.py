"""The protocol, against the parrot and the whistler."""

import base64
import io
import json
import wave

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.realtime import RealtimeSessionCreateRequest

from omni_serve.audio import g711
from tests.server.realtime.client import audio, joined, message, of, session

ENDLESS = "one two " + "sleep@vocoder " * 500
TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
MANUAL = {"input": {"turn_detection": None}}


@pytest.fixture
def client(server):
    with session(server) as client:
        yield client


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def test_a_reply_comes_in_openais_order_with_word_times_and_usage(client):
    events = client.ask("one two three")
    kinds = [event["type"] for event in events if not event["type"].endswith(".delta")]
    assert kinds == [
        *("response.created", "response.output_item.added", "conversation.item.added"),
        *("response.content_part.added", "response.output_audio.done"),
        *("response.output_audio_transcript.done", "response.content_part.done"),
        *("conversation.item.done", "response.output_item.done", "response.done"),
    ]
    assert joined(events) == "one two three" and len(audio(events)) == 2 * 14_400
    words = [tuple(word.values()) for event in events for word in event.get("words", ())]
    assert words == [("one", 0, 0.2), ("two", 0.2, 0.4), ("three", 0.4, 0.6)]
    response = events[-1]["response"]
    assert response["status"] == "completed"
    assert response["output"][0]["content"][0]["transcript"] == "one two three"
    assert (response["usage"]["input_tokens"], response["usage"]["total_tokens"]) == (5, 11)


def test_settings_add_up_and_reach_the_pipeline_and_a_response_overrides_them(client):
    client.update(instructions="Be brief.", audio={"output": {"voice": "onyx"}})
    shown = client.update(max_output_tokens=9, tools=[TOOL], audio={"output": {"speed": 1.5}})
    assert client.update(**shown) == shown
    client.ask("hello")
    seen = client.inspect(tool_choice={"type": "function", "name": "weather"}, instructions="Hi.")
    assert [(turn["role"], turn["content"]) for turn in seen["messages"]] == [
        *(("system", "Hi."), ("user", "hello"), ("assistant", "hello"))
    ]
    assert seen["tools"][0]["function"] == {"name": "weather", "parameters": {"type": "object"}}
    assert seen["tool_choice"] == {"name": "weather"}
    request = seen["request"]
    assert (request["voice"], request["speed"]) == ("high", 1.5)
    assert request["sampling"] == {"max_tokens": 9} and request["id"].startswith("resp_")
    assert client.inspect()["messages"][0]["content"] == "Be brief."


def test_null_turns_a_feature_off_and_otherwise_changes_nothing(client):
    hearing = {"transcription": {"language": "en"}, "turn_detection": {"threshold": 0.7}}
    shown = client.update(instructions="Hi.", audio={"input": hearing, "output": {"voice": "onyx"}})
    # As the SDK's own model is dumped, with every field that was not set.
    assert client.update(**RealtimeSessionCreateRequest(type="realtime").model_dump()) == shown
    assert client.update(audio={"input": None, "output": {"voice": None}}) == shown
    shown = client.update(audio={"input": {"transcription": {"language": None}}})
    assert shown["audio"]["input"]["transcription"] == {}
    off = client.update(audio={"input": dict.fromkeys(hearing)})["audio"]["input"]
    assert off["transcription"] is off["turn_detection"] is None


def test_semantic_vad_without_its_model_is_reported_as_what_it_becomes(client):
    asked = {"type": "semantic_vad", "eagerness": "low", "create_response": False}
    client.send("session.update", session={"audio": {"input": {"turn_detection": asked}}})
    updated = client.receive("session.updated")
    assert "turn_model" in updated["warnings"][0]
    vad = updated["session"]["audio"]["input"]["turn_detection"]
    assert (vad["type"], vad["silence_duration_ms"], vad["create_response"]) == (
        *("server_vad", 1000, False),
    )


@pytest.mark.parametrize(("name", "law"), [("pcmu", "ULAW"), ("pcma", "ALAW")])
def test_telephone_audio_goes_both_ways(client, name, law):
    format = {"type": f"audio/{name}"}
    output = {"format": format, "speed": 2}
    client.update(audio={"input": {"format": format, "turn_detection": None}, "output": output})
    events = client.ask("a b c d e f g h i j")
    assert len(audio(events)) == pytest.approx(8000, abs=80)
    assert pitch(g711.expand(audio(events), law), 8000) == pytest.approx(220, abs=5)
    assert [word for event in events for word in event.get("words", ())][-1]["end"] == 1

    client.append(audio(events), 160)
    client.send("input_audio_buffer.commit")
    client.sync()
    (part,) = client.inspect()["messages"][-1]["content"]
    with wave.open(io.BytesIO(bytes.fromhex(part["data"]))) as file:
        samples = np.frombuffer(file.readframes(10**6), "<i2")
        assert len(samples) / file.getframerate() == pytest.approx(1, abs=0.02)
        assert pitch(samples, file.getframerate()) == pytest.approx(220, abs=5)


def test_a_cleared_buffer_is_empty_and_transcription_without_a_listener_says_so(client):
    client.update(audio={"input": {"turn_detection": None, "transcription": {"model": "any"}}})
    client.append(bytes(48_000))
    client.send("input_audio_buffer.clear")
    client.receive("input_audio_buffer.cleared")
    client.send("input_audio_buffer.commit")
    assert client.receive("error")["error"]["code"] == "input_audio_buffer_commit_empty"
    client.append(bytes(4800))
    client.send("input_audio_buffer.commit")
    committed, added, _, failed = client.sync()
    assert committed["item_id"] == added["item"]["id"] == failed["item_id"]
    assert "no listening stage" in failed["error"]["message"]


def test_items_are_placed_retrieved_and_deleted(client):
    first, last = client.add("a"), client.add("c")
    client.add(message("b", "assistant"), previous_item_id=first)
    client.add(message("rules", "system"), previous_item_id="root")
    assert client.retrieve(last)["content"] == [{"type": "input_text", "text": "c"}]
    client.send("conversation.item.delete", item_id=first)
    assert client.receive("conversation.item.deleted")["item_id"] == first
    picture = {"type": "input_image", "image_url": "data:image/png;base64,AQI="}
    client.add({"type": "message", "role": "user", "content": [picture]})
    assert [turn["content"] for turn in client.inspect()["messages"]] == [
        *("rules", "b", [{"type": "text", "text": "c"}, {"type": "image", "data": "0102"}])
    ]


def test_a_function_is_called_in_silence_and_its_output_goes_back(client):
    client.update(tools=[TOOL])
    events = client.ask(CALL)
    (call,) = events[-1]["response"]["output"]
    (done,) = of(events, "response.function_call_arguments.done")
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})
    assert (done["call_id"], done["arguments"]) == (call["call_id"], call["arguments"])
    assert not audio(events)
    client.add({"type": "function_call_output", "call_id": call["call_id"], "output": "rain"})
    _, asked, answered = client.inspect()["messages"]
    assert asked["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo"}
    assert answered == {"role": "tool", "tool_call_id": call["call_id"], "content": "rain"}
    assert len(client.ask(CALL * 2)[-1]["response"]["output"]) == 2
    client.add(message("next", "system"))
    assert len(client.ask(CALL * 2, parallel_tool_calls=False)[-1]["response"]["output"]) == 1


def test_responses_outside_the_conversation_run_beside_it_and_leave_no_trace(server, client):
    known = client.add("known")
    client.send("response.create", response={"input": [message(ENDLESS)], "conversation": "none"})
    endless = client.receive("response.created")["response"]["id"]
    inputs = {str(n): message(f"text {n}") for n in range(9)}
    inputs["old"] = {"type": "item_reference", "id": known}
    for name, item in inputs.items():
        options = {"conversation": "none", "input": [item], "metadata": {"name": name}}
        client.send("response.create", response={**options, "output_modalities": ["text"]})
    events = [event for _ in inputs for event in client.until("response.done")]
    assert [e["response"]["metadata"]["name"] for e in of(events, "response.created")] == [*inputs]
    responses = [event["response"] for event in of(events, "response.done")]
    texts = {r["metadata"]["name"]: r["output"][0]["content"][0]["text"] for r in responses}
    assert texts == {**{str(n): f"text {n}" for n in range(9)}, "old": "known"}
    client.send("response.cancel", response_id=endless)
    assert client.until("response.done")[-1]["response"]["status"] == "cancelled"
    assert client.inspect()["messages"] == [{"role": "user", "content": "known"}]


def test_references_cannot_multiply_an_item_beyond_the_limits(client):
    url = "data:image/png;base64," + "A" * 1_000_000
    picture = {"type": "message", "role": "user", "content": [{"type": "input_image"}]}
    picture["content"][0]["image_url"] = url
    for item, limit in [("x" * 5000, "max_text_chars"), (picture, "max_media_bytes")]:
        reference = {"type": "item_reference", "id": client.add(item)}
        client.send("response.create", response={"input": [reference] * 50})
        error = client.receive("error")["error"]
        assert error["param"] == "response.input" and limit in error["message"]


def test_a_speech_only_model_reads_what_is_new_and_asks_no_thinker(server):
    with session(server, "gpt-4o-mini-tts") as client:
        client.update(instructions="Not to be read.")
        for text, words in [("inspect", 1), ("refuse this", 2)]:
            events = client.ask(text)
            assert joined(events) == text and len(audio(events)) == words * 9600
        again = {"type": "item_reference", "id": events[-1]["response"]["output"][0]["id"]}
        assert joined(client.respond(input=[again, message("too")])) == "refuse this\ntoo"


def test_a_speech_only_model_does_not_read_again_what_was_deleted_or_cancelled(server):
    with session(server, "tts-1") as client:
        for text in ("one", "two", "three"):
            events = client.ask(text)
            assert joined(events) == text
            reply_id = events[-1]["response"]["output"][0]["id"]
            client.send("conversation.item.delete", item_id=reply_id)
        client.add("sleep@vocoder " * 50)
        client.send("response.create")
        client.send("response.cancel")
        assert client.until("response.done")[-1]["response"]["status"] == "cancelled"
        assert joined(client.ask("four")) == "four"


def test_a_cancel_stops_every_stage_and_history_keeps_only_what_was_played(server, client):
    server.wait_for_requests(0)
    client.add(ENDLESS)
    client.send("response.create")
    events = client.until("response.output_audio.delta")
    client.send("response.create")
    events += client.until("error")
    assert events[-1]["error"]["code"] == "conversation_already_has_active_response"
    client.send("response.cancel")
    events += client.until("response.done")
    response = events[-1]["response"]
    assert server.metric("omni_requests_in_flight") == 0 and client.sync() == []
    assert response["status_details"] == {"type": "cancelled", "reason": "client_cancelled"}
    (item,) = response["output"]
    kept = item["content"][0]["transcript"]
    assert item["status"] == "incomplete" and ENDLESS.startswith(kept)
    assert len(kept.split()) <= len(audio(events)) / 9600 + 0.5 and kept != joined(events)


def test_a_truncate_cuts_at_the_word_and_a_later_one_replaces_it(client):
    id = client.ask("one two three four")[-1]["response"]["output"][0]["id"]
    for ms, heard in [(250, "one"), (0, ""), (800, "one two three four"), (590, "one two three")]:
        client.send("conversation.item.truncate", item_id=id, content_index=0, audio_end_ms=ms)
        assert client.receive("conversation.item.truncated")["audio_end_ms"] == ms
        assert client.retrieve(id)["content"][0]["transcript"] == heard
    client.send("conversation.item.truncate", item_id=id, content_index=0, audio_end_ms=5000)
    assert "only 800 ms" in client.receive("error")["error"]["message"]
    assert client.inspect()["messages"][-1] == {"role": "assistant", "content": "one two three"}


@pytest.mark.parametrize(
    ("text", "cause"), [("one raise@vocoder", "told to raise"), ("refuse", "told to refuse")]
)
def test_a_stages_failure_fails_the_response_with_its_cause(client, text, cause):
    response = client.ask(text)[-1]["response"]
    assert response["status"] == "failed"
    assert cause in response["status_details"]["error"]["message"]
    client.add(message("next", "system"))
    assert joined(client.ask("fine")) == "fine"


def test_hanging_up_cancels_everything(server):
    with session(server) as client:
        for conversation in ("auto", "none"):
            options = {"conversation": conversation, "input": [message(ENDLESS)]}
            client.send("response.create", response=options)
        server.wait_for_requests(2)
    server.wait_for_requests(0)


def updating(**session):
    return {"type": "session.update", "session": session}


def creating(item, **fields):
    return {"type": "conversation.item.create", "item": item, **fields}


BAD = [
    ({"type": "nonsense"}, "type"),
    ({"type": "output_audio_buffer.clear"}, "type"),
    ({"type": "input_audio_buffer.append", "audio": "é!"}, "audio"),
    ({"type": "input_audio_buffer.append"}, "audio"),
    ({"type": "response.cancel"}, "response_id"),
    ({"type": "response.create", "response": {"temperature": 1}}, "response.temperature"),
    ({"type": "response.create", "response": {"tool_choice": "required"}}, "tool_choice"),
    ({"type": "conversation.item.delete", "item_id": "none"}, "item_id"),
    (updating(type="transcription"), "session.type"),
    (updating(instructions="x", traceing="auto"), "session.traceing"),
    (updating(tools=[{"type": "mcp", "name": "x"}]), "session.tools[0].type"),
    (updating(tools=[TOOL, TOOL]), "session.tools"),
    (updating(audio={"output": {"voice": "/a/b.onnx"}}), "session.audio.output.voice"),
    (updating(audio={"output": {"speed": 0}}), "session.audio.output.speed"),
    (updating(audio={"input": {"format": {"rate": 16000}}}), "session.audio.input.format"),
    (
        updating(audio={"input": {"turn_detection": {"idle_timeout_ms": 5000}}}),
        "session.audio.input.turn_detection.idle_timeout_ms",
    ),
    (creating(message("a"), previous_item_id="none"), "previous_item_id"),
    (creating({**message("a"), "role": "assistant"}), "item.content[0].type"),
    (creating({**message("a"), "content": [{"type": "input_text"}]}), "item.content[0].text"),
    (creating({"type": "function_call_output", "call_id": "x", "output": ""}), "item.call_id"),
]


def test_a_bad_event_gets_an_error_that_names_its_fault_and_changes_nothing(client):
    for event, param in BAD:
        client.send(**event, event_id="mine")
        error = client.receive("error")["error"]
        assert (error["param"], error["event_id"]) == (param, "mine"), error
    for frame in ("{", "[]", '"\\ud800"', "[" * 5000, b"\0\1"):
        client.socket.send(frame)
        assert client.receive("error")["error"]["type"] == "invalid_request_error"
    assert client.update() == client.session
    assert client.inspect()["messages"] == []


IDS = st.sampled_from(["a", "b", "root"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | IDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)
SOUND = base64.b64encode(bytes(6000)).decode()
SPOKEN = {"type": "message", "role": "user", "content": [{"type": "input_audio", "audio": SOUND}]}
ITEMS = st.builds(
    lambda item, id: {**item, "id": id},
    st.sampled_from([message("x y"), message("z", "assistant"), message(" "), SPOKEN]),
    IDS,
)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "conversation": st.sampled_from(["auto", "none"]),
        "input": st.lists(ITEMS, max_size=2) | JUNK,
        "tool_choice": JUNK,
    },
)
CHANGES = st.dictionaries(
    st.sampled_from(["audio", "truncation", "model", "output_modalities", "tools"]),
    JUNK | st.just(MANUAL) | st.just("tts") | st.just({"input": {"turn_detection": {}}}),
)
EVENTS = st.one_of(
    st.fixed_dictionaries({"type": st.just(kind), **fields})
    for kind, fields in {
        "conversation.item.create": {"item": ITEMS | JUNK, "previous_item_id": st.none() | IDS},
        "conversation.item.delete": {"item_id": IDS},
        "input_audio_buffer.append": {"audio": st.just(SOUND) | JUNK},
        "input_audio_buffer.commit": {},
        "response.create": {"response": OPTIONS},
        "response.cancel": {},
        "session.update": {"session": CHANGES},
    }.items()
)


@settings(max_examples=60)
@given(events=st.lists(EVENTS, min_size=4, max_size=12))
def test_no_sequence_of_events_breaks_a_session_or_leaves_a_response_open(server, events):
    with session(server) as client:
        for event in events:
            client.send(**event)
        client.send("the end", event_id="last")
        seen = [client.receive()]
        while seen[-1].get("error", {}).get("event_id") != "last":
            seen.append(client.receive())
        for event in of(seen, "response.created"):
            client.send("response.cancel", response_id=event["response"]["id"])
        while len(of(seen, "response.done")) < len(of(seen, "response.created")):
            seen.append(client.receive())
    ids = [
        sorted(e["response"]["id"] for e in of(seen, f"response.{k}")) for k in ("created", "done")
    ]
    assert ids[0] == ids[1]
    assert "internal_error" not in json.dumps(seen), server.log
