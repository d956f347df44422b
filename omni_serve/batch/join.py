"""`--join`: a run's results as one file, encoded while the later ones are still being made."""

import argparse
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import numpy as np
import soundfile
from tqdm import tqdm

from omni_serve.audio.encode import FORMATS
from omni_serve.audio.level import even
from omni_serve.audio.long_file import KINDS, LongFile
from omni_serve.batch.atomic import write_file, writing
from omni_serve.batch.documents.book import Book, Paragraph
from omni_serve.batch.folder import Folder
from omni_serve.batch.plan import Task
from omni_serve.batch.progress import progress
from omni_serve.batch.settings import Settings
from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError, OmniError
from omni_serve.text import captions

PARAGRAPH_PAUSE = 0.6
SCENE_EXTRA = 1.2
CHAPTER_EXTRA = 2.0


def check(args: argparse.Namespace, settings: Settings, tasks: list[Task]) -> None:
    """Refuses now what would otherwise fail, or replace something, after hours of work."""
    path, kind = args.join, _kind(args.join)
    if kind not in KINDS:
        raise ConfigError(f"--join {path}: its name must end in .{', .'.join(KINDS)}")
    if settings.format == "aac":
        raise ConfigError("--join cannot read --format aac. For AAC, join to an .m4b file instead")
    if kind == "opus" and settings.sample_rate not in (rates := FORMATS[kind].rates):
        raise ConfigError(f"--sample-rate for opus is one of {', '.join(map(str, rates))}")
    folder = args.output_wav.resolve()
    if not path.parent.is_dir() and path.parent.resolve() not in (folder, *folder.parents):
        raise ConfigError(f"--join {path}: there is no folder {path.parent}")
    sources = [args.document, args.txt_prompts, *{task.voice.name for task in tasks}]
    taken = {Path(source).resolve() for source in sources if source}
    for file in [path, *([path.with_suffix(f".{args.captions}")] if args.captions else [])]:
        ours = file.parent.resolve() == folder and any(file.name in task.files for task in tasks)
        if ours or file.is_dir() or file.resolve() in {folder, *taken}:
            raise ConfigError(f"--join would replace {file}, which is in use. Choose another name")
        if file.exists() and args.mode is None:
            raise ConfigError(f"{file} exists. Add --resume or --overwrite to replace it")


class Join:
    """Begins at once, on a thread. Its file appears in `finish`, whole, or not at all."""

    def __init__(
        self,
        path: Path,
        book: Book | None,
        tasks: list[Task],
        folder: Folder,
        settings: Settings,
        pipeline: Pipeline,
    ) -> None:
        self._path, self._tasks, self._folder, self._settings = path, tasks, folder, settings
        self._book, self._pause = book, _paragraph_pause(pipeline)
        self._starts: list[float] = []
        self._stopped = threading.Event()
        # Named for the folder, which is locked: no other run has it, and the next one replaces
        # what a kill leaves.
        self._partial = path.with_name(f".omni-serve-joining-{folder.path.stat().st_ino}")
        about = {"title": book.title, "album": book.title, "artist": book.author} if book else {}
        tags = {key: value for key, value in about.items() if value}
        try:
            self._file = LongFile(self._partial, _kind(path), settings.sample_rate, tags)
        except OSError as error:
            raise ConfigError(f"--join: cannot write {path}: {error.strerror}") from error
        self._thread = ThreadPoolExecutor(1)
        self._added: list[Future[None]] = [self._thread.submit(self._add, task) for task in tasks]

    def finish(self) -> None:
        """For when every task has its result."""
        wait(self._added[-1:], timeout=1)
        behind = [pair for pair in zip(self._tasks, self._added, strict=True) if not pair[1].done()]
        if behind:
            with progress([task for task, _ in behind], True, "joined") as advance:
                for task, added in behind:
                    added.result()
                    advance(task)
        for added in self._added:
            added.result()
        with writing(self._path):
            self._silence(self._pause)
            self._file.finish()
            if kind := self._settings.captions:
                texts = (self._result(task, kind).read_text("utf-8") for task in self._tasks)
                cues = captions.joined(zip(texts, self._starts, strict=True), kind)
                write_file(self._path.with_suffix(f".{kind}"), map(str.encode, cues))
            self._partial.replace(self._path)
        length = tqdm.format_interval(self._file.samples / self._settings.sample_rate)
        print(f"Joined {length} of audio in {self._path}")

    def close(self) -> None:
        self._stopped.set()
        self._thread.shutdown(cancel_futures=True)
        with suppress(OSError):  # what could not be written has been reported, or is not wanted
            self._file.close()
        self._partial.unlink(missing_ok=True)

    def _add(self, task: Task) -> None:
        while not self._folder.has(task) and not self._stopped.wait(0.2):
            pass
        if self._stopped.is_set():
            return
        try:
            with writing(self._path):
                self._append(task)
        except BaseException:
            self._stopped.set()  # the rest would be wasted
            raise

    def _append(self, task: Task) -> None:
        source = self._result(task, task.format)
        try:
            audio, rate = soundfile.read(source, dtype="float32")
        except soundfile.LibsndfileError as error:  # also where the prompt failed
            advice = "Delete it, and run again with --resume"
            raise OmniError(f"cannot join {source}: {error.error_string} {advice}") from error
        paragraph = self._book.paragraphs[task.prompt.index] if self._book else Paragraph("")
        extra = CHAPTER_EXTRA if paragraph.chapter else SCENE_EXTRA * paragraph.new_scene
        if self._starts:
            self._silence((self._pause + extra) / task.speed)
        if paragraph.chapter:
            self._file.begin_chapter(paragraph.chapter)
        self._starts.append(self._file.samples / rate)
        self._file.write(even(audio, rate))

    def _silence(self, seconds: float) -> None:
        self._file.write(np.zeros(round(seconds * self._settings.sample_rate), np.float32))

    def _result(self, task: Task, suffix: str) -> Path:
        return self._folder.path / task.file(suffix)


def _kind(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def _paragraph_pause(pipeline: Pipeline) -> float:
    """The one that the pipeline puts between the paragraphs of a single text, if it is set."""
    inputs = (stage.input.processor_args for stage in pipeline.stages.values() if stage.input)
    told = (args["paragraph_pause"] for args in inputs if args and "paragraph_pause" in args)
    return float(next(told, PARAGRAPH_PAUSE))
