import json

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from omni_serve.errors import InvalidRequest
from omni_serve.generation.grammar import trial
from omni_serve.generation.grammar.grammar import GrammarCompiler
from omni_serve.generation.grammar.reply_parser import ReplyParser
from omni_serve.generation.text.chat import describe_tools, supports_tools
from omni_serve.types.query import Query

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
        self.compiler = GrammarCompiler(self, len(self) + 3, [256])

    def __len__(self):
        return self.backend_tokenizer.get_vocab_size()

    def encode(self, text, add_special_tokens=False):
        return self.backend_tokenizer.encode(text).ids

    def babble(self, payload, seed):
        """What a model with no skill at all writes under the grammar."""
        grammar, random, tokens = (
            self.compiler.compile(Query.of(payload)),
            np.random.default_rng(seed),
            [],
        )
        while not grammar.done:
            logits = random.random(len(self) + 3, np.float32)
            logits[self.encode("<think>")[0]] = -1
            grammar.mask(logits)
            tokens.append(int(logits.argmax()))
            grammar.advance(tokens[-1])
        return ReplyParser(True, False).feed(self.backend_tokenizer.decode(tokens), last=True)

    def allows(self, payload, reply, **options):
        grammar = self.compiler.compile(Query.of(payload), **options)
        for token in [*self.encode(reply), 256]:
            logits = np.zeros(len(self) + 3, np.float32)
            grammar.mask(logits)
            if logits[token] < 0:
                return False
            grammar.advance(token)
        return True


@pytest.fixture(scope="module", params=[[], TAGS], ids=["tags as text", "tags as tokens"])
def model(request):
    return Bytes(request.param)


def test_a_plain_prompt_has_no_grammar(model):
    assert model.compiler.compile(Query.of({"messages": []})) is None


@pytest.mark.parametrize("seed", range(3))
def test_noise_becomes_json_with_only_the_named_keys(model, seed):
    value = json.loads(model.babble({"json_schema": SCHEMA}, seed).text)
    assert value.keys() == {"unit", "warm"}
    assert value["unit"] in ("C", "F")


ITEM = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "note": {"type": "string", "minLength": 2}},
    "required": ["id", "note"],
}


def follow(model, payload, wish, limit):
    """What a model that wants to write `wish` gets to write."""
    grammar, tokens = model.compiler.compile(Query.of(payload)), []
    grammar.max_tokens = limit
    for token in model.encode(wish)[:limit]:
        logits = np.zeros(len(model) + 3, np.float32)
        logits[token] = 1
        grammar.mask(logits)
        tokens.append(int(logits.argmax()))
        grammar.advance(tokens[-1])
        if grammar.done:
            break
    return model.backend_tokenizer.decode(tokens), grammar.cut


@pytest.mark.parametrize("limit", range(130, 160, 3))
def test_a_model_that_repeats_itself_still_ends_with_valid_json(model, limit):
    wish = "[" + '{"id": 12, "note": "é\\"}"}, ' * 20
    text, cut = follow(model, {"json_schema": {"type": "array", "items": ITEM}}, wish, limit)
    items = json.loads(text)
    assert cut
    assert items[:3] == [{"id": 12, "note": 'é"}'}] * 3
    assert type(items[-1]["id"]) is int
    assert len(items[-1]["note"]) >= 2


def test_a_call_that_runs_on_is_closed_with_its_required_arguments(model):
    tools = [{"function": {"name": "f", "parameters": ITEM}}]
    wish = '<tool_call>{"name": "f", "arguments": {"id": ' + "1" * 200
    text, cut = follow(model, {"tools": tools}, wish, 120)
    (call,) = ReplyParser(True, False).feed(text).tool_calls
    assert cut
    assert json.loads(call["arguments"]).keys() == {"id", "note"}


def test_required_strings_with_a_format_can_be_closed(model):
    formats = {name: {"type": "string", "format": name} for name in ("email", "date", "uuid")}
    schema = {"type": "object", "properties": {"a": {}, **formats}, "required": ["a", *formats]}
    text, _ = follow(model, {"json_schema": schema}, '{"a": "' + "la" * 200, 300)
    assert "@" in json.loads(text)["email"]


def test_a_reply_that_fits_or_is_plain_text_is_left_alone(model):
    wish = '{"id": 12, "note": "hello"}'
    assert follow(model, {"json_schema": ITEM}, wish, len(wish) + 2) == (wish, False)
    assert follow(model, {"json_schema": ITEM}, wish, 6) == (wish[:6], False)
    assert follow(model, {"tools": TOOLS}, "la " * 20, 30) == ("la " * 10, False)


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
        model.compiler.compile(Query.of(payload))
    assert caught.value.param == param


TREE = {
    "type": "object",
    "properties": {
        "children": {"type": "array", "items": {"$ref": "#"}},
        "description": {"type": "string"},
    },
    "required": ["children", "description"],
}


def test_a_recursive_schema_is_followed_and_closed(model):
    wish = '{"children": [' * 3 + '], "description": "' + "la" * 200
    text, cut = follow(model, {"json_schema": TREE}, wish, 240)
    assert cut
    assert json.loads(text)["children"][0]["children"][0].keys() == {"children", "description"}


def test_a_grammar_that_would_overflow_the_stack_is_refused():
    links = {f"d{n}": {"$anchor": f"a{n}", "$ref": f"#a{n + 1}"} for n in range(3000)}
    with pytest.raises(InvalidRequest, match="limit of 2 MiB of stack"):
        Bytes([]).compiler.compile(Query(json_schema={"$ref": "#a0", "$defs": links}))


def test_a_grammar_that_would_compile_for_minutes_is_stopped():
    schema = {"patternProperties": {f"^k{n}x": {} for n in range(5000)}}
    assert "limit of 1 s" in trial.exceeded_limit(f"start: %json {json.dumps(schema)}")


def test_text_that_a_schema_forces_without_end_is_not_worked_out():
    schema = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
    assert follow(Bytes([]), {"json_schema": schema}, '"' + "b" * 9, 10) == ('"' + "a" * 9, False)


def test_tools_and_their_history_become_plain_turns():
    called = {"type": "function", "function": {"name": "time", "arguments": {}}}
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": "", "tool_calls": [called]},
        {"role": "tool", "content": "noon"},
    ]
    query = Query.of({"messages": turns, "tools": TOOLS})
    system, _, assistant, result = describe_tools(query.messages, query.tools)
    assert system["content"].startswith("Be brief.\n")
    assert '"weather"' in system["content"]
    assert assistant == {"role": "assistant", "content": TIME}
    assert result == {"role": "user", "content": "<tool_response>\nnoon\n</tool_response>"}
    assert supports_tools("{% if tools %}<tool_call>{% endif %}")
    assert not supports_tools("{{ messages }}")
