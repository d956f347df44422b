from functools import cache

import pytest

from scripts.tiny_qwen3_tts import write
from tests.models.qwen3_tts.speaking import Engines


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @cache
    def folder_of(kind):
        write(folder := tmp_path_factory.mktemp(kind), kind)
        return folder

    return folder_of


@pytest.fixture(scope="session")
def engines_of(folder_of):
    """Greedy, unless the talker's `sampling` is set."""
    return cache(lambda kind, **talker: Engines(folder_of(kind), **talker))
