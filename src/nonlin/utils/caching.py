"""Caches that threads may share without a lock."""

from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

CAPACITY = 512  # of a cache whose keys come from the caller, such as shapes and parameters


def remember(cache: dict[K, V], key: K, value: V) -> V:
    """Store and return `value`, emptying a full cache first so that a hit needs no bookkeeping."""
    if len(cache) >= CAPACITY:
        cache.clear()
    cache[key] = value
    return value


class cached_property(Generic[K, V]):
    """A property whose first stored value is the one that every thread gets.

    That of `functools` has a lock that a fork can leave held (Python 3.11), or lets a slower thread
    replace, and so free, a value that is in use (later versions).
    """

    def __init__(self, compute: Callable[[K], V]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: K | None, owner: type[K]) -> V:
        if instance is None:
            return self  # type: ignore[return-value]
        value: V = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
