"""Turn detection, the playback clock and the conversation, without a socket or a clock."""

import itertools
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.config.schema import Limits
from omni_serve.server.realtime.conversation import (
    Conversation,
    ConversationItem,
    ItemPart,
    PlaybackTracker,
    without_oldest_turns,
)
from omni_serve.server.realtime.events import AudioFormat, Outbox, RealtimeError
from omni_serve.server.realtime.input_audio import PcmDecoder
from omni_serve.server.realtime.prompt import chat_messages
from omni_serve.server.realtime.turn_detection import FRAME_MS, TurnDetector, semantic_silence_ms
from omni_serve.types.results import Word

RUNS = st.lists(st.tuples(st.sampled_from([0.0, 0.4, 0.9]), st.integers(1, 25)), max_size=20)
ROLES = st.sampled_from(["user", "assistant", "system"])


def marks(runs, silence_ms=500, longest_ms=10**6):
    detector = TurnDetector(longest_ms)
    frames = [speech for speech, count in runs for _ in range(count)]
    return frames, [mark for speech in frames for mark in detector.step(speech, 0.5, silence_ms)]


def sent_events(outbox):
    """Those since the last call."""
    events = list(map(json.loads, outbox._queue))
    outbox._queue.clear()
    return events


def said(id, role, text="x"):
    return ConversationItem(str(id), role=role, parts=[ItemPart("input_text", text)])


@given(RUNS, st.integers(0, 700), st.integers(200, 3000))
def test_turns_are_well_formed_and_bounded(runs, silence_ms, longest_ms):
    _, found = marks([*runs, (0.0, 30)], silence_ms, longest_ms)
    assert re.fullmatch("(start (pause resume )*pause stop )*", "".join(f"{k} " for k, _ in found))
    times = [mark.ms for mark in found]
    assert times == sorted(times)
    ends = [mark.ms for mark in found if mark.kind in ("start", "stop")]
    assert all(b - a < longest_ms + FRAME_MS for a, b in zip(ends[::2], ends[1::2], strict=True))


