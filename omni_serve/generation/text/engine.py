"""The base class of thinkers: an engine that writes text, given a tokenizer and a backend."""

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar, TypeVar

from omni_serve.engines.base import Abilities, Output, Setup
from omni_serve.errors import InvalidRequest
from omni_serve.generation.backend import (
    Backend,
    GenerationRequest,
    PreparedPrompt,
    Results,
    SampledToken,
)
from omni_serve.generation.backend_engine import BackendEngine
from omni_serve.generation.grammar.grammar import GrammarCompiler
from omni_serve.generation.grammar.reply_parser import THINK, ReplyParser
from omni_serve.generation.sampling import override
from omni_serve.generation.text.chat import ChatTemplate
from omni_serve.generation.text.output_processor import OutputProcessor
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.prompt import CHAT_OPTIONS, message_chars
from omni_serve.types.query import Query

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

PROMPT_KEYS = frozenset({"messages", "prompt_token_ids", *CHAT_OPTIONS})
"""The keys of a prompt that every text engine takes."""

QUICK_CHARS = 4000
"""This much text is tokenised in a few milliseconds, which is not worth another thread."""

_TEMPLATE_CHARS_PER_MESSAGE = 50

_THREADS_PER_POOL = 2
"""More threads would take the cores from the stage's steps."""

Loaded = tuple["PreTrainedTokenizerFast", Backend, Collection[int]]
"""What a text engine is built from: the tokenizer, the backend, and the ids that end a reply."""

T = TypeVar("T")


