import pytest

from omni_serve.text.captions import captions
from omni_serve.types.results import Word

WORDS = [Word("Dr.", 0.1, 0.5), Word("<Lee>.", 0.52, 1.0), Word("$40", 3661.2, 3661.9996)]


def test_srt_has_a_numbered_cue_for_each_sentence():
    assert captions(WORDS, "srt") == (
        "1\n00:00:00,100 --> 00:00:01,000\nDr. <Lee>.\n\n2\n01:01:01,200 --> 01:01:02,000\n$40\n\n"
    )


def test_vtt_keeps_text_from_becoming_markup():
    assert (
        captions(WORDS[:2], "vtt")
        == "WEBVTT\n\n00:00:00.100 --> 00:00:01.000\nDr. &lt;Lee&gt;.\n\n"
    )


def test_a_long_sentence_fills_cues_of_two_short_lines():
    words = [Word(f"word{index}", index / 4, (index + 1) / 4) for index in range(100)]
    cues = [cue.split("\n")[2:] for cue in captions(words, "srt").strip().split("\n\n")]
    assert all(len(cue) <= 2 and max(map(len, cue)) <= 42 for cue in cues)
    assert " ".join(line for cue in cues for line in cue).split() == [w.text for w in words]


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="srt or vtt"):
        captions(WORDS, "ass")
