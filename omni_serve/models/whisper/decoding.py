"""Whisper's special tokens, the grammar of what it writes, and the signs that it repeats itself.

Whisper writes phrases, each as a timestamp, some text and another timestamp.
"""

import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

import numpy as np

from omni_serve.config.schema import Sampling
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.sampling import Sampler
from omni_serve.models.whisper.checkpoint import WhisperCheckpoint
from omni_serve.models.whisper.languages import LANGUAGE_NAMES

_WHISPER_CODES = {"nb": "no", "jv": "jw", "fil": "tl"}
"""Where Whisper departs from the language codes that browsers and phones send."""
_LANGUAGES_WITHOUT_SPACES = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})

# A loop is the same tokens at least so many times in a row, and at least so many tokens in all.
_MIN_LOOP_REPEATS = 4
_MIN_LOOP_TOKENS = 24
_REPETITION = re.compile(r"(.{12,}?)\1+|(.{3,}?)\2{2,}")
"""Matches the letters of a phrase twice in a row, or those of a word three times."""
_CHANCE_MATCH_LETTERS = 3
"""Any two texts have this many letters in a row in common."""


class WhisperVocabulary:
    def __init__(self, checkpoint: WhisperCheckpoint) -> None:
        self._tokenizer = checkpoint.tokenizer()

        def token_id(token: str) -> int:
            found = self._tokenizer.token_to_id(token)
            if found is None:
                raise ConfigError(f"the tokenizer in {checkpoint.folder} lacks Whisper's {token}")
            return found

        self.start_of_transcript = token_id("<|startoftranscript|>")
        self.end_of_text = token_id("<|endoftext|>")
        self.no_timestamps = token_id("<|notimestamps|>")
        self.timestamp_begin = self.no_timestamps + 1
        self._no_speech = self.no_timestamps - 1
        self._start_of_previous = token_id("<|startofprev|>")
        self._transcribe = token_id("<|transcribe|>")
        self._translate = token_id("<|translate|>")

        special_tokens = range(self.end_of_text + 1, self.timestamp_begin)
        suppress_tokens = checkpoint.generation_config.get("suppress_tokens") or ()
        self.suppressed = np.array([*suppress_tokens, *special_tokens])
        lang_to_id = checkpoint.generation_config.get("lang_to_id") or {}
        self._language_tokens = {name.strip("<|>"): token for name, token in lang_to_id.items()}
        """Empty for a model that knows only English."""
        self.languages = tuple(self._language_tokens) or ("en",)

    def language_code(self, given: str, param: str = "language") -> str:
        """Returns Whisper's code for a language that is given as "de", "de-AT" or "German"."""
        name = given.lower()
        primary_tag = name.replace("_", "-").partition("-")[0]
        wanted = _WHISPER_CODES.get(primary_tag, primary_tag)
        for code in self.languages:
            if code == wanted or LANGUAGE_NAMES.get(code) == name:
                return code
        known = ", ".join(sorted(self.languages))
        raise InvalidRequest(
            f"the listener knows no language {given[:40]!r}; it knows {known}", param
        )

    def detect_language(
        self, logits: np.ndarray, candidates: Sequence[str], likely: str | None, log_odds: float
    ) -> str:
        """Returns the language, from the logits that follow the start of the transcript.

        Another language must beat `likely` by `log_odds`. With no `candidates`, any may win.
        """
        scores = {}
        for code, token in self._language_tokens.items():
            if code in candidates or not candidates:
                scores[code] = logits[token]
        if likely in scores:
            scores[likely] += log_odds
        return max(scores, key=scores.__getitem__, default="en")

    def no_speech_probability(self, logits: np.ndarray) -> float:
        """Takes the logits that follow the start of the transcript."""
        return float(np.exp(logits[self._no_speech] - _logsumexp(logits)))

    def prompt_tokens(self, prompt: str | None, max_tokens: int) -> list[int]:
        """Returns what precedes the transcript: the prompt's end, as though it was just said."""
        if not prompt:
            return []
        # The space in "< |" keeps a user's text from becoming a special token.
        text = " " + prompt[-20 * max_tokens :].replace("<|", "< |")
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [self._start_of_previous, *tokens[-max_tokens:]]

    def task_tokens(self, language: str, translate: bool = False) -> list[int]:
        """Returns what follows the start of the transcript."""
        if not self._language_tokens:
            return []
        task = self._translate if translate else self._transcribe
        return [self._language_tokens[language], task]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))

    def split_words(self, tokens: Sequence[int], language: str) -> list[list[int]]:
        """Returns each word's tokens, with its punctuation. Without spaces, a token is a word."""
        # A piece is a token, or the several tokens that it takes to complete a character.
        pieces: list[list[int]] = []
        for token in tokens:
            if not pieces or not self.decode(pieces[-1]).endswith("\ufffd"):
                pieces.append([])
            pieces[-1].append(token)

        words = pieces[:1]
        for index, piece in enumerate(pieces[1:], 1):
            text = self.decode(piece)
            if language in _LANGUAGES_WITHOUT_SPACES:
                may_begin_word = bool(letters(text))
            else:
                may_begin_word = text.startswith(" ")
            # Punctuation is never a word of its own, either before this piece or after it.
            later_letters = (letters(self.decode(later)) for later in pieces[index:])
            if may_begin_word and letters(self.decode(words[-1])) and any(later_letters):
                words.append([])
            words[-1] += piece
        return words


