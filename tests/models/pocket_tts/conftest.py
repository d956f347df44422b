import functools

import pytest

from scripts import tiny_pocket_tts

SMALLEST = "english_2m_2026-10"


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """Gives the YAML of random weights in a released model's shapes, and the package's model."""

    @functools.cache
    def written(name=SMALLEST):
        folder = tmp_path_factory.mktemp("pocket")
        return folder / "english.yaml", tiny_pocket_tts.write(folder, name)

    return written
