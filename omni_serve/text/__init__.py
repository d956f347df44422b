"""Text as written in, words to speak out."""

from omni_serve.text.reader import pronunciations_in, spoken_form

__all__ = ["pronunciations_in", "spoken_form"]
