import zipfile

import pytest

from omni_serve.batch.documents import archive
from omni_serve.batch.documents.archive import check_archive
from omni_serve.errors import ConfigError


@pytest.fixture
def packed(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", 2 << 20)
    monkeypatch.setattr(archive, "MAX_ENTRIES", 3)

    def pack(sizes, claimed=None, method=zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as file:
            for number, size in enumerate(sizes):
                file.writestr(str(number), bytes(size))
                file.getinfo(str(number)).file_size = claimed or size
        return tmp_path / "a.zip"

    return pack


def test_the_limit_is_on_the_sum_of_real_sizes(packed):
    check_archive(packed([1 << 20, 1 << 20, 0]))
    for claimed in (None, 10):
        with pytest.raises(ConfigError, match="unpacks to more than the limit of 2 MiB"):
            check_archive(packed([1 << 20, 1 << 20, 1], claimed))


def test_other_faults_are_named(packed, tmp_path):
    with pytest.raises(ConfigError, match="holds 4 files"):
        check_archive(packed([1] * 4))
    with pytest.raises(ConfigError, match="Deflate"):
        check_archive(packed([1], method=zipfile.ZIP_BZIP2))
    with pytest.raises(ConfigError, match="cannot read"):
        check_archive(tmp_path / "missing.zip")
    path = packed([1000])
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ConfigError, match="damaged"):
        check_archive(path)
