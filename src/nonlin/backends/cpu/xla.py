"""A handler for XLA's foreign function interface that runs any contiguous job."""

from __future__ import annotations

import ctypes
from functools import cache

from llvmlite import ir

from nonlin.backends import threads
from nonlin.backends.cpu.runtime import runtime
from nonlin.backends.cpu.runtime.job import FrameField
from nonlin.backends.native.builder import Function
from nonlin.backends.native.jit import Code
from nonlin.backends.native.target import host

# The versions of xla/ffi/api/c_api.h whose structures are laid out as below, in 8-byte words.
KNOWN_VERSIONS = ((0, 3),)
_EXTENSION, _ARGUMENTS, _RESULTS, _ATTRIBUTES = 1, 5, 10, 15  # of XLA_FFI_CallFrame
_LIST_SIZE, _LIST_ITEMS, _ATTRIBUTE_ITEMS = 2, 4, 5
_DATA, _RANK, _DIMS = 3, 4, 5  # of XLA_FFI_Buffer
_ARRAY_DATA = 2
_EXTENSION_TYPE, _METADATA_QUERY, _METADATA, _VERSION = 1, 1, 3, 3


@cache
def handler() -> Code:
    """Its one attribute is the job's words, and every buffer has the shape of the first result."""
    module = ir.Module("xla")
    f = Function(module, "handler", 1)
    (call,) = f.args
    with f.when(call[_EXTENSION]):
        with f.when((call[_EXTENSION][_EXTENSION_TYPE] & 0xFFFFFFFF).equals(_METADATA_QUERY)):
            call[_EXTENSION][_METADATA][_VERSION] = 1 << 32  # 0.1, the oldest that XLA accepts
            f.leave()
    lists = call.slot(_ARGUMENTS), call.slot(_RESULTS)
    frame = f.stack(lists[0][_LIST_SIZE] + lists[1][_LIST_SIZE] + FrameField.ADDRESSES)
    frame[FrameField.JOB] = call.slot(_ATTRIBUTES)[_ATTRIBUTE_ITEMS][0][_ARRAY_DATA]
    frame[FrameField.COUNT] = 1
    result = lists[1][_LIST_ITEMS][0]
    with f.count(0, result[_RANK]) as axis:
        frame[FrameField.COUNT] = frame[FrameField.COUNT] * result[_DIMS][axis]
    filled = f.variable(FrameField.ADDRESSES)
    for buffers in lists:
        with f.count(0, buffers[_LIST_SIZE]) as index:
            frame[filled] = buffers[_LIST_ITEMS][index][_DATA]
            filled.set(filled + 1)
    threads.get_num_threads()  # fills the cell
    f.call(runtime().run_address, frame, f.word(f.raw(ctypes.addressof(threads.cell)))[0])
    f.leave()
    return Code(str(module), host(), "handler")
