"""Feeds a run's prompts to the pipeline, a window at a time, and saves each result as it ends."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from omni_serve.batch.folder import ResultsFolder
from omni_serve.batch.plan import BatchItem
from omni_serve.batch.progress import Progress, show_progress
from omni_serve.batch.settings import RunSettings
from omni_serve.batch.takes import MAX_TAKES, next_seed, severity
from omni_serve.client.api import AsyncOmni
from omni_serve.client.stream import Stream, start_when_admitted
from omni_serve.errors import ConfigError, InvalidRequest, OmniError, StageError, Unavailable
from omni_serve.types.prompt import not_taken
from omni_serve.types.results import Result

log = logging.getLogger("omni_serve")

VOICE_FLAGS = ("voice", "ref_text", "instructions", "language")
_DISK_THREADS = 4

_T = TypeVar("_T")


@dataclass(frozen=True)
class BatchRequest:
    """An item to make, with the seed to make it from. A seed of None is drawn."""

    item: BatchItem
    seed: int | None
    is_redo: bool = False
    """Whether `--redo` asks for it."""
    is_kept: bool = False
    """Whether its stored take is up to date, and has only to be verified."""


class BatchRunner:
    """Starts the stages that some prompts need, works through the prompts and stops the stages."""

    def __init__(
        self,
        requests: list[BatchRequest],
        settings: RunSettings,
        folder: ResultsFolder,
        report: Callable[[str], None],
        on_final: Callable[[BatchItem], None],
        verifies: bool,
    ) -> None:
        """`on_final` is told of each item once its files will change no more."""
        self.num_done = 0
        self.num_kept = 0
        self.num_failed = 0
        self.num_verified = 0
        self.num_unverified = 0
        self.num_improved = 0
        self._num_ended = 0
        self.audio_seconds = 0.0
        self.stopped_by: signal.Signals | None = None
        self._requests = requests
        self._settings = settings
        self._folder = folder
        self._report = report
        self._on_final = on_final
        self._verifies = verifies
        self._modalities = set(settings.modalities)
        self._drain_seconds = 0.0
        # Saving runs on threads, so that neither a codec nor the disk holds up the stages.
        self._disk = ThreadPoolExecutor(_DISK_THREADS)

    @property
    def num_left(self) -> int:
        return len(self._requests) - self._num_ended

    async def run(self, omni: AsyncOmni, stages: list[str]) -> None:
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

    def _stop(self, number: signal.Signals, work: asyncio.Task[None]) -> None:
        """SIGTERM lets the prompts that have begun finish. Ctrl-C or a second signal does not."""
        delay = 0.0
        if number == signal.SIGTERM and self.stopped_by is None:
            delay = self._drain_seconds
        self.stopped_by = number
        asyncio.get_running_loop().call_later(delay, work.cancel)

    async def _run(self, omni: AsyncOmni, stages: list[str]) -> None:
        pipeline = omni.pipeline
        started_at = time.monotonic()
        self._report(f"Starting {', '.join(stages)}")
        await omni.start(stages, warm_up=False)
        self._report(f"Ready in {time.monotonic() - started_at:.1f} s")
        self._drain_seconds = pipeline.supervision.drain_seconds

        for part in self._settings.media:
            if part["type"] not in omni.prompts:
                raise ConfigError(f"--{part['type']}-path: {not_taken(part['type'])}")
        # The manifest records the reply whenever a thinker writes one, even with no text file.
        if not self._settings.verbatim and set(pipeline.stages_with_output("text")) & set(stages):
            self._modalities.add("text")

        # The window fills every stage's batch twice over. A larger one would only hold memory.
        running = [pipeline.stages[name] for name in stages]
        capacity = sum(stage.max_batch_size * stage.replicas for stage in running)
        window = min(2 * capacity, pipeline.limits.max_requests, len(self._requests))
        queue = iter(self._requests)
        items = [request.item for request in self._requests]
        with show_progress(items, by_text=self._settings.verbatim) as progress:
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(window):
                        group.create_task(self._work(omni, queue, progress))
            except* OmniError as errors:
                first_error = errors.exceptions[0]
                raise first_error from first_error.__cause__

    async def _work(
        self, omni: AsyncOmni, queue: Iterator[BatchRequest], progress: Progress
    ) -> None:
        for request in queue:
            if self.stopped_by is not None:
                return
            await self._handle(omni, request)
            self._num_ended += 1
            progress.advance(request.item)

    async def _handle(self, omni: AsyncOmni, request: BatchRequest) -> None:
        result = None
        if not request.is_kept:
            result = await self._make(omni, request)
            if result is None:
                return
        is_improved = False
        if self._verifies:
            try:
                is_improved = await self._keep_best_take(omni, request.item, result)
                self.num_verified += 1
            except (InvalidRequest, StageError) as error:
                log.error("%s was not verified: %s", _label(request.item), printable(str(error)))
                self.num_unverified += 1
        self.num_improved += is_improved
        if request.is_kept and not is_improved:
            self.num_kept += 1
        else:
            self.num_done += 1
        self._on_final(request.item)

    async def _make(self, omni: AsyncOmni, request: BatchRequest) -> Result | None:
        """Makes and saves a take, or records why there is none."""
        item = request.item
        seed = request.seed
        try:
            async with await self._start_stream(omni, item, seed) as stream:
                seed = stream.seed
                result = self._as_recorded(item, await stream.result())
        except OmniError as error:
            _raise_if_all_would_fail(error, item, omni)
            log.error("%s failed: %s", _label(item), printable(str(error)))
            await self._on_disk(self._folder.record_failure, item, str(error), seed)
            self.num_failed += 1
            return None

        for warning in result.warnings:
            log.warning("%s: %s", _label(item), printable(warning))
        if result.finish_reason == "length":
            log.warning("%s was cut at a token limit; sampling.max_tokens raises it", _label(item))
        old_audio = request.is_redo and self._folder.audio_digest(item)
        await self._on_disk(self._folder.save, item, result)
        if old_audio and old_audio == self._folder.audio_digest(item):
            cure = "Change its text, a pronunciation or its speed instead"
            log.warning("%s: this voice sounds the same with any seed. %s", _label(item), cure)
        if result.audio is not None:
            self.audio_seconds += len(result.audio) / result.sample_rate
        return result

    async def _keep_best_take(self, omni: AsyncOmni, item: BatchItem, take: Result | None) -> bool:
        """Verifies the saved take, and returns whether a better one has replaced it.

        `take` is None if it must be read from its file. The verdict is recorded last, so a run
        that is stopped before then is taken up again here.
        """
        may_replace = True
        if take is None:
            max_seconds = omni.pipeline.limits.max_transcription_seconds
            take = await self._on_disk(self._folder.read_take, item, max_seconds)
            may_replace = not await self._on_disk(self._folder.is_edited, item)
        language = item.voice.explicit_language
        verify = partial(
            omni.verify, language=language, speed=item.speed, parsed=item.prompt.parsed
        )
        best = await verify(take)

        num_takes = 1
        seed = take.seed
        is_replaced = False
        while best.faults and may_replace and num_takes < MAX_TAKES:
            num_takes += 1
            seed = next_seed(seed, "verify")
            retake = await self._try_again(omni, item, seed)
            if retake is None:
                continue
            if np.array_equal(np.asarray(retake.audio), np.asarray(take.audio)):
                break  # The model draws no random numbers, so no seed will help.
            take = retake
            verdict = await verify(take)
            if severity(verdict) < severity(best):
                best = verdict
                await self._on_disk(self._folder.save, item, take)
                is_replaced = True
        await self._on_disk(self._folder.record_verdict, item, best, num_takes)
        return is_replaced

    async def _try_again(self, omni: AsyncOmni, item: BatchItem, seed: int) -> Result | None:
        try:
            async with await self._start_stream(omni, item, seed) as stream:
                return self._as_recorded(item, await stream.result())
        except OmniError as error:
            _raise_if_all_would_fail(error, item, omni)
            log.warning("%s: another take failed: %s", _label(item), printable(str(error)))
            return None

    async def _start_stream(self, omni: AsyncOmni, item: BatchItem, seed: int | None) -> Stream:
        start = partial(
            omni.stream,
            with_media(item.body, self._settings.media),
            voice=item.voice,
            seed=seed,
            verbatim=self._settings.verbatim,
            modalities=self._modalities,
            spoken_form=self._settings.spoken_form,
            parsed=item.prompt.parsed,
            priority="batch",
            request_id=item.text_stem,
        )
        return await start_when_admitted(start)

    def _as_recorded(self, item: BatchItem, result: Result) -> Result:
        if self._settings.verbatim and isinstance(item.prompt.content, str):
            return replace(result, text=item.prompt.content)
        return result

    async def _on_disk(self, function: Callable[..., _T], *args: object) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._disk, function, *args)


def _raise_if_all_would_fail(error: OmniError, item: BatchItem, omni: AsyncOmni) -> None:
    """Ends the run at an error that is not this prompt's own."""
    other_branches_serve = omni.health()["status"] == "degraded"
    if isinstance(error, Unavailable) and not other_branches_serve:
        raise error
    has_own_voice = item.prompt.voice is not None
    if isinstance(error, InvalidRequest) and error.param in VOICE_FLAGS and not has_own_voice:
        raise voice_flag_error(error) from error


def voice_flag_error(error: InvalidRequest) -> ConfigError:
    """Rewords an error about one of `VOICE_FLAGS` so that it names the flag."""
    flag = str(error.param).replace("_", "-")
    return ConfigError(f"--{flag}: {str(error).removeprefix(f'{error.param}: ')}")


def with_media(body: dict[str, Any], media: list[dict[str, Any]]) -> dict[str, Any]:
    """The prompt as a chat message that has the media before its text."""
    if not media:
        return body
    if "prompt" not in body:
        raise InvalidRequest("media files go only with a `prompt`, not with messages or token ids")
    options = dict(body)
    text = options.pop("prompt")
    content = list(media)
    if text:
        content.append({"type": "text", "text": text})
    return {"messages": [{"role": "user", "content": content}], **options}


def _label(item: BatchItem) -> str:
    if item.prompt.id:
        return f"prompt {item.prompt.index} ({item.prompt.id!r})"
    return f"prompt {item.prompt.index}"


def printable(text: str) -> str:
    """A message may quote a prompt, which must not steer the terminal or forge a log line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
