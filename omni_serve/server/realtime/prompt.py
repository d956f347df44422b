"""Turns a conversation's items into the thinker's messages."""

from collections.abc import Sequence
from typing import Any

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.server.realtime.conversation import ConversationItem
from omni_serve.server.tools import prompt_tool_call
from omni_serve.types.query import flattened

_NO_OUTPUT_YET = "The function is still running, and has no result yet."
"""What the thinker is given as the output of a call that has none."""

_OutputsByCall = dict[ConversationItem, list[ConversationItem]]


def chat_messages(
    instructions: str, items: Sequence[ConversationItem], limits: Limits
) -> list[dict[str, Any]]:
    """Return the `messages` of the thinker's prompt, in the shape that strict servers ask for.

    Neighbours of one role become one message, since the roles have to alternate. A message with
    function calls is followed at once by one tool message for each call.
    """
    messages: list[dict[str, Any]] = []
    unsent_outputs: list[dict[str, Any]] = []

    def send_outputs() -> None:
        messages.extend(unsent_outputs)
        unsent_outputs.clear()

    def message_for(role: str | None) -> dict[str, Any]:
        if role != "assistant":
            send_outputs()
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        return messages[-1]

    if instructions.strip():
        message_for("system")["content"].append({"type": "text", "text": instructions})

    outputs_by_call = _outputs_by_call(items)
    for item in _with_late_calls_moved(items, outputs_by_call):
        fields = item.function_fields
        if item.type == "function_call":
            call = prompt_tool_call(fields["call_id"], fields["name"], fields["arguments"], limits)
            message_for("assistant").setdefault("tool_calls", []).append(call)
            unsent_outputs.append(_tool_message(fields["call_id"], outputs_by_call[item]))
        elif item.type == "function_call_output":
            send_outputs()
        for part in item.parts:
            if part.data:
                media_type = part.type.removeprefix("input_")
                message_for(item.role)["content"].append({"type": media_type, "data": part.data})
            elif part.text and part.text.strip():
                message_for(item.role)["content"].append({"type": "text", "text": part.text})
    send_outputs()

    if not messages:
        raise InvalidRequest("there is nothing to answer: add an item, or instructions", "input")
    for message in messages:
        message["content"] = flattened(message["content"])
    return messages


def _outputs_by_call(items: Sequence[ConversationItem]) -> _OutputsByCall:
    """Find each function call's outputs. An output whose call has been deleted is in no list."""
    outputs_by_call: _OutputsByCall = {}
    calls_by_id = {}
    for item in items:
        call_id = item.function_fields.get("call_id")
        if item.type == "function_call":
            calls_by_id[call_id] = item
            outputs_by_call[item] = []
        elif item.type == "function_call_output" and call_id in calls_by_id:
            outputs_by_call[calls_by_id[call_id]].append(item)
    return outputs_by_call


def _with_late_calls_moved(
    items: Sequence[ConversationItem], outputs_by_call: _OutputsByCall
) -> list[ConversationItem]:
    """Move a call down to its output, if the assistant has replied in between.

    The prompt would otherwise end with that reply, and not with the output that needs an answer.
    """
    calls_by_last_output = {
        outputs[-1]: call for call, outputs in outputs_by_call.items() if outputs
    }
    call_indices: dict[ConversationItem, int] = {}
    last_reply_index = -1
    places: list[list[ConversationItem]] = []
    for index, item in enumerate(items):
        places.append([item])
        if item.type == "function_call":
            call_indices[item] = index
        elif item.role == "assistant" and any(part.text for part in item.parts):
            last_reply_index = index
        call = calls_by_last_output.get(item)
        if call and call_indices[call] < last_reply_index:
            places[call_indices[call]] = []
            places[index] = [call, item]
    return [item for place in places for item in place]


def _tool_message(call_id: str, outputs: Sequence[ConversationItem]) -> dict[str, Any]:
    texts = [output.function_fields["output"] for output in outputs] or [_NO_OUTPUT_YET]
    content = [{"type": "text", "text": text} for text in texts]
    return {"role": "tool", "tool_call_id": call_id, "content": content}
