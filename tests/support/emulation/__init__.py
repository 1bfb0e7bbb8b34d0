"""Run any programs on NumPy arrays through the text that a GPU would be sent.

emulator = Emulator("metal", programs)     # one compile for all
(y,) = emulator.evaluate(programs[0], [x], scalars)
"""

import ctypes

import numpy as np

from nonlin.backends.cpu import Cpu
from nonlin.backends.cuda import Cuda
from nonlin.backends.cuda.launch import Door
from nonlin.backends.metal import Metal
from nonlin.backends.native.cpython import address_of
from nonlin.backends.source import TARGETS
from nonlin.dtypes import MASK
from nonlin.frontends.direct import ndarrays
from nonlin.frontends.direct.entry import Plan
from nonlin.frontends.direct.ndarrays import TO_NUMPY
from support.emulation.build import build
from support.emulation.shaders import TorchLibrary


class Runner:
    """A back end on NumPy arrays, of which a mask is uint8. The loops follow the first output."""

    def __init__(self, backend):
        self.backend = backend

    def run(self, program, inputs, outputs, scalars=()):
        launch = self.backend.load(program, scalars)
        ndarrays.run(Plan.of(launch, program.input_dtypes, program.output_dtypes), inputs, outputs)

    def evaluate(self, program, inputs, scalars=()):
        """New row-major outputs, which start out as junk."""
        shape = np.broadcast_shapes(*(each.shape for each in inputs if each.dtype != np.uint8))
        outputs = [
            np.full(-(-int(np.prod(shape)) // 8), 0xA5, np.uint8)
            if dtype is MASK
            else np.full(shape, 12345, TO_NUMPY[dtype])
            for dtype in program.output_dtypes
        ]
        self.run(program, inputs, outputs, scalars)
        return outputs


def on_cpu():
    """The CPU back end, to compare with."""
    return Runner(Cpu(lambda: 1))


class HostGpu:
    """A CUDA device whose kernels are host builds. `skip` leaves out so many launches."""

    def __init__(self, kernels):
        self._kernels, self._functions, self.skip = kernels, [None], 0
        parameters = ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3
        self._launch = ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(self._run)
        self._current = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda context: 0)
        self.door = Door(0, address_of(self._current), 0, 0, address_of(self._launch))

    def load(self, source, names):
        self._functions += [self._kernels[source][name] for name in names]
        return list(range(len(self._functions) - len(names), len(self._functions)))

    def _run(self, function, blocks, _y, _z, threads, *rest):
        self.skip -= 1
        if self.skip < 0:
            self._functions[function].run(rest[-2], threads, blocks)
        return 0


class Emulator(Runner):
    def __init__(self, target, programs, architecture=90):
        sources = list(map(TARGETS[target].source, programs))
        built = dict(zip(sources, build(target, sources, architecture), strict=True))
        self.gpu, self.libraries = HostGpu(built), {s: TorchLibrary(k) for s, k in built.items()}
        self.target, self.programs = target, programs
        is_cuda = target == "cuda"
        super().__init__(Cuda(lambda: self.gpu, int) if is_cuda else Metal(self.libraries.get))
