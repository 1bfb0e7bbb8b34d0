"""Locks that neither a fork nor Ctrl-C can leave held."""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def fork_safe_lock() -> "threading.RLock":
    """A lock for the life of the process. A fork waits until no other thread holds it.

    A fork takes the newest lock first, so code that holds one may take only older ones.
    """
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


def on_own_thread(action: Callable[[], T]) -> T:
    """Act where no signal handler runs and no framework has a mode on, and wait for the result.

    Ctrl-C ends the wait and not the action, so the action must take its own locks.
    """
    outcome: list[Any] = []

    def act() -> None:
        try:
            outcome[:] = action(), None
        except BaseException as error:
            outcome[:] = None, error

    thread = threading.Thread(target=act, name="nonlin")
    try:
        thread.start()
    except RuntimeError:  # the interpreter is exiting, or the process may have no more threads
        return action()
    thread.join()
    if outcome[1] is not None:
        raise outcome.pop()
    result: T = outcome[0]
    return result
