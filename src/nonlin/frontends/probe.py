"""The probe of a GPU at its first use: it must match the CPU before it is trusted."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from nonlin import ops
from nonlin.dtypes import BFLOAT16, FLOAT16, FLOAT32
from nonlin.frontends import ndarrays
from nonlin.frontends.ndarrays import TO_NUMPY
from nonlin.frontends.task import Task
from nonlin.ir.formula import Formula
from nonlin.ir.graph import inputs, node
from nonlin.ir.value import Value, apply
from nonlin.utils.errors import KernelError

# Copies the arrays to the device, keeps the given columns there, and brings back the outputs.
Run = Callable[[Task, Sequence[np.ndarray], slice], Sequence[np.ndarray]]

DTYPES = (FLOAT32, FLOAT16, BFLOAT16)
_SHAPE = (3, 1701)  # wide accesses, a tail, and rows of every alignment
_COLUMNS = {"contiguous": slice(None), "strided": slice(1, None)}


def find_fault(run: Run) -> str | None:
    """What the device got wrong, if anything."""
    task, arrays = _task(), _arrays()
    for kernel, columns in _COLUMNS.items():
        given = [array[:, columns] for array in arrays]
        try:
            results = run(task, arrays, columns)
        except KernelError as error:
            return str(error)
        for got, right in zip(results, ndarrays.run(task, given), strict=True):
            bits = f"u{right.itemsize}"
            wrong = (got.view(bits) != right.view(bits)) & ~(np.isnan(got) & np.isnan(right))
            if wrong.any():
                return (
                    f"{wrong.sum()} of {wrong.size} {right.dtype} results of the {kernel} kernel "
                    f"differ from the CPU's, the first being {float(got[wrong][0])!r} for "
                    f"{float(right[wrong][0])!r}"
                )
    return None


def warn_of(fault: str, device: str, library: str) -> None:
    warnings.warn(
        f"nonlin's kernels failed their check on {device}: {fault}. Activations there will "
        f"fall back to {library} operations, which are slower and may differ in the last bits.",
        RuntimeWarning,
        stacklevel=2,
    )


def _task() -> Task:
    """One kernel that shows fusing, approximate division, dropped NaNs and wrong rounding."""
    x, y, z = map(Value, inputs(3))
    scale = Value(node("parameter", attr=0))
    near = ops.where(abs(x) < 2, apply("recip", x + 3), ops.exp(x))
    outputs = [
        ops.where(z > 0, near, (x * y + z) / ops.sqrt(abs(x) + scale)),
        ops.maximum(x * scale, y),
        ops.where(z > 0, x * y, x),
    ]
    formula = Formula("probe", 3, [output.node for output in outputs], ["scale"])
    return Task(formula, (0.3,), FLOAT32, DTYPES)


def _arrays() -> list[np.ndarray]:
    # No subnormal float32 arises from these, since Metal may flush it.
    values = np.random.default_rng(0).normal(0, 3, (len(DTYPES), *_SHAPE))
    specials = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1 + 2.0**-8]
    for index, plane in enumerate(values):
        plane[index, 1 : 1 + len(specials)] = specials
    return [plane.astype(TO_NUMPY[dtype]) for plane, dtype in zip(values, DTYPES, strict=True)]
