import os

import pytest

from omni_serve.loading import disk_cache

pytestmark = pytest.mark.usefixtures("graphs")


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b[:3]])
def test_a_damaged_graph_is_made_again(damage, graphs, caplog):
    disk_cache.get_or_build("a", lambda: b"whole")
    (path,) = graphs.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert disk_cache.get_or_build("a", lambda: b"again") == b"again"
    assert "damaged" in caplog.text
    assert disk_cache.get_or_build("a", lambda: b"never") == b"again"


def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, so that even root cannot write under it")
    assert disk_cache.get_or_build("a", lambda: b"graph") == b"graph"
    assert "cannot be kept" in caplog.text


def test_the_least_recently_used_graphs_make_room(graphs, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 250)
    for age, key in enumerate("ab"):
        disk_cache.get_or_build(key, lambda: bytes(100))
        os.utime(graphs / f"{key}.graph", (age, age))
    for key in "ac":
        disk_cache.get_or_build(key, lambda: bytes(100))
    assert sorted(path.stem for path in graphs.iterdir()) == ["a", "c"]


def test_memory_is_filled_once_and_again_if_its_file_is_cut_short(graphs):
    def recalled(content):
        memory = memoryview(bytearray(5))
        disk_cache.read_into_or_fill("a", memory, lambda: memory.__setitem__(slice(None), content))
        return bytes(memory)

    assert [recalled(b"whole"), recalled(b"never")] == [b"whole", b"whole"]
    (path,) = graphs.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert recalled(b"again") == b"again"


@pytest.mark.parametrize("mode", [0o020, 0o002])
@pytest.mark.parametrize("name", [".", "a.graph"])
def test_nothing_is_read_from_where_other_users_can_write(name, mode, graphs, caplog):
    disk_cache.get_or_build("a", lambda: b"planted")
    path = graphs / name
    path.chmod(path.stat().st_mode | mode)
    assert disk_cache.get_or_build("a", lambda: b"built") == b"built"
    assert "other users can write" in caplog.text


def test_nothing_is_read_from_another_users_folder(graphs, monkeypatch, caplog):
    disk_cache.get_or_build("a", lambda: b"planted")
    if os.geteuid() == 0:  # What root owns is trusted.
        os.chown(graphs, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert disk_cache.get_or_build("a", lambda: b"built") == b"built"
    assert "belongs to another user" in caplog.text


def test_an_entry_that_is_a_link_is_not_followed(graphs, tmp_path):
    disk_cache.get_or_build("a", lambda: b"planted")
    (graphs / "a.graph").rename(tmp_path / "elsewhere")
    (graphs / "a.graph").symlink_to(tmp_path / "elsewhere")
    assert disk_cache.get_or_build("a", lambda: b"built") == b"built"


def test_entries_are_private_whatever_the_umask(graphs):
    umask = os.umask(0)
    try:
        disk_cache.get_or_build("a", lambda: b"kept")
    finally:
        os.umask(umask)
    assert disk_cache.get_or_build("a", lambda: b"never") == b"kept"


def test_a_read_only_or_full_cache_still_serves(graphs, monkeypatch):
    def fail(*arguments):
        raise OSError("no space, or a read-only file system")

    disk_cache.get_or_build("a", lambda: b"kept")
    monkeypatch.setattr(os, "utime", fail)
    monkeypatch.setattr(os, "fsync", fail)
    assert disk_cache.get_or_build("a", lambda: b"never") == b"kept"
    assert disk_cache.get_or_build("b", lambda: b"built") == b"built"
    assert [path.name for path in graphs.iterdir()] == ["a.graph"]


@pytest.mark.parametrize("changed", ["shared", "own"])
def test_a_key_changes_with_the_code_in_any_subfolder(changed, tmp_path, monkeypatch):
    assert all(folder.is_dir() for folder in disk_cache._SHARED_SOURCE_FOLDERS)
    monkeypatch.setattr(disk_cache, "_SHARED_SOURCE_FOLDERS", (tmp_path / "shared",))
    source = tmp_path / changed / "inner/code.py"
    source.parent.mkdir(parents=True)
    keys = []
    for text in ("one", "two", "one"):
        source.write_text(text)
        disk_cache._digest_of_shared_sources.cache_clear()  # Edited code runs in a new process.
        keys.append(disk_cache.key("", [], tmp_path / "own"))
    assert keys[0] == keys[2] != keys[1]
