"""Packs sentences into the pieces that Pocket TTS speaks, written as its training text was."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from omni_serve.errors import ConfigError
from omni_serve.loading import hub
from omni_serve.models.pocket_tts.checkpoint import PocketCheckpoint
from omni_serve.models.pocket_tts.config import PocketConfig

Tokenize = Callable[[str], list[int]]

MAX_PIECE_TOKENS = 50
"""In a longer piece the model begins to skip words."""

_MAX_SHORT_WORDS = 4
_ENDING = re.compile(r"(?P<weak>[,;:\-–— ]*)(?P<closers>[\"'”’)\]» ]*)\Z")
"""What may follow the last word or sentence mark: commas and dashes, then quotes and brackets."""
_COMMA_AFTER_SENTENCE = re.compile(r"(?<=[.!?…]) ?[,;:]")
_BETWEEN_CLAUSES = re.compile(r"(?<=[,;:]) ")


@dataclass(frozen=True)
class TextPiece:
    tokens: list[int]
    frames_after_end: int
    """How many frames are spoken from the one on which the model flags the end."""


class PiecePacker:
    """Gathers one request's sentences. Each piece that it returns is as full as it can be."""

    def __init__(self, config: PocketConfig, tokenize: Tokenize) -> None:
        self._config = config
        self._tokenize = tokenize
        self._replacements = str.maketrans(config.replace_characters)
        self._waiting: list[str] = []
        self._num_tokens = 0

    def add(self, text: str) -> list[TextPiece]:
        """Take a sentence, or a part of one, and return the pieces that it has no room in."""
        text = self._clean(text)
        if not text:
            return []
        parts = [text]
        if len(self._tokenize(text)) > MAX_PIECE_TOKENS:
            parts = _BETWEEN_CLAUSES.split(text)

        pieces = []
        for part in parts:
            num_tokens = len(self._tokenize(part))
            if self._num_tokens + num_tokens > MAX_PIECE_TOKENS:
                pieces += self.flush()
            self._waiting.append(part)
            self._num_tokens += num_tokens
        return pieces

    def flush(self) -> list[TextPiece]:
        """Return what waits as a piece, if anything does."""
        text = " ".join(self._waiting)
        self._waiting = []
        self._num_tokens = 0
        # Given only punctuation, the model would make up something to say.
        if not any(character.isalnum() for character in text):
            return []

        config = self._config
        is_short = len(text.split()) <= _MAX_SHORT_WORDS
        if config.capitalize_first_letter:
            text = text[0].upper() + text[1:]
        text = self._terminate(text)
        if is_short and config.pad_with_spaces_for_short_inputs:
            text = " " * 8 + text
        frames_after_end = config.model_recommended_frames_after_eos
        if frames_after_end is None:
            frames_after_end = 5 if is_short else 3
        return [TextPiece(self._tokenize(text), frames_after_end)]

    def _clean(self, text: str) -> str:
        text = " ".join(text.translate(self._replacements).split())
        if self._replacements:  # Deleting the quotes of `"Why?", he said` strands the comma.
            text = _COMMA_AFTER_SENTENCE.sub("", text)
        if self._config.remove_semicolons:
            text = text.replace(";", ",")
        return text

    def _terminate(self, text: str) -> str:
        """Without a sentence mark at its end, the model garbles or repeats a text's last word."""
        if not self._config.append_terminal_punctuation:
            return text
        ending = _ENDING.search(text)
        assert ending is not None  # The pattern also matches nothing.
        body = text[: ending.start()]
        if ending["weak"].strip():
            return f"{body}.{ending['closers'].strip()}"
        if body.endswith((".", "!", "?", "…")):
            return text
        return text + "."


def load_tokenizer(checkpoint: PocketCheckpoint) -> Tokenize:
    table = checkpoint.config.flow_lm.lookup_table
    path = checkpoint.fetch(table.tokenizer_path)
    is_json = table.tokenizer in ("tokenizers", "json") or path.suffix == ".json"
    read = _read_json_tokenizer if is_json else _read_sentencepiece
    with hub.reading(path):
        tokenize, vocab_size = read(path)
    if vocab_size != table.n_bins:
        raise ConfigError(
            f"{path} has {vocab_size} tokens, and flow_lm.lookup_table.n_bins is {table.n_bins}"
        )
    return tokenize


def _read_json_tokenizer(path: Path) -> tuple[Tokenize, int]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.encode_special_tokens = True  # Text that spells one is read as characters.
    return lambda text: tokenizer.encode(text).ids, tokenizer.get_vocab_size()


def _read_sentencepiece(path: Path) -> tuple[Tokenize, int]:
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor(str(path))
    return processor.encode, processor.vocab_size()
