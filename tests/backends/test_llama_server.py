"""The `openai` engine against a real llama-server, with the default thinker's weights."""

import json
import os
import socket
import subprocess
import sys
from base64 import b64decode

import httpx
import numpy as np
import openai
import pytest
from playwright.sync_api import expect, sync_playwright

from omni_serve import Omni
from omni_serve.errors import InvalidRequest, StageError
from tests.playground.browsing import Browsers, find_chromium
from tests.server.live import ROOT, eventually, serving

pytestmark = pytest.mark.models

KEY = "made-up-for-this-test"
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
QUESTION = [SYSTEM, {"role": "user", "content": "What is the capital of France?"}]
TEXT_ONLY = {"stages.talker": None, "stages.vocoder": None, "voice": None, "voices": None}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
# The model's own template knows neither tools nor reasoning. Without them, this is the same.
TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system\\nTools:\\n' }}
{%- for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{{ '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}
{%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}
{%- endif %}{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
{%- if ponder %}<think>{% endif %}{% endif %}"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    gguf, template = folder / "smol.gguf", folder / "template.jinja"
    template.write_text(TEMPLATE)
    script = ROOT / "scripts/bench/support/peer/make_gguf.py"
    subprocess.run(
        [sys.executable, script, "HuggingFaceTB/SmolLM2-135M-Instruct", gguf], check=True
    )
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [os.environ["LLAMA_SERVER"], "--model", gguf, "--api-key", KEY, "--slots"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--parallel", "2"]
    command += ["--ctx-size", "8192", "--jinja", "--chat-template-file", template]
    command += ["--no-prefill-assistant"]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"authorization": f"Bearer {KEY}"},
            timeout=120,
        ) as http,
    ):

        def up():
            assert process.poll() is None, (folder / "log").read_text()
            try:
                return http.get("/health").is_success
            except httpx.ConnectError:
                return False

        try:
            eventually(up, 120)
            yield http
        finally:
            process.kill()
            gguf.unlink()


@pytest.fixture(scope="module")
def front(llama):
    flags = ["--set", f"thinker.engine_args.base_url={llama.base_url.join('/v1')}"]
    flags += ["--set", "thinker.engine_args.api_key_env=LLAMA_KEY"]
    flags += ["--set", "thinker.sampling.temperature=0"]
    with serving(*flags, config="remote", env={"LLAMA_KEY": KEY}) as server:
        yield server
        assert KEY not in server.log


@pytest.fixture(scope="module")
def chat(front):
    with openai.OpenAI(base_url=f"{front.url}/v1", api_key="none", max_retries=0) as client:

        def chat(messages=QUESTION, **options):
            options = {"temperature": 0, "max_tokens": 24, "modalities": ["text"], **options}
            return client.chat.completions.create(model="any", messages=messages, **options)

        yield chat


def text_pipeline(llama, key):
    args = {"base_url": str(llama.base_url.join("/v1")), "api_key_env": "LLAMA_KEY"}
    thinker = {"thinker.engine_args": args, "thinker.env": {"LLAMA_KEY": key}}
    return Omni("remote", overrides={**TEXT_ONLY, **thinker})


def test_the_reply_and_its_usage_are_the_servers_own(llama, chat):
    body = {"messages": QUESTION, "temperature": 0, "max_tokens": 8}
    theirs, ours = llama.post("/v1/chat/completions", json=body).json(), chat(max_tokens=8)
    assert "Paris" in ours.choices[0].message.content
    assert ours.choices[0].message.content == theirs["choices"][0]["message"]["content"]
    assert ours.choices[0].finish_reason == theirs["choices"][0]["finish_reason"]
    assert ours.usage.prompt_tokens == theirs["usage"]["prompt_tokens"]
    assert ours.usage.completion_tokens == theirs["usage"]["completion_tokens"]


def test_the_served_model_speaks(chat):
    reply = chat(modalities=["text", "audio"], audio={"voice": "alloy", "format": "pcm16"})
    audio = reply.choices[0].message.audio
    samples = np.frombuffer(b64decode(audio.data), np.int16)
    assert "Paris" in audio.transcript
    assert len(samples) > 24_000 and np.abs(samples).max() > 3_000


def test_the_playground_goes_on_after_a_message_that_the_server_refuses(front):
    with sync_playwright() as playwright:
        browsers = Browsers(playwright, find_chromium())
        tab = browsers.visit(front.url)
        tab.type(too_long := " ".join("1" * 4_500))
        expect(tab.problem).to_contain_text("context", timeout=120_000)
        expect(tab.text).to_have_value(too_long)
        reply = tab.type("What is the capital of France?")
        expect(reply).to_contain_text("Paris", timeout=120_000)
        tab.wait_until_played(1)
        expect(tab.lanes).to_have_text(["thinker", "talker", "vocoder"])
        expect(tab.problem).to_be_hidden()
        browsers.check_and_close()


def test_seeds_and_stop_strings_reach_the_server(chat):
    texts = [
        chat(temperature=2, top_p=1, seed=seed, max_tokens=8).choices[0].message.content
        for seed in (1, 1, 2**40 + 2)
    ]
    assert texts[0] == texts[1] != texts[2]
    assert chat(stop="Paris").choices[0].message.content == "The capital of France is "


def test_hanging_up_frees_the_servers_slot(llama, chat):
    def busy():
        return any(slot["is_processing"] for slot in llama.get("/slots").json())

    # No reply of this shape ends within the wait below.
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 1_900}
    shape = {"type": "json_schema", "json_schema": {"name": "many", "schema": schema}}
    with chat(stream=True, max_tokens=4_000, response_format=shape) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert busy()
    eventually(lambda: not busy(), 15)


def test_a_json_schema_is_obeyed(chat):
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = chat(response_format=shape, max_tokens=60).choices[0].message.content
    assert json.loads(reply) in ({"city": "Paris"}, {"city": "Rome"})


def test_a_tool_is_called_and_its_answer_is_read(chat):
    tools = [{"type": "function", "function": {"name": n, "parameters": CITY}} for n in "ab"]
    # A model this small calls a tool only after it has seen that done.
    call = {"name": "b", "arguments": '{"city": "Rome"}'}
    history = [
        {"role": "user", "content": "Rome"},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "sunny"},
    ]
    messages = [*history, *history, {"role": "user", "content": "Paris"}]
    named = {"type": "function", "function": {"name": "b"}}
    choice = chat(messages, tools=tools, tool_choice=named, max_tokens=60).choices[0]
    assert choice.message.tool_calls[0].function.name == "b"
    assert json.loads(choice.message.tool_calls[0].function.arguments).keys() == {"city"}


