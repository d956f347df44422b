import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.config.schema import Sampling
from omni_serve.errors import InvalidRequest
from omni_serve.generation.backend import GenerationRequest
from omni_serve.generation.grammar.reply_parser import ReplyParser
from omni_serve.generation.text.output_processor import Detokenizer, OutputProcessor, StopStrings

EOS = "\0"


def finish_reason(reply, spoken=True, in_reasoning=False, tools=False, stop=()):
    """Write a reply whose tokens are characters, and whose limit is its length."""
    request = GenerationRequest([1], Sampling(stop=list(stop)), 0, len(reply))
    parser = ReplyParser(tools, in_reasoning, spoken=spoken)
    processor = OutputProcessor(
        request, lambda tokens: "".join(map(chr, tokens)), [ord(EOS)], parser, spoken
    )
    for character in reply:
        assert "Hm" not in processor.write(ord(character))["text"]
    return processor.finish_reason


@pytest.mark.parametrize(
    ("reply", "options", "cause"),
    [
        ("<think>Hm, so", {}, "used up the reply's tokens. Raise max_tokens"),
        ("Hm, so", {"in_reasoning": True}, "used up"),
        ("<think>Hm</think>\n\n", {}, "used up"),
        ("<think>Hm" + EOS, {}, "stopped after reasoning"),
        ("<think>Hm. END", {"stop": ["END"]}, "stop string"),
    ],
)
def test_a_spoken_reply_that_is_only_reasoning_fails(reply, options, cause):
    with pytest.raises(InvalidRequest, match=f"{cause}.*enable_thinking") as caught:
        finish_reason(reply, **options)
    assert caught.value.param == "max_tokens"


def test_other_replies_with_reasoning_or_without_words_finish():
    assert finish_reason("<think>Hm, so", spoken=False) == "length"
    assert finish_reason("<think>Hm</think>Yes") == "length"
    assert finish_reason("Yes.<think>Hm") == "length"
    assert finish_reason(EOS) == "stop"
    call = '<tool_call>{"name": "f"}</tool_call>'
    assert finish_reason(f"<think>Hm</think>{call}{EOS}", tools=True) == "tool_calls"
    assert finish_reason(call + EOS) == "stop"


@given(st.text().map(str.encode) | st.binary(), st.integers(1, 4))
def test_streamed_text_is_the_whole_text(data, size):
    pieces = [data[at : at + size] for at in range(0, len(data), size)]

    def decode(tokens):
        # As SentencePiece does, it drops a leading space.
        return b"".join(pieces[t] for t in tokens).decode(errors="replace").removeprefix(" ")

    detokenizer = Detokenizer(decode)
    text = "".join(map(detokenizer.feed, range(len(pieces)))) + detokenizer.flush()
    assert text == decode(range(len(pieces)))


@given(st.lists(st.text("abc", max_size=3)), st.text("abc", min_size=1, max_size=4))
def test_text_ends_before_a_stop_string_however_it_is_cut(pieces, stop):
    stops, shown = StopStrings([stop]), ""
    for index, piece in enumerate(pieces):
        shown += stops.feed(piece, last=index == len(pieces) - 1)
        if stops.stopped:
            break
    assert shown == "".join(pieces).partition(stop)[0]
    assert stops.stopped == (stop in "".join(pieces))