@dataclass
class TimedPhrase:
    """The text tokens between two timestamps, which are in frames."""

    start: int
    end: int | None = None
    tokens: list[int] = field(default_factory=list)
    alignment: np.ndarray | None = None
    """[tokens, frames], if the times of words are wanted."""


class Hypothesis:
    """One attempt at a window's text, which grows a token at a time."""

    def __init__(
        self,
        vocabulary: WhisperVocabulary,
        last_sound_frame: int,
        max_tokens: int,
        temperature: float,
        seed: int,
    ) -> None:
        self._vocabulary = vocabulary
        self._last_sound_frame = last_sound_frame
        self._max_tokens = max_tokens
        self._sampler = Sampler(Sampling(temperature=temperature), (seed,))
        self.temperature = temperature
        # The first timestamp is forced to zero. Left to choose, Whisper tends to skip a phrase.
        self.phrases = [TimedPhrase(0)]
        self._logprobs = [0.0]
        self.finished = False
        self.looped = False
        self.truncated = False
        """Whether it reached `max_tokens`."""

    @property
    def avg_logprob(self) -> float:
        return sum(self._logprobs) / len(self._logprobs)

    @property
    def text(self) -> str:
        tokens = [token for phrase in self.phrases for token in phrase.tokens]
        return self._vocabulary.decode(tokens)

    @property
    def compression_ratio(self) -> float:
        data = self.text.encode()
        return len(data) / len(zlib.compress(data))

    @property
    def repetitive(self) -> bool:
        """Whether it says something again, which the speaker may or may not have done."""
        return self.looped or has_repetition(self.text)

    @property
    def degenerate(self) -> bool:
        """Whether it repeats itself, and not because the speaker did: nobody talks that fast."""
        if self.looped:
            return True
        return self.compression_ratio > 2.4 and len(self.text) > self._last_sound_frame / 2

    def extend(self, logits: np.ndarray) -> int:
        """Chooses the next token, and returns it. This changes `logits`."""
        self._apply_timestamp_rules(logits)
        token = self._sampler.choose(logits, len(self._logprobs))
        self._logprobs.append(float(logits[token] - _logsumexp(logits)))

        phrase = self.phrases[-1]
        frame = token - self._vocabulary.timestamp_begin
        if token == self._vocabulary.end_of_text:
            self.finished = True
        elif frame < 0:
            phrase.tokens.append(token)
            surplus = looped_tokens(phrase.tokens)
            if surplus:
                del phrase.tokens[-surplus:]
                self.looped = True
                self.finished = True
        elif phrase.end is None:
            phrase.end = frame
            # Whatever it wrote after the end of the sound would be made up.
            self.finished = frame >= self._last_sound_frame
        else:
            self.phrases.append(TimedPhrase(frame))

        if not self.finished and len(self._logprobs) >= self._max_tokens:
            self.truncated = True
            self.finished = True
        return token

    def _apply_timestamp_rules(self, logits: np.ndarray) -> None:
        """Masks the tokens that cannot come next: a phrase has text, and time never goes back."""
        timestamps = logits[self._vocabulary.timestamp_begin :]
        others = logits[: self._vocabulary.timestamp_begin]
        logits[self._vocabulary.suppressed] = -np.inf
        phrase = self.phrases[-1]
        if phrase.end is None and not phrase.tokens:
            timestamps[:] = -np.inf
            return
        if phrase.end is None:
            timestamps[: phrase.start + 1] = -np.inf
        else:
            others[: self._vocabulary.end_of_text] = -np.inf
            timestamps[: phrase.end] = -np.inf
        # The probability of a timestamp is spread over many tokens, so they count together.
        if _logsumexp(timestamps) > others.max():
            others[:] = -np.inf


def looped_tokens(tokens: Sequence[int]) -> int:
    """If `tokens` end in a loop, returns how many of them follow its first round. Otherwise 0."""
    for period in range(1, len(tokens) // _MIN_LOOP_REPEATS + 1):
        repeats = max(_MIN_LOOP_REPEATS, math.ceil(_MIN_LOOP_TOKENS / period))
        if tokens[-period * repeats :] == list(tokens[-period:]) * repeats:
            return period * (repeats - 1)
    return 0


def letters(text: str) -> str:
    """Returns the text's letters and digits, without case."""
    return "".join(filter(str.isalnum, text.casefold()))


def has_repetition(text: str) -> bool:
    """Whether a text repeats itself, whatever its capitals and punctuation."""
    return _REPETITION.search(letters(text)) is not None


def repetition_confirmed(text: str, second_transcript: str) -> bool:
    """Whether all that `text` repeats is also in a second transcript, but for a misheard word."""
    text = letters(text)
    matcher = SequenceMatcher(None, text, letters(second_transcript), autojunk=False)
    matched: set[int] = set()
    for start, _, size in matcher.get_matching_blocks():
        if size > _CHANCE_MATCH_LETTERS:
            matched.update(range(start, start + size))
    spans = [range(*repetition.span()) for repetition in _REPETITION.finditer(text)]
    return all(len(matched.intersection(span)) > 0.75 * len(span) for span in spans)


def _logsumexp(logits: np.ndarray) -> float:
    peak = logits.max()
    if np.isinf(peak):
        return float(peak)
    return float(peak + np.log(np.exp(logits - peak).sum()))
