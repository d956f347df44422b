"""The patterns of numbers that the English rules share."""

from omni_serve.text.rewrite import NUMERIC

NUMBER = NUMERIC + (
    r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"  # "1,234" or "1234"
    r"(?:\.\d+)?"  # with any decimals
    r"|(?<![\w.])\.\d+)"  # or ".5"
)
START = NUMERIC + r"(?<!\w)(?<!\d[.,])"
"""Goes before a number, so that it does not match inside a word or another number."""
END = r"(?!\w|[.,]\d)"
"""Goes after a number, so that it does not match only the beginning of a word or a number."""
ORDINAL_SUFFIX = r"(?:st|nd|rd|th)"
