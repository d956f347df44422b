"""The scheduling policy: which requests a stage steps next, and how many cores the stage gets.

Work is ranked by its *slack*: the seconds that it can wait before a client hears a gap. A live
stream in mid-reply has as much slack as it has audio buffered. Work that has no such deadline is
given one of the fixed slacks below, which places it among the streams. The least slack goes first.

These functions are pure: they use no clock and do no I/O.
"""

from collections.abc import Sequence
from typing import NamedTuple

FIRST_AUDIO_SLACK = 0.3
"""The slack of a live stream that has had no audio yet, and of transcribing an utterance. It does
not shrink as the request waits, so a stream that is about to underrun always comes first."""
FIRST_TOKEN_SLACK = 0.5
"""The slack of a live text-only reply until its first token. A late word is less harmful than late
audio."""
EXPENSIVE_SLACK = 0.8
"""The least slack of a request that has used its work budget and has no output to show for it, so
that a long prompt, or pages with nothing to say, go after the other new streams."""
TEXT_SLACK = 1.0
"""The slack of a live text-only reply once it has begun."""
WELL_AHEAD_SLACK = 1.5
"""With this much slack, a stage gives up even its one core to a stream that has nothing to play.
It is also the slack of transcribing a long file, which must delay no conversation."""
BATCH_SLACK = 5.0
"""The slack of batch work, which thus yields to any stream that has less audio buffered."""

STEP_BUDGET_SECONDS = 0.25
INPUT_BUDGET_SECONDS = 0.025
"""A request's work budget between two outputs: its share of the steps, or the time that processing
its input took. Ordinary requests stay within both."""
BATCH_STARVATION_SECONDS = 2.0
"""After this long without a batch step, a stage's oldest batch request gets one turn at
`TEXT_SLACK`, so that it progresses under any live load."""

SENTENCE_LEAD_SECONDS = 2.0
"""How far ahead of playback a stage must stay if it cannot tell how much speech it has made. A
thinker has to finish a whole sentence before the talker can start on it."""
TALKER_LEAD_SECONDS = 0.4
"""How far ahead of playback a stage before the vocoder must stay, to leave the vocoder its time."""

_JUST_BEFORE_NEW_STREAM = FIRST_AUDIO_SLACK * 0.9
_TEXT_TURN_TOKENS = 32
"""Text-only replies take turns of this many tokens, so that endless ones block no other."""
_TEXT_LENGTH_CAP = 1024
"""Any `max_tokens` above this is only a ceiling, and says nothing of the reply's length."""
_ARRIVAL_BITS = 48


class Candidate(NamedTuple):
    """A request that is ready at a stage. Candidates sort by urgency."""

    slack: float
    order: int
    """Among candidates with equal slack, the lowest goes first."""
    key: int
    isolated: bool = False
    """It must run alone, because it may have broken an earlier batch."""
    live: bool = True
    over_budget: bool = False
    """It has used its work budget since its last output."""
    text_only: bool = False
    """It is a live reply with no audio."""
    needs_input: bool = False
    """Its turn goes to processing input, and not to a step."""


def text_reply_order(arrival_order: int, num_sent: int, max_tokens: int) -> int:
    """Order text-only replies round-robin, with those that have a low `max_tokens` first."""
    turn = (num_sent + min(max_tokens, _TEXT_LENGTH_CAP)) // _TEXT_TURN_TOKENS
    return (turn << _ARRIVAL_BITS) | arrival_order


def is_long_transcription(output: str | None, num_sent: int) -> bool:
    """Whether an ASR request is a long file. An utterance would have ended with its first chunk."""
    return output == "transcript" and num_sent > 0


def stream_slack(played: float | None, produced: float, speed: float, lead: float) -> float:
    """The slack of a live audio stream at one stage.

    Args:
        played: The seconds of speech that the client has played, or None before its first audio.
        produced: The seconds of speech that this stage or a later one has made.
        speed: The request's speed, at which those seconds are played.
        lead: The time that the later stages need.
    """
    if played is None:
        return max(FIRST_AUDIO_SLACK, FIRST_AUDIO_SLACK + produced / speed - lead)
    buffered = (produced - played) / speed
    # The lead is only an estimate. It may rank a stream just before a new one, but never before a
    # stream whose buffer is really running out.
    floor = min(buffered, _JUST_BEFORE_NEW_STREAM)
    return max(buffered - lead, floor)


def select_batch(
    ready: Sequence[Candidate], max_size: int, batch_work_starves: bool = False
) -> list[Candidate]:
    """Choose a stage's next batch among the ready requests, most urgent first."""
    ranked = sorted(ready)
    if batch_work_starves:
        _promote_oldest_batch_request(ranked)
    head = ranked[0]
    if head.isolated or head.needs_input:
        return [head]
    batch = [candidate for candidate in ranked if _may_join(candidate, head)]
    return batch[:max_size]


def _promote_oldest_batch_request(ranked: list[Candidate]) -> None:
    for index, candidate in enumerate(ranked):
        if not candidate.live:
            ranked[index] = candidate._replace(slack=TEXT_SLACK)
            ranked.sort()
            return


def _may_join(candidate: Candidate, head: Candidate) -> bool:
    """A larger batch is a slower step, so work that can wait stays out of an urgent one."""
    if candidate.isolated or candidate.needs_input:
        return False
    if head.slack > FIRST_AUDIO_SLACK:
        return True
    if candidate.slack >= BATCH_SLACK or candidate.over_budget:
        return False
    head_awaits_first_audio = head.slack == FIRST_AUDIO_SLACK
    is_text_that_can_wait = candidate.text_only and candidate.slack > FIRST_AUDIO_SLACK
    return not (head_awaits_first_audio and is_text_that_can_wait)


def is_handover(previous_slack: float, slack: float) -> bool:
    """Whether a stage has just sent a new stream's first chunk on, and its next step can wait.

    If that step began at once, it would hold cores that the next stage is about to ask for.
    """
    return previous_slack == FIRST_AUDIO_SLACK and slack >= WELL_AHEAD_SLACK


def share_of_cores(slacks: Sequence[float | None], slot: int, cores: int) -> int:
    """How many cores the process in `slot` gets, given each one's least slack (None: it is idle).

    The most urgent processes get one core each, and any more cores are spread evenly. Later stages
    win ties, since finishing work frees memory. A stage that is well ahead gets none while any
    stream has nothing to play.
    """
    slack_by_slot = {other: slack for other, slack in enumerate(slacks) if slack is not None}
    ranking = sorted(slack_by_slot, key=lambda other: (slack_by_slot[other], -other))
    least_slack = slack_by_slot[ranking[0]]
    if least_slack <= FIRST_AUDIO_SLACK:
        ranking = [other for other in ranking if slack_by_slot[other] < WELL_AHEAD_SLACK]
    if slot not in ranking:
        return 0
    share, remainder = divmod(cores, len(ranking))
    if ranking.index(slot) < remainder:
        return share + 1
    return share
