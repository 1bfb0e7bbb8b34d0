"""Work on a framework's threads, shared so that a slow one does not hold up the rest.

A framework gives each thread an equal range. But cores differ, and a virtual one may share its
hardware. So a thread that has done its own pieces takes others', from the far end.
"""

from enum import IntEnum

from llvmlite import ir

from nonlin.native.builder import Function, Word

_MOST_PIECES = 256


class _Work(IntEnum):
    """The words of a job whose pieces any thread may take."""

    FUNCTION = 0
    CONTEXT = 1
    UNITS = 2
    PIECES = 3
    TAKEN = 16  # a flag for each piece, away from the cache line of the rest


def define_balance(module: ir.Module) -> Function:
    """balance(begin, end, grain, function, context, a framework's parallel-for). Begin is 0."""
    take = _define_take(module)
    f = Function(module, "balance", 6)
    _, units, grain, function, context, parallel_for = f.args
    pieces = f.minimum(units // grain, _MOST_PIECES)
    work = f.stack(pieces + _Work.TAKEN)
    work[_Work.FUNCTION], work[_Work.CONTEXT] = function, context
    work[_Work.UNITS], work[_Work.PIECES] = units, pieces
    with f.count(0, pieces) as piece:
        work[piece + _Work.TAKEN] = 0
    f.leave(f.call_int(parallel_for, 0, pieces, 1, f.address_of(take), work))
    return f


def _define_take(module: ir.Module) -> Function:
    f = Function(module, "take", 3)
    first, last, work = f.args
    units, pieces = work[_Work.UNITS], work[_Work.PIECES]

    def attempt(piece: Word) -> None:
        with f.when(work.atomic_load(piece + _Work.TAKEN).equals(0)):
            with f.when(work.atomic("xchg", piece + _Work.TAKEN, 1).equals(0)):
                begin, end = (units * boundary // pieces for boundary in (piece, piece + 1))
                f.call(work[_Work.FUNCTION], begin, end, work[_Work.CONTEXT])

    with f.count(first, last) as piece:
        attempt(piece)
    with f.count(0, pieces) as back:
        attempt((first + pieces - 1 - back) % pieces)
    f.leave()
    return f
