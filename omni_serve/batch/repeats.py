"""Finds the result of each line where a file repeats one text with other voices or settings.

Lines without ids that share a text are keyed by their order. Alone, that would give each of them
its neighbour's result to replace as soon as one is added or removed.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count

from omni_serve.batch.plan import BatchItem
from omni_serve.batch.store import ResultStore


def follow_repeats(items: list[BatchItem], store: ResultStore) -> list[BatchItem]:
    """Returns the items, each with the key of the result that its own line made."""
    repeated = _repeated_texts(items, store)
    stored: dict[str, list[str]] = defaultdict(list)
    for key in store:
        if _without_number(key) in repeated:
            stored[_without_number(key)].append(key)
    repeats: dict[str, list[BatchItem]] = defaultdict(list)
    for item in items:
        if item.prompt.id is None and _without_number(item.key) in repeated:
            repeats[_without_number(item.key)].append(item)

    listed = set(store.listed)
    new_keys: dict[str, str] = {}
    for text_key, group in repeats.items():
        keys = stored[text_key]
        if keys and keys != [group[0].key] * len(group):
            new_keys.update(_match(group, keys, store, listed))
    return [
        replace(item, key=new_keys[item.key]) if item.key in new_keys else item for item in items
    ]


def _repeated_texts(items: list[BatchItem], store: ResultStore) -> set[str]:
    """The keys, without their numbers, of the texts that come more than once, or once did."""
    keys = chain(store, (item.key for item in items))
    later = (key for key in keys if key.startswith("prompt:") and not key.endswith(":1"))
    return set(map(_without_number, later))


def _match(
    group: list[BatchItem], keys: list[str], store: ResultStore, listed: set[str]
) -> Iterator[tuple[str, str]]:
    """Yields each item's key by its order, and the key that it is to have."""
    keys = sorted(keys, key=lambda key: (key not in listed, store[key]["index"]))
    by_variant: dict[str | None, deque[str]] = defaultdict(deque)
    for key in keys:
        by_variant[store[key].get("variant")].append(key)
    if {*by_variant, *(item.prompt.variant for item in group)} == {None}:
        return  # The lines are all alike, so their order is all that tells them apart.

    unmatched = []
    for item in group:
        candidates = by_variant[item.prompt.variant]
        if candidates:
            yield item.key, candidates.popleft()
        else:
            unmatched.append(item)

    # A line that was edited succeeds one that has just gone. Any further line is new.
    unclaimed = listed.intersection(key for left in by_variant.values() for key in left)
    edited = (key for key in keys if key in unclaimed)
    numbered = (f"{_without_number(keys[0])}:{number}" for number in count(1))
    unused = (key for key in numbered if key not in store)
    for item in unmatched:
        yield item.key, next(edited, None) or next(unused)


def _without_number(key: str) -> str:
    return key.rpartition(":")[0]
