"""The engine of a codec talker: a request's utterances in turn, one frame of codes a step."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from omni_serve.config.schema import Sampling
from omni_serve.engines.base import Engine, Job, Output, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.torch.args import TalkerArgs
from omni_serve.generation.torch.frames.utterance import Utterance
from omni_serve.payload import Field, Payload, per_token
from omni_serve.types.request import Request

if TYPE_CHECKING:
    from omni_serve.generation.torch.frames.model import FrameModel

_READ_AHEAD = 512
"""Items of text to take in early, so that the text does not slow to the pace of speech."""


@dataclass
class _Speech:
    request: Request
    utterances: deque[Utterance] = field(default_factory=deque)
    count: int = 0
    limit: int = 0
    """The most tokens of the utterance that has begun."""
    ended: bool = False
    cut: bool = False
    resumes: int = 0
    """The number of the utterance in which an earlier attempt broke off."""
    sent: list[list[int]] = field(default_factory=list)
    """That one's frames, until it has begun again."""

    def needs(self, utterance: Utterance) -> float:
        """How many items of text its next step may take."""
        return 1 if utterance.begun else utterance.needs + len(self.sent)


def _obstacle(sampling: Sampling) -> str | None:
    if sampling.stop:
        return "stop: a talker writes no text to stop at"
    if sampling.counts_tokens:
        name = "frequency_penalty" if sampling.frequency_penalty else "presence_penalty"
        return f"{name}: a codec talker has only repetition_penalty"
    return None


class FrameTalker(Engine):
    """A family writes `load`, and an `add` that calls `begin` and `extend`.

    A chunk is one frame. Its mark holds the codes, so a new process goes on from the very frames
    that were heard, in any precision.
    """

    outputs: ClassVar[Mapping[str, Field]] = {"codes": per_token()}
    Args: ClassVar[type[TalkerArgs]] = TalkerArgs
    settings = frozenset({"model", "devices", "dtype", "sampling", "max_batch_tokens"})
    takes_talker_sampling = True
    resume = "marks"

    def __init__(self, setup: Setup) -> None:
        from omni_serve.generation.torch.frames.loop import FrameLoop

        super().__init__(setup)
        if obstacle := _obstacle(setup.stage.sampling):
            raise ConfigError(f"{setup.name}.sampling.{obstacle}")
        self.args = self.Args.model_validate(setup.stage.engine_args)
        self.model = self.load()
        self.loop = FrameLoop(self.model, setup.stage, self.args)
        self._speeches: dict[str, _Speech] = {}

    @abstractmethod
    def load(self) -> "FrameModel": ...

    def more_fields(self, id: str, utterance: Utterance) -> Payload:
        """A family's own fields for a frame's chunk. `utterance.frames` counts that frame."""
        return {}

    def request(self, id: str) -> Request:
        return self._speeches[id].request

    def begin(self, id: str, utterance: Utterance) -> None:
        """Queue an utterance. The text of the one before it ends here."""
        speech = self._speeches[id]
        if speech.utterances:
            speech.utterances[-1].close()
        utterance.number = speech.count = speech.count + 1
        if utterance.number >= speech.resumes:
            speech.utterances.append(utterance)

    def extend(self, id: str, text: Iterable[Any]) -> None:
        """More items for the newest utterance, unless the talker has ended it before its text."""
        if utterances := self._speeches[id].utterances:
            utterances[-1].text.extend(text)

    def open(self, job: Job) -> None:
        speech = self._speeches[job.request.id] = _Speech(job.request)
        if obstacle := _obstacle(Sampling(**job.request.talker_sampling)):
            raise InvalidRequest(obstacle, "talker_sampling")
        if job.sent:
            speech.resumes, speech.cut, _ = job.sent[-1]
            speech.sent = [codes for number, _, codes in job.sent if number == speech.resumes]

    def end(self, id: str) -> None:
        speech = self._speeches[id]
        speech.ended = True
        if speech.utterances:
            speech.utterances[-1].close()

    def ready(self, id: str) -> bool:
        speech = self._speeches[id]
        if not speech.utterances:
            return speech.ended
        if self.waits_for_room(id):
            return False
        # Late text is waited for: padding in its place would change what is said.
        utterance = speech.utterances[0]
        has_text = utterance.closed or len(utterance.text) >= speech.needs(utterance)
        return has_text or (utterance.begun and self.loop.prefilling(id))

    def hungry(self, id: str) -> bool:
        speech = self._speeches[id]
        if len(speech.utterances) != 1:
            return not speech.utterances
        # A thinker that is held back keeps its own slot, which those ahead here may be waiting for.
        (utterance,) = speech.utterances
        enough = len(utterance.text) >= max(_READ_AHEAD, speech.needs(utterance))
        return not enough or self.waits_for_room(id)

    def waits_for_room(self, id: str) -> bool:
        return self.loop.pool.waits(id)

    def select(self, ids: list[str], threads: int) -> list[str]:
        from omni_serve.generation.torch.placement import use_threads

        use_threads(threads)
        return ids[: self.loop.budget]

    def step(self, ids: list[str]) -> Output:
        output, texts = Output(), {}
        for id in ids:
            speech = self._speeches[id]
            try:
                if self._prepare(speech) and self.loop.reserve(id):
                    utterance = speech.utterances[0]
                    texts[id] = None if self.loop.prefilling(id) else utterance.next_text()
            except InvalidRequest as error:
                output.failed[id] = error
        for id, codes in self.loop.step(texts).items():
            if isinstance(codes, Exception):
                output.failed[id] = codes
            else:
                self._sampled(self._speeches[id], codes, output)
        for id in ids:
            speech = self._speeches[id]
            if speech.ended and not speech.utterances:
                output.finished[id] = "length" if speech.cut else "stop"
        return output

    def _prepare(self, speech: _Speech) -> bool:
        """Whether it has an utterance in the loop, after beginning one if that is due."""
        if not speech.utterances:
            return False
        utterance = speech.utterances[0]
        if not utterance.begun:
            if not utterance.text:
                self._finish(speech)
                return False
            speech.limit = self.loop.open(speech.request, utterance, speech.sent)
            utterance.begun, utterance.frames, speech.sent = True, len(speech.sent), []
            if utterance.frames >= speech.limit:  # An earlier attempt sent its last frame.
                self._finish(speech)
                return False
        return True

    def _sampled(self, speech: _Speech, codes: np.ndarray, output: Output) -> None:
        id, utterance, model = speech.request.id, speech.utterances[0], self.model
        utterance.frames += 1
        limit = min(speech.limit, utterance.max_frames or speech.limit)
        stopped = int(codes[0]) in model.eos_ids
        cut = not stopped and utterance.frames >= limit
        speech.cut |= cut
        if not stopped and (not cut or (model.speaks_last_token and utterance.frames == limit)):
            frame = codes[None] if model.predictor else codes
            output.emit(id, codes=frame, **self.more_fields(id, utterance))
            output.seconds[id] = model.frame_seconds
            output.marks[id] = [utterance.number, speech.cut, codes.tolist()]
        if stopped or cut:
            self._finish(speech)

    def _finish(self, speech: _Speech) -> None:
        speech.utterances.popleft()
        self.loop.drop(speech.request.id)

    def drop(self, id: str) -> None:
        self._speeches.pop(id, None)
        self.loop.drop(id)
