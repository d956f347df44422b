"""A stage's process: `python -m omni_serve.runtime.stage`. It loads an engine and runs a Worker."""

import argparse
import contextlib
import fcntl
import gc
import importlib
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

from omni_serve.config.schema import Pipeline, Stage
from omni_serve.engines import Engine, Setup
from omni_serve.engines.processor import declaration_of
from omni_serve.errors import OmniError
from omni_serve.loading.memory import release_freed_memory
from omni_serve.pipeline import plugins
from omni_serve.runtime.cores import SlackTable
from omni_serve.runtime.imports import without_garbage_collection
from omni_serve.runtime.launch.spawn import SLOT_MESSAGE
from omni_serve.runtime.logs import capture_library_logs, configure_logging
from omni_serve.runtime.messages import (
    Configure,
    MemoryRequest,
    MemoryTurn,
    MessageReader,
    OpenRequest,
    RunningIsolated,
    SerializedError,
    StageMessage,
    StageReady,
    StartFailed,
    ToStage,
    encode_frame,
)
from omni_serve.runtime.redaction import secret_values
from omni_serve.runtime.scheduler import is_handover
from omni_serve.runtime.stage.worker import Worker

log = logging.getLogger("omni_serve.stage")

RECHECK_SECONDS = 0.002
"""How often a stage with work looks at the slack table while more urgent stages hold every core."""
MAX_YIELD_SECONDS = 0.5
"""The longest that a stage waits for a core, so that one which hangs cannot hold up the others."""
HANDOVER_SECONDS = 0.025
"""After a stage sends a new stream's first chunk and is well ahead, it pauses for this long, so
that the chunk can reach the next stage and that stage can claim the cores."""
PARTIAL_FRAME_SECONDS = 0.05
"""How long a stage waits for the rest of a frame. A socket holds little, so the front has more to
write, and stepping between the pieces would leave a stream's input behind other requests'."""
GIL_SWITCH_SECONDS = 0.001
"""A fifth of Python's default, so that a step waits little for an engine's other threads."""
READ_BYTES = 1 << 18
"""About what a socket's buffer holds, so that one read empties it."""


