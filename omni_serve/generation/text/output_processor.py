"""One reply: what each token adds to it, and when it is over."""

from collections.abc import Callable, Collection

from omni_serve.generation.backend import GenerationRequest
from omni_serve.generation.grammar.reply_parser import ReplyParser
from omni_serve.generation.text.detokenizer import Detokenizer, StopStrings
from omni_serve.payload import Payload


class OutputProcessor:
    def __init__(
        self,
        order: GenerationRequest,
        decode: Callable[[list[int]], str],
        eos_ids: Collection[int],
        parser: ReplyParser,
    ) -> None:
        self._detokenizer = Detokenizer(decode)
        self._eos_ids = eos_ids
        self._stops = StopStrings(order.sampling.stop)
        self._order = order
        self._parser = parser
        self._guide = order.guide
        self._called = False
        self.tokens: list[int] = []
        self.markup: list[bool] = []
        """For each token, whether it belongs to a tag, to reasoning or to a tool call."""
        self.finish_reason: str | None = None

    def write(self, token: int) -> Payload:
        self.tokens.append(token)
        ended = token in self._eos_ids
        text = "" if ended else self._detokenizer.feed(token)
        if self._guide is not None and not ended:
            self._guide.advance(token)
            ended = self._guide.done
        last = ended or len(self.tokens) >= self._order.limit
        text = self._stops.feed(text + self._detokenizer.flush() if last else text, last)
        ended |= self._stops.stopped
        parts = self._parser.feed(text, last or ended)
        self.markup.append(self._parser.in_markup)
        self._called |= bool(parts.tool_calls)
        if ended and not (self._guide and self._guide.cut):
            self.finish_reason = "tool_calls" if self._called else "stop"
        elif last or ended:
            self.finish_reason = "length"
        return {
            "text": parts.text,
            "token_ids": [token],
            "reasoning": parts.reasoning or None,
            "tool_calls": parts.tool_calls or None,
            "warnings": parts.warnings or None,
            "prompt_tokens": len(self._order.prompt) if len(self.tokens) == 1 else None,
        }
