"""A stand-in for PyTorch's Metal launcher, which binds arguments by the documented rules."""

import ctypes
import re

import numpy as np

from support.emulation.build import CompileError, build

_ELEMENT_SIZES = {"float": 4, "unsigned short": 2, "uint16_t": 2, "unsigned char": 1}


def dispatch(kernel, buffers, width, height=1):
    """`buffers` holds, in order, the address of each and a pattern for its declaration."""
    assert len(buffers) <= 31
    assert 0 < width < 2**32
    arguments = []
    for index, (address, pattern) in enumerate(buffers):
        declared = kernel.parameters[index]
        assert re.fullmatch(rf"{pattern} \w+ \[\[buffer\({index}\)\]\]", declared), declared
        arguments.append(ctypes.c_void_p(address))
    given = {"thread_position_in_grid": kernel.position, "threads_per_grid": kernel.size}
    for declared in kernel.parameters[len(buffers) :]:
        arguments.append(given[re.search(r"\[\[(.*)\]\]", declared)[1]])
    kernel.run_on(arguments, width, height)


def device_buffer(array):
    """A NumPy array or a CPU tensor, which stands for the GPU's, bound at its first element."""
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()
    types = "|".join(name for name, size in _ELEMENT_SIZES.items() if size == array.itemsize)
    return address, rf"(const )?device ({types})\*"


class TorchKernel:
    def __init__(self, kernel, max_threads_per_threadgroup):
        self._kernel = kernel
        self.max_threads_per_threadgroup = max_threads_per_threadgroup
        self.launches, self.skip = [], 0  # so many launches are left out

    def __call__(self, *args, threads, group_size):
        if group_size > self.max_threads_per_threadgroup:
            raise RuntimeError("the threadgroup is too large")
        buffers, kept = [], []
        for arg in args:
            if hasattr(arg, "itemsize"):
                buffers.append(device_buffer(arg))
                continue
            is_list = isinstance(arg, list | tuple)
            if arg is None or (is_list and not arg):
                raise RuntimeError("unsupported argument type")
            first = arg[0] if is_list else arg
            dtype, name = {int: (np.int64, "long"), float: (np.float32, "float")}[type(first)]
            kept.append(np.array(arg, dtype))
            assert kept[-1].nbytes <= 4096
            buffers.append((kept[-1].ctypes.data, rf"constant {name}[{'*' if is_list else '&'}]"))
        self.launches.append(threads)
        if len(self.launches) > self.skip:
            dispatch(self._kernel, buffers, threads)


class TorchLibrary:
    """What `torch.mps.compile_shader` returns."""

    def __init__(self, kernels, max_threads_per_threadgroup=1024):
        self.kernels = {
            name: TorchKernel(each, max_threads_per_threadgroup) for name, each in kernels.items()
        }

    def __getattr__(self, name):
        return self.kernels[name]


def compile_shader(source, **limits):
    try:
        return TorchLibrary(build([source])[0], **limits)
    except CompileError as error:
        raise SyntaxError(str(error)) from None
