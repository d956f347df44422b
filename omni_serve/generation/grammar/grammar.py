"""Guided decoding: masks that keep a reply within a JSON schema or the tools on offer."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from omni_serve.errors import InvalidRequest
from omni_serve.generation.grammar import trial
from omni_serve.generation.grammar.ending import Endings
from omni_serve.generation.grammar.reply_parser import (
    CALL,
    END_CALL,
    END_RESPONSE,
    END_THINK,
    RESPONSE,
    THINK,
)
from omni_serve.types.json_schema import weigh
from omni_serve.types.query import Function, Message, Query

# Given free white space, a small model fills its whole budget with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIGHT_CHARS = 30_000
"""Schemas that `weigh` more get a trial first, and no forcing: llguidance works out all the text
that must come next, however long, before it gives a mask."""
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


class Grammar:
    """One request's place in its grammar.

    A small model often repeats an item until its tokens run out. Given a `limit`, the guide spends
    the last of them on closing the JSON, and says so in `cut`.
    """

    def __init__(self, grammar: str, matcher: LLMatcher, param: str, endings: Endings) -> None:
        self.grammar = grammar
        self._matcher = matcher
        self._param = param
        self._endings = endings
        self.limit: int | None = None
        """The most tokens that the reply may have."""
        self._count = 0
        self.ending: list[int] = []
        """Once `cut`, the tokens that must follow."""
        self._reserve = 1
        self.cut = False

    def mask(self, logits: np.ndarray) -> None:
        """Rule out, in place, every token that may not come next."""
        if self.cut:
            logits[:] = -np.inf
            logits[self.ending[0]] = 0
            return
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self.check()
        np.putmask(logits, allowed[: len(logits)] == 0, -np.inf)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.check()
        self._count += 1
        if self.cut:
            del self.ending[0]
        elif self.limit and 2 * self._count >= self.limit and not self.done:
            self._plan(self.limit - self._count)

    @property
    def done(self) -> bool:
        """Whether nothing but the end may follow."""
        return not self.ending if self.cut else self._matcher.is_stopped()

    def _plan(self, left: int) -> None:
        ending = self._endings.find(self._matcher, left)
        if ending is None:
            self.limit = None  # It cannot be closed in time, and a failed search is the dearest.
            return
        # One token can open an item that takes many to close. Keep room for the worst seen so far.
        if self.ending:
            self._reserve = max(self._reserve, len(ending) - len(self.ending))
        self.ending = ending
        self.cut = bool(ending) and left <= len(ending) + self._reserve

    def check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().splitlines()[0][:300]
            raise InvalidRequest(f"cannot follow the schema in {self._param}: {cause}", self._param)


class GrammarCompiler:
    """Makes the guides for one tokenizer."""

    def __init__(self, hf_tokenizer: Any, vocab_size: int, eos_ids: Iterable[int]) -> None:
        self._hf = hf_tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = sorted(eos_ids)
        self._obstacle = lru_cache(64)(trial.obstacle)
        # Building it holds every thread for some tenths of a second, so no request should.
        with suppress(InvalidRequest):  # a request that needs it will report it
            _ = self._endings

    def for_prompt(self, query: Query, in_reasoning: bool = False) -> Grammar | None:
        """It can take a second or two, in which other threads run.

        `in_reasoning`: the chat template has opened the reasoning, so the guide waits it out.
        """
        tools, choice, schema = query.callable, query.tool_choice, query.json_schema
        if not tools and schema is None:
            return None
        if isinstance(choice, str) and choice not in ("auto", "required"):
            raise InvalidRequest('tool_choice is "auto", "required" or {"name"}', "tool_choice")
        if not all(tool.name for tool in tools):
            raise InvalidRequest("this model's tools are functions, each with a name", "tools")
        param, light = "tools" if tools else "response_format", weigh(query) <= _LIGHT_CHARS
        # The schema as written is the judge of errors: `_closed` may have made it impossible.
        for close in (True, False):
            grammar = self._grammar(tools, choice, schema, in_reasoning, close)
            if not light and (obstacle := self._obstacle(grammar := _NO_FORCING + grammar)):
                raise InvalidRequest(f"cannot follow the schema in {param}: {obstacle}", param)
            matcher = LLMatcher(
                self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
            )
            if not matcher.is_error():
                break
        guide = Grammar(grammar, matcher, param, self._endings[light])
        if matcher.is_error() and tools and schema is not None:
            self.for_prompt(Query(json_schema=schema))  # Raises if it is the one to blame.
        guide.check()
        return guide

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        if not hasattr(self._hf, "backend_tokenizer"):
            raise InvalidRequest("tools and JSON schemas need a model with a tokenizer.json")
        backend = self._hf.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        size = max(self._vocab_size, len(self._hf))
        try:
            return LLTokenizer(backend.to_str(), size, self._eos_ids or None)
        except ValueError as error:
            raise InvalidRequest(f"this model's tokenizer cannot be guided: {error}") from error

    @cached_property
    def _endings(self) -> dict[bool, Endings]:
        tokenizer, closing = self._tokenizer, self._special(END_CALL)
        return {forcing: Endings(tokenizer, closing, forcing) for forcing in (False, True)}

    def _special(self, tag: str) -> int | None:
        """The id of a tag that is a token of its own, which no text in a grammar can match."""
        ids = self._hf.encode(tag, add_special_tokens=False)
        return ids[0] if len(ids) == 1 and self._tokenizer.is_special_token(ids[0]) else None

    def _token(self, tag: str) -> str | None:
        id = self._special(tag)
        return None if id is None else f"<[{id}]>"

    def _until(self, rule: str, tag: str) -> str:
        token = self._token(tag)
        return f"{rule}: TEXT {token}" if token else f'{rule}[lazy]: TEXT "{tag}"'

    def _grammar(
        self,
        tools: list[Function],
        choice: str | Function,
        schema: dict[str, Any] | None,
        in_reasoning: bool,
        close: bool,
    ) -> str:
        rules = ["TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,2}/", self._until("thought", END_THINK)]
        if in_reasoning:
            rules.append("start: thought GAP? answer")
        elif think := self._token(THINK):
            rules.append(f"start: ({think} thought GAP?)? answer")
        else:
            rules.append("start: answer")
        if schema is not None:
            rules.append(f"value: {_json_rule(schema, close, lenient=False)}")
        if not tools:
            return "\n".join([*rules, "answer: value"])

        for index, tool in enumerate(tools):
            head = json.dumps(f'{{"name": {json.dumps(tool.name)}, "arguments": ')
            arguments = {"type": "object", **(tool.parameters or {"properties": {}})}
            rules.append(f'tool{index}: {head} arguments{index} "}}"')
            rules.append(
                f"arguments{index}: {_json_rule(arguments, close, lenient=not tool.strict)}"
            )
        any_tool = " | ".join(f"tool{index}" for index in range(len(tools)))
        rules.append(
            f"body: GAP? ({any_tool}) GAP? {self._token(END_CALL) or json.dumps(END_CALL)}"
        )
        rules.append(f"call: {self._token(CALL) or json.dumps(CALL)} body")
        if isinstance(choice, Function):
            rules.append("answer: call")
        elif choice == "required":
            rules.append('answer: call ("\\n" call)*')
        elif schema is not None:
            rules.append('answer: value | call ("\\n" call)*')
        else:
            rules += [self._until("preamble", CALL), "answer: (preamble body)* TEXT"]
        return "\n".join(rules)


def _json_rule(schema: dict[str, Any], close: bool, lenient: bool) -> str:
    if close and '"allOf"' not in json.dumps(schema):
        schema = _closed(schema)
    return "%json " + json.dumps({**schema, "x-guidance": {**_LAYOUT, "lenient": lenient}})


def _closed(schema: Any) -> Any:
    """Forbid keys that a schema does not name but forgot to forbid: small models invent no end of
    them. Whatever fits the result fits the original."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), dict):
            schema[key] = {name: _closed(value) for name, value in schema[key].items()}
    if "items" in schema:
        schema["items"] = _closed(schema["items"])
    if "properties" in schema and not {"anyOf", "oneOf", "$ref"} & schema.keys():
        schema.setdefault("additionalProperties", False)
    elif "properties" not in schema and isinstance(schema.get("anyOf"), list):
        schema["anyOf"] = [_closed(option) for option in schema["anyOf"]]
    return schema


