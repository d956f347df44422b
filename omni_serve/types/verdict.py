"""What a check of speech against its text finds."""

from dataclasses import dataclass
from typing import Literal

FaultKind = Literal["missing", "ending", "repeated", "invented", "silence"]


@dataclass(frozen=True)
class Fault:
    """One place at which speech departs from its text."""

    kind: FaultKind
    """`ending` is words that are missing at the end. `invented` words may stand for others."""
    expected: str
    """The words that should have been said there, in spoken form. It may be empty."""
    heard: str
    """The words that were heard in their place. It may be empty."""
    start: float
    end: float
    """The place, in seconds from the start of the audio. It is good to about a second."""


@dataclass(frozen=True)
class Verdict:
    """The outcome of a check. Sound speech has no faults, though a name may have been misheard."""

    faults: list[Fault]
    heard: str
    """All that the ASR model heard, as it wrote it."""
