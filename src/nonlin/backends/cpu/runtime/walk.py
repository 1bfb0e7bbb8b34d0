"""Native code that takes a vector loop through any layout.

The loop sees only whole, contiguous steps. An operand that is contiguous for a stretch is passed
where it lies, and anything else (strides, the seam between rows, the tail) goes through a small
buffer. So one expression computes every element.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from nonlin.backends.cpu.loop import STEP
from nonlin.backends.cpu.runtime.job import UNIT, FrameField, JobField
from nonlin.backends.cpu.runtime.staging import TILE, advance, define_move, locate
from nonlin.backends.loops import LoopsField, OperandField, operand_of
from nonlin.native.builder import WORD, Function, Word
from nonlin.native.target import Target

BLOCK = 512  # elements in a buffer
TILE_WIDTH = BLOCK // TILE  # the longest rows of which a buffer holds enough to transpose
CACHE_LINE = 64
_PREFETCHED = 1024  # bytes at the start of a row
ENDLESS = 1 << 61
_BYTE = ir.IntType(8)


def define_walk(module: ir.Module, target: Target) -> Function:
    """walk(first unit, end unit, frame)."""
    move = define_move(module)
    f = Function(module, "walk", 3)
    first, last, frame = f.args
    job, loops, arguments = (frame[FrameField[name]] for name in ("JOB", "LOOPS", "ARGUMENTS"))
    inputs, operands = job[JobField.INPUTS], loops[LoopsField.OPERANDS]
    shape, depth = loops.slot(LoopsField.SHAPE), loops[LoopsField.DEPTH]
    position, end = f.variable(first * UNIT), f.minimum(last * UNIT, loops[LoopsField.COUNT])
    index = f.stack(depth + 1)
    addresses, steps, ends, repeated = (f.stack(operands) for _ in range(4))
    buffers = (f.stack(operands * BLOCK + 8) + 63) & -64

    def record(operand: Word) -> Word:
        return operand_of(loops, operand)

    def base(operand: Word) -> Word:
        return record(operand)[OperandField.ADDRESS]

    # Whether some operand's innermost stride is not its element size, and whether one is a mask.
    staged, masked = f.variable(0), f.variable(0)
    with f.count(0, operands) as operand:
        size = record(operand)[OperandField.SIZE]
        staged.set(staged | record(operand)[OperandField.STRIDES].differs(size))
        masked.set(masked | size.equals(0))
        repeated[operand] = 0

    def buffer(operand: Word) -> Word:
        return buffers.slot(operand * BLOCK)

    def transfer(operand: Word, count: Word, *, outward: bool) -> None:
        size = record(operand)[OperandField.SIZE]
        with f.when(size):
            f.call(move, buffer(operand), record(operand), shape, depth, index, count, int(outward))
        with f.when(size.equals(0)):
            pair = base(operand) + position // 8, buffer(operand)
            _copy_bits(f, *(pair if outward else pair[::-1]), count)

    def stage(operand: Word, count: Word, is_one_value: Word) -> None:
        """Fill an input's buffer, unless it is still full of that broadcast element."""
        strides = record(operand).slot(OperandField.STRIDES)
        element = f.choose(is_one_value, locate(f, base(operand), strides, index, depth), 0)
        with f.when(element.equals(0) | element.differs(repeated[operand])):
            transfer(operand, count, outward=False)
            repeated[operand] = f.choose(count.equals(BLOCK), element, 0)

    def whole_rows() -> Word:
        """Run the loop on each row that lies ahead in this plane, and give the elements done."""
        rows, length = f.minimum(shape[1] - index[1], (end - position) // shape[0]), shape[0]
        body = length & -STEP
        with f.count(0, operands) as operand:
            strides = record(operand).slot(OperandField.STRIDES)
            size = record(operand)[OperandField.SIZE]
            start = locate(f, base(operand), strides, index, depth)
            addresses[operand] = f.choose(size, start, start + position // 8)
            steps[operand] = f.choose(size, strides[1], length // 8)
        with f.count(0, rows):
            # The processor's own prefetcher loses track at each gap between rows.
            with f.count(0, inputs) as operand:
                start = addresses[operand] + steps[operand] * 2
                row = record(operand)[OperandField.SIZE] * length
                has_gaps = steps[operand].differs(row) & steps[operand].differs(0)
                head = f.choose(has_gaps, f.minimum(row, _PREFETCHED), 0)
                with f.count(0, head // CACHE_LINE) as line:
                    _prefetch(f, start + line * CACHE_LINE)
            f.call(job[JobField.LOOP], body, addresses, arguments)
            with f.when(body < length):
                with f.count(0, operands) as operand:
                    last_step = record(operand)[OperandField.SIZE] * (length - STEP)
                    ends[operand] = addresses[operand] + last_step
                f.call(job[JobField.LOOP], STEP, ends, arguments)
            with f.count(0, operands) as operand:
                addresses[operand] = addresses[operand] + steps[operand]
        return rows * length

    def stretch() -> Word:
        """Run the loop once, on part of a row or pieces of several, and give the elements done."""
        run = f.minimum(shape[0] - index[0], end - position)
        in_row = (run >= STEP) & long_rows
        along = f.choose(staged, f.minimum(run, BLOCK), run) & -STEP
        # A mask needs every stretch to start on a byte, so there the seam goes on to a full step.
        seam = f.choose(masked, STEP, run)
        count = f.choose(in_row, along, f.minimum(end - position, f.choose(long_rows, seam, BLOCK)))
        whole = (count % STEP).equals(0)
        with f.count(0, operands) as operand:
            fields = record(operand)
            size, strides = fields[OperandField.SIZE], fields.slot(OperandField.STRIDES)
            dense = fields[OperandField.DENSE] & whole
            addresses[operand] = base(operand) + f.choose(size, position * size, position // 8)
            with f.when(dense.equals(0)):
                direct = in_row & strides[0].equals(size)
                with f.when(direct):
                    addresses[operand] = locate(f, base(operand), strides, index, depth)
                with f.when(direct.equals(0)):
                    addresses[operand] = buffer(operand)
                    with f.when(operand < inputs):
                        stage(operand, count, in_row & size.differs(0) & strides[0].equals(0))
        f.call(job[JobField.LOOP], count, addresses, arguments)
        with f.count(inputs, operands) as operand:
            with f.when(addresses[operand].equals(buffer(operand))):
                transfer(operand, count, outward=True)
        return count

    # A row's last step may go back over elements already done, unless that would reread an output.
    may_repeat = f.variable(masked.equals(0))
    with f.count(0, inputs) as source, f.count(inputs, operands) as result:
        may_repeat.set(may_repeat & base(source).differs(base(result)))
    long_rows = shape[0] >= f.choose(staged, 2 * BLOCK, STEP)
    by_rows = long_rows & staged.equals(0) & ((shape[0] % STEP).equals(0) | may_repeat)

    f.clear(index, depth)
    advance(f, index, shape, position)
    with default_float_mode(f, target), f.repeat(lambda: position < end):
        done = f.variable(0)
        with f.when(by_rows & index[0].equals(0) & (shape[0] <= end - position)):
            done.set(whole_rows())
        with f.when(done.equals(0)):
            done.set(stretch())
        position.set(position + done)
        advance(f, index, shape, done)
    f.leave()
    return f


def prepare_loops(f: Function, loops: Word) -> None:
    """Make loops ready for `walk`. The outermost is left open, since the count ends the walk."""
    shape = loops.slot(LoopsField.SHAPE)
    with f.when((loops[LoopsField.DEPTH] > 1) & (shape[0] % TILE_WIDTH).equals(0)):
        _cut_rows(f, loops)
    shape[loops[LoopsField.DEPTH] - 1] = ENDLESS


def _cut_rows(f: Function, loops: Word) -> None:
    """Cut long rows short if an operand lies across them, so that its cache lines are used up."""
    shape, depth = loops.slot(LoopsField.SHAPE), loops[LoopsField.DEPTH]
    across, may_cut = f.variable(0), f.variable(shape[0] > TILE_WIDTH)
    with f.count(0, loops[LoopsField.OPERANDS]) as index:
        operand = operand_of(loops, index)
        size, strides = operand[OperandField.SIZE], operand.slot(OperandField.STRIDES)
        may_cut.set(may_cut & size.differs(0))  # a mask's bits fix the order
        with f.when(f.magnitude(strides[0]) >= CACHE_LINE), f.count(1, depth) as axis:
            across.set(f.choose(across.equals(0) & strides[axis].equals(size), axis, across))

    def rearrange(values: Word, outer: Word) -> None:
        """(row, ..., across, ...) becomes (piece of a row, across, pieces, ...)."""
        crossing = values[across]
        with f.count(0, depth - 1) as step:
            last = depth - step
            values[last] = values[f.choose(last > across + 1, last - 1, last - 2)]
        values[1], values[2] = crossing, outer

    with f.when(may_cut & across.differs(0)):
        rearrange(shape, shape[0] // TILE_WIDTH)
        shape[0] = TILE_WIDTH
        with f.count(0, loops[LoopsField.OPERANDS]) as index:
            strides = operand_of(loops, index).slot(OperandField.STRIDES)
            rearrange(strides, strides[0] * TILE_WIDTH)
            operand_of(loops, index)[OperandField.DENSE] = 0
        loops[LoopsField.DEPTH] = depth + 1


def _prefetch(f: Function, address: Word) -> None:
    options = map(ir.IntType(32), (0, 3, 1))  # for reading, into every cache, as data
    f.intrinsic("llvm.prefetch.p0", ir.VoidType(), address.pointer(_BYTE), *options)


def _copy_bits(f: Function, to: Word, source: Word, count: Word) -> None:
    """Copy the end of a mask, clearing the bits past the last element."""
    with f.count(0, (count + 7) // 8) as byte:
        kept = (f.constant(1) << f.minimum(count - byte * 8, 8)) - 1
        value = f.builder.load((source + byte).pointer(_BYTE))
        value = f.builder.and_(value, f.builder.trunc(kept.value, _BYTE))
        f.builder.store(value, (to + byte).pointer(_BYTE))


@contextmanager
def default_float_mode(f: Function, target: Target) -> Iterator[None]:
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
