"""One `omni-serve run`, from its checked options to its summary."""

import asyncio
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from omni_serve.batch.documents.book import Book
from omni_serve.batch.folder import ResultsFolder
from omni_serve.batch.join import JoinedFiles, Joiner, check_join, choose_cover
from omni_serve.batch.metadata import DatasetMetadata
from omni_serve.batch.plan import BatchItem, plan
from omni_serve.batch.prompts import BatchPrompt
from omni_serve.batch.repeats import follow_repeats
from omni_serve.batch.runner import BatchRequest, BatchRunner
from omni_serve.batch.settings import RunSettings, stages_for
from omni_serve.batch.store import ResultStore
from omni_serve.batch.takes import keys_to_redo, next_seed
from omni_serve.client.api import AsyncOmni
from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError
from omni_serve.pipeline.plugins import load_engine
from omni_serve.pipeline.routes import Routes
from omni_serve.types.verdict import Fault


@dataclass(frozen=True)
class BatchJob:
    """What to make, where to put it, and what to do with the results that are already there."""

    prompts: list[BatchPrompt]
    settings: RunSettings
    folder: Path
    load_older_pipeline: Callable[[Path], Pipeline]
    """Loads the pipeline over another folder of shipped files. Only a migration calls it."""
    source: Path | None = None
    """The prompt file or the document."""
    book: Book | None = None
    num_prompts: int | None = None
    """Only so many prompts, from the first, are made. The others' results are left alone."""
    join: Path | None = None
    cover: Path | None = None
    resume: bool = False
    """Keep the results that are up to date."""
    overwrite: bool = False
    """Make a new take of every prompt."""
    prune: bool = False
    """Remove the results of prompts that are not in `prompts`."""
    verify: bool = False
    """Check each take against its text, and make a faulty one again. The client must have ASR."""
    redo: Sequence[str] = ()
    """The ids, or parts of the texts, of the prompts that are to get a new take."""


@dataclass(frozen=True)
class RemainingFault:
    """A fault in the best take that `--verify` heard."""

    item: BatchItem
    fault: Fault
    joined_seconds: float | None
    """Its time in the joined file, if one was written."""


@dataclass(frozen=True)
class BatchForecast:
    """What a run would do."""

    to_make: list[BatchItem]
    to_replace: set[str]
    """The keys of those in `to_make` that have a result already."""
    num_kept: int
    num_to_verify: int
    """How many of the kept takes have yet to be verified."""


@dataclass
class BatchSummary:
    num_done: int = 0
    num_kept: int = 0
    num_failed: int = 0
    num_left: int = 0
    """The prompts that a stop left undone."""
    num_pruned: int = 0
    num_verified: int = 0
    num_unverified: int = 0
    """The takes that were saved, but could not be verified."""
    num_improved: int = 0
    """The takes that `--verify` replaced by better ones."""
    faults: list[RemainingFault] = field(default_factory=list)
    audio_seconds: float = 0.0
    elapsed_seconds: float = 0.0
    stopped_by: signal.Signals | None = None
    joined: Path | None = None
    joined_seconds: float = 0.0


