"""A cache on an owner is bounded, is its own, and is freed with the owner."""

import weakref

from nonlin.utils.caching import CAPACITY, cached_on_owner


class Owner:
    pass


@cached_on_owner
def made(owner, key):
    return Owner()


def test_each_owner_and_function_has_its_own_results():
    first, second, other = Owner(), Owner(), cached_on_owner(lambda owner, key: None)
    assert made(first, 1) is made(first, 1) is not made(second, 1)
    assert other(first, 1) is None


def test_results_are_freed_with_their_owner_or_when_the_cache_is_full():
    owner = Owner()
    oldest = weakref.ref(made(owner, -1))
    newest = [weakref.ref(made(owner, key)) for key in range(CAPACITY)][-1]
    assert oldest() is None and newest() is not None
    del owner
    assert newest() is None
