"""Splits a model's streamed reply into the answer, its reasoning and its tool calls."""

import json
import re
from typing import Any, NamedTuple

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"

_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_CUT_CALL = re.compile(
    rf'\s*\{{\s*"name"\s*:\s*({_JSON_STRING})(?:\s*,\s*"arguments"\s*:\s*(.*))?', re.S
)


class Parts(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[dict[str, str]]


class ReplyParser:
    """The parts add up to the same however the stream is cut.

    `in_reasoning`: the chat template has already opened the reasoning. `structured`: the answer is
    JSON, so that once it has begun, a tag is only the content of a string.
    """

    def __init__(self, tools: bool, in_reasoning: bool, structured: bool = False) -> None:
        self._openers = (THINK, CALL) if tools else (THINK,)
        self._structured = structured
        self._inside = THINK if in_reasoning else ""
        self._held = ""  # What may be the start of a tag.
        self._call: list[str] = []
        self._answering = False
        self._after_tag = in_reasoning

    def feed(self, text: str, last: bool = False) -> Parts:
        answer: list[str] = []
        reasoning: list[str] = []
        calls: list[dict[str, str]] = []
        rest = self._held + text
        while True:
            if self._after_tag:
                # Models set their tags on lines of their own. That space is not content.
                rest = rest.lstrip()
                self._after_tag = not rest
            before, tag, rest = self._split(rest, last)
            if self._inside == CALL:
                self._call.append(before)
            elif self._inside == THINK:
                reasoning.append(before)
            else:
                answer.append(before)
                self._answering |= bool(before.strip())
            if not tag:
                break
            if tag == END_CALL:
                if _inside_string("".join(self._call)):
                    self._call.append(tag)
                    continue
                self._close_call(calls, reasoning)
            self._inside = tag if tag in self._openers else ""
            self._after_tag = bool(self._inside) or not self._answering
        self._held = rest
        if last and self._inside == CALL:
            self._close_call(calls, reasoning)
        return Parts("".join(answer), "".join(reasoning), calls)

    def _split(self, text: str, last: bool) -> tuple[str, str, str]:
        """The text before the next tag, the tag and the rest; or no tag, and what must wait."""
        tags = {THINK: (END_THINK,), CALL: (END_CALL,), "": self._openers}[self._inside]
        at = text.find("<")
        while at >= 0:
            if self._structured and not self._inside and (self._answering or text[:at].strip()):
                break
            for tag in tags:
                if text.startswith(tag, at):
                    return text[:at], tag, text[at + len(tag) :]
                if not last and len(text) - at < len(tag) and tag.startswith(text[at:]):
                    return text[:at], "", text[at:]
            at = text.find("<", at + 1)
        return text, "", ""

    def _close_call(self, calls: list[dict[str, str]], reasoning: list[str]) -> None:
        body, self._call = "".join(self._call), []
        if call := _read_call(body):
            calls.append(call)
        else:
            reasoning.append(body)  # Not a call, and not to be spoken, but not lost either.


def _inside_string(body: str) -> bool:
    return re.sub(r"\\.", "", body, flags=re.S).count('"') % 2 == 1


def _read_call(body: str) -> dict[str, str] | None:
    call: Any
    try:
        call = json.loads(body)
    except (ValueError, RecursionError):
        # Cut by the token limit. As at OpenAI, the caller gets the arguments as far as they go.
        cut = _CUT_CALL.match(body)
        return {"name": cut[1][1:-1], "arguments": cut[2] or ""} if cut else None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {"name": call["name"], "arguments": arguments}
