"""The Qwen-Omni talkers: one frame of codes a step, each from one more vector of the reply."""

from abc import abstractmethod
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from omni_serve.backends.decoding.loop import Loop, Slot
from omni_serve.backends.decoding.sampling import Sampler
from omni_serve.backends.decoding.source import Sampled
from omni_serve.engines.base import Abilities, Engine, Job, Output, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.payload import Field, Payload, per_token

if TYPE_CHECKING:
    from omni_serve.models.qwen.parts import Checkpoint
    from omni_serve.models.qwen.talker_runner import TalkerRunner

_READ_AHEAD = 512
"""Vectors of the reply to take in early, so that the text does not slow to the pace of speech."""


@dataclass
class _Utterance:
    """What is spoken from one prompt: a whole reply, or one part of a long verbatim text."""

    prompt: Payload
    key: tuple[int, ...]
    text: deque[np.ndarray] = field(default_factory=deque)
    closed: bool = False
    slot: Slot | None = None
    start: int = 0
    """How many positions the prompt takes."""
    limit: int = 0

    def close(self) -> None:
        if not self.closed and (self.text or self.slot):
            self.text.append(self.prompt["tts_eos_embed"])
        self.closed = True

    @property
    def prefilling(self) -> bool:
        return self.slot is not None and self.slot.fed < self.start

    def next_text(self) -> np.ndarray:
        return self.text.popleft() if self.text else self.prompt["tts_pad_embed"]


@dataclass
class _Speech:
    seed: int
    speaker: Any
    utterances: deque[_Utterance] = field(default_factory=deque)
    begun: int = 0
    ended: bool = False
    finish_reason: str = "stop"


