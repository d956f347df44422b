"""Splits a model's streamed reply into the answer, its reasoning and its tool calls."""

import json
import re
from typing import Any, NamedTuple

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
RESPONSE, END_RESPONSE = "<tool_response>", "</tool_response>"
_CLOSERS = {THINK: END_THINK, CALL: END_CALL, RESPONSE: END_RESPONSE}
STRAY = "the model wrote tool markup out of place; it is in the reasoning, and was not spoken"

_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_CUT_CALL = re.compile(
    rf'\s*\{{\s*"name"\s*:\s*({_JSON_STRING})(?:\s*,\s*"arguments"\s*:\s*(.*))?', re.S
)


class Parts(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[dict[str, str]]
    warnings: list[str]


class ReplyParser:
    """The parts add up to the same however the stream is cut.

    `in_reasoning`: the chat template has already opened the reasoning. `structured`: the answer is
    JSON, so that once it has begun, a tag is only the content of a string. With `tools`, or if it
    is `spoken`, stray tags go to the reasoning with any data in them. Words in them stay.
    """

    def __init__(
        self, tools: bool, in_reasoning: bool, structured: bool = False, spoken: bool = False
    ) -> None:
        self._tools = tools
        self._tags = (*_CLOSERS, *_CLOSERS.values()) if tools or spoken else (THINK,)
        self._strayed = False
        self._undecided = False  # whether data or words follow a stray tag
        self._structured = structured
        self._inside = THINK if in_reasoning else ""
        self._held = ""  # What may be the start of a tag.
        self._call: list[str] = []
        self._answering = False
        self._after_tag = in_reasoning
        self.in_markup = in_reasoning
        """Whether the last text that was fed was a tag, most of one, or no part of the answer."""

    def feed(self, text: str, last: bool = False) -> Parts:
        answer: list[str] = []
        reasoning: list[str] = []
        calls: list[dict[str, str]] = []
        rest, strayed, tagged = self._held + text, self._strayed, False
        while True:
            if self._undecided and rest.strip():
                self._undecided = False
                if rest.lstrip()[0] not in "{[<":
                    self._inside, self._after_tag = "", False
                    rest = " " * self._answering + rest.lstrip()
            if self._after_tag:
                # Models set their tags on lines of their own. That space is not content.
                rest = rest.lstrip()
                self._after_tag = not rest
            before, tag, rest = self._split(rest, last)
            if self._calling:
                self._call.append(before)
            elif self._inside:
                reasoning.append(before)
            else:
                answer.append(before)
                self._answering |= bool(before.strip())
            if not tag:
                break
            tagged = True
            if self._calling:
                if _inside_string("".join(self._call)):
                    self._call.append(tag)
                    continue
                self._close_call(calls, reasoning)
            elif THINK not in (tag, self._inside) and not (tag == CALL and self._tools):
                reasoning.append(tag)
                self._strayed, self._undecided = True, tag in _CLOSERS
            self._inside = tag if tag in _CLOSERS else ""
            self._after_tag = bool(self._inside) or not self._answering
        self._held = rest
        if last and self._calling:
            self._close_call(calls, reasoning)
        said = "".join(answer)
        self.in_markup = not said.strip() and (tagged or bool(self._inside) or len(rest) > 2)
        return Parts(said, "".join(reasoning), calls, [STRAY] * (self._strayed and not strayed))

    @property
    def _calling(self) -> bool:
        return self._tools and self._inside == CALL

    def _split(self, text: str, last: bool) -> tuple[str, str, str]:
        """The text before the next tag, the tag and the rest; or no tag, and what must wait."""
        tags = (_CLOSERS[self._inside],) if self._inside else self._tags
        at = text.find("<")
        while at >= 0:
            if self._structured and not self._inside and (self._answering or text[:at].strip()):
                break
            for tag in tags:
                if text.startswith(tag, at):
                    return text[:at], tag, text[at + len(tag) :]
                if len(text) - at < len(tag) and tag.startswith(text[at:]):
                    if not last:
                        return text[:at], "", text[at:]
                    if not self._inside and "_" in text[at:]:  # cut by the token limit
                        return text[:at], text[at:], ""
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
