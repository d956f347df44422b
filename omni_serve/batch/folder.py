"""A run's output folder. A result exists once its line is in the manifest, after its files."""

import errno
import fcntl
import io
import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import soundfile

from omni_serve.audio.encode import Encoder
from omni_serve.batch import metadata
from omni_serve.batch.atomic import PARTIAL, json_line, write_file, writing
from omni_serve.batch.plan import Task, text_of
from omni_serve.batch.settings import FORMATS, Settings
from omni_serve.errors import ConfigError, OmniError
from omni_serve.text.captions import captions
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.types.results import Result

MANIFEST = "manifest.jsonl"
_NUMBERED = re.compile(rf"output_\d+\.({'|'.join(FORMATS)})|\d{{5}}\.txt")


class Folder:
    """Nothing in it changes until the first new result, so a run that cannot start loses none."""

    def __init__(self, path: Path, tasks: list[Task], settings: Settings, mode: str | None) -> None:
        """`mode` is "resume", "overwrite" or None."""
        self.path, self._tasks, self._settings = path, tasks, settings
        self._manifest = path / MANIFEST
        self._offsets: dict[int, int] = {}
        """For each prompt that has a line in the manifest, where it starts."""
        self._stale: set[str] = set()
        self._begun = False
        self._one_at_a_time = threading.Lock()
        self._lock = self._claim()
        try:
            if mode is None and self._has_results():
                raise ConfigError(
                    f"{path} already holds results. Add --resume to keep those that are done and "
                    "unchanged, or --overwrite to replace them"
                )
            self._survey(keep=mode == "resume")
        except BaseException:
            os.close(self._lock)
            raise

    def has(self, task: Task) -> bool:
        return task.prompt.index in self._offsets

    def save(self, task: Task, result: Result, spoken: str | None = None) -> None:
        """It and `fail` may be called on several threads at once."""
        audio, name, files = result.audio, task.file(task.format), self._render(task, result)
        self.begin()
        try:
            for file, data in files.items():
                write_file(self.path / file, [data])
            self._append(
                task,
                text=result.text,
                spoken_text=spoken,
                wav=None if audio is None else name,
                seconds=None if audio is None else round(len(audio) / result.sample_rate, 3),
                bytes=None if audio is None else len(files[name]),
                voice=result.voice,
                seed=result.seed,
                finish_reason=result.finish_reason,
                warnings=result.warnings,
                files=list(files),
                **({"transcript": result.transcript.text} if result.transcript else {}),
                **_pronounced(task, result.text),
            )
        except OmniError:
            for name in files:
                with suppress(OSError):  # the error on its way out already says what is wrong
                    (self.path / name).unlink()
            raise

    def fail(self, task: Task, error: str, seed: int | None) -> None:
        self.begin()
        self._append(task, error=error, seed=seed)

    def begin(self) -> None:
        """Remove the results that no longer hold."""
        with self._one_at_a_time:
            if self._begun:
                return
            self._rewrite()
            self._begun = True
            metadata.remove(self.path)
            for name in os.listdir(self.path):
                if name in self._stale or name.endswith(PARTIAL):
                    with writing(self.path / name):
                        (self.path / name).unlink()
            self._stale.clear()

    def close(self) -> None:
        """Put the manifest in the prompts' order, and list the audio as a data set."""
        try:
            if self._begun and list(self._offsets) != sorted(self._offsets):
                self._rewrite()
            # A folder that has nothing but an earlier release's results stays as it was.
            if self._begun and any(r.keys() & {"spoken_text", "columns"} for r in self._heard()):
                metadata.write(self.path, self._heard, with_prompts=not self._settings.verbatim)
        finally:
            os.close(self._lock)

    def _claim(self) -> int:
        try:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                probe = self.path / f".{os.getpid()}{PARTIAL}"
                probe.touch()
                probe.unlink(missing_ok=True)
                lock = os.open(self.path, os.O_RDONLY)
        except OmniError as error:
            raise ConfigError(str(error)) from error
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EWOULDBLOCK:  # any other: this file system has no such locks
                os.close(lock)
                raise ConfigError(f"another run is writing to {self.path}") from error
        return lock

    def _has_results(self) -> bool:
        names = set(os.listdir(self.path))
        ours = (name for task in self._tasks for name in task.files)
        numbered = any(_NUMBERED.fullmatch(name) for name in names)
        return MANIFEST in names or numbered or not names.isdisjoint(ours)

    def _survey(self, keep: bool) -> None:
        by_name = {name: task for task in self._tasks for name in task.files[:2]}
        kept: set[str] = set()
        for offset, record in self._records():
            self._stale.update(record["files"])
            task = by_name.get(record["files"][0])
            if keep and task is not None and task.made(record) and self._intact(record):
                self._offsets[task.prompt.index] = offset
                kept.update(record["files"])
        # A killed run may have left files that it never listed.
        self._stale.update(name for name in os.listdir(self.path) if name in by_name)
        self._stale -= kept

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The manifest's finished results, each with its line's offset."""
        if not self._manifest.exists():
            return
        with writing(self._manifest), self._manifest.open("rb") as file:
            offset = 0
            for line in file:
                try:
                    record = json.loads(line)
                except ValueError:
                    record = None  # torn by a kill; that prompt runs again
                files = record.get("files") if isinstance(record, dict) else None
                if files and isinstance(files, list) and all(isinstance(f, str) for f in files):
                    yield offset, record
                offset += len(line)

    def _heard(self) -> Iterator[dict[str, Any]]:
        return (record for _, record in self._records() if record.get("wav"))

    def _intact(self, record: dict[str, Any]) -> bool:
        size = record.get("bytes") or 2 * SAMPLE_RATE * ((record.get("seconds") or 0) - 0.001)
        for name in record["files"]:
            path = self.path / name
            if not path.is_file() or (name == record.get("wav") and path.stat().st_size < size):
                return False
        return True

    def _render(self, task: Task, result: Result) -> dict[str, bytes]:
        files = {}
        if "text" in self._settings.modalities or self._settings.verbatim:
            prompt = task.prompt.content
            shown = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
            if result.transcript:
                shown = "\n".join(filter(None, [result.transcript.text, shown]))
            lines = f"Prompt:\n{shown}\nvllm_text_output:\n{result.text.strip()}\n"
            files[task.file("txt")] = lines.encode()
        if result.audio is not None:
            file = io.BytesIO()
            if (task.format, rate := self._settings.sample_rate) == ("wav", result.sample_rate):
                # It rounds otherwise than the encoder, and a seed must give the bytes it gave.
                soundfile.write(file, result.audio, rate, "PCM_16", format="WAV")
            else:
                Encoder(task.format, rate, file).feed(result.audio, last=True)
            files[task.file(task.format)] = file.getvalue()
        if kind := self._settings.captions:
            files[task.file(kind)] = captions(result.words, kind).encode()
        return files

    def _append(self, task: Task, **outcome: Any) -> None:
        record = {
            "index": task.prompt.index,
            "id": task.prompt.id,
            "prompt": task.prompt.content,
            "text": None,
            "spoken_text": None,
            "wav": None,
            "seconds": None,
            "bytes": None,
            "voice": task.voice.name,
            "seed": task.seed,
            "speed": task.speed,
            "finish_reason": None,
            "error": None,
            "fingerprint": task.fingerprint,
            "warnings": [],
            "files": [],
        }
        line = json_line(_updated(record | outcome, task))
        with (
            self._one_at_a_time,
            writing(self._manifest),
            self._manifest.open("ab", buffering=0) as file,
        ):
            offset = file.tell()
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError:
                file.truncate(offset)
                raise
            self._offsets[task.prompt.index] = offset

    def _rewrite(self) -> None:
        offsets: dict[int, int] = {}
        tasks = {task.prompt.index: task for task in self._tasks}

        def lines() -> Iterator[bytes]:
            position = 0
            with self._manifest.open("rb") as old:
                for index in sorted(self._offsets):
                    old.seek(self._offsets[index])
                    line = json_line(_updated(json.loads(old.readline()), tasks[index]))
                    offsets[index] = position
                    position += len(line)
                    yield line

        write_file(self._manifest, lines() if self._offsets else [])
        self._offsets = offsets


def _updated(record: dict[str, Any], task: Task) -> dict[str, Any]:
    """With what may change while a result stays: its place in the file, and the user's columns."""
    record = record | {"index": task.prompt.index, "columns": task.prompt.columns}
    if not task.prompt.columns:
        del record["columns"]
    if task.recipe.is_finer and record["fingerprint"] != task.fingerprint:
        # It is of an earlier release, and the next change is to be judged exactly.
        record |= {"fingerprint": task.fingerprint, **_pronounced(task, text_of(record))}
    return record


def _pronounced(task: Task, text: str) -> dict[str, Any]:
    held = task.recipe.pronunciations(text)
    return {"pronunciations": held} if held else {}
