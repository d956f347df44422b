"""Takes Markdown, HTML tags and emoji out of one segment.

Opening and closing marks are removed each for itself, so a pair may span segments.
"""

import html
import re
import unicodedata

_RULE = re.compile(r"[\s|:=*_+-]*|\s*\[[^\]^]+\]:\s+\S+(?:\s+[\"'(].*)?\s*")
_LINE_MARKS = re.compile(r"\s*(?:>\s*|#{1,6}\s+|[-*+•◦▪‣–]\s+(?:\[[ xX]\]\s+)?)*")
_LIST_NUMBER = re.compile(r"^(\d{1,3})\)(?= )")
_EMOJI = re.compile(
    "[0-9#*]\ufe0f?\u20e3|[\U0001f000-\U0001faff\U000e0020-\U000e007f\u2600-\u266c\u2670-\u27bf"
    "\u2b00-\u2bff\u231a-\u23ff\u25a0-\u25ff\u2194-\u2199\u21a9\u21aa\u2934\u2935\u2139\u24c2"
    "\u3030\u303d\u3297\u3299\u2500-\u259f][\ufe0f\u200d]*|[\u2190-\u21ff©]\ufe0f"
)
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufe0e\ufe0f\ufeff®™]")
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f\ud800-\udfff]")
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_TAGS = (
    "a|b|i|u|s|p|br|hr|em|strong|code|pre|kbd|sub|sup|span|div|ul|ol|li|h[1-6]|img|table|thead|"
    "tbody|tr|td|th|details|summary|blockquote|mark|small|del|ins|center"
)
_INLINE = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\]\((?:[^\s()]|\([^\s()]*\))*(?:\s+\"[^\"]*\")?\)", "]"),
        (r"\[\^\w+\]:?|(?<=[^\W\d]\])\[\w{0,20}\]", ""),
        (r"(?<=\w)\[(?=\w)", " "),
        (r"\\[()\[\]]|!?\[|\]", ""),
        (r"<((?:https?://|mailto:)[^\s<>]+|[^\s<>@]+@[^\s<>@]+)>", r"\1"),
        (r"<!--.*?-->|</?(?:br|p|li|td|th|div)\s*/?>", " "),
        (rf"</?(?:{_TAGS})(?:\s+[\w-]+=[^<>]*)?\s*/?>", ""),
        (r"\\([\\`*_{}#+.!|<>~$%&-])", r"\1"),
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"(?<=[\d)])\*(?=[\d(])|(?<=[\d)] )\*(?= [\d(])|(?<=\b\w )\*(?= \w\b)", "×"),
        (r"(?<=\b[a-z])\*(?=[a-z]\b)", "×"),
        (r"\$\$|(?<!\S)\$([A-Za-z\\][^$]*)\$", r"\1"),
        (r"\*+|`+|~~+|(?<![^\W_])_++|(?<!_)_++(?![^\W_])|\s#+\s*$", ""),
        (r"^[\s|]+|(?<!\|)(?<!\|\s)\|[\s|]*$", ""),
        (r"([,.;:!?]?)\s*\|[\s|]*", lambda match: f"{match[1] or ','} "),
    ]
]


def plain_text(text: str, starts_line: bool = True) -> str:
    """What a reader would see, on one line."""
    text = unicodedata.normalize("NFC", _TERMINAL_COLOUR.sub("", text))
    text = _INVISIBLE.sub("", _CONTROL.sub(" ", text))
    text = _EMOJI.sub(lambda match: match[0][0] + " " if match[0][0].isdigit() else " ", text)
    if _RULE.fullmatch(text):
        return ""
    if starts_line:
        text = _LIST_NUMBER.sub(r"\1.", _LINE_MARKS.sub("", text, count=1))
    text = " ".join(text.split())
    for pattern, replacement in _INLINE:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    # Without the semicolon it is no entity: "?a=1&copy=2" stays.
    text = re.sub(r"&#?\w{1,8};", lambda match: html.unescape(match[0]), text)
    return re.sub(r" (?=[,.!?;:]+(?: |$))", "", " ".join(text.split()))
