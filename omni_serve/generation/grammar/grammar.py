"""Structured output: token masks that keep a reply within a JSON schema or the tools on offer.

`GrammarCompiler` writes a request's schema and tools as a Lark grammar for llguidance. `Grammar`
follows one reply through it, and `EndingFinder` closes the JSON when the tokens are running out.
"""

import json
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import cachetools
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from omni_serve.errors import InvalidRequest
from omni_serve.generation.grammar import trial
from omni_serve.generation.grammar.reply_parser import CALL, END_CALL, END_THINK, THINK
from omni_serve.types.json_schema import expanded_size
from omni_serve.types.query import Function, Query

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

JsonSchema = dict[str, Any]

# Given free white space, a small model fills its whole budget with it.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_LARGE_SCHEMA_CHARS = 30_000
"""A schema with a larger `expanded_size` is first compiled in a trial process.

It also runs without fast-forwarding, in which llguidance works out all the text that must come
next, however long, before it gives a mask.
"""
_NO_FAST_FORWARD = '%llguidance {"no_forcing": true}\n'

_MAX_BYTES_PER_TOKEN = 8
"""JSON averages fewer bytes a token than this, so it bounds the search for an ending."""

_MAX_SEARCH_SECONDS = 0.03
"""The CPU time for one search for an ending, which holds up a step. Most take a millisecond."""

# The orders in which the search for an ending tries bytes. Without fast-forwarding it has to spell
# out keys by trial and error, so common letters come early.
_FILLER_BYTES = tuple(dict.fromkeys([*b"0[{nx@.", *range(256)]))
_FILLER_BYTES_FOR_KEYS = tuple(dict.fromkeys([*b"0[{nx@.etaoisrlcdmupfhgbvwyk_: ", *range(256)]))


class EndingFinder:
    """Finds a short way to complete a reply, by a greedy walk through its grammar.

    Args:
        tokenizer: llguidance's view of the model's tokenizer.
        end_call_id: The id of `</tool_call>`, if that is a token of its own.
        fast_forward: Whether it is safe to ask for all the text that the grammar forces.
    """

    def __init__(self, tokenizer: LLTokenizer, end_call_id: int | None, fast_forward: bool) -> None:
        self._tokenizer = tokenizer
        self._fast_forward = fast_forward
        self._fillers = _FILLER_BYTES_FOR_KEYS
        if fast_forward:
            self._fillers = _FILLER_BYTES
        self._end_call: list[int] = []
        if end_call_id is not None:
            self._end_call = [end_call_id]
        self._byte_tokens = [tokenizer.tokenize_bytes(bytes([byte])) for byte in range(256)]

    def find(self, matcher: LLMatcher, max_tokens: int) -> list[int] | None:
        """Return at most `max_tokens` tokens that satisfy the grammar, or None if it finds none."""
        walker = matcher.deep_copy()
        deadline = time.thread_time() + _MAX_SEARCH_SECONDS
        fillers = list(self._fillers)
        text = b""
        end_call: list[int] = []
        while not walker.is_accepting():
            if _allows(walker, self._end_call):
                end_call = self._end_call
                break
            if len(text) > _MAX_BYTES_PER_TOKEN * max_tokens or time.thread_time() > deadline:
                return None

            forced_text = self._consume_forced_text(walker)
            if forced_text:
                text += forced_text
                fillers = list(self._fillers)
                continue

            byte = self._choose_byte(walker, fillers)
            if byte is None:
                return None
            if byte == ord('"'):
                fillers = list(self._fillers)
            elif self._fast_forward or text[-16:].count(byte) > 2:
                # A pattern such as an e-mail address may take one character for ever, so try
                # another next time. Without fast-forwarding, a few repeats may be spelling a key.
                fillers.remove(byte)
                fillers.append(byte)
            walker.consume_tokens(self._byte_tokens[byte])
            text += bytes([byte])

        tokens = self._tokenizer.tokenize_bytes(text) + end_call
        if len(tokens) > max_tokens or matcher.validate_tokens(tokens) < len(tokens):
            return None
        return tokens

    def _consume_forced_text(self, walker: LLMatcher) -> bytes:
        """Advance past text in which the grammar leaves no choice, such as a key, and return it."""
        if not self._fast_forward:
            return b""
        text = walker.compute_ff_bytes()
        if len(text) <= 1:
            return b""
        tokens = self._tokenizer.tokenize_bytes(text)
        if not _allows(walker, tokens):
            return b""
        walker.consume_tokens(tokens)
        return text

    def _choose_byte(self, walker: LLMatcher, fillers: list[int]) -> int | None:
        """Return an allowed byte, preferring one that closes a string, an object or an array."""
        in_string = _allows(walker, self._byte_tokens[ord("x")])
        closers = b'"' if in_string else b'}]<,"'
        for byte in (*closers, *fillers):
            if _allows(walker, self._byte_tokens[byte]):
                return byte
        return None


def _allows(matcher: LLMatcher, tokens: list[int]) -> bool:
    return bool(tokens) and matcher.validate_tokens(tokens) == len(tokens)


