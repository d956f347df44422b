"""Tools and earlier calls, from either of OpenAI's wire formats to a prompt's."""

from collections.abc import Sequence
from typing import Any

from omni_serve.config.schema import Limits
from omni_serve.server.parsing import parse_arguments
from omni_serve.types.query import check_choice


def offered(functions: Sequence[Any], choice: Any) -> dict[str, Any]:
    """The prompt's keys. `choice` is a word such as "required", or has a function's `name`."""
    check_choice(choice, [function.name for function in functions])
    if choice == "none" or not functions:
        return {}
    written = [function.model_dump(exclude={"type"}, exclude_none=True) for function in functions]
    prompt: dict[str, Any] = {"tools": [{"type": "function", "function": f} for f in written]}
    if choice != "auto":
        prompt["tool_choice"] = choice if isinstance(choice, str) else {"name": choice.name}
    return prompt


def called(id: str, name: str, arguments: str, limits: Limits) -> dict[str, Any]:
    # A call cut by the token limit comes back as history too. The model sees it as written.
    function = {"name": name, "arguments": parse_arguments(arguments, limits)}
    return {"id": id, "type": "function", "function": function}
