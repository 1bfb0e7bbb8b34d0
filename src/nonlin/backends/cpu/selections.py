"""A program that only compares and picks 16-bit values, run on their bit patterns.

A register then holds twice as many elements, and nothing is converted.
"""

from nonlin.backends.cpu.storage import StorageWriter
from nonlin.backends.cpu.vectors import Vector
from nonlin.dtypes import FLOAT32, MASK, DType
from nonlin.ir.graph import Kind, Node
from nonlin.ir.lower import Program

_SIZE = 0x7FFF
_COMPARISONS = {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq"}
_WITH_CONSTANT = {"neg": ("xor", ~_SIZE), "abs": ("and", _SIZE), "not": ("xor", True)}
_OPERATIONS = {"input", "flag", "select", "and", "or", *_COMPARISONS, *_WITH_CONSTANT}


def only_selects(program: Program) -> bool:
    dtype, *others = {*program.input_dtypes, *program.output_dtypes} - {MASK}
    if others or dtype.bits != 16 or program.sums is not None or program.compute is not FLOAT32:
        return False
    varying = [node for node in program.nodes if node.varying]
    given = [*program.results, *(arg for node in varying for arg in node.args)]
    fixed = [node for node in given if node.kind is Kind.REAL and not node.varying]
    is_picking = all(node.op in _OPERATIONS for node in varying)
    return is_picking and all(program.is_exact(node, dtype) for node in fixed)


def emit_step(
    writer: StorageWriter, program: Program, fixed: dict[Node, Vector], addresses: list[str]
) -> None:
    """`fixed` has the values that are the same for every element, in the compute type."""
    (dtype,) = {*program.input_dtypes, *program.output_dtypes} - {MASK}
    values = {
        node: writer.narrow(value, dtype, is_exact=True) if node.kind is Kind.REAL else value
        for node, value in fixed.items()
    }
    for current in program.nodes:
        if current.op == "input":
            values[current] = writer.read(addresses[current.attr], "i16")
        elif current.op == "flag":
            values[current] = writer.load_mask(addresses[current.attr], 16)
        elif current.varying:
            values[current] = _operation(
                writer, dtype, current.op, [values[arg] for arg in current.args]
            )
    outputs = addresses[len(program.input_dtypes) :]
    for address, result in zip(outputs, program.results, strict=True):
        if result.kind is Kind.BOOL:
            writer.store(address, values[result], MASK)
        else:
            writer.write(address, values[result])


def _operation(writer: StorageWriter, dtype: DType, op: str, args: list[Vector]) -> Vector:
    if op in _WITH_CONSTANT:
        instruction, constant = _WITH_CONSTANT[op]
        return writer.binary(instruction, args[0], constant)
    if op not in _COMPARISONS:
        return writer.select(*args) if op == "select" else writer.binary(op, *args)
    infinity = _SIZE >> dtype.digits - 1 << dtype.digits - 1
    # As integers, -0 is 0 and the order is the reals'. A NaN is moved where it fails the test.
    ranks = []
    for pattern, nan in zip(args, (_SIZE, -_SIZE), strict=True):
        size = writer.binary("and", pattern, _SIZE)
        below = writer.binary("ashr", pattern, 15)
        rank = writer.binary("sub", writer.binary("xor", size, below), below)
        is_nan = writer.binary("icmp sgt", size, infinity)
        ranks.append(writer.select(is_nan, writer.constant("i16", nan), rank))
    return writer.binary(_COMPARISONS[op], *ranks)
