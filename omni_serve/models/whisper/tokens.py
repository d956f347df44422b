"""Whisper's special tokens, and the grammar of what it writes: time, text, time, and again."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from omni_serve.config.schema import Sampling
from omni_serve.errors import InvalidRequest
from omni_serve.generation.sampling import Sampler
from omni_serve.models.whisper.repeats import letters

_LOOP_TOKENS, _LOOP_TURNS = 24, 4
"""A loop is the same tokens at least so many times in a row, and so many tokens in all."""
_OWN_CODES = {"nb": "no", "jv": "jw", "fil": "tl"}
"""Where Whisper departs from the codes that browsers and phones send."""
_UNSPACED = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})


class Vocabulary:
    def __init__(self, tokenizer: Any, generation: Any, names: Mapping[str, str]) -> None:
        """`generation` is the checkpoint's generation config; `names` are those of languages."""
        self._tokenizer, self.names = tokenizer, names
        special = tokenizer.convert_tokens_to_ids
        self.start, self.end = special("<|startoftranscript|>"), special("<|endoftext|>")
        self._previous = special("<|startofprev|>")
        self._tasks = {False: special("<|transcribe|>"), True: special("<|translate|>")}
        self.no_times = special("<|notimestamps|>")
        self._no_speech, self.time_zero = self.no_times - 1, self.no_times + 1
        specials = range(self.end + 1, self.time_zero)
        self.banned = np.array([*(generation.suppress_tokens or ()), *specials])
        marks = getattr(generation, "lang_to_id", None) or {}
        self._languages = {mark.strip("<|>"): token for mark, token in marks.items()}
        """Empty for a model that knows only English."""
        self.codes = tuple(self._languages) or ("en",)

    def language(self, given: str, param: str = "language") -> str:
        """The code of "de", "de-AT" or "German"."""
        known, lower = self.codes, given.lower()
        tag = lower.replace("_", "-").partition("-")[0]
        for code in known:
            if code == _OWN_CODES.get(tag, tag) or self.names.get(code) == lower:
                return code
        raise InvalidRequest(
            f"the listener knows no language {given[:40]!r}; it knows {', '.join(sorted(known))}",
            param,
        )

    def spoken(
        self, logits: np.ndarray, among: Sequence[str], likely: str | None, odds: float
    ) -> str:
        """The language, from the logits after `start`. Others must beat `likely` by log `odds`."""
        scores = {
            code: logits[token] + (odds if code == likely else 0)
            for code, token in self._languages.items()
            if code in among or not among
        }
        return max(scores, key=scores.__getitem__, default="en")

    def no_speech(self, logits: np.ndarray) -> float:
        """Its chance, from the logits after `start`."""
        return float(np.exp(logits[self._no_speech] - _log_sum(logits)))

    def hint(self, prompt: str | None, most: int) -> list[int]:
        """What goes before `start`: the end of the prompt, as though it had just been said."""
        if not prompt:
            return []
        text = " " + prompt[-20 * most :].replace("<|", "< |")  # text, never a special token
        return [self._previous, *self._tokenizer.encode(text, add_special_tokens=False)[-most:]]

    def task(self, language: str, translate: bool = False) -> list[int]:
        """What goes after `start`."""
        return [self._languages[language], self._tasks[translate]] if self._languages else []

    def text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.backend_tokenizer.decode(list(tokens))

    def words(self, tokens: Sequence[int], language: str) -> list[list[int]]:
        """Each word's tokens, with its punctuation. Without spaces, a token counts as a word."""
        characters: list[list[int]] = []
        for token in tokens:
            if not characters or not self.text(characters[-1]).endswith("\ufffd"):
                characters.append([])
            characters[-1].append(token)
        words = characters[:1]
        for at, group in enumerate(characters[1:], 1):
            text = self.text(group)
            begins = letters(text) if language in _UNSPACED else text.startswith(" ")
            ahead = (letters(self.text(later)) for later in characters[at:])
            if begins and letters(self.text(words[-1])) and any(ahead):
                words.append([])
            words[-1] += group
        return words


@dataclass
class Phrase:
    start: int
    """In frames, as is `end`."""
    end: int | None = None
    tokens: list[int] = field(default_factory=list)
    attention: Any = None
    """[tokens, frames], if the times of words are wanted."""


class Draft:
    """One attempt at a window's text, a token at a time."""

    def __init__(
        self, vocabulary: Vocabulary, frames: int, limit: int, temperature: float, seed: int
    ) -> None:
        """The sound ends at `frames`, and the draft after `limit` tokens at the latest."""
        self._vocabulary, self._frames, self._limit = vocabulary, frames, limit
        self._sampler = Sampler(Sampling(temperature=temperature), (seed,))
        self.temperature = temperature
        self.phrases = [Phrase(0)]
        """Left to choose, Whisper tends to begin after the first phrase."""
        self.over = self.looped = self.cut = False
        self._logprobs = [0.0]  # of that first timestamp

    @property
    def logprob(self) -> float:
        return sum(self._logprobs) / len(self._logprobs)

    @property
    def text(self) -> str:
        return self._vocabulary.text([token for phrase in self.phrases for token in phrase.tokens])

    @property
    def compression(self) -> float:
        data = self.text.encode()
        return len(data) / len(zlib.compress(data))

    def write(self, logits: np.ndarray) -> int:
        """Choose the next token. `logits` is changed."""
        self._mask(logits)
        token = self._sampler.choose(logits, len(self._logprobs))
        self._logprobs.append(float(logits[token] - _log_sum(logits)))
        time = token - self._vocabulary.time_zero
        if token == self._vocabulary.end:
            self.over = True
        elif time < 0:
            tokens = self.phrases[-1].tokens
            tokens.append(token)
            if surplus := repeated(tokens):
                del tokens[-surplus:]
                self.over = self.looped = True
        elif self.phrases[-1].end is None:
            # Whatever it wrote after the end of the sound would be made up.
            self.phrases[-1].end, self.over = time, time >= self._frames
        else:
            self.phrases.append(Phrase(time))
        if not self.over and len(self._logprobs) >= self._limit:
            self.over = self.cut = True
        return token

    def _mask(self, logits: np.ndarray) -> None:
        end, zero = self._vocabulary.end, self._vocabulary.time_zero
        logits[self._vocabulary.banned] = -np.inf
        last = self.phrases[-1]
        if last.end is None and not last.tokens:
            logits[zero:] = -np.inf
            return
        if last.end is None:
            logits[zero : zero + last.start + 1] = -np.inf
        else:
            logits[:end] = logits[zero : zero + last.end] = -np.inf
        # The chance of a timestamp is spread over many tokens, so they count together.
        if _log_sum(logits[zero:]) > logits[:zero].max():
            logits[:zero] = -np.inf


def repeated(tokens: Sequence[int]) -> int:
    """If `tokens` end in a loop, how many of them follow its first turn. Otherwise 0."""
    for period in range(1, len(tokens) // _LOOP_TURNS + 1):
        turns = max(_LOOP_TURNS, -(-_LOOP_TOKENS // period))
        if tokens[-period * turns :] == [*tokens[-period:]] * turns:
            return period * (turns - 1)
    return 0


def _log_sum(logits: np.ndarray) -> float:
    top = logits.max()
    return float(top if np.isinf(top) else top + np.log(np.exp(logits - top).sum()))
