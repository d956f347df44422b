"""The real router and workers in one process, with a clock and queues that tests control."""

import sys
from collections import deque

import numpy as np

from omni_serve.engines import Setup
from omni_serve.payload import codec
from omni_serve.pipeline import plugins
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.pipeline.routes import Routes
from omni_serve.runtime.front.router import Router
from omni_serve.runtime.messages import Pong
from omni_serve.runtime.observe.monitor import Monitor
from omni_serve.runtime.stage.worker import Worker
from omni_serve.types.request import Request
from tests import engines_for_tests


class Crash(BaseException):
    pass


def raise_crash():
    raise Crash


class SimulatedReplica:
    def __init__(self, simulation, name, slot):
        self.simulation, self.name, self.slot = simulation, name, slot
        self.state, self.error = "restarting", None
        self.inbox, self.outbox = deque(), deque()
        self.batches = []

    def send(self, message):
        self.inbox.append(message)

    def sleep(self):
        assert self.state == "ready"
        self.state = "asleep"
        self.inbox.clear()
        self.outbox.clear()

    def wake(self):
        assert self.state == "asleep"
        self.state = "waking"

    def start(self):
        if self.state not in ("restarting", "waking"):
            return
        pipeline = self.simulation.pipeline
        stage = pipeline.stages[self.name]
        self.engine = plugins.load_engine(stage.engine)(Setup(self.name, stage))
        self.engine.crash = raise_crash
        processor = stage.input.processor and plugins.load_processor(stage.input.processor)
        clock = self.simulation.clock
        self.worker = Worker(self.name, pipeline, self.engine, processor, self.write, clock)
        self.state = "ready"
        self.simulation.router.on_replica_ready(self)

    def write(self, message):
        if not isinstance(sys.exception(), Crash):  # a real crash runs no `finally` block
            self.outbox.append(message)

    def schedule(self):
        if self.state != "ready":
            return []
        while self.inbox:
            self.worker.handle(self.inbox.popleft())
        return self.worker.schedule()

    def work(self):
        """One turn of the stage's loop. Returns whether it stepped."""
        if batch := self.schedule():
            self.batches.append([self.worker._requests[c.key].id for c in batch])
            try:
                self.worker.step(batch, 1)
            except Crash:
                self.report()
                self.kill()
        return bool(batch)

    def report(self, most=None):
        for _ in range(len(self.outbox) if most is None else min(most, len(self.outbox))):
            if not isinstance(message := self.outbox.popleft(), Pong):
                self.simulation.router.handle(self, message)

    def kill(self, for_good=False):
        if self.state == "ready":
            self.state = "failed" if for_good else "restarting"
            self.error = f"stage {self.name!r} was killed"
            self.inbox.clear()
            self.outbox.clear()
            self.simulation.router.on_replica_lost(self)


class RecordingClient:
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
            self.router.ack_output(self.state, output)


class Simulation:
    def __init__(self, path, overrides=None, cores=None):
        self.now = 0.0
        self.pipeline = load_pipeline(path, overrides=overrides)
        self.routes = Routes(self.pipeline)
        self.router = Router(self.pipeline, Monitor(list(self.pipeline.stages)), cores, self.clock)
        names = [n for n, stage in self.pipeline.stages.items() for _ in range(stage.replicas)]
        self.replicas = [SimulatedReplica(self, name, slot) for slot, name in enumerate(names)]
        for replica in self.replicas:
            self.router.replicas[replica.name].append(replica)
            replica.start()
        self.clients = []

    def clock(self):
        return self.now

    def submit(self, prompt, live=True, outputs=("text", "audio"), branch=None):
        client = RecordingClient(self, prompt)
        request = Request(id=f"r{len(self.clients)}", live=live)
        payload = codec.encode({"messages": [{"role": "user", "content": prompt}]})
        route = self.routes.route(outputs, branch=branch)
        client.state = self.router.submit(request, route, [payload], client)
        self.clients.append(client)
        return client

    def turn(self, readers=None):
        """Every stage takes one step. Returns whether anything happened."""
        busy = False
        for replica in self.replicas:
            busy |= replica.state in ("restarting", "waking") or bool(replica.inbox)
            replica.start()
            busy |= replica.work()
            replica.report()
        for client in self.clients if readers is None else readers:
            client.read()
        return busy or any(replica.inbox for replica in self.replicas)

    def settle(self, readers=None):
        for _ in range(20_000):
            if not self.turn(readers):
                return
        raise AssertionError("the pipeline never came to rest")

    def assert_nothing_is_left(self):
        router = self.router
        assert not (router.requests or router._subrequests or router.admission.waiting)
        assert not any(branch.streams for branch in router.admission.branches.values())
        assert not any(router._num_open.values())
        for replica in self.replicas:
            assert replica.state != "ready" or not (
                replica.worker._requests or replica.engine.words
            )


def assert_whole(client):
    assert client.endings == ["stop"], client.endings
    assert client.text.split() == client.prompt.split()
    np.testing.assert_array_equal(client.audio, engines_for_tests.beeps(client.prompt))
