"""Keeps one stage process alive: starts it, watches it, and restarts it when it dies or hangs."""

import asyncio
import logging

from omni_serve.config.schema import Pipeline
from omni_serve.engines import Abilities
from omni_serve.errors import ConfigError, OmniError, StageError
from omni_serve.pipeline import plugins
from omni_serve.runtime import messages as m
from omni_serve.runtime.front.router import Router
from omni_serve.runtime.launch.launcher import Launcher, Process
from omni_serve.voices.registry import VoiceRegistry

log = logging.getLogger("omni_serve")

ACTIVE_CPU_SECONDS = 0.03
"""Less than this between two checks is the noise of idle threads."""


class Replica:
    def __init__(
        self,
        name: str,
        slot: int,
        pipeline: Pipeline,
        configure: bytes,
        launcher: Launcher,
        router: Router,
    ) -> None:
        self.name, self.slot = name, slot
        self._pipeline, self._launcher, self._router = pipeline, launcher, router
        self._configure = configure
        self.state = "starting"
        self.restarts = 0
        self.error: str | None = None
        self.abilities = Abilities()
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._process: Process | None = None
        self._outbox: list[m.Message] = []
        self._refusal: OmniError | None = None
        self._hang: str | None = None
        self._heard = False
        self._deaths = 0

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def send(self, message: m.Message) -> None:
        """Messages of one turn of the event loop leave together, so arrivals share a batch."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    async def run(self) -> None:
        """Returns only when the replica is given up."""
        while True:
            try:
                cause = await self._live()
            except Exception as error:  # were this task to end, its requests would wait for ever
                log.info("%s: could not be run", self.name, exc_info=error)
                cause = f"could not be run ({type(error).__name__}: {error})"
            self.error = f"stage {self.name!r} {cause}"
            if not self.started.done():
                self.state = "failed"
                self.started.set_exception(self._refusal or StageError(f"{self.error} at start"))
                return
            self._deaths += 1
            limit = self._pipeline.supervision.max_restarts
            self.state = "restarting" if self._deaths <= limit else "failed"
            if self.state == "failed":
                self.error += f", and is given up after {limit} restarts in a row"
                log.error("%s", self.error)
            else:
                log.warning("%s; restarting it", self.error)
            if self._router.lost(self):
                self._deaths = 0  # a request was to blame, and it is gone
            if self.state == "failed":
                return
            await asyncio.sleep(min(0.05 * 3**self._deaths, 10) if self._deaths > 1 else 0)
            self.restarts += 1

    async def _live(self) -> str:
        """Run one process to its end, and say how it ended."""
        deframer = m.Deframer(m.FromStage)
        self._refusal, self._hang, self._outbox = None, None, []

        def receive(data: bytes) -> None:
            self._heard = True
            for message in deframer.feed(data):
                self._handle(message)

        stage = self._pipeline.stages[self.name]
        try:
            process = await self._launcher.start(self.name, stage, self.slot, receive)
        except OSError as error:
            return f"could not be launched: {error}"
        self._process = process
        watchdog = asyncio.create_task(self._watch(process))
        try:
            process.send(self._configure)
            cause = await process.wait()
        finally:
            watchdog.cancel()
            self._process = None
            if self.state == "ready":
                self.state = "restarting"
            await process.close()
        return f"could not start ({self._refusal})" if self._refusal else self._hang or cause

    def _handle(self, message: m.FromStage) -> None:
        if isinstance(message, m.Ready):
            self.abilities, self.state, self.error = message.abilities, "ready", None
            log.info("%s: ready, pid %s", self.name, self.pid)
            if not self.started.done():
                self.started.set_result(None)
            self._router.arrived(self)
        elif isinstance(message, m.Refused):
            self._refusal = message.failure.error()
            if self._process:
                self._process.kill()
        elif not isinstance(message, m.Pong):
            if isinstance(message, m.Stepped):
                self._deaths = 0
            self._router.handle(self, message)

    async def _watch(self, process: Process) -> None:
        """Kill the process if it stops answering and either idles or takes far too long.

        Time is counted in checks, so a front process that was itself suspended blames no one.
        """
        rules = self._pipeline.supervision
        period = min(1.0, rules.hang_seconds / 4, rules.step_seconds / 4)
        silent = idle = up = activity = 0.0
        while True:
            self._heard = False
            ready = self.state == "ready"
            if ready and not silent:
                self.send(m.Ping())
            await asyncio.sleep(period)
            if self._heard:
                silent, idle, up = 0.0, 0.0, up + period
                if up > 60:
                    self._deaths = 0
                continue
            before, activity = activity, await process.activity()
            silent += period
            idle = idle + period if activity - before < ACTIVE_CPU_SECONDS * period else 0.0
            # Loading may take hours, and wait long for a download to begin.
            if self._heard:
                silent = idle = 0.0
            elif idle >= (rules.hang_seconds if ready else max(rules.step_seconds, 600)):
                self._hang = f"hung: it did nothing for {idle:.0f} s"
            elif ready and silent >= rules.step_seconds:
                self._hang = f"hung: one step ran for {silent:.0f} s"
            if self._hang:
                process.kill()
                return

    def _flush(self) -> None:
        if self._process and self._outbox:
            self._process.send(m.frame(self._outbox))
        self._outbox = []


def configuration(name: str, replica: int, pipeline: Pipeline, voices: VoiceRegistry) -> bytes:
    """The first message to each process of one replica."""
    description = pipeline.model_dump(by_alias=True, exclude_unset=True)
    if devices := pipeline.stages[name].replica_devices:
        description["stages"][name]["devices"] = devices[replica]
    voice, level = voices.default_for(name), log.getEffectiveLevel()
    sources = plugins.sources_of(pipeline.stages[name])
    try:
        return m.frame([m.Configure(name, description, voice, level, sources)])
    except (TypeError, OverflowError, UnicodeError) as error:
        raise ConfigError(f"a value of the pipeline cannot be sent to a stage: {error}") from None
