"""Reduces the clients of one run to the figures that `omni-serve bench` prints and saves."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from omni_serve.bench.clients import SimulatedClient

RunFigures = dict[str, Any]
"""One run's figures, as `--json` saves them."""


def summarise(clients: Sequence[SimulatedClient]) -> RunFigures:
    """Returns a run's figures. Times and rates count only the clients that got a whole reply."""
    ended = [client for client in clients if client.ended is not None]
    served = [client for client in ended if not client.refused and client.error is None]
    players = [client.player for client in served]
    latencies = [player.first_audio for player in players if player.first_audio is not None]
    wall_seconds = max((client.ended or 0 for client in ended), default=0)
    audio_seconds = sum(player.seconds for player in players)
    num_tokens = sum(client.tokens for client in served)
    return {
        "listeners": len(clients),
        "served": len(served),
        "refused": sum(client.refused for client in ended),
        "errors": dict(Counter(client.error for client in ended if client.error is not None)),
        "first_audio_p50": _percentile(latencies, 50),
        "first_audio_p90": _percentile(latencies, 90),
        "first_audio_max": max(latencies, default=None),
        "stalls": sum(player.stalls for player in players),
        "stalled_listeners": sum(player.stalls > 0 for player in players),
        "inserted_silence_seconds": sum(gap for player in players for gap in player.gaps),
        "audio_seconds": audio_seconds,
        "wall_seconds": wall_seconds,
        "audio_per_second": _rate(audio_seconds, wall_seconds),
        "tokens_per_second": _rate(num_tokens, wall_seconds),
    }


def _percentile(values: list[float], percent: int) -> float | None:
    if not values:
        return None
    return float(np.percentile(values, percent))


def _rate(amount: float, seconds: float) -> float:
    if not seconds:
        return 0.0
    return amount / seconds
