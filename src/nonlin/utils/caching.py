"""Caches that threads may share without a lock."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, Generic, ParamSpec, TypeVar

K = TypeVar("K")
V = TypeVar("V")
P = ParamSpec("P")

CAPACITY = 512  # of a cache whose keys come from the caller, such as shapes and parameters


def remember(cache: dict[K, V], key: K, value: V) -> V:
    """The first value stored wins. A full cache is emptied, so that a hit needs no bookkeeping."""
    if len(cache) >= CAPACITY:
        cache.clear()
    return cache.setdefault(key, value)


def cached_on_owner(compute: Callable[Concatenate[K, P], V]) -> Callable[Concatenate[K, P], V]:
    """Cache a function's results inside its first argument, so that they are freed with that."""

    @wraps(compute)
    def cached(owner: K, /, *args: P.args, **kwargs: P.kwargs) -> V:
        key = (*args, *kwargs.items())
        cache: dict[object, V] = vars(owner).setdefault("_caches", {}).setdefault(compute, {})
        try:
            return cache[key]
        except KeyError:
            pass  # so that an error from `compute` is not chained to this one
        return remember(cache, key, compute(owner, *args, **kwargs))

    return cached


def clear_caches(owner: object) -> None:
    vars(owner).pop("_caches", None)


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
