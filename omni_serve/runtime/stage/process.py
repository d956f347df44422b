"""A stage's process: `python -m omni_serve.runtime.stage`. It loads an engine and runs a Worker."""

import argparse
import contextlib
import fcntl
import gc
import logging
import math
import os
import select
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator

from omni_serve.config.schema import Pipeline
from omni_serve.engines import Engine, Setup
from omni_serve.errors import OmniError
from omni_serve.loading.memory import release_freed_memory
from omni_serve.pipeline import plugins
from omni_serve.runtime import messages as m
from omni_serve.runtime.cores import Board
from omni_serve.runtime.scheduler import hands_over
from omni_serve.runtime.stage.worker import Worker

log = logging.getLogger("omni_serve.stage")

RECHECK_SECONDS = 0.002
"""How often a stage with work asks again while more urgent stages hold every core."""
YIELD_SECONDS = 0.5
"""The longest that it waits so: a stage that hangs must not hold the others."""
HANDOVER_SECONDS = 0.025
"""What a chunk may take to reach the next stage."""
BACKLOG_SECONDS = 0.05
"""How long it waits for the rest of a message. A socket holds little, so the front has more to
write; stepping between pieces would leave a listener's input queued behind other requests'."""


class Channel:
    """The socket to the front process, and a pipe through which other threads end a wait."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.set_inheritable(False)
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self._poll = select.poll()
        for source in (fd, self._woken):
            self._poll.register(source, select.POLLIN)
        self._deframer = m.Deframer(m.ToStage)
        self._inbox: deque[m.ToStage] = deque()
        self._has_newcomer = False
        self._outbox: list[m.Message] = []

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # a full pipe wakes the loop just as well
            os.write(self._waker, b".")

    def send(self, message: m.Message) -> None:
        self._outbox.append(message)
        if isinstance(message, m.Working):
            self.flush()

    def flush(self) -> None:
        if self._outbox:
            self._socket.sendall(m.frame(self._outbox))
            self._outbox.clear()

    def receive(self, timeout: float | None) -> Iterator[m.ToStage]:
        self.flush()
        self._read(0 if self._inbox else timeout)
        self._has_newcomer = False
        while self._inbox:
            yield self._inbox.popleft()

    def has_newcomer(self) -> bool:
        """Whether a live request has arrived during this step."""
        self._read(0)
        return self._has_newcomer

    def _read(self, timeout: float | None) -> None:
        while events := self._poll.poll(None if timeout is None else timeout * 1000):
            for source, _ in events:
                if source == self._woken:
                    os.read(source, 4096)
                elif data := self._socket.recv(1 << 18):
                    for message in self._deframer.feed(data):
                        self._inbox.append(message)
                        self._has_newcomer |= isinstance(message, m.Open) and message.request.live
                else:
                    raise ConnectionResetError
            timeout = BACKLOG_SECONDS if self._deframer.mid_frame else 0


def die_with_front(lifeline: int) -> None:
    """Kill this process and its children when the front process's end of the pipe closes."""
    if sys.platform == "linux":
        # The kernel sends the signal, so it works while an engine hangs holding the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def load(channel: Channel, cores: int) -> tuple[Worker, Pipeline, int, str] | None:
    configure = None
    while not isinstance(configure, m.Configure):
        configure = next(channel.receive(None), None)
    logging.basicConfig(format="%(asctime)s.%(msecs)03d %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("omni_serve").setLevel(configure.log_level)
    name, pipeline = configure.name, Pipeline.model_validate(configure.pipeline)
    stage = pipeline.stages[name]
    threads = stage.threads or cores
    try:
        calls = channel.wake, channel.has_newcomer
        followers = tuple(s for s in pipeline.stages.values() if s.input.source == name)
        setup = Setup(name, stage, threads, configure.voice, pipeline.limits, *calls, followers)
        plugins.SOURCES.update(configure.sources)
        engine = plugins.load_engine(stage.engine)(setup)
        processor = plugins.load_processor(stage.input.processor) if stage.input.processor else None
        worker = Worker(name, pipeline, engine, processor, channel.send)
    except Exception as error:
        level = logging.INFO if isinstance(error, OmniError) else logging.ERROR
        log.log(level, "%s: could not start", name, exc_info=error)
        channel.send(m.Refused(m.Failure.of(name, error)))
        channel.flush()
        return None
    sys.setswitchinterval(0.001)  # so that a step waits little for an engine's other threads
    release_freed_memory()
    gc.freeze()  # or a full collection would walk the model's objects in the middle of a reply
    channel.send(m.Ready(engine.abilities))
    return worker, pipeline, stage.threads or 0, device_of(engine, stage.devices)


def device_of(engine: Engine, devices: str) -> str:
    """What the stage contends for: "cpu", or its first GPU, the same for all that share it."""
    device = engine.device or devices
    if device == "auto":
        torch = sys.modules.get("torch")
        on_gpu = torch is not None and torch.cuda.is_initialized()
        device = str(torch.cuda.current_device()) if torch and on_gpu else "cpu"
    first = device.partition(",")[0].removeprefix("cuda").removeprefix(":") or "0"
    if not first.isdecimal():
        return first
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[int(first) :]
    return f"cuda:{next(iter(visible), '').strip() or first}"


def serve(channel: Channel, board: Board, slot: int, cores: int) -> None:
    if (loaded := load(channel, cores)) is None:
        return
    worker, pipeline, fixed_threads, device = loaded
    timeout: float | None = None
    free_at, served = time.monotonic(), math.inf
    while True:
        for message in channel.receive(timeout):
            worker.handle(message)
        now = time.monotonic()
        if timeout is None:
            free_at, served = now, math.inf
        if not (batch := worker.plan()):
            board.release(slot)
            timeout = None
            continue
        share = board.claim(slot, batch[0].slack, device)
        patience = HANDOVER_SECONDS if hands_over(served, batch[0].slack) else 0
        if pipeline.scheduler != "fifo" and now - free_at < (patience if share else YIELD_SECONDS):
            timeout = RECHECK_SECONDS
            continue
        channel.flush()
        worker.step(batch, fixed_threads or max(1, share))
        timeout, free_at, served = 0, time.monotonic(), batch[0].slack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="shown in process lists")
    for number in ("socket", "lifeline", "board", "slot", "cores"):
        parser.add_argument(f"--{number}", type=int, required=True)
    parser.add_argument("--path", action="append", default=[], help="more places to import from")
    args = parser.parse_args()
    die_with_front(args.lifeline)
    sys.path += [path for path in args.path if path not in sys.path]
    with contextlib.suppress(ConnectionResetError, BrokenPipeError):  # the front has closed
        serve(Channel(args.socket), Board(args.board, args.cores), args.slot, args.cores)
