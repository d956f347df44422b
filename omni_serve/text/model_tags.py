"""Finds the tags that a pipeline passes through to its talker, such as `<laugh>` or `[sigh]`."""

import re
from collections.abc import Collection
from dataclasses import replace

from omni_serve.text.segmenter import TextSegment
from omni_serve.text.spans import Inline, ModelTag


def mark_model_tags(segment: TextSegment, tags: Collection[str]) -> TextSegment:
    """Return the segment with each of `tags` as a span of its own, which no rule rewrites.

    As with any tag, one that follows a backslash or a backtick is only mentioned.
    """
    if not tags:
        return segment
    longest_first = sorted(tags, key=len, reverse=True)
    pattern = re.compile(rf"(?<![\\`])({'|'.join(map(re.escape, longest_first))})")
    spans: list[Inline] = []
    for span in segment.spans:
        if not isinstance(span, str):
            spans.append(span)
            continue
        first, *rest = pattern.split(span)
        spans.append(first)
        for tag, text in zip(rest[::2], rest[1::2], strict=True):
            spans += [ModelTag(tag, tag), text]
    return replace(segment, spans=tuple(spans))
