import io
import logging
import socket
import subprocess
import sys
import threading
import time
import traceback
from base64 import b64decode, b64encode

import numpy as np
import pytest
import soundfile

from omni_serve.config.schema import Sampling, Stage
from omni_serve.engines import Job, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.streams import BUFFERED_ITEMS
from omni_serve.models.remote import client
from omni_serve.models.remote.engine import Remote
from omni_serve.models.remote.errors import RemoteError, redact
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.types.request import Request
from tests.models.driving import Run
from tests.models.remote.upstream import delta, says, stall, status, upstream
from tests.server.live import eventually

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("time", "weather")]
KEY = "sk-made-up-for-this-test"


class Driver:
    """Steps the engine only once it has been woken, as the stage loop does."""

    def __init__(self, url, stage=(), **args):
        self.woken = threading.Event()
        stage = Stage(engine="openai", engine_args={"base_url": url, **args}, **dict(stage))
        self.engine = Remote(Setup("thinker", stage, wake=self.woken.set))

    def start(self, prompt=HELLO, id="a", **request):
        self.engine.open(Job(Request(id=id, **request), frozenset(Remote.outputs)))
        self.engine.add(id, prompt)
        self.engine.end(id)

    def step(self, id="a"):
        while not self.engine.ready(id):
            assert self.woken.wait(30), "the engine never woke the stage"
            self.woken.clear()
        return self.engine.step([id])

    def finish(self, id="a"):
        run = Run()
        while not (run.finish_reason or run.error):
            output = self.step(id)
            if output.ids:
                run.chunks.append({k: v[0] for k, v in output.fields.items() if v[0] is not None})
            run.finish_reason, run.error = output.finished.get(id), output.failed.get(id)
        self.engine.drop(id)
        return run

    def ask(self, prompt=HELLO, **request):
        self.start(prompt, **request)
        return self.finish()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_SECONDS", 0.01)
    with upstream() as server:
        yield server


def sent(server, prompt=HELLO, request=(), **options):
    server.script.append(says("Hi"))
    assert Driver(server.url, **options).ask(prompt, **dict(request)).text == "Hi"
    return server.bodies[-1]


def test_text_arrives_while_the_server_writes_and_dropping_hangs_up(server):
    server.script.append([delta(role="assistant"), delta(content="One"), stall])
    driver = Driver(server.url)
    driver.start()
    assert driver.step().fields["text"] == ["One"]
    driver.engine.drop("a")
    assert server.hung_up.wait(30)


def test_the_request_holds_the_model_the_system_prompt_and_the_sampling(server):
    stage = {"model": "m", "system_prompt": "Be brief."}
    request = {"seed": 7, "sampling": {"top_k": 5, "stop": "END", "repetition_penalty": 1.5}}
    assert sent(server, stage=stage, request=request, extra_body={"min_p": 0.1}) == {
        "model": "m",
        "messages": [{"role": "system", "content": "Be brief."}, *HELLO["messages"]],
        "stream": True,
        "stream_options": {"include_usage": True},
        "seed": 7,
        "min_p": 0.1,
        "temperature": 1.0,
        "top_p": 1.0,
        "top_k": 5,
        "stop": ["END"],
        "repetition_penalty": 1.5,
        "repeat_penalty": 1.5,
    }
    assert not sent(server).keys() & {"model", "top_k", "repetition_penalty", "stop"}


def test_frequency_and_presence_are_sent_only_if_they_are_in_use(server):
    body = sent(server, request={"sampling": {"frequency_penalty": 0.5, "presence_penalty": 0}})
    assert body["frequency_penalty"] == 0.5 and "presence_penalty" not in body


def test_a_stages_template_variables_are_sent(server):
    stage = {"chat_template_kwargs": {"enable_thinking": False}}
    assert sent(server, stage=stage).items() >= stage.items()


def test_parameters_can_be_renamed_and_one_left_out_warns_who_set_it(server):
    server.script.append(says("Hi"))
    rename = {"max_tokens": "max_completion_tokens", "temperature": None}
    run = Driver(server.url, rename=rename).ask(sampling={"temperature": 0.5, "max_tokens": 9})
    assert server.bodies[0].keys() & {*rename, "max_completion_tokens"} == {"max_completion_tokens"}
    assert run.joined("warnings") == ["the thinker's server does not take temperature"]


