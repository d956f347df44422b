"""Writes word timings as SubRip or WebVTT captions."""

import html
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Literal

from omni_serve.types.results import Segment, Word

CaptionFormat = Literal["srt", "vtt"]

_MILLISECOND_SEPARATORS = {"srt": ",", "vtt": "."}
_LINE_CHARS = 42
_CUE_CHARS = 74
"""Two lines, with room for an uneven break."""
_CUE_SECONDS = 6.0
_GAP_SECONDS = 0.2
_STOP = re.compile(r"[.!?…。！？؟।][\"'”’»)」]*$")
_SRT_MARKUP = re.compile(r"<[^<>]*>|<(?=[/a-zA-Z])|[{}]|\\(?=[Nnh])")
"""What players act on or hide: HTML's tags, and the overrides and escapes of ASS."""
_CUE = re.compile(r"^(\S+) --> (\S+)\n((?:.+\n)*)", re.MULTILINE)
_FULL_WIDTH = str.maketrans("<>{}\\", "＜＞｛｝＼")


def captions(words: Iterable[Word], format: CaptionFormat) -> str:
    """Return the text of a caption file. A cue is a sentence, or as much as fits two lines."""
    cues = []
    for cue_words in _group_into_cues(words):
        text = " ".join(word.text for word in cue_words)
        cues.append(Word(text, cue_words[0].start, cue_words[-1].end))
    return segment_captions(cues, format)


def segment_captions(segments: Iterable[Segment | Word], format: CaptionFormat) -> str:
    """Return the text of a caption file that has a cue for each segment."""
    blocks = [_header(format)]
    for number, segment in enumerate(segments, start=1):
        text = textwrap.fill(
            " ".join(segment.text.strip().splitlines()),
            _LINE_CHARS,
            break_long_words=False,
            break_on_hyphens=False,
        )
        start_ms = round(segment.start * 1000)
        end_ms = max(round(segment.end * 1000), start_ms + 1)
        blocks.append(_cue(number, start_ms, end_ms, f"{_escape(text, format)}\n", format))
    return "".join(blocks)


def joined(files: Iterable[tuple[str, float]], format: CaptionFormat) -> Iterator[str]:
    """Yield one caption file in pieces, from our own files and the second at which each begins."""
    yield _header(format)
    number = 0
    for text, offset_seconds in files:
        offset_ms = round(offset_seconds * 1000)
        for start, end, lines in _CUE.findall(text):
            number += 1
            start_ms = _parse_time(start) + offset_ms
            end_ms = _parse_time(end) + offset_ms
            yield _cue(number, start_ms, end_ms, lines, format)


def _header(format: CaptionFormat) -> str:
    if format == "vtt":
        return "WEBVTT\n\n"
    if format == "srt":
        return ""
    raise ValueError(f"captions are srt or vtt, not {format!r}")


def _cue(number: int, start_ms: int, end_ms: int, lines: str, format: CaptionFormat) -> str:
    cue = f"{_format_time(start_ms, format)} --> {_format_time(end_ms, format)}\n{lines}\n"
    if format == "srt":
        return f"{number}\n{cue}"
    return cue


def _escape(text: str, format: CaptionFormat) -> str:
    if format == "vtt":
        return html.escape(text, quote=False)
    # SubRip has no escapes, and an arrow would be taken for a line of times.
    text = text.replace("-->", "→")
    return _SRT_MARKUP.sub(lambda markup: markup[0].translate(_FULL_WIDTH), text)


def _group_into_cues(words: Iterable[Word]) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        if cue and word.end > word.start and _begins_new_cue(cue, word):
            yield cue
            cue = []
        if word.text.strip():
            cue.append(word)
    if cue:
        yield cue


def _begins_new_cue(cue: list[Word], word: Word) -> bool:
    gap = word.start - cue[-1].end
    # A full stop alone is not enough: no pause follows that of "Dr."
    if gap >= 2 * _GAP_SECONDS or (gap >= _GAP_SECONDS and _STOP.search(cue[-1].text)):
        return True
    num_chars = sum(len(earlier.text) + 1 for earlier in cue) + len(word.text)
    return num_chars > _CUE_CHARS or word.end - cue[0].start > _CUE_SECONDS


def _parse_time(time: str) -> int:
    hours, minutes, seconds, milliseconds = map(int, re.split("[:,.]", time))
    return ((hours * 60 + minutes) * 60 + seconds) * 1000 + milliseconds


def _format_time(total_ms: int, format: CaptionFormat) -> str:
    seconds, milliseconds = divmod(total_ms, 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    separator = _MILLISECOND_SEPARATORS[format]
    return f"{hours:02}:{minutes:02}:{seconds:02}{separator}{milliseconds:03}"
