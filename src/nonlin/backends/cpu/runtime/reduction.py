"""Native code that takes a summing loop through its steps, a block of sums at a time."""

from enum import IntEnum

from llvmlite import ir

from nonlin.backends.cpu.loop import STEP
from nonlin.backends.cpu.runtime.job import UNIT, FrameField, JobField
from nonlin.backends.cpu.runtime.staging import advance, define_move, locate
from nonlin.backends.cpu.runtime.walk import ENDLESS, default_float_mode
from nonlin.backends.loops import LoopsField, OperandField, operand_of
from nonlin.native.builder import Function, Word
from nonlin.native.target import Target

_BLOCK = UNIT  # a page of float32, which is as far as the processor's prefetcher runs
_SPACING = _BLOCK + 40  # words. Buffers a whole number of pages apart would fight for the cache.
_BYTE = ir.IntType(8)
_Access = IntEnum("_Access", "IN_PLACE STAGED STAGED_ONCE SUMMED BITS")  # to an operand


def define_sum_walk(module: ir.Module, target: Target) -> Function:
    """sum_walk(first unit, end unit, frame)."""
    move = define_move(module)
    f = Function(module, "sum_walk", 3)
    first, last, frame = f.args
    job, loops, arguments = (frame[FrameField[name]] for name in ("JOB", "LOOPS", "ARGUMENTS"))
    inputs, operands = job[JobField.INPUTS], loops[LoopsField.OPERANDS]
    reduced_depth = loops[LoopsField.SHAPE]
    depth = loops[LoopsField.DEPTH] - reduced_depth - 1
    reduced_shape = _open_ended(f, loops, 1, reduced_depth)
    shape = _open_ended(f, loops, reduced_depth + 1, depth - 1)
    index, step = f.clear(f.stack(depth + 1), depth + 1), f.stack(reduced_depth + 1)
    position, end = f.variable(first * UNIT), f.minimum(last * UNIT, loops[LoopsField.COUNT])
    addresses, starts, ways = (f.stack(operands) for _ in range(3))
    # A sum takes two floats for each element.
    buffers = (f.stack((operands * 2 - inputs) * _SPACING + 8) + 63) & -64
    record = f.stack(depth + (OperandField.STRIDES + 1))

    def buffer(operand: Word) -> Word:
        return buffers.slot(f.choose(operand < inputs, operand, operand * 2 - inputs) * _SPACING)

    def size(operand: Word) -> Word:
        return operand_of(loops, operand)[OperandField.SIZE]

    def strides(operand: Word) -> Word:
        """Of the reduction axes. The operand's start comes before, and the parallel axes after."""
        return operand_of(loops, operand).slot(OperandField.STRIDES + 1)

    def parallel(operand: Word) -> Word:
        return strides(operand).slot(reduced_depth)

    def shifted(operand: Word, start: Word) -> Word:
        return locate(f, start + strides(operand)[-1], strides(operand), step, reduced_depth)

    def base(operand: Word) -> Word:
        return operand_of(loops, operand)[OperandField.ADDRESS]

    def transfer(operand: Word, count: Word) -> None:
        record[OperandField.ADDRESS] = shifted(operand, base(operand))
        record[OperandField.SIZE] = size(operand)
        with f.count(0, depth) as axis:
            record[axis + OperandField.STRIDES] = parallel(operand)[axis]
        f.call(move, buffer(operand), record, shape, depth, index, count, operand >= inputs)

    def choose_ways(in_row: Word) -> None:
        with f.count(0, operands) as operand:
            moves = f.variable(operand >= inputs)
            with f.count(0, reduced_depth) as axis:
                moves.set(moves | strides(operand)[axis].differs(0))
            is_direct = in_row & parallel(operand)[0].equals(size(operand))
            way = f.choose(
                is_direct, _Access.IN_PLACE, f.choose(moves, _Access.STAGED, _Access.STAGED_ONCE)
            )
            is_marked = job[JobField.MARKS][operand]
            ways[operand] = f.choose(
                is_marked, f.choose(operand < inputs, _Access.BITS, _Access.SUMMED), way
            )
            starts[operand] = locate(f, base(operand), parallel(operand), index, depth)
            addresses[operand] = buffer(operand)

    def reach_bits(operand: Word, count: Word, in_row: Word) -> None:
        start = shifted(operand, starts[operand] - base(operand))
        is_direct = in_row & parallel(operand)[0].equals(1) & (start & 7).equals(0)
        addresses[operand] = f.choose(is_direct, base(operand) + (start >> 3), buffer(operand))
        with f.when(is_direct.equals(0)):
            origin = shifted(operand, f.constant(0))
            f.call(
                gather,
                buffer(operand),
                base(operand),
                origin,
                parallel(operand),
                shape,
                depth,
                index,
                count,
            )

    def take_step(count: Word, in_row: Word, is_first: Word) -> None:
        with f.count(0, operands) as operand:
            way = ways[operand]
            with f.when(way.equals(_Access.IN_PLACE)):
                addresses[operand] = shifted(operand, starts[operand])
            with f.when(
                (way.equals(_Access.STAGED) | (way.equals(_Access.STAGED_ONCE) & is_first))
                & (operand < inputs)
            ):
                transfer(operand, count)
            with f.when(way.equals(_Access.BITS)):
                reach_bits(operand, count, in_row)
            with (
                f.when(way.equals(_Access.SUMMED) & is_first),
                f.count(0, ((count + STEP - 1) & -STEP) * 2) as word,
            ):
                buffer(operand)[word] = 0
        f.call(job[JobField.LOOP], count, addresses, arguments)
        store(_Access.STAGED, count)

    def store(way: int, count: Word) -> None:
        with f.count(inputs, operands) as operand, f.when(ways[operand].equals(way)):
            transfer(operand, count)

    gather = _define_gather(module)
    advance(f, index, shape, position)
    with default_float_mode(f, target), f.repeat(lambda: position < end):
        run = f.minimum(shape[0] - index[0], end - position)
        in_row = run >= STEP
        seam = f.choose(shape[0] >= STEP, run, f.minimum(end - position, _BLOCK))
        count = f.choose(in_row, f.minimum(run, _BLOCK) & -STEP, seam)
        choose_ways(in_row)
        f.clear(step, reduced_depth + 1)
        with f.count(0, loops[LoopsField.STEPS]) as taken:
            take_step(count, in_row, taken.equals(0))
            advance(f, step, reduced_shape, f.constant(1))
        f.call(job[JobField.FINISH], count, addresses, arguments)
        store(_Access.SUMMED, count)
        position.set(position + count)
        advance(f, index, shape, count)
    f.leave()
    return f


