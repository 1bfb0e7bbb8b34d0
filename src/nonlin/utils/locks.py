"""Locks that neither a fork nor Ctrl-C can leave held."""

import _imp
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from traceback import walk_stack
from typing import Any, TypeVar

T = TypeVar("T")

# Seconds. An import may itself be waiting for the thread that forks.
_IMPORT_TIMEOUT = 60.0

_locks: list["threading.RLock"] = []
_forking = threading.local()


def fork_safe_lock() -> "threading.RLock":
    """A lock for the life of the process. A fork waits until no other thread holds it.

    A fork takes the newest lock first, so code that holds one may take only older ones.
    """
    lock = threading.RLock()
    _locks.append(lock)
    return lock


def _before_fork() -> None:
    """Take every lock, at a moment when no other thread is importing on nonlin's behalf.

    A child would inherit that module half run, and its import lock held for ever.
    """
    deadline = time.monotonic() + _IMPORT_TIMEOUT
    while True:
        with ExitStack() as held:
            locks = _locks.copy()
            for lock in reversed(locks):
                held.enter_context(lock)
            # Its own fork handler takes this later, and `dictConfig` imports while holding it.
            if logging_lock := getattr(sys.modules.get("logging"), "_lock", None):
                logging_lock.acquire()
                held.callback(_release_in, os.getpid(), logging_lock)  # a child gets a new one
            _imp.acquire_lock()  # no new import can begin; the fork itself takes this lock next
            held.callback(_imp.release_lock)
            if (locks == _locks and not _is_importing()) or time.monotonic() > deadline:
                _forking.held = held.pop_all()
                return
        time.sleep(0.01)  # with no lock held, since the import may need them


def _release_in(process: int, lock: "threading.RLock") -> None:
    if os.getpid() == process:
        lock.release()


def _after_fork() -> None:
    if held := vars(_forking).pop("held", None):  # Ctrl-C may have ended the wait
        held.close()


@contextmanager
def without_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_importing() -> bool:
    """Whether another thread is in an import beneath a call of ours, whichever library began it."""
    with without_collection():  # before Python 3.11.9, one inside _current_frames can deadlock
        frames = sys._current_frames()
    del frames[threading.get_ident()]
    for innermost in frames.values():
        in_import = False
        for frame, _ in walk_stack(innermost):
            in_import |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
            if in_import and str(frame.f_globals.get("__name__")).partition(".")[0] == "nonlin":
                return True
    return False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )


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
