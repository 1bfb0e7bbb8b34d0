"""Locks that a forked child never inherits in the locked state."""

import os
import threading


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
