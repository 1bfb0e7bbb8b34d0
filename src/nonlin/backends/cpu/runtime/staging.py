"""Native code that copies a stretch of a strided operand to or from a contiguous buffer."""

from __future__ import annotations

from llvmlite import ir

from nonlin.backends.native.builder import Function, Word
from nonlin.backends.native.loops import OperandField

_CHUNK = 32  # bytes moved at a time
TILE = 8  # rows and columns transposed at a time


def locate(f: Function, base: Word, strides: Word, index: Word, depth: Word) -> Word:
    """The address of the element at a loop index."""
    address = f.variable(base)
    with f.count(0, depth) as axis:
        address.set(address + index[axis] * strides[axis])
    return address


def advance(f: Function, index: Word, shape: Word, elements: Word) -> None:
    """Move a loop index on. The outermost extent is endless, which stops the carry."""
    index[0] = index[0] + elements
    axis = f.variable(0)
    with f.repeat(lambda: index[axis] >= shape[axis]):
        carry = f.variable(1)
        with f.when(index[axis] >= shape[axis] * 2):
            carry.set(index[axis] // shape[axis])
        index[axis] = index[axis] - carry * shape[axis]
        axis.set(axis + 1)
        index[axis] = index[axis] + carry


def define_move(module: ir.Module) -> Function:
    """move(buffer, operand, shape, depth, start index, count, outward)."""
    copy, transpose = _define_copy(module), _define_transpose(module)
    f = Function(module, "move", 7)
    buffer, operand, shape, depth, start, count, outward = f.args
    size, strides = operand[OperandField.SIZE], operand.slot(OperandField.STRIDES)
    base, index = operand[OperandField.ADDRESS], f.stack(depth + 1)
    with f.count(0, depth) as axis:
        index[axis] = start[axis]
    done = f.variable(0)
    with f.repeat(lambda: done < count):
        run = f.variable(f.minimum(shape[0] - index[0], count - done))
        memory, staged = locate(f, base, strides, index, depth), buffer + done * size
        to = f.choose(outward, memory, staged), f.choose(outward, strides[0], size)
        source = f.choose(outward, staged, memory), f.choose(outward, size, strides[0])
        is_tile = f.variable(0)
        with f.when(run.equals(shape[0]) & outward.equals(0) & (run % TILE).equals(0)):
            fits = (index[1] + TILE <= shape[1]) & (run * TILE <= count - done)
            is_tile.set(fits & strides[1].equals(size) & strides[0].differs(size))
        with f.when(is_tile):
            f.call(transpose, staged, memory, strides[0], run, size)
            run.set(run * TILE)
        with f.when(is_tile.equals(0)):
            f.call(copy, *to, *source, run, size)
        done.set(done + run)
        advance(f, index, shape, run)
    f.leave()
    return f


def _define_transpose(module: ir.Module) -> Function:
    """transpose(to, source, its stride, columns, element size) makes rows of TILE-deep columns."""
    f = Function(module, "transpose", 5)
    to, source, stride, columns, element_size = f.args
    picks = [[k // 2 + half + k % 2 * TILE for k in range(TILE)] for half in (0, TILE // 2)]
    low, high = map(ir.VectorType(ir.IntType(32), TILE), picks)
    for size in (1, 2, 4, 8):
        line = ir.VectorType(ir.IntType(8 * size), TILE)
        with f.when(element_size.equals(size)), f.count(0, columns // TILE) as tile:
            starts = [source + (tile * TILE + k) * stride for k in range(TILE)]
            lines = [f.builder.load(each.pointer(line), align=1) for each in starts]
            for _ in range(3):  # interleaving the two halves three times transposes 8 by 8
                pairs = zip(lines[: TILE // 2], lines[TILE // 2 :], strict=True)
                lines = [f.builder.shuffle_vector(*p, each) for p in pairs for each in (low, high)]
            for row, values in enumerate(lines):
                start = to + (columns * row + tile * TILE) * size
                f.builder.store(values, start.pointer(line), align=1)
    f.leave()
    return f


def _define_copy(module: ir.Module) -> Function:
    """copy(to, its stride, source, its stride, count, element size), touching no other byte."""
    f = Function(module, "copy", 6)
    for size in (1, 2, 4, 8):
        with f.when(f.args[5].equals(size)):
            _copy_elements(f, size)
    f.leave()
    return f


def _copy_elements(f: Function, size: int) -> None:
    to, to_stride, source, stride, count, _ = f.args
    element, lanes = ir.IntType(8 * size), _CHUNK // size
    done = f.variable(0)

    def load(kind: ir.Type) -> ir.Value:
        return f.builder.load((source + done * stride).pointer(kind), align=1)

    def store(value: ir.Value) -> None:
        f.builder.store(value, (to + done * to_stride).pointer(value.type), align=1)

    # Broadcast, contiguous and every second element, each as one load and a shuffle. The last
    # reads one element past those that it keeps, so it stops short of the end.
    for step, spare in ((0, 0), (1, 0), (2, 1)):
        with f.when(to_stride.equals(size) & stride.equals(step * size)):
            with f.repeat(lambda spare=spare: done + (lanes + spare) <= count):  # type: ignore[misc]
                loaded = load(ir.VectorType(element, max(1, step * lanes)))
                picks = ir.VectorType(ir.IntType(32), lanes)([step * i for i in range(lanes)])
                store(f.builder.shuffle_vector(loaded, loaded, picks))
                done.set(done + lanes)
    with f.repeat(lambda: done < count):
        store(load(element))
        done.set(done + 1)
