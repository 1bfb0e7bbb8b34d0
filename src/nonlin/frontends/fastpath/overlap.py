"""A quick proof that a destination may be written. `layout.check_destination` decides the rest."""

from llvmlite import ir

from nonlin.backends.loops import LoopsField, OperandField, operand_of
from nonlin.native.builder import Function, Word


def define_is_safe(module: ir.Module) -> Function:
    """is_safe(loops): the last operand overlaps nothing but the very same view of an input."""
    f = Function(module, "is_safe", 1)
    (loops,) = f.args
    shape, depth = loops.slot(LoopsField.SHAPE), loops[LoopsField.DEPTH]
    inputs = loops[LoopsField.OPERANDS] - 1
    out = operand_of(loops, inputs)

    def stride(operand: Word, axis: Word) -> Word:
        return operand[axis + OperandField.STRIDES]

    def span(operand: Word) -> tuple[Word, Word]:
        start = f.variable(operand[OperandField.ADDRESS])
        end = f.variable(start + operand[OperandField.SIZE])
        with f.count(0, depth) as axis:
            extent = stride(operand, axis) * (shape[axis] - 1)
            start.set(start + f.minimum(extent, 0))
            end.set(end + extent - f.minimum(extent, 0))
        return start, end

    reach = f.variable(out[OperandField.SIZE])
    with f.count(0, depth) as axis:
        f.leave_if(f.magnitude(stride(out, axis)) < reach)
        reach.set(reach + f.magnitude(stride(out, axis)) * (shape[axis] - 1))
    start, end = span(out)
    with f.count(0, inputs) as index:
        other = operand_of(loops, index)
        is_same = f.variable(other[OperandField.ADDRESS].equals(out[OperandField.ADDRESS]))
        is_same.set(is_same & other[OperandField.SIZE].equals(out[OperandField.SIZE]))
        with f.count(0, depth) as axis:
            is_same.set(is_same & stride(other, axis).equals(stride(out, axis)))
        low, high = span(other)
        f.leave_if(is_same.equals(0) & (low < end) & (start < high))
    f.leave(1)
    return f
