"""Keeps a caller's text from becoming control tokens, by a break inside whatever spells one."""

import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

import msgspec

from omni_serve.errors import InvalidRequest
from omni_serve.types.query import Query

BREAK = "\ufdd0"
"""One of the code points that Unicode keeps for a program's own use."""
_ORDINARY = re.compile(r"[\s▁]*[^\W_]*")
"""Some tokenizers have added tokens for runs of spaces, or for words."""


class SpecialTokenEscaper:
    def __init__(self, pattern: str, mark: str) -> None:
        """`mark` goes after the first character of each match of `pattern`."""
        self._starts, self._mark = re.compile(f"(?={pattern})(?s:.)"), mark

    def __call__(self, value: Any) -> Any:
        """A copy with every string in it broken, keys too."""
        if isinstance(value, str):
            return self._starts.sub(lambda start: start[0] + self._mark, value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._apart([self(item) for item in value]))
        return value

    def query(self, query: Query) -> Query:
        """With all that a chat template reads broken."""
        written = {
            "messages": [turn.written for turn in query.messages],
            "tools": [tool.written for tool in query.tools],
            "chat_template_kwargs": query.chat_template_kwargs,
        }
        broken = Query.of(self(written))
        return msgspec.structs.replace(query, **{key: getattr(broken, key) for key in written})

    def _apart(self, parts: list[Any]) -> list[Any]:
        """A template may trim a message's text parts and join them."""
        texts = {
            index: part["text"]
            for index, part in enumerate(parts)
            if isinstance(part, dict) and isinstance(part.get("text"), str)
        }
        if len(texts) > 1 and self._starts.search("".join(map(str.strip, texts.values()))):
            for index, text in texts.items():
                parts[index]["text"] = text + self._mark
        return parts


def breaker_for(tokenizer: Any) -> SpecialTokenEscaper:
    """Also makes the tokenizer drop each `BREAK`, once it has picked out its added tokens.

    So does a processor that holds it, and text without one is read just as before.
    """
    from tokenizers import pre_tokenizers

    controls = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if len(token.content) > 1 and (token.special or not _ORDINARY.fullmatch(token.content))
    ]
    pattern = _any_of(controls) if controls else "(?!)"
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return _Refuser(pattern, BREAK)
    own = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(BREAK, "removed"), *own])
    return SpecialTokenEscaper(pattern, BREAK)


class _Refuser(SpecialTokenEscaper):
    def __call__(self, value: Any) -> Any:
        if (broken := super().__call__(value)) != value:
            raise InvalidRequest(
                "the text spells a control token, and a model without a tokenizer.json cannot "
                "read that as text",
                "messages",
            )
        return broken


def _any_of(words: Collection[str]) -> str:
    """A pattern that branches letter by letter: a model may have thousands of added tokens."""
    if "" in words:
        return ""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in alike])
        for first, alike in groupby(sorted(words), lambda word: word[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
