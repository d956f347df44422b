"""The keys of a prompt, in JSON or as a table's columns. Any other key is the user's own."""

import difflib
from functools import lru_cache

from omni_serve.types.prompt import CHAT_OPTIONS

FORMS: dict[str, type] = {"prompt": str, "messages": list, "prompt_token_ids": list}
"""A prompt has exactly one of these keys."""
TYPES = FORMS | {"id": str, "seed": int}
KNOWN = (*TYPES, "voice", "speed", "pronunciations", *CHAT_OPTIONS)

_WORDS_IN_THEIR_OWN_RIGHT = ("pronunciation", "spend")


def check_own_key(key: str, other_keys: frozenset[str]) -> None:
    """Refuses a key that looks like a misspelling, since its value would be ignored."""
    known = _misspelt_key(key, other_keys)
    if known:
        cure = "If it is your own, give it a name less alike"
        raise ValueError(f"unknown key {key!r}. Did you mean {known!r}? {cure}")


@lru_cache(maxsize=1024)
def _misspelt_key(key: str, other_keys: frozenset[str]) -> str | None:
    """The known key that was meant. `voice_id` is no slip, and nor is `voices` beside `voice`."""
    if key.lower() in _WORDS_IN_THEIR_OWN_RIGHT:
        return None
    candidates = [
        known
        for known in KNOWN
        if known not in other_keys and abs(len(known) - len(key)) <= len(known) // 4
    ]
    matches = difflib.get_close_matches(key.lower(), candidates, n=1, cutoff=0.75)
    return next(iter(matches), None)
