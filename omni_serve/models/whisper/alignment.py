"""When each word is said, from where the decoder looks as it reads the text. Times are frames."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

_SMOOTHED = 7
_PAUSE = 8
"""A gap in the sound that is longer than any inside a word."""


def attention(looks: Sequence[torch.Tensor], tokens: int, frames: int) -> np.ndarray:
    """[tokens, frames]: how much each frame belongs to each of the reading's last `tokens`."""
    weights = torch.stack(list(looks))[:, -tokens:, :frames].float().cpu().softmax(-1)
    weights = (weights - weights.mean(1, keepdim=True)) / (weights.std(1, keepdim=True) + 1e-9)
    padded = F.pad(weights, (_SMOOTHED // 2, _SMOOTHED // 2), "replicate")
    return padded.unfold(-1, _SMOOTHED, 1).median(-1).values.mean(0).numpy()


def starts(gains: np.ndarray) -> list[int]:
    """Where each token begins on the best path from the first frame to the last.

    This is dynamic time warping, a row at a time. Every frame goes to one token.
    """
    totals = np.pad(gains.cumsum(1, dtype=np.float64), ((0, 0), (1, 0)))
    best, entries = totals[0], []
    for own in totals[1:]:
        entries.append(best - own)
        best = own + np.maximum.accumulate(entries[-1])
    found = [gains.shape[1]]
    for entry in reversed(entries):
        found.append(int(entry[: found[-1] + 1].argmax()))
    return [0, *reversed(found[1:])]


def trimmed(start: int, end: int, sound: np.ndarray) -> tuple[int, int]:
    """A word's frames take in the pause beside it. This is the longest run of sound in them."""
    inside = sound[(sound >= start) & (sound < end)]
    run = max(np.split(inside, np.flatnonzero(np.diff(inside) > _PAUSE) + 1), key=len)
    return (int(run[0]), int(run[-1]) + 1) if len(run) else (start, end)
