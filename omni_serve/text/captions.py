"""Word timings as SubRip or WebVTT captions."""

import html
import re
import textwrap
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Literal

from omni_serve.types.results import Segment, Word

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


def captions(words: Iterable[Word], format: Literal["srt", "vtt"]) -> str:
    """The text of a caption file. A cue is a sentence, or as much of one as fits two lines."""
    cues = (Word(" ".join(w.text for w in cue), cue[0].start, cue[-1].end) for cue in _cues(words))
    return segment_captions(cues, format)


def segment_captions(segments: Iterable[Segment | Word], format: Literal["srt", "vtt"]) -> str:
    """The same, with a cue for each segment."""
    if format not in ("srt", "vtt"):
        raise ValueError(f"captions are srt or vtt, not {format!r}")
    blocks = ["WEBVTT\n\n"] if format == "vtt" else []
    for number, cue in enumerate(segments, start=1):
        text = textwrap.fill(
            " ".join(cue.text.strip().splitlines()),
            _LINE_CHARS,
            break_long_words=False,
            break_on_hyphens=False,
        )
        start = round(cue.start * 1000)
        end = max(round(cue.end * 1000), start + 1)
        if format == "vtt":
            text = html.escape(text, quote=False)
            blocks.append(f"{_time(start, '.')} --> {_time(end, '.')}\n{text}\n\n")
        else:
            # SubRip has no escapes, and an arrow would be taken for a line of times.
            text = _SRT_MARKUP.sub(_widened, text.replace("-->", "→"))
            blocks.append(f"{number}\n{_time(start, ',')} --> {_time(end, ',')}\n{text}\n\n")
    return "".join(blocks)


def joined(files: Iterable[tuple[str, float]], format: Literal["srt", "vtt"]) -> Iterator[str]:
    """One file, in pieces, from our own files and the second at which each begins."""
    yield segment_captions([], format)
    numbers = count(1)
    for text, seconds in files:
        for *times, lines in _CUE.findall(text):
            start, end = (
                _time(_milliseconds(time) + round(seconds * 1000), time[-4]) for time in times
            )
            number = f"{next(numbers)}\n" if format == "srt" else ""
            yield f"{number}{start} --> {end}\n{lines}\n"


def _milliseconds(time: str) -> int:
    hours, minutes, seconds, rest = map(int, re.split("[:,.]", time))
    return ((hours * 60 + minutes) * 60 + seconds) * 1000 + rest


def _widened(markup: re.Match[str]) -> str:
    return markup[0].translate(_FULL_WIDTH)


def _cues(words: Iterable[Word]) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        if cue and word.end > word.start and _is_full(cue, word):
            yield cue
            cue = []
        if word.text.strip():
            cue.append(word)
    if cue:
        yield cue


def _is_full(cue: list[Word], word: Word) -> bool:
    gap = word.start - cue[-1].end
    return (
        # No pause follows the full stop of "Dr."
        gap >= (_GAP_SECONDS if _STOP.search(cue[-1].text) else 2 * _GAP_SECONDS)
        or sum(len(earlier.text) + 1 for earlier in cue) + len(word.text) > _CUE_CHARS
        or word.end - cue[0].start > _CUE_SECONDS
    )


def _time(milliseconds: int, separator: str) -> str:
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{separator}{rest % 1000:03}"
