"""Starts stage processes on a Ray cluster.

Each replica is an actor that runs the usual stage process beside itself and relays its bytes, so
the stage loop is the same everywhere and nothing listens on a port but Ray.
"""

import asyncio
import importlib.util
import logging
import math
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

import psutil

from omni_serve.config.schema import Pipeline, Stage
from omni_serve.errors import ConfigError
from omni_serve.runtime.launch.local import LocalLauncher
from omni_serve.runtime.launch.spawn import import_paths

if TYPE_CHECKING:
    from ray.actor import ActorHandle

log = logging.getLogger("omni_serve")
T = TypeVar("T")

CONNECT_SECONDS = 30.0
"""How long a cluster's address may take to answer. Ray itself would try for minutes."""
NODE_WAIT_NOTICE_SECONDS = 20.0
"""An actor starts sooner than this unless no node has its resources, which is then logged."""
ACTIVITY_TIMEOUT_SECONDS = 1.0
"""The watchdog checks at least this often, so it cannot wait longer for a node's answer."""
LOCAL_OBJECT_STORE_BYTES = 256 << 20
"""Only chunks in transit use the store, and Ray's default would reserve much of the memory."""

_ACTOR_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
"""The resources for which Ray has an option of their own. All others are custom resources."""


def keys_for(stage: Stage) -> dict[str, str]:
    """The front's API keys that a stage needs, since a running cluster has its own environment.

    They are passed as a call's argument, because those stay out of Ray's dashboard.
    """
    names = ["HF_TOKEN", str(stage.engine_args.get("api_key_env") or "")]
    return {name: os.environ[name] for name in names if name in os.environ}


def on_this_node(stage: Stage, keys: Mapping[str, str]) -> Stage:
    """Complete a stage's `env` for the node that runs it. The node's own keys take precedence."""
    env = {name: key for name, key in keys.items() if not os.environ.get(name)}
    if stage.devices == "auto" and not stage.resources.get("GPU"):
        # Ray would show it every GPU, and `auto` would take one that another actor has reserved.
        env["CUDA_VISIBLE_DEVICES"] = ""
    return stage.model_copy(update={"env": env | stage.env})


class RelayActor:
    """The Ray actor, which starts a stage process on its node and relays the bytes both ways."""

    async def start(self, name: str, stage: Stage, paths: list[str], keys: dict[str, str]) -> int:
        """Start the stage process, and return its pid."""
        stage = on_this_node(stage, keys)
        cores = stage.threads or max(1, math.floor(stage.resources.get("CPU", 1)))
        self._received: asyncio.Queue[bytes | str] = asyncio.Queue()
        self._launcher = LocalLauncher(1, cores, paths)
        self._process = await self._launcher.start(name, stage, 0, self._received.put_nowait)
        self._exit = asyncio.create_task(self._process.wait())
        self._exit.add_done_callback(lambda task: self._received.put_nowait(task.result()))
        return self._process.pid

    async def send(self, data: bytes) -> None:
        self._process.send(data)

    async def receive(self) -> list[bytes | str]:
        """The bytes that the stage has written since the last call. A string says how it ended."""
        return await _get_all(self._received)

    async def activity(self) -> float:
        return await self._process.activity()

    async def resident_bytes(self) -> int:
        return await self._process.resident_bytes()


class RayProcess:
    """The front process's handle on a `RelayActor`. It is a `StageProcess`."""

    def __init__(self, actor: "ActorHandle", pid: int, on_data: Callable[[bytes], None]) -> None:
        self.pid = pid
        self._actor = actor
        self._on_data = on_data
        self._outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        self._killed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._write())]

    def send(self, data: bytes) -> None:
        self._outgoing.put_nowait(data)

    async def activity(self) -> float:
        import ray

        try:
            return await asyncio.wait_for(self._actor.activity.remote(), ACTIVITY_TIMEOUT_SECONDS)
        except (TimeoutError, ray.exceptions.RayError):
            return 0.0  # A node that does not answer shows no activity.

    async def resident_bytes(self) -> int:
        import ray

        try:
            return await self._actor.resident_bytes.remote()
        except ray.exceptions.RayError:
            return 0  # The actor is gone, which `wait` reports.

    async def wait(self) -> str:
        import ray

        endings = [*self._tasks, self._killed]
        done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        try:
            return done.pop().result()
        except ray.exceptions.RayError as error:
            return f"was lost with its Ray actor or node ({type(error).__name__})"

    def kill(self) -> None:
        import ray

        if not self._killed.done():
            self._killed.set_result("was killed")
            ray.kill(self._actor)  # The stage process ends with its parent.

    async def close(self) -> None:
        self.kill()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _read(self) -> str:
        while True:
            for item in await self._actor.receive.remote():
                if isinstance(item, str):
                    return item
                self._on_data(item)

    async def _write(self) -> str:
        """Make one call at a time, because Ray may run an async actor's calls in any order."""
        while True:
            frames = await _get_all(self._outgoing)
            await self._actor.send.remote(b"".join(frames))


