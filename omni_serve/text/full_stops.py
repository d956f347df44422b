"""Tells whether a full stop ends its sentence or only an abbreviation."""

import re

from omni_serve.text.locales.abbreviations import abbreviations_for
from omni_serve.text.locales.conventions import Surroundings


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These abbreviations never end a sentence.
_LEADING = _words(
    "Mr Mrs Ms Mx Messrs Mme Mlle Prof Rev Hon Pres Gov Sen Rep Gen Col Maj Capt Lt Sgt Cpl Pvt "
    "Adm Cmdr Supt Insp Det Fr Mt Ft e.g i.e E.g I.e vs cf Cf viz approx Approx incl excl esp P.S "
    "MR MRS PROF CAPT Rs"
)
# These may also be the last word of a sentence.
_AMBIGUOUS = _words(
    "Dr St Jr Sr Esq Ave Blvd Rd Ln Ct Pl Sq Hwy Pkwy Apt Ste Inc Ltd Co Corp Bros Dept Univ Assn "
    "Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec Mon Tue Tues Wed Thu Thur Thurs Fri Sat Sun "
    "DR ST Ph.D al dept govt misc v"
)
# These are abbreviations only if the sentence plainly goes on.
_TRAILING = _words(
    "etc ft in lb lbs oz mi yd sq cu pt qt gal tsp tbsp min mins max hr hrs sec secs yr yrs mo wk "
    "km kg cm mm mph avg est ed eds pkg doz"
)
_BEFORE_NUMBER = _words(
    "no nos fig figs vol vols ch chap sec art eq p pp pg ext tel ca c op ver lat apt ste rm "
    "jan feb apr jun jul aug sep sept oct nov dec"
)
# Some of those abbreviations are also plain words: "He said no. 5 people left."
_PLAIN_WORD = re.compile(
    r"(?:(?:\b(?i:sa(?:y|ys|id|ying)|answer(?:ed|s| is| was)?|repl(?:y|ied)|vot(?:e|ed|es)|oh"
    r"|or|but|a|(?:told|tell) \w+|shouted|whispered|firm|flat|clear|simple|well|sadly)"
    r"[,:]? |[\"“])no"
    r"|\b(?:said|answered|replied|Oh),? [\"“]?No"
    r"|\b(?:an?|the|one|my|his|her|some|ate|old|dried|fresh) (?:(?!in |see |of )[a-z]+ )?"
    r"(?:figs?|chap|sec|min|max|op)"
    r"|\b(?!(?:[Ss]ee|[Uu]nder|[Pp]er|[Ii]n|to|and|by) )\w+ art|\b[a-z]+ (?:in|Max|Ed))\Z"
)
_IN_MANY_LANGUAGES = _words("Dr Hr Nr nr ca Sr Sra Ing Av")
"""Outside English, these never end a sentence either. A language's file has more."""
_OPENERS = _words(
    "A After Also Although An And Are As At Because Before But Can Did Do Does Each Everyone For "
    "He Her Here His How However I If In Is It Its Later Let Many Meanwhile Most My Next No Nobody "
    "Now On Our Please See She So Some Thank Thanks That The Their Then There These They This "
    "Those Today Was We What When Where Which While Who Why Yes Yet You Your"
)
_MAY_BE_ORDINAL = re.compile(r"\d{1,3}|\d\d?\.\d\d?|[IVX]{1,6}")
_UNIT_LETTER = re.compile(r"(?:[°º] ?[CF]|(?<!\d)\d{1,3} ?[WVL]|\d ?[mh])\Z")
"""The letter of "20 °C" is no initial. After a year, as in "1815 W. Müller", it may be."""
_LAST_WORD = re.compile(r"[^\W_][\w.:]*\Z")
_DOTTED = re.compile(r"(?:[^\W\d_]\.)+[^\W\d_]|[\d:]+[ap]\.m", re.IGNORECASE)


def is_doubtful(word: str, language: str) -> bool:
    """Whether the word after `word.` must be seen before `ends_sentence` can tell."""
    return (
        language != "en"
        or len(word) == 1
        or word in _LEADING
        or word in _AMBIGUOUS
        or word.lower().lstrip("0123456789") in _TRAILING
        or word.lower() in _BEFORE_NUMBER
        or _DOTTED.fullmatch(word) is not None
        or re.fullmatch(r"\d\d?s", word) is not None
    )


def last_word(text: str) -> str:
    """Return the word that `text` ends with, less the marks of emphasis."""
    last = _LAST_WORD.search(text.rstrip("*_"))
    if last is None:
        return ""
    return last[0]


def ends_sentence(before: str, following: str, language: str) -> bool:
    """Whether a full stop between the text `before` and the word `following` ends a sentence."""
    word = last_word(before)
    if language != "en" and not following[:1].islower():
        is_end = _ends_sentence_by_conventions(before, following, language)
        if is_end is not None:
            return is_end
    if not following:
        return True
    if word in _LEADING or following[0].islower():
        return False
    if re.fullmatch(r"\d+s \d+d\.?", f"{word} {following}"):  # shillings and pence
        return False
    if word.lower() in ("vol", "vols", "ch", "chap") and re.match(r"[IVXL]+\b", following):
        return False
    if following[0].isdigit() and word.lower() in _BEFORE_NUMBER | _TRAILING:
        return language == "en" and _PLAIN_WORD.search(before) is not None
    if before.endswith(("°C", "°F")):
        return True
    if word in _AMBIGUOUS or (len(word) == 1 and word.isalpha()) or _DOTTED.fullmatch(word):
        return opens_sentence(following)
    return True


def _ends_sentence_by_conventions(before: str, following: str, language: str) -> bool | None:
    """Returns None unless the full stop may be that of an abbreviation or of an ordinal."""
    abbreviations = abbreviations_for(language)
    is_end = abbreviations.ends_sentence(before, following)
    if is_end is not None or not following:
        return is_end
    word = last_word(before)
    if word in _IN_MANY_LANGUAGES:
        return False
    conventions = abbreviations.conventions
    is_ordinal = False
    if conventions.ordinal_by_full_stop and _MAY_BE_ORDINAL.fullmatch(word):
        is_short = len(word) <= 2 or not word.isdigit()
        around = Surroundings(before.removesuffix(word))
        is_ordinal = is_short or around.follows(conventions.ordinal_cue)
    if not conventions.capitalizes_nouns and re.search(r"\d ?[a-z]\Z", before):
        return True  # It is a unit, as in "1 h.".
    if _UNIT_LETTER.search(before[-10:]):
        return True
    is_initial = len(word) == 1 and word.isalpha()
    if is_ordinal or (is_initial and conventions.openers):
        return abbreviations.opens_sentence(following)
    return None


def opens_sentence(word: str) -> bool:
    """Whether a capitalised English word is likelier to begin a sentence than to be a name."""
    initial = len(word) == 2 and word[1] == "."
    return not initial and re.split(r"[\W_]", word)[0] in _OPENERS