def test_tools_schemas_and_earlier_calls_go_in_openai_form(server):
    history = [
        {
            "role": "assistant",
            "tool_calls": [{"function": {"name": "time", "arguments": {"a": 1}}}],
        },
        {"role": "tool", "content": "noon"},
    ]
    body = sent(server, {"messages": history, "tools": TOOLS, "tool_choice": {"name": "weather"}})
    assert (body["tools"], body["tool_choice"]) == (TOOLS[1:], "required")
    (call,) = body["messages"][0]["tool_calls"]
    assert call["function"] == {"name": "time", "arguments": '{"a": 1}'}
    assert call["id"] == body["messages"][1]["tool_call_id"]
    assert sent(server, {**HELLO, "json_schema": {}})["response_format"] == {"type": "json_object"}
    body = sent(server, {**HELLO, "json_schema": {"type": "array"}})
    assert body["response_format"]["json_schema"]["schema"] == {"type": "array"}


def test_media_go_inline_with_their_types(server):
    flac, jpeg, mp4 = io.BytesIO(), b"\xff\xd8\xff\xe0 picture", b"\0\0\0\x18ftypisom"
    soundfile.write(flac, np.zeros(8000), 8000, format="FLAC")
    files = {"image": jpeg, "video": mp4, "audio": flac.getvalue()}
    parts = [{"type": kind, "data": data} for kind, data in files.items()]
    body = sent(server, {"messages": [{"role": "user", "content": parts}]})
    image, video, audio = body["messages"][0]["content"]
    assert image["image_url"]["url"] == f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"
    assert video["video_url"]["url"] == f"data:video/mp4;base64,{b64encode(mp4).decode()}"
    info = soundfile.info(io.BytesIO(b64decode(audio["input_audio"]["data"])))
    assert (info.format, info.duration) == ("WAV", 1.0)
    junk = {"messages": [{"role": "user", "content": [{**parts[0], "data": b"?"}]}]}
    error = Driver(server.url).ask(junk).error
    assert isinstance(error, InvalidRequest) and "unknown format" in str(error)


def test_common_control_tokens_are_broken_and_other_text_is_not(server):
    text = "<b>a <| b</b> <|im_end|> <｜User｜> </s> [INST] <start_of_turn>"
    body = sent(server, {"messages": [{"role": "user", "content": text}]})
    broken = body["messages"][0]["content"]
    assert broken.replace("\u200b", "") == text
    assert ["\u200b" in word for word in broken.split()] == [False] * 3 + [True] * 5


def test_a_call_that_was_not_asked_for_is_not_spoken(server):
    call = '<tool_call>{"name": "f"}</tool_call>'
    server.script.append(says("Hi.", call))
    run = Driver(server.url).ask(spoken=True)
    assert (run.text, "".join(run.joined("reasoning"))) == ("Hi.", call)
    assert len(run.joined("warnings")) == 1


@pytest.mark.parametrize(
    "fault",
    [
        status(503, "loading"),
        status(429, retry_after="0"),
        lambda handler: None,
        [delta(role="assistant")],
        [{"error": {"message": "out of memory"}}],
    ],
    ids=["503", "429", "no answer", "cut stream", "error event"],
)
def test_a_fault_before_the_first_token_is_retried(server, fault):
    server.script += [fault, fault, says("Hel", "lo")]
    run = Driver(server.url).ask()
    assert (run.text, run.finish_reason) == ("Hello", "stop")


