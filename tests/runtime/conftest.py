import pytest

from tests.engines_for_tests import write_pipeline


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    return write_pipeline(tmp_path_factory.mktemp("words"))
