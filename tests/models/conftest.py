import pytest

from omni_serve.loading import disk_cache


@pytest.fixture
def graphs(tmp_path, monkeypatch):
    """An empty store that keeps even the smallest graph."""
    monkeypatch.setattr(disk_cache, "MIN_BYTES", 0)
    monkeypatch.setattr(disk_cache, "_folder", lambda: tmp_path / "cache/graphs")
    return tmp_path / "cache/graphs"