class Channel:
    """The socket to the front process, and a pipe through which other threads end a wait on it."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.set_inheritable(False)
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)
        self._poll.register(self._wake_reader, select.POLLIN)
        self._decoder = MessageReader(ToStage)
        self._inbox: deque[ToStage] = deque()
        self._outbox: list[StageMessage] = []
        self._has_new_live_request = False

    def receive_slot(self) -> tuple[int, int, int]:
        """Wait for the first bytes: this process's slot, the cores, and the slack table's fd."""
        message, fds, _, _ = socket.recv_fds(self._socket, SLOT_MESSAGE.size, 1)
        if not message:
            raise ConnectionResetError
        slot, cores = SLOT_MESSAGE.unpack(message)
        return slot, cores, fds[0]

    def wake(self) -> None:
        """End the wait in `receive`. Any thread may call this."""
        with contextlib.suppress(BlockingIOError):  # A full pipe wakes the loop just as well.
            os.write(self._wake_writer, b".")

    def send(self, message: StageMessage) -> None:
        """Queue a message until the next `flush` or `receive`."""
        self._outbox.append(message)
        if isinstance(message, RunningIsolated):  # It must arrive even if the process now crashes.
            self.flush()

    def flush(self) -> None:
        if self._outbox:
            self._socket.sendall(encode_frame(self._outbox))
            self._outbox.clear()

    def receive(self, timeout: float | None) -> Iterator[ToStage]:
        """Send what is queued, and yield what has arrived. A timeout of None never ends."""
        self.flush()
        if self._inbox:
            timeout = 0
        self._read(timeout)
        self._has_new_live_request = False
        while self._inbox:
            yield self._inbox.popleft()

    def share_gpus(self, costs: dict[str, int]) -> dict[str, int]:
        """This is `Setup.share_gpus`. The front sends nothing else to a stage that is loading."""
        self.send(MemoryRequest(costs))
        turn = None
        while not isinstance(turn, MemoryTurn):
            turn = next(self.receive(None), None)
        return turn.costs

    def has_new_live_request(self) -> bool:
        """Whether a live request has arrived since the last `receive`, so during this step."""
        self._read(0)
        return self._has_new_live_request

    def _read(self, timeout: float | None) -> None:
        while True:
            events = self._poll.poll(None if timeout is None else timeout * 1000)
            if not events:
                return
            for fd, _ in events:
                if fd == self._wake_reader:
                    os.read(fd, 4096)
                else:
                    self._read_socket()
            timeout = PARTIAL_FRAME_SECONDS if self._decoder.has_partial_frame else 0

    def _read_socket(self) -> None:
        data = self._socket.recv(READ_BYTES)
        if not data:
            raise ConnectionResetError
        for message in self._decoder.feed(data):
            self._inbox.append(message)
            if isinstance(message, OpenRequest) and message.request.live:
                self._has_new_live_request = True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a name for process lists to show")
    parser.add_argument(
        "--socket", type=int, required=True, help="fd of the socket to the front process"
    )
    parser.add_argument(
        "--parent-pipe",
        type=int,
        required=True,
        help="fd of a pipe that closes when the front process exits",
    )
    parser.add_argument("--path", action="append", default=[], help="more places to import from")
    parser.add_argument("--preload", action="append", default=[], help="a module to import now")
    args = parser.parse_args()
    _die_with_parent(args.parent_pipe)
    sys.path += [path for path in args.path if path not in sys.path]
    with without_garbage_collection():
        for module in args.preload:
            importlib.import_module(module)
    with contextlib.suppress(ConnectionResetError, BrokenPipeError):  # The front has closed.
        channel = Channel(args.socket)
        slot, cores, table_fd = channel.receive_slot()
        _serve(channel, SlackTable(table_fd, cores), slot, cores)


def _die_with_parent(pipe: int) -> None:
    """Kill this process and its children when the front process's end of the pipe closes."""
    if sys.platform == "linux":
        # The kernel sends the signal, so it works even while an engine hangs holding the GIL.
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(pipe, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def _serve(channel: Channel, slack_table: SlackTable, slot: int, cores: int) -> None:
    """Load what the front process's first message names, and then run it until the end."""
    configure = None
    while not isinstance(configure, Configure):
        configure = next(channel.receive(None), None)
    configure_logging(configure.log_level, configure.log_timestamps)
    capture_library_logs()
    pipeline = Pipeline.model_validate(configure.pipeline)
    name = configure.name
    stage = pipeline.stages[name]

    try:
        engine, worker = _load(configure, pipeline, channel, cores)
    except Exception as error:
        # The front process shows the message. Only an unexpected error needs its traceback too.
        level = logging.INFO if isinstance(error, OmniError) else logging.ERROR
        log.log(level, "%s: could not start", name, exc_info=error)
        secrets = secret_values(stage, os.environ)
        channel.send(StartFailed(SerializedError.from_exception(name, error, secrets)))
        channel.flush()
        return

    sys.setswitchinterval(GIL_SWITCH_SECONDS)
    release_freed_memory()
    gc.freeze()  # Otherwise a full collection would walk the model's objects in mid-reply.
    device = device_of(engine, stage.devices)
    channel.send(_ready_message(engine, stage, device))
    yields_cores = pipeline.scheduler != "fifo"
    _run_loop(channel, worker, slack_table, slot, device, stage.threads, yields_cores)


def _ready_message(engine: Engine, stage: Stage, device: str) -> StageReady:
    if engine.abilities.remote:
        return StageReady(engine.abilities, device=None, dtype=None)
    dtype = engine.dtype
    if dtype is None and stage.dtype != "auto":
        dtype = stage.dtype
    return StageReady(engine.abilities, device, dtype)


def _load(
    configure: Configure, pipeline: Pipeline, channel: Channel, cores: int
) -> tuple[Engine, Worker]:
    name = configure.name
    stage = pipeline.stages[name]
    setup = Setup(
        name=name,
        stage=stage,
        threads=stage.threads or cores,
        voice=configure.voice,
        limits=pipeline.limits,
        wake=channel.wake,
        has_newcomer=channel.has_new_live_request,
        followers=tuple(other for other in pipeline.stages.values() if other.input.source == name),
        sources=_sources_of(stage, pipeline),
        share_gpus=channel.share_gpus,
    )
    # Otherwise transformers fetches kernels from the hub and runs them, as soon as it sees a GPU.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    plugins.SOURCES.update(configure.sources)
    engine = plugins.load_engine(stage.engine)(setup)
    processor = None
    if stage.input.processor:
        processor = plugins.load_processor(stage.input.processor)
        if declaration_of(processor).reads_aloud:
            from omni_serve.engines.reading import compile_rules  # Other stages need none of it.

            compile_rules()
    return engine, Worker(name, pipeline, engine, processor, channel.send)


def _sources_of(stage: Stage, pipeline: Pipeline) -> tuple[Stage, ...]:
    if stage.input.source is None:
        return ()
    source = pipeline.stages[stage.input.source]
    return (source, *_sources_of(source, pipeline))


def _run_loop(
    channel: Channel,
    worker: Worker,
    slack_table: SlackTable,
    slot: int,
    device: str,
    fixed_threads: int | None,
    yields_cores: bool,
) -> None:
    """Take messages, choose a batch, wait for a share of the cores, step, and repeat."""
    timeout: float | None = None
    waiting_since = time.monotonic()
    previous_slack = math.inf
    while True:
        for message in channel.receive(timeout):
            worker.handle(message)
        now = time.monotonic()
        was_idle = timeout is None
        if was_idle:
            waiting_since = now
            previous_slack = math.inf

        batch = worker.schedule()
        if not batch:
            slack_table.release(slot)
            timeout = None
            continue

        slack = batch[0].slack
        cores = slack_table.claim(slot, slack, device)
        if cores == 0:
            max_wait = MAX_YIELD_SECONDS
        elif is_handover(previous_slack, slack):
            max_wait = HANDOVER_SECONDS
        else:
            max_wait = 0.0
        if yields_cores and now - waiting_since < max_wait:
            timeout = RECHECK_SECONDS
            continue

        channel.flush()
        worker.step(batch, fixed_threads or max(1, cores))
        timeout = 0
        waiting_since = time.monotonic()
        previous_slack = slack


def device_of(engine: Engine, devices: str) -> str:
    """Name what a stage contends for: "cpu", or its first GPU, alike for all stages on that GPU."""
    device = engine.device or devices
    if device == "auto":
        device = "cpu"
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            device = str(torch.cuda.current_device())
    first_device = device.partition(",")[0]
    index = first_device.removeprefix("cuda").removeprefix(":") or "0"
    if not index.isdecimal():
        return index

    # Stages may see different GPUs under one index, so the index is turned into the machine's own.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if int(index) < len(visible):
        index = visible[int(index)].strip() or index
    return f"cuda:{index}"
