"""Finds when each token is said, from the decoder's cross-attention. All times are in frames."""

from collections.abc import Sequence

import numpy as np

from omni_serve.models.whisper.pauses import split_at_gaps

_MEDIAN_FILTER_WIDTH = 7
_MAX_GAP_IN_WORD = 8


def alignment_matrix(
    cross_attention: Sequence[np.ndarray], num_tokens: int, num_frames: int
) -> np.ndarray:
    """Returns [tokens, frames]: how much each frame belongs to each of the last `num_tokens`.

    `cross_attention` has the scores of each alignment head.
    """
    total = np.zeros((num_tokens, num_frames), np.float32)
    for head_scores in cross_attention:
        scores = head_scores[-num_tokens:, :num_frames]
        weights = np.exp(scores - scores.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        total += median_filter((weights - weights.mean(0)) / (weights.std(0, ddof=1) + 1e-9))
    return total / len(cross_attention)


def median_filter(rows: np.ndarray) -> np.ndarray:
    """Replaces each value with the median of those around it in its row."""
    reach = _MEDIAN_FILTER_WIDTH // 2
    padded = np.pad(rows, [(0, 0), (reach, reach)], "edge")
    shifted = [padded[:, shift : shift + rows.shape[1]] for shift in range(_MEDIAN_FILTER_WIDTH)]
    # np.median sorts each few values alone, which is slow. Here each round drops the largest of
    # the values that are left, for all places at once.
    for _ in range(reach):
        largest = shifted.pop()
        for index, values in enumerate(shifted):
            shifted[index] = np.minimum(values, largest)
            largest = np.maximum(values, largest)
    return np.maximum.reduce(shifted)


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
