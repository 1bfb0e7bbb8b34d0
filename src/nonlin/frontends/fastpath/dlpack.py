"""Reading an array through DLPack's C exchange table, which describes it without owning it."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

from nonlin.backends.loops import ViewField
from nonlin.dtypes import BFLOAT16, DType
from nonlin.native.builder import Function, Word
from nonlin.native.cpython import Python, capsule_pointer, forever

_DATA, _DEVICE, _RANK_AND_DTYPE, _SHAPE, _STRIDES, _OFFSET, _END = range(7)  # of a DLTensor
_DESCRIBE = 5  # dltensor_from_py_object_no_sync, in a DLPackExchangeAPI of version 1
_CPU, _FLOAT, _BFLOAT = 1, 2, 4
_MAX_RANK = 64  # for a description from Python, whose shape and strides follow the DLTensor

VIEW_WORDS = ViewField.OWN + _END + 2 * _MAX_RANK


# An array's (address, device, dtype, element size, shape, strides).
Description = tuple[int, object, object, int, Sequence[int], Sequence[int]]
Describe = Callable[[Any], Description]


def _from_python(describe: Describe) -> Callable[[object, int], bool]:
    """What a table's function does, from a Python one. It gives whether it failed."""
    numbers: dict[object, int] = {}

    def fill(array: object, to: int) -> bool:
        try:
            address, device, dtype, size, shape, strides = describe(array)
        except (RuntimeError, TypeError):
            return True
        if len(shape) > _MAX_RANK:
            return True
        place, code = (numbers.setdefault(key, len(numbers)) for key in (device, dtype))
        first, rank = to + 8 * _END, len(shape)
        words = address, place + _CPU + 1, rank | code << 32 | size << 43, first, first + 8 * rank
        data = struct.pack(f"{_END + 2 * rank}q", *words, 0, *shape, *strides)
        ctypes.memmove(to, data, len(data))
        return False

    return fill


def is_on_cpu(view: Word) -> Word:
    """Whether DLPack gave the CPU as its device. A view that Python described never has it."""
    return (view[ViewField.OWN + _DEVICE] & 0xFFFFFFFF).equals(_CPU)


def has_dtype(view: Word, dtype: DType) -> Word:
    code = (_BFLOAT if dtype is BFLOAT16 else _FLOAT) | dtype.bits << 8
    return ((view[ViewField.OWN + _RANK_AND_DTYPE] >> 32) & 0xFFFF).equals(code)


def read(f: Function, capsule: object, otherwise: Describe, array: Word, view: Word) -> Word:
    """Fill in the view, or leave with 0. It gives a cache key, whose bits 2 to 7 are free."""
    py, tensor = Python(f), view.slot(ViewField.OWN)
    table = capsule_pointer(capsule, b"dlpack_exchange_api") if capsule else None
    if table and table[0] & 0xFFFFFFFF == 1:
        with f.when(f.call_int(table[_DESCRIBE], array, tensor)):
            py.PyErr_Clear()
            f.leave()
    else:
        address = py.PyLong_FromVoidPtr(tensor)
        failed = py.is_true(py.call(forever(_from_python(otherwise)), array, address))
        py.release(address)
        f.leave_if(failed)
    rank, dtype = tensor[_RANK_AND_DTYPE] & 0xFFFFFFFF, (tensor[_RANK_AND_DTYPE] >> 32) & 0xFFFF
    view[ViewField.ADDRESS], view[ViewField.RANK] = tensor[_DATA] + tensor[_OFFSET], rank
    view[ViewField.SHAPE], view[ViewField.STRIDES] = tensor[_SHAPE], tensor[_STRIDES]
    view[ViewField.SCALE] = dtype >> 11
    device = (tensor[_DEVICE] & 0xFF) | (tensor[_DEVICE] >> 32 << 8)
    return device << 24 | dtype << 8 | rank.equals(0) << 1 | 1
