"""What counts as a fault when a transcript is compared with its text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.text import spoken_form
from omni_serve.text.comparison import compare
from omni_serve.types.results import Segment

STORY = (
    "The house had been shut for nine winters, and damp had lifted the paper from every wall. Yet "
    "the clock on the landing, when he wound it, coughed twice and went on where it had stopped."
)


def faults(text, heard, language="en"):
    differences = compare(spoken_form(text, language), [Segment(heard, 0, 10)], language)
    return [(found.fault.kind, found.fault.expected, found.fault.heard) for found in differences]


@pytest.mark.parametrize(
    ("text", "heard"),
    [
        ("He counted one thousand nine hundred and six barrels.", "He counted 1906 barrels"),
        ("Lunch is at 12:15 in the hall.", "Lunch is at 1215 in the hall."),
        ("She paid $12.50 for it.", "She paid 12.50 for it."),
        ("She paid twelve fifty for it.", "She paid $12.50 for it."),
        ("It comes to $1,249.99 with tax.", "It comes to $1,249 and $9.9 with tax."),
        ("Ring 555-0142 after six.", "Ring 5550142 after 6."),
        ("Siobhan Ní Dhomhnaill left Worcester.", "Chivorni.com left Wooster."),
        ("They met Khazrund in Thiruvananthapuram.", "They met cars or in in Tim Ruvon Interporum"),
        ("I do not think it is a well-known colour.", "I don't think it's a wellknown color."),
        ("Mitochondria make adenosine triphosphate.", "My Takondria make adornous on trifusate"),
        ("The monkey said a harpooneer was near.", "The malky set a harpoon year was near."),
        ("Her brother mowed the lawn.", "Her brother mode belonged."),
        ("It was cold. It was cold. It was colder.", "It was called. It was cold, it was colder."),
    ],
)
def test_mishearing_and_spelling_are_no_fault(text, heard):
    assert faults(text, heard) == []


@pytest.mark.parametrize(
    ("said", "instead", "fault"),
    [
        ("and damp had ", "", ("missing", "and damp had", "")),
        (" it had stopped", "", ("ending", "it had stopped", "")),
        ("for nine winters,", "for 9 winters, for 9 winters", ("repeated", "", "for nine winters")),
        (" stopped", "", ("ending", "stopped", "")),
        ("Yet", "Yet it is a", ("invented", "", "it is a")),
        ("Yet", "Yet as we all know", ("invented", "", "as we all know")),
        (
            "when he wound it",
            "my big ripe plum",
            ("invented", "when he wound it", "my big ripe plum"),
        ),
    ],
)
def test_each_kind_of_fault_is_found_with_its_words(said, instead, fault):
    assert faults(STORY, STORY.replace(said, instead)) == [fault]


def test_other_languages_are_compared_by_their_own_words():
    chinese = "今天天气很好，我们一起去公园散步吧。"
    assert faults(chinese, "今天天氣很好,我們一起去公園散步吧", "zh") == []
    assert faults(chinese, "今天天气很好，散步吧", "zh") == [("missing", "我们一起去公园", "")]
    assert faults("Talossa on 25 huonetta.", "Talossa on kaksikymmentä viisi huonetta", "fi") == []
    assert faults("Näin yhdeksän sataa kaksi lintua.", "Näin 902 lintua", "fi") == []


@given(st.integers(0, 33), st.integers(3, 12), st.booleans())
def test_any_run_that_is_left_out_or_said_twice_is_one_fault(start, length, repeats):
    words = STORY.split()
    end = start + length
    heard = words[:start] + words[end:]
    if repeats:
        heard = words[:end] + words[start:]
    assert len(faults(STORY, " ".join(heard))) == 1
