"""The page in Chromium, on test engines: the parrot repeats a message, and each word is a tone."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import yaml
from playwright.sync_api import expect

from tests.playground.browsing import INSECURE_HOST, LONG, WORD_SECONDS
from tests.server.engines import PITCH
from tests.server.live import serving

ENDLESS = "sleep@vocoder " * 500 + "end"

LAST_SOCKET = """window.WebSocket = class extends WebSocket {
  constructor(...args) {
    super(...args);
    window.lastSocket = this;
  }
}"""
CLOSE_LAST_SOCKET = """() => new Promise((resolve) => {
  lastSocket.addEventListener("close", () => resolve());
  lastSocket.close();
})"""
SILENT_MICROPHONE = """() => {
  const { stream } = new AudioContext().createMediaStreamDestination();
  navigator.mediaDevices.getUserMedia = async () => stream;
}"""
HIDE_TAB = "Object.defineProperty(document, 'hidden', { value: true }) && null"


def stop_at_once(server):
    """After a second signal, it does not wait for its clients."""
    server.process.terminate()
    server.process.send_signal(signal.SIGINT)


def pipeline(folder, **stages):
    (folder / "pipeline.yaml").write_text(yaml.safe_dump({"stages": stages}))
    return str(folder / "pipeline.yaml")


def test_markup_in_a_reply_stays_text(visit, server):
    tab = visit(server.url)
    markup = '<img src=x onerror="alert(1)"><b>bold</b> &amp; <script>x</script>'
    assert tab.ask(markup) == markup
    expect(tab.asked).to_have_text(markup)
    expect(tab.page.locator("#turns").locator("img, b, script")).to_have_count(0)


@pytest.mark.parametrize(("mode", "lanes"), [("Chat", ["thinker"]), ("Read aloud", [])])
def test_a_reply_downloads_in_the_chosen_voice_and_has_a_timeline(visit, server, mode, lanes):
    tab = visit(server.url).connected()
    tab.page.get_by_role("radio", name=mode).check()
    for voice in ("low", "high"):
        tab.page.get_by_role("combobox", name="Voice").select_option(voice)
        assert tab.ask("one two three") == "one two three"
        audio = tab.download(tab.replies.last)
        assert len(audio) == round(3 * WORD_SECONDS * 24_000)
        assert np.abs(np.fft.rfft(audio)).argmax() * 24_000 / len(audio) == PITCH[voice]
    expect(tab.lanes).to_have_text([*lanes, "vocoder"])
    expect(tab.page.locator("#first-audio")).to_have_text(re.compile(r"First audio [\d.]+ m?s"))
    tab.replies.first.get_by_role("button", name="Play").click()
    tab.wait_until_played(3 * 3 * WORD_SECONDS)


def test_voices_are_grouped_by_language_and_the_choice_outlasts_a_reload(visit, server):
    listing = {"voices": [{"name": "low", "language": "en-us"}, {"name": "high", "language": "de"}]}

    def give_languages(page):
        page.route("**/v1/audio/voices", lambda route: route.fulfill(json=listing))

    tab = visit(server.url, prepare=give_languages).connected()
    voice = tab.page.get_by_role("combobox", name="Voice")
    expect(voice.locator("optgroup[label='American English']")).to_have_text("low")
    expect(voice.locator("optgroup[label='German']")).to_have_text("high")
    voice.select_option("high")
    tab.page.get_by_role("radio", name="Read aloud").check()
    tab.page.reload()
    expect(voice).to_have_value("high")
    expect(tab.page.get_by_role("radio", name="Read aloud")).to_be_checked()


@pytest.mark.parametrize("when", ["before the stop", "unnoticed", "and replaced"])
def test_stopping_cuts_the_history_though_the_socket_is_lost(visit, server, when):
    tab = visit(server.url, prepare=lambda page: page.add_init_script(LAST_SOCKET))
    tab.stall_speakers(after=3 * WORD_SECONDS)
    said = " ".join(["word"] * 30)
    reply = tab.type(said)
    expect(reply.get_by_role("button", name="Download")).to_be_visible()
    tab.wait_until_played(3 * WORD_SECONDS)
    if when == "unnoticed":
        tab.page.evaluate("lastSocket.send = () => {}")
        tab.button("Stop").click()
    tab.page.evaluate(CLOSE_LAST_SOCKET)
    if when == "and replaced":
        tab.page.evaluate(SILENT_MICROPHONE)
        tab.button("Talk").click()
        tab.wait_until(lambda: len(tab.events("session.updated")) == 2)
    tab.page.keyboard.press("Escape")

    heard = said.removesuffix(reply.locator(".unheard").text_content())
    seconds = tab.page.evaluate("speakers.context.currentTime - speakers.began")
    assert 2 <= len(heard.split()) <= seconds / WORD_SECONDS + 1
    assert tab.history() == [("user", said), ("assistant", heard)]
    expect(tab.problem).to_be_hidden()


def test_stopping_cuts_the_history_to_what_was_played(visit, server):
    tab = visit(server.url)
    # They fall behind the server's guess, which assumes that they play without a pause.
    tab.stall_speakers(after=0.5)
    reply = tab.type(LONG)
    expect(reply.locator(".words")).to_have_text(LONG)
    tab.wait_until_played(0.5)
    tab.page.wait_for_timeout(700)
    tab.button("Stop").click()
    expect(reply).not_to_have_class(re.compile("playing"))
    expect(reply.locator(".unheard")).to_be_visible()
    (cut,) = tab.events("conversation.item.truncate")
    played = cut["audio_end_ms"] / 1000 / WORD_SECONDS
    seconds = tab.page.evaluate("speakers.context.currentTime - speakers.began")
    assert 499 <= cut["audio_end_ms"] <= round(1000 * seconds, 6)
    _, (role, heard) = tab.history()
    assert role == "assistant" and LONG.startswith(heard)
    assert abs(len(heard.split()) - played) <= 1
    expect(tab.problem).to_be_hidden()


def test_a_message_sent_over_a_reply_takes_its_place(visit, server):
    tab = visit(server.url)
    first = tab.type(ENDLESS)
    tab.wait_until_played(WORD_SECONDS)
    assert tab.ask("second") == "second"
    expect(first).to_contain_text("Stopped")
    expect(tab.problem).to_be_hidden()


def test_everything_works_by_keyboard(visit, server):
    tab = visit(server.url).connected()
    keys = tab.page.keyboard

    def reach(target, key):
        for _ in range(15):
            keys.press(key)
            if target.evaluate("target => target === document.activeElement"):
                return
        pytest.fail(f"{key} never reaches {target}")

    tab.stall_speakers(after=WORD_SECONDS)
    expect(tab.text).to_be_focused()
    keys.type("two")
    keys.press("Shift+Enter")
    keys.insert_text(LONG)
    keys.press("Enter")
    assert tab.asked.text_content() == f"two\n{LONG}"
    expect(tab.replies).to_have_class(re.compile("playing"))
    keys.press("Escape")
    expect(tab.replies).to_contain_text("Stopped")
    reach(tab.page.get_by_role("combobox", name="Voice"), "Shift+Tab")
    keys.press("ArrowDown")
    expect(tab.page.get_by_role("combobox", name="Voice")).to_have_value("high")
    keys.press("Shift+Tab")
    keys.press("ArrowRight")
    expect(tab.page.get_by_role("radio", name="Read aloud")).to_be_checked()
    reach(tab.button("Download"), "Shift+Tab")
    with tab.page.expect_download():
        keys.press("Enter")
    reach(tab.button("Talk"), "Tab")
    reach(tab.button("New conversation"), "Shift+Tab")
    keys.press("Space")
    expect(tab.replies).to_have_count(0)
    expect(tab.text).to_be_focused()
    tab.page.get_by_role("radio", name="Chat").check()
    assert tab.history() == []


@pytest.mark.parametrize("width", [320, 360])
def test_a_phone_shows_what_goes_on_and_needs_no_sideways_scrolling(visit, server, width):
    tab = visit(server.url, viewport={"width": width, "height": 640}, has_touch=True)
    tab.stall_speakers(after=WORD_SECONDS)
    tab.type("w" * 300 + " " + LONG)
    expect(tab.lanes).to_have_count(2)
    expect(tab.page.get_by_text("Speaking", exact=True)).to_be_visible()
    for box in ("html", "#scroller", ".side", ".options", ".actions"):
        assert tab.page.locator(box).evaluate("box => box.scrollWidth <= box.clientWidth"), box
    expect(tab.button("Send")).to_be_in_viewport(ratio=1)


def test_the_pipeline_shows_other_clients_batches_and_a_stage_that_is_down(visit):
    flags = ["--set", "thinker.engine_args.delay=0.02", "--set", "supervision.max_restarts=0"]
    body = {"messages": [{"role": "user", "content": LONG * 100}]}
    with ThreadPoolExecutor(3) as clients, serving(*flags) as server:
        tab = visit(server.url)
        thinker, vocoder = (tab.page.locator(".stage").nth(at) for at in range(2))
        expect(thinker).to_contain_text("thinkerready")
        for _ in range(3):
            clients.submit(httpx.post, f"{server.url}/v1/chat/completions", json=body, timeout=None)
        expect(thinker.locator(".batch")).to_have_text("Batch size 3 / 8")
        expect(thinker.locator(".state")).to_have_text("working")
        expect(vocoder.locator(".batch")).to_have_text("Batch size 0 / 8")
        tab.type("refuse")
        expect(tab.problem).to_contain_text("told to refuse")
        expect(tab.replies).to_contain_text("Failed")
        tab.page.get_by_role("radio", name="Read aloud").check()
        tab.type("one crash@vocoder")
        expect(vocoder.locator(".state")).to_have_text("failed")
        expect(tab.problem).to_contain_text(re.compile("broke off|'vocoder'"))
        expect(tab.text).to_have_value("one crash@vocoder")
        expect(tab.page.locator("#connection")).to_have_text("A stage is down")
        tab.page.set_viewport_size({"width": 320, "height": 640})
        assert tab.page.locator("html").evaluate("box => box.scrollWidth <= box.clientWidth")
        stop_at_once(server)


def test_the_conversation_outlives_the_server_and_a_key_is_asked_for(visit):
    with serving() as server:
        tab = visit(server.url)
        tab.ask("hello")
        reply = tab.type(ENDLESS)
        expect(reply.locator(".words")).to_contain_text("sleep")
        expect(tab.page.locator("#timeline")).to_contain_text("Running for")
        stop_at_once(server)
    expect(reply).to_contain_text("Cut off")
    expect(tab.page.locator("#timeline")).to_contain_text(re.compile("(Cut off|Stopped) after"))
    expect(tab.problem).to_contain_text("The connection was lost")
    expect(tab.page.locator("#connection")).to_have_text("Reconnecting")
    tab.text.fill("anyone there?")
    tab.text.press("Enter")
    expect(tab.problem).to_contain_text("does not answer")
    expect(tab.text).to_have_value("anyone there?")

    key = "b64/like+key=(é)"
    with serving("--port", str(server.port), "--api-key", key):
        field = tab.page.get_by_label("API key")
        expect(field).to_be_focused()
        field.fill("  ")
        field.press("Enter")
        expect(tab.page.get_by_role("dialog")).to_contain_text("spaces alone")
        field.fill("wrong")
        field.press("Enter")
        expect(tab.page.get_by_role("dialog")).to_contain_text("refused that key")
        field.fill(key)
        field.press("Enter")
        expect(tab.connected().problem).to_be_hidden()
        said = ["hello", "hello", ENDLESS, reply.locator(".words").text_content()]
        assert tab.history() == list(zip(["user", "assistant"] * 2, said, strict=True))
        tab.page.reload()
        assert tab.ask("again") == "again"
        assert not any("like" in url for url in tab.requested)


def test_a_request_ends_on_the_page_when_the_server_is_out_of_reach(visit, server):
    tab = visit(server.url)
    tab.type("ponder")
    expect(tab.page.locator("#timeline")).to_contain_text("Running for")
    tab.page.route("**/playground/state", lambda route: route.abort())
    expect(tab.page.locator("#timeline")).to_contain_text("Cut off after")


def test_a_stage_may_sleep_and_an_idle_tab_does_not_hold_up_a_drain(visit):
    flags = ["--set=vocoder.sleep_after_seconds=1", "--set=supervision.drain_seconds=600"]
    with serving(*flags) as server:
        tab = visit(server.url)
        expect(tab.page.locator(".stage .state").last).to_have_text("asleep")
        tab.stall_speakers(after=WORD_SECONDS)
        reply = tab.connected().type("one two three")
        tab.wait_until_played(WORD_SECONDS)

        # Whoever presses Ctrl-C looks at a terminal, which hides the tab.
        tab.page.evaluate(HIDE_TAB)
        server.process.terminate()
        expect(tab.page.locator("#connection")).to_have_text("Server stopping")
        assert server.metric('omni_sessions_open{protocol="realtime"}') == 1
        tab.page.get_by_role("radio", name="Read aloud").check()
        tab.text.fill("late")
        tab.text.press("Enter")
        expect(tab.problem).to_contain_text("The server is stopping")
        expect(tab.text).to_have_value("late")

        tab.stall_speakers(after=None)
        assert server.process.wait(60) == 0
        expect(reply.locator(".remark")).to_have_count(0)


def test_a_denied_microphone_is_explained(visit, server):
    tab = visit(server.url).connected()
    tab.button("Talk").click()
    expect(tab.problem).to_contain_text("The microphone is blocked. Allow it")
    expect(tab.button("Talk")).to_have_attribute("aria-pressed", "false")


def test_an_insecure_origin_can_type_and_is_told_how_to_talk(visit, server):
    tab = visit(f"http://{INSECURE_HOST}:{server.port}")
    assert tab.ask("hello") == "hello"
    expect(tab.button("Talk")).to_be_disabled()
    expect(tab.button("Talk")).to_have_accessible_description(re.compile("https .* localhost"))


def test_a_page_that_the_server_refuses_says_why(visit, server):
    def refuse(route):
        route.fulfill(status=403, json={"error": {"message": "not under <this> name"}})

    tab = visit(server.url, prepare=lambda page: page.route("**/playground/state", refuse))
    expect(tab.page.locator("#connection")).to_have_text("Not allowed")
    expect(tab.problem).to_contain_text("not under <this> name")
    tab.page.unroute("**/playground/state")
    expect(tab.connected().problem).to_be_hidden()


def test_a_pipeline_without_audio_or_listener_chats_in_text(visit, tmp_path):
    thinker = {"engine": "tests.engines_for_tests:Writer", "output": "text"}
    with serving(config=pipeline(tmp_path, thinker=thinker)) as server:
        tab = visit(server.url)
        assert tab.ask("only text").split() == ["only", "text"]
        expect(tab.page.locator("#announcer")).to_have_text("only text")
        expect(tab.page.locator("#missing")).to_contain_text("makes no audio")
        expect(tab.page.locator("#missing")).to_contain_text("has no listener. To talk, start")
        expect(tab.page.get_by_role("radio", name="Read aloud")).to_be_disabled()
        expect(tab.button("Talk")).to_be_disabled()
        expect(tab.button("Download")).to_have_count(0)
        expect(tab.lanes).to_have_text(["thinker"])


def test_a_pipeline_without_a_thinker_reads_aloud(visit, tmp_path):
    vocoder = {
        "engine": "tests.server.engines:Whistler",
        "input": {"processor": "tests.engines_for_tests:split_words"},
        "output": "audio",
    }
    config = pipeline(tmp_path, vocoder=vocoder)
    with serving("--set=voices={onyx: high}", config=config) as server:
        tab = visit(server.url)
        # Where the YAML names no default voice, that is the engine's first, not an alias's target.
        expect(tab.page.locator("#voice")).to_have_value("low")
        assert tab.ask("one two") == "one two"
        assert len(tab.download(tab.replies)) == 2 * WORD_SECONDS * 24_000
        expect(tab.page.locator("#missing")).to_contain_text("has no thinker")
        expect(tab.page.get_by_role("radio", name="Chat")).to_be_disabled()
