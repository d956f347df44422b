"""Turns that a listener transcribes, and which of them get an answer."""

import asyncio
from unittest.mock import Mock

import httpx
import numpy as np
import pytest

from omni_serve.client.api import AsyncOmni
from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.server.realtime import settings
from omni_serve.server.realtime.conversation import Conversation, ConversationItem, ItemPart
from omni_serve.server.realtime.events import Outbox
from omni_serve.server.realtime.transcription import InputTranscriber
from omni_serve.server.service import ServerOptions, Service
from tests.server.live import serving
from tests.server.realtime.client import message, of, session
from tests.server.realtime.engines import Ear

EAR = "{engine: 'tests.server.realtime.engines:Ear', output: transcript}"
HEARD = "conversation.item.input_audio_transcription"


@pytest.fixture(scope="module")
def listening():
    with serving(f"--set=stages.listener={EAR}", "--set=thinker.input.from=listener") as server:
        yield server


@pytest.fixture
def client(listening):
    with session(listening) as client:
        client.update(output_modalities=["text"], audio={"input": {"turn_detection": None}})
        yield client


def say(client, what):
    client.append(np.full(4800, Ear.LEVELS[what], "<i2").tobytes())
    client.send("input_audio_buffer.commit")
    return client.until("conversation.item.done")[-1]["item"]["id"]


def answer(client, **options):
    response = client.respond(**options)[-1]["response"]
    assert response["status"] == "completed", response
    return "".join(item["content"][0]["text"] for item in response["output"])


def test_a_turn_is_transcribed_with_the_listeners_warnings_and_answered(client):
    say(client, "hello")
    (heard,) = of(events := client.respond(), f"{HEARD}.completed")
    assert (heard["transcript"], heard["warnings"]) == ("hello", ["a guess"])
    assert events[-1]["response"]["output"][0]["content"][0]["text"] == "hello"


def test_a_session_keeps_the_language_of_its_last_long_turn(client):
    heard = []
    for what in ("hello", "french", "hello", "hello"):
        say(client, what)
        heard.append(answer(client))
    assert heard == ["hello", "bonjour", "salut", "salut"]


def test_a_short_turn_never_changes_the_language_but_a_long_one_or_the_client_does(client):
    def hear(*turns):
        for what in turns:
            say(client, what)
        return answer(client).split()

    assert hear("muffled", "hello", "muffled") == ["嗯", "hello", "huh"]
    assert hear("french", "muffled", "muffled") == ["bonjour", "bof", "bof"]
    assert hear("lecture", "hello", "french") == ["lecture", "hello", "bonjour"]
    for chosen in ({"language": "zh"}, {"language": None, "languages": ["zh", "en"]}):
        client.update(audio={"input": {"transcription": chosen}})
        assert hear("muffled") == ["嗯"]


def test_an_option_that_the_listener_lacks_is_refused(listening):
    form = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    for route, data, cause in [("transcriptions", form, "words"), ("translations", {}, "English")]:
        reply = httpx.post(f"{listening.url}/v1/audio/{route}", data=data, files={"file": b"x"})
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_a_cough_gets_no_answer_but_does_not_silence_a_responses_own_instructions(client):
    client.add(message("Anything else?", "assistant"))
    say(client, "nothing")
    assert answer(client) == ""
    assert answer(client, instructions="Sum up.", conversation="none")
    assert answer(client, instructions="Ask whether they are still there.")


def test_a_question_is_answered_after_a_cough_that_cut_off_all_of_its_reply(client):
    id = client.ask("Why?", output_modalities=["audio"])[-1]["response"]["output"][0]["id"]
    client.send("conversation.item.truncate", item_id=id, content_index=0, audio_end_ms=0)
    say(client, "nothing")
    assert answer(client) == "Why?"


def test_a_system_message_is_no_answer_to_the_question_before_a_cough(client):
    client.add(message("Why?"))
    client.add(message("Be brief.", "system"))
    say(client, "nothing")
    assert answer(client)


def test_an_internal_error_in_a_transcription_is_not_kept_for_the_client():
    async def transcribe():
        omni = Mock(outputs={"transcript"})
        omni.voice_registry.stage_abilities.side_effect = KeyError("an internal name")
        part = ItemPart("input_audio", data=b"wav")
        item = ConversationItem("a", role="user", parts=[part])
        InputTranscriber(omni, Outbox()).transcribe_item(item, Mock())
        await asyncio.wait(item.transcriptions)
        await asyncio.sleep(0)
        return str(part.transcription_error)

    assert asyncio.run(transcribe()).startswith("internal error; the server's log has the cause")


def test_a_functions_output_is_answered_after_a_cough(client):
    client.add({"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"})
    client.add({"type": "function_call_output", "call_id": "c", "output": "rain"})
    say(client, "nothing")
    assert answer(client) == "rain"


def test_a_turn_that_was_lost_fails_its_answer_and_leaves_room_for_an_apology(client):
    say(client, "failure")
    response = client.respond()[-1]["response"]
    assert "told to raise" in response["status_details"]["error"]["message"]
    response = client.respond(instructions="Say sorry.")[-1]["response"]
    assert response["output"] and "told to raise" in response["warnings"][0]


