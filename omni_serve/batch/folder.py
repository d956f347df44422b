"""A run's view of its results folder: what is still to make, and what may be replaced.

A result goes only when its own successor is whole, or in `prune`. A file that no run wrote, or that
someone has edited since, is never touched: a run that would need its name is refused.
"""

import io
import json
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import cast

from omni_serve.audio.encode import Encoder
from omni_serve.batch.manifest import FORMAT, RETIRED_FOLDER, Record, checksum, short_digest
from omni_serve.batch.metadata import DatasetMetadata
from omni_serve.batch.plan import BatchItem
from omni_serve.batch.settings import CAPTION_FORMATS, CaptionFormat, RunSettings
from omni_serve.batch.store import FileState, ResultStore
from omni_serve.errors import ConfigError
from omni_serve.files import explain_write_errors
from omni_serve.text import pronunciations_in
from omni_serve.text.captions import captions
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.types.results import Result, Word
from omni_serve.types.verdict import Fault, Verdict


class ResultsFolder:
    """Nothing in the folder changes until a first result is saved or `update_lists` is called.

    `save`, `record_verdict` and `record_failure` may be called on several threads at once.
    """

    def __init__(
        self,
        store: ResultStore,
        metadata: DatasetMetadata,
        items: list[BatchItem],
        settings: RunSettings,
        source: Path | None = None,
    ) -> None:
        """`items` are all the prompts of the file `source`, asked for or not."""
        self.path = store.path
        self.changed = False
        """Whether this run has saved a result or recorded a failure."""
        self._store = store
        self._items = items
        self._settings = settings
        self._source = source and _source_name(source, store.path)
        self._lock = threading.Lock()
        self._metadata = metadata
        self._kept: set[str] = set()

    def shares_a_prompt(self) -> bool:
        """Whether the folder is empty, or has a result of one of this run's prompts.

        Two files may number their prompts alike, so an equal id counts only within one file.
        """
        for item in filter(self.has_result, self._items):
            if self._store[item.key].get("source") == self._source:
                return True
        made = [key for key in self._store if self._store[key]["files"]]
        if not made:
            return True
        contents = {short_digest(item.prompt.content) for item in self._items}
        return any(short_digest(record["prompt"]) in contents for record in self._records(made))

    def has_result(self, item: BatchItem) -> bool:
        """Whether the prompt has files here, up to date or not."""
        return item.key in self._store and bool(self._store[item.key]["files"])

    def has_take(self, item: BatchItem) -> bool:
        """Whether the stored result is the one that the item asks for, so no model need run."""
        if item.key not in self._store:
            return False
        record = self._store[item.key]
        if not item.is_met_by(record):
            return False
        for name, written in record["checksums"].items():
            state = self._store.file_state(name, written, exact=False)
            if state in (FileState.MISSING, FileState.TRUNCATED):
                return False
        missing = set(self._suffixes()) - set(map(_suffix, record["files"]))
        if "words" in record:
            missing -= set(CAPTION_FORMATS)
        return not missing

    def seed_for(self, item: BatchItem) -> int | None:
        """A remade take keeps its recorded seed, unless another is asked for."""
        if self.has_result(item) and item.accepts_seed_of(self._store[item.key]):
            return self._store[item.key]["seed"]
        return item.seed

    def is_verified(self, item: BatchItem) -> bool:
        return "verification" in self._store[item.key]

    def faults(self, item: BatchItem) -> list[Fault]:
        """What `--verify` found in the stored take, unless someone has edited that since."""
        if item.key not in self._store:
            return []
        record = self._store[item.key]
        name = record["wav"]
        if not name or "verification" not in record or not record["verification"]["faults"]:
            return []
        if self._store.file_state(name, record["checksums"][name]) is not FileState.WHOLE:
            return []
        return [Fault(**fields) for fields in record["verification"]["faults"]]

    def is_edited(self, item: BatchItem) -> bool:
        """Whether someone has changed a file of the stored take, which must then stay."""
        checksums = self._store[item.key]["checksums"]
        states = (self._store.file_state(name, written) for name, written in checksums.items())
        return FileState.EDITED in states

    def audio_digest(self, item: BatchItem) -> str | None:
        if item.key not in self._store:
            return None
        record = self._store[item.key]
        return record["wav"] and record["checksums"][record["wav"]]["sha256"]

    def read_take(self, item: BatchItem, max_seconds: float) -> Result:
        """As much of the stored result as it takes to verify it."""
        from omni_serve.audio.decode import decode_audio  # It imports PyAV, which is slow.

        record = self._store[item.key]
        data = self._read(item.file_name(self._settings.format))
        return Result(
            text=record["text"] or "",
            reasoning="",
            tool_calls=[],
            token_ids=[],
            audio=decode_audio(data, SAMPLE_RATE, max_seconds),
            words=[],
            warnings=record["warnings"],
            finish_reason=record["finish_reason"] or "stop",
            seed=record["seed"] or 0,
            voice=record["voice"],
            prompt_tokens=0,
            spoken_text=record.get("spoken_text"),
        )

    def departed(self) -> list[str]:
        """The keys of the results whose prompts are not in the file."""
        current = {item.key for item in self._items}
        return [key for key in self._store if key not in current and self._store[key]["files"]]

    def check_names(self, to_make: Iterable[BatchItem], to_keep: Iterable[BatchItem]) -> None:
        """Refuses a run that would have to replace a file that is not its own."""
        for item in to_make:
            suffixes = {*self._suffixes(), *self._caption_formats(item)}
            for suffix in sorted(suffixes):
                self._check_name(item.file_name(suffix), item)
        for item in to_keep:
            for name in self._missing_names(item):
                self._check_name(name, item)

    def keep(self, item: BatchItem) -> None:
        """Brings the files of a take that still holds up to date, without making it again.

        A numbered prompt that has moved gets its new number, and captions come from the recorded
        word timings.
        """
        self._kept.add(item.key)
        missing = self._missing_names(item)
        if not missing:
            return
        record = self._store[item.key]
        stored = {_suffix(name): name for name in record["files"]}
        files = {}
        checksums = {
            item.file_name(suffix): record["checksums"][name] for suffix, name in stored.items()
        }
        for name in missing:
            if _suffix(name) in stored:
                files[name] = self._read(stored[_suffix(name)])
            else:
                words = [Word(*word) for word in record["words"]]
                files[name] = captions(words, cast(CaptionFormat, _suffix(name))).encode()
                checksums[name] = checksum(files[name])
        record["files"] = list(checksums)
        record["checksums"] = checksums
        if record["wav"]:
            record["wav"] = item.file_name(_suffix(record["wav"]))
        self._commit(item, record, files)

    def save(self, item: BatchItem, result: Result) -> None:
        files = self._render(item, result)
        record = self._new_record(item, result.seed)
        if item.seed is not None and item.seed % 2**63 != result.seed:
            record["asked_seed"] = item.seed % 2**63
        record["text"] = result.text
        record["voice"] = result.voice
        record["finish_reason"] = result.finish_reason
        record["warnings"] = result.warnings
        record["files"] = list(files)
        record["checksums"] = {name: checksum(data) for name, data in files.items()}
        if result.audio is not None:
            audio_name = item.file_name(self._settings.format)
            record["wav"] = audio_name
            record["seconds"] = round(len(result.audio) / result.sample_rate, 3)
            record["bytes"] = len(files[audio_name])
            record["spoken_text"] = result.spoken_text
            if result.spoken_text is None:  # The talker was given the text as it is.
                record["spoken_text"] = result.text.strip()
        if result.transcript:
            record["transcript"] = result.transcript.text
        pronunciations = _pronunciations_by_stage(item, result)
        if pronunciations:
            record["pronunciations"] = pronunciations
        if result.words:
            record["words"] = [(w.text, round(w.start, 3), round(w.end, 3)) for w in result.words]
        self._commit(item, record, files)

    def record_verdict(self, item: BatchItem, verdict: Verdict, num_takes: int) -> None:
        with self._lock:
            self._begin_changes()
            record = self._store[item.key]
            faults = [asdict(fault) for fault in verdict.faults]
            record["verification"] = {"takes": num_takes, "faults": faults}
            self._store.commit(record)

    def record_failure(self, item: BatchItem, error: str, seed: int | None) -> None:
        """A result that the prompt already has stays, with the error noted on its line."""
        with self._lock:
            if self.has_result(item):
                record = self._store[item.key]
                record["remake_error"] = error
            else:
                record = self._new_record(item, seed)
                record["error"] = error
            self._begin_changes()
            self._store.commit(record)

    def prune(self) -> int:
        """Removes the results whose prompts are not in the file, and returns their number."""
        departed = self.departed()
        for key in departed:
            self._begin_changes()
            self._store.remove(key)
        return len(departed)

    def update_lists(self) -> None:
        """Makes the manifest and the data set list the file's prompts, in their order."""
        keys = self._follow_prompt_file()
        if self._metadata.exists() and not self._store.needs_rewrite(keys):
            return
        with_prompts = not self._settings.verbatim
        with self._metadata.replacing(lambda: self._records(keys), with_prompts):
            self._store.rewrite(keys)

    def _follow_prompt_file(self) -> list[str]:
        """Brings the lines of the file's prompts up to date, and returns their keys in order."""
        keys = []
        for item in self._items:
            if item.key not in self._store:
                continue
            record = self._store[item.key]
            before = record.copy()
            _describe_line(record, item)
            if item.key in self._kept:
                record.pop("remake_error", None)
            if record != before or item.prompt.columns:  # To Python, 1 and true are equal.
                self._store.remember(record)
            keys.append(item.key)
        for key in set(self._store).difference(keys):
            if not self._store[key]["files"]:  # A failure, of a prompt that is gone.
                self._store.remove(key)
        return keys

    def _begin_changes(self) -> None:
        """Drops any torn line before the first append, and the data set's list, soon stale."""
        if not self.changed:
            self._metadata.remove()
            self._store.rewrite(self._follow_prompt_file())
            self.changed = True

    def _commit(self, item: BatchItem, record: Record, files: dict[str, bytes]) -> None:
        try:
            self._store.stage(record, files)
            with self._lock:
                for name in files:
                    self._check_name(name, item)
                self._begin_changes()
                for name in files:
                    owner = self._store.owner(name)
                    if owner is not None and owner["key"] != item.key:
                        self._move_aside(owner)
                self._store.commit(record)
        except BaseException:
            self._store.unstage(record)
            raise

    def _move_aside(self, record: Record) -> None:
        """Moves a result to the folder of retired files, since another prompt needs its names."""
        tag = short_digest([record["key"], record["checksums"]])[:8]
        files = {}
        checksums = {}
        for name, written in record["checksums"].items():
            old_path = PurePosixPath(name)
            new_name = f"{RETIRED_FOLDER}/{old_path.stem}-{tag}{old_path.suffix}"
            checksums[new_name] = written
            if (self.path / name).is_file():
                files[new_name] = self._read(name)
            if name == record["wav"]:
                record["wav"] = new_name
        record["files"] = list(checksums)
        record["checksums"] = checksums
        try:
            self._store.stage(record, files)
            self._store.commit(record)
        except BaseException:
            self._store.unstage(record)
            raise

    def _check_name(self, name: str, item: BatchItem) -> None:
        path = self.path / name
        if not os.path.lexists(path) or self._was_torn(item):
            return
        owner = self._store.owner(name)
        listed_name = owner and self._store.listed_name(owner, name)
        if not owner or not listed_name:
            raise ConfigError(
                f"the results would replace {path}, which no run has listed as its own. Move it "
                "away, or choose another folder with --output-wav"
            )
        if self._store.file_state(name, owner["checksums"][listed_name]) is FileState.EDITED:
            raise ConfigError(
                f"the results would replace {path}, which has been edited since a run wrote it. "
                "Move it away, or choose another folder with --output-wav"
            )

    def _was_torn(self, item: BatchItem) -> bool:
        if self._store.torn is None:
            return False
        index, id = self._store.torn
        return id == item.prompt.id and (id is not None or index == item.prompt.index)

    def _suffixes(self) -> list[str]:
        """The suffixes of the files that this run asks for."""
        suffixes = []
        if self._settings.writes_text:
            suffixes.append("txt")
        if self._settings.writes_audio:
            suffixes.append(self._settings.format)
        suffixes.extend(self._settings.captions)
        return suffixes

    def _caption_formats(self, item: BatchItem) -> list[CaptionFormat]:
        """A new take gets the captions that the run asks for, and those that the old take had."""
        had: list[str] = []
        if item.key in self._store and self._settings.writes_audio:
            had = [_suffix(name) for name in self._store[item.key]["files"]]
        return [kind for kind in CAPTION_FORMATS if kind in self._settings.captions or kind in had]

    def _missing_names(self, item: BatchItem) -> list[str]:
        """The names that a kept take should have and does not."""
        stored = self._store[item.key]["files"]
        suffixes = dict.fromkeys([*map(_suffix, stored), *self._suffixes()])
        return [name for name in map(item.file_name, suffixes) if name not in stored]

    def _render(self, item: BatchItem, result: Result) -> dict[str, bytes]:
        settings = self._settings
        files = {}
        if settings.writes_text:
            files[item.file_name("txt")] = _text_file(item, result).encode()
        if result.audio is not None:
            encoded = io.BytesIO()
            Encoder(settings.format, settings.sample_rate, encoded).feed(result.audio, last=True)
            files[item.file_name(settings.format)] = encoded.getvalue()
        for kind in self._caption_formats(item):
            if result.words or kind in settings.captions:
                files[item.file_name(kind)] = captions(result.words, kind).encode()
        return files

    def _new_record(self, item: BatchItem, seed: int | None) -> Record:
        record: Record = {
            "index": item.prompt.index,
            "id": item.prompt.id,
            "prompt": item.prompt.content,
            "text": None,
            "spoken_text": None,
            "wav": None,
            "seconds": None,
            "bytes": None,
            "voice": item.voice.name,
            "seed": seed,
            "speed": item.speed,
            "finish_reason": None,
            "error": None,
            "fingerprint": item.fingerprint,
            "warnings": [],
            "files": [],
            "format": FORMAT,
            "key": item.key,
            "checksums": {},
            "recipe": item.recipe.as_json(),
        }
        _describe_line(record, item)
        if self._source:
            record["source"] = self._source
        return record

    def _records(self, keys: Sequence[str]) -> Iterator[Record]:
        return (self._store[key] for key in keys)

    def _read(self, name: str) -> bytes:
        with explain_write_errors(self.path / name):
            return (self.path / name).read_bytes()


