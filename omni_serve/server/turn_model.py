"""The model behind `semantic_vad`. The server starts without waiting for it, and works without."""

import asyncio
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from omni_serve.errors import ConfigError
from omni_serve.server.errors import log
from omni_serve.vad.smart_turn import SmartTurn

PATIENCE_SECONDS = 5.0
"""Of a session that asks while the model loads. Clients give an update 10 s."""


class TurnModel:
    def __init__(self) -> None:
        self._model: SmartTurn | None = None
        self._loading: asyncio.Future[None] | None = None
        # Not the loop's own threads: every session's audio would queue behind the verdicts.
        self._threads = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2))

    def load(self, name: str) -> None:
        over: Future[None] = Future()

        def load() -> None:
            try:
                self._model = SmartTurn(name)
            except ConfigError as error:
                log.warning("semantic_vad will end turns by silence alone. turn_model: %s", error)
            finally:
                over.set_result(None)

        self._loading = asyncio.wrap_future(over)
        threading.Thread(target=load, daemon=True).start()  # Stopping waits for no download.

    async def ready(self) -> bool:
        if self._loading:
            await asyncio.wait([self._loading], timeout=PATIENCE_SECONDS)
        return self._model is not None

    async def finished(self, samples: np.ndarray) -> float:
        assert self._model
        return await asyncio.wrap_future(self._threads.submit(self._model.finished, samples))
