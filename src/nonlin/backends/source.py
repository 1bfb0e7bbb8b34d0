"""A formula's kernel as text, for those who will compile and launch it themselves."""

from __future__ import annotations

from nonlin.backends.cpu import Cpu
from nonlin.backends.cuda import Cuda
from nonlin.backends.metal import Metal
from nonlin.backends.protocol import Backend
from nonlin.dtypes import DType
from nonlin.ir.formula import Formula

TARGETS: dict[str, type[Backend]] = {"cuda": Cuda, "metal": Metal, "llvm": Cpu}


def kernel_source(formula: Formula, target: str, dtype: DType, *, backward: bool) -> str:
    """Backward takes the inputs and then the grad_output, and writes a gradient per input."""
    if target not in TARGETS:
        raise ValueError(f"unknown target {target!r}; choose from {', '.join(TARGETS)}")
    if backward:
        formula = formula.vjp(tuple(range(formula.arity)))
    program = formula.program(dtype, (dtype,) * formula.arity, (dtype,) * len(formula.outputs))
    return TARGETS[target].source(program)
