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
from omni_serve.runtime.front.replica import Replica, configuration
from omni_serve.runtime.front.router import Router
from omni_serve.runtime.launch.cluster import RayLauncher
from omni_serve.runtime.launch.launcher import Launcher
from omni_serve.runtime.launch.local import LocalLauncher
from omni_serve.runtime.observe.monitor import Monitor
from omni_serve.voices.registry import VoiceRegistry

log = logging.getLogger("omni_serve")


def _launcher(pipeline: Pipeline, slots: int) -> Launcher:
    if pipeline.launcher == "ray":
        return RayLauncher(pipeline)
    if pipeline.ray_address or any(stage.resources for stage in pipeline.stages.values()):
        notice = "resources and ray_address take effect only with launcher: ray"
        log.warning(notice)
    return LocalLauncher(slots)


class Orchestrator:
    def __init__(
        self,
        pipeline: Pipeline,
        stages: Collection[str],
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        """It runs only `stages`."""
        self.replicas: dict[str, list[Replica]] = {n: [] for n in pipeline.stages if n in stages}
        names = [name for name in self.replicas for _ in range(pipeline.stages[name].replicas)]
        self._branches = Routes(pipeline).branches
        self._launcher = _launcher(pipeline, len(names))
        self.monitor = Monitor(list(self.replicas), trace)
        self.router = Router(pipeline, self.monitor, self._launcher.cores)
        voices = VoiceRegistry(pipeline, self._branches)
        for slot, name in enumerate(names):
            configure = configuration(name, len(self.replicas[name]), pipeline, voices)
            replica = Replica(name, slot, pipeline, configure, self._launcher, self.router)
            self.replicas[name].append(replica)
            self.router.stations[name].append(replica)
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, optional: Collection[str] = ()) -> None:
        """Start the processes, and raise the first error of a stage that is not `optional`.

        They load one a core at a time. Early stages tend to be the slow ones, and sharing a core
        would only delay them.
        """
        await self._launcher.open()
        replicas = [replica for group in self.replicas.values() for replica in group]
        waiting = iter(replicas)

        async def load() -> None:
            for replica in waiting:
                self._tasks.append(asyncio.create_task(replica.run()))
                try:
                    await replica.started
                except OmniError as error:
                    if replica.name not in optional:
                        raise
                    log.error("%s. The other branches serve without it", error)

        loaders = [asyncio.create_task(load()) for _ in replicas[: self._launcher.cores]]
        try:
            await asyncio.gather(*loaders)
        finally:
            for loader in loaders:
                loader.cancel()
        self._tasks.append(asyncio.create_task(self._tick()))

    async def close(self) -> None:
        for flight in reversed(list(self.router.flights.values())):
            self.router.end(flight, error=Unavailable("the pipeline was stopped"))
        for task in self._tasks:
            task.cancel()
        outcomes = await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._launcher.close()
        self.monitor.close()
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome

    @contextmanager
    def rehearsal(self) -> Iterator[Admission]:
        """Requests made within it are measured, and leave no mark in the metrics or the trace."""
        self.router.monitor, self.router.admission.rehearsing = Monitor(list(self.replicas)), True
        try:
            yield self.router.admission
        finally:
            self.router.monitor, self.router.admission.rehearsing = self.monitor, False

    def abilities(self) -> dict[str, Abilities]:
        return {name: group[0].abilities for name, group in self.replicas.items()}

    def health(self) -> dict[str, Any]:
        def describe(replica: Replica) -> dict[str, Any]:
            error = {"error": replica.error} if replica.error else {}
            return {
                "pid": replica.pid,
                "state": replica.state,
                "restarts": replica.restarts,
            } | error

        states = {name: {r.state for r in group} for name, group in self.replicas.items()}
        down = {name for name in states if "ready" not in states[name]}
        broken = [branch for branch in self._branches if down & branch.own]
        if not down:
            status = "ok"
        elif broken != self._branches and not down.difference(*(b.own for b in broken)):
            status = "degraded"
        else:
            status = "failed" if {"failed"} in states.values() else "starting"
        stages = [
            {"name": name, "replicas": [describe(replica) for replica in group]}
            for name, group in self.replicas.items()
        ]
        return {"status": status, "stages": stages}

    def metrics(self) -> bytes:
        monitor, flights = self.monitor, self.router.flights.values()
        monitor.in_flight.set(len(flights))
        capacities = {b.name: self.router.admission.capacity(b.name) for b in self._branches}
        for name, capacity in capacities.items():
            monitor.branch_capacity.labels(name).set(capacity)
        monitor.capacity.set(max(capacities.values(), default=0))
        for name, group in self.replicas.items():
            held = sum(leg.station in group for flight in flights for leg in flight.legs)
            monitor.held.labels(name).set(held)
            monitor.restarts.labels(name).set(sum(replica.restarts for replica in group))
            if not held:
                monitor.depth.labels(name).set(0)
        return generate_latest(monitor.registry)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            self.router.tick()