def _source_name(source: Path, folder: Path) -> str:
    """Tells `en/lines.csv` from `de/lines.csv`, shows no path, and survives a move of both."""
    way_there = os.path.relpath(source.resolve(), folder.resolve())
    return f"{source.name}#{short_digest(way_there)[:8]}"


def _describe_line(record: Record, item: BatchItem) -> None:
    """Records what may change about a prompt's line while its result stays."""
    record["index"] = item.prompt.index
    record.pop("columns", None)
    record.pop("variant", None)
    if item.prompt.columns:
        record["columns"] = item.prompt.columns
    variant = item.prompt.variant
    if variant:
        record["variant"] = variant


def _suffix(name: str) -> str:
    return name.rpartition(".")[2]


def _text_file(item: BatchItem, result: Result) -> str:
    """The prompt and the reply, laid out as vLLM-Omni's example script writes them."""
    prompt = item.prompt.content
    if not isinstance(prompt, str):
        prompt = json.dumps(prompt, ensure_ascii=False)
    if result.transcript:
        prompt = "\n".join(filter(None, [result.transcript.text, prompt]))
    return f"Prompt:\n{prompt}\nvllm_text_output:\n{result.text.strip()}\n"


def _pronunciations_by_stage(item: BatchItem, result: Result) -> dict[str, dict[str, str]]:
    """The entries of each stage's own table that the result's text holds.

    A later run compares them with what it finds in the same way, with no model loaded.
    """
    by_stage = {}
    for name, stage in item.recipe.stages.items():
        if not stage.pronunciations:
            continue
        applied = pronunciations_in(item.prompt.parsed or result.text, stage.pronunciations)
        if applied:
            by_stage[name] = applied
    return by_stage
