"""Text as written in, words to speak out."""

from omni_serve.text.reader import spoken_form

__all__ = ["spoken_form"]
