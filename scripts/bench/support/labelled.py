"""Recordings of people with labels of their speech, and how found turns compare with those."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from omni_serve.audio.decode import decode_pieces

RATE = 24_000
BEFORE, AFTER = 0.1, 0.05
"""Seconds of the recording that a sentence keeps on either side of its label."""

Span = tuple[float, float]


@dataclass
class Recording:
    samples: np.ndarray
    speech: list[Span]
    sentences: list[Span]

    def pcm(self, gain: float = 1.0) -> bytes:
        return (32767 * gain * self.samples.clip(-1, 1)).round().astype("<i2").tobytes()

    def clips(self) -> list[bytes]:
        """Each sentence alone. It ends `AFTER` seconds after its label does."""
        pcm = self.pcm() + bytes(2 * RATE)
        spans = [(max(0, start - BEFORE), end + AFTER) for start, end in self.sentences]
        return [pcm[2 * int(start * RATE) : 2 * int(end * RATE)] for start, end in spans]


def read(folder: Path) -> list[Recording]:
    """Each NAME.wav has a NAME.txt, with a line of `start end [sentence]` for all its speech."""
    recordings = []
    for path in sorted(folder.glob("*.wav")):
        samples = np.concatenate(list(decode_pieces(path.read_bytes(), RATE, 1800)))
        recordings.append(recording := Recording(samples, [], []))
        try:
            lines = path.with_suffix(".txt").read_text("utf-8-sig").splitlines()
            for start, end, *words in (line.split() for line in lines if line.strip()):
                recording.speech.append(span := (float(start), float(end)))
                recording.sentences += [span] if words else []
        except (OSError, ValueError) as error:
            sys.exit(f"cannot read the labels of {path}, as lines of start, end and text: {error}")
    if not any(recording.sentences for recording in recordings):
        sys.exit(f"{folder} has no NAME.wav with a sentence in its NAME.txt")
    return recordings


def untouched(spans: Sequence[Span], others: Sequence[Span]) -> int:
    """How many of `spans` overlap none of `others`."""
    return sum(not any(a < end and start < b for a, b in others) for start, end in spans)
