"""Makes plain letters of styled ones, and takes out the characters that are not read."""

import re
import unicodedata
from collections.abc import Callable

TERMINAL_COLOUR = re.compile("\x1b\\[[0-9;]*m")
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f\ud800-\udfff]")
_INVISIBLE = re.compile("\u00ad\\s*|[\u200b\u200e\u200f\u2060\ufe0e\ufe0f\ufeff®™]")
_EMOJI = re.compile(
    "[0-9#*]\ufe0f?\u20e3|[\U0001f000-\U0001faff\U000e0020-\U000e007f\u2600-\u266c\u2670-\u27bf"
    "\u2b00-\u2bff\u231a-\u23ff\u25a0-\u25ff\u2194-\u2199\u21a9\u21aa\u2934\u2935\u2139\u24c2"
    "\u3030\u303d\u3297\u3299\u2500-\u259f][\ufe0f\u200d]*|[\u2190-\u21ff©]\ufe0f"
)
# NFKC is for these alone. On all the text it would make 102 of 10², and eleven halves of 1½.
_STYLED = re.compile(
    "[\U0001d400-\U0001d7ff０-９Ａ-Ｚａ-ｚﬀ-ﬆſℂℊ-ℎℐ-ℓℕℙ-ℝℤℨℬℭℯ-ℱℳℴⒶ-ⓩ🄰-🅉]+(?!\ufe0f)|(?<=\\d)[ˢᵗⁿᵈʳʰ]{2}"
)
_ENCLOSED_NUMBER = re.compile("[①-⒛⓪-⓿❶-➓㉑-㉟㊱-㊿]")
_SMALL_CAPITALS = re.compile(r"\b(?=\w*[ᴀ-ᴢ])\w+")
_FROM_SMALL_CAPITALS = str.maketrans("ᴀʙᴄᴅᴇꜰғɢʜɪᴊᴋʟᴍɴᴏᴘǫʀꜱᴛᴜᴠᴡʏᴢ", "abcdeffghijklmnopqrstuvwyz")

_BROKEN_WORD = re.compile(r"(?<![\w-])([\w-]*\w)[-‐][ \t]*\r?\n[ \t]*(\w[\w-]*)")
_BEGINS_COMPOUND = re.compile(
    r"(?i:well|self|half|ill|all|high|low|long|short|full|old|so|good|non|[a-z]"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|one|two|three|four|five)"
)
_ENDS_COMPOUND = re.compile(
    r"(?i:known|based|term|old|year|made|free|looking|up|off|class|scale|haired|eyed|shaped|sized)"
)
_ENDS_WORD = re.compile(r"(?i:ing|ings|e[drn]|est|ly|ness|ish|ow|ows|owed|ments?|ties|teen|y)")


def plain_characters(text: str, warn: Callable[[str], None]) -> str:
    """Return the text in plain letters, with no emoji, control character or word broken in two."""
    text = _CONTROL.sub(" ", TERMINAL_COLOUR.sub("", text))
    text = unicodedata.normalize("NFC", text)
    if not text.isascii():
        text = _STYLED.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
        text = _SMALL_CAPITALS.sub(lambda match: match[0].translate(_FROM_SMALL_CAPITALS), text)
        text = _ENCLOSED_NUMBER.sub(lambda match: f" {unicodedata.numeric(match[0]):.0f} ", text)
        text, num_emoji = _EMOJI.subn(_replace_emoji, text)
        if num_emoji:
            warn("an emoji or a pictogram was skipped")
        text = _INVISIBLE.sub("", text)
    if "\n" in text:
        text = mend_broken_words(text)
    return text


def mend_broken_words(text: str) -> str:
    """Join each word that a hyphen breaks at the end of a line."""
    return _BROKEN_WORD.sub(_mend_broken_word, text)


def _replace_emoji(match: re.Match[str]) -> str:
    first_char = match[0][0]
    if first_char.isdigit():  # A keycap keeps its digit.
        return f"{first_char} "
    return " "


def _mend_broken_word(match: re.Match[str]) -> str:
    """A hyphen at the end of a line is the typesetter's, unless the word looks like a compound."""
    head, tail = match.groups()
    if tail in ("and", "or", "und", "oder"):  # "pre- and post-war"
        return match[0]
    joined = head + tail
    is_compound = (
        not joined.isalpha()
        or (tail[0].isupper() and not joined.isupper())
        or _ENDS_COMPOUND.fullmatch(tail)
        or (_BEGINS_COMPOUND.fullmatch(head) and not _ENDS_WORD.fullmatch(tail))
    )
    if is_compound:
        return f"{head}-{tail}"
    return joined
