"""English text normalisation: rules that turn digits, signs and abbreviations into spoken words.

A rule is a regular expression and a replacement, which may decline a match by returning None. The
rules run one after another over a whole sentence, so each sees what the earlier ones have written,
and their order matters. Formulas and addresses go first, since nothing in them is prose. `variants`
turns unusual spellings into usual ones. Then each module takes the digits that are its own, and
`numbers` reads those that are left.
"""

from omni_serve.text.english import (
    abbreviations,
    addresses,
    calendar,
    mathematics,
    numbers,
    postal,
    quantities,
    roman,
    variants,
)
from omni_serve.text.rewrite import Rule


def rules_for(region: str) -> list[Rule]:
    """Return the rules for English as it is written in a region such as "GB". "" is American."""
    return [
        *mathematics.RULES,
        *addresses.RULES,
        *variants.RULES,
        *postal.RULES,
        *abbreviations.LABEL_RULES,
        *calendar.rules_for(region),
        *addresses.CODE_RULES,
        *abbreviations.RULES,
        *roman.RULES,
        *quantities.RULES,
        *numbers.RULES,
        *abbreviations.SYMBOL_RULES,
    ]
