"""From a request's messages to the text that the model reads."""

from typing import Any

from jinja2 import TemplateError

from omni_serve.config.schema import Stage
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.grammar.grammar import describe_tools, knows_tools
from omni_serve.generation.text.special_tokens import breaker_for
from omni_serve.types.query import Query

# These steer apply_chat_template itself. `chat_template` would let a client run its own template.
_NOT_VARIABLES = frozenset(
    {
        *("self", "conversation", "messages", "tools", "chat_template", "add_generation_prompt"),
        *("continue_final_message", "tokenize", "padding", "truncation", "max_length"),
        *("return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"),
    }
)


class Chat:
    def __init__(self, tokenizer: Any, stage: Stage) -> None:
        self._tokenizer = tokenizer
        system = [{"role": "system", "content": stage.system_prompt}] if stage.system_prompt else []
        self._system = Query.of({"messages": system}).messages
        self._variables = stage.chat_template_kwargs or {}
        if refused := sorted(_NOT_VARIABLES & set(self._variables)):
            raise ConfigError(f"chat_template_kwargs cannot set {', '.join(refused)}")
        self._needs_parts = _needs_parts(tokenizer)
        self.literal = breaker_for(tokenizer)
        """Gives the form of a caller's text in which the tokenizer finds no control token."""

    def render(self, query: Query) -> str:
        """Media become the template's placeholders, one each."""
        query = self.literal.query(query)
        turns, template = query.messages, self._tokenizer.chat_template
        if not any(turn.role == "system" for turn in turns):
            turns = self._system + turns
        if knows_tools(template):
            messages = [turn.plain() for turn in turns]
            tools = [tool.written for tool in query.tools] or None
        else:
            messages, tools = describe_tools(turns, query.tools), None
        if self._needs_parts:
            messages = [_in_parts(message) for message in messages]
        variables = self._variables | query.chat_template_kwargs
        if refused := sorted(_NOT_VARIABLES & set(variables)):
            raise InvalidRequest(
                f"chat_template_kwargs cannot set {', '.join(refused)}", "chat_template_kwargs"
            )
        if not template:
            # A base model has no turns: it continues the text.
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=True, **variables
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InvalidRequest(
                f"the model's chat template refuses these messages: {error}", "messages"
            ) from error

    def encode(self, text: str) -> list[int]:
        # A template writes its own special tokens.
        return self._tokenizer.encode(text, add_special_tokens=not self._tokenizer.chat_template)


def _needs_parts(tokenizer: Any) -> bool:
    """The templates of some image-text models silently leave out content that is a string."""

    def shows(message: dict[str, Any]) -> bool:
        try:
            return "a probe" in tokenizer.apply_chat_template([message], tokenize=False)
        except (TemplateError, TypeError, ValueError):
            return False  # a real request will report it

    message = {"role": "user", "content": "a probe"}
    return bool(tokenizer.chat_template) and not shows(message) and shows(_in_parts(message))


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message["content"], str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}
