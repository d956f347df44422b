"""`--join`: a run's results as one file, encoded while the later ones are still being made."""

import json
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import soundfile

from omni_serve.audio.encode import FORMATS
from omni_serve.audio.level import normalise_loudness
from omni_serve.batch.documents.book import Book
from omni_serve.batch.manifest import checksum, file_digest, json_line
from omni_serve.batch.plan import BatchItem
from omni_serve.batch.progress import show_progress
from omni_serve.batch.settings import CAPTION_FORMATS, CaptionFormat, RunSettings
from omni_serve.batch.store import ResultStore
from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError, InvalidRequest, OmniError
from omni_serve.files import atomic_write, explain_write_errors
from omni_serve.text import captions

if TYPE_CHECKING:
    from omni_serve.audio.cover import Cover

log = logging.getLogger("omni_serve")

JOINED_MANIFEST = "manifest.joined.jsonl"
"""Lists the joined files that a folder's runs wrote, so that no other file is ever replaced."""
PARAGRAPH_PAUSE = 0.6
SCENE_EXTRA = 1.2
CHAPTER_EXTRA = 2.0


def check_join(path: Path, folder: Path, settings: RunSettings, items: list[BatchItem]) -> None:
    """Refuses now a name or a format that would otherwise fail after hours of work."""
    from omni_serve.audio.long_file import KINDS  # It imports PyAV, which is slow.

    kind = _kind(path)
    if kind not in KINDS:
        raise ConfigError(f"--join {path}: its name must end in .{', .'.join(KINDS)}")
    if settings.format == "aac":
        raise ConfigError("--join cannot read --format aac. For AAC, join to an .m4b file instead")
    if kind == "opus" and settings.sample_rate not in FORMATS[kind].rates:
        rates = ", ".join(map(str, FORMATS[kind].rates))
        raise ConfigError(f"--sample-rate for opus is one of {rates}")

    folder = folder.resolve()
    will_be_created = path.parent.resolve() in (folder, *folder.parents)
    if not path.parent.is_dir() and not will_be_created:
        raise ConfigError(f"--join {path}: there is no folder {path.parent}")
    in_folder = path.parent.resolve() == folder
    is_a_result = in_folder and any(path.stem == item.audio_stem for item in items)
    if is_a_result or path.is_dir() or path.resolve() == folder:
        raise ConfigError(f"--join would replace {path}, which is in use. Choose another name")


def choose_cover(joined: Path, picture: Path | None, book: Book | None) -> "Cover | None":
    """The cover of the file `joined`: the picture that `--cover` names, or else the book's own."""
    from omni_serve.audio.cover import MAX_COVER_BYTES, parse_cover  # These import PyAV.
    from omni_serve.audio.long_file import KINDS

    holds_a_cover = KINDS[_kind(joined)].cover is not None
    if picture:
        if not holds_a_cover:
            raise ConfigError(f"--cover: a {joined.suffix} file holds none. Join to an .m4b file")
        try:
            with picture.open("rb") as file:
                return parse_cover(file.read(MAX_COVER_BYTES + 1))
        except OSError as error:
            raise ConfigError(f"--cover: cannot read {picture}: {error.strerror}") from error
        except InvalidRequest as error:
            raise ConfigError(f"--cover {picture}: {error}") from error
    if book and book.cover and holds_a_cover:
        try:
            return parse_cover(book.cover)
        except InvalidRequest as error:
            log.warning("the book's cover is left out, since %s. --cover gives another", error)
    return None


@dataclass(frozen=True)
class JoinTarget:
    """Where a run's joined audio goes."""

    path: Path
    captions: tuple[CaptionFormat, ...]
    whole: bool
    """Whether the run covers all the prompts of its file."""

    @property
    def files(self) -> list[Path]:
        return [self.path, *(_caption_path(self.path, kind) for kind in self.captions)]


