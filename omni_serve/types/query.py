"""A prompt as typed values.

It travels as plain dicts, which outside stages and chat templates read, with whatever further keys
the caller gave. Those stay at hand in `written`.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import msgspec

from omni_serve.errors import InvalidRequest

FPS = 0.01, 30
FEWEST_PIXELS = 1024


class Part(msgspec.Struct):
    type: Literal["text", "image", "audio", "video"]
    text: str | None = None
    data: bytes = b""
    fps: Annotated[float, msgspec.Meta(ge=FPS[0], le=FPS[1])] | None = None
    """How many of a video's frames the model sees a second. None: the engine's setting."""
    max_pixels: Annotated[int, msgspec.Meta(ge=FEWEST_PIXELS)] | None = None
    """A larger picture or frame is scaled down to this before the model's processor gets it."""

    def __post_init__(self) -> None:
        if self.type == "text" and self.text is None:
            raise ValueError("a text part needs `text`")


class Function(msgspec.Struct):
    """A tool, a call of one or the choice of one, with or without OpenAI's `function` around it."""

    written: dict
    name: str = ""
    parameters: dict | None = None
    strict: Any = None
    arguments: Any = {}


class Message(msgspec.Struct):
    written: dict
    role: str
    content: list[Part]
    tool_calls: list[Function]

    def plain(self) -> dict[str, Any]:
        """For a chat template."""
        return {**self.written, "content": flattened(self.written.get("content") or "")}


class Query(msgspec.Struct):
    messages: list[Message] = []
    prompt_token_ids: list[int] = []
    tools: list[Function] = []
    tool_choice: str | Function = "auto"
    json_schema: dict | None = None
    strict_schema: bool = False
    """Asks another server to enforce `json_schema`. The engines here always do."""
    chat_template_kwargs: dict[str, Any] = {}
    skip_special_tokens: Any = True

    @classmethod
    def of(cls, payload: Mapping[str, Any]) -> Self:
        """The front has tried this on every prompt that a stage receives."""
        fields = {
            **{key: value for key, value in payload.items() if value is not None},
            "messages": _each(_message, payload.get("messages")),
            "tools": _each(_function, payload.get("tools")),
            "tool_choice": _function(payload.get("tool_choice") or "auto"),
        }
        try:
            query = msgspec.convert(fields, cls, builtin_types=(bytes,))
        except msgspec.ValidationError as error:
            problem, _, path = str(error).rpartition("`$.")
            problem = problem.rpartition(" - at ")[0][:200]
            raise InvalidRequest(f"{path[:-1]}: {problem}", re.split(r"\W", path)[0]) from None
        check_choice(query.tool_choice, [tool.name for tool in query.tools])
        return query

    @property
    def param(self) -> str:
        """The key to blame for the prompt's content."""
        return "messages" if self.messages else "prompt_token_ids"

    @property
    def media(self) -> list[Part]:
        return [part for turn in self.messages for part in turn.content if part.type != "text"]

    @property
    def callable(self) -> list[Function]:
        """The tools that the choice leaves."""
        choice = self.tool_choice
        return [tool for tool in self.tools if isinstance(choice, str) or tool.name == choice.name]


def check_choice(choice: Any, names: Collection[str]) -> None:
    """`choice` is a word such as "required", or has a tool's `name`."""
    if not names and choice not in ("auto", "none"):
        raise InvalidRequest("tool_choice needs tools", "tool_choice")
    if not isinstance(choice, str) and choice.name not in names:
        raise InvalidRequest(f"tool_choice: no tool is named {choice.name!r:.300}", "tool_choice")


def flattened(content: str | Sequence[Mapping[str, Any]]) -> Any:
    """Text-only content as one string, the only form that text models' templates take."""
    if isinstance(content, str) or any(part["type"] != "text" for part in content):
        return content
    return "\n".join(part["text"] for part in content)


# These give each value its one form. What has none is left as it is, for msgspec to refuse.


def _each(shape: Any, items: Any) -> Any:
    return [shape(item) for item in items] if isinstance(items, list | tuple) else items or []


def _message(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    content = message.get("content") or []
    return {
        "written": message,
        "role": message.get("role"),
        "content": [{"type": "text", "text": content}] if isinstance(content, str) else content,
        "tool_calls": _each(_function, message.get("tool_calls")),
    }


def _function(item: Any) -> Any:
    function = item.get("function", item) if isinstance(item, dict) else item
    return {**function, "written": item} if isinstance(function, dict) else function