def run_job(job: BatchJob, omni: AsyncOmni, report: Callable[[str], None]) -> BatchSummary:
    """Runs the job on a client that has not been started. `report` gets notices for the user.

    Everything that can be refused is refused before a model loads or a result changes.
    """
    items = _checked_plan(job, omni)
    cover = None
    if job.join:
        cover = choose_cover(job.join, job.cover, job.book)

    with ExitStack() as cleanup:
        store = cleanup.enter_context(closing(ResultStore(job.folder)))
        may_replace = job.resume or job.overwrite
        if len(store) and not may_replace:
            raise ConfigError(
                f"{job.folder} already holds results. Add --resume to keep those that are done "
                "and unchanged, or --overwrite to replace them"
            )
        metadata = DatasetMetadata(store.path, store.listed_records())
        _migrate(store, items, job)
        items = follow_repeats(items, store)
        asked = items[: job.num_prompts]

        settings = job.settings
        if job.join:
            joined_files = JoinedFiles(store)
            whole = len(asked) == len(items)
            target = joined_files.choose_target(
                job.join, settings.captions, whole=whole, may_replace=may_replace
            )
            settings = replace(settings, captions=target.captions)
            if target.captions != job.settings.captions:
                cause = f"{target.path} has captions beside it, which must follow it or be moved"
                _check_word_timings(omni, settings, asked, cause)
            if target.path != job.join:
                report(f"{job.join} holds the whole, so this part goes to {target.path}")

        folder = ResultsFolder(store, metadata, items, settings, job.source)
        kept, requests = _sort_out(folder, store, asked, job, report)
        joiner = None
        if job.join:
            joiner = Joiner(target, asked, job.folder, job.book, cover, settings, omni.pipeline)
            cleanup.callback(joiner.close)

        summary = _make(folder, kept, requests, job, settings, omni, joiner, report)
        if joiner and (summary.num_failed or summary.num_left):
            report(f"{target.path} was not written, since it would have gaps")
        elif joiner:
            summary.joined_seconds = joiner.finish(joined_files)
            summary.joined = target.path
        if job.verify:
            start_seconds = joiner.start_seconds if joiner and summary.joined else []
            summary.faults = _remaining_faults(folder, asked, start_seconds)
        return summary


def forecast_job(job: BatchJob, omni: AsyncOmni, report: Callable[[str], None]) -> BatchForecast:
    """Works out what `run_job` would do, with no model loaded and nothing written."""
    items = _checked_plan(job, omni)
    if job.join:
        choose_cover(job.join, job.cover, job.book)
    store = ResultStore(job.folder, only_look=True)
    metadata = DatasetMetadata(store.path, store.listed_records())
    _migrate(store, items, job)
    items = follow_repeats(items, store)
    folder = ResultsFolder(store, metadata, items, job.settings, job.source)
    kept, requests = _sort_out(folder, store, items[: job.num_prompts], job, report)
    to_make = [request.item for request in requests if not request.is_kept]
    return BatchForecast(
        to_make=to_make,
        to_replace={item.key for item in to_make if folder.has_result(item)},
        num_kept=len(kept) + len(requests) - len(to_make),
        num_to_verify=len(requests) - len(to_make),
    )


def _checked_plan(job: BatchJob, omni: AsyncOmni) -> list[BatchItem]:
    items = plan(job.prompts, job.settings, omni.pipeline, omni.voice_registry)
    if job.join:
        check_join(job.join, job.folder, job.settings, items)
    _check_word_timings(omni, job.settings, items[: job.num_prompts])
    return items


def _remaining_faults(
    folder: ResultsFolder, items: list[BatchItem], start_seconds: list[float]
) -> list[RemainingFault]:
    """`start_seconds` has each item's place in the joined file, and is empty without one."""
    remaining = []
    for index, item in enumerate(items):
        for fault in folder.faults(item):
            joined_seconds = None
            if start_seconds:
                joined_seconds = start_seconds[index] + fault.start
            remaining.append(RemainingFault(item, fault, joined_seconds))
    return remaining


def _migrate(store: ResultStore, items: list[BatchItem], job: BatchJob) -> None:
    """Gives a recipe to each result of an earlier release that this job's settings made."""
    older = {key: store[key] for key in store if store[key]["recipe"] is None}
    if not older:
        return
    from omni_serve.batch import migration

    if job.book:
        migration.follow_paragraphs(older, set(store), items, job.book)
    migration.recover_recipes(
        older.values(), items, job.settings, job.load_older_pipeline, job.book
    )
    store.replace_all(older)


