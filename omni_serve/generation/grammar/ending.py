"""A short way to finish a guided reply, for when its tokens are running out."""

import time

from llguidance import LLMatcher, LLTokenizer

_BYTES_PER_TOKEN = 8
"""More than JSON has: it bounds the search."""
_FILLERS = tuple(dict.fromkeys([*b"0[{nx@.", *range(256)]))
_LETTERS_FIRST = tuple(dict.fromkeys([*b"0[{nx@.etaoisrlcdmupfhgbvwyk_: ", *range(256)]))
_MOST_SECONDS = 0.03
"""Of CPU time for one search, which holds up a step. An ordinary one takes about a millisecond."""


class Endings:
    def __init__(self, tokenizer: LLTokenizer, closing_token: int | None, forcing: bool) -> None:
        """`closing_token` ends a tool call, where that is a token of its own.
        `forcing`: whether it is safe to ask for all the text that the grammar leaves no choice in.
        """
        self._forcing = forcing
        self._fillers = _FILLERS if forcing else _LETTERS_FIRST
        self._tokenizer = tokenizer
        self._closing = [] if closing_token is None else [closing_token]
        self._tokens = [tokenizer.tokenize_bytes(bytes([byte])) for byte in range(256)]

    def find(self, matcher: LLMatcher, most: int) -> list[int] | None:
        """At most `most` tokens after which the grammar is satisfied, if a greedy walk has them."""
        walker, text, tail = matcher.deep_copy(), b"", []
        others, deadline = list(self._fillers), time.thread_time() + _MOST_SECONDS

        def allows(tokens: list[int]) -> bool:
            return bool(tokens) and walker.validate_tokens(tokens) == len(tokens)

        while not walker.is_accepting():
            if allows(self._closing):
                tail = self._closing
                break
            if len(text) > _BYTES_PER_TOKEN * most or time.thread_time() > deadline:
                return None
            # Such as a key: no need to try byte after byte.
            forced = walker.compute_ff_bytes() if self._forcing else b""
            if len(forced) > 1 and allows(tokens := self._tokenizer.tokenize_bytes(forced)):
                walker.consume_tokens(tokens)
                text, others = text + forced, list(self._fillers)
                continue
            in_string = allows(self._tokens[ord("x")])
            choices = [*(b'"' if in_string else b'}]<,"'), *others]
            byte = next((byte for byte in choices if allows(self._tokens[byte])), None)
            if byte is None:
                return None
            # A pattern such as an e-mail address may repeat one character for ever: try another.
            if byte == ord('"'):
                others = list(self._fillers)
            elif self._forcing or text[-16:].count(byte) > 2:  # else it may be spelling a key
                others.append(others.pop(others.index(byte)))
            walker.consume_tokens(self._tokens[byte])
            text += bytes([byte])
        tokens = self._tokenizer.tokenize_bytes(text) + tail
        fits = len(tokens) <= most and matcher.validate_tokens(tokens) == len(tokens)
        return tokens if fits else None
