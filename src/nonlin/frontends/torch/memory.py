"""Tensors as raw memory: how the native dispatcher reads them, and how outputs are allocated."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from nonlin.backends.cpu import pages
from nonlin.backends.layout import Ints
from nonlin.backends.loops import ViewField, elements_of, has_no_gaps
from nonlin.dtypes import FLOATS, MASK, DType
from nonlin.frontends.base import shape_of
from nonlin.frontends.fastpath import dlpack
from nonlin.frontends.fastpath.dispatcher import Depth, Reader
from nonlin.frontends.task import Task
from nonlin.frontends.torch import torch_private as private
from nonlin.native.builder import Function, Word
from nonlin.native.cpython import Python, builtin, define_question, forever
from nonlin.native.jit import compile_for_the_process, for_the_process

TO_TORCH: dict[DType, torch.dtype] = {MASK: torch.uint8}
TO_TORCH |= {dtype: getattr(torch, name) for name, dtype in FLOATS.items()}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}

# DLPack takes a millisecond to refuse a quantized tensor. Until one is met, no call pays to ask.
has_met_quantized = ctypes.c_int64()


class NativeTorch(NamedTuple):
    """The dispatcher's native tests, which Python calls too so that the two cannot disagree."""

    reader: Reader
    is_plain: Callable[[object], bool]  # whether a tensor's values are just what its memory holds
    is_unobserved: Callable[[], bool]  # whether no dispatch mode, tracer or forward mode is on


@for_the_process
def native() -> NativeTorch:
    module = ir.Module("torch")
    read = _define_read(module)
    _define_empty_like(module)

    f = is_unobserved = Function(module, "is_unobserved", 0)
    py = Python(f)
    for question in (private.dispatch_modes, private.is_jit_tracing):
        f.leave_if(py.is_true(py.call(forever(question))))
    f.leave_if(py.PyDict_GetItem(*map(forever, private.DUAL_LEVEL)).differs(id(-1)))
    f.leave_if(py.is_true(py.call(forever(private.in_function_mode))).equals(0), 1)
    f.leave(py.is_true(py.call(forever(private.is_pre_dispatch))).equals(0))

    def is_plain(f: Function, args: Word) -> Word:
        return f.call(read, args[0], f.stack(dlpack.VIEW_WORDS), Depth.MEMORY)

    define_question(module, "plain", is_plain)
    define_question(module, "unobserved", lambda f, args: f.call(is_unobserved))
    names = "read", "empty_like", "is_unobserved", "plain", "unobserved"
    found = compile_for_the_process(module, *names)
    forever(has_met_quantized)
    reader = Reader(found[0], dlpack.VIEW_WORDS, *found[1:3])
    return NativeTorch(reader, *(builtin(address, None) for address in found[3:]))


def _define_read(module: ir.Module) -> Function:
    """Define `Reader.read`. DLPack refuses sparse, nested, quantized and wrapped tensors."""
    f = Function(module, "read", 3)
    py, (tensor, view, depth) = Python(f), f.args
    f.leave_if(py.has_type(tensor, Tensor, torch.nn.Parameter).equals(0))
    with f.when(f.constant(ctypes.addressof(has_met_quantized))[0]):
        f.leave_if(py.is_true(py.PyObject_GetAttr(tensor, forever("is_quantized"))))
    key = dlpack.read(f, private.exchange_table, _describe, tensor, view)
    address = view[ViewField.ADDRESS]
    f.leave_if(depth.equals(Depth.LAYOUT) & address.differs(0), key)
    # With no memory behind it, a tensor's address is just its offset.
    with f.when(address < 1 << 40), f.when(elements_of(f, view)):
        offset = py.as_word(py.call(forever(Tensor.storage_offset), tensor))
        f.leave_if(address <= offset * view[ViewField.SCALE])
    f.leave_if(py.is_true(py.call(forever(Tensor.is_neg), tensor)))
    f.leave_if(depth < Depth.GRADIENT, key)
    f.leave_if(py.is_true(py.PyObject_GetAttr(tensor, forever("requires_grad"))).equals(0), key)
    # To torch.func a plain tensor is a constant, but the way to autograd is not the same.
    f.leave_if(py.PyErr_Occurred())
    f.leave_if(py.is_true(py.call(forever(private.in_functorch))))
    f.leave(key | py.is_true(py.call(forever(torch.is_grad_enabled))) << 2)
    return f