class Talker(Engine):
    """A payload with a `prompt` begins an utterance, and every payload's `reply` continues it."""

    inputs: ClassVar[tuple[str, ...]] = (
        *("prompt", "positions", "tts_bos_embed", "tts_eos_embed", "tts_pad_embed", "reply"),
    )
    outputs: ClassVar[Mapping[str, Field]] = {"codes": per_token()}
    settings = frozenset({"model", "devices", "dtype", "sampling", "max_batch_tokens"})
    model_from_source = True
    model_type: ClassVar[str]

    def __init__(self, setup: Setup) -> None:
        from omni_serve.models.qwen.parts import Checkpoint

        super().__init__(setup)
        self._sampling = setup.stage.sampling
        if self._sampling.stop:
            raise ConfigError(f"{setup.name}.sampling.stop: a talker writes no text to stop at")
        checkpoint = Checkpoint(setup, self.model_type)
        self._speakers = checkpoint.speakers()
        self.abilities = Abilities(voices=tuple(self._speakers))
        self.runner = self.load(checkpoint)
        self._loop = Loop(self.runner, setup.stage.max_batch_tokens)
        self._speeches: dict[str, _Speech] = {}

    @abstractmethod
    def load(self, checkpoint: "Checkpoint") -> "TalkerRunner": ...

    def open(self, job: Job) -> None:
        from omni_serve.models.qwen.parts import speaker

        request = job.request
        self._speeches[request.id] = _Speech(request.seed, speaker(self._speakers, request.voice))

    def add(self, id: str, payload: Payload) -> None:
        speech = self._speeches[id]
        if "prompt" in payload:
            if speech.utterances:
                speech.utterances[-1].close()
            speech.begun += 1
            key = speech.seed, speech.begun
            speech.utterances.append(_Utterance(payload, key))
        # With no utterance left, the talker has stopped before the text did.
        if speech.utterances:
            speech.utterances[-1].text.extend(payload["reply"])

    def end(self, id: str) -> None:
        speech = self._speeches[id]
        speech.ended = True
        if speech.utterances:
            speech.utterances[-1].close()

    def ready(self, id: str) -> bool:
        speech = self._speeches[id]
        if not speech.utterances:
            return speech.ended
        # Late text is waited for: padding in its place would change what is said.
        utterance = speech.utterances[0]
        return utterance.closed or bool(utterance.text) or utterance.prefilling

    def hungry(self, id: str) -> bool:
        utterances = self._speeches[id].utterances
        return not utterances or (len(utterances) == 1 and len(utterances[0].text) < _READ_AHEAD)

    def select(self, ids: list[str], threads: int) -> list[str]:
        return self._loop.select(ids, threads)

    def step(self, ids: list[str]) -> Output:
        output = Output()
        active = self._give_text(ids, output)
        sampled: dict[str, tuple[int, tuple[int, ...]]] = {}
        over = []
        for id, result in self._loop.step(list(active)).items():
            if isinstance(result, Exception):
                output.failed[id] = result
                continue
            utterance = active[id]
            assert utterance.slot is not None and isinstance(result, Sampled)
            count = len(utterance.slot.tokens) - utterance.start
            stopped = result.token in self.runner.eos_ids
            cut = not stopped and count >= utterance.limit
            if not stopped and (not cut or self.runner.speaks_last_token):
                sampled[id] = result.token, (*utterance.key, count, 1)
            if cut:
                self._speeches[id].finish_reason = "length"
            if stopped or cut:
                over.append(id)
        if sampled:
            output.ids, output.rows = list(sampled), [1] * len(sampled)
            output.fields["codes"] = self.runner.frames(sampled)
            output.seconds = dict.fromkeys(sampled, self.runner.frame_seconds)
        for id in over:
            self._speeches[id].utterances.popleft()
            self._loop.drop(id)
        for id in ids:
            speech = self._speeches[id]
            if speech.ended and not speech.utterances:
                output.finished[id] = speech.finish_reason
        return output

    def _give_text(self, ids: list[str], output: Output) -> dict[str, _Utterance]:
        """Make each request's next input, and return those that have one."""
        active, following = {}, {}
        for id in ids:
            speech = self._speeches[id]
            if not speech.utterances:
                continue
            utterance = speech.utterances[0]
            if utterance.slot is None and not utterance.text:
                speech.utterances.popleft()  # An empty reply.
                continue
            if utterance.slot is None:
                try:
                    self._begin(id, utterance, speech.speaker)
                except InvalidRequest as error:
                    output.failed[id] = error
                    continue
            elif not utterance.prefilling:
                following[id] = utterance.next_text()
            active[id] = utterance
        if following:
            self.runner.follow(following)
        return active

    def _begin(self, id: str, utterance: _Utterance, speaker: Any) -> None:
        runner = self.runner
        start = runner.begin(id, utterance.prompt, utterance.next_text(), speaker)
        if start >= runner.context_length:
            raise InvalidRequest(
                f"the talker's prompt has {start} positions, and its maximum context length is "
                f"{runner.context_length}",
                "messages",
            )
        utterance.start = start
        utterance.limit = min(self._sampling.max_tokens, runner.context_length - start)
        sampler = Sampler(self._sampling, utterance.key, runner.prompt_ids)
        # The runner holds the prompt as vectors, so the loop only counts these.
        utterance.slot = Slot([0] * start, sampler, runner.mask)
        self._loop.enter(id, utterance.slot, start + utterance.limit)

    def drop(self, id: str) -> None:
        self._speeches.pop(id, None)
        self._loop.drop(id)


class Qwen3Talker(Talker):
    """`codes` is `[frames, 16]`, 12.5 frames a second."""

    inputs = (*Talker.inputs, "media_mask", "header")
    model_type = "qwen3_omni_moe"

    def load(self, checkpoint: "Checkpoint") -> "TalkerRunner":
        from omni_serve.models.qwen.talker_runner import Qwen3Runner

        return Qwen3Runner(checkpoint, greedy=self._sampling.temperature == 0)


class Qwen25Talker(Talker):
    """`codes` is `[frames]`, 50 frames a second."""

    model_type = "qwen2_5_omni"

    def load(self, checkpoint: "Checkpoint") -> "TalkerRunner":
        from omni_serve.models.qwen.talker_runner import Qwen25Runner

        return Qwen25Runner(checkpoint)
