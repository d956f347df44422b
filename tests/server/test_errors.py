import pytest

SPEECH, CHAT = "/v1/audio/speech", "/v1/chat/completions"
GOOD = {SPEECH: {"input": "Good morning."}, CHAT: {"messages": [{"role": "user", "content": "Hi"}]}}
JSON = {"content-type": "application/json"}


def part(**fields):
    return {"messages": [{"role": "user", "content": [fields]}]}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def refusal(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["x-request-id"]
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


@pytest.mark.parametrize(
    ("path", "change", "param", "says"),
    [
        (SPEECH, {"input": None}, "input", "required"),
        (SPEECH, {"input": " \t "}, "input", ""),
        (SPEECH, {"input": "a" * 200_001}, "input", "max_text_chars"),
        (SPEECH, {"speed": 4.1}, "speed", "4"),
        (SPEECH, {"speed": "2"}, "speed", "number"),
        (SPEECH, {"voice": 3}, "voice", "string"),
        (SPEECH, {"voice": {}}, "voice.id", "required"),
        (SPEECH, {"response_format": "ogg"}, "response_format", "opus"),
        (SPEECH, {"sample_rate": 1}, "sample_rate", "8000"),
        (SPEECH, {"word_timings": True}, "word_timings", "sse"),
        (SPEECH, {"sped": 2}, "sped", "not support"),
        (CHAT, {"messages": []}, "messages", "at least 1"),
        (CHAT, {"messages": GOOD[CHAT]["messages"] * 2001}, "messages", "max_messages"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role", "user"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "audio": {"id": "a"}}]},
            "messages[0].audio.id",
            "expired",
        ),
        (CHAT, part(type="file"), "messages[0].content[0]", "input_audio"),
        (CHAT, part(type="text", text=1), "messages[0].content[0].text", "string"),
        (CHAT, part(type="image_url", image_url={}), "messages[0].content[0].image_url.url", "req"),
        (
            CHAT,
            part(type="video_url", video_url={"url": "data:;base64,AA=="}),
            "messages[0].content[0]",
            "does not take video",
        ),
        (
            CHAT,
            part(type="input_audio", input_audio={"data": "é"}),
            "messages[0].content[0].input_audio.data",
            "base64",
        ),
        (CHAT, {"n": 2}, "n", "default"),
        (CHAT, {"logprobs": True}, "logprobs", "default"),
        (CHAT, {"n": 2}, "n", "default"),
        (CHAT, {"presence_penalty": 3}, "presence_penalty", "equal to 2"),
        (CHAT, {"presence_penality": 1}, "presence_penality", "does not support"),
        (CHAT, {"sampling_params_list": [{"topk": 1}]}, "sampling_params_list[0].topk", "not"),
        (CHAT, {"sampling_params_list": [{}] * 9}, "sampling_params_list", "at most 8"),
        (CHAT, {"mm_processor_kwargs": {"size": 1}}, "mm_processor_kwargs.size", "not support"),
        (CHAT, {"mm_processor_kwargs": {"fps": 99}}, "mm_processor_kwargs.fps", "equal to 30"),
        (CHAT, {"web_search_options": {}}, "web_search_options", "not support"),
        (CHAT, {"max_tokens": 0}, "max_tokens", "1"),
        (CHAT, {"audio": {"format": "wav"}}, "modalities", "audio"),
        (CHAT, {"modalities": ["audio"], "audio": {"voice": "x"}}, "audio.voice", "alloy"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "needs tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "req"),
        (CHAT, {"chat_template_kwargs": nested(64)}, "chat_template_kwargs", "max_json_depth"),
        (CHAT, {"chat_template_kwargs": {"a": 2**64}}, "chat_template_kwargs", "64 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_parameter_and_harms_no_one(http, path, change, param, says):
    error = refusal(http.post(path, json={**GOOD[path], **change}))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert says in error["message"]
    assert http.post(path, json=GOOD[path]).status_code == 200


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b"null", b'{"input": "\xff"}', b'{"input": "\\ud800"}'),
        *(b'{"input": "a", "speed": NaN}', b'{"input": "a", "speed": 1e999}'),
        b'{"input": "a", "seed": ' + b"9" * 5000 + b"}",
        b"[" * 100_000,
        b"[" + b"0," * 1_000_000 + b"0]",
    ],
    ids=lambda body: repr(body[:30]),
)
def test_bad_json_is_a_400(http, body):
    refusal(http.post(SPEECH, content=body, headers=JSON))


def test_a_form_is_refused_because_any_web_page_could_send_it(http):
    assert "Content-Type" in refusal(http.post(SPEECH, data={"input": "a"}))["message"]


def test_wrong_paths_and_methods_have_the_same_body(http):
    refusal(http.get("/v1/nothing"), 404)
    refusal(http.get(SPEECH), 405)
