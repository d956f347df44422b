"""What `omni-serve run` prints on standard output: its summary, or the forecast of `--dry-run`."""

import json
from itertools import pairwise

from tqdm import tqdm

from omni_serve.batch.documents.book import Book
from omni_serve.batch.job import BatchForecast, BatchJob, BatchSummary, RemainingFault
from omni_serve.batch.manifest import MANIFEST
from omni_serve.batch.plan import BatchItem
from omni_serve.batch.runner import printable
from omni_serve.types.verdict import Fault

_OPENING_CHARS = 60
_QUOTED_CHARS = 300


def print_summary(summary: BatchSummary, job: BatchJob) -> None:
    if summary.joined:
        length = tqdm.format_interval(summary.joined_seconds)
        print(f"Joined {length} of audio in {summary.joined}")
    if not (summary.num_done or summary.num_kept or summary.num_failed):
        return
    if job.verify:
        _print_verification(summary, job)
    line = f"{summary.num_done} done"
    counts = {"kept": summary.num_kept, "failed": summary.num_failed, "removed": summary.num_pruned}
    line += _other_counts(counts)
    if summary.audio_seconds:
        line += f": {summary.audio_seconds:.1f} s of audio in {summary.elapsed_seconds:.1f} s"
    print(f"{line}. See {job.folder / MANIFEST}")


def print_forecast(forecast: BatchForecast, job: BatchJob) -> None:
    if job.book:
        _print_book(job.book)
    if forecast.to_make:
        print("To make:")
    for item in forecast.to_make:
        state = "again" if item.key in forecast.to_replace else "new"
        print(printable(f"  {state:5}  {item.name}  {_opening(item)}"))
    line = f"Would make {len(forecast.to_make)} and keep {forecast.num_kept}"
    if forecast.num_to_verify:
        line += f", of which {forecast.num_to_verify} have yet to be verified"
    print(f"{line}. Nothing was written")


def _print_book(book: Book) -> None:
    name = ", by ".join(filter(None, [book.title, book.author]))
    print(printable(f"{name}: {_paragraphs(len(book.paragraphs))}"))
    starts = [index for index, paragraph in enumerate(book.paragraphs) if paragraph.chapter]
    print("Chapters:" if starts else "Chapters: none")
    for number, (start, end) in enumerate(pairwise([*starts, len(book.paragraphs)]), 1):
        title = book.paragraphs[start].chapter
        print(printable(f"  {number}. {title} ({_paragraphs(end - start)})"))
    print("Left out:" if book.skipped else "Left out: nothing")
    for kind, count in book.skipped.items():
        print(printable(f"  {kind} ({count})"))


def _print_verification(summary: BatchSummary, job: BatchJob) -> None:
    if summary.faults:
        print("These places still differ from the text. --redo with an id makes a new take:")
    for remaining in summary.faults:
        print(printable(f"  {_place(remaining, summary, job)}: {_describe(remaining.fault)}"))
        print(printable(f"    in {remaining.item.name}: {_opening(remaining.item)}"))
    counts = {
        "replaced by a better take": summary.num_improved,
        "could not be verified": summary.num_unverified,
        "with faults left": len({remaining.item.key for remaining in summary.faults}),
    }
    print(f"{summary.num_verified} verified{_other_counts(counts)}")


def _place(remaining: RemainingFault, summary: BatchSummary, job: BatchJob) -> str:
    if remaining.joined_seconds is not None:
        return f"{summary.joined} at {tqdm.format_interval(remaining.joined_seconds)}"
    file = job.folder / remaining.item.file_name(job.settings.format)
    return f"{file} at {tqdm.format_interval(remaining.fault.start)}"


def _describe(fault: Fault) -> str:
    expected = f'"{_shortened(fault.expected, _QUOTED_CHARS)}"'
    heard = f'"{_shortened(fault.heard, _QUOTED_CHARS)}"'
    seconds = f"{fault.end - fault.start:.1f} s"
    if fault.kind == "silence":
        return f"a silence of {seconds}"
    if fault.expected and fault.heard:
        return f"heard {heard} for {expected}"
    if fault.kind == "ending":
        return f"the ending {expected} is missing"
    if fault.expected:
        return f"{expected} is missing"
    if fault.heard:
        return f"{heard} is {fault.kind}"
    return f"{seconds} of sound that is not the text"


def _other_counts(counts: dict[str, int]) -> str:
    return "".join(f", {count} {outcome}" for outcome, count in counts.items() if count)


def _paragraphs(count: int) -> str:
    if count == 1:
        return "1 paragraph"
    return f"{count} paragraphs"


def _opening(item: BatchItem) -> str:
    text = item.prompt.content
    if not isinstance(text, str):
        text = json.dumps(text, ensure_ascii=False)
    return _shortened(" ".join(text.split()), _OPENING_CHARS)


def _shortened(text: str, max_chars: int) -> str:
    if len(text) <= max_chars:
        return text
    return f"{text[:max_chars].rstrip()}…"