def _sort_out(
    folder: ResultsFolder,
    store: ResultStore,
    asked: list[BatchItem],
    job: BatchJob,
    report: Callable[[str], None],
) -> tuple[list[BatchItem], list[BatchRequest]]:
    """Parts the prompts into the final ones and those that need a model, and says what goes."""
    departed = len(folder.departed())
    if not job.prune and not folder.shares_a_prompt():
        raise ConfigError(
            f"{job.folder} holds {_results(departed or len(asked))} of other prompts, and none of "
            "these. Choose another folder with --output-wav, or add --prune to remove them"
        )

    redone = keys_to_redo(job.redo, asked, store)
    kept = []
    requests = []
    for item in asked:
        if job.overwrite:
            requests.append(BatchRequest(item, item.seed))
        elif item.key in redone and folder.has_result(item):
            seed = next_seed(folder.seed_for(item), "redo")
            requests.append(BatchRequest(item, seed, is_redo=True))
        elif not folder.has_take(item):
            requests.append(BatchRequest(item, folder.seed_for(item)))
        elif job.verify and not folder.is_verified(item):
            requests.append(BatchRequest(item, None, is_kept=True))
        else:
            kept.append(item)
    to_make = [request.item for request in requests if not request.is_kept]
    to_verify = [request.item for request in requests if request.is_kept]
    folder.check_names(to_make, [*kept, *to_verify])

    num_replaced = sum(map(folder.has_result, to_make))
    if num_replaced:
        report(f"{_results(num_replaced)} will be replaced, each once its new take is whole")
    if departed and job.prune:
        report(f"{_results(departed)} of prompts that are not in the file will be removed")
    elif departed:
        report(f"Keeping {_results(departed)} of prompts that have left the file; see --prune")
    return kept, requests


def _make(
    folder: ResultsFolder,
    kept: list[BatchItem],
    requests: list[BatchRequest],
    job: BatchJob,
    settings: RunSettings,
    omni: AsyncOmni,
    joiner: Joiner | None,
    report: Callable[[str], None],
) -> BatchSummary:
    def on_final(item: BatchItem) -> None:
        if joiner:
            joiner.ready(item)

    runner = BatchRunner(requests, settings, folder, report, on_final, job.verify)
    started_at = time.monotonic()
    num_pruned = 0
    try:
        for item in kept:
            folder.keep(item)
            on_final(item)
        for request in requests:
            if request.is_kept:
                folder.keep(request.item)
        if requests:
            stages = _needed_stages(omni, settings, [request.item for request in requests])
            if job.verify:
                stages = list(
                    dict.fromkeys(stages + omni.pipeline.stages_with_output("transcript"))
                )
            asyncio.run(runner.run(omni, stages))
        # A run that was stopped, or in which everything failed, leaves all the old results.
        if job.prune and not runner.num_left and runner.num_failed < len(kept) + len(requests):
            num_pruned = folder.prune()
    finally:
        if runner.num_left and (folder.changed or runner.stopped_by):
            cure = "--resume finishes them"
            if job.redo:
                cure += ", except that a new take must be asked for again with --redo"
            report(f"Stopped with {runner.num_left} prompts to go; {cure}")
        if folder.changed or not requests:
            folder.update_lists()
    return BatchSummary(
        num_done=runner.num_done,
        num_kept=len(kept) + runner.num_kept,
        num_failed=runner.num_failed,
        num_left=runner.num_left,
        num_pruned=num_pruned,
        num_verified=runner.num_verified,
        num_unverified=runner.num_unverified,
        num_improved=runner.num_improved,
        audio_seconds=runner.audio_seconds,
        elapsed_seconds=time.monotonic() - started_at,
        stopped_by=runner.stopped_by,
    )


def _needed_stages(omni: AsyncOmni, settings: RunSettings, items: list[BatchItem]) -> list[str]:
    """The stages that the prompts pass through. The others are neither fetched nor loaded."""
    routes = Routes(omni.pipeline)
    used: set[str] = set()
    for voice in {item.voice for item in items}:
        used |= stages_for(omni.voice_registry.resolve(voice), settings, routes)
    return [name for name in omni.pipeline.stages if name in used]


def _check_word_timings(
    omni: AsyncOmni, settings: RunSettings, items: list[BatchItem], cause: str = "--captions"
) -> None:
    if not settings.captions:
        return
    for name in _needed_stages(omni, settings, items):
        stage = omni.pipeline.stages[name]
        if stage.output == "audio" and "words" not in load_engine(stage.engine).declare(stage):
            raise ConfigError(f"{cause}: the engine {stage.engine} gives no word timings")


def _results(count: int) -> str:
    if count == 1:
        return "1 result"
    return f"{count} results"
