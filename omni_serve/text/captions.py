"""Writes word timings as SubRip or WebVTT captions."""

import html
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np

from omni_serve.text.caption_layout import CUE_COLUMNS, display_width, join_words, lay_out
from omni_serve.types.results import Segment, Word

CaptionFormat = Literal["srt", "vtt"]

_MILLISECOND_SEPARATORS = {"srt": ",", "vtt": "."}
_BREAKABLE_SPACE = re.compile(r"[^\S\u00a0\u202f]+")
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
        text = join_words([word.text for word in cue_words])
        cues.append(Segment(text, cue_words[0].start, cue_words[-1].end, words=cue_words))
    return segment_captions(cues, format)


def segment_captions(segments: Iterable[Segment | Word], format: CaptionFormat) -> str:
    """Return the text of a caption file. A segment too long for two lines gets several cues."""
    blocks = [_header(format)]
    for segment in segments:
        text = _BREAKABLE_SPACE.sub(" ", segment.text).strip()
        if format == "srt":  # Its escapes change the width.
            text = _escape(text, format)
        cues = lay_out(text)
        times = _cue_times(segment, text, cues)
        for lines, (start, end) in zip(cues, pairwise(times), strict=True):
            shown = _escape("".join(f"{line.rstrip(' ')}\n" for line in lines), format)
            start_ms = round(start * 1000)
            end_ms = max(round(end * 1000), start_ms + 1)
            blocks.append(_cue(len(blocks), start_ms, end_ms, shown, format))
    return "".join(blocks)


def _cue_times(segment: Segment | Word, text: str, cues: list[list[str]]) -> list[float]:
    """When each cue begins and the last ends: by the words' times, or else evenly by letters."""
    offsets = [0]
    times = [segment.start]
    searched = 0
    for word in segment.words if isinstance(segment, Segment) else ():
        offset = text.find(word.text, searched)
        if offset < 0:
            continue
        searched = offset + len(word.text)
        if offset > offsets[-1] and times[-1] < word.start < segment.end:
            offsets.append(offset)
            times.append(word.start)
    cuts = [0, *accumulate(len("".join(lines)) for lines in cues)]
    return np.interp(cuts, [*offsets, len(text)], [*times, segment.end]).tolist()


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
    columns = display_width(join_words([one.text for one in (*cue, word)]))
    return columns > CUE_COLUMNS or word.end - cue[0].start > _CUE_SECONDS


def _parse_time(time: str) -> int:
    hours, minutes, seconds, milliseconds = map(int, re.split("[:,.]", time))
    return ((hours * 60 + minutes) * 60 + seconds) * 1000 + milliseconds


def _format_time(total_ms: int, format: CaptionFormat) -> str:
    seconds, milliseconds = divmod(total_ms, 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    separator = _MILLISECOND_SEPARATORS[format]
    return f"{hours:02}:{minutes:02}:{seconds:02}{separator}{milliseconds:03}"
