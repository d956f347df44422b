from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from omni_serve import Omni
from omni_serve.errors import InvalidRequest
from tests.listening import transcribe, word_error_rate

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.models
def test_the_radio_stage_distorts_speech_that_can_still_be_understood():
    text = "Good evening, and here is the news."
    with Omni(EXAMPLES / "radio.yaml") as omni:
        (result,) = omni.generate([text], verbatim=True, seed=0)
    assert np.abs(result.audio).max() < 0.75
    assert result.audio[-2000:-500].std() == pytest.approx(0.02, rel=0.3)
    assert word_error_rate(text, transcribe(result.audio)) < 0.2


@pytest.mark.models
def test_the_narrator_speaks_and_times_its_words():
    text = "Good evening everybody.\n\nOur extraordinarily old bridge cost $40."
    with Omni(EXAMPLES / "narrator.yaml") as omni:
        takes = list(omni.generate([text] * 5, verbatim=True, voice="john"))
        with pytest.raises(InvalidRequest, match="nobody"):
            list(omni.generate([text], verbatim=True, voice="nobody"))
    # Its noise has no seed, so one take says little.
    assert np.median([word_error_rate(text, transcribe(take.audio)) for take in takes]) < 0.35
    result = takes[0]
    words = result.words
    assert [word.text for word in words] == text.split()
    assert all(a.start < a.end <= b.start for a, b in pairwise(words))
    assert words[4].end - words[4].start > 2 * (words[0].end - words[0].start)
    heard = np.flatnonzero(np.abs(result.audio) > 0.02) / 24_000
    assert abs(words[0].start - heard[0]) < 0.3
    assert words[-1].start < heard[-1] < words[-1].end + 0.1
    after_paragraph = heard[np.argmax(np.diff(heard)) + 1]
    assert abs(words[3].start - after_paragraph) < 0.3