@pytest.mark.parametrize(
    "first",
    [delta(content="Hi"), delta(reasoning="Hm"), delta(tool_calls=[{"function": {"name": "f"}}])],
)
@pytest.mark.parametrize(
    ("then", "cause"),
    [
        ([], "closed the stream"),
        ([stall], "next_token_seconds"),
        ([{"error": {"message": "out of memory"}}], "out of memory"),
        ([delta("abort")], "gave up"),
    ],
)
def test_a_fault_after_the_first_token_fails_the_request(server, first, then, cause):
    server.script += [[first, *then], says("twice")]
    run = Driver(server.url, next_token_seconds=0.3 if stall in then else 30.0).ask()
    assert isinstance(run.error, RemoteError) and cause in str(run.error)
    assert run.text == first["choices"][0]["delta"].get("content", "")
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("fault", "kind", "cause", "attempts"),
    [
        (status(400, {"error": {"message": "too long"}}), InvalidRequest, ": too long", 1),
        (status(404, "<h1>Not Found</h1>"), RemoteError, "check base_url and model", 1),
        (status(307, location="/elsewhere"), RemoteError, "307 (check base_url)", 1),
        (status(200, {}, content_type="application/json"), RemoteError, "not a stream", 1),
        (status(429, retry_after="3600"), RemoteError, "429", 1),
        (status(500, {"detail": "broken"}), RemoteError, "500: broken", 3),
        (["{not json"], RemoteError, "no chat completion", 1),
    ],
)
def test_an_error_names_its_cause(server, fault, kind, cause, attempts):
    server.script += [fault] * 3
    error = Driver(server.url).ask().error
    assert type(error) is kind and cause in str(error)
    assert len(server.bodies) == attempts


def test_keep_alive_comments_do_not_put_off_the_first_token(server):
    server.script.append([stall])
    error = Driver(server.url, first_token_seconds=0.3, retries=0).ask().error
    assert "first_token_seconds" in str(error)


