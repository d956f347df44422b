from pathlib import Path

import numpy as np
import pytest

from omni_serve import Omni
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
