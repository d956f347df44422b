"""A conversation with the real models, with a wav as Chromium's microphone.

With OMNI_SERVE_SCREENSHOT=FILE, it also saves a picture of that conversation.
"""

import difflib
import io
import os
import re

import httpx
import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from tests.server.live import serving

pytestmark = pytest.mark.models

QUESTIONS = ["What is the capital of France?", "Why is the sky blue?"]
STAGES = ["listener", "thinker", "talker", "vocoder"]
PATIENCE = 120_000


@pytest.fixture(scope="module")
def server(chromium):
    flags = ["--set", "thinker.sampling.temperature=0", "--set", "thinker.sampling.max_tokens=96"]
    with serving(*flags, config="voice") as server:
        yield server


@pytest.fixture(scope="module")
def microphone(server, tmp_path_factory):
    """Both questions in one take, in another voice than the replies'."""
    parts = []
    for pause, question in zip([0.5, 5], QUESTIONS, strict=True):
        body = {"input": question, "voice": "onyx", "response_format": "pcm", "seed": 1}
        speech = httpx.post(f"{server.url}/v1/audio/speech", json=body, timeout=120)
        pcm = np.frombuffer(speech.raise_for_status().content, "<i2")
        parts += [np.zeros(int(pause * 24_000), "<i2"), pcm]
    path = tmp_path_factory.mktemp("microphone") / "questions.wav"
    soundfile.write(path, np.concatenate(parts), 24_000)
    return path


def likeness(*texts):
    words = (re.findall(r"\w+", text.lower()) for text in texts)
    return difflib.SequenceMatcher(None, *words, autojunk=False).ratio()


def test_talking_interrupts_a_reply_and_goes_on_hands_free(visit, server, microphone):
    tab = visit(server.url, microphone, viewport={"width": 1200, "height": 780})
    expect(tab.page.locator(".stage h3")).to_have_text(STAGES)
    story = tab.type("Describe the ocean in one sentence.")
    expect(story).to_have_class(re.compile("playing"), timeout=PATIENCE)
    tab.page.wait_for_timeout(1500)
    tab.button("Talk").click()
    expect(tab.button("Talk")).to_have_attribute("aria-pressed", "true")

    expect(story).to_contain_text("Interrupted")
    expect(story).not_to_have_class(re.compile("playing"))
    unheard = story.locator(".unheard").text_content()
    cut = tab.events("conversation.item.truncate")[0]
    assert 500 < cut["audio_end_ms"] <= len(tab.download(story)) / 24
    kept = tab.events("conversation.item.retrieved")[0]["item"]["content"][0]["transcript"]
    assert kept.strip() and story.locator(".words").text_content().startswith(kept)
    assert unheard.strip() not in kept

    expect(tab.asked.last).to_contain_text("blue", timeout=PATIENCE)
    for heard, said in zip(tab.asked.all_text_contents()[1:], QUESTIONS, strict=True):
        assert likeness(heard, said) > 0.8, heard
    answer = tab.page.locator(".turn.user:has-text('blue') + .turn.assistant")
    expect(answer.get_by_role("button", name="Download")).to_be_visible(timeout=PATIENCE)
    expect(tab.page.locator("#timeline")).to_contain_text("Done in")
    expect(tab.lanes).to_have_text(STAGES)
    expect(tab.page.locator("#first-audio")).to_have_text(re.compile(r"First audio [\d.]+ m?s"))
    expect(tab.problem).to_be_hidden()
    if picture := os.environ.get("OMNI_SERVE_SCREENSHOT"):
        tab.page.mouse.move(0, 0)
        assert len(tab.page.screenshot(path=picture)) < 200_000

    wav = io.BytesIO()
    soundfile.write(wav, tab.download(answer), 24_000, format="wav")
    files = {"file": ("reply.wav", wav.getvalue())}
    judged = httpx.post(f"{server.url}/v1/audio/transcriptions", files=files, timeout=120)
    heard = judged.raise_for_status().json()["text"]
    assert likeness(heard, answer.locator(".words").text_content()) > 0.7


def test_a_model_that_hears_for_itself_gets_a_turn_that_talk_cut_short(visit, microphone):
    with serving("--set", "thinker.engine_args.delay=0.01") as parrot:
        tab = visit(parrot.url, microphone).connected()
        tab.button("Talk").click()
        expect(tab.page.locator("#activity")).to_have_text("Hearing you")
        tab.button("Talk").click()
        expect(tab.asked).to_have_text("Spoken message")
        expect(tab.replies).to_contain_text("RIFF")
        # The parrot pours out the whole wav as text, and the page must still answer.
        tab.button("Stop").click()
        expect(tab.replies).to_contain_text("Stopped")
        expect(tab.problem).to_be_hidden()
