import json

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from omni_serve.engines.decoding.guide import Guides, describe_tools, knows_tools
from omni_serve.engines.decoding.reply import ReplyParser
from omni_serve.errors import InvalidRequest

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "warm": {"type": "boolean"}},
    "required": ["unit", "warm"],
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
TIME = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'


class Bytes:
    """A tokenizer with a token for each byte, and perhaps for each tag."""

    def __init__(self, tags):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.backend_tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
        self.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.backend_tokenizer.decoder = decoders.ByteLevel()
        self.backend_tokenizer.add_special_tokens(["<end>"])
        self.backend_tokenizer.add_tokens(tags)
        self.guides = Guides(self, len(self) + 3, [256])

    def __len__(self):
        return self.backend_tokenizer.get_vocab_size()

    def encode(self, text, add_special_tokens=False):
        return self.backend_tokenizer.encode(text).ids

    def babble(self, payload, seed):
        """What a model with no skill at all writes under the guide."""
        guide, random, tokens = self.guides.for_prompt(payload), np.random.default_rng(seed), []
        while not guide.done:
            logits = random.random(len(self) + 3, np.float32)
            logits[self.encode("<think>")[0]] = -1
            guide.mask(logits)
            tokens.append(int(logits.argmax()))
            guide.advance(tokens[-1])
        return ReplyParser(True, False).feed(self.backend_tokenizer.decode(tokens), last=True)

    def allows(self, payload, reply, **options):
        guide = self.guides.for_prompt(payload, **options)
        for token in [*self.encode(reply), 256]:
            logits = np.zeros(len(self) + 3, np.float32)
            guide.mask(logits)
            if logits[token] < 0:
                return False
            guide.advance(token)
        return True


@pytest.fixture(scope="module", params=[[], TAGS], ids=["tags as text", "tags as tokens"])
def model(request):
    return Bytes(request.param)


def test_a_plain_prompt_has_no_guide(model):
    assert model.guides.for_prompt({"messages": []}) is None


@pytest.mark.parametrize("seed", range(3))
def test_noise_becomes_json_with_only_the_named_keys(model, seed):
    value = json.loads(model.babble({"json_schema": SCHEMA}, seed).text)
    assert value.keys() == {"unit", "warm"}
    assert value["unit"] in ("C", "F")


def test_a_required_key_need_not_be_described(model):
    schema = {"type": "object", "properties": {}, "required": ["a"]}
    assert model.allows({"json_schema": schema}, '{"a": 1}')


def test_a_named_tool_is_called_once(model):
    parts = model.babble({"tools": TOOLS, "tool_choice": {"name": "weather"}}, 0)
    assert parts.text == ""
    assert [call["name"] for call in parts.tool_calls] == ["weather"]
    assert json.loads(parts.tool_calls[0]["arguments"]).keys() == {"unit", "warm"}


def test_required_allows_calls_and_nothing_else(model):
    payload = {"tools": TOOLS, "tool_choice": "required"}
    assert model.allows(payload, f"{TIME}\n{TIME}")
    assert not model.allows(payload, "Hello")


def test_auto_allows_text_but_only_valid_calls(model):
    assert model.allows({"tools": TOOLS}, "Hello <b>")
    assert model.allows({"tools": TOOLS}, f"Let me see. {TIME}")
    assert not model.allows({"tools": TOOLS}, TIME.replace("time", "date"))


def test_tools_and_a_schema_allow_either(model):
    payload = {"tools": TOOLS, "json_schema": {"type": "boolean"}}
    assert model.allows(payload, "true")
    assert model.allows(payload, TIME)
    assert not model.allows(payload, "Hello")


def test_reasoning_is_free_and_the_answer_is_not(model):
    payload = {"json_schema": {"type": "boolean"}}
    assert model.allows(payload, "Hm.</think>\n\ntrue", in_reasoning=True)
    assert not model.allows(payload, "Hm.</think>\n\nyes", in_reasoning=True)


def test_a_reasoning_model_may_think_first():
    assert Bytes(TAGS).allows({"json_schema": {"type": "null"}}, "<think>Hm.</think>null")


@pytest.mark.parametrize(
    ("payload", "param"),
    [
        ({"json_schema": {"type": "colour"}}, "response_format"),
        ({"json_schema": {"$ref": "#/nowhere"}, "tools": TOOLS}, "response_format"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": 3}}}]}, "tools"),
        ({"tools": ["f"]}, "tools"),
        ({"tools": TOOLS, "tool_choice": {"name": "date"}}, "tool_choice"),
    ],
)
def test_a_bad_schema_is_the_callers_error(model, payload, param):
    with pytest.raises(InvalidRequest) as caught:
        model.guides.for_prompt(payload)
    assert caught.value.param == param


def test_tools_and_their_history_become_plain_turns():
    called = {"type": "function", "function": {"name": "time", "arguments": {}}}
    system, _, assistant, result = describe_tools(
        [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "When?"},
            {"role": "assistant", "content": "", "tool_calls": [called]},
            {"role": "tool", "content": "noon"},
        ],
        TOOLS,
    )
    assert system["content"].startswith("Be brief.\n")
    assert '"weather"' in system["content"]
    assert assistant == {"role": "assistant", "content": TIME}
    assert result == {"role": "user", "content": "<tool_response>\nnoon\n</tool_response>"}
    assert knows_tools("{% if tools %}<tool_call>{% endif %}")
    assert not knows_tools("{{ messages }}")
