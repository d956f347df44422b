"""Turns written text into the words that a talker says.

    text -> SpanParser -> spans -> Segmenter -> segments -> normalisation -> pieces -> Pronouncer

`SpanParser` finds tags and skipped blocks. `Segmenter` cuts at sentences and clauses. `frontend.py`
drives both, takes Markdown out and spells out numbers. `Pronouncer` runs in the talker's engine.
"""

from omni_serve.text.frontend import pronunciations_in, spoken_form

__all__ = ["pronunciations_in", "spoken_form"]
