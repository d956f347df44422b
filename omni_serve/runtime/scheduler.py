"""Who goes next, within a stage and between stages. Pure: no clock, no I/O.

Everything is ranked by slack: the seconds that work can wait before a listener hears a gap.
"""

from collections.abc import Sequence
from typing import NamedTuple

NEWCOMER = 0.3
"""The slack of someone who has heard nothing yet. It does not shrink as they wait, so a listener
about to run dry always comes first."""
READER = 1.0
"""The slack of a live reply in text alone, once it has begun."""
BATCH = 5.0
"""The slack of batch work: it yields to any listener with less than this in hand."""
WELL_AHEAD = 1.5
"""With this much slack, a stage gives up even its one core to a listener who is running dry."""
STARVING_AFTER = 2.0
"""After this long without a step, a stage's oldest batch request ranks as a reader, once."""
WRITING_LEAD = 2.0
"""A stage that cannot tell how much speech it has made must finish a sentence ahead of time."""
TALKING_LEAD = 0.4
"""What a stage before the vocoder leaves for those after it."""


class Candidate(NamedTuple):
    slack: float
    order: int
    key: int
    alone: bool = False
    live: bool = True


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
    if head.alone:
        return [head]
    # A larger batch is a slower step, so the comfortable sit out while someone is waiting.
    urgent = head.slack <= NEWCOMER
    return [c for c in ranked if not c.alone and not (urgent and c.slack >= BATCH)][:max_size]


def share_of_cores(slacks: Sequence[float | None], me: int, cores: int) -> int:
    """How many cores stage `me` gets, given each stage's most urgent work (None: idle).

    The most urgent get one each, and any more are spread evenly. Later stages win ties, since
    finishing work frees memory. While a listener is running dry, stages that are well ahead wait.
    """
    busy = sorted((slack, -index) for index, slack in enumerate(slacks) if slack is not None)
    if busy[0][0] < NEWCOMER * 0.9:
        busy = [claim for claim in busy if claim[0] < WELL_AHEAD]
    ranking = [-index for _, index in busy]
    if me not in ranking:
        return 0
    rank = ranking.index(me)
    return cores // len(busy) + (rank < cores % len(busy))
