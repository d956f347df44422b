"""The keys of a prompt, in JSON or as a table's columns. Any other is the user's own."""

import difflib
from functools import lru_cache

from omni_serve.types.prompt import OPTIONS

FORMS: dict[str, type] = {"prompt": str, "messages": list, "prompt_token_ids": list}
TYPES = FORMS | {"id": str, "seed": int}
KNOWN = (*TYPES, "voice", "speed", "pronunciations", *OPTIONS)


@lru_cache(maxsize=1024)
def meant(key: str, beside: frozenset[str]) -> str | None:
    """The known key that this is a slip for. `voice_id` is none, nor `voices` beside `voice`."""
    if key.lower() in ("pronunciation", "spend"):  # words in their own right
        return None
    alike = [k for k in KNOWN if k not in beside and abs(len(k) - len(key)) <= len(k) // 4]
    return next(iter(difflib.get_close_matches(key.lower(), alike, n=1, cutoff=0.75)), None)


def check_own(key: str, beside: frozenset[str]) -> None:
    if known := meant(key, beside):
        cure = "If it is your own, give it a name less alike"
        raise ValueError(f"unknown key {key!r}. Did you mean {known!r}? {cure}")
