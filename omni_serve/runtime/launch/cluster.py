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
from typing import Any

import psutil

from omni_serve.config.schema import Pipeline, Stage
from omni_serve.errors import ConfigError
from omni_serve.runtime.launch.local import LocalLauncher, import_paths

log = logging.getLogger("omni_serve")

_OWN_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
CONNECT_SECONDS = 30.0


def keys_for(stage: Stage) -> dict[str, str]:
    """A running cluster has its own environment. A call's arguments stay out of Ray's dashboard."""
    names = "HF_TOKEN", str(stage.engine_args.get("api_key_env") or "")
    return {name: os.environ[name] for name in names if name in os.environ}


def on_this_node(stage: Stage, keys: Mapping[str, str]) -> Stage:
    added = {name: key for name, key in keys.items() if not os.environ.get(name)}
    if stage.devices == "auto" and not stage.resources.get("GPU"):
        added["CUDA_VISIBLE_DEVICES"] = ""  # Ray would show it all, and `auto` take another's
    return stage.model_copy(update={"env": added | stage.env})


class Relay:
    """The actor."""

    async def start(self, name: str, stage: Stage, paths: list[str], keys: dict[str, str]) -> int:
        stage = on_this_node(stage, keys)
        cores = stage.threads or max(1, math.floor(stage.resources.get("CPU", 1)))
        self._received: asyncio.Queue[bytes | str] = asyncio.Queue()
        self._launcher = LocalLauncher(1, cores, paths)
        self._process = await self._launcher.start(name, stage, 0, self._received.put_nowait)
        self._ending = asyncio.create_task(self._process.wait())
        self._ending.add_done_callback(lambda task: self._received.put_nowait(task.result()))
        return self._process.pid

    async def send(self, data: bytes) -> None:
        self._process.send(data)

    async def receive(self) -> list[bytes | str]:
        """What the stage has written since the last call, and at last how it ended."""
        first = await self._received.get()
        return [first, *(self._received.get_nowait() for _ in range(self._received.qsize()))]

    async def activity(self) -> float:
        return await self._process.activity()


class RayProcess:
    def __init__(self, ray: Any, actor: Any, pid: int, receive: Callable[[bytes], None]) -> None:
        self._ray, self._actor, self.pid, self._receive = ray, actor, pid, receive
        self._outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        self._killed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._write())]

    def send(self, data: bytes) -> None:
        self._outgoing.put_nowait(data)

    async def activity(self) -> float:
        try:
            return await asyncio.wait_for(self._actor.activity.remote(), 1)
        except (TimeoutError, self._ray.exceptions.RayError):
            return 0.0  # a node that does not answer shows no activity

    async def wait(self) -> str:
        endings = [*self._tasks, self._killed]
        done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        try:
            return done.pop().result()
        except self._ray.exceptions.RayError as error:
            return f"was lost with its Ray actor or node ({type(error).__name__})"

    def kill(self) -> None:
        if not self._killed.done():
            self._killed.set_result("was killed")
            self._ray.kill(self._actor)  # the stage process ends with its parent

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
                self._receive(item)

    async def _write(self) -> str:
        """One call at a time, because Ray may run an async actor's calls in any order."""
        while True:
            parts = [await self._outgoing.get()]
            parts += [self._outgoing.get_nowait() for _ in range(self._outgoing.qsize())]
            await self._actor.send.remote(b"".join(parts))


