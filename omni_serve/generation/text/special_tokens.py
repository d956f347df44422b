"""Keeps a caller's text from being read as special tokens, such as `<|im_end|>`.

Wherever the text spells a special token, a separator is put after the first character. A local
tokenizer is made to drop the separator once it has looked for special tokens, so no text is lost.
"""

import re
from collections.abc import Collection
from itertools import groupby
from typing import TYPE_CHECKING, Any

import msgspec

from omni_serve.errors import InvalidRequest
from omni_serve.types.query import Query

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

SEPARATOR = "\ufdd0"
"""The separator for local tokenizers: a code point that Unicode keeps for a program's own use."""

_ORDINARY_TEXT = re.compile(r"[\s▁]*[^\W_]*")
"""Some tokenizers have added tokens for runs of spaces or for words, which need no escaping."""

_MATCHES_NOTHING = "(?!)"


class SpecialTokenEscaper:
    """Puts `separator` after the first character of each match of `pattern`."""

    def __init__(self, pattern: str, separator: str) -> None:
        # The lookahead also finds matches that overlap.
        self._first_character = re.compile(f"(?={pattern})(?s:.)")
        self._separator = separator

    def escape_text(self, text: str) -> str:
        return self._first_character.sub(self._separate, text)

    def escape_query(self, query: Query) -> Query:
        """Return a copy of the query in which everything that a chat template reads is escaped."""
        template_inputs = {
            "messages": [message.written for message in query.messages],
            "tools": [tool.written for tool in query.tools],
            "chat_template_kwargs": query.chat_template_kwargs,
        }
        escaped = Query.of(self._escape_value(template_inputs))
        return msgspec.structs.replace(
            query,
            messages=escaped.messages,
            tools=escaped.tools,
            chat_template_kwargs=escaped.chat_template_kwargs,
        )

    def _separate(self, match: re.Match[str]) -> str:
        return self._add_separator(match[0])

    def _add_separator(self, text: str) -> str:
        return text + self._separator

    def _escape_value(self, value: object) -> Any:
        """Return a copy of any value that a caller gave, with all strings and keys escaped."""
        if isinstance(value, str):
            return self.escape_text(value)
        if isinstance(value, dict):
            escape = self._escape_value
            return {escape(key): escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self._escape_value(item) for item in value]
            self._separate_text_parts(items)
            return type(value)(items)
        return value

    def _separate_text_parts(self, items: list[Any]) -> None:
        """Keep text parts apart if a template that trims and joins them would spell a token."""
        parts = [
            item for item in items if isinstance(item, dict) and isinstance(item.get("text"), str)
        ]
        if len(parts) < 2:
            return
        joined = "".join(part["text"].strip() for part in parts)
        if self._first_character.search(joined):
            for part in parts:
                part["text"] = self._add_separator(part["text"])


class _RefusingEscaper(SpecialTokenEscaper):
    """Refuses text that needs escaping, for a tokenizer that cannot drop the separator again."""

    def _add_separator(self, text: str) -> str:
        raise InvalidRequest(
            "the text spells a control token, and a model without a tokenizer.json cannot "
            "read that as text",
            "messages",
        )


def control_tokens(tokenizer: "PreTrainedTokenizerFast") -> dict[int, str]:
    """Return the added tokens that are not ordinary text, by their ids."""
    tokens = {}
    for id, token in tokenizer.added_tokens_decoder.items():
        is_control = token.special or not _ORDINARY_TEXT.fullmatch(token.content)
        if is_control and len(token.content) > 1:
            tokens[id] = token.content
    return tokens


def install_escaper(
    tokenizer: "PreTrainedTokenizerFast", special_tokens: Collection[str] | None = None
) -> SpecialTokenEscaper:
    """Return an escaper, by default for the `control_tokens`, and make the tokenizer undo it.

    The change also reaches any processor that holds the tokenizer. Text without a separator is
    tokenised exactly as before.
    """
    from tokenizers import pre_tokenizers

    if special_tokens is None:
        special_tokens = control_tokens(tokenizer).values()
    pattern = _MATCHES_NOTHING
    if special_tokens:
        pattern = _trie_pattern(special_tokens)

    if not hasattr(tokenizer, "backend_tokenizer"):
        return _RefusingEscaper(pattern, SEPARATOR)
    backend = tokenizer.backend_tokenizer
    steps = [pre_tokenizers.Split(SEPARATOR, "removed")]
    if backend.pre_tokenizer is not None:
        steps.append(backend.pre_tokenizer)
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return SpecialTokenEscaper(pattern, SEPARATOR)


def _trie_pattern(words: Collection[str]) -> str:
    """Return a pattern that matches where any of the words starts.

    It branches letter by letter, because a model may have thousands of added tokens.
    """
    if "" in words:
        return ""
    branches = []
    for first_letter, group in groupby(sorted(words), key=lambda word: word[0]):
        endings = [word[1:] for word in group]
        branches.append(re.escape(first_letter) + _trie_pattern(endings))
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(branches)})"
