"""A prompt as typed values.

A prompt travels between stages as plain dicts, because outside stages and chat templates read it
that way, with whatever further keys the caller gave. `Query.of` gives engines a checked view of
it, and each message and function keeps its original dict in `written`.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, Protocol, Self

import msgspec

from omni_serve.errors import InvalidRequest

FPS = 0.01, 30
"""The lowest and highest rates at which a caller may have a video sampled."""

FEWEST_PIXELS = 1024


class ContentPart(msgspec.Struct):
    """One part of a message's content: a text, or the bytes of a media file."""

    type: Literal["text", "image", "audio", "video"]
    text: str | None = None
    data: bytes = b""
    fps: Annotated[float, msgspec.Meta(ge=FPS[0], le=FPS[1])] | None = None
    """How many of a video's frames the model sees a second. None means the engine's setting."""
    max_pixels: Annotated[int, msgspec.Meta(ge=FEWEST_PIXELS)] | None = None
    """A larger picture or frame is scaled down to this before the model's processor gets it."""

    def __post_init__(self) -> None:
        if self.type == "text" and self.text is None:
            raise ValueError("a text part needs `text`")


class Function(msgspec.Struct):
    """A tool, a call of a tool, or the choice of a tool.

    The caller may write it with or without OpenAI's `{"function": ...}` around it.
    """

    written: dict
    name: str = ""
    parameters: dict | None = None
    strict: Any = None
    arguments: Any = {}


class Message(msgspec.Struct):
    """One message of a conversation. Content that was written as a string is one text part."""

    written: dict
    role: str
    content: list[ContentPart]
    tool_calls: list[Function]

    def for_template(self) -> dict[str, Any]:
        """Return a copy of the message in the form that a chat template reads."""
        return {**self.written, "content": flattened(self.written.get("content") or "")}


class Query(msgspec.Struct):
    """A whole prompt: either `messages` or `prompt_token_ids`, and the options for the reply."""

    messages: list[Message] = []
    prompt_token_ids: list[int] = []
    tools: list[Function] = []
    tool_choice: str | Function = "auto"
    json_schema: dict | None = None
    strict_schema: bool = False
    """Asks a remote server to enforce `json_schema`. Local engines always enforce it."""
    chat_template_kwargs: dict[str, Any] = {}
    skip_special_tokens: Any = True

    @classmethod
    def of(cls, payload: Mapping[str, Any]) -> Self:
        """Read a prompt's payload, or raise InvalidRequest naming the key that is wrong.

        The front process calls this first, so it does not raise in a stage.
        """
        fields = {key: value for key, value in payload.items() if value is not None}
        fields["messages"] = _normalise_list(payload.get("messages"), _normalise_message)
        fields["tools"] = _normalise_list(payload.get("tools"), _normalise_function)
        fields["tool_choice"] = _normalise_function(payload.get("tool_choice") or "auto")
        try:
            query = msgspec.convert(fields, cls, builtin_types=(bytes,))
        except msgspec.ValidationError as error:
            raise _invalid_request(error) from None
        check_choice(query.tool_choice, [tool.name for tool in query.tools])
        return query

    @property
    def param(self) -> str:
        """The key that an error about the prompt's content should name."""
        if self.messages:
            return "messages"
        return "prompt_token_ids"

    @property
    def media(self) -> list[ContentPart]:
        """The images, audio and video of all messages, in order."""
        return [
            part for message in self.messages for part in message.content if part.type != "text"
        ]

    @property
    def allowed_tools(self) -> list[Function]:
        """The tools that `tool_choice` allows the model to call."""
        if isinstance(self.tool_choice, str):
            return self.tools
        return [tool for tool in self.tools if tool.name == self.tool_choice.name]


class NamedTool(Protocol):
    """A `tool_choice` that names one tool."""

    @property
    def name(self) -> str: ...


def check_choice(choice: str | NamedTool, names: Collection[str]) -> None:
    """Raise InvalidRequest unless `choice` can be met by the tools with these names."""
    if not names and choice not in ("auto", "none"):
        raise InvalidRequest("tool_choice needs tools", "tool_choice")
    if not isinstance(choice, str) and choice.name not in names:
        raise InvalidRequest(f"tool_choice: no tool is named {choice.name!r:.300}", "tool_choice")


def flattened(content: str | Sequence[Mapping[str, Any]]) -> Any:
    """Return content that is only text as one string, and any other content unchanged.

    The chat templates of text models take content in no other form.
    """
    if isinstance(content, str) or any(part["type"] != "text" for part in content):
        return content
    return "\n".join(part["text"] for part in content)


def _invalid_request(error: msgspec.ValidationError) -> InvalidRequest:
    # msgspec's messages read like "Expected `str`, got `int` - at `$.messages[0].role`".
    before_path, _, path = str(error).rpartition("`$.")
    problem, _, _ = before_path.rpartition(" - at ")
    path = path.removesuffix("`")
    top_level_key = re.split(r"\W", path)[0]
    return InvalidRequest(f"{path}: {problem[:200]}", top_level_key)


# These functions get unchecked values from the caller, and put each into the one form that the
# structs above declare. A value of the wrong type is left as it is, for msgspec to refuse.


def _normalise_list(items: object, normalise: Callable[[object], object]) -> object:
    if isinstance(items, list | tuple):
        return [normalise(item) for item in items]
    return items or []


def _normalise_message(message: object) -> object:
    if not isinstance(message, dict):
        return message
    content = message.get("content") or []
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    return {
        "written": message,
        "role": message.get("role"),
        "content": content,
        "tool_calls": _normalise_list(message.get("tool_calls"), _normalise_function),
    }


def _normalise_function(item: object) -> object:
    if not isinstance(item, dict):
        return item
    function = item.get("function", item)
    if not isinstance(function, dict):
        return function
    return {**function, "written": item}
