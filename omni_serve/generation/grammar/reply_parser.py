"""Splits a model's streamed reply into the answer, its reasoning and its tool calls."""

import json
import re
from dataclasses import dataclass, field

THINK = "<think>"
END_THINK = "</think>"
CALL = "<tool_call>"
END_CALL = "</tool_call>"
RESPONSE = "<tool_response>"
END_RESPONSE = "</tool_response>"
_CLOSING_TAGS = {THINK: END_THINK, CALL: END_CALL, RESPONSE: END_RESPONSE}

_STRAY_MARKUP_WARNING = (
    "the model wrote tool markup out of place; it is in the reasoning, and was not spoken"
)

_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_TRUNCATED_CALL = re.compile(
    rf'\s*\{{\s*"name"\s*:\s*({_JSON_STRING})(?:\s*,\s*"arguments"\s*:\s*(.*))?', re.S
)


@dataclass
class ReplyDelta:
    """What one piece of a reply adds to each of its parts."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class ReplyParser:
    """Parses one reply. The deltas add up to the same result however the stream is cut.

    A tag is stray if it is out of place, such as a tool call when no tools are on offer. In a reply
    that has tools or is spoken, stray tags and any data inside them go to the reasoning, while
    ordinary words inside them stay in the answer.

    Args:
        tools: Whether the request offers tools.
        in_reasoning: Whether the chat template has already opened the reasoning.
        structured: Whether the answer is JSON, in which a tag is only the content of a string.
        spoken: Whether the answer will be spoken.
    """

    def __init__(
        self, tools: bool, in_reasoning: bool, structured: bool = False, spoken: bool = False
    ) -> None:
        self._has_tools = tools
        self._structured = structured
        self._known_tags: tuple[str, ...] = (THINK,)
        if tools or spoken:
            self._known_tags = (*_CLOSING_TAGS, *_CLOSING_TAGS.values())

        self._open_tag = ""
        if in_reasoning:
            self._open_tag = THINK
        self._partial_tag = ""
        self._call_body = ""
        self._skips_whitespace = in_reasoning
        self._after_stray_opening = False
        self._has_warned = False

        self.has_answer = False
        """Whether the answer so far is more than white space."""
        self.has_reasoning = in_reasoning
        """Whether `<think>` has been opened, by the model or by the chat template."""
        self.in_markup = in_reasoning
        """Whether the last text that was fed was a tag, most of one, or no part of the answer."""

    def feed(self, text: str, last: bool = False) -> ReplyDelta:
        """Parse the next piece of the reply. With `last`, nothing is held back."""
        delta = ReplyDelta()
        rest = self._partial_tag + text
        saw_tag = False
        while True:
            content, tag, rest = self._split_at_tag(self._after_tag(rest), last)
            self._add_content(content, delta)
            if not tag:
                break
            saw_tag = True
            self._add_tag(tag, delta)
        self._partial_tag = rest
        if last and self._in_call:
            self._close_call(delta)

        is_markup = saw_tag or bool(self._open_tag) or len(self._partial_tag) > 2
        self.in_markup = is_markup and not delta.text.strip()
        return delta

    @property
    def _in_call(self) -> bool:
        return self._has_tools and self._open_tag == CALL

    def _after_tag(self, text: str) -> str:
        """Apply the rules for text that directly follows a tag, and return what is left of it."""
        if self._after_stray_opening and text.strip():
            self._after_stray_opening = False
            is_data = text.lstrip()[0] in "{[<"
            if not is_data:
                self._open_tag = ""
                self._skips_whitespace = False
                text = text.lstrip()
                if self.has_answer:
                    text = " " + text
        if self._skips_whitespace:
            # Models set their tags on lines of their own. That space is not content.
            text = text.lstrip()
            self._skips_whitespace = not text
        return text

    def _split_at_tag(self, text: str, last: bool) -> tuple[str, str, str]:
        """Return the text before the next tag, the tag, and the text after it.

        If there is no whole tag, the tag is empty and the last item is what may become one.
        """
        tags = self._known_tags
        if self._open_tag:
            tags = (_CLOSING_TAGS[self._open_tag],)
        start = text.find("<")
        while start >= 0:
            before = text[:start]
            if self._structured and not self._open_tag and (self.has_answer or before.strip()):
                break
            for tag in tags:
                if text.startswith(tag, start):
                    return before, tag, text[start + len(tag) :]
                is_partial = len(text) - start < len(tag) and tag.startswith(text[start:])
                if is_partial and not last:
                    return before, "", text[start:]
                if is_partial and not self._open_tag and "_" in text[start:]:
                    # The token limit cut a tag that has gone too far to be ordinary text.
                    return before, text[start:], ""
            start = text.find("<", start + 1)
        return text, "", ""

    def _add_content(self, content: str, delta: ReplyDelta) -> None:
        if self._in_call:
            self._call_body += content
        elif self._open_tag:
            delta.reasoning += content
        else:
            delta.text += content
            if content.strip():
                self.has_answer = True

    def _add_tag(self, tag: str, delta: ReplyDelta) -> None:
        if self._in_call:
            if _ends_inside_string(self._call_body):
                self._call_body += tag
                return
            self._close_call(delta)
        elif THINK in (tag, self._open_tag):
            self.has_reasoning = True
        elif not (tag == CALL and self._has_tools):
            self._add_stray_tag(tag, delta)

        if tag in _CLOSING_TAGS:
            self._open_tag = tag
            self._skips_whitespace = True
        else:
            self._open_tag = ""
            self._skips_whitespace = not self.has_answer

    def _add_stray_tag(self, tag: str, delta: ReplyDelta) -> None:
        delta.reasoning += tag
        self._after_stray_opening = tag in _CLOSING_TAGS
        if not self._has_warned:
            self._has_warned = True
            delta.warnings.append(_STRAY_MARKUP_WARNING)

    def _close_call(self, delta: ReplyDelta) -> None:
        call = _parse_call(self._call_body)
        if call is None:
            # It is not a call and must not be spoken, but it is not lost either.
            delta.reasoning += self._call_body
        else:
            delta.tool_calls.append(call)
        self._call_body = ""


def _ends_inside_string(json_text: str) -> bool:
    without_escapes = re.sub(r"\\.", "", json_text, flags=re.S)
    return without_escapes.count('"') % 2 == 1


def _parse_call(body: str) -> dict[str, str] | None:
    """Return the name and arguments in a `<tool_call>` block, or None if it holds no call."""
    try:
        call = json.loads(body)
    except (ValueError, RecursionError):
        # The token limit cut it. As at OpenAI, the caller gets the arguments as far as they go.
        match = _TRUNCATED_CALL.match(body)
        if match is None:
            return None
        quoted_name, arguments = match.groups("")
        return {"name": quoted_name[1:-1], "arguments": arguments}
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {"name": call["name"], "arguments": arguments}
