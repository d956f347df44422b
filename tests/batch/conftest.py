import pytest

from tests.batch.tones import Workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    workspace = Workspace(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("omni_serve.cli.run.AsyncOmni", workspace.client)
    return workspace
