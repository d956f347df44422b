"""Runs one stage process: starts it, watches it, and restarts it after a death, a hang or sleep."""

import asyncio
import logging
import os
from collections.abc import Callable

from omni_serve.config.schema import Pipeline
from omni_serve.engines import Abilities
from omni_serve.errors import ConfigError, OmniError, StageError
from omni_serve.pipeline import plugins
from omni_serve.runtime import logs
from omni_serve.runtime.front.router import Router
from omni_serve.runtime.launch.launcher import Launcher, StageProcess
from omni_serve.runtime.messages import (
    Configure,
    FromStage,
    MemoryRequest,
    MemoryTurn,
    MessageReader,
    Ping,
    Pong,
    StageMessage,
    StageReady,
    StartFailed,
    StepStats,
    encode_frame,
)
from omni_serve.runtime.redaction import hide_secrets, hide_urls, secret_values
from omni_serve.runtime.request_state import ReplicaStatus

log = logging.getLogger("omni_serve")

MIN_ACTIVE_CPU_SHARE = 0.03
"""A process that uses less of a core than this does nothing: idle threads make that much noise."""
MIN_LOADING_HANG_SECONDS = 600.0
"""A process that is loading may do nothing for this long, since a download may be slow to begin."""
HEALTHY_UPTIME_SECONDS = 60.0
"""After answering for this long, a process's death no longer counts as one of several in a row."""
BACKOFF_SECONDS = 0.05
BACKOFF_FACTOR = 3
MAX_BACKOFF_SECONDS = 10.0
"""The first restart is immediate. The pauses before further ones grow, to spare the machine."""
MEMORY_SAMPLE_SECONDS = 5.0
"""A process's memory is sampled, since a scrape of the metrics cannot wait for a distant node."""