@given(RUNS, st.integers(0, 700))
def test_a_turn_ends_only_after_its_silence_and_its_audio_holds_all_the_speech(runs, silence_ms):
    frames, found = marks(runs, silence_ms)
    for pause, stop in itertools.pairwise(found):
        if stop.kind == "stop":
            quiet_from = min(pause.ms, stop.ms - silence_ms)
            assert max(frames[quiet_from // FRAME_MS : stop.ms // FRAME_MS], default=0) < 0.5


@given(RUNS, st.lists(st.sampled_from([224, 400, 700]), min_size=1))
def test_each_long_pause_is_judged_once_and_its_verdict_ends_no_other(runs, verdicts):
    detector, answers, kinds = TurnDetector(10**6), itertools.cycle(verdicts), ""
    for speech in [speech for speech, count in [*runs, (0.0, 30)] for _ in range(count)]:
        for kind, ms in detector.step(speech, 0.5, 2000, semantic=True):
            kinds += f"{kind} "
            if kind == "semantic_check":
                verdict_ms = next(answers)
                detector.end_pause_after(verdict_ms)
                due = ms - detector.silence_ms + verdict_ms
            assert kind != "stop" or 0 <= ms - due < FRAME_MS
    assert re.fullmatch(
        "(start (pause (semantic_check )?resume )*pause semantic_check stop )*", kinds
    )


@pytest.mark.parametrize(
    ("finished", "text", "ms"),
    [
        *((0.9, text, 288) for text in ["Is it?", ' He said "go."', "好。", "", None]),
        *((0.9, text, 700) for text in ["Up to the", "Well,", "But...", "But…", "At 3.5"]),
        (0.1, "Not really.", 700),
        *((0.1, text, 2000) for text in ["Up to the", None]),
    ],
)
def test_a_turn_gets_more_time_for_each_sign_that_it_goes_on(finished, text, ms):
    high, medium, low = (
        semantic_silence_ms(one, finished, text) for one in ("high", "medium", "low")
    )
    assert high < medium == ms < low


def test_a_click_is_no_turn_and_a_breath_does_not_end_one():
    assert marks([(0.0, 5), (0.9, 2), (0.0, 30)])[1] == []
    found = marks([(0.0, 10), (0.9, 10), (0.0, 10), (0.9, 5), (0.4, 5), (0.0, 30)])[1]
    assert found == [
        *(("start", 320), ("pause", 736), ("resume", 992), ("pause", 1376), ("stop", 1792))
    ]


@given(st.lists(st.tuples(st.floats(0, 2), st.floats(0.01, 1)), min_size=1), st.floats(0, 5))
def test_the_clock_matches_a_player_that_waits_for_late_audio(deltas, later):
    playback, now, spans = PlaybackTracker(), 100.0, []
    for wait, seconds in deltas:
        now += wait
        playback.add_audio(seconds, now)
        spans.append((max(now, sum(spans[-1]) if spans else 0), seconds))
    played = sum(min(seconds, max(0, now + later - start)) for start, seconds in spans)
    assert playback.played_seconds(now + later) == pytest.approx(played, abs=1e-6)


@given(
    st.lists(st.text("ab.é字", min_size=1, max_size=4), min_size=1, max_size=12),
    st.lists(st.floats(0, 13), min_size=2, max_size=2).map(sorted),
    st.booleans(),
    st.booleans(),
)
def test_what_was_heard_is_a_beginning_that_grows_with_time(words, times, timed, whole):
    spans = [Word(word, at, at + 1) for at, word in enumerate(words)] if timed else []
    playback = PlaybackTracker(
        text=" ".join(words), words=spans, sent_seconds=len(words), is_complete=whole
    )
    less, more = map(playback.text_until, times)
    assert more.startswith(less) and playback.text.startswith(more)
    assert playback.text_until(0) == ""
    if timed:
        assert less.split() == [word for at, word in enumerate(words) if at + 0.5 < times[0]]


def test_without_word_times_the_cut_is_in_proportion_and_between_words():
    playback = PlaybackTracker(text="one two three four five six", sent_seconds=6, is_complete=True)
    assert [playback.text_until(at) for at in (2, 3.5, 6)] == [
        "one two",
        "one two three",
        playback.text,
    ]
    # Clients count whole milliseconds.
    assert (
        PlaybackTracker(text="one two", sent_seconds=1.0009, is_complete=True).text_until(1)
        == "one two"
    )
    assert (
        PlaybackTracker(text="今天天气很好", sent_seconds=2, is_complete=True).text_until(1)
        == "今天天"
    )
    # The text runs ahead of the audio: one second is not all of it just because no more was made.
    assert PlaybackTracker(text="word " * 100, sent_seconds=1).text_until(1) == "word word word"


def test_text_that_was_not_read_out_is_not_taken_for_heard():
    words = [Word(word, at, at + 1) for at, word in enumerate(["See", "this", "Code", "end"])]
    assert (
        PlaybackTracker(text="See **this** x", words=words, sent_seconds=4).text_until(2)
        == "See **this"
    )
    text = "See this\n```\nx = 1\n```\nNever said. Code"
    assert PlaybackTracker(text=text, words=words, sent_seconds=4).text_until(3) == "See this Code"


@given(st.lists(st.tuples(ROLES, st.integers(0, 60), st.booleans()), max_size=30))
def test_a_conversation_stays_in_bounds_and_loses_only_what_it_reports(additions):
    outbox, expected = Outbox(), []
    conversation = Conversation(Limits(max_messages=5, max_text_chars=100), outbox)
    for id, (role, size, first) in enumerate(additions):
        item = said(id, role, "x" * size)
        try:
            conversation.insert(item, "root" if first else None)
        except RealtimeError:
            kept = [old for old in expected if old.role == "system"]
            assert len(kept) == 5 or size + sum(old.num_chars for old in kept) > 100
        else:
            dropped = [old for old in expected if old not in conversation.items]
            assert [event["item_id"] for event in sent_events(outbox)] == [
                old.id for old in dropped
            ]
            assert dropped == [old for old in expected if old.role != "system"][: len(dropped)]
            expected = [old for old in expected if old not in dropped]
            expected.insert(0 if first else len(expected), item)
        assert conversation.items == expected
        assert len(expected) <= 5 and sum(old.num_chars for old in expected) <= 100


@given(st.lists(ROLES, max_size=20), st.floats(0, 1))
def test_shortening_ends_and_keeps_the_system_and_the_last_turn(roles, retention):
    items = [said(id, role) for id, role in enumerate([*roles, "user"])]
    needed = {items[-1], *(item for item in items if item.role == "system")}
    while (fewer := without_oldest_turns(items, retention)) is not None:
        assert len(fewer) < len(items) and needed <= set(fewer)
        assert next(item.role for item in fewer if item.role != "system") == "user"
        items = fewer
    assert set(items) == needed


@given(st.lists(st.tuples(ROLES, st.sampled_from(["", "a", "b"]))))
def test_messages_alternate_and_keep_every_text_in_order(turns):
    found = chat_messages("i", [said(id, *turn) for id, turn in enumerate(turns)], Limits())
    assert all(a["role"] != b["role"] for a, b in itertools.pairwise(found))
    flat = [(turn["role"], text) for turn in found for text in turn["content"].split("\n")]
    assert flat == [("system", "i"), *(turn for turn in turns if turn[1])]


def prompt_of(script):
    """The messages for items such as "user", "call:a" and "output:a". Each text is its index."""
    items = []
    for index, word in enumerate(script):
        kind, _, call_id = word.partition(":")
        if kind == "call":
            fields = {"call_id": call_id, "name": "look", "arguments": "{}"}
            items.append(ConversationItem(str(index), "function_call", function_fields=fields))
        elif kind == "output":
            fields = {"call_id": call_id, "output": f"<{index}>"}
            item = ConversationItem(str(index), "function_call_output", function_fields=fields)
            items.append(item)
        else:
            items.append(said(index, kind, f"<{index}>"))
    return chat_messages("i", items, Limits())[1:]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("user call:a user output:a", "user<0> assistant tool<3> user<2>"),
        ("user call:a call:b output:b user output:a", "user<0> assistant tool<5> tool<3> user<4>"),
        ("user call:a user assistant output:a", "user<0>\n<2> assistant<3> tool<4>"),
        ("user call:a output:a assistant", "user<0> assistant tool<2> assistant<3>"),
        ("user call:a user", "user<0> assistant toolThe function is still running"),
    ],
)
def test_a_functions_output_follows_its_call_though_the_user_spoke_between(script, expected):
    found = " ".join(message["role"] + message["content"] for message in prompt_of(script.split()))
    assert found.startswith(expected)


