"""Converts tools and earlier tool calls, from chat requests and Realtime alike, for a prompt."""

from collections.abc import Sequence
from typing import Any, Protocol

from pydantic import BaseModel

from omni_serve.config.schema import Limits
from omni_serve.server.parsing import parse_arguments
from omni_serve.types.query import check_choice


class NamedChoice(Protocol):
    """A `tool_choice` that names one function."""

    name: str


def tool_prompt_fields(functions: Sequence[BaseModel], choice: str | NamedChoice) -> dict[str, Any]:
    """Return a prompt's `tools` and `tool_choice`, or nothing if no tool may be called."""
    definitions = [
        function.model_dump(exclude={"type"}, exclude_none=True) for function in functions
    ]
    check_choice(choice, [definition["name"] for definition in definitions])
    if choice == "none" or not definitions:
        return {}

    tools = [{"type": "function", "function": definition} for definition in definitions]
    if choice == "auto":
        return {"tools": tools}
    if isinstance(choice, str):
        return {"tools": tools, "tool_choice": choice}
    return {"tools": tools, "tool_choice": {"name": choice.name}}


def prompt_tool_call(call_id: str, name: str, arguments: str, limits: Limits) -> dict[str, Any]:
    """Return an earlier tool call as an assistant's message in a prompt holds it."""
    function = {"name": name, "arguments": parse_arguments(arguments, limits)}
    return {"id": call_id, "type": "function", "function": function}