class Replica:
    """One replica of a stage, through all the processes that run it. It is a `ReplicaHandle`."""

    def __init__(
        self,
        name: str,
        slot: int,
        pipeline: Pipeline,
        configure: bytes,
        launcher: Launcher,
        router: Router,
        on_progress: Callable[[], None],
    ) -> None:
        """`on_progress` is called when a process has loaded its weights, is ready, or has ended."""
        self.name = name
        self.slot = slot
        self.state: ReplicaStatus = "starting"
        self.error: str | None = None
        self.restarts = 0
        self.abilities = Abilities()
        self.device: str | None = None
        self.dtype: str | None = None
        self.resident_bytes = 0
        """The memory that its process and that one's children held a moment ago."""
        self.memory_costs: dict[str, int] | None = None
        """What its `MemoryRequest` said, for as long as that awaits its answer."""
        self.loaded = asyncio.Event()
        """It is set once the first process needs no core to load, or has failed."""
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """It is done when the first process is ready, or has that process's error."""

        self._stage = pipeline.stages[name]
        self._supervision = pipeline.supervision
        self._configure = configure
        self._launcher = launcher
        self._router = router
        self._on_progress = on_progress
        self._deaths_in_a_row = 0

        # The current process
        self._process: StageProcess | None = None
        self._outbox: list[StageMessage] = []
        self._start_error: OmniError | None = None
        self._hang_cause: str | None = None
        self._has_answered = False
        self._is_ready = asyncio.Event()
        self._woken: asyncio.Event | None = None
        """It exists from the moment when the process is put to sleep until the next one starts."""

    @property
    def pid(self) -> int | None:
        if self._process is None:
            return None
        return self._process.pid

    def health(self) -> dict[str, int | str | None]:
        """The replica's entry in `GET /health`."""
        entry: dict[str, int | str | None] = {
            "pid": self.pid,
            "state": self.state,
            "restarts": self.restarts,
            "device": self.device,
            "dtype": self.dtype,
        }
        if self.error:
            entry["error"] = self.error
        return entry

    def send(self, message: StageMessage) -> None:
        """Queue a message. Those of one turn of the event loop leave together, so that requests
        which arrive together share a batch."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    def sleep(self) -> None:
        assert self._process is not None
        log.info("%s: going to sleep", self.name)
        self.state = "asleep"
        self._woken = asyncio.Event()
        self._process.kill()

    def wake(self) -> None:
        assert self._woken is not None
        log.info("%s: waking", self.name)
        self.state = "waking"
        self._woken.set()

    def take_memory_turn(self, costs: dict[str, int]) -> None:
        self.memory_costs = None
        self.send(MemoryTurn(costs))

    def _flush(self) -> None:
        if self._process and self._outbox:
            self._process.send(encode_frame(self._outbox))
        self._outbox = []

    async def run(self) -> None:
        """Run one process after another. This returns only when the replica is given up."""
        while True:
            try:
                cause = await self._run_process()
            except Exception as error:  # If this task ended, its requests would wait for ever.
                log.info("%s: could not be run", self.name, exc_info=error)
                cause = f"could not be run ({type(error).__name__}: {error})"
            if self._woken is not None:
                await self._woken.wait()
                self._woken = None
                continue

            problem = f"stage {self.name!r} {cause}"
            if not self.started.done():
                self._set_down("failed", problem)
                self.started.set_exception(self._start_error or StageError(f"{problem} at start"))
                return

            self._deaths_in_a_row += 1
            limit = self._supervision.max_restarts
            if self._deaths_in_a_row > limit:
                problem += f", and is given up after {limit} restarts in a row"
                log.error("%s", problem)
                self._set_down("failed", problem)
                self._router.on_replica_lost(self)
                return
            log.warning("%s; restarting it", problem)
            self._set_down("restarting", problem)
            request_was_to_blame = self._router.on_replica_lost(self)
            if request_was_to_blame:
                # That request is gone, so the stage starts with a clean slate.
                self._deaths_in_a_row = 0
            await asyncio.sleep(self._backoff_seconds())
            self.restarts += 1

    def _set_down(self, state: ReplicaStatus, problem: str) -> None:
        """Record why the replica is down. Anyone can read that in `/health`, so it is redacted."""
        self.state = state
        self.error = hide_urls(hide_secrets(problem, secret_values(self._stage, os.environ)))
        self._report_progress()

    def _report_progress(self) -> None:
        self.loaded.set()
        self._on_progress()

    def _backoff_seconds(self) -> float:
        if self._deaths_in_a_row <= 1:
            return 0.0
        return min(BACKOFF_SECONDS * BACKOFF_FACTOR**self._deaths_in_a_row, MAX_BACKOFF_SECONDS)

    async def _run_process(self) -> str:
        """Run one process to its end, and return how it ended, as in "was killed by SIGKILL"."""
        decoder = MessageReader(FromStage)
        self._start_error = None
        self._hang_cause = None
        self._outbox = []
        self._is_ready = asyncio.Event()

        def on_data(data: bytes) -> None:
            self._has_answered = True
            for message in decoder.feed(data):
                self._handle(message)

        try:
            process = await self._launcher.start(self.name, self._stage, self.slot, on_data)
        except OSError as error:
            return f"could not be launched: {error}"
        self._process = process
        watchdog = asyncio.create_task(self._watch(process))
        sampler = asyncio.create_task(self._sample_memory(process))
        try:
            process.send(self._configure)
            exit_cause = await process.wait()
        finally:
            watchdog.cancel()
            sampler.cancel()
            self.resident_bytes = 0
            self._process = None
            self.memory_costs = None
            if self.state == "ready":
                self.state = "restarting"
            await process.close()
        if self._start_error:
            return f"could not start ({self._start_error})"
        return self._hang_cause or exit_cause

    def _handle(self, message: FromStage) -> None:
        if isinstance(message, StageReady):
            self._set_ready(message)
        elif isinstance(message, MemoryRequest):
            self.memory_costs = message.costs
            self._report_progress()
        elif isinstance(message, StartFailed):
            self._start_error = message.error.to_exception()
            if self._process:
                self._process.kill()
        elif not isinstance(message, Pong):
            if isinstance(message, StepStats):
                self._deaths_in_a_row = 0
            self._router.handle(self, message)

    def _set_ready(self, message: StageReady) -> None:
        self.abilities = message.abilities
        self.device = message.device
        self.dtype = message.dtype
        self.state = "ready"
        self.error = None
        self._is_ready.set()
        details = [f"pid {self.pid}"]
        if self.device:
            details.append(f"on {self.device}")
        if self.dtype:
            details.append(f"in {self.dtype}")
        log.info("%s: ready, %s", self.name, ", ".join(details))
        if not self.started.done():
            self.started.set_result(None)
        self._router.on_replica_ready(self)
        self._report_progress()

    async def _sample_memory(self, process: StageProcess) -> None:
        await self._is_ready.wait()
        while True:
            self.resident_bytes = await process.resident_bytes()
            await asyncio.sleep(MEMORY_SAMPLE_SECONDS)

    async def _watch(self, process: StageProcess) -> None:
        """Kill the process if it stops answering, and either does nothing or takes far too long.

        Time is counted in checks, so a front process that was itself suspended blames no stage.
        """
        rules = self._supervision
        period = min(1.0, rules.hang_seconds / 4, rules.step_seconds / 4)
        silent_seconds = 0.0
        idle_seconds = 0.0
        uptime = 0.0
        activity = 0.0
        while True:
            self._has_answered = False
            is_ready = self.state == "ready"
            if is_ready and not silent_seconds:
                self.send(Ping())
            await asyncio.sleep(period)
            if self.memory_costs is not None:  # It waits for others, who may download for hours.
                continue
            if self._has_answered:
                silent_seconds = 0.0
                idle_seconds = 0.0
                uptime += period
                if uptime > HEALTHY_UPTIME_SECONDS:
                    self._deaths_in_a_row = 0
                continue

            previous_activity = activity
            activity = await process.activity()
            if self._has_answered:  # It answered while its activity was being read.
                silent_seconds = 0.0
                idle_seconds = 0.0
                continue
            silent_seconds += period
            if activity - previous_activity < MIN_ACTIVE_CPU_SHARE * period:
                idle_seconds += period
            else:
                idle_seconds = 0.0

            # Loading may take hours, so only a process that does nothing is killed during it.
            idle_limit = rules.hang_seconds
            if not is_ready:
                idle_limit = max(rules.step_seconds, MIN_LOADING_HANG_SECONDS)
            if idle_seconds >= idle_limit:
                self._hang_cause = f"hung: it did nothing for {idle_seconds:.0f} s"
            elif is_ready and silent_seconds >= rules.step_seconds:
                self._hang_cause = f"hung: one step ran for {silent_seconds:.0f} s"
            if self._hang_cause:
                process.kill()
                return


def configure_frame(pipeline: Pipeline, name: str, replica_index: int, voice: str | None) -> bytes:
    """Encode the `Configure` message for every process of one replica of the stage `name`."""
    stage = pipeline.stages[name]
    # Unset keys must stay unset: the remote engine, for one, sends only those that were set.
    keys = pipeline.model_dump(by_alias=True, exclude_unset=True)
    if stage.replica_devices:
        keys["stages"][name]["devices"] = stage.replica_devices[replica_index]
    message = Configure(
        name=name,
        pipeline=keys,
        voice=voice,
        log_level=log.getEffectiveLevel(),
        log_timestamps=logs.has_timestamps(),
        sources=plugins.sources_of(stage),
    )
    try:
        return encode_frame([message])
    except (TypeError, OverflowError, UnicodeError) as error:
        raise ConfigError(f"a value of the pipeline cannot be sent to a stage: {error}") from None
