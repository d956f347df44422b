"""The rules for reasoning in a reply that is to be spoken, which every kind of thinker follows.

Reasoning is never spoken, so a listener hears nothing while it lasts. It is therefore switched off
unless the request or the stage asks for it, and a reply that is only reasoning is an error.
"""

from collections.abc import Mapping

from omni_serve.errors import InvalidRequest

NO_REASONING = {"enable_thinking": False}
"""The chat template variables that switch reasoning off in Qwen3 and the models that follow it."""

_REASONING_SETTINGS = ("enable_thinking", "thinking", "thinking_budget", "reasoning_effort")


def asks_for_reasoning(settings: Mapping[str, object]) -> bool:
    """Return whether chat template variables, or the fields of a request, turn reasoning on."""
    return any(settings.get(name) not in (None, False, "none") for name in _REASONING_SETTINGS)


def only_reasoning_error(finish_reason: str) -> InvalidRequest:
    """Return the error for a reply that was to be spoken and has reasoning but no answer."""
    if finish_reason == "length":
        cause = "the model's reasoning used up the reply's tokens"
        cure = "Raise max_tokens (or shorten the prompt, if the context is full)"
    else:
        cause = "the model stopped after reasoning, without an answer"
        cure = "Check that no stop string occurs in the reasoning"
    return InvalidRequest(
        f"there is nothing to say: {cause}. {cure}, or switch reasoning off with "
        "chat_template_kwargs: {enable_thinking: false}, or use a model that does not reason",
        "max_tokens",
    )
