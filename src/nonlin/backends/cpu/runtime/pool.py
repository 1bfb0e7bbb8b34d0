"""Native worker threads, for arrays whose library lends none.

Work is taken piece by piece from a counter and the caller takes its share, so a worker that is
asleep, busy or lost in a fork only costs speed.
"""

from enum import IntEnum

from llvmlite import ir

from nonlin.native.builder import Function, Word
from nonlin.native.cpython import c_api
from nonlin.native.target import Target

MAX_THREADS = 256
_SPINS = 2000  # tens of microseconds: long enough to catch the next call of a loop


class State(IntEnum):
    """The words of the thread pool's shared state."""

    BUSY = 0  # a caller owns the pool
    OPEN = 1  # helpers with a number below this may join in
    ACTIVE = 2  # helpers that have joined
    STARTED = 3
    NEXT = 4
    END = 5
    PIECE = 6
    FUNCTION = 7
    CONTEXT = 8
    LOCKS = 16
    ASLEEP = LOCKS + MAX_THREADS
    WORDS = ASLEEP + MAX_THREADS


def define_share(module: ir.Module, target: Target, state_address: int) -> Function:
    """share(begin, end, grain, function, context, threads): torch_parallel_for's twin."""
    worker = _define_worker(module, target, state_address)
    f = Function(module, "share", 6)
    begin, end, grain, function, context, threads = f.args
    state = f.constant(state_address)
    helpers = f.minimum(f.minimum(threads, MAX_THREADS), (end - begin + grain - 1) // grain) - 1
    alone = f.variable(helpers < 1)
    with f.when(alone.equals(0)):
        alone.set(state.atomic("xchg", State.BUSY, 1))
    with f.when(alone):
        f.leave(f.call(function, begin, end, context))

    with f.repeat(lambda: state[State.STARTED] < helpers):
        number = state[State.STARTED]
        lock = state[number + State.LOCKS] = f.call(c_api("PyThread_allocate_lock"))
        with f.when(lock):
            f.call(c_api("PyThread_acquire_lock"), lock, 1)
            f.call(c_api("PyThread_start_new_thread"), f.address_of(worker), number)
        state[State.STARTED] = number + 1
    state[State.NEXT], state[State.END] = begin, end
    state[State.PIECE] = (end - begin) // ((helpers + 1) * 8) + 1
    state[State.FUNCTION], state[State.CONTEXT] = function, context
    state.atomic("xchg", State.OPEN, helpers)
    with f.count(0, helpers) as number, f.when(state.atomic("xchg", number + State.ASLEEP, 0)):
        f.call(c_api("PyThread_release_lock"), state[number + State.LOCKS])
    _take_pieces(f, state)
    state.atomic("xchg", State.OPEN, 0)
    with f.repeat(lambda: state.atomic_load(State.ACTIVE)):
        _pause(f, target)
    state.atomic("xchg", State.BUSY, 0)
    f.leave()
    return f


def _define_worker(module: ir.Module, target: Target, state_address: int) -> Function:
    f = Function(module, "worker", 1)
    (number,) = f.args
    state = f.constant(state_address)
    idle = f.variable(0)
    with f.repeat(lambda: f.constant(1)):
        wanted = number < state.atomic_load(State.OPEN)
        with f.when(wanted & (state.atomic_load(State.NEXT) < state.atomic_load(State.END))):
            state.atomic("add", State.ACTIVE, 1)
            # Look again: the caller waits only for those who joined before it closed.
            with f.when(number < state.atomic_load(State.OPEN)):
                _take_pieces(f, state)
            state.atomic("add", State.ACTIVE, -1)
            idle.set(0)
        _pause(f, target)
        idle.set(idle + 1)
        with f.when(idle > _SPINS):
            state.atomic("xchg", number + State.ASLEEP, 1)
            f.call(c_api("PyThread_acquire_lock"), state[number + State.LOCKS], 1)
            idle.set(0)
    f.leave()
    return f


def _take_pieces(f: Function, state: Word) -> None:
    piece, end = state[State.PIECE], state[State.END]
    begin = f.variable(state.atomic("add", State.NEXT, piece))
    with f.repeat(lambda: begin < end):
        f.call(state[State.FUNCTION], begin, f.minimum(begin + piece, end), state[State.CONTEXT])
        begin.set(state.atomic("add", State.NEXT, piece))


def _pause(f: Function, target: Target) -> None:
    if target.is_x86:
        f.intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    elif target.is_arm:
        f.intrinsic("llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))