class JoinedFiles:
    """The joined files that runs in one folder wrote, known by their content."""

    def __init__(self, store: ResultStore) -> None:
        self._path = store.path / JOINED_MANIFEST
        self._entries = []
        try:
            if self._path.exists():
                self._entries = list(map(json.loads, self._path.read_bytes().splitlines()))
            self._whole = {entry["sha256"]: entry["whole"] for entry in self._entries}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"cannot read {self._path} ({error!r}). Move it away") from error
        self._store = store

    def choose_target(
        self, path: Path, captions: tuple[CaptionFormat, ...], *, whole: bool, may_replace: bool
    ) -> JoinTarget:
        """Refuses to replace a file that is not ours. A part never replaces the whole."""
        self._adopt(path)
        # book.mp3 shares its captions with book.m4b, so those may be the whole's too.
        names = [path, *(_caption_path(path, kind) for kind in CAPTION_FORMATS)]
        if not whole and may_replace and any(map(self._holds_whole, names)):
            path = path.with_suffix(f".preview{path.suffix}")
        # Captions of ours beside the file must not be left with old times.
        beside = [kind for kind in CAPTION_FORMATS if self._is_ours(_caption_path(path, kind))]
        captions = tuple(dict.fromkeys([*captions, *beside]))

        target = JoinTarget(path, captions, whole)
        self.check_are_ours(target)
        for file in target.files:
            if file.exists() and not may_replace:
                raise ConfigError(f"{file} exists. Add --resume or --overwrite to replace it")
        return target

    def check_are_ours(self, target: JoinTarget) -> None:
        for file in target.files:
            if os.path.lexists(file) and not self._is_ours(file):
                raise ConfigError(
                    f"{file} exists, and is not as a run in {self._path.parent} wrote it. Move it "
                    "away, or give --join another name"
                )

    def add(self, name: str, sha256: str, whole: bool) -> None:
        """Call it before the file gets its name, so that a kill cannot leave the file unlisted."""
        if self._whole.get(sha256) in (True, whole):
            return
        self._entries.append({"name": name, "sha256": sha256, "whole": whole})
        self._whole[sha256] = whole
        with explain_write_errors(self._path), atomic_write(self._path) as file:
            file.writelines(map(json_line, self._entries))

    def _adopt(self, path: Path) -> None:
        """Lists the file and its captions, if an earlier release joined this folder's results."""
        if not path.is_file() or any(entry["name"] == path.name for entry in self._entries):
            return
        records = [self._store[key] for key in self._store.listed]
        if not any("migrated_from" in record for record in records):
            return
        from omni_serve.batch.migration import is_joined_file

        if not is_joined_file(path, records):
            return
        self.add(path.name, file_digest(path), whole=True)
        suffixes = {Path(name).suffix for record in records for name in record["files"]}
        for kind in CAPTION_FORMATS:
            file = _caption_path(path, kind)
            is_listed = any(entry["name"] == file.name for entry in self._entries)
            if file.suffix in suffixes and file.is_file() and not is_listed:
                self.add(file.name, file_digest(file), whole=True)

    def _is_ours(self, path: Path) -> bool:
        return path.is_file() and file_digest(path) in self._whole

    def _holds_whole(self, path: Path) -> bool:
        return path.is_file() and self._whole.get(file_digest(path), False)


