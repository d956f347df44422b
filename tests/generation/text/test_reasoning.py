"""A thinker whose reply is to be spoken does not reason unless it is asked to."""

import pytest

from omni_serve.config.schema import Stage
from omni_serve.engines import Setup
from omni_serve.errors import InvalidRequest
from omni_serve.generation.backend import Backend, SampledToken
from omni_serve.generation.text.engine import TextEngine
from tests.generation.text.test_special_tokens import tokenizer
from tests.models.driving import drive

TEMPLATE = "{{ messages[0].content }}|{% if enable_thinking is false %}<think></think>{% endif %}"


class Reasoner(Backend):
    """Like Qwen3, it reasons first unless its prompt ends with an empty pair of tags."""

    vocab_size = 300
    context_length = 10_000

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self._replies = {}

    def open(self, id, request):
        reply = "Yes. " * 100 + "<|end|>"
        if not self._tokenizer.decode(request.prompt).endswith("</think>"):
            reply = f"<think>Let me see.</think>{reply}"
        self._replies[id] = self._tokenizer.encode(reply)

    def __contains__(self, id):
        return id in self._replies

    def ready(self, id):
        return id in self._replies

    def step(self, ids):
        return {id: SampledToken(self._replies[id].pop(0)) for id in ids if id in self}

    def drop(self, id):
        self._replies.pop(id, None)


def ask(stage_variables=None, variables=None, **request):
    own = tokenizer()
    own.chat_template = TEMPLATE
    setup = Setup("thinker", Stage(engine="x", chat_template_kwargs=stage_variables))
    engine = TextEngine(setup, own, Reasoner(own), own.encode("<|end|>"))
    prompt = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": variables}
    (run,) = drive(engine, [[prompt]], **request)
    return run


@pytest.mark.parametrize(
    ("spoken", "stage_variables", "variables", "reasons"),
    [
        (True, None, None, False),
        (True, {"other": 1}, {"thinking": False}, False),
        (True, {"enable_thinking": True}, {"enable_thinking": False}, False),
        (True, {"enable_thinking": True}, None, True),
        (True, None, {"enable_thinking": True}, True),
        (True, None, {"reasoning_effort": "low"}, True),
        (False, None, None, True),
    ],
)
def test_only_a_spoken_reply_skips_reasoning_that_nobody_asked_for(
    spoken, stage_variables, variables, reasons
):
    run = ask(stage_variables, variables, spoken=spoken)
    assert bool(run.joined("reasoning")) == reasons
    # These 500 tokens also fit in the default limit.
    assert (run.text, run.finish_reason) == ("Yes. " * 100, "stop")


def test_reasoning_that_uses_all_the_tokens_fails_the_request():
    run = ask({"enable_thinking": True}, spoken=True, sampling={"max_tokens": 12})
    assert isinstance(run.error, InvalidRequest) and "Raise max_tokens" in str(run.error)
    assert (run.text, run.finish_reason) == ("", None)
