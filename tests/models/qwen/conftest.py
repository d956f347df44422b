import pytest

from scripts.tiny_qwen_omni import write_qwen3, write_qwen25
from tests.models.qwen.reference import Reference


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    write_qwen3(folder)
    return Reference("qwen3-omni", folder)


@pytest.fixture(scope="session")
def qwen25(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen25")
    write_qwen25(folder)
    return Reference("qwen2.5-omni", folder)


@pytest.fixture(scope="module", params=["qwen3", "qwen25"])
def reference(request):
    return request.getfixturevalue(request.param)
