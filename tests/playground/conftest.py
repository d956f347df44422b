"""The browser for the playground's tests, which is Chromium unless OMNI_SERVE_FIREFOX names one.

Firefox needs a sound device, such as PulseAudio's null sink. Its driver reports no downloads or
WebSocket frames and takes no wav as a microphone, so only test_conversation.py is meant for it.
"""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.playground.browsing import Browsers, find_chromium
from tests.server.live import serving

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def chromium():
    return find_chromium()


# Per module, because Playwright's event loop is in the way of any other while it is open.
@pytest.fixture(scope="module")
def browsers(request):
    if asked := os.environ.get("OMNI_SERVE_FIREFOX"):
        program = shutil.which(asked) or pytest.fail(f"OMNI_SERVE_FIREFOX={asked} is not a program")
    else:
        program = request.getfixturevalue("chromium")
    with sync_playwright() as playwright:
        yield Browsers(playwright, program)


@pytest.fixture
def visit(browsers):
    """Opens the page. Whatever a test does there, it must raise nothing and call nobody else."""
    yield browsers.visit
    browsers.check_and_close()


@pytest.fixture(scope="module")
def server():
    flags = ["--set", "thinker.engine=tests.playground.engines:Moody"]
    with serving(*flags, "--cors-origin", "*") as server:  # One test visits it under a name.
        yield server
