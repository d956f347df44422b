import signal

import pytest
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Under nohup or in a script's background these are ignored, and so would be by each command that a
# test starts and then signals.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def graphs(tmp_path, monkeypatch):
    """An empty disk cache that keeps even the smallest graph."""
    from omni_serve.loading import disk_cache

    monkeypatch.setattr(disk_cache, "MIN_BYTES", 0)
    monkeypatch.setattr(disk_cache, "_folder", lambda: tmp_path / "cache/graphs")
    return tmp_path / "cache/graphs"
