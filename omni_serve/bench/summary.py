"""A run's listeners, as a few figures."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from omni_serve.bench.listeners import Listener


def summarise(listeners: Sequence[Listener]) -> dict[str, Any]:
    """Times and rates are those of the listeners who got a whole reply."""
    ended = [one for one in listeners if one.ended is not None]
    served = [one for one in ended if not one.refused and one.error is None]
    firsts = [one.player.first_audio for one in served if one.player.first_audio is not None]
    gaps = [gap for one in served for gap in one.player.gaps]
    wall = max((one.ended or 0 for one in ended), default=0)
    audio = sum(one.player.seconds for one in served)
    return {
        "listeners": len(listeners),
        "served": len(served),
        "refused": sum(one.refused for one in ended),
        "errors": dict(Counter(one.error for one in ended if one.error is not None)),
        "first_audio_p50": float(np.percentile(firsts, 50)) if firsts else None,
        "first_audio_p90": float(np.percentile(firsts, 90)) if firsts else None,
        "first_audio_max": max(firsts, default=None),
        "stalls": sum(one.player.stalls for one in served),
        "stalled_listeners": sum(one.player.stalls > 0 for one in served),
        "inserted_silence_seconds": sum(gaps),
        "audio_seconds": audio,
        "wall_seconds": wall,
        "audio_per_second": audio / wall if wall else 0.0,
        "tokens_per_second": sum(one.tokens for one in served) / wall if wall else 0.0,
    }
