"""How English readers say what is not written as words.

Order matters. Formulas and addresses go first, since nothing in them is prose, and `variants` turns
unusual spellings into usual ones. Then each module takes the digits that are its own, and `numbers`
reads those left.
"""

import re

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

RULES: list[Rule] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        *mathematics.RULES,
        *addresses.RULES,
        *variants.RULES,
        *postal.RULES,
        *abbreviations.LABEL_RULES,
        *calendar.RULES,
        *addresses.CODE_RULES,
        *abbreviations.RULES,
        *roman.RULES,
        *quantities.RULES,
        *numbers.RULES,
        *abbreviations.SYMBOL_RULES,
    ]
]
