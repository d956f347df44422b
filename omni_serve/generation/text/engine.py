"""An engine that writes text, given a tokenizer and a source of tokens."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from omni_serve.engines.base import Abilities, Output, Setup
from omni_serve.errors import InvalidRequest
from omni_serve.generation.backend import Backend, GenerationRequest, Prepared, Results, Sampled
from omni_serve.generation.backend_engine import BackendEngine
from omni_serve.generation.grammar.grammar import GrammarCompiler
from omni_serve.generation.grammar.reply_parser import THINK, ReplyParser
from omni_serve.generation.sampling import override
from omni_serve.generation.text.background_tasks import BackgroundTasks
from omni_serve.generation.text.chat import Chat
from omni_serve.generation.text.output_processor import OutputProcessor
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.prompt import OPTIONS, message_chars
from omni_serve.types.query import Query

PROMPTS = frozenset({"messages", "prompt_token_ids", *OPTIONS})
QUICK_CHARS = 4000
"""So much text is tokenised in a few milliseconds, which is not worth another thread."""
_TURN_CHARS = 50

Loaded = tuple[Any, Backend, Collection[int]]
"""The tokenizer, the source, and the tokens that end a reply."""


class TextEngine(BackendEngine):
    outputs: ClassVar[Mapping[str, Field]] = {
        "text": per_request(),
        "token_ids": per_request(),
        "reasoning": per_request("sometimes"),
        "tool_calls": per_request("sometimes"),
        "warnings": per_request("sometimes"),
        "prompt_tokens": per_request("first"),
    }
    settings = BackendEngine.settings | {"system_prompt", "chat_template_kwargs"}
    abilities = Abilities(prompts=PROMPTS)

    def __init__(
        self, setup: Setup, tokenizer: Any, source: Backend, eos_ids: Collection[int]
    ) -> None:
        super().__init__(setup, source)
        self.tokenizer = tokenizer
        self.eos_ids = frozenset(eos_ids)
        self._guides = GrammarCompiler(tokenizer, source.vocab_size, eos_ids)
        self.chat = Chat(tokenizer, setup.stage)
        self.replies: dict[str, OutputProcessor] = {}
        self.errands = BackgroundTasks(setup.wake)

    def encode(self, query: Query) -> Prepared:
        """It may run as an errand, so it stores nothing."""
        if query.messages:
            return Prepared(query, self.chat.encode(self.chat.render(query)))
        self.source.check_tokens(query.prompt_token_ids, query.param)
        return Prepared(query, query.prompt_token_ids)

    def keeps_states(self, id: str) -> bool:
        """Whether anyone reads this request's hidden states."""
        return False

    def more_fields(self, id: str, sampled: Sampled) -> Payload:
        """A subclass's own fields for one token's chunk."""
        return {}

    def add(self, id: str, payload: Payload) -> None:
        query = Query.of(payload)
        if _is_quick(query):
            self._submit(id, self._prepare(query))
        else:
            self.errands.start(id, partial(self._prepare, query), bool(query.media))

    def _prepare(self, query: Query) -> Prepared:
        prepared = self.encode(query)
        self.source.room_after(len(prepared.tokens), query.param)
        guide = self._guides.for_prompt(query, self._in_reasoning(prepared.tokens))
        return replace(prepared, guide=guide)

    def _in_reasoning(self, prompt: list[int]) -> bool:
        return self.tokenizer.decode(prompt[-8:]).rstrip().endswith(THINK)

    def _submit(self, id: str, prepared: Prepared) -> None:
        if not self.source.prepares(id, prepared):
            self.begin(id, prepared)

    def begin(self, id: str, prepared: Prepared) -> None:
        query, prompt, guide = prepared.query, prepared.tokens, prepared.guide
        request, sent = self.jobs[id].request, self.jobs[id].sent
        sampling = override(self.setup.stage.sampling, request.sampling)
        limit = min(sampling.max_tokens, self.source.room_after(len(prompt), query.param))

        if guide is not None:
            guide.limit = limit
        structured = query.json_schema is not None
        parser = ReplyParser(
            bool(query.tools), self._in_reasoning(prompt), structured, request.spoken
        )
        decode = partial(
            self.tokenizer.decode,
            skip_special_tokens=bool(query.skip_special_tokens),
            clean_up_tokenization_spaces=False,
        )
        states = self.keeps_states(id)
        order = GenerationRequest(
            prompt, sampling, request.seed, limit, sent, guide, states, request.live
        )
        writer = self.replies[id] = OutputProcessor(order, decode, self.eos_ids, parser)
        for token in sent:
            writer.write(token)

        # A resumed request may have sent its last token already.
        if not writer.finish_reason:
            self.source.open(id, order)

    def end(self, id: str) -> None:
        if not (id in self.source or id in self.errands or self.ready(id)):
            raise InvalidRequest("the request has no prompt")

    def ready(self, id: str) -> bool:
        return self.errands.ready(id) or super().ready(id)

    def advance(self, ids: list[str]) -> Results:
        failed: Results = {}
        for id, prepared in self.errands.take(ids).items():
            try:
                if isinstance(prepared, BaseException):
                    raise prepared
                self.arrived(id, prepared)
            except Exception as error:
                failed[id] = error
        return failed | super().advance([id for id in ids if id not in failed])

    def arrived(self, id: str, result: Any) -> None:
        """Take what a request's errand made."""
        self._submit(id, result)

    def write(self, id: str, result: Sampled | Prepared, output: Output) -> None:
        if isinstance(result, Prepared):
            return self.begin(id, result)
        output.emit(id, **self.replies[id].write(result.token), **self.more_fields(id, result))
        output.marks[id] = result.token

    def finish_reason(self, id: str) -> str | None:
        return self.replies[id].finish_reason if id in self.replies else None

    def drop(self, id: str) -> None:
        self.replies.pop(id, None)
        self.errands.drop(id)
        super().drop(id)


def _is_quick(query: Query) -> bool:
    if query.media or query.tools or query.json_schema is not None:
        return False
    chars = len(query.prompt_token_ids) + len(str(query.chat_template_kwargs))
    chars += _TURN_CHARS * len(query.messages)
    return chars <= QUICK_CHARS and chars + sum(map(message_chars, query.messages)) <= QUICK_CHARS
