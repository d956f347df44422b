import io
import re
import unicodedata

import av
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.text.caption_layout import display_width
from omni_serve.text.captions import captions, segment_captions
from omni_serve.types.results import Segment, Word

WORDS = [Word("Dr.", 0.1, 0.5), Word("<Lee>.", 0.52, 1.0), Word("$40", 3661.2, 3661.9996)]


def test_srt_has_a_numbered_cue_for_each_sentence():
    assert captions(WORDS, "srt") == (
        "1\n00:00:00,100 --> 00:00:01,000\nDr. ＜Lee＞.\n\n"
        "2\n01:01:01,200 --> 01:01:02,000\n$40\n\n"
    )


def test_vtt_keeps_text_from_becoming_markup():
    assert (
        captions(WORDS[:2], "vtt")
        == "WEBVTT\n\n00:00:00.100 --> 00:00:01.000\nDr. &lt;Lee&gt;.\n\n"
    )


@pytest.mark.parametrize("format", ["srt", "vtt"])
@pytest.mark.parametrize(
    "text", ['<font color="red">a</font>', r"{\an8}a", r"C:\New {y:i}", "<Lee> 1 < 2", "a\n\n1"]
)
def test_a_player_shows_all_of_the_text(text, format):
    with av.open(io.BytesIO(captions([Word(text, 0, 1)], format).encode())) as file:
        (packet,) = (packet for packet in file.demux() if packet.size)
        shown = packet.decode()[0].ass.decode().split(",", 8)[8]
    # FFmpeg gives ASS: it hides what stands in braces, and breaks the line at \N.
    shown = re.sub(r"(?<!\\)\{[^}]*\}|\\N", "", shown).replace("\\{", "{").replace("\u2060", "")
    assert unicodedata.normalize("NFKC", shown).split() == text.split()


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_an_arrow_in_the_text_is_no_line_of_times(format):
    assert captions([Word("00:00:05,000 --> 00:00:09,000", 0, 1)], format).count("-->") == 1


def test_a_long_sentence_fills_cues_of_two_short_lines():
    words = [Word(f"word{index}", index / 4, (index + 1) / 4) for index in range(100)]
    cues = [cue.split("\n")[2:] for cue in captions(words, "srt").strip().split("\n\n")]
    assert all(len(cue) <= 2 and max(map(len, cue)) <= 42 for cue in cues)
    assert " ".join(line for cue in cues for line in cue).split() == [w.text for w in words]


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="srt or vtt"):
        captions(WORDS, "ass")


def cues_of(srt):
    blocks = [block.split("\n") for block in srt.split("\n\n") if block]
    return [(times.split(" --> "), lines) for _, times, *lines in blocks]


PIECES = [
    "a ",
    "considerable ",
    "x" * 50,
    "山",
    "路。",
    "「は」",
    "น้ำ",
    "한국어 ",
    "e\u0301",
    ",",
    "\n",
]


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=120).map("".join))
def test_any_phrase_becomes_cues_of_two_lines_that_lose_nothing(text):
    cues = cues_of(segment_captions([Segment(text, 1, 61)], "srt"))
    lines = [line for _, cue_lines in cues for line in cue_lines]
    assert all(len(cue_lines) <= 2 for _, cue_lines in cues)
    assert all(display_width(line) <= 42 for line in lines)
    assert "".join("".join(lines).split()) == "".join(text.split())
    times = [time for cue_times, _ in cues for time in cue_times]
    assert times == sorted(times)


def test_chinese_is_wrapped_by_its_width_and_no_line_begins_with_a_stop():
    text = "山" * 21 + "。" + "水" * 10
    ((_, lines),) = cues_of(segment_captions([Segment(text, 0, 5)], "srt"))
    assert lines == ["山" * 20, "山。" + "水" * 10]


def test_a_long_phrase_is_cut_at_a_clause_and_at_its_words_time():
    first = "When the rain had stopped and the road was dry again,"
    second = "we walked down to the harbour to look for the boat."
    words = [Word("When", 0, 1), Word("we", 7.5, 8), Word("boat.", 9, 10)]
    cues = cues_of(segment_captions([Segment(f" {first} {second}", 0, 10, words=words)], "srt"))
    assert [" ".join(lines) for _, lines in cues] == [first, second]
    assert cues[1][0] == ["00:00:07,500", "00:00:10,000"]
