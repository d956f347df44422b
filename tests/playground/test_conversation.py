"""What the page keeps of a conversation when a reply is refused, stopped or played again."""

import pytest
from playwright.sync_api import expect

from tests.playground.browsing import LONG, WORD_SECONDS

HELLO = [("user", "hello"), ("assistant", "hello")]


def test_a_refused_message_alone_is_left_out_and_can_be_edited(visit, server):
    tab = visit(server.url)
    tab.ask("hello")
    too_long = " ".join(["filler"] * 6)
    tab.type(too_long)
    expect(tab.problem).to_contain_text("longer than the context")
    expect(tab.text).to_have_value(too_long)
    expect(tab.page.locator(".turn.user").last).to_contain_text("Left out")
    assert tab.history() == HELLO
    tab.button("Edit").first.click()
    expect(tab.text).to_have_value(too_long)
    expect(tab.text).to_be_focused()


def test_a_reply_for_which_old_turns_were_dropped_has_its_timeline(visit, server):
    tab = visit(server.url)
    tab.ask("filler filler")
    tab.ask("slowly filler filler")
    expect(tab.replies.last).to_contain_text("the oldest turns were left out")
    expect(tab.page.locator("#timeline")).to_contain_text("Done in")
    expect(tab.lanes).to_have_text(["thinker", "vocoder"])


def test_a_reply_that_is_played_again_while_it_sounds_stays_whole(visit, server):
    tab = visit(server.url)
    tab.stall_speakers(after=WORD_SECONDS)
    reply = tab.type("one two three four")
    tab.wait_until_played(WORD_SECONDS)
    reply.get_by_role("button", name="Play").click()
    tab.stall_speakers(after=None)
    tab.wait_until_played(5 * WORD_SECONDS)
    assert tab.history()[1] == ("assistant", "one two three four")
    expect(reply.locator(".remark, .unheard")).to_have_count(0)


@pytest.mark.parametrize("question", ["ponder", "sleep@vocoder late", "hush"])
def test_a_question_with_no_word_of_an_answer_is_not_joined_to_the_next(visit, server, question):
    tab = visit(server.url)
    tab.stall_speakers(after=WORD_SECONDS)
    tab.ask("hello")
    reply = tab.type(question)
    if question == "hush":
        expect(reply).to_contain_text("empty reply")
    else:
        expect(reply.locator(".words")).to_have_text("" if question == "ponder" else question)
        tab.button("Stop").click()
    assert tab.history() == HELLO
    expect(tab.problem).to_be_hidden()


def test_nothing_to_send_gets_a_hint_and_an_emoji_is_one_character(visit, server):
    tab = visit(server.url)
    tab.type("  ")
    expect(tab.problem).to_contain_text("Type a message first")
    tab.type("🎉" * 10_001)
    expect(tab.problem).to_contain_text("That is 10001 characters")
    expect(tab.replies).to_have_count(0)


def test_sending_twice_in_a_row_gives_no_hint(visit, server):
    tab = visit(server.url).connected()
    tab.page.clock.set_fixed_time(0)  # On a busy machine, the two clicks may be far apart.
    tab.text.fill("hello")
    tab.button("Send").dblclick()
    tab.text.press("Enter")
    expect(tab.asked).to_have_text(["hello"])
    expect(tab.problem).to_be_hidden()
    tab.page.clock.set_fixed_time(60)
    tab.text.press("Enter")
    expect(tab.problem).to_contain_text("Type a message first")


def test_text_read_aloud_comes_into_view_and_what_was_not_heard_is_dimmed(visit, server):
    tab = visit(server.url, viewport={"width": 900, "height": 500})
    tab.ask("long\n" + "\n" * 40 + "message")
    tab.page.locator("#scroller").evaluate("view => view.scrollTo(0, 0)")
    tab.page.get_by_role("radio", name="Read aloud").check()
    tab.stall_speakers(after=5 * WORD_SECONDS)
    reply = tab.type(LONG)
    expect(reply).to_be_in_viewport()
    tab.wait_until_played(5 * WORD_SECONDS)
    tab.button("Stop").click()
    heard = LONG.removesuffix(reply.locator(".unheard").text_content()).split()
    # A busy machine stalls the speakers late.
    seconds = tab.page.evaluate("speakers.context.currentTime - speakers.began")
    assert 3 <= len(heard) <= seconds / WORD_SECONDS - 1
