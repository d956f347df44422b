"""Decides when each stage on a GPU sizes its KV cache.

A cache takes the memory that all the stages' weights leave free. So a stage that has loaded its
weights waits until no other is still loading, and those that wait then go on one at a time.
"""

from collections.abc import Sequence
from typing import Protocol

from omni_serve.runtime.request_state import ReplicaStatus


class MemoryUser(Protocol):
    """What the turns need of a `Replica`."""

    state: ReplicaStatus
    memory_costs: dict[str, int] | None
    """While it waits for its turn: the bytes that a position of its cache takes on each GPU."""

    def take_memory_turn(self, costs: dict[str, int]) -> None: ...


def give_next_turn(replicas: Sequence[MemoryUser]) -> None:
    """Let one replica go on, if its turn has come. Call it whenever one has moved on or ended."""
    waiting = {}
    for replica in replicas:
        if replica.memory_costs is not None:
            waiting[replica] = replica.memory_costs
        elif replica.state in ("starting", "waking", "restarting"):
            return
    if not waiting:
        return
    first = next(iter(waiting))
    # Dividing the free memory by these sums gives every cache on a GPU as many positions.
    totals = {gpu: sum(costs.get(gpu, 0) for costs in waiting.values()) for gpu in waiting[first]}
    first.take_memory_turn(totals)
