"""Text normalisation for the languages other than English, written once for all of them.

The words for numbers, units, currencies and months come from CLDR (`text/cldr.py`). What CLDR
lacks, such as abbreviations and the words that show a noun's gender, is in one small file for each
language in `data/`, which `conventions.py` describes. `rules.py` puts the rules in order.
"""
