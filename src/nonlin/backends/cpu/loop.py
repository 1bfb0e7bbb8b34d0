"""A program as one LLVM vector loop over contiguous memory. Tails and strides are not its job."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nonlin.backends.cpu.vectors import ELEMENTS, Vector, VectorWriter
from nonlin.backends.native.target import Target
from nonlin.dtypes import BFLOAT16, MASK, DType
from nonlin.ir.graph import Node
from nonlin.ir.lower import Program

STEP = 64  # a loop may touch elements up to the next multiple of this

_BINARY = {
    "add": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    "div": "fdiv",
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
    "and": "and",
    "or": "or",
    "shl": "shl",
    "shr": "lshr",
    "iadd": "add",
    "iand": "and",
    "ior": "or",
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "fma": "fma"}


def emit_loop(program: Program, target: Target) -> str:
    """The LLVM module of a program."""
    compute, real = program.compute, ELEMENTS[program.compute]
    narrow_inputs = set(program.input_dtypes) <= {BFLOAT16, MASK}
    writer = VectorWriter(target, _lanes(program, target), nans_fit_bfloat16=narrow_inputs)
    values: dict[Node, Vector] = {}
    for each in program.nodes:
        if each.op == "uniform":
            address = writer.scalar(f"getelementptr {real}, ptr %arguments, i64 {each.attr}")
            values[each] = writer.splat(real, writer.scalar(f"load {real}, ptr {address}, align 1"))

    def body(addresses: list[str]) -> None:
        for each in program.nodes:
            if each.op in ("input", "flag"):
                dtype = program.input_dtypes[each.attr]
                values[each] = writer.load(addresses[each.attr], dtype, compute)
            elif each not in values:
                values[each] = _operation(writer, compute, each, [values[a] for a in each.args])
        outputs = addresses[len(program.input_dtypes) :]
        for address, result, dtype in zip(
            outputs, program.results, program.output_dtypes, strict=True
        ):
            writer.store(address, values[result], dtype)

    header = (
        f"; {ascii(program.name)[1:-1]} for {target.instruction_set}.\n"
        f"; count:     elements, a positive multiple of {STEP}\n"
        f"; operands:  contiguous inputs {list(program.input_dtypes)}, "
        f"then outputs {list(program.output_dtypes)}\n"
        f"; arguments: {compute} values [{', '.join(program.describe_uniforms())}]\n"
    )
    return header + wrap_loop(writer, [*program.input_dtypes, *program.output_dtypes], body)


def wrap_loop(
    writer: VectorWriter, dtypes: Sequence[DType], body: Callable[[list[str]], None]
) -> str:
    """The function `loop`: what `writer` holds so far, then `body` at each operand's address."""
    bases = []
    for index in range(len(dtypes)):
        slot = writer.scalar(f"getelementptr ptr, ptr %operands, i64 {index}")
        bases.append(writer.scalar(f"load ptr, ptr {slot}"))
    writer.lines += ["  br label %body", "body:", "  %step = phi i64 [0, %entry], [%next, %body]"]
    body(
        [
            writer.scalar(
                f"getelementptr [{writer.lanes * dtype.bits // 8} x i8], ptr {base}, i64 %step"
            )
            for base, dtype in zip(bases, dtypes, strict=True)
        ]
    )
    return "\n".join(
        [
            "define void @loop(i64 %count, ptr %operands, ptr %arguments) nounwind {",
            "entry:",
            f"  %padded = add i64 %count, {writer.lanes - 1}",
            f"  %steps = lshr i64 %padded, {writer.lanes.bit_length() - 1}",
            *writer.lines,
            "  %next = add nuw i64 %step, 1",
            "  %more = icmp ne i64 %next, %steps",
            "  br i1 %more, label %body, label %done",
            "done:",
            "  ret void",
            "}",
            *sorted(writer.declarations),
            "",
        ]
    )


def _lanes(program: Program, target: Target) -> int:
    # Several registers at a time hide latency; a long program has enough work without that.
    registers = 4 if len(program.nodes) < 200 else 1
    return max(8, registers * target.vector_bits // program.compute.bits)


def _operation(writer: VectorWriter, compute: DType, current: Node, args: list[Vector]) -> Vector:
    real, integer = ELEMENTS[compute], f"i{compute.bits}"
    if current.op in _BINARY:
        return writer.binary(_BINARY[current.op], *args)
    if current.op in _INTRINSICS:
        return writer.call(f"llvm.{_INTRINSICS[current.op]}.v{writer.lanes}f{compute.bits}", *args)
    match current.op:
        case "real" | "integer" | "truth":
            element = {"real": real, "integer": integer, "truth": "i1"}[current.op]
            return writer.constant(element, current.attr)
        case "neg":
            return writer.emit(real, f"fneg {args[0]}")
        case "not":
            return writer.binary("xor", args[0], True)
        case "select":
            return writer.select(*args)
        case "to_bits" | "from_bits":
            return writer.cast("bitcast", args[0], integer if current.op == "to_bits" else real)
        case "round":
            return writer.widen(writer.narrow(args[0], current.attr), current.attr)
    raise NotImplementedError(f"the CPU back end has no {current.op}")
