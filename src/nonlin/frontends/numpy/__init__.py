"""NumPy arrays, and whatever NumPy can read as one: lists, scalars and memory maps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin.backends import layout
from nonlin.backends.layout import Ints
from nonlin.dtypes import BYTE, FLOATS, DType
from nonlin.frontends import ndarrays
from nonlin.frontends.base import Frontend, halves
from nonlin.frontends.fastpath import vectorcall
from nonlin.frontends.fastpath.dispatcher import CONSTANTS, NUMBERS, Entry, Plan, make_entry
from nonlin.frontends.ndarrays import FROM_NUMPY, TO_NUMPY
from nonlin.frontends.numpy import ufunc
from nonlin.frontends.task import Task
from nonlin.ir.definition import Definition
from nonlin.utils.caching import cached_property

_DLPACK_CPU = 1


class NumpyFrontend(Frontend):
    library = "NumPy"

    def __reduce__(self) -> str:
        return "FRONTEND"

    @cached_property
    def _entries(self) -> dict[type, Entry]:
        readers = ndarrays.readers()
        CONSTANTS.update(type(np.dtype(each)) for each in "efd")
        scalars = make_entry(readers.scalars, self._learn_scalar, is_public=True)
        arrays = make_entry(readers.arrays, self._learn, is_public=True)
        return {np.ndarray: arrays, **dict.fromkeys(ndarrays.SCALARS, scalars)}

    def _learn_scalar(self, definition: Definition, out: Any, inplace: bool, *values: Any) -> Any:
        if out is not None or inplace or any(type(each) not in NUMBERS for each in values[1:]):
            return None
        if len(values) > len(definition.inputs) + len(definition.parameters):  # it has a dtype
            return None
        return self._learn(definition, None, False, np.asarray(values[0]), *values[1:])

    def _learn(self, definition: Definition, out: Any, inplace: bool, *values: Any) -> Plan | None:
        task, target = self.direct_task(definition, values), values[0] if inplace else out
        if task is None:
            return None
        if target is None or (
            target.dtype == TO_NUMPY[task.output_dtypes[0]] and target.flags.writeable
        ):
            return ndarrays.plan(task, [each for each in values if type(each) is np.ndarray])
        return None

    def serve(self, action: str, definition: Definition, *call: Any, **options: Any) -> Any:
        vectorcall.open_short_path(definition, self._entries)
        return ufunc.serve(self, action, definition, *call, **options)

    def as_float(self, name: str, value: Any, like: Any = None) -> np.ndarray:
        array = _as_array(name, value)
        if array.dtype in FROM_NUMPY or array.dtype.name in FLOATS:
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        if array.dtype.kind in "biu":
            return array.astype(np.result_type(array.dtype, np.float16))
        got = array.dtype if hasattr(value, "dtype") else type(value).__name__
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

    def evaluate(
        self, task: Task, arrays: Sequence[np.ndarray], shape: Ints
    ) -> Sequence[np.ndarray]:
        return ndarrays.evaluate(task, arrays)

    def evaluate_summed(
        self, task: Task, arrays: Sequence[np.ndarray], shape: Ints
    ) -> Sequence[np.ndarray]:
        return ndarrays.evaluate_summed(task, arrays, shape)

    def check_out(self, name: str, out: Any, arrays: Sequence[np.ndarray]) -> None:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"{name}: the destination must be an array, not {type(out).__name__}")
        if not out.flags.writeable:
            raise ValueError(f"{name}: the destination is read-only")
        placed = [(a.ctypes.data, ndarrays.view_of(a)) for a in (out, *arrays)]
        layout.check_destination(name, placed[0], placed[1:])

    def evaluate_into(
        self, task: Task, arrays: Sequence[np.ndarray], out: np.ndarray, *, inplace: bool
    ) -> None:
        if out.dtype.isnative:
            ndarrays.run(task, arrays, [np.asarray(out)])
        else:
            np.asarray(out)[...] = ndarrays.evaluate(task, arrays)[0]

    def packed_gradient(
        self, task: Task, arrays: Sequence[np.ndarray], packed: np.ndarray, axis: int
    ) -> np.ndarray:
        gradient = ndarrays.allocate(packed.shape, packed.dtype, [packed])
        ndarrays.run(task, arrays, halves(gradient, axis))
        return gradient

    def look_up(self, table: np.ndarray, codes: Any, out: np.ndarray | None) -> np.ndarray:
        codes = _as_array("quantized", codes)
        if out is None:
            out = ndarrays.allocate(codes.shape, codes.dtype, [codes])
        plan = Plan.of(ndarrays.CPU.load_table(table.tobytes()), [BYTE], [BYTE])
        ndarrays.run(plan, [codes], [np.asarray(out)])
        return out


def _as_array(name: str, value: Any) -> np.ndarray:
    if type(value) is np.ndarray:
        return value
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
