import os

import pytest

from omni_serve.loading import disk_cache

pytestmark = pytest.mark.usefixtures("graphs")


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b[:3]])
def test_a_damaged_graph_is_made_again(damage, graphs, caplog):
    disk_cache.remembered("a", lambda: b"whole")
    (path,) = graphs.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert disk_cache.remembered("a", lambda: b"again") == b"again"
    assert "damaged" in caplog.text
    assert disk_cache.remembered("a", lambda: b"never") == b"again"


def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, so that even root cannot write under it")
    assert disk_cache.remembered("a", lambda: b"graph") == b"graph"
    assert "cannot be kept" in caplog.text


def test_the_least_recently_used_graphs_make_room(graphs, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 250)
    for age, key in enumerate("ab"):
        disk_cache.remembered(key, lambda: bytes(100))
        os.utime(graphs / f"{key}.graph", (age, age))
    for key in "ac":
        disk_cache.remembered(key, lambda: bytes(100))
    assert sorted(path.stem for path in graphs.iterdir()) == ["a", "c"]


def test_memory_is_filled_once_and_again_if_its_file_is_cut_short(graphs):
    def recalled(content):
        memory = memoryview(bytearray(5))
        disk_cache.recall("a", memory, lambda: memory.__setitem__(slice(None), content))
        return bytes(memory)

    assert [recalled(b"whole"), recalled(b"never")] == [b"whole", b"whole"]
    (path,) = graphs.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert recalled(b"again") == b"again"