def knows_tools(chat_template: Any) -> bool:
    """Whether a chat template presents tools, and asks for calls in the form that we parse."""
    text = str(chat_template)
    return "tools" in text and CALL in text and "<function=" not in text


def describe_tools(messages: Sequence[Message], tools: Sequence[Function]) -> list[dict[str, Any]]:
    """Put tools, earlier calls and their results into plain turns, for a chat template that would
    ignore them (see `knows_tools`). Messages with none of these pass unchanged."""
    turns = []
    for message in messages:
        turn = message.plain()
        turn.pop("tool_calls", None)
        if message.role == "tool":
            content = _joined(RESPONSE, turn["content"], END_RESPONSE)
            turn = {"role": "user", "content": content}
        for call in message.tool_calls:
            written = {"name": call.name, "arguments": call.arguments}
            line = f"{CALL}\n{json.dumps(written, ensure_ascii=False)}\n{END_CALL}"
            turn["content"] = _joined(turn.get("content"), line)
        turns.append(turn)
    if not tools:
        return turns
    functions = (tool.written.get("function", tool.written) for tool in tools)
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    manual = (
        f"You can call these functions:\n{listing}\n"
        f'To call one, reply with:\n{CALL}\n{{"name": <its name>, "arguments": <a JSON object>}}\n'
        f"{END_CALL}"
    )
    if turns and turns[0].get("role") == "system":
        return [{**turns[0], "content": _joined(turns[0].get("content"), manual)}, *turns[1:]]
    return [{"role": "system", "content": manual}, *turns]


def _joined(*contents: Any) -> Any:
    """Message contents, each a string or a list of parts, one below the other."""
    given = [content for content in contents if content]
    if all(isinstance(content, str) for content in given):
        return "\n".join(given)
    return [
        part
        for content in given
        for part in (
            [{"type": "text", "text": f"\n{content}\n"}] if isinstance(content, str) else content
        )
    ]
