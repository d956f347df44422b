"""The engine of a frame talker: it speaks a request's utterances in turn, one frame a chunk."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple

import numpy as np

from omni_serve.config.schema import Sampling
from omni_serve.engines.base import Job, Output, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.backend import Results
from omni_serve.generation.backend_engine import BackendEngine
from omni_serve.generation.frames.utterance import PromptT, TextItem, Utterance
from omni_serve.generation.loader import warn_of_unused_args
from omni_serve.generation.loop import Loop
from omni_serve.generation.sampling import override
from omni_serve.generation.torch.args import TalkerArgs
from omni_serve.payload import Field, Payload, per_token

if TYPE_CHECKING:
    from omni_serve.generation.frames.model import FrameModel, FrameSequence
    from omni_serve.generation.frames.runner import FrameRunner

_READ_AHEAD = 512
"""Items of text to take in early, so that the text does not slow to the pace of speech."""


class FrameMark(NamedTuple):
    """The mark of one chunk. It travels as a plain list."""

    utterance: int
    truncated: bool
    """Whether any utterance of the request has so far been cut at its limit."""
    frame: list[Any]


@dataclass
class _UtteranceQueue(Generic[PromptT]):
    sampling: Sampling
    utterances: deque[Utterance[PromptT]] = field(default_factory=deque)
    """Those that are still to be spoken. Only the first can have begun."""
    sequence: "FrameSequence | None" = None
    """That of the first utterance, once it has begun."""
    num_utterances: int = 0
    input_ended: bool = False
    truncated: bool = False
    resumed_utterance: int = 0
    """The number of the utterance in which an earlier attempt broke off."""
    resumed_frames: list[list[Any]] = field(default_factory=list)
    """What was sent of that utterance, until it has begun again."""

    def items_needed(self) -> float:
        """How many items of text the next step of the first utterance takes."""
        if self.sequence is None:
            return self.utterances[0].prompt_items + len(self.resumed_frames)
        if self.sequence.prefill is None:  # The prompt has been read, so a frame is next.
            return 1
        return 0


class FrameEngine(BackendEngine[np.ndarray], Generic[PromptT]):
    """A family writes `load`, and an `add` that calls `begin` and `extend`."""

    outputs: ClassVar[Mapping[str, Field]] = {"codes": per_token()}
    Args: ClassVar[type[TalkerArgs]] = TalkerArgs
    takes_talker_sampling = True
    sampling_keys: ClassVar[tuple[str, ...]] = (
        "temperature",
        "top_k",
        "top_p",
        "repetition_penalty",
        "max_tokens",
        "seed",
    )
    """The keys of `sampling` that the model honours. Any other is refused."""
    backend: Loop

    def __init__(self, setup: Setup) -> None:
        refusal = self._sampling_refusal(setup.stage.sampling)
        if refusal:
            raise ConfigError(f"{setup.name}.sampling.{refusal}")
        self.setup = setup
        self.args = self.Args.model_validate(setup.stage.engine_args)
        self.model = self.load()
        self.runner = frame_runner(self.model, setup, self.args)
        super().__init__(setup, Loop(self.runner, setup.stage.max_batch_tokens))
        warn_of_unused_args(self.backend, self.args)
        self._requests: dict[str, _UtteranceQueue[PromptT]] = {}

    @abstractmethod
    def load(self) -> "FrameModel[PromptT]": ...

    def frame_fields(
        self, id: str, utterance: Utterance[PromptT], frames: list[np.ndarray]
    ) -> Payload:
        """The fields of the chunk for the last of an utterance's frames so far."""
        return {"codes": frames[-1][None]}

    def begin(self, id: str, utterance: Utterance[PromptT]) -> None:
        """Queue an utterance. The text of the one before it ends here."""
        state = self._requests[id]
        self._close_utterance(id)
        state.num_utterances += 1
        utterance.number = state.num_utterances
        if utterance.number >= state.resumed_utterance:
            state.utterances.append(utterance)

    def extend(self, id: str, text: Iterable[TextItem]) -> None:
        """Add text to the newest utterance, unless the model has ended that before its text."""
        utterances = self._requests[id].utterances
        if utterances:
            utterances[-1].text.extend(text)

    def open(self, job: Job) -> None:
        super().open(job)
        sampling = override(self.setup.stage.sampling, job.request.talker_sampling)
        refusal = self._sampling_refusal(sampling)
        if refusal:
            raise InvalidRequest(refusal, "talker_sampling")
        state: _UtteranceQueue[PromptT] = _UtteranceQueue(sampling)
        marks = [FrameMark(*mark) for mark in job.sent]
        if marks:
            last = marks[-1]
            state.resumed_utterance = last.utterance
            state.truncated = last.truncated
            state.resumed_frames = [m.frame for m in marks if m.utterance == last.utterance]
        self._requests[job.request.id] = state

    def before_pause(self, id: str) -> None:
        self._close_utterance(id)

    def end(self, id: str) -> None:
        self._requests[id].input_ended = True
        self._close_utterance(id)

    def ready(self, id: str) -> bool:
        state = self._requests[id]
        if not state.utterances:
            return state.input_ended
        if self.waits_for_room(id):
            return False
        # Late text is waited for: padding in its place would change what is said.
        utterance = state.utterances[0]
        return utterance.closed or len(utterance.text) >= state.items_needed()

    def hungry(self, id: str) -> bool:
        state = self._requests[id]
        if len(state.utterances) != 1:
            return not state.utterances
        has_enough = len(state.utterances[0].text) >= max(_READ_AHEAD, state.items_needed())
        # A request that waits for room takes all of its text, to avoid a deadlock. A paused thinker
        # keeps its KV cache, which the requests that hold the room here may need for their text.
        return not has_enough or self.waits_for_room(id)

    def step_backend(self, ids: list[str]) -> Results:
        refused: Results = {}
        for id in ids:
            state = self._requests[id]
            if state.utterances and state.sequence is None:
                try:
                    self._start_utterance(id, state)
                except InvalidRequest as error:
                    refused[id] = error
        return refused | super().step_backend(ids)

    def emit_result(self, id: str, result: np.ndarray, output: Output) -> None:
        state = self._requests[id]
        utterance = state.utterances[0]
        assert state.sequence is not None
        frames = state.sequence.frames
        if self.model.has_ended(utterance, frames):
            self._finish_utterance(id, state)
            return
        limit = state.sequence.max_frames
        if utterance.max_frames:
            limit = min(limit, utterance.max_frames)
        at_limit = len(frames) >= limit
        state.truncated |= at_limit
        if len(frames) == limit:
            is_spoken = self.model.speaks_last_frame
        else:
            is_spoken = len(frames) < limit
        if is_spoken:
            output.emit(id, **self.frame_fields(id, utterance, frames))
            output.seconds[id] = self.model.frame_seconds
            output.marks[id] = list(FrameMark(utterance.number, state.truncated, result.tolist()))
        if at_limit:
            self._finish_utterance(id, state)

    def finish_reason(self, id: str) -> str | None:
        state = self._requests[id]
        if state.utterances or not state.input_ended:
            return None
        return "length" if state.truncated else "stop"

    def drop(self, id: str) -> None:
        self._requests.pop(id, None)
        super().drop(id)

    def _close_utterance(self, id: str) -> None:
        """End the text of the newest utterance."""
        utterances = self._requests[id].utterances
        if utterances:
            utterances[-1].close()

    def _start_utterance(self, id: str, state: _UtteranceQueue[PromptT]) -> None:
        utterance = state.utterances[0]
        if not utterance.text:
            self._finish_utterance(id, state)
            return
        request = self.jobs[id].request
        sequence = self.runner.new_sequence(
            request, utterance, state.sampling, state.resumed_frames
        )
        utterance.begun = True
        state.resumed_frames = []
        if len(sequence.frames) >= sequence.max_frames:  # An earlier attempt sent its last frame.
            self._finish_utterance(id, state)
            return
        state.sequence = sequence
        self.backend.add(sequence)

    def _finish_utterance(self, id: str, state: _UtteranceQueue[PromptT]) -> None:
        state.utterances.popleft()
        state.sequence = None
        self.backend.drop(id)

    def _sampling_refusal(self, sampling: Sampling) -> str | None:
        """Name a setting that the model would ignore, if there is one."""
        for key in sampling.model_dump(exclude_defaults=True):
            if key not in self.sampling_keys:
                return (
                    f"{key}: a codec talker of this kind has only {', '.join(self.sampling_keys)}"
                )
        return None


def frame_runner(model: "FrameModel[Any]", setup: Setup, args: TalkerArgs) -> "FrameRunner":
    """The runner for the kind of backbone that the model was loaded with."""
    from omni_serve.generation.frames.backbone import Int8Backbone
    from omni_serve.generation.frames.runner import Int8FrameRunner

    if isinstance(model.backbone, Int8Backbone):
        return Int8FrameRunner(model, model.backbone)
    # This imports transformers, which takes seconds.
    from omni_serve.generation.frames.torch_runner import TorchFrameRunner

    return TorchFrameRunner(model, model.backbone, setup, args)