async def _get_all(queue: asyncio.Queue[T]) -> list[T]:
    """Wait for an item, and return it with all that are queued behind it."""
    items = [await queue.get()]
    while not queue.empty():
        items.append(queue.get_nowait())
    return items


class RayLauncher:
    """Connects to a Ray cluster, or starts one on this machine, and runs each replica as an actor.

    Ray is imported only after `_connect` has set the variables that it reads on import.
    """

    cores: int | None = None

    def __init__(self, pipeline: Pipeline) -> None:
        if importlib.util.find_spec("ray") is None:
            raise ConfigError("launcher: ray needs Ray. In the clone, run: pip install '.[ray]'")
        self._pipeline = pipeline
        self._address = pipeline.ray_address or os.environ.get("RAY_ADDRESS")
        self._owns_connection = False
        self._janitor: subprocess.Popen[bytes] | None = None
        self._connected: Future[None] = Future()
        self._closing = threading.Event()
        # Nothing interrupts ray.init, which tries an address for minutes, so exit must not wait.
        self._thread = threading.Thread(target=self._hold_connection, name="ray", daemon=True)

    async def open(self) -> None:
        self._connected.set_running_or_notify_cancel()
        self._thread.start()
        timeout = CONNECT_SECONDS if self._address else None
        try:
            async with asyncio.timeout(timeout):
                await asyncio.wrap_future(self._connected)
        except TimeoutError:
            raise ConfigError(
                f"Ray at {self._address} did not answer in {CONNECT_SECONDS:g} s. "
                "Check ray_address, and that `ray start --head` has run there"
            ) from None

    async def start(
        self, name: str, stage: Stage, slot: int, on_data: Callable[[bytes], None]
    ) -> RayProcess:
        import ray

        actor = ray.remote(RelayActor).options(**_actor_options(stage.resources)).remote()
        timeout = self._pipeline.supervision.step_seconds
        notice = asyncio.get_running_loop().call_later(
            NODE_WAIT_NOTICE_SECONDS,
            lambda: log.warning("%s: waiting for a Ray node with %s", name, stage.resources),
        )
        try:
            starting = actor.start.remote(name, stage, import_paths(stage.python), keys_for(stage))
            pid = await asyncio.wait_for(starting, timeout)
        except TimeoutError:
            ray.kill(actor)
            raise OSError(f"no Ray node had {stage.resources} free within {timeout:g} s") from None
        except ray.exceptions.RayError as error:
            ray.kill(actor)
            raise OSError(f"{error}\nEvery node needs the same omni-serve installed") from error
        finally:
            notice.cancel()
        return RayProcess(actor, pid, on_data)

    async def close(self) -> None:
        self._closing.set()
        is_still_trying_address = self._address and not self._connected.done()
        if self._thread.is_alive() and not is_still_trying_address:
            await asyncio.to_thread(self._thread.join)

    def _hold_connection(self) -> None:
        """Connect, and stay until `close`: a local cluster dies with the thread that started it."""
        try:
            self._connect()
            self._connected.set_result(None)
        except Exception as error:
            self._connected.set_exception(error)
        self._closing.wait()
        if self._owns_connection:
            import ray

            ray.shutdown()
        if self._janitor:
            self._janitor.communicate()

    def _connect(self) -> None:
        address = self._address
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        options = {}
        if not address:
            # These keep a cluster of our own on loopback, behind a token.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
            os.environ.setdefault("RAY_AUTH_MODE", "token")
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
            options = {"include_dashboard": False, "object_store_memory": LOCAL_OBJECT_STORE_BYTES}
        import ray

        if ray.is_initialized():
            return
        earlier_children = set(psutil.Process().children())
        try:
            ray.init(address or "local", logging_level="warning", **options)
        except Exception as error:
            raise ConfigError(f"cannot use Ray at {address or 'this machine'}: {error}") from error
        self._owns_connection = True
        if address:
            return

        ray_processes = set(psutil.Process().children()) - earlier_children
        command = [sys.executable, "-P", "-m", "omni_serve.runtime.launch.janitor"]
        command += [str(process.pid) for process in ray_processes]
        self._janitor = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        self._check_resources(ray.cluster_resources())

    def _check_resources(self, available: Mapping[str, float]) -> None:
        """Refuse stages that a local cluster cannot hold. It cannot grow, so they would wait."""
        stages = self._pipeline.stages.values()
        for resource in {resource for stage in stages for resource in stage.resources}:
            needed = sum(stage.resources.get(resource, 0) * stage.replicas for stage in stages)
            present = available.get(resource, 0)
            if needed > present:
                raise ConfigError(
                    f"the stages' resources add up to {needed:g} {resource}, and this machine has "
                    f"{present:g}. Lower them, or name a cluster in ray_address"
                )


def _actor_options(resources: Mapping[str, float]) -> dict[str, Any]:
    """Ray's options for an actor that reserves these resources, and no others."""
    options: dict[str, Any] = {"num_cpus": 0, "resources": {}, "scheduling_strategy": "SPREAD"}
    for resource, amount in resources.items():
        if resource in _ACTOR_OPTIONS:
            options[_ACTOR_OPTIONS[resource]] = amount
        else:
            options["resources"][resource] = amount
    return options
