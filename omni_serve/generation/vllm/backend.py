"""The backend that generates with vLLM. vLLM schedules itself, so its tokens wait in streams."""

import asyncio
import logging
import os
import uuid
from collections import deque
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from omni_serve.engines.base import Setup
from omni_serve.errors import InvalidRequest
from omni_serve.generation.backend import (
    Backend,
    GenerationRequest,
    PreparedPrompt,
    Results,
    SampledToken,
)
from omni_serve.generation.grammar.grammar import Grammar
from omni_serve.generation.streams import Put, Streams
from omni_serve.generation.vllm import launch
from omni_serve.generation.vllm.media import VllmMediaProcessor
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import as_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase
    from vllm import SamplingParams
    from vllm.config import ModelConfig

log = logging.getLogger("omni_serve")

_WATCH_SECONDS = 0.5


def _starts_over(request: GenerationRequest) -> bool:
    """Whether a resumed reply is written again from its seed, or goes on from what was sent.

    vLLM's grammar cannot start in the middle, and its penalties count only what it has written.
    """
    return bool(request.grammar) or request.sampling.counts_tokens


class VllmBackend(Backend):
    """Starts a vLLM engine, and runs each request on it as a coroutine."""

    def __init__(self, setup: Setup, args: launch.VllmArgs, **arguments: object) -> None:
        """`arguments` go to AsyncEngineArgs, beside the stage's own."""
        self.llm, self.device = launch.start(setup.stage, {**(args.model_extra or {}), **arguments})
        config = self.llm.model_config
        self.dtype = str(config.dtype).removeprefix("torch.")
        self.vocab_size = config.get_vocab_size()
        self.context_length = config.max_model_len
        with hub.reading(config.tokenizer):
            self.tokenizer = _load_tokenizer(config)
        eos = config.try_get_generation_config().get("eos_token_id")
        self.eos_ids = {*as_ids(self.tokenizer.eos_token_id), *as_ids(eos)}
        self.media = VllmMediaProcessor(self.llm, args, setup.limits.max_media_seconds)
        self.inputs: dict[str, dict[str, Any]] = {}
        """vLLM's form of each prompt's media. It is filled in when the prompt is prepared."""
        self._prioritised = self.llm.vllm_config.scheduler_config.policy == "priority"
        self._grammars: dict[str, Grammar] = {}
        self.streams = Streams(setup.wake)
        self._watcher = self.streams.start(self._watch())

    def start_encoding_media(self, id: str, prompt: PreparedPrompt) -> bool:
        media_input = self.inputs[id] = {}
        if not prompt.query.media:
            return False

        async def prepare(put: Put) -> None:
            media_input.update(await self.media.prepare(prompt.tokens, prompt.query.media))
            await put(replace(prompt, tokens=list(media_input["prompt_token_ids"])))

        # Decoding takes long, and the other requests' tokens must flow meanwhile.
        self.streams.open(id, prepare)
        return True

    def open(self, id: str, request: GenerationRequest) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        known = [] if _starts_over(request) else list(request.sent)
        stop_ids = self.eos_ids if request.stop_ids is None else request.stop_ids
        structured_outputs = None
        if request.grammar:
            structured_outputs = StructuredOutputsParams(grammar=request.grammar.grammar)
            self._grammars[id] = request.grammar
        extra_args = None
        if request.slot_layout:
            extra_args = {"slot_layout": asdict(request.slot_layout), "num_sent": len(known)}
        params = SamplingParams(
            temperature=request.sampling.temperature,
            top_p=request.sampling.top_p,
            top_k=request.sampling.top_k,
            repetition_penalty=request.sampling.repetition_penalty,
            frequency_penalty=request.sampling.frequency_penalty,
            presence_penalty=request.sampling.presence_penalty,
            seed=request.seed,
            max_tokens=request.max_tokens - len(known),
            ignore_eos=True,
            stop_token_ids=sorted(stop_ids),
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            structured_outputs=structured_outputs,
            extra_args=extra_args,
        )
        prompt: dict[str, object] = {"type": "token", **self.inputs.get(id, {})}
        prompt["prompt_token_ids"] = request.prompt + known
        self.streams.open(id, partial(self.generate, request, prompt, params))

    async def generate(
        self,
        request: GenerationRequest,
        prompt: Mapping[str, object],
        params: "SamplingParams",
        put: Put,
    ) -> None:
        """Put a request's tokens. Cancelling this closes vLLM's generator, which aborts it."""
        from vllm.exceptions import VLLMClientError

        priority = int(self._prioritised and not request.live)
        # A retry has the id of the attempt before it, which vLLM may still be aborting.
        outputs = self.llm.generate(prompt, params, uuid.uuid4().hex, priority=priority)
        repeated: deque[int] = deque()
        if _starts_over(request):
            repeated.extend(request.sent)
        reason = None
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    reason = output.outputs[0].finish_reason
                    for token in output.outputs[0].token_ids:
                        if not repeated:
                            await put(SampledToken(token))
                        elif token != repeated.popleft():
                            raise RuntimeError(
                                "it was interrupted, and its replay differs from what was sent"
                            )
        except VLLMClientError as error:
            raise InvalidRequest(f"vLLM refuses this request: {error}") from error
        # A reply that is complete is dropped at its last token, and never reads this.
        raise RuntimeError(f"vLLM ended the reply early, with the reason {reason!r}")

    def __contains__(self, id: str) -> bool:
        return id in self.streams or id in self._grammars

    def ready(self, id: str) -> bool:
        return self._closing(id) or self.streams.ready(id)

    def _closing(self, id: str) -> bool:
        """Whether the grammar dictates the last tokens, to close JSON within the limit."""
        return id in self._grammars and self._grammars[id].cut

    def step(self, ids: list[str]) -> Results:
        results: Results = {}
        for id in filter(self._closing, ids):
            self.streams.drop(id)
            results[id] = SampledToken(self._grammars[id].ending[0])
        results |= self.streams.step(ids)
        self._exit_if_dead()  # before any request is blamed for it
        return results

    def drop(self, id: str) -> None:
        self.streams.drop(id)
        self._grammars.pop(id, None)
        self.inputs.pop(id, None)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            self._exit_if_dead()

    def _exit_if_dead(self) -> None:
        """A dead vLLM stays dead. The supervisor restarts the stage and resumes its requests."""
        if self.llm.errored:
            log.error("vLLM's engine has died, so its stage ends")
            os._exit(1)


def _load_tokenizer(config: "ModelConfig") -> "PreTrainedTokenizerBase":
    """Load a tokenizer of our own, since a tokenizer cannot be shared with vLLM's threads."""
    from transformers import AutoTokenizer, ProcessorMixin

    options = {"revision": config.tokenizer_revision, "trust_remote_code": config.trust_remote_code}
    tokenizer = AutoTokenizer.from_pretrained(config.tokenizer, **options)
    if config.is_multimodal_model:
        # The template that knows media is often in the processor's files.
        processor, _ = ProcessorMixin.get_processor_dict(config.model, revision=config.revision)
        tokenizer.chat_template = processor.get("chat_template") or tokenizer.chat_template
    return tokenizer
