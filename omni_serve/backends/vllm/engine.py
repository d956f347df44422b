"""The `vllm` engine: any model that vLLM serves, as a thinker."""

import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import numpy as np

from omni_serve.backends import hub
from omni_serve.backends.decoding.guide import Guide
from omni_serve.backends.decoding.loop import Sampled
from omni_serve.backends.decoding.runner import DEFAULT_BUDGET, Feed, Forward
from omni_serve.backends.decoding.text_engine import PROMPTS, TextEngine
from omni_serve.backends.vllm import launch
from omni_serve.backends.vllm.media import Media
from omni_serve.backends.vllm.streams import Streams
from omni_serve.engines.base import Abilities, Output, Setup
from omni_serve.errors import InvalidRequest
from omni_serve.payload import Payload
from omni_serve.types.prompt import media_parts
from omni_serve.types.schema import Sampling


class Model:
    """A runner that has only sizes: vLLM runs the model, so no request enters our own loop."""

    batches = True
    budget = DEFAULT_BUDGET

    def __init__(self, model_config: Any) -> None:
        self.vocab_size: int = model_config.get_vocab_size()
        self.context_length: int = model_config.max_model_len

    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        raise TypeError("vLLM opens its own requests")

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        raise TypeError("vLLM runs its own passes")

    def drop(self, id: str) -> None:
        pass

    def use_threads(self, threads: int) -> None:
        raise TypeError("vLLM sets its own threads")


@dataclass(frozen=True)
class Prepared:
    """A prompt with media, once vLLM has given each file its positions."""

    payload: Payload
    input: dict[str, Any]


class Vllm(TextEngine):
    Args = launch.VllmArgs

    def __init__(self, setup: Setup) -> None:
        given = self.arguments(setup)
        self.llm = launch.start(setup.stage, given)
        config = self.llm.model_config
        with hub.reading(config.tokenizer):
            tokenizer = _tokenizer(config)
        eos = config.try_get_generation_config().get("eos_token_id")
        eos_ids = {tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])} - {None}
        super().__init__(setup, tokenizer, self.describe_model(), eos_ids)
        args = launch.VllmArgs.model_validate(setup.stage.engine_args)
        self._media = Media(
            self.llm, args, setup.limits.max_media_seconds, self.processor_options()
        )
        self.abilities = Abilities(prompts=PROMPTS | self._media.kinds)
        self._prioritised = self.llm.vllm_config.scheduler_config.policy == "priority"
        self.streams = Streams(self.llm, setup.wake)
        self._guided: dict[str, Guide] = {}
        self.prepared: dict[str, Prepared] = {}

    def arguments(self, setup: Setup) -> dict[str, Any]:
        """What goes to AsyncEngineArgs."""
        return dict(launch.VllmArgs.model_validate(setup.stage.engine_args).model_extra or {})

    def describe_model(self) -> Model:
        return Model(self.llm.model_config)

    def processor_options(self) -> dict[str, Any]:
        """For the model's transformers processor, on top of `mm_processor_kwargs`."""
        return {}

    def add(self, id: str, payload: Payload) -> None:
        if parts := media_parts(payload):
            # Decoding takes long, and the other requests' tokens must flow meanwhile.
            tokens = TextEngine.encode(self, id, payload)
            self.check_length(len(tokens), "messages")
            self.streams.open(id, self._prepare(payload, tokens, parts))
        else:
            super().add(id, payload)

    async def _prepare(
        self, payload: Payload, tokens: list[int], parts: Sequence[dict[str, Any]]
    ) -> AsyncGenerator[Prepared, None]:
        yield Prepared(payload, await self._media.prepare(tokens, parts))

    def encode(self, id: str, payload: Payload) -> list[int]:
        if id in self.prepared:
            return list(self.prepared[id].input["prompt_token_ids"])
        return super().encode(id, payload)

    def begin(
        self, id: str, prompt: list[int], sampling: Sampling, guide: Guide | None, limit: int
    ) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        job = self.jobs[id]
        # vLLM's grammar cannot start in the middle, so a guided reply is resumed by writing it
        # again from the same seed. Any other goes on from the tokens that were sent.
        known, repeated = ([], list(job.sent)) if guide else (list(job.sent), [])
        params = SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            repetition_penalty=sampling.repetition_penalty,
            seed=job.request.seed,
            max_tokens=limit - len(known),
            ignore_eos=True,
            stop_token_ids=sorted(self.eos_ids),
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            structured_outputs=StructuredOutputsParams(grammar=guide.grammar) if guide else None,
        )
        base = self.prepared[id].input if id in self.prepared else {"type": "token"}
        request = {**base, "prompt_token_ids": prompt + known}
        if guide:
            self._guided[id] = guide
        self.streams.open(id, _after(repeated, self.generate(id, request, params)))

    def generate(
        self, id: str, request: dict[str, Any], params: Any
    ) -> AsyncGenerator[Sampled, None]:
        """Called on the stage's thread. What it returns runs on vLLM's."""
        priority = int(self._prioritised and not self.jobs[id].request.live)
        # A retry has the id of the attempt before it, which vLLM may still be aborting.
        return _tokens(self.llm.generate(request, params, uuid.uuid4().hex, priority=priority))

    def end(self, id: str) -> None:
        if id not in self.streams:
            super().end(id)

    def ready(self, id: str) -> bool:
        if id in self.streams and not self._closing(id):
            return self.streams.ready(id)
        return super().ready(id)

    def _closing(self, id: str) -> bool:
        """Whether the guide dictates the last tokens, to close JSON within the limit."""
        return id in self._guided and self._guided[id].cut

    def select(self, ids: list[str], threads: int) -> list[str]:
        return ids

    def advance(self, ids: list[str], output: Output) -> dict[str, Sampled]:
        sampled = {}
        for id in ids:
            try:
                if token := self._next(id):
                    sampled[id] = token
            except Exception as error:
                output.failed[id] = error
        return sampled

    def _next(self, id: str) -> Sampled | None:
        if self._closing(id):
            self.streams.drop(id)
            if self.replies[id].writer.finish_reason:
                return None
            scores = np.zeros(self.runner.vocab_size, np.float32)
            self._guided[id].mask(scores)
            return Sampled(int(scores.argmax()), [])
        item = self.streams.take(id) if id in self.streams else None
        if isinstance(item, Exception):
            raise item
        if isinstance(item, Prepared):
            self.streams.drop(id)
            self.prepared[id] = item
            super().add(id, item.payload)
            return None
        return item

    def write(self, ids: list[str], sampled: Mapping[str, Sampled], output: Output) -> Output:
        return super().write([id for id in ids if id in self.replies], sampled, output)

    def drop(self, id: str) -> None:
        self.streams.drop(id)
        self._guided.pop(id, None)
        self.prepared.pop(id, None)
        super().drop(id)