def test_deleting_a_turn_stops_its_transcription_and_fails_what_waited_for_it(listening, client):
    id = say(client, "never")
    client.send("response.create")
    client.send("conversation.item.delete", item_id=id)
    response = client.until("response.done")[-1]["response"]
    assert response["status"] == "failed"
    assert "deleted" in response["status_details"]["error"]["message"]
    listening.wait_for_requests(0)


def test_a_burst_of_turns_takes_one_place_and_each_is_transcribed_in_order(listening, client):
    stuck = say(client, "never")
    ids = [say(client, "hello") for _ in range(20)]
    listening.wait_for_requests(1)
    client.send("conversation.item.delete", item_id=stuck)
    assert [client.until(f"{HEARD}.completed")[-1]["item_id"] for _ in ids] == ids


def test_a_turn_that_waits_for_its_transcript_is_not_dropped_to_make_room():
    conversation = Conversation(Limits(max_media_bytes=10), Outbox())
    first, second = (
        ConversationItem(id, role="user", parts=[ItemPart("input_audio", data=bytes(6))])
        for id in "ab"
    )
    conversation.insert(first)
    first.parts[0].transcription = Mock()
    with pytest.raises(InvalidRequest, match="max_media_bytes; 1 of its turns still wait"):
        conversation.insert(second)
    first.parts[0].transcription = None
    conversation.insert(second)
    assert conversation.items == [second]


def test_an_earlier_turn_that_was_lost_is_a_warning_even_without_transcription_events(client):
    client.update(audio={"input": {"transcription": None}})
    say(client, "failure")
    (warning,) = client.ask("Well?")[-1]["response"]["warnings"]
    assert "earlier turn" in warning and "told to raise" in warning


def test_half_a_sample_does_not_outlast_a_clear(client):
    client.append(b"\0")
    client.send("input_audio_buffer.clear")
    # Read a byte out of step, this would be the level of a failure.
    client.append(np.full(4800, 0x1030, "<i2").tobytes())
    client.send("input_audio_buffer.commit")
    assert answer(client) == "hello"


def test_a_pipeline_that_only_listens_takes_settings_and_does_not_try_to_answer(tmp_path):
    (path := tmp_path / "ear.yaml").write_text(f"stages: {{listener: {EAR}}}")
    service = Service(AsyncOmni(load_pipeline(path)), ServerOptions())
    changes = {"audio": {"input": {"transcription": {"language": "en"}}}}
    updated = settings.updated_settings(settings.initial_settings(service, None), changes, service)
    assert (
        updated.audio.input.transcription.language == "en"
        and not updated.turn_detection.create_response
    )
    changes = {"audio": {"input": {"turn_detection": {"type": "semantic_vad"}}}}
    assert not settings.updated_settings(updated, changes, service).turn_detection.create_response


def test_a_transcription_session_transcribes_and_never_answers(listening):
    with session(listening, "any&intent=transcription") as client:
        assert client.session["object"] == "realtime.transcription_session"
        hearing = {"transcription": {"languages": ["en", "de"]}, "turn_detection": None}
        shown = client.update(type="transcription", audio={"input": hearing})
        assert shown["audio"]["input"].items() >= hearing.items()
        say(client, "hello")
        assert client.until(f"{HEARD}.completed")[-1]["transcript"] == "hello"
        client.send("response.create")
        assert "no responses" in client.receive("error")["error"]["message"]
        client.send("session.update", session={"instructions": "Be brief."})
        assert client.receive("error")["error"]["param"] == "session.instructions"


def test_hints_are_taken_with_a_warning_once(client):
    transcription = {"keywords": ["Paris"], "delay": "low"}
    hearing = {"noise_reduction": {"type": "far_field"}, "transcription": transcription}
    hints = {"tracing": "auto", "include": ["item.input_audio_transcription.logprobs"]}
    client.send("session.update", session={**hints, "audio": {"input": hearing}})
    warnings = client.receive("session.updated")["warnings"]
    assert {warning.split()[0] for warning in warnings} == {
        *("session.tracing", "session.include", "session.audio.input.noise_reduction"),
        *(f"session.audio.input.transcription.{name}" for name in transcription),
    }
    client.send("session.update", session={"include": []})
    assert "warnings" not in client.receive("session.updated")


def test_a_beta_update_is_told_the_new_place_of_each_field(client):
    client.send("session.update", session={"voice": "alloy", "turn_detection": None})
    error = client.receive("error")["error"]
    assert error["param"] == "session.voice"
    assert "session.audio.output.voice" in error["message"]
    assert "session.audio.input.turn_detection" in error["message"]


def test_only_instructions_that_begin_with_the_phrase_get_a_reading(client):
    def said(instructions):
        options = {"input": [message("inspect")], "output_modalities": ["audio"]}
        client.send("response.create", response={**options, "instructions": instructions})
        delta = client.until("response.output_audio_transcript.delta")[-1]["delta"]
        client.send("response.cancel")
        client.send("session.update", session={})
        while client.receive()["type"] != "session.updated":
            pass
        return delta

    assert said("Read the user text aloud verbatim. Add nothing.") == "inspect"
    assert said("Never read the user text aloud verbatim.").startswith("{")
