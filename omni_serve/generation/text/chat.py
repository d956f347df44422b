"""Applies a model's chat template: from a request's messages to the text that the model reads."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from jinja2 import TemplateError

from omni_serve.config.schema import Stage
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.grammar.reply_parser import CALL, END_CALL, END_RESPONSE, RESPONSE
from omni_serve.generation.text.reasoning import NO_REASONING, asks_for_reasoning
from omni_serve.generation.text.special_tokens import install_escaper
from omni_serve.types.query import Function, Message, Query

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

TemplateMessage = dict[str, Any]
"""A message in the form that a chat template reads."""

Content = str | Sequence[Mapping[str, Any]]
"""A message's content: a string, or a list of parts."""

# These steer apply_chat_template itself. `chat_template` would let a client run its own template.
_RESERVED_VARIABLES = frozenset(
    {
        "self",
        "conversation",
        "messages",
        "tools",
        "chat_template",
        "add_generation_prompt",
        "continue_final_message",
        "tokenize",
        "padding",
        "truncation",
        "max_length",
        "return_tensors",
        "return_dict",
        "return_assistant_tokens_mask",
        "tokenizer_kwargs",
    }
)


class ChatTemplate:
    """A tokenizer's chat template, with the stage's system prompt and template variables."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", stage: Stage) -> None:
        self._tokenizer = tokenizer
        self._system_messages: list[Message] = []
        if stage.system_prompt:
            system = {"role": "system", "content": stage.system_prompt}
            self._system_messages = Query.of({"messages": [system]}).messages
        self._stage_variables = stage.chat_template_kwargs or {}
        reserved = _reserved_names(self._stage_variables)
        if reserved:
            raise ConfigError(f"chat_template_kwargs cannot set {reserved}")
        self._needs_content_parts = _needs_content_parts(tokenizer)
        self._escaper = install_escaper(tokenizer)

    def escape(self, text: str) -> str:
        """Return a form of the caller's text in which the tokenizer finds no special token."""
        return self._escaper.escape_text(text)

    def without_reasoning(self, query: Query) -> Query:
        """Return the query with reasoning switched off, unless it or the stage asks for it."""
        variables = self._stage_variables | query.chat_template_kwargs
        if asks_for_reasoning(variables):
            return query
        switched_off = query.chat_template_kwargs | NO_REASONING
        return msgspec.structs.replace(query, chat_template_kwargs=switched_off)

    def render(self, query: Query) -> str:
        """Return the prompt's text, in which each media file has one placeholder."""
        query = self._escaper.escape_query(query)
        variables = self._stage_variables | query.chat_template_kwargs
        reserved = _reserved_names(variables)
        if reserved:
            raise InvalidRequest(
                f"chat_template_kwargs cannot set {reserved}", "chat_template_kwargs"
            )

        conversation = query.messages
        if not any(message.role == "system" for message in conversation):
            conversation = self._system_messages + conversation
        template = self._tokenizer.chat_template
        if supports_tools(template):
            messages = [message.for_template() for message in conversation]
            tools = [tool.written for tool in query.tools] or None
        else:
            messages = describe_tools(conversation, query.tools)
            tools = None
        if self._needs_content_parts:
            messages = [_with_content_parts(message) for message in messages]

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
        """Tokenise text from `render`. A template writes its own special tokens, such as BOS."""
        return self._tokenizer.encode(text, add_special_tokens=not self._tokenizer.chat_template)


def _reserved_names(variables: Mapping[str, object]) -> str:
    return ", ".join(sorted(_RESERVED_VARIABLES.intersection(variables)))


def _needs_content_parts(tokenizer: "PreTrainedTokenizerFast") -> bool:
    """Return whether the template drops content that is a string, as some image-text models' do."""
    if not tokenizer.chat_template:
        return False
    probe = "a probe"

    def is_rendered(message: TemplateMessage) -> bool:
        try:
            return probe in tokenizer.apply_chat_template([message], tokenize=False)
        except (TemplateError, TypeError, ValueError):
            return False  # A real request will report the error.

    message = {"role": "user", "content": probe}
    return not is_rendered(message) and is_rendered(_with_content_parts(message))


def _with_content_parts(message: TemplateMessage) -> TemplateMessage:
    if not isinstance(message["content"], str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def supports_tools(chat_template: str | Mapping[str, str] | None) -> bool:
    """Return whether a template presents tools, and asks for calls in the form that we parse."""
    text = str(chat_template)
    return "tools" in text and CALL in text and "<function=" not in text


def describe_tools(messages: Sequence[Message], tools: Sequence[Function]) -> list[TemplateMessage]:
    """Write tools, earlier calls and their results into ordinary messages.

    This is for a chat template that would ignore them. Other messages pass unchanged.
    """
    described = [_describe_calls(message) for message in messages]
    if not tools:
        return described

    functions = [tool.written.get("function", tool.written) for tool in tools]
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    instructions = (
        f"You can call these functions:\n{listing}\n"
        f'To call one, reply with:\n{CALL}\n{{"name": <its name>, "arguments": <a JSON object>}}\n'
        f"{END_CALL}"
    )
    if described and described[0].get("role") == "system":
        described[0]["content"] = _join_contents(described[0]["content"], instructions)
    else:
        described.insert(0, {"role": "system", "content": instructions})
    return described


def _describe_calls(message: Message) -> TemplateMessage:
    described = message.for_template()
    described.pop("tool_calls", None)
    if message.role == "tool":
        content = _join_contents(RESPONSE, described["content"], END_RESPONSE)
        described = {"role": "user", "content": content}
    for call in message.tool_calls:
        body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        described["content"] = _join_contents(described["content"], f"{CALL}\n{body}\n{END_CALL}")
    return described


def _join_contents(*contents: Content) -> Content:
    """Put contents one below the other. The result is a string if they all are."""
    nonempty = [content for content in contents if content]
    strings = [content for content in nonempty if isinstance(content, str)]
    if len(strings) == len(nonempty):
        return "\n".join(strings)
    parts: list[Mapping[str, Any]] = []
    for content in nonempty:
        if isinstance(content, str):
            parts.append({"type": "text", "text": f"\n{content}\n"})
        else:
            parts.extend(content)
    return parts
