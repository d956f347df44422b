"""Feeds a run's prompts to the pipeline, a window at a time, and saves each result as it ends."""

import asyncio
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from omni_serve.batch.folder import Folder
from omni_serve.batch.plan import Task
from omni_serve.batch.progress import progress
from omni_serve.batch.settings import Settings
from omni_serve.batch.spoken import as_spoken
from omni_serve.client.api import AsyncOmni
from omni_serve.client.stream import admitted
from omni_serve.errors import ConfigError, InvalidRequest, OmniError, Unavailable
from omni_serve.types.prompt import not_taken
from omni_serve.types.results import Result

log = logging.getLogger("omni_serve")

VOICE_FLAGS = ("voice", "ref_text", "instructions", "language")


class Batch:
    def __init__(self, tasks: list[Task], settings: Settings, folder: Folder) -> None:
        self._tasks, self._settings, self._folder = tasks, settings, folder
        self.done = self.failed = 0
        self.seconds = 0.0
        self.stopped_by: signal.Signals | None = None
        self._grace = 0.0
        self._modalities = set(settings.modalities)
        # Threads, so that neither a codec nor the disk holds up the stages.
        self._disk = ThreadPoolExecutor(4)

    async def run(self, omni: AsyncOmni, stages: list[str]) -> None:
        """Start these stages, work through the prompts and stop them."""
        work = asyncio.create_task(self._run(omni, stages))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number, work)
        try:
            await work
        except asyncio.CancelledError:
            if self.stopped_by is None:
                raise
        finally:
            await omni.close()
            self._disk.shutdown()

    def _stop(self, number: signal.Signals, work: asyncio.Task) -> None:
        """SIGTERM lets the prompts that have begun finish; Ctrl-C or a second signal does not."""
        patient = number == signal.SIGTERM and self.stopped_by is None
        self.stopped_by = number
        asyncio.get_running_loop().call_later(self._grace if patient else 0, work.cancel)

    async def _run(self, omni: AsyncOmni, stages: list[str]) -> None:
        pipeline, started = omni.pipeline, time.monotonic()
        print(f"Starting {', '.join(stages)}", file=sys.stderr, flush=True)
        await omni._start(stages)
        print(f"Ready in {time.monotonic() - started:.1f} s", file=sys.stderr, flush=True)
        for kind in {part["type"] for part in self._settings.media} - omni.prompts:
            raise ConfigError(f"--{kind}-path: {not_taken(kind)}")
        # The reply is recorded even where it gets no file, if it is written anyway.
        if not self._settings.verbatim and set(pipeline.giving("text")) & set(stages):
            self._modalities.add("text")
        self._grace = pipeline.supervision.drain_seconds
        # Enough to fill every stage's batch at once; more would only hold memory.
        slots = sum(
            s.max_batch_size * s.replicas for n, s in pipeline.stages.items() if n in stages
        )
        window = min(2 * slots, pipeline.limits.max_requests, len(self._tasks))
        waiting = iter(self._tasks)
        with progress(self._tasks, by_text=self._settings.verbatim) as advance:
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(window):
                        group.create_task(self._work(omni, waiting, advance))
            except* OmniError as errors:
                raise errors.exceptions[0] from None

    async def _work(
        self, omni: AsyncOmni, waiting: Iterator[Task], advance: Callable[[Task], None]
    ) -> None:
        for task in waiting:
            if self.stopped_by is not None:
                return
            await self._make(omni, task)
            advance(task)

    async def _make(self, omni: AsyncOmni, task: Task) -> None:
        settings, seed = self._settings, task.seed
        in_thread = asyncio.get_running_loop().run_in_executor
        name = f"prompt {task.prompt.index}" + (f" ({task.prompt.id!r})" if task.prompt.id else "")
        try:
            start = partial(
                omni.stream,
                with_media(task.body, settings.media),
                voice=task.voice,
                seed=task.seed,
                verbatim=settings.verbatim,
                modalities=self._modalities,
                spoken_form=settings.spoken_form,
                priority="batch",
                request_id=task.text_stem,
            )
            async with await admitted(start) as stream:
                seed = stream.seed
                result = await stream.result()
        except OmniError as error:
            only_its_branch = omni.health()["status"] == "degraded"
            if isinstance(error, Unavailable) and not only_its_branch:
                raise
            flagged = task.prompt.voice is None and task.prompt.manner is None
            if isinstance(error, InvalidRequest) and error.param in VOICE_FLAGS and flagged:
                raise flag_error(error) from error
            log.error("%s failed: %s", name, _printable(str(error)))
            await in_thread(self._disk, self._folder.fail, task, str(error), seed)
            self.failed += 1
            return
        for warning in result.warnings:
            log.warning("%s: %s", name, _printable(warning))
        if result.finish_reason == "length":
            log.warning("%s was cut at a token limit; sampling.max_tokens raises it", name)
        await in_thread(self._disk, self._save, omni, task, result)
        self.done += 1
        self.seconds += 0 if result.audio is None else len(result.audio) / result.sample_rate

    def _save(self, omni: AsyncOmni, task: Task, result: Result) -> None:
        read_aloud = self._settings.verbatim and isinstance(task.prompt.content, str)
        text = task.prompt.content if read_aloud else result.text
        own, heard = task.body.get("pronunciations", {}), result.audio is not None
        spoken = as_spoken(text, task.voice, own, self._settings, omni) if heard else None
        self._folder.save(task, replace(result, text=text), spoken)


def flag_error(error: InvalidRequest) -> ConfigError:
    """For an error about one of `VOICE_FLAGS`, which every other prompt would get too."""
    flag = str(error.param).replace("_", "-")
    return ConfigError(f"--{flag}: {str(error).removeprefix(f'{error.param}: ')}")


def _printable(text: str) -> str:
    """A message may quote a prompt, which must not steer the terminal or forge a log line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def with_media(body: dict[str, Any], media: list[dict[str, Any]]) -> dict[str, Any]:
    if not media:
        return body
    if "prompt" not in body:
        raise InvalidRequest("media files go only with a `prompt`, not with messages or token ids")
    rest = {key: value for key, value in body.items() if key != "prompt"}
    content = [*media, {"type": "text", "text": body["prompt"]}] if body["prompt"] else media
    return {"messages": [{"role": "user", "content": content}], **rest}