class Grammar:
    """One reply's position in its grammar.

    A small model often repeats an item until its tokens run out. If `limit` is set, the grammar
    spends the last tokens on closing the JSON, and then sets `cut`.
    """

    def __init__(
        self, grammar: str, matcher: LLMatcher, param: str, ending_finder: EndingFinder
    ) -> None:
        self.grammar = grammar
        """The grammar's source, for a backend that applies it by itself."""
        self.max_tokens: int | None = None
        """The most tokens that the reply may have."""
        self.cut = False
        """Whether the rest of the reply is dictated by `ending`."""
        self.ending: list[int] = []
        """The tokens that would complete the reply from here."""
        self._matcher = matcher
        self._param = param
        self._ending_finder = ending_finder
        self._num_tokens = 0
        self._spare_tokens = 1

    def mask(self, logits: np.ndarray) -> None:
        """Rule out, in place, every token that may not come next."""
        if self.cut:
            logits[:] = -np.inf
            logits[self.ending[0]] = 0
            return
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self.raise_if_failed()
        np.putmask(logits, allowed[: len(logits)] == 0, -np.inf)

    def advance(self, token: int) -> None:
        """Move past a token that has been sampled."""
        self._matcher.consume_token(token)
        self.raise_if_failed()
        self._num_tokens += 1
        if self.cut:
            del self.ending[0]
        elif self.max_tokens and 2 * self._num_tokens >= self.max_tokens and not self.done:
            self._plan_ending(self.max_tokens - self._num_tokens)

    @property
    def done(self) -> bool:
        """Whether nothing but the end of the reply may follow."""
        if self.cut:
            return not self.ending
        return self._matcher.is_stopped()

    def raise_if_failed(self) -> None:
        """Raise InvalidRequest if llguidance could not compile or follow the grammar."""
        if self._matcher.is_error():
            first_line = self._matcher.get_error().strip().splitlines()[0]
            raise _schema_error(self._param, first_line[:300])

    def _plan_ending(self, tokens_left: int) -> None:
        ending = self._ending_finder.find(self._matcher, tokens_left)
        if ending is None:
            # The reply cannot be closed in time. Stop searching, since failed searches cost most.
            self.max_tokens = None
            return
        # One token can open an item that takes many to close. Keep room for the worst seen so far.
        if self.ending:
            self._spare_tokens = max(self._spare_tokens, len(ending) - len(self.ending))
        self.ending = ending
        self.cut = bool(ending) and tokens_left <= len(ending) + self._spare_tokens


def _schema_error(param: str, cause: str) -> InvalidRequest:
    return InvalidRequest(f"cannot follow the schema in {param}: {cause}", param)


@cachetools.cached(cachetools.LRUCache(maxsize=64), lock=threading.Lock())
def _exceeded_limit(source: str) -> str | None:
    """Remember the result of a trial, since an agent sends the same tools with every turn."""
    return trial.exceeded_limit(source)


