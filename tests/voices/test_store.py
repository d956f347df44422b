import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.voices.store import VoiceExists, VoiceMetadata, VoiceStore, store_at

FORMAT_1 = Path(__file__).with_name("format-1")
"""Written by the first release that stored voices. Never write it again."""


def put(store, name="me", data=b"first", overwrite=False):
    metadata = VoiceMetadata(name=name, kind="recording", created_at=1)
    return store.put(metadata, data, max_voices=10, overwrite=overwrite)


def content(store, name="me"):
    (voice,) = store.find(name)
    return voice.source.read(99)


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def released_folder(tmp_path):
    """A folder with the permissions that the first release gave it."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "voices")
    (folder / ".lock").touch()
    (folder / ".0123.voice-partial").write_bytes(b"half of a recording")
    for path in folder.iterdir():
        path.chmod(0o644)
    folder.chmod(0o755)
    return folder


def test_format_1_is_read(released_folder):
    voices = {name: voice for name, (voice,) in store_at(str(released_folder)).voices.items()}
    assert {name: voice.metadata.kind for name, voice in voices.items()} == {
        "me": "recording",
        "mix": "alias",
        "narrator": "description",
    }
    assert voices["me"].metadata.ref_text == "Grüß dich."
    assert voices["me"].source.read(1 << 20).startswith(b"fLaC")
    assert voices["mix"].metadata.voice == "af_bella(2)+af_sky"
    assert voices["narrator"].metadata.prompt == "Deep and slow."


def test_a_second_process_sees_each_change(tmp_path):
    one, other = VoiceStore(tmp_path / "new"), VoiceStore(tmp_path / "new")
    assert not other.find("me")
    put(one)
    assert content(other, "ME") == b"first"
    put(other, "Me", b"second", overwrite=True)
    assert content(one) == b"second"
    other.delete("me")
    assert one.delete("me") is None


def test_a_file_in_place_of_the_folder_is_refused():
    with pytest.raises(ConfigError, match=r"voices_dir: .* Not a directory"):
        store_at(__file__)


def _killed_while_writing(folder):
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    put(VoiceStore(folder), data=b"second", overwrite=True)


def test_a_kill_in_mid_write_leaves_the_old_voice_and_no_lock(tmp_path):
    put(VoiceStore(tmp_path))
    code = "import sys, tests.voices.test_store as t; t._killed_while_writing(t.Path(sys.argv[1]))"
    writer = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=FORMAT_1.parents[2])
    assert writer.returncode == -signal.SIGKILL and list(tmp_path.glob("*partial"))
    assert content(VoiceStore(tmp_path)) == b"first"
    put(VoiceStore(tmp_path), "other")
    assert not list(tmp_path.glob("*partial"))


def newer(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("voice.json", json.dumps({"format": 2, "name": ["me"]}))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(newer, "needs a newer omni-serve"), (lambda path: os.truncate(path, 40), "not a zip")],
)
def test_a_damaged_or_newer_entry_is_reported_once_and_left_alone(tmp_path, caplog, spoil, cause):
    spoil(path := put(VoiceStore(tmp_path)).path)
    before = path.read_bytes()
    store = VoiceStore(tmp_path)
    put(store, "other")
    assert list(store.voices) == ["other"] and store.delete("me") is None
    with pytest.raises(InvalidRequest, match="left alone"):
        put(store, overwrite=True)
    assert path.read_bytes() == before
    assert caplog.text.count(path.name) == 1 and cause in caplog.text


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 1000), st.integers(0, 255))
def test_no_changed_byte_gives_another_recording_or_another_error(tmp_path, at, byte):
    shutil.rmtree(folder := tmp_path / "voices", ignore_errors=True)
    path = put(VoiceStore(folder)).path
    data = bytearray(path.read_bytes())
    data[at % len(data)] = byte
    path.write_bytes(data)
    for (voice,) in VoiceStore(folder).voices.values():
        try:
            assert voice.source.read(99) == b"first"
        except InvalidRequest as error:
            assert "cannot be read" in str(error)


@pytest.mark.parametrize(("first", "second"), [("ann", "ANN"), ("Zo\u00eb", "zoe\u0308")])
def test_a_name_is_taken_in_every_spelling(tmp_path, first, second):
    store = VoiceStore(tmp_path)
    put(store, first)
    with pytest.raises(VoiceExists):
        put(store, second, b"second")
    assert content(store, second) == b"first"


def test_of_servers_that_race_for_a_name_one_wins_and_its_recording_stays(tmp_path):
    names = ["ann", "ANN", "Ann", "aNn"]
    all_have_checked = threading.Barrier(len(names))

    def upload(name):
        store = VoiceStore(tmp_path)  # Stores share nothing but the folder, as processes do.
        store.check_put(name, max_voices=10, overwrite=False)
        all_have_checked.wait(60)
        try:
            return put(store, name, name.encode()).metadata.name
        except VoiceExists:
            return None

    with ThreadPoolExecutor(len(names)) as pool:
        (winner,) = filter(None, pool.map(upload, names))
    assert content(VoiceStore(tmp_path), "ann") == winner.encode()


@pytest.mark.parametrize("exists", [False, True])
def test_the_folder_and_its_files_are_private(tmp_path, usual_umask, exists):
    folder = tmp_path / "voices"
    if exists:
        folder.mkdir()
    put(VoiceStore(folder))
    assert mode(folder) == 0o700
    assert {mode(path) for path in folder.iterdir()} == {0o600}


def test_what_an_earlier_release_left_open_is_private_once_it_is_opened(released_folder):
    store = store_at(str(released_folder))
    assert mode(released_folder) == 0o700
    assert {mode(path) for path in released_folder.iterdir()} == {0o600}
    put(store, "other")
    assert not list(released_folder.glob("*partial"))


def test_the_operators_files_and_their_folder_keep_their_permissions(released_folder, usual_umask):
    own = released_folder / "ann.wav"
    elsewhere = released_folder.parent / "elsewhere"
    for path in (own, elsewhere):
        path.write_bytes(b"the operator's")
    (released_folder / "link.voice").symlink_to(elsewhere)
    store = store_at(str(released_folder))
    assert [mode(path) for path in (released_folder, own, elsewhere)] == [0o755, 0o644, 0o644]
    assert mode(store.find("me")[0].path) == 0o600


ODD_ENTRIES = {
    "a looping link": lambda path: path.symlink_to(path.name),
    "a dangling link": lambda path: path.symlink_to("absent"),
    "a link through a file": lambda path: path.symlink_to(f"{__file__}/below"),
    "a link that is too long": lambda path: path.symlink_to("a" * 300),
    "a pipe": os.mkfifo,
    "a folder": os.mkdir,
}


@pytest.mark.parametrize("name", ["odd.wav", "odd.voice", "odd.onnx"])
@pytest.mark.parametrize("kind", ODD_ENTRIES)
def test_an_odd_entry_is_reported_once_and_harms_no_other_voice(tmp_path, caplog, kind, name):
    ODD_ENTRIES[kind](tmp_path / name)
    ODD_ENTRIES[kind](tmp_path / ".odd.voice-partial")
    store = store_at(str(tmp_path))
    put(store)
    assert list(store.voices) == ["me"] and content(store) == b"first"
    assert store.delete("me")
    assert caplog.text.count(f"{name} is no usable voice") == 1


def test_a_folder_that_becomes_unreadable_offers_nothing_until_it_is_back(tmp_path, caplog):
    folder = tmp_path / "voices"
    store = VoiceStore(folder)
    put(store)
    folder.rename(tmp_path / "moved")
    folder.symlink_to(folder.name)
    assert store.voices == {} and not store.find("me")
    assert caplog.text.count("no stored voice can be used") == 1
    folder.unlink()
    (tmp_path / "moved").rename(folder)
    assert content(store) == b"first"


def test_files_that_share_a_name_are_all_found_and_reported_once(tmp_path, caplog):
    for name in ("ann.wav", "ann.bin"):
        (tmp_path / name).write_bytes(b"data")
    store = VoiceStore(tmp_path)
    put(store, "other")
    assert [voice.metadata.kind for voice in store.find("ann")] == ["embedding", "recording"]
    assert caplog.text.count("the files ann.bin and ann.wav are each") == 1


@pytest.mark.parametrize("copy", ["0 first.voice", "z last.voice"])
def test_no_copy_outlives_a_delete_or_an_overwrite(tmp_path, copy):
    store = VoiceStore(tmp_path)
    shutil.copy(put(store).path, tmp_path / copy)
    assert content(VoiceStore(tmp_path)) == b"first"
    path = put(store, data=b"second", overwrite=True).path
    assert content(store) == b"second"

    shutil.copy(path, tmp_path / copy)
    assert store.delete("me")
    assert not VoiceStore(tmp_path).voices and not list(tmp_path.glob("*.voice"))


def test_a_voice_that_the_operators_file_would_keep_alive_is_not_deleted(tmp_path):
    store = VoiceStore(tmp_path)
    uploaded = put(store).path
    (tmp_path / "me.wav").write_bytes(b"the operator's")
    with pytest.raises(InvalidRequest, match=r"me\.wav is a file that the operator put"):
        store.delete("me")
    assert uploaded.exists() and (tmp_path / "me.wav").exists()
