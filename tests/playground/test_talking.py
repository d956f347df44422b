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
    # The seed is the voice's too, so the listener judges the same audio every time.
    sampling = ["temperature=0", "max_tokens=96", "seed=1"]
    with serving(*(f"--set=thinker.sampling.{one}" for one in sampling), config="voice") as server:
        yield server


@pytest.fixture(scope="module")
def questions(server):
    """In another voice than the replies'."""
    body = {"voice": "onyx", "response_format": "pcm"}
    url = f"{server.url}/v1/audio/speech"
    replies = [httpx.post(url, json={**body, "input": text}, timeout=120) for text in QUESTIONS]
    return [unbroken(np.frombuffer(reply.raise_for_status().content, "<i2")) for reply in replies]


def unbroken(speech):
    """This voice pauses for 0.35 s after "What". Chromium's fake microphone, unlike a real one,
    adds silence when the machine is busy, and together they would end the turn."""
    tenths = np.split(speech, range(2_400, len(speech), 2_400))
    return np.concatenate([tenth for tenth in tenths if np.abs(tenth).max() > 500])


def microphone(folder, *parts):
    """A number stands for so many seconds of silence."""
    parts = [np.zeros(int(p * 24_000), "<i2") if np.isscalar(p) else p for p in parts]
    soundfile.write(path := folder / "microphone.wav", np.concatenate(parts), 24_000)
    return path


def likeness(*texts):
    words = (re.findall(r"\w+", text.lower()) for text in texts)
    return difflib.SequenceMatcher(None, *words, autojunk=False).ratio()


def test_talking_interrupts_a_reply_and_goes_on_hands_free(visit, server, questions, tmp_path):
    take = microphone(tmp_path, 0.5, questions[0], 5, questions[1])
    tab = visit(server.url, take, viewport={"width": 1200, "height": 780})
    expect(tab.page.locator(".stage h3")).to_have_text(STAGES)
    tab.stall_speakers(after=1.5)
    story = tab.type("Describe the ocean in one sentence.")
    expect(story.get_by_role("button", name="Download")).to_be_visible(timeout=PATIENCE)
    tab.wait_until_played(1.5)
    tab.button("Talk").click()
    expect(tab.button("Talk")).to_have_attribute("aria-pressed", "true")

    expect(story).to_contain_text("Interrupted")
    expect(story).not_to_have_class(re.compile("playing"))
    unheard = story.locator(".unheard").text_content()
    tab.stall_speakers(after=None)
    cut = tab.events("conversation.item.truncate")[0]
    assert 500 < cut["audio_end_ms"] <= len(tab.download(story)) / 24
    kept = tab.events("conversation.item.retrieved")[0]["item"]["content"][0]["transcript"]
    assert kept.strip() and story.locator(".words").text_content().startswith(kept)
    assert unheard.strip() not in kept

    expect(tab.asked.last).to_contain_text("blue", timeout=PATIENCE)
    expect(tab.page.locator(".turn.user[aria-busy]")).to_have_count(0)
    heard = tab.asked.all_text_contents()[1:]
    assert len(heard) == len(QUESTIONS) and min(map(likeness, heard, QUESTIONS)) > 0.8, heard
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


def test_a_text_with_nothing_to_say_gets_a_hint(visit, server):
    tab = visit(server.url).connected()
    tab.page.get_by_role("radio", name="Read aloud").check()
    expect(tab.type("🎉 🎉")).to_contain_text("Nothing in this can be said aloud")


def test_a_model_that_hears_for_itself_gets_a_turn_that_talk_cut_short(visit, questions, tmp_path):
    loud = np.flatnonzero(np.abs(questions[0]) > 500)
    breathless = microphone(tmp_path, *[questions[0][loud[0] : loud[-1]]] * 60)
    with serving("--set", "thinker.engine_args.delay=0.01") as parrot:
        tab = visit(parrot.url, breathless).connected()
        tab.button("Talk").click()
        expect(tab.page.locator("#activity")).to_have_text("Hearing you")
        tab.button("Talk").click()
        expect(tab.asked).to_have_text("Spoken message")
        expect(tab.replies).to_contain_text("RIFF")
        # The parrot pours out the whole wav as text, and the page must still answer.
        tab.button("Stop").click()
        expect(tab.replies).to_contain_text("Stopped")
        expect(tab.problem).to_be_hidden()
