"""A browser, and the page as a user meets it."""

import io
import json
import os
import shutil
import wave
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.server.live import eventually

NAMES = ["chromium", "chromium-browser", "google-chrome"]
SETTING = "OMNI_SERVE_CHROMIUM"

WORD_SECONDS = 0.2
LONG = " ".join(f"word{number}" for number in range(200))

INSECURE_HOST = "playground.test"
"""A name for this machine that the browser does not take for localhost."""

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--use-fake-device-for-media-stream",
]

FIREFOX_PREFERENCES = {
    "media.navigator.streams.fake": True,
    "permissions.default.microphone": 2,  # Blocked.
    "network.dns.localDomains": INSECURE_HOST,
}

# Tests go by the audio that has been played. On a busy machine, the wall clock says nothing of it.
SPEAKERS = """{
  window.speakers = { played: 0, stallAt: Infinity };
  const { start } = AudioBufferSourceNode.prototype;
  const { resume } = AudioContext.prototype;
  const stalled = (context) => context === speakers.context && speakers.played >= speakers.stallAt;
  AudioBufferSourceNode.prototype.start = function (when) {
    speakers.context ??= this.context;
    speakers.began ??= when;
    this.addEventListener("ended", () => {
      if (!this.onended) return; // it was stopped
      speakers.played += this.buffer.duration;
      if (stalled(this.context)) this.context.suspend();
    });
    start.call(this, when);
  };
  AudioContext.prototype.resume = function () {
    return stalled(this) ? Promise.resolve() : resume.call(this);
  };
}"""


def find_chromium():
    """A browser that is asked for by name must be there, so CI cannot skip these tests."""
    if asked := os.environ.get(SETTING):
        return shutil.which(asked) or pytest.fail(f"{SETTING}={asked} is not a program")
    found = next(filter(None, map(shutil.which, NAMES)), None)
    return found or pytest.skip(f"no Chromium on the PATH: install it, or set {SETTING}")


class Browsers:
    def __init__(self, playwright, program):
        self._playwright, self._program = playwright, program
        self._browsers, self._tabs = {}, []

    def visit(self, url, microphone=None, prepare=None, **options):
        """`microphone` is a wav, which plays once each time that the page opens the microphone."""
        if microphone not in self._browsers:
            self._browsers[microphone] = self._launch(microphone)
        context = self._browsers[microphone].new_context(
            permissions=["microphone"] if microphone else [], **options
        )
        self._tabs.append(Tab(context.new_page(), url, prepare))
        return self._tabs[-1]

    def _launch(self, microphone):
        if "firefox" in Path(self._program).name:
            assert not microphone, "only Chromium takes a wav for its microphone"
            return self._playwright.firefox.launch(
                channel="moz-firefox",
                executable_path=self._program,
                firefox_user_prefs=FIREFOX_PREFERENCES,
            )
        wav = [f"--use-file-for-fake-audio-capture={microphone}%noloop"] if microphone else []
        return self._playwright.chromium.launch(executable_path=self._program, args=FLAGS + wav)

    def check_and_close(self):
        tabs, self._tabs = self._tabs, []
        for tab in tabs:
            tab.page.context.close()
        for tab in tabs:
            assert not tab.faults
            hosts = {urlsplit(url.removeprefix("blob:")).netloc for url in tab.requested}
            assert hosts == {urlsplit(tab.url).netloc}


class Tab:
    def __init__(self, page, url, prepare):
        self.page, self.url = page, url
        self.faults, self.requested, self.sent, self.received = [], [], [], []
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        page.on("console", self._logged)
        page.on("request", lambda request: self.requested.append(request.url))
        page.on("websocket", self._opened)
        page.add_init_script(SPEAKERS)
        if prepare:
            prepare(page)
        page.goto(url)
        self.text = page.get_by_role("textbox", name="Message")
        self.asked = page.locator(".turn.user .words")
        self.replies = page.locator(".turn.assistant")
        self.problem = page.locator("#problem")
        self.lanes = page.locator(".lane .name")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def connected(self):
        expect(self.page.locator("#connection")).to_have_text("Connected")
        return self

    def type(self, text):
        """Returns the reply, which has only begun."""
        self.connected()
        reply = self.replies.nth(self.replies.count())
        self.text.fill(text)
        self.text.press("Enter")
        return reply

    def ask(self, text):
        """Returns the reply's text, once it has been played to its end."""
        reply = self.type(text)
        expect(reply).to_be_visible()
        expect(self.button("Stop")).to_be_disabled(timeout=120_000)
        return reply.locator(".words").text_content()

    def history(self):
        """The messages that the parrot is given before the next one."""
        words = self.type("inspect").locator(".words")
        expect(words).to_contain_text('"messages"')
        self.page.keyboard.press("Escape")
        seen = json.loads(words.text_content().replace(" (not heard:) ", ""))
        return [(message["role"], message["content"]) for message in seen["messages"][:-1]]

    def wait_until(self, condition):
        """Playwright delivers its events only during one of its calls."""
        eventually(lambda: self.page.evaluate("true") and condition())

    def wait_until_played(self, seconds):
        """In all, since the page was opened."""
        eventually(lambda: self.page.evaluate("speakers.played") > seconds - 1e-6, 120)

    def stall_speakers(self, after=None):
        """A reply whose speakers have stalled is playing for as long as a test needs.

        Without `after`, in seconds played, they go on.
        """
        self.page.evaluate("after => { speakers.stallAt = after ?? Infinity }", after)
        self.page.evaluate("speakers.context?.resume()")

    def download(self, reply):
        with self.page.expect_download() as download:
            reply.get_by_role("button", name="Download").click()
        data = download.value.path().read_bytes()
        assert int.from_bytes(data[4:8], "little") == len(data) - 8
        with wave.open(io.BytesIO(data)) as file:
            assert file.getparams()[:4] == (1, 2, 24_000, (len(data) - 44) / 2)
            return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768

    def events(self, kind):
        return [event for event in self.sent + self.received if event["type"] == kind]

    def _logged(self, message):
        if any(sign in message.text for sign in ("Content Security Policy", "TypeError")):
            self.faults.append(message.text)

    def _opened(self, socket):
        self.requested.append(socket.url)
        socket.on("framesent", lambda text: self.sent.append(json.loads(text)))
        socket.on("framereceived", lambda text: self.received.append(json.loads(text)))
