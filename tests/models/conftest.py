import pytest

from omni_serve.backends.onnx import graph_store


@pytest.fixture
def graphs(tmp_path, monkeypatch):
    """An empty store that keeps even the smallest graph."""
    monkeypatch.setattr(graph_store, "MIN_BYTES", 0)
    monkeypatch.setattr(graph_store, "_folder", lambda: tmp_path / "cache/graphs")
    return tmp_path / "cache/graphs"
