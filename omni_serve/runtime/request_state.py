"""What the front process knows about a request while it runs.

A request has one `RequestState`, and one `Subrequest` for each stage on its route.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from omni_serve.errors import OmniError
from omni_serve.pipeline.routes import Hop
from omni_serve.runtime.messages import (
    NO_KEY,
    EncodedPayload,
    InputChunk,
    OutputChunk,
    StageMessage,
)
from omni_serve.runtime.scheduler import FIRST_AUDIO_SLACK, SENTENCE_LEAD_SECONDS
from omni_serve.types.request import Request
from omni_serve.types.results import SpokenPiece

STALL_SECONDS = 0.1
"""A gap in playback counts as a stall if it is longer than this. A player hides shorter ones."""
INPUT_PAUSE_SECONDS = 1.0
"""A client that streams its input has paused if it sends nothing for this long, however much audio
it has left to play."""

ReplicaStatus = Literal["starting", "ready", "asleep", "waking", "restarting", "failed"]
HEALTHY_STATES: frozenset[ReplicaStatus] = frozenset({"ready", "asleep", "waking"})
"""In these states nothing is wrong with a replica, though a request may wait for it to load."""


class ReplicaHandle(Protocol):
    """One process of a stage, as the router sees it."""

    name: str
    """The stage's name."""
    slot: int
    """The replica's number among those of all stages."""
    state: ReplicaStatus
    error: str | None
    """Why it is down, in words that a client may see."""

    def send(self, message: StageMessage) -> None: ...

    def sleep(self) -> None:
        """End the process of a ready replica that has no request, and start none until `wake`."""

    def wake(self) -> None:
        """Have a replica that is asleep load again."""


class ClientHandle(Protocol):
    """Where the router sends a request's output. `client.stream.Stream` implements it."""

    def deliver(self, output: str, payload: EncodedPayload) -> None:
        """Queue a chunk of output. The client calls `Router.ack_output` when it has consumed it."""

    def warn(self, warnings: list[str]) -> None:
        """Add warnings, of which some may have been given before."""

    def end(self, finish_reason: str | None, error: OmniError | None) -> None:
        """The router calls this exactly once. Both are None if the request was cancelled."""


@dataclass(eq=False)
class Subrequest:
    """One request at one stage, through all of its attempts.

    It keeps the stage's input and a mark for each chunk of output, which is enough to open the
    request again in a new process.
    """

    parent: "RequestState"
    hop: Hop
    source: "Subrequest | None" = None
    consumers: list["Subrequest"] = field(default_factory=list)

    # The current attempt
    replica: ReplicaHandle | None = None
    key: int = NO_KEY
    isolated: bool = False
    """Whether it must run alone, because it may have broken a batch or killed a process."""
    num_crashes: int = 0
    """How often its stage has died while running it alone, since it last made progress."""
    no_replica_since: float | None = None
    """When it began to wait for a replica to become ready, if it is waiting."""

    # Input
    inputs: deque[InputChunk] = field(default_factory=deque)
    """The chunks that a new attempt must be given."""
    num_acked: int = 0
    """How many input chunks the engine has taken."""
    num_processed: int = 0
    """How many input chunks the stage has made all that it can of."""

    # Output
    num_sent: int = 0
    marks: list[bytes] = field(default_factory=list)
    audio_seconds: float = 0.0
    num_read: int = 0
    """How many of its chunks the client has consumed."""
    num_credited: int = 0
    """The count in the last `Credit` that the stage was sent."""
    finish_reason: str | None = None

    # Its share of the stage's time, since admission last measured it
    step_seconds: float = 0.0
    cpu_seconds: float = 0.0
    measured_audio_seconds: float = 0.0
    """How much speech it had made at that measurement."""

    @property
    def can_resume(self) -> bool:
        return self.num_sent == 0 or self.hop.resume != "never"

    @property
    def is_drained(self) -> bool:
        """Whether the stage has made all that it can of the input so far."""
        if self.source:
            return self.num_processed >= self.source.num_sent
        return self.num_processed >= self.parent.num_input_chunks

    def record_output(self, chunk: OutputChunk) -> None:
        """Keep what a new attempt would need to go on after this chunk, and no more."""
        self.num_sent += 1
        self.audio_seconds += chunk.audio_seconds
        self.finish_reason = chunk.finish_reason
        self.num_crashes = 0
        self.isolated = False
        if chunk.finish_reason is not None or not self.can_resume:
            self.inputs.clear()
            return
        if chunk.checkpoint_seq is not None:
            self._forget_before(chunk.checkpoint_seq)
        self.marks.append(chunk.mark)

    def _forget_before(self, seq: int) -> None:
        self.marks.clear()
        self.num_processed = max(self.num_processed, seq)
        while self.inputs and self.inputs[0].seq < seq:
            oldest = self.inputs.popleft()
            if oldest.finish_reason is not None:  # A new attempt must still learn of the end.
                self.inputs.append(InputChunk(NO_KEY, oldest.seq, {}, oldest.finish_reason))
                break

    def downstream_seconds(self) -> float:
        """The most seconds of speech that any later stage has made."""
        seconds = 0.0
        for consumer in self.consumers:
            seconds = max(seconds, consumer.audio_seconds, consumer.downstream_seconds())
        return seconds