def _define_empty_like(module: ir.Module) -> None:
    """Define `Reader.empty_like`. On the CPU, PyTorch's C interface takes a third of the time."""
    f = Function(module, "empty_like", 3)
    py, (tensor, view, is_mask), words = Python(f), f.args, f.stack(3)
    is_large = elements_of(f, view) * view[ViewField.SCALE] >= pages.WORTHWHILE
    names = ["empty_strided", "delete_tensor_object", "device_type_cpu"]
    names += [f"dtype_{dtype}" for dtype in ("uint8", *FLOATS)]
    found = [private.c_function(f"aoti_torch_{name}") for name in names]
    if private.WRAP_HANDLE and all(found):
        empty, drop = found[:2]
        cpu, byte, *codes = (ctypes.CFUNCTYPE(ctypes.c_int)(address)() for address in found[2:])
        is_simple, code = dlpack.is_on_cpu(view) & (is_mask | has_no_gaps(f, view)), f.constant(0)
        if has_names := getattr(Tensor, "has_names", None):
            is_simple &= py.is_true(py.call(forever(has_names), tensor)).equals(0)
        for dtype, own in zip(FLOATS.values(), codes, strict=True):
            code = f.choose(dlpack.has_dtype(view, dtype), own, code)
        words[1], words[2] = (elements_of(f, view) + 7) >> 3, 1
        like = view[ViewField.RANK], view[ViewField.SHAPE], view[ViewField.STRIDES], code
        mask: tuple[Word | int, ...] = 1, words.slot(1), words.slot(2), byte
        kind = [f.choose(is_mask, *pair) for pair in zip(mask, like, strict=True)]
        with f.when(is_simple), f.when(f.call_int(empty, *kind, cpu, -1, words).equals(0)):
            made = f.call(private.WRAP_HANDLE, words[0])
            f.call(drop, words[0])
            with f.when(is_large & made.differs(0)):
                py.release(py.call(forever(prefer_huge_pages), made))
            f.leave(made)
    with f.when(is_mask | is_large | py.is_true(py.call(forever(private.in_function_mode)))):
        f.leave(
            py.call(forever(empty_like), tensor, f.choose(is_mask, forever(torch.uint8), id(None)))
        )
    f.leave(py.call(forever(torch.empty_like), tensor))


def empty_like(model: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Memory for a kernel to write, which no function mode has a say in. uint8 is for a mask."""
    with private.without_function_modes():
        if dtype is torch.uint8:
            made = model.new_empty((model.numel() + 7) // 8, dtype=dtype)
        else:
            made = torch.empty_like(model, dtype=dtype)
        prefer_huge_pages(made)
    return made


def empty_outputs(task: Task, tensors: Sequence[Tensor], shape: Ints | None = None) -> list[Tensor]:
    """Allocate the outputs, in the order of the first full-shaped tensor unless they are sums."""
    shape = shape or shape_of(task.formula.name, tensors)
    full = [tensor for tensor in tensors if tensor.shape == shape]
    model = full[0] if full else tensors[0].new_empty(()).expand(shape)
    models = [model if tensors[i].shape == shape else tensors[i] for i in task.like]
    pairs = zip(models or [model] * len(task.output_dtypes), task.output_dtypes, strict=True)
    return [empty_like(like, TO_TORCH[dtype]) for like, dtype in pairs]


def same_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def prefer_huge_pages(fresh: Tensor) -> None:
    if type(fresh) is Tensor and fresh.is_cpu and fresh.nbytes >= pages.WORTHWHILE:
        pages.advise_huge_pages(fresh.data_ptr(), fresh.nbytes)


def _describe(t: Tensor) -> dlpack.Description:
    if t.is_quantized or t.is_meta or t.layout is not torch.strided:
        raise TypeError("it has no plain memory")
    return t.data_ptr(), t.device, t.dtype, t.itemsize, t.shape, t.stride()