def test_a_server_that_is_down_is_named_in_the_log_and_not_to_the_caller(caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        error = Driver(url, retries=0).ask().error
    assert str(error) == "the thinker's server: cannot connect; is it running?"
    assert f"{url}: cannot connect" in caplog.text


@pytest.mark.parametrize("code", [200, 307, 400, 404, 502, "in the stream"])
def test_an_address_that_the_server_repeats_is_not_shown(server, code):
    message = f"no route to {server.url}/chat/completions on 127.0.0.1:{server.server_port}"
    if code == "in the stream":
        server.script.append([delta(content="Hi"), {"error": {"message": message}}])
    else:
        server.script.append(status(code, {"error": message}, content_type=message))
    error = Driver(server.url, retries=0).ask().error
    assert str(error).endswith("no route to [address] on [address]")
    assert "127.0.0.1" not in str(error)


@pytest.mark.parametrize(
    ("quote", "shown"),
    [
        ("unknown host GPU-Box.", "unknown host [address]."),
        ("Cannot POST /team/42/v1/chat", "Cannot POST [address]/chat"),
        (
            "upstream 10.0.0.7, [fd00::7]:80, vllm-2:8000",
            "upstream [address], [address], [address]",
        ),
        ("Pool(host='worker', port=80)", "Pool([address], port=80)"),
        ("login?next=http%3A%2F%2Fgpu-box%2F", "login?next=[address]"),
        ("llm.ns.svc is down", "[address] is down"),
        ("Incorrect key: sk-made****test.", "Incorrect key: [key]."),
        ("a " * 297 + "gpu-box", "a " * 297 + "..."),
        ("model 'qwen3:14b' has 4096 tokens", "model 'qwen3:14b' has 4096 tokens"),
    ],
)
def test_a_servers_words_lose_every_address_and_key(quote, shown):
    assert redact(quote, "http://gpu-box:8080/team/42/v1", KEY) == shown


def test_the_engine_says_that_it_is_remote():
    assert Remote.abilities.remote


def test_max_tokens_is_sent_only_if_someone_set_it(server):
    shipped = load_pipeline("remote").stages["thinker"].sampling
    assert "max_tokens" not in sent(server, stage={"sampling": shipped})
    default = Sampling().max_tokens
    assert sent(server, stage={"sampling": {"max_tokens": default}})["max_tokens"] == default
    assert sent(server, request={"sampling": {"max_tokens": 7}})["max_tokens"] == 7


def test_the_default_limit_ends_a_reply_that_runs_on(server):
    limit = Sampling().max_tokens
    server.script.append([*[delta(content="a")] * (limit + 5), stall])
    run = Driver(server.url).ask()
    assert (run.text, run.finish_reason) == ("a" * limit, "length")
    assert server.hung_up.wait(30)


def reasoning_fields(body):
    return {key: body[key] for key in body.keys() & {"chat_template_kwargs", "reasoning_effort"}}


def test_a_spoken_reply_is_asked_for_without_reasoning_unless_someone_wants_it(server):
    spoken = {"spoken": True}
    assert reasoning_fields(sent(server)) == {}
    assert reasoning_fields(sent(server, {**HELLO, "chat_template_kwargs": {"a": 1}}, spoken)) == {
        "chat_template_kwargs": {"enable_thinking": False, "a": 1},
        "reasoning_effort": "none",
    }
    wanted = {"chat_template_kwargs": {"enable_thinking": True}}
    assert reasoning_fields(sent(server, HELLO | wanted, spoken)) == wanted
    assert reasoning_fields(sent(server, HELLO, spoken, stage=wanted)) == wanted
    effort = {"reasoning_effort": "low"}
    assert reasoning_fields(sent(server, HELLO, spoken, extra_body=effort)) == effort


@pytest.mark.parametrize(
    ("refusals", "accepted"), [(1, {"chat_template_kwargs"}), (2, {"reasoning_effort"}), (3, set())]
)
def test_a_strict_server_still_speaks_and_is_not_probed_twice(server, refusals, accepted):
    refusal = status(400, {"error": {"message": "Unknown parameter"}})
    server.script += [*[refusal] * refusals, says("One"), says("Two"), refusal]
    driver = Driver(server.url, retries=0)
    assert [driver.ask(spoken=True).text for _ in range(2)] == ["One", "Two"]
    assert isinstance(driver.ask(spoken=True).error, InvalidRequest)
    assert [set(reasoning_fields(body)) for body in server.bodies[refusals:]] == [accepted] * 3


def test_one_bad_request_does_not_turn_reasoning_back_on(server):
    server.script += [*[status(400, "bad tools")] * 4, says("Hi")]
    driver = Driver(server.url)
    assert "bad tools" in str(driver.ask(spoken=True).error)
    assert driver.ask(spoken=True).text == "Hi"
    assert server.bodies[-1] == server.bodies[0]


@pytest.mark.parametrize("thought", [delta(reasoning_content="Hm"), delta(content="<think>Hm")])
def test_a_spoken_reply_that_is_only_reasoning_fails(server, thought):
    server.script += [[thought, delta("length")]] * 2
    driver = Driver(server.url)
    run = driver.ask(spoken=True)
    assert isinstance(run.error, InvalidRequest) and "Raise max_tokens" in str(run.error)
    assert (run.text, len(server.bodies)) == ("", 1)
    assert driver.ask().finish_reason == "length"


def test_a_whole_reply_ends_even_if_the_connection_stays_open(server):
    server.script.append([*says("Hi"), stall])
    assert Driver(server.url, next_token_seconds=600.0).ask().finish_reason == "stop"


def test_a_slow_reader_bounds_the_buffer_and_loses_nothing(server):
    words = [f"{n} " for n in range(2 * BUFFERED_ITEMS)]
    server.script.append(says(*words))
    driver = Driver(server.url, next_token_seconds=1.0)
    driver.start()
    waiting = driver.engine._streams._streams["a"].items
    eventually(lambda: len(waiting) >= BUFFERED_ITEMS)
    time.sleep(1.2)  # longer than the time-out, which must not run meanwhile
    assert len(waiting) == BUFFERED_ITEMS
    run = driver.finish()
    assert (run.text, run.finish_reason) == ("".join(words), "stop")


def test_requests_beyond_max_connections_wait_for_a_turn(server):
    server.script += [[delta(content="A"), stall], says("B")]
    driver = Driver(server.url, max_connections=1)
    driver.start(id="a")
    driver.start(id="b")
    driver.step("a")
    time.sleep(0.2)
    assert len(server.bodies) == 1
    driver.engine.drop("a")
    assert driver.finish("b").text == "B"


@pytest.mark.parametrize("code", [400, 401, 500])
def test_the_key_is_sent_and_never_shown(server, monkeypatch, caplog, code):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("TEST_KEY", KEY + "\n")
    server.script += [status(code, {"error": {"message": f"bad key {KEY}"}})] * 3
    error = Driver(server.url, api_key_env="TEST_KEY").ask().error
    assert server.keys[0] == f"Bearer {KEY}"
    assert "bad key [key]" in str(error)
    assert KEY not in caplog.text + "".join(traceback.format_exception(error))


def test_the_log_has_the_servers_status_and_not_its_words(server, caplog):
    server.script += [status(500, {"error": "cannot parse: my secret"})] * 3
    assert "my secret" in str(Driver(server.url).ask().error)
    assert "it answered 500" in caplog.text and "secret" not in caplog.text


def test_no_key_is_sent_unless_the_yaml_names_one(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    sent(server)
    assert server.keys == [None]


def test_a_key_in_the_wrong_place_is_refused_without_being_repeated(server):
    for url, args in [(server.url, {"api_key_env": KEY}), (f"{server.url}?key={KEY}", {})]:
        with pytest.raises(ConfigError, match="api_key_env") as caught:
            Driver(url, **args)
        assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("key", "value"),
    [("base_url", "127.0.0.1:8080"), ("rename", {"max_token": "x"}), ("extra_body", {"n": 2})],
)
def test_a_wrong_argument_is_refused_on_loading(key, value):
    with pytest.raises(ConfigError, match=key):
        load_pipeline("remote", overrides={f"thinker.engine_args.{key}": value})


def test_a_reply_needs_no_torch(server):
    server.script.append(says("Hi"))
    code = (
        f"import sys; from tests.models.remote.test_remote import Driver\n"
        f"assert Driver({server.url!r}).ask().text == 'Hi'\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=__file__.rpartition("tests")[0])


def test_strict_is_passed_on_only_where_the_caller_set_it(server):
    prompt = {**HELLO, "json_schema": {"type": "array"}}
    assert "strict" not in sent(server, prompt)["response_format"]["json_schema"]
    prompt["strict_schema"] = True
    assert sent(server, prompt)["response_format"]["json_schema"]["strict"]


@pytest.mark.parametrize(
    ("code", "error", "param"),
    [
        (400, {"message": "no room", "type": "exceed_context_size_error"}, "messages"),
        (400, {"message": "no room", "code": "context_length_exceeded"}, "messages"),
        (400, {"message": "This model's maximum context length is 8 tokens"}, "messages"),
        (413, {"message": "large"}, "messages"),
        (400, {"message": "Unsupported parameter: max_tokens"}, "model"),
        (500, {"message": "image input is not supported - hint: the mmproj"}, "model"),
        (500, {"message": "Failed to load image or audio file"}, "model"),
    ],
)
def test_a_refusal_is_sent_once_and_blames_the_messages_only_for_length(server, code, error, param):
    server.script += [status(code, {"error": error})] * 3
    raised = Driver(server.url).ask().error
    assert (type(raised), raised.param, len(server.bodies)) == (InvalidRequest, param, 1)


@pytest.mark.parametrize("choice", ["required", {"name": "time"}, "auto"])
def test_a_forced_tool_that_is_not_called_brings_a_warning(server, choice):
    server.script += [says("Noon"), [delta("stop", tool_calls=[{"function": {"name": "time"}}])]]
    driver, prompt = Driver(server.url), {**HELLO, "tools": TOOLS, "tool_choice": choice}
    assert len(driver.ask(prompt).joined("warnings")) == (choice != "auto")
    assert not driver.ask(prompt).joined("warnings")


def test_a_server_that_is_loading_is_waited_for_until_first_token_seconds(server, monkeypatch):
    monkeypatch.setattr(client, "LOADING_PAUSE_SECONDS", 0.01)
    loading = status(503, {"error": {"message": "Loading model", "code": 503}})
    server.script += [*[loading] * 5, says("Hi"), *[loading] * 200]
    assert Driver(server.url, retries=0).ask().text == "Hi"
    assert "still loading" in str(Driver(server.url, first_token_seconds=1.0).ask().error)
