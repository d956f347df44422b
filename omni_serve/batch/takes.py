"""New takes of a prompt: which ones `--redo` asks for, their seeds, and which take is the best."""

import unicodedata
from collections.abc import Sequence

from omni_serve.batch.manifest import short_digest
from omni_serve.batch.plan import BatchItem
from omni_serve.batch.store import ResultStore
from omni_serve.errors import ConfigError
from omni_serve.text.spans import written_text
from omni_serve.types.verdict import Verdict

MAX_TAKES = 4
"""The most takes of one prompt that `--verify` hears, the first included."""
_CHARS_PER_SECOND = 15
_PLAIN_QUOTES = str.maketrans("‘’“”", "''\"\"")


def next_seed(seed: int | None, flag: str) -> int:
    """The seed of the take after this one. It is derived, so that a seeded run can be repeated.

    Each flag has its own series, or `--redo` would make a take that `--verify` has turned down.
    """
    return int(short_digest([seed, flag]), 16) % 2**31


def severity(verdict: Verdict) -> float:
    """About how many characters' worth of the speech is wrong."""
    total = 0.0
    for fault in verdict.faults:
        duration_chars = (fault.end - fault.start) * _CHARS_PER_SECOND
        total += max(len(fault.expected), len(fault.heard)) or duration_chars
    return total


def keys_to_redo(wanted: Sequence[str], items: list[BatchItem], store: ResultStore) -> set[str]:
    """The keys of the items that have one of these ids, or else hold one of these texts."""
    keys: set[str] = set()
    for name in wanted:
        found = [item for item in items if item.name == name]
        phrase = _searchable(name)
        if phrase and not found:
            found = [item for item in items if _holds(item, phrase, store)]
        if not found:
            raise ConfigError(f"--redo {name!r}: no prompt of this run has that id or that text")
        keys.update(item.key for item in found)
    return keys


def _holds(item: BatchItem, phrase: str, store: ResultStore) -> bool:
    """An author may quote the book, or the words that were spoken for it."""
    texts = [item.prompt.body.get("prompt")]
    if item.prompt.parsed:
        texts.append(written_text(item.prompt.parsed.spans))
    if item.key in store:
        record = store[item.key]
        if record["prompt"] == item.prompt.content:
            texts += [record["text"], record.get("spoken_text")]
    return any(phrase in _searchable(text) for text in texts if text)


def _searchable(text: str) -> str:
    """The text without the differences that come from typing it anew."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_PLAIN_QUOTES).split())
