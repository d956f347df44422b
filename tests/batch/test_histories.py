"""Seeded histories of edits, runs, flags, failures, stops and kills, which must lose nothing."""

import os
import random
import shutil
import threading
from collections import Counter

import pytest

from omni_serve.batch.store import ResultStore
from tests.batch.tones import read_lines

WORDS = "abcdefg"
SETTINGS = ["--speed=2", "--voice=echo", "--format=flac", "--captions=srt", "--seed=5"]
STEPS = 14
USERS_TEXT = b"my own words"


class Killer:
    """Stands in for SIGKILL: it copies the folder before some file operation, to put it back."""

    def __init__(self, workspace, monkeypatch):
        self.folder = workspace.path
        self.copy = workspace.path.with_name(f"{workspace.path.name}-killed")
        self.countdown = 0
        self.lock = threading.RLock()
        for name in ("replace", "unlink", "fsync", "rmdir"):
            monkeypatch.setattr(os, name, self.watching(getattr(os, name)))
        monkeypatch.setattr(ResultStore, "_append", self.watching(ResultStore._append))
        # No second thread may create a file while the copy is being made.
        monkeypatch.setattr("omni_serve.batch.runner._DISK_THREADS", 1)

    def watching(self, operation):
        def watched(*args, **options):
            with self.lock:
                self.countdown -= 1
                if self.countdown == 0:
                    shutil.copytree(self.folder, self.copy, symlinks=True)
                return operation(*args, **options)

        return watched

    def go_back(self):
        """Returns whether the run got as far as the kill."""
        self.countdown = 0
        if not self.copy.exists():
            return False
        for path in sorted(self.folder.rglob("*"), reverse=True):
            if path != self.folder / "out":  # It keeps its inode, as after a real kill.
                path.rmdir() if path.is_dir() else path.unlink()
        shutil.copytree(self.copy, self.folder, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(self.copy)
        return True


def takes(workspace):
    """For each result, its record and its audio, as the next run would find them."""
    probe = workspace.path.with_name(f"{workspace.path.name}-probe")
    shutil.copytree(workspace.out, probe)  # Opening finishes commits, which is the next run's job.
    store = ResultStore(probe)
    store.close()
    records = {key: store[key] for key in store if store[key]["wav"]}
    found = {
        key: (record, (probe / record["wav"]).read_bytes())
        for key, record in records.items()
        if (probe / record["wav"]).exists()
    }
    for record, data in found.values():
        assert len(data) == record["bytes"]
    shutil.rmtree(probe)
    return found


def edit(random, texts):
    at = random.randrange(len(texts))
    match random.choice(["none", "none", "insert", "remove", "replace", "shuffle"]):
        case "insert":
            texts.insert(at, random.choice(WORDS))
        case "remove" if len(texts) > 1:
            del texts[at]
        case "replace":
            texts[at] = random.choice(WORDS)
        case "shuffle":
            random.shuffle(texts)


def as_prompts(texts, with_ids):
    """The prompts, and each one's name: its text and how often that has come so far."""
    seen = Counter()
    names = []
    for text in texts:
        seen[text] += 1
        names.append(f"{text}{seen[text]}")
    if with_ids:
        return [{"id": name, "prompt": name[0]} for name in names], names
    return list(texts), names


def write_over_a_text_file(random, workspace, names):
    """The user edits a result's text, or has a file with the name that a result is to get."""
    ResultStore(workspace.out).close()  # They edit the files that a killed run was about to leave.
    likely = [workspace.out / f"{stem}.txt" for stem in (names[-1], f"{len(names) - 1:05d}")]
    path = random.choice([*likely, *sorted(workspace.out.glob("*[0-9].txt"))])
    path.write_bytes(USERS_TEXT)
    return path


def name_of(record):
    return record["id"] or record["prompt"] + record["key"].rpartition(":")[2]


@pytest.mark.parametrize("seed", range(16))
def test_no_history_loses_a_result_or_touches_a_users_file(workspace, monkeypatch, seed):
    chance = random.Random(seed)
    killer = Killer(workspace, monkeypatch)
    workspace.samples = 800
    workspace.out.mkdir()
    users_files = {"out/notes.txt": b"notes", "out/output_99.wav": b"song"}
    for name, data in users_files.items():
        (workspace.path / name).write_bytes(data)
    texts = list("abcd")
    book = workspace.path / "book.wav"
    book_is_whole = False

    for _ in range(STEPS):
        edit(chance, texts)
        prompts, names = as_prompts(texts, with_ids=seed % 2)
        mode = chance.choice(["--resume"] * 4 + ["--prune", "--overwrite"])
        count = chance.choice([len(texts)] * 2 + [chance.randint(1, len(texts))])
        flags = [mode, f"--num-prompts={count}", "--join=book.wav"]
        flags += [flag for flag in SETTINGS if chance.random() < 0.2]
        trouble = chance.choice(["none", "none", "fail", "stop", "kill", "kill"])
        workspace.failing = set(chance.sample(WORDS, 3)) if trouble == "fail" else set()
        workspace.interrupt_at = chance.choice(texts) if trouble == "stop" else None
        before = takes(workspace)
        old_book = book.read_bytes() if book.exists() else None

        intruder = chance.random() < 0.2 and write_over_a_text_file(chance, workspace, names)

        killer.countdown = chance.randint(1, 40) if trouble == "kill" else 0
        status = workspace.run(prompts, *flags)
        killed = killer.go_back()
        after = takes(workspace)

        if intruder:
            assert intruder.read_bytes() == USERS_TEXT
            for name, data in workspace.files().items():
                if data == USERS_TEXT:  # The user moves it away, and any copy at a new number.
                    (workspace.out / name).unlink()
        if status == 2 and intruder:
            assert after == before
        elif status == 2:
            assert mode == "--resume" and not {r["prompt"] for r, _ in before.values()} & set(texts)
            assert after == before
        for key, (record, data) in before.items():
            name = name_of(record)
            if name not in names and mode != "--resume":
                continue  # It may have been pruned.
            new_record, new_data = after[key]
            if name not in names[:count] or record["prompt"] not in workspace.made:
                assert new_data == data
            if mode != "--overwrite" and "--seed=5" not in flags:
                assert new_record["seed"] == record["seed"]
        for name, data in users_files.items():
            assert (workspace.path / name).read_bytes() == data
        covered_all = status == 0 and count == len(texts)
        if book_is_whole and not covered_all:
            assert book.read_bytes() == old_book
        if covered_all and book.exists() and (not killed or book.read_bytes() != old_book):
            book_is_whole = True

        if status == 0 and not killed:
            for record in workspace.manifest()[:count]:
                assert_made_with(record, flags)
        if status == 0 and not killed and not intruder:
            assert_tidy(workspace, names, count, pruned=mode != "--resume")
            assert workspace.resume(prompts, *flags[1:]) == []


def assert_made_with(record, flags):
    assert (record["speed"] == 2) == ("--speed=2" in flags)
    assert (record["voice"] == "echo") == ("--voice=echo" in flags)
    assert record["wav"].endswith(".flac") == ("--format=flac" in flags)
    assert record["seed"] == 5 or "--seed=5" not in flags


def assert_tidy(workspace, names, count, pruned):
    """The lists have the file's prompts in order, and the folder has nothing that is unlisted."""
    records = workspace.manifest()
    assert [name_of(record) for record in records[:count]] == names[:count]
    assert [names[record["index"]] for record in records] == list(map(name_of, records))
    for record in records[:count]:
        assert record["wav"].split(".")[0] == (record["id"] or f"output_{record['index']}")
    rows = read_lines(workspace.out / "metadata.jsonl")
    assert [row["file_name"] for row in rows] == [r["wav"] for r in records if r["wav"]]

    retired = workspace.out / "manifest.retired.jsonl"
    assert not (pruned and retired.exists())
    records += read_lines(retired) if retired.exists() else []
    listed = {name for record in records for name in record["files"]}
    unlisted = {name for name in workspace.files().keys() - listed if not name.endswith(".jsonl")}
    assert unlisted == {"notes.txt", "output_99.wav"}
    assert not list(workspace.path.glob(".*joining*"))


def test_a_result_that_returns_survives_a_kill_at_any_moment(workspace, monkeypatch):
    killer = Killer(workspace, monkeypatch)
    workspace.samples = 800
    workspace.resume(["a", "b"])
    for moment in range(1, 100):
        assert workspace.resume(["a"]) == []
        killer.countdown = moment
        workspace.run(["a", "b"], "--resume")
        killed = killer.go_back()
        assert workspace.resume(["a", "b"]) == []
        if not killed:
            break
    assert moment > 3 and not killed
