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
from nonlin.backends.cpu.runtime.job import UNIT, Field, FrameField, OperandField
from nonlin.backends.cpu.runtime.staging import TILE, advance, define_move, locate
from nonlin.backends.native.builder import WORD, Function, Word
from nonlin.backends.native.target import Target

BLOCK = 512  # elements in a buffer
TILE_WIDTH = BLOCK // TILE  # the longest rows of which a buffer holds enough to transpose
CACHE_LINE = 64
_PREFETCHED = 1024  # bytes at the start of a row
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
    index = f.stack(depth)
    addresses, steps, ends = (f.stack(operands) for _ in range(3))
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

    def whole_rows() -> Word:
        """Run the loop on each row that lies ahead in this plane, and give the elements done."""
        rows, length = f.minimum(shape[1] - index[1], (end - position) // shape[0]), shape[0]
        body = length & -STEP
        with f.count(0, operands) as operand:
            strides, size = (
                record(operand).slot(OperandField.STRIDES),
                record(operand)[OperandField.SIZE],
            )
            start = locate(f, bases[operand], strides, index, depth)
            addresses[operand] = f.choose(size, start, start + position // 8)
            steps[operand] = f.choose(size, strides[1], length // 8)
        with f.count(0, rows):
            # The processor's own prefetcher loses track at each gap between rows.
            with f.count(0, inputs) as operand:
                start = addresses[operand] + steps[operand] * 2
                head = f.minimum(record(operand)[OperandField.SIZE] * length, _PREFETCHED)
                with f.count(0, head // CACHE_LINE) as line:
                    _prefetch(f, start + line * CACHE_LINE)
            f.call(job[Field.LOOP], body, addresses, record(operands))
            with f.when(body < length):
                with f.count(0, operands) as operand:
                    last_step = record(operand)[OperandField.SIZE] * (length - STEP)
                    ends[operand] = addresses[operand] + last_step
                f.call(job[Field.LOOP], STEP, ends, record(operands))
            with f.count(0, operands) as operand:
                addresses[operand] = addresses[operand] + steps[operand]
        return rows * length

    def stretch() -> Word:
        """Run the loop once, on part of a row or pieces of several, and give the elements done."""
        run = f.minimum(shape[0] - index[0], end - position)
        in_row = (run >= STEP) & long_rows
        along = f.choose(job[Field.STAGED], f.minimum(run, BLOCK), run) & -STEP
        # A mask needs every stretch to start on a byte, so there the seam goes on to a full step.
        seam = f.choose(job[Field.MASKED], STEP, run)
        count = f.choose(in_row, along, f.minimum(end - position, f.choose(long_rows, seam, BLOCK)))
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
        with f.count(inputs, operands) as operand:
            with f.when(addresses[operand].equals(buffer(operand))):
                transfer(operand, count, outward=True)
        return count

    # A row's last step may go back over elements already done, unless that would reread an output.
    may_repeat = f.variable(job[Field.MASKED].equals(0))
    with f.count(0, inputs) as source, f.count(inputs, operands) as result:
        may_repeat.set(may_repeat & bases[source].differs(bases[result]))
    long_rows = shape[0] >= f.choose(job[Field.STAGED], TILE_WIDTH + 1, STEP)
    by_rows = long_rows & job[Field.STAGED].equals(0) & ((shape[0] % STEP).equals(0) | may_repeat)

    with f.count(0, depth) as axis:
        index[axis] = 0
    advance(f, index, shape, position)
    with _default_float_mode(f, target), f.repeat(lambda: position < end):
        done = f.variable(0)
        with f.when(by_rows & index[0].equals(0) & (shape[0] <= end - position)):
            done.set(whole_rows())
        with f.when(done.equals(0)):
            done.set(stretch())
        position.set(position + done)
        advance(f, index, shape, done)
    f.leave()
    return f


def _prefetch(f: Function, address: Word) -> None:
    options = map(ir.IntType(32), (0, 3, 1))  # for reading, into every cache, as data
    f.intrinsic("llvm.prefetch.p0", ir.VoidType(), address.pointer(_BYTE), *options)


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
