"""NVIDIA GPUs: CUDA C++, compiled by NVRTC and launched through the driver."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nonlin.backends.cuda.cuda_c import CUDA
from nonlin.backends.cuda.device import Device
from nonlin.backends.cuda.launch import make_launch
from nonlin.backends.gpu import signature
from nonlin.backends.gpu.printer import print_kernels
from nonlin.backends.protocol import Launch
from nonlin.ir.lower import Program


class Cuda:
    """`device` is asked at each load. `stream` gives the handle of the stream at each launch."""

    def __init__(self, device: Callable[[], Device], stream: Callable[[], int]) -> None:
        self._device, self._stream = device, stream

    @staticmethod
    def source(program: Program) -> str:
        return print_kernels(program, CUDA)

    def load(self, program: Program, scalars: Sequence[float]) -> Launch:
        device, uniforms = self._device(), program.encoded_uniforms(scalars)
        if device not in program.compiled:
            names = [
                signature.kernel_name(program, kernel) for kernel in signature.kernels(program)
            ]
            program.compiled[device] = device.load(self.source(program), names)
        return make_launch(program, program.compiled[device], uniforms, device.door, self._stream)
