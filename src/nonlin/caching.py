"""A bound on caches whose keys come from the caller, such as shapes and parameters."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

CAPACITY = 512


def remember(cache: dict[K, V], key: K, value: V) -> V:
    """Store and return `value`, emptying a full cache first so that a hit needs no bookkeeping."""
    if len(cache) >= CAPACITY:
        cache.clear()
    cache[key] = value
    return value
