"""Who goes next, within a stage and between stages. Pure: no clock, no I/O.

Everything is ranked by slack: the seconds that work can wait before a listener hears a gap.
"""

from collections.abc import Sequence
from typing import NamedTuple

NEWCOMER = 0.3
"""The slack of someone who has heard nothing yet. It does not shrink as they wait, so a listener
about to run dry always comes first."""
NEW_READER = 0.5
"""The slack of a live reply in text alone, until its first word."""
LABORIOUS = 0.8
"""The least slack of a request that has had much work and shows nothing for it yet, such as a long
prompt, or pages with nothing to say."""
PATIENCE_SECONDS = 0.25
FEED_PATIENCE_SECONDS = 0.025
"""How much is much: of its share of the steps, and of taking in its input."""
READER = 1.0
"""The slack of a live reply in text alone, once it has begun."""
BATCH = 5.0
"""The slack of batch work: it yields to any listener with less than this in hand."""
WELL_AHEAD = 1.5
"""With this much slack, a stage gives up even its one core to a listener with nothing to play."""
STARVING_AFTER = 2.0
"""After this long without a step, a stage's oldest batch request ranks as a reader, once."""
WRITING_LEAD = 2.0
"""A stage that cannot tell how much speech it has made must finish a sentence ahead of time."""
TALKING_LEAD = 0.4
"""What a stage before the vocoder leaves for those after it."""


class Candidate(NamedTuple):
    slack: float
    order: int
    """Among equals, the lowest goes first."""
    key: int
    alone: bool = False
    live: bool = True
    laborious: bool = False
    heard: bool = True
    feeds: bool = False
    """Its turn goes to taking in input, not to a step."""


def reader_order(arrival: int, sent: int, max_tokens: int) -> int:
    """Replies in text take turns, a few dozen tokens at a time, and short ones go first."""
    return (sent + min(max_tokens, 1024)) // 32 << 48 | arrival


def is_long_upload(output: str | None, sent: int) -> bool:
    """An utterance is transcribed in one chunk, so whoever has had one brought a long file."""
    return output == "transcript" and sent > 0


def listener_slack(played: float | None, covered: float, speed: float, lead: float) -> float:
    """`played` seconds of speech are heard (None: no sound yet), and `covered` are provided for."""
    if played is None:
        return max(NEWCOMER, NEWCOMER + covered / speed - lead)
    in_hand = (covered - played) / speed
    # The lead is an estimate. It may outrank a newcomer, but not a listener who is really dry.
    return max(in_hand - lead, min(in_hand, NEWCOMER * 0.9))


def choose(ready: Sequence[Candidate], max_size: int, starving: bool = False) -> list[Candidate]:
    """The next batch, most urgent first."""
    ranked = sorted(ready)
    oldest = next((c for c in ranked if not c.live), None)
    if starving and oldest is not None:
        ranked = sorted(c._replace(slack=READER) if c is oldest else c for c in ranked)
    head = ranked[0]
    if head.alone or head.feeds:
        return [head]

    def sits_out(other: Candidate) -> bool:
        """A larger batch is a slower step, so those who can wait do while someone cannot."""
        if other.alone or other.feeds:
            return True
        reads = other.live and not other.heard and other.slack > NEWCOMER
        dear = other.slack >= BATCH or other.laborious or (reads and head.slack == NEWCOMER)
        return head.slack <= NEWCOMER and dear

    return [c for c in ranked if not sits_out(c)][:max_size]


def hands_over(before: float, slack: float) -> bool:
    """Whether a stage's last step has just passed a newcomer on, and its next can wait.

    Begun at once, that step would keep cores which the next stage is about to ask for.
    """
    return before == NEWCOMER and slack >= WELL_AHEAD


def share_of_cores(slacks: Sequence[float | None], me: int, cores: int) -> int:
    """How many cores stage `me` gets, given each stage's most urgent work (None: idle).

    The most urgent get one each, and any more are spread evenly. Later stages win ties, since
    finishing work frees memory. Stages well ahead wait for a listener with nothing to play.
    """
    busy = sorted((slack, -index) for index, slack in enumerate(slacks) if slack is not None)
    if busy[0][0] <= NEWCOMER:
        busy = [claim for claim in busy if claim[0] < WELL_AHEAD]
    ranking = [-index for _, index in busy]
    if me not in ranking:
        return 0
    rank = ranking.index(me)
    return cores // len(busy) + (rank < cores % len(busy))
