"""Finds when each token is said, from the decoder's cross-attention. All times are in frames."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from omni_serve.models.whisper.pauses import split_at_gaps

_MEDIAN_FILTER_WIDTH = 7
_MAX_GAP_IN_WORD = 8


def alignment_matrix(
    cross_attention: Sequence[torch.Tensor], num_tokens: int, num_frames: int
) -> np.ndarray:
    """Returns [tokens, frames]: how much each frame belongs to each of the last `num_tokens`.

    `cross_attention` has the scores of each alignment head.
    """
    scores = torch.stack(list(cross_attention))[:, -num_tokens:, :num_frames]
    weights = scores.float().cpu().softmax(-1)
    weights = (weights - weights.mean(1, keepdim=True)) / (weights.std(1, keepdim=True) + 1e-9)
    reach = _MEDIAN_FILTER_WIDTH // 2
    padded = F.pad(weights, (reach, reach), "replicate")
    filtered = padded.unfold(-1, _MEDIAN_FILTER_WIDTH, 1).median(-1).values
    return filtered.mean(0).numpy()


def token_starts(matrix: np.ndarray) -> list[int]:
    """Returns the frame at which each token begins, on the best path through an alignment matrix.

    This is dynamic time warping, a token at a time. Every frame goes to exactly one token.
    """
    cumulative = np.pad(matrix.cumsum(1, dtype=np.float64), ((0, 0), (1, 0)))
    best_until = cumulative[0]
    start_scores = []
    for token_sums in cumulative[1:]:
        scores = best_until - token_sums
        start_scores.append(scores)
        best_until = token_sums + np.maximum.accumulate(scores)

    starts = []
    end = matrix.shape[1]
    for scores in reversed(start_scores):
        end = int(scores[: end + 1].argmax())
        starts.append(end)
    return [0, *reversed(starts)]


def trim_to_sound(start: int, end: int, sound_frames: np.ndarray) -> tuple[int, int]:
    """Returns the longest run of sound in a word's frames, which include the pause beside it."""
    inside = sound_frames[(sound_frames >= start) & (sound_frames < end)]
    longest = max(split_at_gaps(inside, _MAX_GAP_IN_WORD), key=len)
    if len(longest) == 0:
        return start, end
    return int(longest[0]), int(longest[-1]) + 1