class GrammarCompiler:
    """Compiles the grammars of requests, for one tokenizer."""

    def __init__(
        self, hf_tokenizer: "PreTrainedTokenizerFast", vocab_size: int, eos_ids: Iterable[int]
    ) -> None:
        self._hf_tokenizer = hf_tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = sorted(eos_ids)
        # Building llguidance's tokenizer holds every thread for some tenths of a second, so do it
        # before the first request. If it fails, a request that needs a grammar reports the error.
        with suppress(InvalidRequest):
            _ = self._ending_finders

    def compile(self, query: Query, in_reasoning: bool = False) -> Grammar | None:
        """Return the grammar of a reply, or None if the query has neither tools nor a schema.

        This can take a second or two, during which other threads run. With `in_reasoning`, the
        chat template has opened the reasoning, and the grammar applies only to what follows that.
        """
        tools = query.allowed_tools
        if not tools and query.json_schema is None:
            return None
        if isinstance(query.tool_choice, str) and query.tool_choice not in ("auto", "required"):
            raise InvalidRequest('tool_choice is "auto", "required" or {"name"}', "tool_choice")
        if not all(tool.name for tool in tools):
            raise InvalidRequest("this model's tools are functions, each with a name", "tools")

        param = "tools" if tools else "response_format"
        is_large = expanded_size(query) > _LARGE_SCHEMA_CHARS
        # Forbidding unnamed keys can make a schema impossible. Then it is tried as it was written.
        for forbid_extra_keys in (True, False):
            source = self._write_grammar(query, in_reasoning, forbid_extra_keys)
            if is_large:
                source = _NO_FAST_FORWARD + source
                problem = _exceeded_limit(source)
                if problem:
                    raise _schema_error(param, problem)
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
            if not matcher.is_error():
                break

        if matcher.is_error() and tools and query.json_schema is not None:
            # This raises if the schema is to blame, and not the tools.
            self.compile(Query(json_schema=query.json_schema))
        fast_forward = not is_large
        grammar = Grammar(source, matcher, param, self._ending_finders[fast_forward])
        grammar.raise_if_failed()
        return grammar

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        if not hasattr(self._hf_tokenizer, "backend_tokenizer"):
            raise InvalidRequest("tools and JSON schemas need a model with a tokenizer.json")
        backend = self._hf_tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        vocab_size = max(self._vocab_size, len(self._hf_tokenizer))
        try:
            return LLTokenizer(backend.to_str(), vocab_size, self._eos_ids or None)
        except ValueError as error:
            raise InvalidRequest(f"this model's tokenizer cannot be guided: {error}") from error

    @cached_property
    def _ending_finders(self) -> dict[bool, EndingFinder]:
        """The finders without and with fast-forwarding."""
        tokenizer = self._tokenizer
        end_call_id = self._special_token_id(END_CALL)
        return {
            fast_forward: EndingFinder(tokenizer, end_call_id, fast_forward)
            for fast_forward in (False, True)
        }

    def _special_token_id(self, tag: str) -> int | None:
        """Return the id of a tag that is a special token, which no text in a grammar can match."""
        ids = self._hf_tokenizer.encode(tag, add_special_tokens=False)
        if len(ids) == 1 and self._tokenizer.is_special_token(ids[0]):
            return ids[0]
        return None

    def _terminal(self, tag: str) -> str:
        """Return the grammar's spelling of a tag: a token id or a string."""
        token_id = self._special_token_id(tag)
        if token_id is None:
            return json.dumps(tag)
        return f"<[{token_id}]>"

    def _text_until(self, rule: str, tag: str) -> str:
        """Return a rule that matches any text up to the first `tag`, and that tag."""
        if self._special_token_id(tag) is None:
            rule += "[lazy]"
        return f"{rule}: TEXT {self._terminal(tag)}"

    def _write_grammar(self, query: Query, in_reasoning: bool, forbid_extra_keys: bool) -> str:
        rules = ["TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,2}/", self._text_until("thought", END_THINK)]
        if in_reasoning:
            rules.append("start: thought GAP? answer")
        elif self._special_token_id(THINK) is not None:
            rules.append(f"start: ({self._terminal(THINK)} thought GAP?)? answer")
        else:
            rules.append("start: answer")

        if query.json_schema is not None:
            value = _json_rule(query.json_schema, forbid_extra_keys, lenient=False)
            rules.append(f"value: {value}")
        tools = query.allowed_tools
        if tools:
            rules += self._tool_call_rules(tools, forbid_extra_keys)

        if not tools:
            rules.append("answer: value")
        elif isinstance(query.tool_choice, Function):
            rules.append("answer: call")
        elif query.tool_choice == "required":
            rules.append('answer: call ("\\n" call)*')
        elif query.json_schema is not None:
            rules.append('answer: value | call ("\\n" call)*')
        else:
            rules.append(self._text_until("preamble", CALL))
            rules.append("answer: (preamble body)* TEXT")
        return "\n".join(rules)

    def _tool_call_rules(self, tools: list[Function], forbid_extra_keys: bool) -> list[str]:
        """Return rules that define `call`, and `body`, which is a call without its opening tag."""
        rules = []
        for index, tool in enumerate(tools):
            opening = json.dumps(f'{{"name": {json.dumps(tool.name)}, "arguments": ')
            schema = {"type": "object", **(tool.parameters or {"properties": {}})}
            arguments = _json_rule(schema, forbid_extra_keys, lenient=not tool.strict)
            rules.append(f'tool{index}: {opening} arguments{index} "}}"')
            rules.append(f"arguments{index}: {arguments}")
        any_tool = " | ".join(f"tool{index}" for index in range(len(tools)))
        rules.append(f"body: GAP? ({any_tool}) GAP? {self._terminal(END_CALL)}")
        rules.append(f"call: {self._terminal(CALL)} body")
        return rules


def _json_rule(schema: JsonSchema, forbid_extra_keys: bool, lenient: bool) -> str:
    """Return the right side of a rule. `lenient` ignores keywords that llguidance lacks."""
    if forbid_extra_keys and '"allOf"' not in json.dumps(schema):
        schema = _without_extra_keys(schema)
    options = {**_JSON_LAYOUT, "lenient": lenient}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def _without_extra_keys(schema: JsonSchema) -> JsonSchema:
    """Forbid the keys that a schema neither names nor forbids, since small models invent them.

    Whatever fits the result also fits the original.
    """
    if not isinstance(schema, dict):
        return schema  # It is a boolean schema, or a mistake for llguidance to report.
    schema = dict(schema)
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), dict):
            schema[key] = {name: _without_extra_keys(inner) for name, inner in schema[key].items()}
    if "items" in schema:
        schema["items"] = _without_extra_keys(schema["items"])
    if "properties" in schema:
        gets_keys_elsewhere = bool(schema.keys() & {"anyOf", "oneOf", "$ref"})
        if not gets_keys_elsewhere:
            schema.setdefault("additionalProperties", False)
    elif isinstance(schema.get("anyOf"), list):
        schema["anyOf"] = [_without_extra_keys(option) for option in schema["anyOf"]]
    return schema
