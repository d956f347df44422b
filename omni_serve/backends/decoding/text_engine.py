"""An engine that writes text, given a tokenizer and a runner."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from omni_serve.backends.decoding.chat import Chat
from omni_serve.backends.decoding.guide import Guide, Guides
from omni_serve.backends.decoding.loop import Loop, Sampled, Slot
from omni_serve.backends.decoding.reply import THINK, ReplyParser
from omni_serve.backends.decoding.runner import Runner
from omni_serve.backends.decoding.sampling import Sampler, override
from omni_serve.backends.decoding.writer import Writer
from omni_serve.engines.base import Abilities, Engine, Job, Output, Setup
from omni_serve.errors import InvalidRequest
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.schema import Sampling

PROMPTS = frozenset(
    {
        *("messages", "prompt_token_ids", "tools", "tool_choice", "json_schema"),
        *("chat_template_kwargs", "skip_special_tokens"),
    }
)


@dataclass
class Reply:
    prompt: list[int]
    writer: Writer


class TextEngine(Engine):
    """Each chunk is one token, and its mark is that token's id."""

    outputs: ClassVar[Mapping[str, Field]] = {
        "text": per_request(),
        "token_ids": per_request(),
        "reasoning": per_request("sometimes"),
        "tool_calls": per_request("sometimes"),
        "prompt_tokens": per_request("first"),
    }
    settings = frozenset(
        {"model", "devices", "dtype", "sampling", "system_prompt", "max_batch_tokens"}
    )
    resume = "marks"
    abilities = Abilities(prompts=PROMPTS)

    def __init__(
        self, setup: Setup, tokenizer: Any, runner: Runner, eos_ids: Collection[int]
    ) -> None:
        super().__init__(setup)
        self.tokenizer = tokenizer
        self.runner = runner
        self.eos_ids = frozenset(eos_ids)
        self.chat = Chat(tokenizer, setup.stage.system_prompt)
        self.loop = Loop(runner, setup.stage.max_batch_tokens)
        self.jobs: dict[str, Job] = {}
        self.replies: dict[str, Reply] = {}
        self._guides = Guides(tokenizer, runner.vocab_size, eos_ids)

    def encode(self, id: str, payload: Payload) -> list[int]:
        """The prompt's tokens."""
        if "messages" in payload:
            return self.chat.encode(self.chat.render(payload))
        tokens, size = list(payload["prompt_token_ids"]), self.runner.vocab_size
        for token in tokens:
            if type(token) is not int or not 0 <= token < size:
                raise InvalidRequest(
                    f"{token!r} is not a token id: the model's are 0 to {size - 1}",
                    "prompt_token_ids",
                )
        return tokens

    def keeps_states(self, id: str) -> bool:
        """Whether anyone reads this request's hidden states."""
        return False

    def more_fields(self, id: str, sampled: Sampled) -> Payload:
        """A subclass's own fields for one token's chunk."""
        return {}

    def open(self, job: Job) -> None:
        self.jobs[job.request.id] = job

    def add(self, id: str, payload: Payload) -> None:
        job = self.jobs[id]
        sampling = override(self.setup.stage.sampling, job.request.sampling)
        prompt = self.encode(id, payload)
        self.check_length(len(prompt), "messages" if "messages" in payload else "prompt_token_ids")
        limit = min(sampling.max_tokens, self.runner.context_length - len(prompt))

        in_reasoning = self.tokenizer.decode(prompt[-8:]).rstrip().endswith(THINK)
        guide = self._guides.for_prompt(payload, in_reasoning, limit)
        structured = payload.get("json_schema") is not None
        parser = ReplyParser(bool(payload.get("tools")), in_reasoning, structured)
        decode = partial(
            self.tokenizer.decode,
            skip_special_tokens=payload.get("skip_special_tokens", True),
            clean_up_tokenization_spaces=False,
        )
        writer = Writer(decode, self.eos_ids, sampling, limit, parser, guide)
        for token in job.sent:
            writer.write(token)

        # A resumed request may have sent its last token already.
        if not writer.finish_reason:
            self.begin(id, prompt, sampling, guide, limit)
        self.replies[id] = Reply(prompt, writer)

    def begin(
        self, id: str, prompt: list[int], sampling: Sampling, guide: Guide | None, limit: int
    ) -> None:
        """Start to choose tokens. `limit` includes those that the job has already sent."""
        job = self.jobs[id]
        tokens = [*prompt, *job.sent]
        sampler = Sampler(sampling, (job.request.seed,), tokens)
        slot = Slot(tokens, sampler, guide.mask if guide else None, self.keeps_states(id))
        self.loop.open(id, slot, len(prompt) + limit)

    def check_length(self, tokens: int, param: str) -> None:
        if not tokens:
            raise InvalidRequest("the prompt has no tokens", param)
        if tokens >= self.runner.context_length:
            raise InvalidRequest(
                f"the prompt has {tokens} tokens, and the model's maximum context length is "
                f"{self.runner.context_length}, reply included",
                param,
            )

    def end(self, id: str) -> None:
        if not self.ready(id):
            raise InvalidRequest("the request has no prompt")

    def ready(self, id: str) -> bool:
        return id in self.replies

    def select(self, ids: list[str], threads: int) -> list[str]:
        return self.loop.select(ids, threads)

    def step(self, ids: list[str]) -> Output:
        output = Output()
        return self.write(ids, self.advance(ids, output), output)

    def advance(self, ids: list[str], output: Output) -> dict[str, Sampled]:
        """One pass of the loop, for those of `ids` that are in it."""
        sampled = {}
        for id, result in self.loop.step([id for id in ids if id in self.loop]).items():
            if isinstance(result, Exception):
                output.failed[id] = result
            else:
                sampled[id] = result
        return sampled

    def write(self, ids: list[str], sampled: Mapping[str, Sampled], output: Output) -> Output:
        chunks = {}
        for id, result in sampled.items():
            try:
                chunks[id] = self._chunk(id, result)
                output.marks[id] = result.token
            except InvalidRequest as error:
                output.failed[id] = error
        for id in ids:
            if id not in output.failed and (reason := self.replies[id].writer.finish_reason):
                output.finished[id] = reason
        add_chunks(output, chunks)
        return output

    def _chunk(self, id: str, sampled: Sampled) -> Payload:
        reply = self.replies[id]
        parts = reply.writer.write(sampled.token)
        return {
            "text": parts.text,
            "token_ids": [sampled.token],
            "reasoning": parts.reasoning or None,
            "tool_calls": parts.tool_calls or None,
            "prompt_tokens": len(reply.prompt) if len(reply.writer.tokens) == 1 else None,
            **self.more_fields(id, sampled),
        }

    def drop(self, id: str) -> None:
        self.jobs.pop(id, None)
        self.replies.pop(id, None)
        self.loop.drop(id)


def add_chunks(output: Output, chunks: Mapping[str, Payload]) -> None:
    """Append these requests' chunks to a step's per-request fields."""
    for id, chunk in chunks.items():
        for name in chunk.keys() - output.fields.keys():
            output.fields[name] = [None] * len(output.ids)
        for name, column in output.fields.items():
            column.append(chunk.get(name))
        output.ids.append(id)
