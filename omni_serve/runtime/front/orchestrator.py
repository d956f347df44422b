"""A running pipeline: its replicas, the router between them, and their start and stop."""

import asyncio
import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import generate_latest

from omni_serve.config.schema import Pipeline
from omni_serve.engines import Abilities
from omni_serve.errors import OmniError, Unavailable
from omni_serve.pipeline.routes import Routes
from omni_serve.runtime.front.admission import Admission
from omni_serve.runtime.front.memory import give_next_turn
from omni_serve.runtime.front.replica import Replica, configure_frame
from omni_serve.runtime.front.router import Router
from omni_serve.runtime.launch.cluster import RayLauncher
from omni_serve.runtime.launch.launcher import Launcher
from omni_serve.runtime.launch.local import LocalLauncher
from omni_serve.runtime.launch.spawn import discard_spares
from omni_serve.runtime.observe.monitor import Monitor
from omni_serve.runtime.request_state import HEALTHY_STATES
from omni_serve.version import VERSION
from omni_serve.voices.registry import VoiceRegistry

log = logging.getLogger("omni_serve")

TICK_SECONDS = 0.25
"""How often the router checks its time limits. It is within admission's `WAIT_MARGIN_SECONDS`."""


class Orchestrator:
    """Runs the given `stages` of a pipeline, and reports their health and metrics."""

    def __init__(
        self,
        pipeline: Pipeline,
        stages: Collection[str],
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        names = [name for name in pipeline.stages if name in stages]
        num_slots = sum(pipeline.stages[name].replicas for name in names)
        self._branches = Routes(pipeline).branches
        self._launcher = _choose_launcher(pipeline, num_slots)
        self._tasks: list[asyncio.Task[None]] = []
        self.monitor = Monitor(names, trace)
        self.router = Router(pipeline, self.monitor, self._launcher.cores)

        self.replicas: dict[str, list[Replica]] = {name: [] for name in names}
        voices = VoiceRegistry(pipeline, self._branches)
        slot = 0
        for name in names:
            for index in range(pipeline.stages[name].replicas):
                configure = configure_frame(pipeline, name, index, voices.default_for(name))
                replica = Replica(
                    name,
                    slot,
                    pipeline,
                    configure,
                    self._launcher,
                    self.router,
                    self._give_memory_turn,
                )
                self.replicas[name].append(replica)
                self.router.replicas[name].append(replica)
                slot += 1

    async def start(self, optional: Collection[str] = ()) -> None:
        """Start the processes, and raise the first error of a stage that is not `optional`.

        No more load at once than there are cores. Early stages tend to be the slowest to load, and
        sharing a core would only delay them.
        """
        await self._launcher.open()
        replicas = self._all_replicas()
        not_started = iter(replicas)

        async def load_one_by_one() -> None:
            for replica in not_started:
                self._tasks.append(asyncio.create_task(replica.run()))
                await replica.loaded.wait()
                if replica.state == "failed" and replica.name not in optional:
                    return

        async def wait_until_ready(replica: Replica) -> None:
            try:
                await replica.started
            except OmniError as error:
                if replica.name not in optional:
                    raise
                log.error("%s. The other branches serve without it", error)

        num_loaders = min(len(replicas), self._launcher.cores or len(replicas))
        tasks = [asyncio.create_task(load_one_by_one()) for _ in range(num_loaders)]
        tasks += [asyncio.create_task(wait_until_ready(replica)) for replica in replicas]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            discard_spares()
        self._tasks.append(asyncio.create_task(self._tick_forever()))

    def _all_replicas(self) -> list[Replica]:
        return [replica for group in self.replicas.values() for replica in group]

    def _give_memory_turn(self) -> None:
        replicas = self._all_replicas()
        if any(replica.memory_costs is not None for replica in replicas):
            # The cache that is about to be sized would take the memory that sleepers return to.
            for replica in replicas:
                if replica.state == "asleep" and replica.device not in (None, "cpu"):
                    replica.wake()
        give_next_turn(replicas)

    async def close(self) -> None:
        """Fail the running requests and end every process."""
        # The newest go first, or each end would admit a waiting request only to fail it.
        for state in reversed(list(self.router.requests.values())):
            self.router.end(state, error=Unavailable("the pipeline was stopped"))
        for task in self._tasks:
            task.cancel()
        outcomes = await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._launcher.close()
        self.monitor.close()
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome

    @contextmanager
    def warming_up(self) -> Iterator[Admission]:
        """Requests within this block are measured, and appear in no metric and no trace."""
        admission = self.router.admission
        self.router.monitor = Monitor(list(self.replicas))
        admission.warming_up = True
        try:
            yield admission
        finally:
            self.router.monitor = self.monitor
            admission.warming_up = False

    def abilities(self) -> dict[str, Abilities]:
        """What each running stage's engine offers, by the stage's name."""
        return {name: group[0].abilities for name, group in self.replicas.items()}

    def health(self) -> dict[str, Any]:
        """The body of `GET /health`, which needs no API key."""
        stages = []
        for name, group in self.replicas.items():
            stages.append({"name": name, "replicas": [replica.health() for replica in group]})
        return {"status": self._status(), "version": VERSION, "stages": stages}

    def _status(self) -> str:
        states = {}
        for name, group in self.replicas.items():
            states[name] = {replica.state for replica in group}
        down = {name for name in states if states[name].isdisjoint(HEALTHY_STATES)}
        if not down:
            return "ok"

        broken = [branch for branch in self._branches if down & branch.exclusive_stages]
        shared_stages_down = down.difference(*(branch.exclusive_stages for branch in broken))
        if broken != self._branches and not shared_stages_down:
            return "degraded"
        if {"failed"} in states.values():
            return "failed"
        return "starting"

    def metrics(self) -> bytes:
        """Bring the gauges up to date, and return all metrics in Prometheus's text format."""
        monitor = self.monitor
        monitor.in_flight.set(len(self.router.requests))
        max_capacity = 0
        for branch in self._branches:
            capacity = self.router.admission.capacity(branch.name)
            monitor.branch_capacity.labels(branch.name).set(capacity)
            max_capacity = max(max_capacity, capacity)
        monitor.capacity.set(max_capacity)

        for name, group in self.replicas.items():
            num_open = sum(self.router.num_open(replica) for replica in group)
            monitor.open_requests.labels(name).set(num_open)
            monitor.restarts.labels(name).set(sum(replica.restarts for replica in group))
            monitor.memory.labels(name).set(sum(replica.resident_bytes for replica in group))
            if not num_open:  # Only a step reports the depth, and an idle stage takes none.
                monitor.queue_depth.labels(name).set(0)
        return generate_latest(monitor.registry)

    async def _tick_forever(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.router.tick()


def _choose_launcher(pipeline: Pipeline, num_slots: int) -> Launcher:
    if pipeline.launcher == "ray":
        return RayLauncher(pipeline)
    if pipeline.ray_address or any(stage.resources for stage in pipeline.stages.values()):
        log.warning("resources and ray_address take effect only with launcher: ray")
    return LocalLauncher(num_slots)