@given(st.lists(st.sampled_from(["user", "assistant", "call:a", "call:b", "output:a", "output:b"])))
def test_each_call_has_one_tool_message_right_after_it_and_no_text_is_lost(script):
    messages = prompt_of(["user", *script])
    awaited = []
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] == awaited.pop(0)
        else:
            assert not awaited
            awaited = [call["id"] for call in message.get("tool_calls", [])]
    assert not awaited
    roles = [message["role"] for message in messages]
    assert all(a != b or a == "tool" for a, b in itertools.pairwise(roles))
    for index, word in enumerate(script):
        has_call = word.replace("output", "call") in script[:index]
        if ":" not in word or (word.startswith("output") and has_call):
            assert str(messages).count(f"<{index + 1}>") == 1


@given(st.sampled_from(["pcm", "pcmu", "pcma"]), st.lists(st.integers(0, 4000), max_size=6))
def test_audio_may_be_appended_in_pieces_cut_anywhere(name, cuts):
    data, format = np.random.default_rng(0).bytes(4000), AudioFormat(type=f"audio/{name}")
    decoder, edges = PcmDecoder(format), [0, *sorted(cuts), 4000]
    pieces = np.concatenate([decoder.feed(data[a:b]) for a, b in itertools.pairwise(edges)])
    assert np.array_equal(pieces, PcmDecoder(format).feed(data))
    assert len(pieces) / 16_000 == pytest.approx(4000 / format.bytes_per_second, abs=0.003)
