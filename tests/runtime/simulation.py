"""The real router and workers in one process, with a clock and queues that tests control."""

import sys
from collections import deque

import numpy as np

from omni_serve.engines import Setup
from omni_serve.payload import codec
from omni_serve.pipeline import plugins
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.pipeline.routes import Routes
from omni_serve.runtime import messages as m
from omni_serve.runtime.front.router import Router
from omni_serve.runtime.observe.monitor import Monitor
from omni_serve.runtime.stage.worker import Worker
from omni_serve.types.request import Request
from tests import engines_for_tests


class Crash(BaseException):
    pass


def raise_crash():
    raise Crash


class Station:
    def __init__(self, simulation, name, slot):
        self.simulation, self.name, self.slot = simulation, name, slot
        self.state, self.error = "restarting", None
        self.inbox, self.outbox = deque(), deque()
        self.batches = []

    def send(self, message):
        self.inbox.append(message)

    def start(self):
        if self.state != "restarting":
            return
        pipeline = self.simulation.pipeline
        stage = pipeline.stages[self.name]
        self.engine = plugins.load_engine(stage.engine)(Setup(self.name, stage))
        self.engine.crash = raise_crash
        processor = stage.input.processor and plugins.load_processor(stage.input.processor)
        clock = self.simulation.clock
        self.worker = Worker(self.name, pipeline, self.engine, processor, self.write, clock)
        self.state = "ready"
        self.simulation.router.arrived(self)

    def write(self, message):
        if not isinstance(sys.exception(), Crash):  # a real crash runs no `finally` block
            self.outbox.append(message)

    def plan(self):
        if self.state != "ready":
            return []
        while self.inbox:
            self.worker.handle(self.inbox.popleft())
        return self.worker.plan()

    def work(self):
        """One turn of the stage's loop. Returns whether it stepped."""
        if batch := self.plan():
            self.batches.append([self.worker._tasks[c.key].id for c in batch])
            try:
                self.worker.step(batch, 1)
            except Crash:
                self.report()
                self.kill()
        return bool(batch)

    def report(self, most=None):
        for _ in range(len(self.outbox) if most is None else min(most, len(self.outbox))):
            if not isinstance(message := self.outbox.popleft(), m.Pong):
                self.simulation.router.handle(self, message)

    def kill(self, for_good=False):
        if self.state == "ready":
            self.state = "failed" if for_good else "restarting"
            self.error = f"stage {self.name!r} was killed"
            self.inbox.clear()
            self.outbox.clear()
            self.simulation.router.lost(self)


class Caller:
    def __init__(self, simulation, prompt):
        self.router, self.prompt = simulation.router, prompt
        self.unread, self.endings, self.warnings = deque(), [], set()
        self.text, self.audio = "", np.zeros(0, np.float32)

    def deliver(self, output, payload):
        assert not self.endings
        self.unread.append((output, codec.decode(payload)))

    def warn(self, warnings):
        self.warnings.update(warnings)

    def end(self, finish_reason, error):
        self.endings.append(error or finish_reason)

    def read(self):
        while self.unread:
            output, payload = self.unread.popleft()
            self.text += payload.get("text", "")
            self.audio = np.append(self.audio, payload.get("audio", self.audio[:0]))
            self.router.read(self.flight, output)


class Simulation:
    def __init__(self, path, overrides=None, cores=None):
        self.now = 0.0
        self.pipeline = load_pipeline(path, overrides=overrides)
        self.routes = Routes(self.pipeline)
        self.router = Router(self.pipeline, Monitor(list(self.pipeline.stages)), cores, self.clock)
        names = [n for n, stage in self.pipeline.stages.items() for _ in range(stage.replicas)]
        self.stations = [Station(self, name, slot) for slot, name in enumerate(names)]
        for station in self.stations:
            self.router.stations[station.name].append(station)
            station.start()
        self.callers = []

    def clock(self):
        return self.now

    def submit(self, prompt, live=True, outputs=("text", "audio"), branch=None):
        caller = Caller(self, prompt)
        request = Request(id=f"r{len(self.callers)}", live=live)
        payload = codec.encode({"messages": [{"role": "user", "content": prompt}]})
        route = self.routes.route(outputs, branch=branch)
        caller.flight = self.router.submit(request, route, [payload], caller)
        self.callers.append(caller)
        return caller

    def turn(self, readers=None):
        """Every stage takes one step. Returns whether anything happened."""
        busy = False
        for station in self.stations:
            busy |= station.state == "restarting" or bool(station.inbox)
            station.start()
            busy |= station.work()
            station.report()
        for caller in self.callers if readers is None else readers:
            caller.read()
        return busy or any(station.inbox for station in self.stations)

    def settle(self, readers=None):
        for _ in range(20_000):
            if not self.turn(readers):
                return
        raise AssertionError("the pipeline never came to rest")

    def assert_nothing_is_left(self):
        router = self.router
        assert not (router.flights or router._legs or router.admission.waiting)
        assert not any(branch.listeners for branch in router.admission.branches.values())
        assert not any(router._load.values())
        for station in self.stations:
            assert station.state != "ready" or not (station.worker._tasks or station.engine.words)


def assert_whole(caller):
    assert caller.endings == ["stop"], caller.endings
    assert caller.text.split() == caller.prompt.split()
    np.testing.assert_array_equal(caller.audio, engines_for_tests.beeps(caller.prompt))
