"""Adding, choosing and deleting voices, on a model that clones and has no voice of its own."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.playground.browsing import LONG
from tests.server.live import eventually, serving
from tests.voices.recordings import CLONING, pitch, tone


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("voices")


@pytest.fixture(scope="module")
def cloning_server(folder):
    with serving("--voices-dir", str(folder), config=CLONING) as server:
        yield server


@pytest.fixture
def server(cloning_server, folder):
    """It has no stored voice."""
    for path in folder.iterdir():
        path.unlink()
    eventually(lambda: not stored_names(cloning_server))
    return cloning_server


def store(server, name, hertz=330):
    form = {"name": name, "consent": "yes"}
    files = {"audio_sample": tone(hertz)}
    httpx.post(f"{server.url}/v1/audio/voices", data=form, files=files).raise_for_status()


def stored_names(server):
    listing = httpx.get(f"{server.url}/v1/audio/voices").json()
    return [voice["name"] for voice in listing["uploaded_voices"]]


def stored_pitch(server, name):
    body = {"input": "Hi", "voice": name, "response_format": "pcm"}
    return pitch(httpx.post(f"{server.url}/v1/audio/speech", json=body).content)


def begin_voice(tab, name):
    tab.button("Add a voice").click()
    tab.page.get_by_label("Name").fill(name)
    tab.page.get_by_label("The speaker has agreed").check()


def save_file(tab, data):
    file = {"name": "you.webm", "mimeType": "audio/webm", "buffer": data}
    tab.page.get_by_label("Or a file").set_input_files(file)
    tab.button("Save").click()


class HeldAnswer:
    """The server gets all of a request and answers it, but the page waits for that answer."""

    def __init__(self, tab, path):
        self._tab = tab
        self._request_id = None
        self._session = tab.page.context.new_cdp_session(tab.page)
        self._session.on("Fetch.requestPaused", self._paused)
        pattern = {"urlPattern": f"*/{path}", "requestStage": "Response"}
        self._session.send("Fetch.enable", {"patterns": [pattern]})

    def _paused(self, event):
        if event["request"]["method"] == "POST" and event["responseStatusCode"] == 200:
            self._request_id = event["requestId"]
        else:
            self._session.send("Fetch.continueRequest", {"requestId": event["requestId"]})

    def wait(self):
        self._tab.wait_until(lambda: self._request_id)

    def release(self):
        self._session.send("Fetch.disable")


def test_a_voice_is_recorded_or_uploaded_and_then_speaks(visit, server, tmp_path):
    microphone = tmp_path / "microphone.wav"
    microphone.write_bytes(tone(330, 60))
    tab = visit(server.url, microphone).connected()
    page = tab.page
    alert = page.get_by_role("dialog").get_by_role("alert")

    def speaks_at(name):
        expect(page.locator("#voice")).to_have_value(name)
        expect(page.locator("#voice")).to_be_visible()
        tab.ask("Hello")
        return pitch(tab.download(tab.replies.last))

    begin_voice(tab, "me")
    tab.button("Record").click()
    expect(page.locator("#recorded")).to_have_text(re.compile(r"^([2-9]|\d\d)\."))
    tab.button("Save").click()
    assert speaks_at("me") == 330

    begin_voice(tab, "  ")
    save_file(tab, tone(level=0))
    expect(alert).to_have_text("Give the voice a name.")
    page.get_by_label("Name").fill(" you ")
    tab.button("Save").click()
    expect(alert).to_contain_text("silent")
    save_file(tab, tone(550, 2, "webm", 48_000))
    assert speaks_at("you") == 550


def test_the_page_asks_before_it_replaces_a_voice(visit, server):
    store(server, "ann")
    tab = visit(server.url).connected()
    page = tab.page
    question = page.get_by_role("alertdialog")
    begin_voice(tab, "ANN")

    # Enter presses the button that has the focus, which must be the harmless one.
    for key in ("Enter", "Escape"):
        save_file(tab, tone(550))
        expect(question).to_contain_text("ANN")
        page.keyboard.press(key)
        expect(question).to_be_hidden()
        expect(page.get_by_label("Name")).to_be_focused()
        assert stored_pitch(server, "ann") == 330

    tab.button("Save").click()
    tab.button("Replace").click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator("#voice")).to_have_value("ANN")
    assert stored_pitch(server, "ann") == 550


@pytest.mark.parametrize("name", ["bob", "ann"])
def test_cancel_changes_no_voice_though_the_upload_has_arrived(visit, server, name):
    store(server, "ann")
    tab = visit(server.url).connected()
    page = tab.page
    answer = HeldAnswer(tab, "v1/audio/voices")
    begin_voice(tab, name)
    save_file(tab, tone(550))
    if name == "ann":
        tab.button("Replace").click()
    answer.wait()
    expect(page.get_by_role("progressbar")).to_be_visible()
    tab.button("Cancel").click()
    answer.release()

    tab.button("Add a voice").click()
    expect(page.get_by_role("progressbar")).to_be_hidden()
    expect(page.get_by_label("Name")).to_be_empty()
    expect(page.get_by_label("Or a file")).to_be_empty()
    expect(page.get_by_label("The speaker has agreed")).not_to_be_checked()
    expect(page.locator("#voice-problem")).to_be_empty()
    assert stored_names(server) == ["ann"]
    assert stored_pitch(server, "ann") == 330
    assert not any("/drafts/" in url for url in tab.requested)


def test_the_dialog_offers_no_cancel_once_the_voice_is_being_stored(visit, server):
    tab = visit(server.url).connected()
    answer = HeldAnswer(tab, "playground/drafts/*")
    begin_voice(tab, "ann")
    save_file(tab, tone())
    answer.wait()
    expect(tab.button("Cancel")).to_be_disabled()
    tab.page.keyboard.press("Escape")
    expect(tab.page.get_by_role("dialog")).to_contain_text("Storing")
    answer.release()
    expect(tab.page.get_by_role("dialog")).to_be_hidden()
    expect(tab.page.locator("#voice")).to_have_value("ann")


def test_a_draft_is_confirmed_once_and_replaces_no_voice_that_came_meanwhile(server):
    form = {"name": "ann", "consent": "yes", "draft": "true"}
    files = {"audio_sample": tone(550)}
    draft = httpx.post(f"{server.url}/v1/audio/voices", data=form, files=files).json()["draft"]
    store(server, "ann")
    url = f"{server.url}/playground/drafts/{draft}"
    assert httpx.post(url, headers={"origin": "http://other.test"}).status_code == 403
    assert "is stored already" in httpx.post(url).json()["error"]["message"]
    assert httpx.post(url).status_code == 404
    assert stored_pitch(server, "ann") == 330


def test_an_uploaded_voice_is_deleted_after_a_question(visit, server, folder):
    name = "bob #1?"
    (folder / "ann.wav").write_bytes(tone(550))
    store(server, name)
    tab = visit(server.url).connected()
    voice = tab.page.get_by_role("combobox", name="Voice")
    delete = tab.button("Delete this voice")
    voice.select_option(name)
    tab.ask("Hello")

    delete.press("Enter")
    expect(tab.page.get_by_role("alertdialog")).to_contain_text(name)
    tab.page.keyboard.press("Enter")
    expect(delete).to_be_focused()
    assert stored_names(server) == ["ann", name]

    delete.click()
    tab.button("Delete").click()
    expect(voice.get_by_role("option")).to_have_text(["ann"])
    expect(voice).to_be_focused()
    assert stored_names(server) == ["ann"]
    expect(delete).to_be_hidden()  # The operator's own file cannot be deleted.
    tab.ask("Hello")
    assert pitch(tab.download(tab.replies.last)) == 550


def test_a_model_with_no_voice_asks_for_one_and_the_text_stays(visit, server):
    tab = visit(server.url).connected()
    tab.text.fill("Hello")
    for mode, button in [("Chat", "Talk"), ("Chat", "Send"), ("Read aloud", "Send")]:
        tab.page.get_by_role("radio", name=mode).check()
        tab.button(button).click()
        expect(tab.problem).to_contain_text("Add a voice first")
        tab.button("Dismiss").click()
    expect(tab.text).to_have_value("Hello")
    expect(tab.replies).to_have_count(0)


def test_a_phone_has_room_for_the_messages_and_the_voice_either_way_up(visit, server):
    store(server, "Grandmother")
    tab = visit(server.url, has_touch=True)
    tab.stall_speakers(after=0.2)
    expect(tab.type(LONG).locator(".words")).to_have_text(LONG)
    for width, height in [(844, 340), (932, 400), (568, 320), (320, 568), (390, 664)]:
        tab.page.set_viewport_size({"width": width, "height": height})
        assert tab.page.locator("#scroller").bounding_box()["height"] > 180, width
        assert tab.page.locator("#voice").bounding_box()["width"] > 150, width
        assert tab.page.locator("html").evaluate("box => box.scrollWidth <= box.clientWidth")
        expect(tab.button("Send")).to_be_in_viewport(ratio=1)
        assert tab.button("New conversation").inner_text().startswith("New")
        assert tab.button("Add a voice").inner_text().strip() == "Add a voice"
