"""Loads and runs the model that judges, for `semantic_vad`, whether a speaker has finished."""

import asyncio
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from omni_serve.errors import ConfigError
from omni_serve.server.request_log import log
from omni_serve.vad.smart_turn import SmartTurn

_LOAD_WAIT_SECONDS = 5.0
"""How long a session waits for a model that is still loading. Clients give an update 10 s."""


class TurnModel:
    """The server's one Smart Turn model. The server starts before it is loaded, or without it."""

    def __init__(self) -> None:
        self._model: SmartTurn | None = None
        self._loading: asyncio.Future[None] | None = None
        # In the event loop's own threads, every session's audio would queue behind this model.
        self._threads = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2))

    def load(self, name: str) -> None:
        """Start to load the model in the background."""
        done: Future[None] = Future()

        def load_model() -> None:
            try:
                self._model = SmartTurn(name)
            except ConfigError as error:
                log.warning("semantic_vad will end turns by silence alone. turn_model: %s", error)
            finally:
                done.set_result(None)

        self._loading = asyncio.wrap_future(done)
        # The thread is a daemon so that stopping the server does not wait for a download.
        threading.Thread(target=load_model, daemon=True).start()

    async def ready(self) -> bool:
        """Return whether the model is loaded, after a short wait if it is still loading."""
        if self._loading:
            await asyncio.wait([self._loading], timeout=_LOAD_WAIT_SECONDS)
        return self._model is not None

    async def finished_probability(self, samples: np.ndarray) -> float:
        """Return the probability that the speaker has finished. The model must be `ready`."""
        assert self._model is not None
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._model.finished_probability, samples)
