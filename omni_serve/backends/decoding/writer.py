"""One reply: what each token adds to it, and when it is over."""

from collections.abc import Callable, Collection

from omni_serve.backends.decoding.detokenize import Detokenizer, StopStrings
from omni_serve.backends.decoding.guide import Guide
from omni_serve.backends.decoding.reply import Parts, ReplyParser
from omni_serve.types.schema import Sampling


class Writer:
    def __init__(
        self,
        decode: Callable[[list[int]], str],
        eos_ids: Collection[int],
        sampling: Sampling,
        limit: int,
        parser: ReplyParser,
        guide: Guide | None,
    ) -> None:
        self._detokenizer = Detokenizer(decode)
        self._eos_ids = eos_ids
        self._stops = StopStrings(sampling.stop)
        self._limit = limit
        self._parser = parser
        self._guide = guide
        self._called = False
        self.tokens: list[int] = []
        self.finish_reason: str | None = None

    def write(self, token: int) -> Parts:
        self.tokens.append(token)
        ended = token in self._eos_ids
        text = "" if ended else self._detokenizer.feed(token)
        if self._guide is not None and not ended:
            self._guide.advance(token)
            ended = self._guide.done
        last = ended or len(self.tokens) >= self._limit
        text = self._stops.feed(text + self._detokenizer.flush() if last else text, last)
        ended |= self._stops.stopped
        parts = self._parser.feed(text, last or ended)
        self._called |= bool(parts.tool_calls)
        if ended and not (self._guide and self._guide.cut):
            self.finish_reason = "tool_calls" if self._called else "stop"
        elif last or ended:
            self.finish_reason = "length"
        return parts
