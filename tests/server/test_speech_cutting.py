"""The speech WebSocket's segments carry their spans."""

from omni_serve.server.speech.cutting import UtteranceSplitter
from omni_serve.text.frontend import TaggedVoice, TextFrontend


def split(text):
    splitter = UtteranceSplitter("en", spoken_form=True, allows_plain_ipa=True, at_clauses=False)
    segments = [segment for char in text for segment in splitter.feed(char)]
    return segments + list(splitter.feed("", last=True))


def pieces(segment, **options):
    reader = TextFrontend("en", find_voice=lambda name: TaggedVoice(name, "en"), **options)
    return [(p.voice, p.text, p.pause) for p in reader.read(segment.parsed, last=True)]


def test_a_voice_lasts_and_a_pause_goes_with_the_next_segment():
    segments = split('[voice:a]Hi. [pause:1s]<sub alias="Leigh">L.</sub> came. Bye[pause:0.5s]')
    assert [segment.shown.strip() for segment in segments] == ["Hi.", "L. came.", "Bye", ""]
    assert [pieces(segment) for segment in segments] == [
        [("a", "Hi.", 0.25)],
        [("a", "", 1.0), ("a", "Leigh came.", 0.25)],
        [("a", "Bye", 0.25 / 3)],
        [("a", "", 0.5)],
    ]


def test_closed_code_is_noted_and_an_open_fence_hides_nothing():
    segments = split("```\nx = 1\n```\nOne.\n```\nTwo.")
    said = [text for segment in segments for _, text, _ in pieces(segment) if text]
    assert said == ["Code block skipped.", "One.", "Two."]


def test_a_foreign_quotation_is_judged_with_the_text_before_it():
    _, quotation = split("Then she said this to us. Καλημέρα σας.")
    assert pieces(quotation, checks_script=True)