def _open_ended(f: Function, loops: Word, first: Word | int, count: Word) -> Word:
    """A copy of some extents, and then one that stops a carry."""
    shape = f.stack(count + 2)
    with f.count(0, count) as axis:
        shape[axis] = loops[axis + first + LoopsField.SHAPE]
    shape[count] = ENDLESS
    return shape


def _define_gather(module: ir.Module) -> Function:
    """gather(buffer, mask, first bit, strides, shape, depth, start index, count) packs bits."""
    f = Function(module, "gather", 8)
    buffer, mask, origin, strides, shape, depth, start, count = f.args
    index, done = f.stack(depth + 1), f.variable(0)
    with f.count(0, depth) as axis:
        index[axis] = start[axis]
    f.clear(buffer, (count + 63) >> 6)
    with f.repeat(lambda: done < count):
        run = f.minimum(shape[0] - index[0], count - done)
        row = locate(f, origin, strides, index, depth)
        with f.count(0, run) as column:
            at, to = row + column * strides[0], done + column
            byte = Word(
                f, f.builder.zext(f.builder.load((mask + (at >> 3)).pointer(_BYTE)), at.value.type)
            )
            buffer[to >> 6] = buffer[to >> 6] | ((byte >> (at & 7)) & 1) << (to & 63)
        done.set(done + run)
        advance(f, index, shape, run)
    f.leave()
    return f
