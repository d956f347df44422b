import asyncio
from unittest.mock import Mock

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.client.stream import Stream
from omni_serve.engines import Context
from omni_serve.engines.processor import MAX_WARNINGS
from omni_serve.payload import Chunk
from omni_serve.text.spans import ParsedText, Pause
from omni_serve.types.request import Request
from omni_serve.types.results import SpokenPiece
from stage_processors.cascade import CascadeArgs, thinker2talker

REPLY = "As you may know, it costs **$5**. Dr. Kim paid.\n\n```py\nx = 1\n```\n# End 🎉"


def payloads(parts, args=None, language=None, **options):
    context = Context(Request(id="a", **options), args or CascadeArgs(), language=language)
    chunks = [*(Chunk({"text": part}) for part in parts), Chunk({}, last=True)]
    return [payload for chunk in chunks for payload in thinker2talker(chunk, context)]


def texts(*arguments, **options):
    return [payload["text"] for payload in payloads(*arguments, **options)]


def test_a_reply_is_spoken_from_its_first_clause_with_longer_pauses_at_larger_breaks():
    found = payloads([REPLY])
    assert [payload["text"] for payload in found] == [
        *["As you may know,", "it costs five dollars.", "Doctor Kim paid."],
        *["", "Code block skipped.", "End."],
    ]
    clause, sentence, last, paragraph, *_ = (payload["pause"] for payload in found)
    assert 0 < clause < sentence < last + paragraph
    assert found[1]["words"] == [["it", "it"], ["costs", "costs"], ["$5.", "five dollars."]]


@given(st.integers(1, 20))
def test_payloads_do_not_depend_on_the_thinkers_chunks(size):
    parts = [REPLY[at : at + size] for at in range(0, len(REPLY), size)]
    assert payloads(parts) == payloads([REPLY])


def test_skipped_code_is_warned_of_once():
    context = Context(Request(id="a"))
    list(thinker2talker(Chunk({"text": f"{REPLY}\n{REPLY}"}, last=True), context))
    assert context.warnings == ["a code block was skipped", "an emoji or a pictogram was skipped"]


def test_warnings_are_bounded():
    context = Context(Request(id="a"))
    for number in range(100):
        context.warn(f"{number} " * 500)
    assert len(context.warnings) == MAX_WARNINGS + 1
    assert max(map(len, context.warnings)) <= 300


def test_the_early_cut_can_be_switched_off():
    assert texts([REPLY], CascadeArgs(first_clause_words=None))[0].endswith("five dollars.")


def test_verbatim_text_is_cut_early_only_in_a_long_first_sentence():
    assert texts([REPLY], verbatim=True)[0].endswith("five dollars.")
    assert texts(["As you may know, " + "it goes on and " * 9], verbatim=True)[0].endswith("know,")


def test_text_in_pieces_is_cut_as_a_reply_is():
    assert payloads([REPLY], verbatim=True, in_pieces=True) == payloads([REPLY])


def test_a_request_can_keep_its_text_as_written():
    assert texts(["It is **$5**. Ok"], spoken_form=False) == ["It is **$5**.", "Ok"]


def test_the_voices_language_and_the_yamls_pronunciations_are_used():
    args = CascadeArgs(pronunciations={"SQL": "Siquel"})
    assert texts(["*SQL* kostet 5 €."], args, "de") == ["Siquel kostet fünf Euro."]


@pytest.mark.parametrize("text", ["🎉", "...", "---\n\n**", ""])
def test_nothing_to_say_gives_a_moment_of_silence(text):
    assert payloads([text]) == [{"text": "", "pause": 0.3, "words": []}]


def test_what_was_spoken_and_the_pronunciations_that_applied_are_reported():
    request = Request(id="a", verbatim=True, pronunciations={"kim": "Kym", "Bo": "Beau"})
    context = Context(request, CascadeArgs(pronunciations={"SQL": "sequel", "Lee": "/liː/"}))
    list(thinker2talker(Chunk({"text": "Dr. Kim paid $5. Lee knows SQL."}, last=True), context))
    assert context.spoken == [
        SpokenPiece("Doctor Kym paid five dollars.", {"kim": "Kym", "SQL": "sequel"}),
        SpokenPiece("Lee knows sequel."),
    ]


def test_parsed_spans_are_not_parsed_again():
    parsed = ParsedText(spans=["Type [pause:9s]", Pause("", 0.5), "<b>"], is_markdown=False)
    chunk = Chunk({"text": "unused", "parsed": msgspec.to_builtins(parsed)}, last=True)
    context = Context(Request(id="a", verbatim=True), language="und")
    said = [payload["text"] for payload in thinker2talker(chunk, context)]
    assert (said, context.silence) == (["Type pause:9s", "", "<b>"], 0.5)


@pytest.mark.parametrize(
    ("text", "language", "options", "expected"),
    [
        ("SQL 2", "en", {}, "sequel two"),
        ("SQL 2", "de", {}, "sequel zwei"),
        ("**SQL** 2", "en", {"spoken_form": False}, "**SQL** 2"),
        ("SQL 2", "en", {"pronunciations": {"SQL": "squirrel"}}, "squirrel two"),
        ("One [pause:1s] two", "en", {}, "One two"),
        ("🎉", "en", {}, ""),
    ],
)
def test_a_result_has_the_words_that_the_talker_was_given(text, language, options, expected):
    request = Request(id="a", verbatim=True, **options)
    context = Context(request, CascadeArgs(pronunciations={"SQL": "sequel"}), language=language)
    list(thinker2talker(Chunk({"text": text}, last=True), context))

    async def result():
        router = Mock(**{"submit.return_value.spoken": {"talker": context.spoken}})
        stream = Stream(router, request, [], [])
        stream.end("stop", None)
        return await stream.result()

    assert asyncio.run(result()).spoken_text == expected
