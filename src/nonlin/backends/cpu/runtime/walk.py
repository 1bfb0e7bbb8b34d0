"""Native code that takes a vector loop through any layout.

The loop sees only whole, contiguous steps. An operand that is contiguous for a stretch is passed
where it lies, and anything else (strides, the seam between rows, the tail) goes through a small
buffer. So one expression computes every element.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from nonlin.backends.cpu.loop import STEP
from nonlin.backends.cpu.runtime.builder import WORD, Function, Word
from nonlin.backends.cpu.runtime.job import UNIT, Field, FrameField, OperandField
from nonlin.backends.cpu.runtime.staging import advance, define_move, locate
from nonlin.backends.cpu.target import Target

BLOCK = 256  # elements in a buffer
_BYTE = ir.IntType(8)


def define_walk(module: ir.Module, target: Target) -> Function:
    """walk(first unit, end unit, frame)."""
    move = define_move(module)
    f = Function(module, "walk", 3)
    first, last, frame = f.args
    job, bases = frame[FrameField.JOB], frame.slot(FrameField.ADDRESSES)
    inputs, operands, depth = job[Field.INPUTS], job[Field.OPERANDS], job[Field.DEPTH]
    shape = job.slot(Field.SHAPE)
    position, end = f.variable(first * UNIT), f.minimum(last * UNIT, frame[FrameField.COUNT])
    index, addresses = f.stack(depth), f.stack(operands)
    buffers = (f.stack(operands * BLOCK + 8) + 63) & -64

    def record(operand: Word) -> Word:
        return shape.slot(depth + operand * (depth + OperandField.STRIDES))

    def buffer(operand: Word) -> Word:
        return buffers.slot(operand * BLOCK)

    def transfer(operand: Word, count: Word, *, outward: bool) -> None:
        size = record(operand)[OperandField.SIZE]
        with f.when(size):
            where = bases[operand], record(operand), shape, depth, index
            f.call(move, buffer(operand), *where, count, int(outward))
        with f.when(size.equals(0)):
            pair = bases[operand] + position // 8, buffer(operand)
            _copy_bits(f, *(pair if outward else pair[::-1]), count)

    with f.count(0, depth) as axis:
        index[axis] = 0
    advance(f, index, shape, position)
    with _default_float_mode(f, target), f.repeat(lambda: position < end):
        run = f.minimum(shape[0] - index[0], end - position)
        in_row = (run >= STEP) & (shape[0] >= 2 * STEP)
        along = f.choose(job[Field.STAGED], f.minimum(run, BLOCK), run) & -STEP
        across = f.minimum(end - position, f.choose(shape[0] >= 2 * STEP, STEP, BLOCK))
        count = f.choose(in_row, along, across)
        whole = (count % STEP).equals(0)
        with f.count(0, operands) as operand:
            fields = record(operand)
            size, strides = fields[OperandField.SIZE], fields.slot(OperandField.STRIDES)
            dense = fields[OperandField.DENSE] & whole
            addresses[operand] = bases[operand] + f.choose(size, position * size, position // 8)
            with f.when(dense.equals(0)):
                direct = in_row & strides[0].equals(size)
                with f.when(direct):
                    addresses[operand] = locate(f, bases[operand], strides, index, depth)
                with f.when(direct.equals(0)):
                    addresses[operand] = buffer(operand)
                    with f.when(operand < inputs):
                        transfer(operand, count, outward=False)
        f.call(job[Field.LOOP], (count + (STEP - 1)) & -STEP, addresses, record(operands))
        with (
            f.count(inputs, operands) as operand,
            f.when(addresses[operand].equals(buffer(operand))),
        ):
            transfer(operand, count, outward=True)
        position.set(position + count)
        advance(f, index, shape, count)
    f.leave()
    return f


def _copy_bits(f: Function, to: Word, source: Word, count: Word) -> None:
    """Copy the end of a mask, clearing the bits past the last element."""
    with f.count(0, (count + 7) // 8) as byte:
        kept = (f.word(WORD(1)) << f.minimum(count - byte * 8, 8)) - 1
        value = f.builder.load((source + byte).pointer(_BYTE))
        value = f.builder.and_(value, f.builder.trunc(kept.value, _BYTE))
        f.builder.store(value, (to + byte).pointer(_BYTE))


@contextmanager
def _default_float_mode(f: Function, target: Target) -> Iterator[None]:
    """Round to nearest and keep subnormals, then put back the thread's own mode and flags."""
    void = ir.VoidType()
    if target.is_x86:
        control = ir.IntType(32)
        saved, default = f.allocate(control), f.allocate(control)
        f.intrinsic("llvm.x86.sse.stmxcsr", void, saved)
        flags = f.builder.and_(f.builder.load(saved), control(0x3F))
        f.builder.store(f.builder.or_(flags, control(0x1F80)), default)
        f.intrinsic("llvm.x86.sse.ldmxcsr", void, default)
        yield
        f.intrinsic("llvm.x86.sse.ldmxcsr", void, saved)
    elif target.is_arm:
        saved = f.intrinsic("llvm.aarch64.get.fpcr", WORD)
        f.intrinsic("llvm.aarch64.set.fpcr", void, WORD(0))
        yield
        f.intrinsic("llvm.aarch64.set.fpcr", void, saved)
    else:
        yield
