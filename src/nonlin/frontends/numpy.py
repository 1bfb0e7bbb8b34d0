"""NumPy arrays, and whatever NumPy can read as one: lists, scalars and memory maps."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin.backends import layout
from nonlin.backends.cpu import kernel
from nonlin.backends.cpu.pages import advise_huge_pages
from nonlin.backends.layout import Ints, View
from nonlin.backends.threads import get_num_threads
from nonlin.caching import remember
from nonlin.dtypes import BFLOAT16, FLOATS, DType
from nonlin.frontends.base import Frontend, halves
from nonlin.frontends.task import Task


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
_DLPACK_CPU = 1


def view_of(array: np.ndarray) -> View:
    return View(array.shape, array.strides, array.itemsize)


def allocate(shape: Ints, dtype: np.dtype[Any], models: Sequence[np.ndarray]) -> np.ndarray:
    """A new array in the memory order of the first model that has its shape."""
    model = next((each for each in models if each.shape == shape), None)
    if model is None or model.flags.c_contiguous:
        array = np.empty(shape, dtype)
    else:
        order = layout.memory_order(shape, model.strides)
        array = np.empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order))
    advise_huge_pages(array.ctypes.data, array.nbytes)
    return array


def launch(task: Task, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    operands = [*inputs, *outputs]
    key = (task.scalars, task.dtype, *[(a.shape, a.strides, a.dtype) for a in operands])
    job = task.formula.recent.get(key)
    if job is None:
        loops = layout.plan_loops(list(map(view_of, inputs)), list(map(view_of, outputs)))
        program = task.program([FROM_NUMPY[each.dtype] for each in inputs])
        job = remember(task.formula.recent, key, kernel.prepare(program, loops, task.scalars))
    job.run(get_num_threads(), outputs[0].size, [each.ctypes.data for each in operands])


class NumpyFrontend(Frontend):
    library = "NumPy"

    def as_float(self, name: str, value: Any, like: Any = None) -> np.ndarray:
        array = _as_array(name, value)
        if array.dtype in FROM_NUMPY or array.dtype.name in FLOATS:
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        if array.dtype.kind in "biu":
            return array.astype(np.result_type(array.dtype, np.float16))
        got = array.dtype if isinstance(value, np.ndarray | np.generic) else type(value).__name__
        raise TypeError(
            f"{name}: expected real numbers (float16, bfloat16, float32, float64, integers or "
            f"booleans), got {got}" + (" of " + array.dtype.name if type(value) is list else "")
        )

    def is_number(self, value: Any) -> bool:
        return not isinstance(value, np.generic) and super().is_number(value)

    def dtype_of(self, array: np.ndarray) -> DType:
        return FROM_NUMPY[array.dtype]

    def cast(self, array: np.ndarray, dtype: DType) -> np.ndarray:
        return np.asarray(array, TO_NUMPY[dtype])

    def concatenate(self, arrays: Sequence[np.ndarray], axis: int) -> np.ndarray:
        return np.concatenate(arrays, axis)

    def evaluate(self, task: Task, arrays: Sequence[np.ndarray], shape: Ints) -> list[np.ndarray]:
        outputs = [allocate(shape, TO_NUMPY[dtype], arrays) for dtype in task.output_dtypes]
        launch(task, arrays, outputs)
        return outputs

    def check_out(self, name: str, out: Any, arrays: Sequence[np.ndarray]) -> None:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"{name}: the destination must be an array, not {type(out).__name__}")
        if not _as_array(name, out).flags.writeable:
            raise ValueError(f"{name}: the destination is read-only")
        placed = [(each.ctypes.data, view_of(each)) for each in (out, *arrays)]
        layout.check_destination(name, placed[0], placed[1:])

    def evaluate_into(
        self, task: Task, arrays: Sequence[np.ndarray], out: np.ndarray, *, inplace: bool
    ) -> None:
        if out.dtype.isnative:
            launch(task, arrays, [out])
        else:
            out[...] = self.evaluate(task, arrays, out.shape)[0]

    def packed_gradient(
        self, task: Task, arrays: Sequence[np.ndarray], packed: np.ndarray, axis: int
    ) -> np.ndarray:
        gradient = allocate(packed.shape, packed.dtype, [packed])
        launch(task, arrays, halves(gradient, axis))
        return gradient

    def look_up(self, table: np.ndarray, codes: Any, out: np.ndarray | None) -> np.ndarray:
        codes = _as_array("quantized", codes)
        if out is None:
            out = allocate(codes.shape, codes.dtype, [codes])
        job = kernel.prepare_lookup(
            table.tobytes(), layout.plan_loops([view_of(codes)], [view_of(out)])
        )
        job.run(get_num_threads(), out.size, [codes.ctypes.data, out.ctypes.data])
        return out

    def forward(self, definition: Any, inputs: Sequence[Any], *args: Any, **options: Any) -> Any:
        return _scalar_for_scalars(
            super().forward(definition, inputs, *args, **options), inputs, options
        )

    def backward(self, definition: Any, given: Sequence[Any], *args: Any, **options: Any) -> Any:
        return _scalar_for_scalars(
            super().backward(definition, given, *args, **options), given, options
        )


def _scalar_for_scalars(result: Any, given: Sequence[Any], options: dict[str, Any]) -> Any:
    if options.get("out") is not None or not all(map(np.isscalar, given)):
        return result
    return tuple(each[()] for each in result) if isinstance(result, tuple) else result[()]


def _as_array(name: str, value: Any) -> np.ndarray:
    if type(value) is np.ndarray:
        return value
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name}: a masked array would lose its mask; pass its .data or .filled()")
    where = getattr(value, "__dlpack_device__", lambda: (_DLPACK_CPU,))
    if hasattr(value, "__cuda_array_interface__") or where()[0] != _DLPACK_CPU:
        kind = f"{type(value).__module__}.{type(value).__name__}"
        raise TypeError(
            f"{name}: {kind} is a device array of a library that nonlin does not know; "
            "hand it to PyTorch, JAX or MLX first, as with torch.from_dlpack"
        )
    if type(value) is int:
        return np.asarray(float(value))  # NumPy holds a huge one as an object
    return np.asarray(value)


FRONTEND = NumpyFrontend()