class Joiner:
    """Encodes the results in their order, on a thread, as soon as each is `ready`.

    The file gets its name in `finish`, whole, or not at all.
    """

    def __init__(
        self,
        target: JoinTarget,
        items: list[BatchItem],
        folder: Path,
        book: Book | None,
        cover: "Cover | None",
        settings: RunSettings,
        pipeline: Pipeline,
    ) -> None:
        self._target = target
        self._items = items
        self._folder = folder
        self._book = book
        self._settings = settings
        self._pause = _paragraph_pause(pipeline)
        self.start_seconds: list[float] = []
        """Where each item begins in the file, as far as it has been written."""
        self._ready: set[str] = set()
        self._stopped = False
        self._changed = threading.Condition()
        # The name comes from the locked folder, so no other run has it, and the next run here
        # replaces what a kill leaves behind.
        self._partial = target.path.with_name(f".omni-serve-joining-{folder.stat().st_ino}")
        from omni_serve.audio.long_file import LongFile

        try:
            self._file = LongFile(
                self._partial, _kind(target.path), settings.sample_rate, _tags(book), cover
            )
        except OSError as error:
            self._partial.unlink(missing_ok=True)
            raise ConfigError(f"--join: cannot write {target.path}: {error.strerror}") from error
        self._thread = ThreadPoolExecutor(1)
        self._appended = [self._thread.submit(self._append_when_ready, item) for item in items]

    def ready(self, item: BatchItem) -> None:
        """Says that the item has its final files in the folder."""
        with self._changed:
            self._ready.add(item.key)
            self._changed.notify()

    def finish(self, joined_files: JoinedFiles) -> float:
        """Completes the file once every item is ready, and returns its length in seconds."""
        self._wait_for_encoder()
        target = self._target
        with explain_write_errors(target.path):
            self._append_silence(self._pause)
            self._file.finish()
            joined_files.check_are_ours(target)  # The run may have taken hours.
            joined_files.add(target.path.name, file_digest(self._partial), target.whole)
            for kind in target.captions:
                self._write_captions(kind, joined_files)
            self._partial.replace(target.path)
        return self._file.samples / self._settings.sample_rate

    def close(self) -> None:
        """Removes whatever `finish` has not completed."""
        self._stop()
        self._thread.shutdown(cancel_futures=True)
        try:
            self._file.close()
        finally:
            self._partial.unlink(missing_ok=True)

    def _stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def _wait_for_encoder(self) -> None:
        wait(self._appended[-1:], timeout=1)
        first_behind = sum(future.done() for future in self._appended)
        for future in self._appended[:first_behind]:
            future.result()
        behind = self._items[first_behind:]
        if not behind:
            return
        with show_progress(behind, by_text=True, unit="joined") as progress:
            for item, future in zip(behind, self._appended[first_behind:], strict=True):
                future.result()
                progress.advance(item)

    def _append_when_ready(self, item: BatchItem) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or item.key in self._ready)
        if self._stopped:
            return
        try:
            with explain_write_errors(self._target.path):
                self._append(item)
        except BaseException:
            self._stop()  # Encoding the rest would be wasted.
            raise

    def _append(self, item: BatchItem) -> None:
        source = self._folder / item.file_name(self._settings.format)
        try:
            audio, rate = soundfile.read(source, dtype="float32")
        except soundfile.LibsndfileError as error:
            advice = "Delete it, and run again with --resume"
            raise OmniError(f"cannot join {source}: {error.error_string} {advice}") from error
        if rate != self._settings.sample_rate or audio.ndim != 1:  # Someone has edited it.
            raise OmniError(
                f"cannot join {source}: it is no longer mono at {self._settings.sample_rate} Hz. "
                "Save it so, or delete it, and run again with --resume"
            )

        pause = self._pause
        chapter = None
        if self._book:
            paragraph = self._book.paragraphs[item.prompt.index]
            chapter = paragraph.chapter
            if chapter:
                pause += CHAPTER_EXTRA
            elif paragraph.new_scene:
                pause += SCENE_EXTRA
        if self.start_seconds:
            self._append_silence(pause / item.speed)
        if chapter:
            self._file.begin_chapter(chapter)
        self.start_seconds.append(self._file.samples / rate)
        self._file.write(normalise_loudness(audio, rate))

    def _append_silence(self, seconds: float) -> None:
        self._file.write(np.zeros(round(seconds * self._settings.sample_rate), np.float32))

    def _write_captions(self, kind: CaptionFormat, joined_files: JoinedFiles) -> None:
        texts = ((self._folder / item.file_name(kind)).read_text("utf-8") for item in self._items)
        cues = captions.joined(zip(texts, self.start_seconds, strict=True), kind)
        content = "".join(cues).encode()
        path = _caption_path(self._target.path, kind)
        joined_files.add(path.name, checksum(content)["sha256"], self._target.whole)
        with atomic_write(path) as file:
            file.write(content)


def _kind(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def _caption_path(path: Path, kind: CaptionFormat) -> Path:
    return path.with_suffix(f".{kind}")


def _tags(book: Book | None) -> dict[str, str]:
    if book is None:
        return {}
    tags = {"title": book.title, "album": book.title, "artist": book.author}
    return {key: value for key, value in tags.items() if value}


def _paragraph_pause(pipeline: Pipeline) -> float:
    """The pause that the pipeline puts between the paragraphs of a single text, if it sets one."""
    for stage in pipeline.stages.values():
        if "paragraph_pause" in stage.input.processor_args:
            return float(stage.input.processor_args["paragraph_pause"])
    return PARAGRAPH_PAUSE
