"""A run's output folder. A result exists once its line is in the manifest, after its files."""

import errno
import fcntl
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import soundfile

from omni_serve.cli.atomic import PARTIAL, write_file, writing
from omni_serve.cli.plan import Settings, Task
from omni_serve.errors import ConfigError, OmniError
from omni_serve.text.captions import captions
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.types.results import Result

MANIFEST = "manifest.jsonl"
_NUMBERED = re.compile(r"output_\d+\.wav|\d{5}\.txt")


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

    def save(self, task: Task, result: Result) -> None:
        self.begin()
        audio = result.audio
        read_aloud = self._settings.verbatim and isinstance(task.prompt.content, str)
        text = task.prompt.content if read_aloud else result.text
        files = self._render(task, result, text)
        try:
            for name, data in files.items():
                write_file(self.path / name, [data])
            self._append(
                task,
                text=text,
                wav=None if audio is None else task.file("wav"),
                seconds=None if audio is None else round(len(audio) / result.sample_rate, 3),
                voice=result.voice,
                seed=result.seed,
                finish_reason=result.finish_reason,
                warnings=result.warnings,
                files=list(files),
                **({"transcript": result.transcript.text} if result.transcript else {}),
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
        if self._begun:
            return
        self._rewrite()
        self._begun = True
        for name in os.listdir(self.path):
            if name in self._stale or name.endswith(PARTIAL):
                with writing(self.path / name):
                    (self.path / name).unlink()
        self._stale.clear()

    def close(self) -> None:
        """Put the manifest in the prompts' order."""
        try:
            if self._begun and list(self._offsets) != sorted(self._offsets):
                self._rewrite()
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
        by_name = {name: task for task in self._tasks for name in map(task.file, ("txt", "wav"))}
        kept: set[str] = set()
        for offset, record in self._records():
            self._stale.update(record["files"])
            task = by_name.get(record["files"][0])
            same = task is not None and record.get("fingerprint") in task.fingerprints
            if keep and task is not None and same and self._intact(record):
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

    def _intact(self, record: dict[str, Any]) -> bool:
        wav_bytes = 2 * SAMPLE_RATE * ((record.get("seconds") or 0) - 0.001)
        for name in record["files"]:
            path = self.path / name
            if not path.is_file() or (
                name == record.get("wav") and path.stat().st_size < wav_bytes
            ):
                return False
        return True

    def _render(self, task: Task, result: Result, text: str) -> dict[str, bytes]:
        files = {}
        if "text" in self._settings.modalities or self._settings.verbatim:
            prompt = task.prompt.content
            shown = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
            if result.transcript:
                shown = "\n".join(filter(None, [result.transcript.text, shown]))
            lines = f"Prompt:\n{shown}\nvllm_text_output:\n{text.strip()}\n"
            files[task.file("txt")] = lines.encode()
        if result.audio is not None:
            wav = io.BytesIO()
            soundfile.write(wav, result.audio, result.sample_rate, "PCM_16", format="WAV")
            files[task.file("wav")] = wav.getvalue()
        if kind := self._settings.captions:
            files[task.file(kind)] = captions(result.words, kind).encode()
        return files

    def _append(self, task: Task, **outcome: Any) -> None:
        record = {
            "index": task.prompt.index,
            "id": task.prompt.id,
            "prompt": task.prompt.content,
            "text": None,
            "wav": None,
            "seconds": None,
            "voice": task.voice.name,
            "seed": task.seed,
            "finish_reason": None,
            "error": None,
            "fingerprint": task.fingerprint,
            "warnings": [],
            "files": [],
        }
        line = _line(record | outcome)
        with writing(self._manifest), self._manifest.open("ab", buffering=0) as file:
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

        def lines() -> Iterator[bytes]:
            position = 0
            with self._manifest.open("rb") as old:
                for index in sorted(self._offsets):
                    old.seek(self._offsets[index])
                    # A prompt with an id keeps its result when it moves within its file.
                    line = _line(json.loads(old.readline()) | {"index": index})
                    offsets[index] = position
                    position += len(line)
                    yield line

        write_file(self._manifest, lines() if self._offsets else [])
        self._offsets = offsets


def _line(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False)
    # JSON allows these raw, but many readers split lines at them.
    text = re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda m: f"\\u{ord(m[0]):04x}", text)
    return f"{text}\n".encode()
