"""Whether a full stop ends its sentence or only an abbreviation."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Something always follows these.
_LEADING = _words(
    "Mr Mrs Ms Mx Messrs Mme Mlle Prof Rev Hon Pres Gov Sen Rep Gen Col Maj Capt Lt Sgt Cpl Pvt "
    "Adm Cmdr Supt Insp Det Fr Mt Ft e.g i.e E.g I.e vs cf Cf viz approx Approx incl excl esp P.S"
)
# These may also be the last word of a sentence.
_AMBIGUOUS = _words(
    "Dr St Jr Sr Esq Ave Blvd Rd Ln Ct Pl Sq Hwy Pkwy Apt Ste Inc Ltd Co Corp Bros Dept Univ Assn "
    "Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec Mon Tue Tues Wed Thu Thur Thurs Fri Sat Sun "
    "Ph.D al dept govt misc v"
)
# These are abbreviations only if the sentence plainly goes on.
_TRAILING = _words(
    "etc ft in lb lbs oz mi yd sq cu pt qt gal tsp tbsp min mins max hr hrs sec secs yr yrs mo wk "
    "km kg cm mm mph avg est ed eds pkg doz"
)
_BEFORE_NUMBER = _words("no nos fig figs vol vols ch chap sec art eq p pp pg ext tel ca c op ver")
_OTHER_LANGUAGES = _words(
    "Hr Hrn Frl Nr Str Abs Bd Mio Mrd bzw ca evtl ggf inkl sog vgl zzgl geb Sra Srta Dra Ud Uds "
    "Sr Av Avda pág núm M MM Mmes Sig Dott Ing dhr mevr bijv np ul tzw им ул гг стр см"
)
_ORDINAL_BY_FULL_STOP = _words("de da no nb nn fi et lv is cs sk sl hr sr hu pl tr lb")
_OPENERS = _words(
    "A After Also Although An And Are As At Because Before But Can Did Do Does Each Everyone For "
    "He Her Here His How However I If In Is It Its Later Let Many Meanwhile Most My Next No Nobody "
    "Now On Our Please See She So Some Thank Thanks That The Their Then There These They This "
    "Those Today Was We What When Where Which While Who Why Yes Yet You Your"
)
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
    )


def ends_sentence(word: str, following: str, language: str) -> bool:
    """`word` stands before the full stop, and `following` after it and a space."""
    if not following:
        return True
    if word in _LEADING or following[0].islower():
        return False
    if following[0].isdigit() and word.lower() in _BEFORE_NUMBER | _TRAILING:
        return False
    if language != "en" and word in _OTHER_LANGUAGES:
        return False
    if language in _ORDINAL_BY_FULL_STOP and word.isdigit() and len(word) <= 2:
        return False
    if word in _AMBIGUOUS or (len(word) == 1 and word.isalpha()) or _DOTTED.fullmatch(word):
        return opens_sentence(following)
    return True


def opens_sentence(word: str) -> bool:
    """Whether a capitalised English word is likelier to begin a sentence than to be a name."""
    initial = len(word) == 2 and word[1] == "."
    return not initial and re.split(r"\W", word)[0] in _OPENERS