class BackgroundTasks:
    """Runs slow work, such as tokenising a long prompt, while the stage goes on stepping.

    A request has at most one task at a time. Call these methods from the stage's thread only.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        # Media have a pool of their own, so that text never waits for a video to be decoded.
        self._text_pool = ThreadPoolExecutor(_THREADS_PER_POOL, "text")
        self._media_pool = ThreadPoolExecutor(_THREADS_PER_POOL, "media")
        self._tasks: dict[str, tuple[Future, Callable]] = {}

    def start(
        self, id: str, work: Callable[[], T], on_done: Callable[[T], None], media: bool = False
    ) -> None:
        """Run `work` on another thread. `finish` later passes its result to `on_done`.

        `work` may outlive its request, so only `on_done` may change the engine's state.
        """
        pool = self._text_pool
        if media:
            pool = self._media_pool
        future = pool.submit(work)
        self._tasks[id] = (future, on_done)
        future.add_done_callback(lambda _: self._wake())

    def __contains__(self, id: str) -> bool:
        return id in self._tasks

    def ready(self, id: str) -> bool:
        """Return whether the request has a task whose work is done."""
        if id not in self._tasks:
            return False
        future, _ = self._tasks[id]
        return future.done()

    def finish(self, id: str) -> None:
        """Call the `on_done` of a task that is ready, or raise what its work raised."""
        future, on_done = self._tasks.pop(id)
        on_done(future.result())

    def drop(self, id: str) -> None:
        if id in self._tasks:
            future, _ = self._tasks.pop(id)
            future.cancel()


class TextEngine(BackendEngine[SampledToken | PreparedPrompt]):
    """Turns a prompt into tokens for a backend, and the backend's tokens into a reply.

    A request goes through `add`, which encodes the prompt and compiles its grammar, `begin`, which
    opens it in the backend, and then `emit_result` once for each sampled token.
    """

    outputs: ClassVar[Mapping[str, Field]] = {
        "text": per_request(),
        "token_ids": per_request(),
        "reasoning": per_request("sometimes"),
        "tool_calls": per_request("sometimes"),
        "warnings": per_request("sometimes"),
        "prompt_tokens": per_request("first"),
    }
    settings = BackendEngine.settings | {"system_prompt", "chat_template_kwargs"}
    abilities = Abilities(prompts=PROMPT_KEYS)

    reasons_by_default = True
    """Whether the model may reason unless its chat template is told not to."""

    def __init__(
        self,
        setup: Setup,
        tokenizer: "PreTrainedTokenizerFast",
        backend: Backend,
        eos_ids: Collection[int],
    ) -> None:
        super().__init__(setup, backend)
        self.tokenizer = tokenizer
        self.eos_ids = frozenset(eos_ids)
        self._grammar_compiler = GrammarCompiler(tokenizer, backend.vocab_size, eos_ids)
        self.chat = ChatTemplate(tokenizer, setup.stage)
        self.output_processors: dict[str, OutputProcessor] = {}
        self.background_tasks = BackgroundTasks(setup.wake)

    def encode(self, query: Query) -> PreparedPrompt:
        """Tokenise a prompt. This may run on a background thread, so it must store nothing."""
        if query.messages:
            text = self.chat.render(query)
            return PreparedPrompt(query, self.chat.encode(text))
        self.backend.check_tokens(query.prompt_token_ids, query.param)
        return PreparedPrompt(query, query.prompt_token_ids)

    def keeps_states(self, id: str) -> bool:
        """Return whether a later stage reads this request's hidden states."""
        return False

    def more_fields(self, id: str, sampled: SampledToken) -> Payload:
        """Return the fields that a subclass adds to the chunk of one token."""
        return {}

    def add(self, id: str, payload: Payload) -> None:
        query = Query.of(payload)
        if self.jobs[id].request.spoken and self.reasons_by_default:
            query = self.chat.without_reasoning(query)
        if _is_quick_to_prepare(query):
            self._submit(id, self._prepare(query))
        else:
            work = partial(self._prepare, query)
            self.background_tasks.start(
                id, work, partial(self._submit, id), media=bool(query.media)
            )

    def _prepare(self, query: Query) -> PreparedPrompt:
        prepared = self.encode(query)
        # This raises if the prompt is too long, before any time is spent on its grammar.
        self.backend.room_after(len(prepared.tokens), query.param)
        in_reasoning = self._opens_reasoning(prepared.tokens)
        grammar = self._grammar_compiler.compile(query, in_reasoning)
        return replace(prepared, grammar=grammar)

    def _opens_reasoning(self, prompt: list[int]) -> bool:
        """Return whether the prompt ends with `<think>`, so that the reply starts inside it."""
        return self._decode(prompt[-8:], skip_special_tokens=False).rstrip().endswith(THINK)

    def _decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        return self.tokenizer.decode(
            tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def _submit(self, id: str, prepared: PreparedPrompt) -> None:
        # A backend that encodes media itself hands the prompt back later, through `emit_result`.
        if not self.backend.start_encoding_media(id, prepared):
            self.begin(id, prepared)

    def begin(self, id: str, prepared: PreparedPrompt) -> None:
        """Start generating the reply to a prompt that is fully prepared."""
        job = self.jobs[id]
        query = prepared.query
        sampling = override(self.setup.stage.sampling, job.request.sampling)
        room = self.backend.room_after(len(prepared.tokens), query.param)
        max_tokens = min(sampling.max_tokens, room)
        if prepared.grammar is not None:
            prepared.grammar.max_tokens = max_tokens

        generation = GenerationRequest(
            prompt=prepared.tokens,
            sampling=sampling,
            seed=job.request.seed,
            max_tokens=max_tokens,
            sent=job.sent,
            grammar=prepared.grammar,
            states=self.keeps_states(id),
            media=bool(query.media),
            live=job.request.live,
        )
        parser = ReplyParser(
            tools=bool(query.tools),
            in_reasoning=self._opens_reasoning(prepared.tokens),
            structured=query.json_schema is not None,
            spoken=job.request.spoken,
        )
        decode = partial(self._decode, skip_special_tokens=bool(query.skip_special_tokens))
        processor = OutputProcessor(generation, decode, self.eos_ids, parser, job.request.spoken)
        self.output_processors[id] = processor

        # A resumed request replays what it has sent, which may include its last token.
        for token in job.sent:
            processor.write(token)
        if not processor.finish_reason:
            self.backend.open(id, generation)

    def end(self, id: str) -> None:
        has_prompt = id in self.backend or id in self.background_tasks or self.ready(id)
        if not has_prompt:
            raise InvalidRequest("the request has no prompt")

    def ready(self, id: str) -> bool:
        return self.background_tasks.ready(id) or super().ready(id)

    def step_backend(self, ids: list[str]) -> Results:
        failed: Results = {}
        for id in filter(self.background_tasks.ready, ids):
            try:
                self.background_tasks.finish(id)
            except Exception as error:  # Only this request fails. The rest of the batch goes on.
                failed[id] = error
        return failed | super().step_backend([id for id in ids if id not in failed])

    def emit_result(self, id: str, result: SampledToken | PreparedPrompt, output: Output) -> None:
        if isinstance(result, PreparedPrompt):
            self.begin(id, result)
            return
        chunk = self.output_processors[id].write(result.token)
        output.emit(id, **chunk, **self.more_fields(id, result))
        output.marks[id] = result.token

    def finish_reason(self, id: str) -> str | None:
        if id not in self.output_processors:
            return None
        return self.output_processors[id].finish_reason

    def drop(self, id: str) -> None:
        self.output_processors.pop(id, None)
        self.background_tasks.drop(id)
        super().drop(id)


def _is_quick_to_prepare(query: Query) -> bool:
    if query.media or query.tools or query.json_schema is not None:
        return False
    chars = len(query.prompt_token_ids) + len(str(query.chat_template_kwargs))
    chars += _TEMPLATE_CHARS_PER_MESSAGE * len(query.messages)
    if chars > QUICK_CHARS:
        return False  # Even measuring so many messages would take too long.
    chars += sum(message_chars(message) for message in query.messages)
    return chars <= QUICK_CHARS