class RayLauncher:
    cores: int | None = None

    def __init__(self, pipeline: Pipeline) -> None:
        if importlib.util.find_spec("ray") is None:
            raise ConfigError("launcher: ray needs Ray. In the clone, run: pip install '.[ray]'")
        self._pipeline = pipeline
        self._ray: Any = None
        self._owns_connection = False
        self._janitor: subprocess.Popen[bytes] | None = None
        self._address = pipeline.ray_address or os.environ.get("RAY_ADDRESS")
        self._connected: Future[None] = Future()
        self._closing = threading.Event()
        # Nothing interrupts ray.init, which tries an address for minutes, so exit must not wait.
        self._thread = threading.Thread(target=self._hold, name="ray", daemon=True)

    async def open(self) -> None:
        self._connected.set_running_or_notify_cancel()
        self._thread.start()
        try:
            async with asyncio.timeout(CONNECT_SECONDS if self._address else None):
                await asyncio.wrap_future(self._connected)
        except TimeoutError:
            raise ConfigError(
                f"Ray at {self._address} did not answer in {CONNECT_SECONDS:g} s. "
                "Check ray_address, and that `ray start --head` has run there"
            ) from None

    async def start(
        self, name: str, stage: Stage, slot: int, receive: Callable[[bytes], None]
    ) -> RayProcess:
        ray, wanted = self._ray, stage.resources
        own = {option: wanted[key] for key, option in _OWN_OPTIONS.items() if key in wanted}
        custom = {key: amount for key, amount in wanted.items() if key not in _OWN_OPTIONS}
        options = {"num_cpus": 0, **own, "resources": custom, "scheduling_strategy": "SPREAD"}
        actor = ray.remote(Relay).options(**options).remote()
        patience = self._pipeline.supervision.step_seconds
        waiting = "%s: waiting for a Ray node with %s"
        notice = asyncio.get_running_loop().call_later(20, log.warning, waiting, name, wanted)
        try:
            starting = actor.start.remote(name, stage, import_paths(stage), keys_for(stage))
            return RayProcess(ray, actor, await asyncio.wait_for(starting, patience), receive)
        except TimeoutError:
            ray.kill(actor)
            raise OSError(f"no Ray node had {wanted} free within {patience:g} s") from None
        except ray.exceptions.RayError as error:
            ray.kill(actor)
            raise OSError(f"{error}\nEvery node needs the same omni-serve installed") from error
        finally:
            notice.cancel()

    async def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive() and (self._connected.done() or not self._address):
            await asyncio.to_thread(self._thread.join)

    def _hold(self) -> None:
        """A local cluster's processes die with the thread that started them, so it has to last."""
        try:
            self._connect()
            self._connected.set_result(None)
        except Exception as error:
            self._connected.set_exception(error)
        self._closing.wait()
        self._disconnect()

    def _connect(self) -> None:
        address = self._address
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if not address:
            # Ray reads these on import. They keep a cluster of our own on loopback, behind a token.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
            os.environ.setdefault("RAY_AUTH_MODE", "token")
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        import ray

        self._ray = ray
        if ray.is_initialized():
            return
        before = set(psutil.Process().children())
        small = {"include_dashboard": False, "object_store_memory": 256 << 20}
        try:
            ray.init(address or "local", logging_level="warning", **({} if address else small))
        except Exception as error:
            raise ConfigError(f"cannot use Ray at {address or 'this machine'}: {error}") from error
        self._owns_connection = True
        if not address:
            pids = [str(child.pid) for child in set(psutil.Process().children()) - before]
            command = [sys.executable, "-P", "-m", "omni_serve.runtime.launch.janitor", *pids]
            self._janitor = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            self._check_fit(ray.cluster_resources())

    def _check_fit(self, present: dict[str, float]) -> None:
        """A local cluster cannot grow, so waiting for a node would be in vain."""
        stages = self._pipeline.stages.values()
        for key in {key for stage in stages for key in stage.resources}:
            total = sum(stage.resources.get(key, 0) * stage.replicas for stage in stages)
            if total > present.get(key, 0):
                raise ConfigError(
                    f"the stages' resources add up to {total:g} {key}, and this machine has "
                    f"{present.get(key, 0):g}. Lower them, or name a cluster in ray_address"
                )

    def _disconnect(self) -> None:
        if self._owns_connection:
            self._ray.shutdown()
        if self._janitor:
            self._janitor.communicate()
