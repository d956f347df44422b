"""An engine that writes text, given a tokenizer and a source of tokens."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, ClassVar

from omni_serve.backends.decoding.chat import Chat
from omni_serve.backends.decoding.guide import Guides
from omni_serve.backends.decoding.reply import THINK, ReplyParser
from omni_serve.backends.decoding.sampling import override
from omni_serve.backends.decoding.source import Order, Prepared, Sampled, Source
from omni_serve.backends.decoding.source_engine import SourceEngine
from omni_serve.backends.decoding.writer import Writer
from omni_serve.engines.base import Abilities, Output, Setup
from omni_serve.errors import InvalidRequest
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.prompt import OPTIONS
from omni_serve.types.query import Query

PROMPTS = frozenset({"messages", "prompt_token_ids", *OPTIONS})

Loaded = tuple[Any, Source, Collection[int]]
"""The tokenizer, the source, and the tokens that end a reply."""


class TextEngine(SourceEngine):
    outputs: ClassVar[Mapping[str, Field]] = {
        "text": per_request(),
        "token_ids": per_request(),
        "reasoning": per_request("sometimes"),
        "tool_calls": per_request("sometimes"),
        "prompt_tokens": per_request("first"),
    }
    settings = SourceEngine.settings | {"system_prompt", "chat_template_kwargs"}
    abilities = Abilities(prompts=PROMPTS)

    def __init__(
        self, setup: Setup, tokenizer: Any, source: Source, eos_ids: Collection[int]
    ) -> None:
        super().__init__(setup, source)
        self.tokenizer = tokenizer
        self.eos_ids = frozenset(eos_ids)
        self.chat = Chat(tokenizer, setup.stage)
        self.replies: dict[str, Writer] = {}
        self._guides = Guides(tokenizer, source.vocab_size, eos_ids)

    def encode(self, id: str, query: Query) -> list[int]:
        """The prompt's tokens."""
        if query.messages:
            return self.chat.encode(self.chat.render(query))
        self.source.check_tokens(query.prompt_token_ids, query.param)
        return query.prompt_token_ids

    def keeps_states(self, id: str) -> bool:
        """Whether anyone reads this request's hidden states."""
        return False

    def more_fields(self, id: str, sampled: Sampled) -> Payload:
        """A subclass's own fields for one token's chunk."""
        return {}

    def add(self, id: str, payload: Payload) -> None:
        query = Query.of(payload)
        tokens = self.encode(id, query)
        if not self.source.prepares(id, query, tokens):
            self.begin(id, query, tokens)

    def begin(self, id: str, query: Query, prompt: list[int]) -> None:
        request, sent = self.jobs[id].request, self.jobs[id].sent
        sampling = override(self.setup.stage.sampling, request.sampling)
        limit = min(sampling.max_tokens, self.source.room_after(len(prompt), query.param))

        in_reasoning = self.tokenizer.decode(prompt[-8:]).rstrip().endswith(THINK)
        guide = self._guides.for_prompt(query, in_reasoning, limit)
        parser = ReplyParser(bool(query.tools), in_reasoning, query.json_schema is not None)
        decode = partial(
            self.tokenizer.decode,
            skip_special_tokens=bool(query.skip_special_tokens),
            clean_up_tokenization_spaces=False,
        )
        states = self.keeps_states(id)
        order = Order(prompt, sampling, request.seed, limit, sent, guide, states, request.live)
        writer = self.replies[id] = Writer(order, decode, self.eos_ids, parser)
        for token in sent:
            writer.write(token)

        # A resumed request may have sent its last token already.
        if not writer.finish_reason:
            self.source.open(id, order)

    def end(self, id: str) -> None:
        if id not in self.source and not self.ready(id):
            raise InvalidRequest("the request has no prompt")

    def write(self, id: str, result: Sampled | Prepared, output: Output) -> None:
        if isinstance(result, Prepared):
            return self.begin(id, result.query, result.tokens)
        output.emit(id, **self.replies[id].write(result.token), **self.more_fields(id, result))
        output.marks[id] = result.token

    def finish_reason(self, id: str) -> str | None:
        return self.replies[id].finish_reason if id in self.replies else None

    def drop(self, id: str) -> None:
        self.replies.pop(id, None)
        super().drop(id)
