"""Tokens to text as they come, never showing half a character or the start of a stop string."""

from collections.abc import Callable, Sequence


class Detokenizer:
    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        # A token's text can depend on the one before (a leading space), so that one is kept.
        self._tokens: list[int] = []
        self._context = 0
        self._shown = 0

    def feed(self, token: int) -> str:
        self._tokens.append(token)
        text = self._decode(self._tokens)
        whole = text.rstrip("\ufffd")
        new = whole[self._shown :]
        self._shown += len(new)
        if new and whole == text:
            self._tokens = self._tokens[self._context :]
            self._context = len(self._tokens)
            self._shown = len(self._decode(self._tokens))
        return new

    def flush(self) -> str:
        return self._decode(self._tokens)[self._shown :]


class StopStrings:
    """Passes text on, up to the first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def feed(self, text: str, last: bool = False) -> str:
        text = self._held + text
        found = [index for stop in self._stops if (index := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)]
        cut = len(text)
        if not last:
            starts = (i for i in range(cut) if any(s.startswith(text[i:]) for s in self._stops))
            cut = next(starts, cut)
        self._held = text[cut:]
        return text[:cut]
