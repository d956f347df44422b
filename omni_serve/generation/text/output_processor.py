"""Turns a reply's tokens into chunks of text, reasoning and tool calls, and decides its end."""

from collections.abc import Callable, Collection, Sequence

from omni_serve.generation.backend import GenerationRequest
from omni_serve.generation.grammar.reply_parser import ReplyParser
from omni_serve.generation.text.reasoning import only_reasoning_error
from omni_serve.payload import Payload


class Detokenizer:
    """Decodes tokens one at a time, and never returns half of a character."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        # A token's text can depend on the one before it (a leading space), so the window starts
        # with some tokens whose text has been returned already.
        self._window: list[int] = []
        self._num_context_tokens = 0
        self._num_returned_chars = 0

    def feed(self, token: int) -> str:
        """Return the text that this token completes."""
        self._window.append(token)
        text = self._decode(self._window)
        whole_characters = text.rstrip("\N{REPLACEMENT CHARACTER}")
        new_text = whole_characters[self._num_returned_chars :]
        self._num_returned_chars += len(new_text)
        if new_text and whole_characters == text:
            self._window = self._window[self._num_context_tokens :]
            self._num_context_tokens = len(self._window)
            self._num_returned_chars = len(self._decode(self._window))
        return new_text

    def flush(self) -> str:
        """Return whatever text is still held back, even if it is an incomplete character."""
        return self._decode(self._window)[self._num_returned_chars :]


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def feed(self, text: str, last: bool = False) -> str:
        text = self._held + text
        matches = [text.index(stop) for stop in self._stops if stop in text]
        if matches:
            self.stopped = True
            return text[: min(matches)]
        end = len(text)
        if not last:
            end = self._start_of_partial_match(text)
        self._held = text[end:]
        return text[:end]

    def _start_of_partial_match(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)


class OutputProcessor:
    """Follows one reply: each token goes through the detokenizer, stop strings and parser."""

    def __init__(
        self,
        request: GenerationRequest,
        decode: Callable[[list[int]], str],
        eos_ids: Collection[int],
        parser: ReplyParser,
        spoken: bool,
    ) -> None:
        self._request = request
        self._grammar = request.grammar
        self._detokenizer = Detokenizer(decode)
        self._eos_ids = eos_ids
        self._stop_strings = StopStrings(request.sampling.stop)
        self._parser = parser
        self._spoken = spoken
        self._has_tool_calls = False
        self.tokens: list[int] = []
        self.markup: list[bool] = []
        """For each token, whether it belongs to a tag, to reasoning or to a tool call."""
        self.finish_reason: str | None = None

    def write(self, token: int) -> Payload:
        """Add a token to the reply and return its chunk.

        Raises InvalidRequest at the end of a reply that was to be spoken and is only reasoning.
        """
        self.tokens.append(token)
        text = ""
        stopped = token in self._eos_ids
        if not stopped:
            text = self._detokenizer.feed(token)
            if self._grammar is not None:
                self._grammar.advance(token)
                stopped = self._grammar.done

        last = stopped or len(self.tokens) >= self._request.max_tokens
        if last:
            text += self._detokenizer.flush()
        text = self._stop_strings.feed(text, last)
        if self._stop_strings.stopped:
            stopped = True
            last = True

        delta = self._parser.feed(text, last)
        self.markup.append(self._parser.in_markup)
        if delta.tool_calls:
            self._has_tool_calls = True
        if last:
            self._finish(stopped)

        chunk: Payload = {
            "text": delta.text,
            "token_ids": [token],
            "reasoning": delta.reasoning or None,
            "tool_calls": delta.tool_calls or None,
            "warnings": delta.warnings or None,
            "prompt_tokens": None,
        }
        if len(self.tokens) == 1:
            chunk["prompt_tokens"] = len(self._request.prompt)
        return chunk

    def _finish(self, stopped: bool) -> None:
        closed_early = self._grammar is not None and self._grammar.cut
        if closed_early or not stopped:
            self.finish_reason = "length"
        elif self._has_tool_calls:
            self.finish_reason = "tool_calls"
        else:
            self.finish_reason = "stop"

        has_content = self._parser.has_answer or self._has_tool_calls
        if self._spoken and self._parser.has_reasoning and not has_content:
            raise only_reasoning_error(self.finish_reason)
