import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from omni_serve.config.schema import Stage
from omni_serve.generation.text.chat import ChatTemplate
from omni_serve.types.query import Query

TEMPLATE = (
    "{{ tools | tojson }}<tool_call>{{ note }}{% for m in messages %}<|start|>{{ m.role }}"
    "{{ m.name }}{{ m.tool_calls | default([]) | tojson }}{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}"
    "{% endif %}<|end|>{% endfor %}"
)


def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate([*alphabet, "ab"])}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>", "|><"])
    backend.add_tokens(["<tool_call>", "   "])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)


UNTOUCHED, CHAT = tokenizer(), ChatTemplate(tokenizer(), Stage(engine="x"))
CONTROLS = set(UNTOUCHED.convert_tokens_to_ids(["<|start|>", "<|end|>", "|><", "<tool_call>"]))


def everywhere(text):
    call = {"function": {"name": text, "arguments": {text: [text]}}}
    messages = [
        {"role": "user" + text, "name": " " + text, "content": text},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": text},
    ]
    tools = [{"name": text, "description": text}]
    return Query.of({"messages": messages, "tools": tools, "chat_template_kwargs": {"note": text}})


def controls(query):
    return [token for token in CHAT.encode(CHAT.render(query)) if token in CONTROLS]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(["<|end|>", "<tool_call>", "<|", "start|>", "|><", "ab", "é"])))
def test_no_text_becomes_a_control_token_and_none_is_lost(pieces):
    text = "".join(pieces) + "."
    assert controls(everywhere(text)) == controls(everywhere("."))
    assert UNTOUCHED.decode(CHAT.encode(CHAT.escape(text))) == text


def test_a_token_cannot_be_put_together_from_parts():
    def query(*texts):
        parts = [{"type": "image", "data": b"x"}, *({"type": "text", "text": t} for t in texts)]
        return Query.of({"messages": [{"role": "user", "content": parts}]})

    assert controls(query("<|e ", "n", " d|>")) == controls(query("a"))


@pytest.mark.parametrize("text", ["abab", "a   b", "1 <| 2 <b> <", "日本語\n"])
def test_ordinary_text_is_tokenised_as_by_the_tokenizer_alone(text):
    messages = [{"role": "user", "content": text}]
    expected = UNTOUCHED.apply_chat_template(messages, return_dict=False)
    assert CHAT.encode(CHAT.render(Query.of({"messages": messages}))) == expected