async def _tokens(outputs: AsyncGenerator[Any, None]) -> AsyncGenerator[Sampled, None]:
    from vllm.exceptions import VLLMClientError

    reason = None
    try:
        async with aclosing(outputs):
            async for output in outputs:
                reason = output.outputs[0].finish_reason
                for token in output.outputs[0].token_ids:
                    yield Sampled(token, [])
    except VLLMClientError as error:
        raise InvalidRequest(f"vLLM refuses this request: {error}") from error
    # A reply that is complete is dropped at its last token, and never reads this.
    raise RuntimeError(f"vLLM ended the reply early, with the reason {reason!r}")


async def _after(
    sent: Sequence[int], tokens: AsyncGenerator[Sampled, None]
) -> AsyncGenerator[Sampled, None]:
    """What follows `sent`, with which `tokens` must begin."""
    async with aclosing(tokens):
        for expected in sent:
            if (await anext(tokens)).token != expected:
                raise RuntimeError("it was interrupted, and its replay differs from what was sent")
        async for token in tokens:
            yield token


def _tokenizer(config: Any) -> Any:
    """One of our own: a tokenizer cannot be shared with vLLM's threads."""
    from transformers import AutoTokenizer, ProcessorMixin

    options = {"revision": config.tokenizer_revision, "trust_remote_code": config.trust_remote_code}
    tokenizer = AutoTokenizer.from_pretrained(config.tokenizer, **options)
    if config.is_multimodal_model:
        # The template that knows media is often in the processor's files.
        processor, _ = ProcessorMixin.get_processor_dict(config.model, revision=config.revision)
        tokenizer.chat_template = processor.get("chat_template") or tokenizer.chat_template
    return tokenizer
