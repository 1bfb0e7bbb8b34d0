"""Running kernels on NumPy arrays, whose fields native code reads where they lie."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from nonlin.backends import layout
from nonlin.backends.cpu import Cpu
from nonlin.backends.layout import Ints, View
from nonlin.backends.loops import ViewField
from nonlin.dtypes import BFLOAT16, FLOATS, DType
from nonlin.frontends.fastpath.dispatcher import Entry, Plan, Reader, make_entry
from nonlin.frontends.reduction import summation
from nonlin.frontends.task import Task
from nonlin.native.builder import Function
from nonlin.native.cpython import OBJECT_HEAD, Python, capsule_pointer, forever, type_slot
from nonlin.native.jit import Code, for_the_process

CPU = Cpu()

# Of NumPy's C interface, and the same in versions 1 and 2.
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(OBJECT_HEAD, OBJECT_HEAD + 7)
_DTYPE_CODES = OBJECT_HEAD + 1  # its kind, byte order and type number
_CONTIGUOUS, _WRITEABLE, _KEEP_ORDER = 0x3, 0x400, 2
_NEW_LIKE, _TP_ALLOC = 277, 47
# The scalars that are read where they lie, each with the type of its result.
SCALARS: dict[type, type] = {each: each for each in (np.float16, np.float32, np.float64)}
SCALARS[float] = np.float64


class _NumpyTypes(dict[DType, np.dtype[Any]]):
    def __missing__(self, dtype: DType) -> np.dtype[Any]:
        # ml_dtypes can take longer to load than a kernel takes to compile, so it waits till now.
        kind = importlib.import_module("ml_dtypes").bfloat16 if dtype is BFLOAT16 else dtype.name
        return self.setdefault(dtype, np.dtype(kind))


class _OurTypes(dict[np.dtype[Any], DType]):
    def __missing__(self, dtype: np.dtype[Any]) -> DType:
        return self.setdefault(dtype, FLOATS[dtype.name])


TO_NUMPY = _NumpyTypes()
FROM_NUMPY = _OurTypes()


def evaluate(task: Task, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    return run(task, arrays, None)


def evaluate_summed(task: Task, arrays: Sequence[np.ndarray], shape: Ints) -> Sequence[np.ndarray]:
    models = [arrays[index] for index in task.like]
    if all(each.shape == shape for each in models):
        return evaluate(task, arrays)
    pairs = zip(models, task.output_dtypes, strict=True)
    outputs = [allocate(each.shape, TO_NUMPY[dtype], [*arrays, each]) for each, dtype in pairs]
    if 0 in shape:
        return [np.zeros_like(each) for each in outputs]
    everything = [*arrays, *outputs]
    dtypes = tuple(FROM_NUMPY[each.dtype] for each in everything)
    summation(task, CPU, shape, tuple(map(view_of, everything)), dtypes).run(
        everything, lambda array: array.ctypes.data, lambda n, dtype: np.empty(n, TO_NUMPY[dtype])
    )
    return outputs


def view_of(array: np.ndarray) -> View:
    return View(array.shape, array.strides, array.itemsize)


def run(
    what: Task | Plan, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray] | None
) -> tuple[np.ndarray, ...]:
    """Every array is a plain ndarray in native byte order, and any outputs have been checked."""
    written: tuple[np.ndarray, ...] = _entry()(what, outputs and tuple(outputs), False, *inputs)
    assert written is not None
    return written


def plan(task: Task, arrays: Sequence[np.ndarray]) -> Plan:
    dtypes, first = [FROM_NUMPY[each.dtype] for each in arrays], arrays[0]
    is_model = set(task.output_dtypes) == {dtypes[0]} and first.flags.forc
    launch = CPU.load(task.program(dtypes), task.scalars)
    outputs = partial(_outputs, task.formula.name, task.output_dtypes)
    return Plan.of(launch, dtypes, task.output_dtypes, outputs, 0 if is_model else -1)


def allocate(shape: Ints, dtype: np.dtype[Any], models: Sequence[np.ndarray]) -> np.ndarray:
    """A new array in the memory order of the first model that has its shape."""
    model = next((each for each in models if each.shape == shape), None)
    if model is None or model.flags.c_contiguous:
        return np.empty(shape, dtype)
    order = layout.memory_order(shape, model.strides)
    return np.empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order))


def _outputs(name: str, dtypes: Sequence[DType], *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    shape = layout.broadcast_shape(name, [each.shape for each in arrays])
    return tuple([allocate(shape, TO_NUMPY[dtype], arrays) for dtype in dtypes])


@for_the_process
def _entry() -> Entry:
    return make_entry(readers().arrays, lambda task, out, inplace, *arrays: plan(task, arrays))


class Readers(NamedTuple):
    arrays: Reader
    scalars: Reader


@for_the_process
def readers() -> Readers:
    module = ir.Module("numpy")

    f = Function(module, "read", 3)
    array, view, _ = f.args
    f.leave_if(Python(f).has_type(array, np.ndarray).equals(0))
    rank, flags = array[_RANK] & 0xFFFFFFFF, array[_FLAGS]
    view[ViewField.ADDRESS], view[ViewField.RANK], view[ViewField.SCALE] = array[_DATA], rank, 1
    view[ViewField.SHAPE], view[ViewField.STRIDES] = array[_SHAPE], array[_STRIDES]
    traits = (flags & _CONTIGUOUS).differs(0) << 3 | (flags & _WRITEABLE).differs(0) << 2
    f.leave(array[_DTYPE][_DTYPE_CODES] << 8 | 1 << 4 | traits | rank.equals(0) << 1 | 1)

    f = Function(module, "empty_like", 3)
    f.leave(f.call(_api()[_NEW_LIKE], f.args[0], _KEEP_ORDER, 0, 0))

    f = Function(module, "read_scalar", 3)
    py, (scalar, view, _) = Python(f), f.args
    f.leave_if(py.has_type(scalar, *SCALARS).equals(0))
    view[ViewField.ADDRESS], view[ViewField.RANK] = scalar.slot(OBJECT_HEAD), 0
    f.leave(py.type_of(scalar) << 8 | 1)

    f = Function(module, "new_scalar", 3)
    for given, made in SCALARS.items():
        with f.when(Python(f).has_type(f.args[0], given)):
            f.leave(f.call(type_slot(made, _TP_ALLOC), forever(made), 0))
    f.leave()

    code = Code(str(module), "read", "empty_like", "read_scalar", "new_scalar")
    forever(code)
    return Readers(
        *(Reader(code.addresses[i], ViewField.OWN, code.addresses[i + 1]) for i in (0, 2))
    )


def _api() -> Any:
    """The table through which every extension calls NumPy."""
    core = "numpy._core" if int(np.__version__.partition(".")[0]) >= 2 else "numpy.core"
    return capsule_pointer(importlib.import_module(f"{core}._multiarray_umath")._ARRAY_API, None)
