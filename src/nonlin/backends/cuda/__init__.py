"""NVIDIA GPUs: CUDA C++, compiled by NVRTC and launched through the driver."""

from collections.abc import Callable, Sequence

from nonlin.backends.cuda.cuda_c import CUDA
from nonlin.backends.cuda.device import Device
from nonlin.backends.cuda.launch import make_launch
from nonlin.backends.gpu import signature
from nonlin.backends.gpu.printer import print_kernels
from nonlin.backends.protocol import Launch
from nonlin.ir.lower import Program
from nonlin.utils.caching import cached_on_owner


class Cuda:
    """The CUDA back end. It asks for `device` at each load, and `stream` at each launch."""

    def __init__(self, device: Callable[[], Device], stream: Callable[[], int]) -> None:
        self._device, self._stream = device, stream

    def load(self, program: Program, scalars: Sequence[float]) -> Launch:
        device, uniforms = self._device(), program.encoded_uniforms(scalars)
        functions = _functions(program, device)
        return make_launch(program, functions, uniforms, device.driver_table, self._stream)


@cached_on_owner
def _functions(program: Program, device: Device) -> list[int]:
    names = [signature.kernel_name(program, kernel) for kernel in signature.kernels(program)]
    return device.load(print_kernels(program, CUDA), names)