def test_reasoning_is_kept_apart(chat):
    reply = chat(max_tokens=6, extra_body={"chat_template_kwargs": {"ponder": True}})
    message = reply.choices[0].message
    assert message.reasoning_content and not message.content


def test_with_the_documented_flag_a_last_assistant_message_is_answered(llama):
    """The reply cannot tell: a model this small repeats the message."""
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    prompt = llama.post("/apply-template", json={"messages": messages}).json()["prompt"]
    assert prompt.endswith("It is<|im_end|>\n<|im_start|>assistant\n")


def test_a_picture_that_the_model_cannot_take_is_the_callers_fault(chat):
    picture = {"type": "image_url", "image_url": {"url": "data:image/gif;base64,R0lGODlh"}}
    with pytest.raises(openai.BadRequestError, match="image input is not supported"):
        chat([{"role": "user", "content": [picture]}])


def test_a_prompt_beyond_the_context_fails_alone(llama):
    with text_pipeline(llama, KEY) as omni:
        with pytest.raises(InvalidRequest, match="context") as caught:
            list(omni.generate(["word " * 6_000]))
        assert caught.value.param == "messages"
        (result,) = omni.generate([{"messages": QUESTION}], sampling={"max_tokens": 3})
    assert result.text and result.finish_reason == "length"


def test_a_wrong_key_names_the_setting(llama):
    with (
        text_pipeline(llama, "wrong") as omni,
        pytest.raises(StageError, match=r"401.*api_key_env"),
    ):
        list(omni.generate(["Hello"]))