@dataclass(eq=False)
class RequestState:
    """A running request: its input, its place in the stages, and its client's playback clock."""

    request: Request
    client: ClientHandle
    arrival_order: int
    arrived_at: float
    subrequests: list[Subrequest] = field(default_factory=list)
    """One for each stage on its route, sources first."""
    branch: str = ""
    """The name of the stage that gives its audio, if it has any."""
    waits_for_voice: bool = False
    """Its voice is still being prepared, so no stage may open it yet."""
    started_at: float | None = None
    """When it was admitted and first sent to the stages."""

    # Input. A whole prompt's chunks are all there at once; those of streamed input come later.
    text_bytes: int = 1
    """The size of a text that is read aloud, by which admission scales the length of speech that it
    expects. It is never 0, and it stays 1 for a reply, whose length is estimated as a whole."""
    num_input_chunks: int = 0
    pending_inputs: list[InputChunk] = field(default_factory=list)
    """The input chunks that wait for admission."""
    on_input_ack: Callable[[int], None] | None = None
    """While more input may come, it tells the client how many chunks the first stage has taken."""
    last_input_at: float = 0.0
    first_audio_wait_from: float = 0.0
    """Time to first audio counts from here, so that it leaves out waits for the client's input."""
    input_resumed_at: float | None = None
    """When the stages last had to wait for the client's input, if no audio has come since."""

    # Output
    num_unread: int = 0
    last_read_at: float = 0.0
    spoken: dict[str, list[SpokenPiece]] = field(default_factory=dict)
    """What each stage that reads text aloud has given its talker, in the order of the route."""

    # The playback clock, which assumes that the client plays each chunk as early as it can
    audio_seconds: float = 0.0
    silence_seconds: float = 0.0
    """The pauses that its text has asked for, including those that have not been made yet."""
    first_audio_at: float | None = None
    last_served_at: float = 0.0
    """When it was admitted, or last got audio."""
    underrun_at: float = 0.0
    """When the client will have played all the audio that has been delivered."""
    num_stalls: int = 0

    @property
    def has_audio(self) -> bool:
        return bool(self.branch)

    @property
    def is_live_audio(self) -> bool:
        """Whether it is a stream: someone plays its audio as it comes, so admission applies."""
        return self.has_audio and self.request.live

    @property
    def speech_seconds(self) -> float:
        """The audio that has been delivered, less the pauses, which cost nothing to make."""
        return max(0.0, self.audio_seconds - self.silence_seconds)

    @property
    def input_open(self) -> bool:
        """Whether the client may still send more input."""
        return self.on_input_ack is not None

    @property
    def is_drained(self) -> bool:
        """Whether no stage can make any more of it until the client sends more input."""
        return self.input_open and all(subrequest.is_drained for subrequest in self.subrequests)

    @property
    def finish_reason(self) -> str:
        """The reason for the whole request. It was cut short if any of its stages was."""
        reasons = [subrequest.finish_reason for subrequest in self.subrequests]
        if "length" in reasons:
            return "length"
        for reason in reasons:
            if reason is not None and reason != "stop":
                return reason
        return "stop"

    def is_paused(self, now: float) -> bool:
        """Whether the client has stopped sending input for now.

        The stages often wait briefly for a client that keeps ahead of playback. That is no pause.
        """
        if not self.is_drained:
            return False
        return now >= min(self.underrun_at, self.last_input_at + INPUT_PAUSE_SECONDS)

    def resume_input(self, now: float) -> None:
        """Note that the next audio depends on input that has only just come."""
        self.input_resumed_at = now
        if self.first_audio_at is None:
            self.first_audio_wait_from = now

    def record_audio(self, seconds: float, now: float) -> None:
        """Advance the playback clock by a chunk of audio that arrives now."""
        deadline = self.underrun_at
        if self.input_resumed_at is not None:  # A gap that the client's input caused is no stall.
            deadline = max(deadline, self.input_resumed_at + SENTENCE_LEAD_SECONDS)
            self.input_resumed_at = None
        if self.first_audio_at is None:
            self.first_audio_at = now
        elif now - deadline > STALL_SECONDS:
            self.num_stalls += 1
        self.underrun_at = max(self.underrun_at, now) + seconds / self.request.speed
        self.audio_seconds += seconds
        self.last_served_at = now

    def played_seconds(self, now: float) -> float | None:
        """How many seconds of speech the client has played, or None before its first audio.

        The clock runs on during an underrun, so this can exceed the audio that has been delivered.
        """
        if self.first_audio_at is None:
            return None
        deadline = self.underrun_at
        if self.input_resumed_at is not None:
            # It returns with a new stream's slack, or a long pause would make it the most urgent.
            returned_at = max(self.input_resumed_at, self.last_served_at)
            deadline = max(deadline, returned_at + FIRST_AUDIO_SLACK)
        return self.audio_seconds - (deadline - now) * self.request.speed
