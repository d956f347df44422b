import httpx
import openai
import pytest

from tests.server.live import serving


@pytest.fixture(scope="session")
def server():
    with serving("--served-model-name", "tiny") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as http:
        yield http
