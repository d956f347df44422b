import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.voices.entry import VoiceMetadata
from omni_serve.voices.store import VoiceStore, store_at

FORMAT_1 = Path(__file__).with_name("format-1")
"""Written by the first release that stored voices. Never write it again."""


def put(store, name="me", data=b"first"):
    return store.put(VoiceMetadata(name=name, kind="recording", created_at=1), data, 10)


def test_format_1_is_read():
    voices = VoiceStore(FORMAT_1).voices
    assert {name: voice.facts.kind for name, voice in voices.items()} == {
        "me": "recording",
        "mix": "alias",
        "narrator": "description",
    }
    assert voices["me"].facts.ref_text == "Grüß dich."
    assert voices["me"].source.read(1 << 20).startswith(b"fLaC")
    assert voices["mix"].facts.voice == "af_bella(2)+af_sky"
    assert voices["narrator"].facts.prompt == "Deep and slow."


def test_a_second_process_sees_each_change(tmp_path):
    one, other = VoiceStore(tmp_path / "new"), VoiceStore(tmp_path / "new")
    assert other.get("me") is None
    put(one)
    assert other.get("ME").source.read(99) == b"first"
    put(other, "Me", b"second")
    other.delete("me")
    assert one.delete("me") is None


def test_a_file_in_place_of_the_folder_is_refused():
    with pytest.raises(ConfigError, match=r"voices_dir: .* Not a directory"):
        store_at(__file__)


def _killed_while_writing(folder):
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    put(VoiceStore(folder), data=b"second")


def test_a_kill_in_mid_write_leaves_the_old_voice_and_no_lock(tmp_path):
    put(VoiceStore(tmp_path))
    code = "import sys, tests.voices.test_store as t; t._killed_while_writing(t.Path(sys.argv[1]))"
    writer = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=FORMAT_1.parents[2])
    assert writer.returncode == -signal.SIGKILL and list(tmp_path.glob("*partial"))
    assert VoiceStore(tmp_path).get("me").source.read(99) == b"first"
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
    content, store = path.read_bytes(), VoiceStore(tmp_path)
    put(store, "other")
    assert list(store.voices) == ["other"] and store.delete("me") is None
    with pytest.raises(InvalidRequest, match="left alone"):
        put(store)
    assert path.read_bytes() == content
    assert caplog.text.count(path.name) == 1 and cause in caplog.text


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 1000), st.integers(0, 255))
def test_no_changed_byte_gives_another_recording_or_another_error(tmp_path, at, byte):
    shutil.rmtree(folder := tmp_path / "voices", ignore_errors=True)
    path = put(VoiceStore(folder)).path
    data = bytearray(path.read_bytes())
    data[at % len(data)] = byte
    path.write_bytes(data)
    for voice in VoiceStore(folder).voices.values():
        try:
            assert voice.source.read(99) == b"first"
        except InvalidRequest as error:
            assert "cannot be read" in str(error)
