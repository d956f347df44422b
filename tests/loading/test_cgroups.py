import psutil
import pytest

from omni_serve.loading.cgroups import usable_memory


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"memory.max": "max\n"}, None),
        ({"memory/memory.limit_in_bytes": "9223372036854771712\n"}, None),
        ({"memory/memory.limit_in_bytes": "5000\n"}, 5000),
        ({"memory.max": "5000\n"}, 5000),
        ({"a/memory.max": "5000\n", "a/b/memory.max": "7000\n", "c/memory.max": "9\n"}, 5000),
    ],
)
def test_a_containers_limit_bounds_the_memory(files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": "0::/a/b\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory(tmp_path) == (expected or psutil.virtual_memory().total)
