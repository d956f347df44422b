import base64
import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from omni_serve.audio.decode import decode_audio
from omni_serve.server import service
from omni_serve.server.openai import chat_body
from omni_serve.server.openai.chat_request import apply_multimodal_options, sampling_arguments
from omni_serve.server.warnings import Warnings

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
WORD_BYTES = 9600


def user(content):
    return {"role": "user", "content": content}


def aloud(format="pcm16"):
    return {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": format}}


def chat(client, *messages, **options):
    messages = [user(each) if isinstance(each, str) else each for each in messages]
    reply = client.chat.completions.create(model="gpt-audio", messages=messages, **options)
    # The SDK does not check replies against its own types unless asked.
    if options.get("stream"):
        return [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in reply]
    return ChatCompletion.model_validate(reply.to_dict())


def inspect(client, *messages, **options):
    return json.loads(chat(client, *messages, "inspect", **options).choices[0].message.content)


def test_a_whole_reply_has_text_and_usage_and_no_audio(client):
    reply = chat(client, "Hello you")
    assert reply.model == "tiny"
    assert reply.choices[0].finish_reason == "stop"
    assert (reply.choices[0].message.content, reply.choices[0].message.audio) == ("Hello you", None)
    assert reply.usage.to_dict() == {"prompt_tokens": 5, "completion_tokens": 4, "total_tokens": 9}


def test_a_stream_has_role_text_finish_and_usage(client):
    *chunks, last = chat(client, "Hello you", stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert [choice.delta.role for choice in choices] == ["assistant", None, None, None]
    assert [choice.delta.content for choice in choices] == ["Hel", "lo ", "you", None]
    assert [choice.finish_reason for choice in choices] == [None, None, None, "stop"]
    assert (last.choices, last.usage.total_tokens) == ([], 9)


@pytest.mark.parametrize(
    ("format", "magic"),
    [("wav", b"RIFF"), ("flac", b"fLaC"), ("opus", b"OggS"), ("mp3", b"\xff"), ("aac", b"\xff")],
)
def test_speech_comes_in_the_format_asked_for(client, format, magic):
    audio = chat(client, "one two", **aloud(format)).choices[0].message.audio
    data = base64.b64decode(audio.data)
    assert audio.transcript == "one two"
    assert data.startswith(magic)
    assert 0.4 <= len(decode_audio(data, 24_000, 5)) / 24_000 < 0.5


def test_streamed_speech_ends_with_its_expiry(client):
    chunks = chat(client, "one two", stream=True, **aloud())
    *audio, last = [chunk.to_dict()["choices"][0]["delta"]["audio"] for chunk in chunks[:-1]]
    assert last.keys() == {"expires_at"}
    assert "".join(each.get("transcript", "") for each in audio) == "one two"
    assert sum(len(base64.b64decode(each.get("data", ""))) for each in audio) == 2 * WORD_BYTES


def test_a_later_turn_refers_to_audio_by_id(client):
    whole = chat(client, "one", **aloud()).choices[0].message
    with client.chat.completions.stream(model="m", messages=[user("two")], **aloud()) as stream:
        streamed = stream.get_final_completion().choices[0].message
    by_id = {"role": "assistant", "audio": {"id": streamed.audio.id}}
    seen = inspect(client, whole, by_id)["messages"][:2]
    assert seen == [{"role": "assistant", "content": text} for text in ("one", "two")]


def test_the_cache_of_transcripts_is_bounded_and_expires():
    store = service.transcript_cache(max_entries=2, max_chars=10)
    store.update(dict.fromkeys("abc", "xx"))
    assert [store.get(id) for id in "abc"] == [None, "xx", "xx"]
    store["d"] = "x" * 9
    assert [store.get(id) for id in "cd"] == [None, "x" * 9]
    store.expire(store.timer() + 3599)
    assert "d" in store
    store.expire(store.timer() + 3601)
    assert store.get("d") is None


def test_reasoning_and_tool_calls_are_never_spoken(client):
    choice = chat(client, f"<think>a b c</think>Wait. {CALL}", tools=TOOLS, **aloud()).choices[0]
    assert choice.finish_reason == "tool_calls"
    assert choice.message.reasoning_content == "a b c"
    assert choice.message.tool_calls[0].function.to_dict() == {
        "name": "add",
        "arguments": '{"a": 1}',
    }
    assert len(base64.b64decode(choice.message.audio.data)) == WORD_BYTES


def test_streamed_tool_calls_add_up_in_the_sdk(client):
    with client.chat.completions.stream(
        model="m", messages=[user(CALL * 2)], tools=TOOLS
    ) as stream:
        first, second = stream.get_final_completion().choices[0].message.tool_calls
    assert first.id != second.id
    assert first.function.arguments == second.function.arguments == '{"a": 1}'


def test_parallel_calls_can_be_refused(client):
    message = chat(client, CALL * 2, tools=TOOLS, parallel_tool_calls=False).choices[0].message
    assert (message.content, len(message.tool_calls)) == (None, 1)


def test_history_reaches_the_model_as_templates_take_it(client):
    called = chat(client, CALL, tools=TOOLS).choices[0].message
    id = called.tool_calls[0].id
    system, assistant, tool, _ = inspect(
        client,
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        called,
        {"role": "tool", "tool_call_id": id, "content": "2"},
    )["messages"]
    assert system == {"role": "system", "content": "Be brief."}
    assert assistant["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
    assert tool == {"role": "tool", "tool_call_id": id, "content": "2"}


def test_options_reach_the_model(client):
    seen = inspect(
        client,
        temperature=0,
        max_completion_tokens=9,
        stop="END",
        seed=-1,
        n=1,
        frequency_penalty=0.5,
        presence_penalty=0,
        user="someone",
        tools=TOOLS,
        tool_choice={"type": "function", "function": {"name": "add"}},
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": {"a": 1}}},
        extra_body={
            "top_p": None,
            "priority": "batch",
            "skip_special_tokens": False,
            "chat_template_kwargs": {"enable_thinking": False},
        },
    )
    request = seen.pop("request")
    assert request["sampling"] == {
        "temperature": 0,
        "frequency_penalty": 0.5,
        "presence_penalty": 0,
        "max_tokens": 9,
        "stop": ["END"],
    }
    assert (request["seed"], request["live"]) == (2**63 - 1, False)
    assert seen == {
        "messages": [user("inspect")],
        "tools": TOOLS,
        "tool_choice": {"name": "add"},
        "json_schema": {"a": 1},
        "skip_special_tokens": False,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert "tools" not in inspect(client, tools=TOOLS, tool_choice="none")


def test_media_reach_a_model_that_takes_them(client):
    parts = [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AQI=", "detail": "low"}},
        {"type": "input_audio", "input_audio": {"data": "AwQ=", "format": "wav"}},
    ]
    assert inspect(client, user(parts))["messages"][0]["content"] == [
        {"type": "image", "data": "0102"},
        {"type": "audio", "data": "0304"},
    ]


def test_warnings_come_with_the_reply(client):
    assert chat(client, "雨", **aloud()).warnings == ["cannot say 雨"]
    assert chat(client, "雨", stream=True, **aloud())[-1].warnings == ["cannot say 雨"]


def test_a_stream_that_the_model_refuses_is_a_400(client):
    with pytest.raises(openai.BadRequestError, match="told to refuse"):
        chat(client, "refuse", stream=True)


def test_a_failure_in_mid_stream_raises_in_the_sdk(client):
    with pytest.raises(openai.APIError, match="vocoder"):
        chat(client, "one sleep@vocoder raise@vocoder", stream=True, **aloud())


STAGES = [{"top_k": -1, "seed": 4, "detokenize": True}, {"top_p": 0.8, "seed": 5}, {"top_k": 1}]


def test_the_first_of_sampling_params_list_is_the_thinkers(client):
    extra = {"sampling_params_list": STAGES, "top_k": 7}
    reply = chat(client, "inspect", temperature=0, extra_body=extra)
    request = json.loads(reply.choices[0].message.content)["request"]
    assert (request["sampling"], request["seed"]) == ({"temperature": 0, "top_k": 0}, 4)
    assert [warning.split()[0][-3:] for warning in reply.warnings] == ["[1]", "[2]"]


def test_the_second_is_that_of_a_talker_that_samples():
    body = chat_body.ChatRequest.checked({"messages": [user("a")], "sampling_params_list": STAGES})
    assert sampling_arguments(body, True, warnings := Warnings())["talker_sampling"] == {
        "top_p": 0.8
    }
    assert [warning.split()[0][20:] for warning in warnings.all] == ["[1].seed", "[2]"]


def test_mm_processor_kwargs_reach_the_pictures(client):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    options = {"max_pixels": 5000, "fps": 1, "use_audio_in_video": True}
    seen = inspect(client, user([image]), extra_body={"mm_processor_kwargs": options})
    assert seen["messages"][0]["content"] == [{"type": "image", "data": "00", "max_pixels": 5000}]
    assert apply_multimodal_options(
        {"type": "video", "data": b"v"}, chat_body.MultimodalOptions(**options)
    ) == [
        {"type": "video", "data": b"v", "max_pixels": 5000, "fps": 1},
        {"type": "audio", "data": b"v"},
    ]


def test_a_type_inside_a_function_gets_a_warning_and_is_not_passed_on(client):
    tools = [{"type": "function", "function": {**TOOLS[0]["function"], "type": "function"}}]
    reply = chat(client, "inspect", tools=tools)
    assert json.loads(reply.choices[0].message.content)["tools"] == TOOLS
    assert reply.warnings == ["tools[].function.type has no effect on this server"]
