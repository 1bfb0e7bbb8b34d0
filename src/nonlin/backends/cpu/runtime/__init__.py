"""The native code that all CPU kernels share, compiled once: layouts, threads and the call."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from nonlin.backends.cpu.runtime.job import UNIT, Field, FrameField
from nonlin.backends.cpu.runtime.pool import State, c_api, define_share
from nonlin.backends.cpu.runtime.walk import define_walk
from nonlin.backends.native.builder import Function
from nonlin.backends.native.jit import Code, compile_lock
from nonlin.backends.native.target import Target, host

_METH_FASTCALL = 0x80
_UNITS_UNDER_GIL = 4  # for less work than this, handing the GIL over costs more than it frees


def emit_runtime(target: Target, state_address: int) -> str:
    module = ir.Module("runtime")
    walk = define_walk(module, target)
    run = _define_run(module, walk, define_share(module, target, state_address))
    _define_launch(module, run)
    return str(module)


def _define_run(module: ir.Module, walk: Function, share: Function) -> Function:
    """run(frame, team). A team is a count of our own threads, or a parallel-for's address."""
    f = Function(module, "run", 2)
    frame, team = f.args
    units = (frame[FrameField.COUNT] + (UNIT - 1)) // UNIT
    grain = frame[FrameField.JOB][Field.GRAIN]
    with f.when(units < grain * 2):
        f.leave(f.call(walk, 0, units, frame))
    parallel_for = f.choose(team > 0xFFFF, team, f.address_of(share))
    status = f.call(parallel_for, 0, units, grain, f.address_of(walk), frame, team)
    f.leave(status & 0xFFFFFFFF)
    return f


def _define_launch(module: ir.Module, run: Function) -> None:
    """A CPython builtin, because a ctypes call costs as much as all of a small PyTorch call."""
    f = Function(module, "launch", 3)
    _, args, given = f.args
    frame, to_word = f.stack(given), c_api("PyLong_AsVoidPtr")
    team = f.call(to_word, args[0])
    frame[FrameField.JOB] = f.call(c_api("PyBytes_AsString"), args[1])
    with f.count(2, given) as index:
        frame[index - 1] = f.call(to_word, args[index])
        with f.when(frame[index - 1].equals(0)):  # no elements, or elements with no memory
            f.leave(f.call(c_api("PyLong_FromLong"), index > 2))
    with f.when(frame[FrameField.COUNT] <= _UNITS_UNDER_GIL * UNIT):
        f.leave(f.call(c_api("PyLong_FromLong"), f.call(run, frame, 1)))
    thread = f.call(c_api("PyEval_SaveThread"))
    status = f.call(run, frame, team)
    f.call(c_api("PyEval_RestoreThread"), thread)
    f.leave(f.call(c_api("PyLong_FromLong"), status))


class Runtime:
    """`launch(team, job, count, *addresses)` runs a job, and returns 0 on success."""

    def __init__(self) -> None:
        self._state = (ctypes.c_int64 * State.WORDS)()
        text = emit_runtime(host(), ctypes.addressof(self._state))
        self._code = Code(text, host(), "launch", "run")
        # run(frame, team) is for native callers; see `FrameField`.
        launch, self.run_address = self._code.addresses
        self._name = ctypes.create_string_buffer(b"launch")
        self._method = (ctypes.c_size_t * 4)(
            ctypes.addressof(self._name), launch, _METH_FASTCALL, 0
        )
        new_builtin: Any = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        self.launch: Callable[..., int] = new_builtin(c_api("PyCFunction_NewEx"))(
            self._method, None, None
        )
        # Workers may still be running this code while the interpreter exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        ctypes.memset(self._state, 0, ctypes.sizeof(self._state))


_runtime: Runtime | None = None


def runtime() -> Runtime:
    global _runtime
    if _runtime is None:
        with compile_lock:
            _runtime = _runtime or Runtime()
    return _runtime
