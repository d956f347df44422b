"""Adding a voice, with a wav as Chromium's microphone."""

import re

import httpx
from playwright.sync_api import expect

from tests.server.live import serving
from tests.voices.recordings import CLONING, pitch, tone


def test_a_voice_is_recorded_or_uploaded_and_then_speaks(visit, tmp_path):
    (microphone := tmp_path / "microphone.wav").write_bytes(tone(330, 60))
    with serving("--voices-dir", str(tmp_path / "voices"), config=CLONING) as server:
        tab = visit(server.url, microphone).connected()
        page, dialog = tab.page, tab.page.get_by_role("dialog")

        def begin(name):
            tab.button("Add a voice").click()
            dialog.get_by_label("Name").fill(name)
            dialog.get_by_label("The speaker has agreed").check()

        def save_file(data):
            file = {"name": "you.webm", "mimeType": "audio/webm", "buffer": data}
            dialog.get_by_label("Or a file").set_input_files(file)
            tab.button("Save").click()

        def speaks_at(name):
            expect(page.locator("#voice")).to_have_value(name)
            expect(page.locator("#voice")).to_be_visible()
            tab.ask("Hello")
            return pitch(tab.download(tab.replies.last))

        begin("me")
        tab.button("Record").click()
        expect(page.locator("#recorded")).to_have_text(re.compile(r"^([2-9]|\d\d)\."))
        tab.button("Save").click()
        assert speaks_at("me") == 330

        begin("you")
        save_file(tone(level=0))
        expect(dialog.get_by_role("alert")).to_contain_text("silent")
        save_file(tone(550, 2, "webm", 48_000))
        assert speaks_at("you") == 550


def test_the_page_asks_before_it_replaces_a_voice(visit, tmp_path):
    with serving("--voices-dir", str(tmp_path / "voices"), config=CLONING) as server:
        form = {"name": "ann", "consent": "yes"}
        files = {"audio_sample": tone(330)}
        httpx.post(f"{server.url}/v1/audio/voices", data=form, files=files).raise_for_status()

        def stored_pitch():
            body = {"input": "Hi", "voice": "ann", "response_format": "pcm"}
            return pitch(httpx.post(f"{server.url}/v1/audio/speech", json=body).content)

        tab = visit(server.url).connected()
        page = tab.page
        dialog = page.get_by_role("dialog")
        question = page.get_by_role("alertdialog")
        tab.button("Add a voice").click()
        dialog.get_by_label("Name").fill("ANN")
        dialog.get_by_label("The speaker has agreed").check()
        file = {"name": "ann.wav", "mimeType": "audio/wav", "buffer": tone(550)}
        dialog.get_by_label("Or a file").set_input_files(file)

        # Enter presses the button that has the focus, which must be the harmless one.
        for key in ("Enter", "Escape"):
            tab.button("Save").click()
            expect(question).to_contain_text("ANN")
            page.keyboard.press(key)
            expect(question).to_be_hidden()
            expect(dialog.get_by_label("Name")).to_be_focused()
            assert stored_pitch() == 330

        tab.button("Save").click()
        tab.button("Replace").click()
        expect(dialog).to_be_hidden()
        expect(page.locator("#voice")).to_have_value("ANN")
        assert stored_pitch() == 550
